"""Looking at a pipeline without a Loader: its length, and its rows in the order of epoch 0.

No plan numbers these reads, so each draws its random numbers anew, as in any PyTorch dataset.
"""

import operator
import time
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from packhorse.collate.packs import PACK_COLUMNS
from packhorse.errors import NoLengthError, OutOfRangeError, PipelineError
from packhorse.loader.row_numbers import chosen_rows
from packhorse.loader.unit_counts import with_counter
from packhorse.messages import count, show
from packhorse.pipeline import Pipeline
from packhorse.plan.deal import Dealing
from packhorse.sources.base import as_columns
from packhorse.sources.columns import Fetched, rows_of, user_view, with_label_arrays
from packhorse.sources.randomness import fresh_epoch
from packhorse.sources.schema import LABELS
from packhorse.sources.visit import Visit
from packhorse.sources.watch import Watch
from packhorse.util import checks
from packhorse.util.arrays import TOKENS, Ints

_ROWS_AT_ONCE = 256


class Loadable:
    """The base of Dataset and Stream, which holds the pipeline that a Loader takes."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def _fresh_epoch(self) -> int:
        """Return the epoch whose random numbers a read gets."""
        return fresh_epoch() if self._pipeline.may_draw else 0

    @property
    def column_names(self) -> list[str]:
        """The columns, in order."""
        pipeline = self._pipeline
        return (
            [*PACK_COLUMNS, *pipeline.collator.kept]
            if pipeline.packed
            else [*pipeline.source.schema.names]
        )

    @property
    def vocab_size(self) -> int | None:
        """One more than the tokenizer's largest id, if that is known."""
        return self._pipeline.source.info.vocabulary.size

    @property
    def eos_id(self) -> int | None:
        """The id that ends each document, if there is one."""
        return self._pipeline.source.info.vocabulary.eos_id

    @property
    def pad_id(self) -> int:
        """The id that pads batches: ``pad_id=``, else the padding token, the end token or 0."""
        return self._pipeline.pad_id


class View(Loadable):
    """The base of Dataset that reads rows by number, without a Loader."""

    def __len__(self) -> int:
        """The number of rows, windows or packs; after ``.batch()``, of batches on one rank."""
        if (pipeline := self._pipeline).stages:
            raise NoLengthError(
                "With schedule=, the number of batches depends on the ranks. Use "
                "len(ph.Loader(batches))."
            )
        units = with_counter(pipeline.first_epoch, pipeline).units
        return Dealing(pipeline.size or 1, 1, pipeline.drop_last).groups(units)

    @property
    def counts(self) -> dict[str, int]:
        """What reading and tokenizing have counted, such as ``empty_documents``."""
        return dict(+self._pipeline.source.provenance.counts)

    def origin(self, index: int) -> str | None:
        """Return the file and line that a row came from, or None if it came from no file.

        Args:
            index: The row's number.
        """
        if self._pipeline.packed or self._pipeline.size is not None:
            raise PipelineError("Ask the data as it was before .pack() or .batch() for origins.")
        (row,) = self._rows_at(self._positions([index])).tolist()
        return self._pipeline.source.provenance.origin(row)

    def __getitem__(self, key: Any) -> Any:
        """A row for a number, a column for a name, and columns for a slice, numbers or a mask."""
        self._refuse_batches()
        if isinstance(key, str):
            checks.has_column(key, self.column_names)
            return self._as_columns(np.arange(len(self)), [key])[key]
        if isinstance(key, slice):
            return self._as_columns(np.arange(*key.indices(len(self))), None)
        try:
            index = operator.index(key)
        except TypeError:
            return self._as_columns(self._positions(key), None)
        return rows_of(self._fetch(self._positions([index])))[0]

    def __iter__(self) -> Iterator[Any]:
        self._refuse_batches()
        return self._iterate()

    def _iterate(self) -> Iterator[Any]:
        total, epoch = len(self), self._fresh_epoch()
        most = min(_ROWS_AT_ONCE, self._pipeline.source.info.max_read_rows)
        size = 1 if self._pipeline.user_code else most
        for start in range(0, total, size):
            yield from rows_of(self._fetch(np.arange(start, min(start + size, total)), epoch=epoch))

    def _refuse_batches(self) -> None:
        if self._pipeline.size is None:
            self._pipeline.check_copies()
        else:
            raise PipelineError(
                "Batches come from a Loader, which counts the epochs: "
                "`for batch in ph.Loader(batches)`, or `ph.Loader(batches)[step]`."
            )

    def _positions(self, indices: Any) -> Ints:
        """Return the row numbers of a list of them or a mask. Negative ones count from the end."""
        positions = chosen_rows(indices, self._pipeline, total := len(self))
        outside = (positions < -total) | (positions >= total)
        if outside.any():
            raise OutOfRangeError(
                f"There is no row {show(int(positions[outside][0]))}: the data has "
                f"{count(total, 'row')}."
            )
        return np.where(positions < 0, positions + total, positions)

    def _rows_at(self, positions: Ints) -> Ints:
        return self._pipeline.first_epoch.rows_at(positions)

    @cached_property
    def _files(self) -> Watch:
        return Watch(self._pipeline.source, loop=False)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_files"}

    def _fetch(
        self, positions: Ints, columns: list[str] | None = None, epoch: int | None = None
    ) -> Fetched:
        """Read the rows or packs at some positions of epoch 0, with the random numbers of ``epoch``."""
        pipeline, number = self._pipeline, self._fresh_epoch() if epoch is None else epoch
        if time.perf_counter() > self._files.due:
            self._files.check()
        if not pipeline.packed:
            rows, visit = self._rows_at(positions), Visit(pipeline.order.seed, number, positions)
            if columns is None:
                return pipeline.repeatably(lambda: pipeline.source.fetch(rows, visit), visit)
            return pipeline.repeatably(lambda: pipeline.source.read(rows, columns, visit), visit)
        first, packs = pipeline.first_epoch, []
        for window, offset in map(first.locate, positions.tolist()):
            plan = first.plan(window)[0].cut(offset, offset + 1)
            packs.append(pipeline.make(plan, number).values)
        return {
            name: [pack[name] for pack in packs]
            for name in columns or (packs[0] if len(packs) == 1 else self.column_names)
        }

    def _as_columns(self, positions: Ints, columns: list[str] | None) -> Any:
        """Read some positions as a dict of columns, or as a list if the rows have no columns."""
        # Labels take their form from the token ids beside them.
        source = self._pipeline.source
        beside = columns == [LABELS] and TOKENS in source.schema
        beside = beside and not source.schema[LABELS].is_scalar
        found = self._fetch(positions, [LABELS, TOKENS] if beside else columns)
        if isinstance(found, list):
            if found and not isinstance(found[0], Mapping):
                return found
            found = as_columns(source, found, self._rows_at(positions))
        found = with_label_arrays(found, fixed=False)
        return {name: user_view(name, found[name]) for name in ([LABELS] if beside else found)}
