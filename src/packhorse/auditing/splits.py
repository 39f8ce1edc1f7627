"""The splits that an audit reads: their rows beneath any order, shape and randomness."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from packhorse.api.dataset import Dataset, Stream
from packhorse.auditing.findings import EXAMPLES, Example, Finding, Severity
from packhorse.auditing.unreadable import (
    Faults,
    faults_in,
    read_rows,
    read_sample,
    readable_rows,
    reading,
)
from packhorse.cleaning.value_hashes import hashes
from packhorse.display.values import on_host
from packhorse.errors import DataError, PipelineError
from packhorse.loader.loader import Loader
from packhorse.loader.view import Loadable
from packhorse.messages import count, redacted, show
from packhorse.passes.job import read_all
from packhorse.pipeline import Pipeline
from packhorse.plan.keys import derive
from packhorse.sources.base import Source
from packhorse.sources.block_source import is_redrawn
from packhorse.sources.columns import rows_of
from packhorse.sources.operators import descend, operators
from packhorse.sources.randomness import seeded
from packhorse.sources.schema import Role
from packhorse.sources.selected import Selected
from packhorse.sources.visit import Visit
from packhorse.store.layout import single
from packhorse.streams.build import flow_in
from packhorse.util.arrays import Ints, is_array
from packhorse.util.compare import frozen

_FIRST_ROWS, _MOST_ROWS, _BYTES = 8, 1 << 16, 16 << 20
_SHOWN = 160
_TRIED_ROWS = 16
_DRAWS = "your code, which draws random numbers"


class Split:
    """One split of the user's data, which gives an audit its rows and makes findings about them.

    ``pipeline`` is what the user gave. For a stream, ``source`` has only the first ``most`` rows.
    If ``data`` is only the rows ``chosen`` of a larger split, findings go by their numbers in that.
    With ``skip_faults``, the rows that can't be read are found first, and are left out.
    """

    def __init__(
        self,
        name: str,
        data: Loadable,
        most: int,
        chosen: Ints | None = None,
        skip_faults: bool = False,
    ) -> None:
        self.name, self.pipeline, self.chosen = name, data._pipeline, chosen
        self.is_partial = chosen is not None
        """Whether only some of the split's rows were given."""
        self.unreadable: list[Example] = []
        """The rows that were left out, each with its fault."""
        self.streamed = isinstance(data, Stream)
        """Whether it is a stream. If so, ``source`` is in the order of epoch 0."""
        if skip_faults and not self.streamed:
            self._leave_out(faults_in(self.pipeline.source))
        self.sampled: str | None = None
        """A phrase for the rows that ``source`` has, unless they are the whole split."""
        source = self.pipeline.source
        self.random = _declared_randomness(source)
        """What makes its rows differ from one epoch to the next, if anything does."""
        self.repeatable = True
        """Whether a row of ``source`` is the same each time that it is read."""
        if isinstance(data, Stream):
            faults: Faults = []
            with reading():
                if self.random is None and not skip_faults and _stream_varies(data):
                    self.random, self.repeatable = _DRAWS, False
                source = first_rows(data, most, faults if skip_faults else None)
            self.unreadable = [Example(name, row, None, cause) for row, cause in faults]
            if len(source) + len(faults) >= most:
                self.sampled = f"the first {count(most, 'row')} of the stream"
            elif data._source_names():
                self.sampled = "the rows of the mixture's first epoch"
        else:
            source = _as_dicts(source)
            if self.random is None and _varies(source):
                self.random = _DRAWS
            beneath = _beneath_randomness(source) if self.random else source
            source, self.repeatable = source if beneath is None else beneath, beneath is not None
            source = _without_image_steps(source)
        self.source = source
        """The rows that are audited."""
        self.evaluated = False
        """Whether it is for validation or testing."""

    def _leave_out(self, faults: Faults) -> None:
        source = self.pipeline.source
        self.unreadable = [
            Example(self.name, int(self.numbers(row)), source.provenance.shown_origin(row), cause)
            for row, cause in faults
        ]
        if faults:
            kept = np.delete(np.arange(len(source)), [row for row, _ in faults])
            self.pipeline = replace(self.pipeline, source=Selected(source, kept))
            self.chosen = self.numbers(kept)

    def __len__(self) -> int:
        return len(self.source)

    def tables(self) -> Iterator[tuple[Ints, pa.Table]]:
        """Yield every row as Arrow tables, in runs of bounded size."""
        source, info = self.source, self.source.info

        def next_size(rows: Ints, table: pa.Table) -> int:
            fitting = 1 + _BYTES * len(rows) // (table.nbytes + 1)
            return min(_MOST_ROWS, info.max_read_rows, 8 * len(rows), fitting)

        sized = source.provenance.root is source or not info.about.images
        return read_all(
            source,
            partial(read_rows, source),
            "Auditing",
            size=min(_FIRST_ROWS, info.max_read_rows),
            most_bytes=2 * _BYTES if sized else None,
            next_size=next_size,
        )

    def numbers(self, rows: Any) -> Any:
        """Return the number by which the user knows a row, or each of an array of rows."""
        return rows if self.chosen is None else self.chosen[rows]

    @cached_property
    def all_rows(self) -> Ints:
        """Every row, for a finding about the whole split."""
        return np.arange(len(self))

    def spaced_rows(self, most: int) -> Ints:
        """Return all rows, or ``most`` that are evenly spaced."""
        return evenly_spaced(len(self), most)

    @cached_property
    def preview(self) -> pa.Table:
        """A few rows, which show what kind of thing each column holds."""
        light = self.source.info.max_read_rows > _MOST_ROWS and not self.source.info.about.images
        rows = self.spaced_rows(200 if light else 2)
        sizes = np.cumsum(self.source.arrow.sizes(rows))
        return read_sample(self.source, rows[: max(1, np.searchsorted(sizes, _BYTES))])

    def example(self, row: int, columns: Iterable[str] = (), remark: str = "") -> Example:
        """Make an example that shows a row by some of its columns, or by all."""
        rows, source = np.array([row]), self.source
        visit = Visit(0, 0, rows, undecoded=not source.info.user_code)
        values = rows_of(seeded(0, lambda: source.read(rows, list(columns) or None, visit)))[0]
        if source.info.about.private_files:  # Undecoded, its images are paths.
            media = source.schema.having(Role.IMAGE, Role.MASK)
            values = {name: "(a file)" if name in media else v for name, v in values.items()}
        texts = [_brief(v) if len(values) == 1 else f"{k}: {_brief(v)}" for k, v in values.items()]
        text = redacted("; ".join(texts))
        text = text if len(text) <= _SHOWN else text[:_SHOWN] + "..."
        return self.quote(row, text, remark)

    def quote(self, row: int, text: str = "", remark: str = "") -> Example:
        """Make an example that shows a row by the given text."""
        origin = self.source.provenance.shown_origin(int(row))
        return Example(self.name, int(self.numbers(row)), origin, redacted(text), remark)

    def finding(
        self,
        check: str,
        severity: Severity,
        message: str,
        remedy: str,
        rows: Ints | list[int],
        column: str | None = None,
        shown: Ints | list[int] | None = None,
        **more: Any,
    ) -> Finding:
        """Make a finding about some rows. ``more`` overrides its fields.

        The examples are the rows that are to be ``shown``, or else the first.
        """
        shown = [] if "examples" in more else list(rows[:EXAMPLES] if shown is None else shown)
        examples = tuple(self.example(row, () if column is None else [column]) for row in shown)
        found = Finding(check, severity, len(rows), message, remedy, self.name, column, examples)
        more.setdefault("sampled", self.sampled)
        return replace(found, rows=self.numbers(np.sort(np.asarray(rows, np.int64))), **more)


