"""``ph.Predictions``, which collects results from all ranks and puts them beside their rows."""

from collections.abc import Mapping, Sized
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from packhorse.api.dataset import Dataset
from packhorse.errors import DataError, PipelineError
from packhorse.loader.ranks import find_rank, process_group
from packhorse.messages import count, listing, printable, show
from packhorse.pipeline import Pipeline
from packhorse.sources.beside import Beside
from packhorse.sources.memory import from_columns
from packhorse.sources.provenance import file_keys
from packhorse.sources.selected import Selected
from packhorse.store.types import concat
from packhorse.store.values import to_arrow
from packhorse.util import checks
from packhorse.util.arrays import Ints, is_array
from packhorse.util.hashing import digest_bytes

_OTHER_ROWS = (
    "Give ph.Predictions the data as it is after the last filter, split or shuffle. If a "
    "map has left rows out, give it the data after that."
)


class Predictions:
    """Collects a result for each row of a Dataset, in any order and on any number of ranks.

    The results are held in memory. Batches of other rows or other files are refused. Only the
    number and the order of the rows are compared for data that was made in memory, for a remote
    store, and for batches of a class of your own.

    Args:
        data: The rows that are batched, as they are after the last split, filter or shuffle. They
            may be from before `tokenize`, and so have their text.

    Example:
        >>> import packhorse as ph
        >>> data = ph.from_dict({"text": ["three", "a"]})
        >>> results = ph.Predictions(data)
        >>> for batch in ph.Loader(data.tokenize("bytes").bucket(2), tensors="numpy"):
        ...     results.add(batch, tokens=batch.lengths)
        >>> list(results.gather())
        [{'text': 'three', 'tokens': 6}, {'text': 'a', 'tokens': 2}]
    """

    def __init__(self, data: Dataset) -> None:
        if not isinstance(data, Dataset):
            raise PipelineError(
                f"ph.Predictions takes a Dataset, found {show(data)}. For a stream, use its .cache()."
            )
        if data._pipeline.packed or data._pipeline.size is not None:
            raise PipelineError(
                "Give ph.Predictions the data as it was before .pack() or .batch()."
            )
        self._data, self._source = data, data._as_shown()
        self._files = file_keys(self._source)
        self._seen = np.zeros(len(data), bool)
        self._positions: list[Ints] = []
        self._tables: list[pa.Table] = []

    def add(self, batch: Any, /, **columns: Any) -> None:
        """Keep the results for a batch. A filler adds nothing.

        A row that has been added already is refused, and so are the copies of `repeat_each(n)`.
        Leave that operator out, and add a list of `n` results for each row.

        Args:
            batch: The batch as the Loader gave it.
            **columns: For each new column, a tensor, an array or a list with one value for each
                row. A value is a number, a text, or a list of any length.
        """
        if getattr(batch, "filler", False):
            return
        positions = self._positions_of(batch)
        self._check_names(list(columns))
        spare = bool(getattr(batch, "dummy_image", False))
        arrays = {
            name: _array_of(name, each, len(positions), spare) for name, each in columns.items()
        }
        distinct, times = np.unique(positions, return_counts=True)
        if len(again := distinct[self._seen[distinct] | (times > 1)]):
            raise self._added_twice(int(again[0]))
        self._seen[positions] = True
        self._positions.append(positions)
        self._tables.append(pa.table(arrays))

    def gather(
        self, *, missing: Literal["error", "keep", "drop"] = "error", all_ranks: bool = True
    ) -> Dataset:
        """Return the data, in its order, with the new columns.

        Every rank of the process group must call it, and each gets all rows.

        Args:
            missing: What becomes of a row without a result. `"error"` names it, `"keep"` gives it
                None, and `"drop"` leaves it out.
            all_ranks: False takes only this rank's results. Use it where one rank predicts by
                itself, with a Loader of `world_size=1`.
        """
        checks.one_of("missing", missing, ("error", "keep", "drop"))
        shares = self._shares(process_group() if all_ranks else None)
        if not shares:
            raise DataError(
                "No results have been added. Call .add(batch, name=values) for each batch."
            )
        if len({frozenset(table.column_names) for _, table in shares}) > 1:
            raise PipelineError("The ranks have added different columns. Add the same on all.")
        positions = np.concatenate([each for each, _ in shares])
        times = np.bincount(positions, minlength=len(self._seen))
        if times.max() > 1:
            raise self._added_twice(int(times.argmax()))
        if not times.all():
            self._check_missing(np.flatnonzero(times == 0), missing, all_ranks)
        source, at = self._source, np.full(len(times), -1)
        at[positions] = np.arange(len(positions))
        if missing == "drop" and not times.all():
            source, at = Selected(source, np.flatnonzero(times)), at[at >= 0]
        results = concat([table for _, table in shares]).take(pa.array(at, mask=at < 0))
        pipeline = Pipeline(Beside(source, from_columns(results)), split=self._data._pipeline.split)
        return Dataset(pipeline)

    def _positions_of(self, batch: Any) -> Ints:
        """Return a batch's positions, once it is sure that they mean the same rows in the data."""
        if not hasattr(batch, "positions"):
            raise PipelineError(
                f"add() takes the batch as the Loader gave it, found {show(batch)}. To move it, use "
                "batch.to(device) or the Loader's device=."
            )
        positions: Ints = np.array(batch.positions)
        batched, size = getattr(batch, "_positions", None), len(self._seen)
        total = size if batched is None else batched.order.length(batched.size)
        if (
            batched is not None
            and batched.files
            and self._files
            and not batched.files & self._files
        ):
            raise PipelineError(
                f"The batch is from other files than {printable(self._source.info.label)}, which the "
                "results are for. Make the batches from the data that ph.Predictions was given."
            )
        if batched is not None and total != size and batched.unskipped == size:
            positions = self._positions_by_number(batch.rows)
        elif total != size:
            raise PipelineError(
                f"The batch is from data of {count(total, 'row')}, and the results are for "
                f"{size:,}. {_OTHER_ROWS}"
            )
        if positions.max(initial=0) >= size or not np.array_equal(
            self._source.provenance.numbers(positions), batch.rows
        ):
            raise PipelineError(f"The batch is from other rows, or another order. {_OTHER_ROWS}")
        return positions

    @cached_property
    def _by_number(self) -> tuple[Ints, Ints]:
        """The rows' numbers in ascending order, and the position of each."""
        numbers = self._source.provenance.numbers(np.arange(len(self._seen)))
        distinct, positions = np.unique(numbers, return_index=True)
        if len(distinct) < len(numbers):
            raise PipelineError(
                "The data has a row more than once, and .chat() has left rows out. Give "
                "ph.Predictions the data after .chat()."
            )
        return distinct, positions

    def _positions_by_number(self, rows: Ints) -> Ints:
        """Return the positions of rows with some numbers. One that the data lacks gets another's."""
        numbers, positions = self._by_number
        found: Ints = positions[np.searchsorted(numbers, rows).clip(max=len(numbers) - 1)]
        return found

    def _check_names(self, names: list[str]) -> None:
        if not names:
            raise PipelineError("Name the results, as in .add(batch, prediction=values).")
        if self._tables and set(names) != set(before := self._tables[0].column_names):
            raise PipelineError(
                f"Earlier batches have {listing(before)}, and this one has {listing(names)}. Add the "
                "same columns for every batch, in one call."
            )
        if not self._tables and (taken := [name for name in names if name in self._source.schema]):
            raise PipelineError(
                f"The data has a column {show(taken[0])} already. Give the results another name."
            )

    def _shares(self, distributed: Any) -> list[tuple[Ints, pa.Table]]:
        """Return the positions and results of each rank. Ranks that share their batches count once."""
        mine = []
        if self._tables:
            mine.append((np.concatenate(self._positions), concat(self._tables).combine_chunks()))
        if distributed is None:
            return mine
        found: list[Any] = [None] * distributed.get_world_size()
        distributed.all_gather_object(found, (self._source.fingerprint, mine))
        if len({fingerprint for fingerprint, _ in found}) > 1:
            raise PipelineError(
                "The ranks have other data. Give all the same, or pass all_ranks=False if each is "
                "to keep results of its own."
            )
        shares = [share for _, theirs in reversed(found) for share in theirs]
        return list({digest_bytes(share[0]): share for share in shares}.values())

    def _check_missing(self, positions: Ints, missing: str, all_ranks: bool) -> None:
        place = self._source.provenance.place(int(positions[0]))
        lack = f"{place} has no result (in all, {len(positions):,} of {count(len(self._seen), 'row')})."
        if all_ranks and process_group() is None and find_rank(None, None)[1] > 1:
            raise PipelineError(
                f"{lack} Other ranks' results come through the process group, so start it with "
                "torch.distributed.init_process_group()."
            )
        if missing == "error":
            raise DataError(
                f'{lack} Rows are left out by drop_last=, overflow="drop", on_error="skip", or a loop '
                'that ends early. Pass missing="keep" to give them None, or missing="drop".'
            )

    def _added_twice(self, position: int) -> DataError:
        return DataError(
            f"{self._source.provenance.place(position)} has been given two results. Add each batch of "
            'one epoch once. For packs, pass an overflow= other than "split". For the copies that '
            ".repeat_each(n) makes, leave it out and add a list of n results for each row."
        )


