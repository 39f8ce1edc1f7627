"""Rounds: a fixed number of steps for each of a trainer's epochs, with the data's epochs beneath.

Trainers read ``len`` once, while packed epochs differ by a step or two. Held to one count, a longer
epoch would lose its last packs. So a round takes its batches from wherever the last one ended.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import msgspec

from packhorse.errors import NoLengthError, PipelineError
from packhorse.integrations.adapter import LoaderAdapter
from packhorse.loader import envelope
from packhorse.loader.changes.state import Changes, allowed_changes
from packhorse.loader.position import call_site
from packhorse.util import checks

KEY = "packhorse_rounds"
VERSION = 1


class _RoundsHeader(msgspec.Struct):
    version: int


class RoundsState(envelope.SavedState):
    """The saved state of Rounds, which is a Loader's state and the place in a round.

    That place is ``step`` of the round's ``steps``, or 0 of 0 as it begins.
    """

    version: int
    round: int
    step: int
    steps: int
    loader: str
    check: str = ""

    def checksum(self) -> str:
        """Return the value that ``check`` must have."""
        return envelope.checksum_of([self.version, self.round, self.step, self.steps, self.loader])

    @classmethod
    def check_header(cls, text: str) -> None:
        if (version := msgspec.json.decode(text, type=_RoundsHeader).version) > VERSION:
            raise envelope.newer_state(f"format {version}; this one reads up to {VERSION}")

    def check_fields(self) -> None:
        envelope.check_unchanged(self.check, self.checksum())
        for name in ("round", "step", "steps"):
            envelope.check_range(name, getattr(self, name))


class Rounds(LoaderAdapter):
    """Gives each loop the same number of batches, while the data's epochs run on beneath.

    No batch is lost or repeated. It is no torch DataLoader, so no trainer shards it again.

    Args:
        data: A pipeline that ends in `.batch()` or `.bucket()`, or a Loader of one.
        steps: The batches in a round, on each rank. The default is the number in epoch 0. A stream
            needs it.
        allow: What may have changed in the data whenever a state is loaded, as for
            `Loader.load_state_dict`.
        **options: `rank`, `world_size`, `accumulate` and `device`, as for a Loader. A Loader keeps
            those that you have set in it.

    Example:
        >>> import packhorse as ph
        >>> rounds = Rounds(ph.Loader(ph.from_dict({"x": range(3)}).batch(1), tensors="numpy"), steps=2)
        >>> [[(batch.epoch, batch["x"].item()) for batch in rounds] for _ in range(2)]
        [[(0, 0), (0, 1)], [(0, 2), (1, 0)]]
    """

    def __init__(
        self, data: Any, *, steps: int | None = None, allow: Changes = (), **options: Any
    ) -> None:
        super().__init__(data, **options)
        inherited = data._allowed if isinstance(data, Rounds) else frozenset()
        self._allowed: frozenset[str] = allowed_changes(allow) | inherited
        if steps is None and isinstance(data, Rounds):
            steps = data._given_steps
        self._given_steps: int | None = None if steps is None else checks.whole("steps", steps)
        if (self._given_steps or 0) % self.accumulate:
            raise PipelineError(
                f"steps counts batches, and must be a multiple of the {self.accumulate:,} that make "
                f"an optimiser step, found {steps:,}."
            )
        self.round = 0
        """The current round, from 0. Handing over its last batch moves it on."""
        self._step = self._out_of = 0

    @cached_property
    def _steps(self) -> int:
        try:
            # Epoch 0 whatever the position, so that a resumed run has the rounds that it had.
            return self._given_steps or self._controls.first_length()
        except NoLengthError:
            raise NoLengthError(
                "A stream has no length, so say how many batches make a round with steps=."
            ) from None

    def __len__(self) -> int:
        """The number of steps in every round. It is fixed when it is first needed."""
        return self._steps

    @property
    def step(self) -> int:
        """How many batches of the current round have been handed over."""
        if self._step and self._out_of != len(self):
            # The state is from another number of ranks, so as large a part of the round is done.
            step = self._step * len(self) // self._out_of
            step = step - step % self.accumulate + self.loader.step % self.accumulate
            self._step, self._out_of = step, len(self)
        return self._step

    def __iter__(self) -> Iterator[Any]:
        """Give the rest of the current round. After a `break`, that begins with the next batch.

        Nothing happens before the first batch is asked for. `next(iter(rounds))` is a peek, and
        uses none up.
        """
        return iter(self.loader) if call_site().peeks else self._batches()

    def _batches(self) -> Iterator[Any]:
        """Yield the rest of the current round, and count its steps."""
        steps = len(self)
        # An epoch with no batches is the Loader's to explain.
        for batch in self.loader.take(self._begin() if steps else 1):
            self._step, self._out_of = self._step + 1, steps
            if self._step >= steps:
                self.round, self._step = self.round + 1, 0
            yield batch

    def _begin(self) -> int:
        """Return how many batches a loop gets. A trainer that keeps its own count is asked here."""
        return len(self) - self.step

    @property
    def sampler(self) -> Any:
        """A stand-in that stops Lightning, which looks here, and would not restore every checkpoint."""
        return _NoSampler()

    def state_dict(self, *, gather: bool = True) -> dict[str, str]:
        """Return the Loader's state and the place in the round, safe for `weights_only=True`.

        Args:
            gather: For a stream on several ranks, call this on every rank, or else pass False.
        """
        loader = self.loader.state_dict(gather=gather)[envelope.KEY]
        state = RoundsState(VERSION, self.round, self._step, self._step and self._out_of, loader)
        state.check = state.checksum()
        return state.dump(KEY)

    def load_state_dict(
        self, state: Mapping[str, Any], *, allow: Changes = (), remix: bool = False
    ) -> None:
        """Go on from a state. On another number of ranks, as large a part of its round is left.

        Args:
            state: What `state_dict` returned. A Loader's own state loads too, and begins round 0.
            allow: As for `Loader.load_state_dict`.
            remix: Short for `allow=["weights"]`.
        """
        place = 0, 0, 0
        if isinstance(state, Mapping) and KEY in state:
            saved = RoundsState.parse({envelope.KEY: state[KEY]})
            place, state = (saved.round, saved.step, saved.steps), {envelope.KEY: saved.loader}
            if saved.step and saved.step >= saved.steps:  # Or every loop would be empty.
                place = saved.round + 1, 0, 0
        self.loader.load_state_dict(
            state, allow=allowed_changes(allow) | self._allowed, remix=remix
        )
        self.round, self._step, self._out_of = place


class _NoSampler:
    def set_epoch(self, epoch: int) -> None:
        raise PipelineError(
            "Rounds have no sampler, and need no set_epoch(). Under Lightning's Trainer, use "
            "packhorse.integrations.lightning.DataModule(batches), which resumes exactly."
        )