def evenly_spaced(total: int, most: int) -> Ints:
    """Return all numbers below ``total``, or ``most`` of them that are evenly spaced.

    >>> evenly_spaced(10, 4).tolist()
    [0, 2, 5, 7]
    """
    size = min(total, most)
    return np.arange(size) * total // max(1, size)


def named_splits(data: Any) -> dict[str, Any]:
    """Check that the user gave a dataset or a dict of them, and return each by its split's name."""
    given = data if isinstance(data, Mapping) else {None: data}
    if not given or not all(isinstance(each, Loadable) for each in given.values()):
        raise PipelineError(
            f"Expected a Packhorse dataset, or a dict of them by split, found {show(data)}. Begin "
            "with ph.read(), ph.from_dict() or ph.from_dataset()."
        )
    named = {
        (each._pipeline.split or "data") if name is None else str(name): each
        for name, each in given.items()
    }
    if len(named) < len(given):
        raise PipelineError(f"Each split needs a name of its own, found {show(list(given))}.")
    return named


def mark_evaluated(splits: list[Split]) -> list[Split]:
    """Mark the splits that are held out: by their names, or else all but the first. Return them."""
    held_out = [replace(each.pipeline, split=each.name).held_out for each in splits]
    for number, split in enumerate(splits):
        split.evaluated = held_out[number] or (
            number > 0 and not any(held_out) and not re.search("train", split.name, re.IGNORECASE)
        )
    return splits


