"""The state of a Loader over a dataset, and the checks that the state of a stream shares with it.

A state is ``{"packhorse": "<JSON>"}``. The JSON has these fields:

- ``version`` and ``planner`` are the versions of the format and of the planner's arithmetic.
- ``lanes`` is 1, except for data that is read by blocks.
- ``pipeline`` has the data's fingerprint, its number of rows, the order, the shape and the planning
  window.
- ``cursor`` has the ``epoch``; the ``window``, ``offset`` and ``unit`` at which an optimiser step
  began; the ``batches`` and ``units`` handed over since; and the ``dealing`` that cut them. Within a
  bucket, it also has the rows that are ``spent`` and ``begun``.
- ``skipped``, in version 2, has the ranges of skipped steps.
- ``outlines`` has the number of rows, a digest of the lengths and origins of 257 of them, and the
  fingerprint. The data is known by these once files have been added.
- ``check`` is a checksum of the rest.

The other kinds of state have the same outer form, and each has its own version:

- A stream's is under ``stream``. In place of the ``cursor`` it has a ``mark``, or one for each lane
  in ``spread``. A mark is a cursor, the position of the shards and of any mixture, and digests of the
  rows there. With a budget, there is also a ``tally`` of each source. See ``loader/streams/``.
- That of a run that has changed is under ``run``. Its ``states`` are ordinary ones: that at each
  change of the epoch, and last the present one. What a change has left of the epoch is worked out
  again from them.
- A ``ph.DataLoader``'s is under ``dataloader``. Its fields are in ``integrations/torch_state.py``,
  and those of ``Rounds`` are in ``integrations/rounds.py``.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import msgspec

from packhorse import plan
from packhorse.errors import StateError
from packhorse.loader.envelope import (
    LARGEST,
    SavedState,
    check_range,
    check_unchanged,
    checksum_of,
    newer_state,
)
from packhorse.messages import printable, show
from packhorse.plan.deal import Cursor
from packhorse.sources.prefix import Outline

VERSION = 2
"""A state without skipped steps is written as version 1."""
_MOST_LANES = 2**20

SavedSkips: TypeAlias = list[tuple[int, int, int]]
"""Each skipped range's epoch, and how many units after the state's cursor it begins and ends."""
Outlines: TypeAlias = dict[str, Outline]
"""The outline of each source of a mixture by its name, or that of the only one under no name."""


class _DatasetHeader(msgspec.Struct):
    """The fields that show which kind of state some JSON is, and from which version."""

    version: int = 0
    planner: int = 0
    dataloader: int = 0
    stream: int = 0


class DatasetState(SavedState, omit_defaults=True):
    """The saved state of a Loader over a dataset.

    It is a cursor in an epoch, with the description of the ``pipeline`` that the cursor is valid in.
    """

    version: int
    planner: int
    lanes: int
    pipeline: dict[str, str | int | bool]
    cursor: Cursor
    check: str = ""
    skipped: SavedSkips = []  # noqa: RUF012
    outlines: Outlines = {}  # noqa: RUF012

    @classmethod
    def at(
        cls,
        cursor: Cursor,
        pipeline: dict[str, Any],
        lanes: int,
        skipped: SavedSkips,
        outlines: Outlines,
    ) -> "DatasetState":
        """Return the state at a cursor."""
        version = VERSION if skipped else 1
        state = cls(version, plan.VERSION, lanes, pipeline, cursor, "", skipped, outlines)
        state.check = state.checksum()
        return state

    def checksum(self) -> str:
        """Return the value that ``check`` must have."""
        fields = msgspec.to_builtins(self)
        fields.pop("check", None)
        # A state that is not within a bucket may lack these two.
        for name in ("spent", "begun"):
            if not fields["cursor"].get(name):
                fields["cursor"].pop(name, None)
        return checksum_of(fields)

    @classmethod
    def check_header(cls, text: str) -> None:
        header = msgspec.json.decode(text, type=_DatasetHeader)
        if header.dataloader:
            raise StateError("The state is a ph.DataLoader's, and this is a ph.Loader.")
        if header.stream:
            raise PipelineMismatch("The state is a stream's. Build the pipeline as it was.")
        if header.version > VERSION or header.planner > plan.VERSION:
            raise newer_state(
                f"format {header.version}, planner {header.planner}; this one reads up to "
                f"{VERSION} and {plan.VERSION}"
            )

    def check_fields(self) -> None:
        check_unchanged(self.check, self.checksum())
        check_numbers(self.lanes, [self.cursor], self.skipped)


def check_numbers(lanes: int, cursors: Iterable[Cursor], skipped: SavedSkips) -> None:
    """Refuse numbers that no loader saves, and that the planner would follow out of its arrays."""
    check_range("lanes", lanes, 1, _MOST_LANES)
    for cursor in cursors:
        for name in ("epoch", "window", "offset", "unit", "batches", "units", "spent", "begun"):
            check_range(name, getattr(cursor, name))
    for epoch, *ends in skipped:
        check_range("epoch of skipped steps", epoch)
        for end in ends:
            check_range("end of skipped steps", end, -LARGEST)


class PipelineMismatch(StateError):
    """The error for a state of another pipeline, with the two ``descriptions`` if it has them."""

    descriptions: tuple[Mapping[str, object], Mapping[str, object]] = {}, {}


def pipeline_mismatch(then: Mapping[str, object], now: Mapping[str, object]) -> StateError:
    """Return the error for a state whose description is not this pipeline's."""
    error = PipelineMismatch(
        f"The state is from another pipeline: {'; '.join(differences(then, now))}. "
        "Build the pipeline as it was, or go on without the state."
    )
    error.descriptions = then, now
    return error


def differences(
    then: Mapping[str, object], now: Mapping[str, object], form: str = "was {} and is now {}"
) -> list[str]:
    """Describe each entry that differs between two descriptions of a pipeline."""

    def difference(name: str) -> str:
        if name == "data":
            return "the data differs, in its contents, its tokenizer or the rows chosen"
        if name == "weights" and isinstance(now.get(name), list):
            return "the weights differ"
        old, new = ("not set" if v is None else show(v) for v in (then.get(name), now.get(name)))
        return f"{printable(name)} {form.format(old, new)}"

    return [difference(name) for name in {**then, **now} if then.get(name) != now.get(name)]