def _array_of(name: str, values: Any, rows: int, spare: bool) -> pa.Array:
    """Copy the results for some rows. A ``spare`` one after them is that of a dummy image."""
    listed = isinstance(values, Sized) and not isinstance(values, str | bytes | Mapping | set)
    found = len(values) if listed and getattr(values, "ndim", None) != 0 else None
    if found not in (rows, rows + spare):
        raise PipelineError(
            f"{name}= must have one value for each of the batch's {count(rows, 'row')}, found "
            f"{show(values) if found is None else count(found, 'value')}."
        )
    column = _on_host(values if is_array(values) else list(values))
    if is_array(column) and column.dtype.kind in "OSU":
        column = column.tolist()
    elif isinstance(column, list) and len(set(map(type, column))) > 1:  # Such as arrays and None.
        column = [each.tolist() if hasattr(each, "tolist") else each for each in column]
    return to_arrow(name, column[:rows])


def _on_host(value: Any) -> Any:
    """Copy tensors and arrays into NumPy, as the model may write to their memory again."""
    if isinstance(value, list | tuple):
        return [_on_host(each) if is_array(each) else each for each in value]
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        narrow = value.is_floating_point() and value.element_size() < 4  # NumPy has no bfloat16.
        value = (value.float() if narrow else value).numpy()
    return np.array(value)