def _brief(value: Any) -> str:
    if is_array(value) and value.ndim > 1:
        return f"<array of {' x '.join(map(str, value.shape))}>"
    if hasattr(value, "getbands"):
        return f"<image of {value.height} x {value.width}>"
    if isinstance(value, bytes):
        return f"<{count(len(value), 'byte')}>"
    if is_array(value):
        value = (value[:_SHOWN] if value.ndim else value).tolist()
    return str(value[: _SHOWN + 1] if isinstance(value, str | list) else value)


def first_rows(stream: Stream, most: int, faults: Faults | None = None) -> Source:
    """Cache the first ``most`` rows of a stream's epoch 0, beneath its random maps, and return them.

    If there is a list of ``faults``, the rows that can't be read go there.
    """
    pipeline = stream._pipeline
    if pipeline.windows is not None:
        raise PipelineError("Audit a stream as it is before .windows().")
    source = descend(pipeline.source, np.arange(0), lambda each: each.info.random)[0]
    if faults is not None:
        return readable_rows(Pipeline(source, pipeline.order), most, faults)
    return Stream(Pipeline(source, pipeline.order)).take(most).cache()._pipeline.source


def _stream_varies(stream: Stream) -> bool:
    """Return whether the user's code gives a stream other rows in another epoch."""
    rows = Stream(Pipeline(stream._pipeline.source))
    flow = flow_in(rows._pipeline)
    plain = flow is not None and flow.replayable and not rows._source_names()
    if not plain or not stream._pipeline.source.info.calls:
        return False

    def first(epoch: int) -> Any:
        with Loader(
            rows.take(_TRIED_ROWS), epoch=epoch, world_size=1, workers=0, tensors="numpy"
        ) as loader:
            return sorted(
                hash(frozen(dict(row) if isinstance(row, Mapping) else row)) for row in loader
            )

    return bool(first(0) != first(1))


def _storable(value: Any, within: bool = False) -> Any:
    """Return a value that a column can hold: a NumPy array, or containers with lists for arrays."""
    if hasattr(value, "__dataclass_fields__"):
        value = vars(value)
    if isinstance(value, Mapping):
        return {str(key): _storable(item, True) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item, True) for item in value]
    if not is_array(value):
        return value
    array = on_host(value)
    return array.tolist() if within or not array.ndim else array


def _name_parts(row: Any) -> dict[str, Any]:
    if isinstance(row, Mapping) or hasattr(row, "__dataclass_fields__"):
        items = (row if isinstance(row, Mapping) else vars(row)).items()
        return {name: _storable(value) for name, value in items}
    parts = list(map(_storable, row if isinstance(row, tuple | list) else [row]))
    if len(parts) == 2 and isinstance(parts[1], str | int | float):
        return {"x": parts[0], "label": parts[1]}
    return {str(number): part for number, part in enumerate(parts)}


def _as_dicts(source: Source) -> Source:
    """Return a source whose rows are dicts of columns. A torch Dataset's are mostly (x, label)."""
    if not source.info.user_code or not len(source):
        return source
    with contextlib.suppress(DataError, TypeError):
        read_sample(source, np.arange(1))
        return source
    return Dataset(Pipeline(source)).map(_name_parts)._pipeline.source


def _declared_randomness(source: Source) -> str | None:
    """Name the first step that is known to be random, if there is one."""
    if is_redrawn(source):
        return "random patches"
    return next((f"the random {name.removeprefix('random ')}" for name in source.info.random), None)


def _varies(source: Source) -> bool:
    """Return whether the user's code gives other rows under another seed of the global generators."""
    if not source.info.user_code or not len(source):
        return False
    rows = evenly_spaced(len(source), _TRIED_ROWS)[: source.info.max_read_rows]

    def made(epoch: int) -> list[bytes]:
        work = partial(read_rows, source, rows, Visit(0, epoch, rows))
        table = seeded(derive(0, "audit", epoch), work)
        return [hashes(single(column))[0].tobytes() for column in table.columns]

    return made(0) != made(1)


def _without_image_steps(source: Source) -> Source:
    """Leave out the crops, resizes and normalising after the last map, in which splits differ."""
    top = next(operators(source), None)
    if top is None or not top.info.about.images or len(top.info.calls) > len(top.inner.info.calls):
        return source
    from packhorse.media.image_steps import ImageStep

    inner = _without_image_steps(top.inner)
    if isinstance(getattr(top, "step", None), ImageStep):
        return inner
    return source if inner is top.inner else top.over(inner)


def _beneath_randomness(source: Source) -> Source | None:
    """Return the rows beneath the random maps, since no two visits of one would be found equal."""
    rows = np.arange(len(source))
    for operator in operators(source):
        rows, below = operator.inner_rows(rows), operator.inner
        if not below.info.random and not _varies(_as_dicts(below)):
            return Selected(_as_dicts(below), rows)
    return None
