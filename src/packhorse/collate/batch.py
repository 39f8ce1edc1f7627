"""The batch that the caller gets: its values, and the facts about it as attributes."""

import copy
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal, Self

import numpy as np

from packhorse.collate import shards
from packhorse.errors import PipelineError
from packhorse.plan.positions import RowPositions
from packhorse.util import checks
from packhorse.util.arrays import TOKENS, Array, Ints, read_only


class BatchFacts:
    """What is known about a batch. None of it is a key, so ``model(**batch)`` does not see it."""

    rows: Ints = read_only(np.empty(0, np.int64))
    """The rows' numbers in the source, in order. A split document is there once for each piece."""
    epoch: int = 0
    step: int = 0
    """The batch's number in its epoch, on this rank."""
    filler: bool = False
    """Whether the batch holds no data, and is there only to keep the ranks in step."""
    dummy_image: bool = False
    """Whether its last sample is a blank image without labels, as other ranks have images."""
    sources: list[str] | None = None
    """In a mixture, the name of the source of each of ``rows``."""
    source_names: tuple[str, ...] = ()
    """In a mixture, the names of all its sources, which ``source_ids`` numbers."""
    _spans: Ints | None = None
    """For packs of a mixture, how many tokens each of ``rows`` brings."""
    _lengths: Ints | None = None
    _alignment: shards.Alignment | None = None
    _causal: bool = False
    """Whether any ``labels`` are known to be the tokens themselves, which a model shifts."""
    _from_numpy: Callable[[Ints], Any] | None = None
    _step_targets: int | str | None = None
    """The count, or why there is none."""
    _draws: Ints = rows
    """Where each of ``rows`` stands in the order of the epoch."""
    _planned: Ints = rows
    """The number of each of ``rows`` in the source that was batched."""
    _positions: RowPositions | None = None
    """What finds the ``positions``. A stream has none."""
    _model: dict[str, Any] | None = None
    """What the config beside the tokenizer says of the model."""

    @property
    def lengths(self) -> Any:
        """How many entries of each row are not padding. It stays on the CPU.

        Padded and packed tokens have it, and so do buckets of other sequences.
        """
        lengths, convert = self._lengths, self._from_numpy
        return lengths if lengths is None or convert is None else convert(lengths)

    def _real(self, width: int) -> Array:
        """Return which tokens are not padding, in packs or in other rows that pad on the right."""
        if self._alignment is not None:
            return self._alignment.real
        assert self._lengths is not None
        return np.arange(width) < self._lengths[:, None]

    @property
    def source_ids(self) -> Any:
        """B x L: each token's source in a mixture, as its place in ``source_names``. Padding is -1."""
        values: Any = self
        padded = self._spans is None and isinstance(self, dict) and "attention_mask" in self
        if self.sources is None or not self.source_names or not (padded or self._spans is not None):
            raise PipelineError(
                "source_ids is for packs and padded token ids that follow ph.mix(). A window may span "
                "two sources, so pack the mixture instead."
            )
        ids = np.fromiter(map(self.source_names.index, self.sources), np.int64, len(self.sources))
        tokens = values["input_ids"]
        found = np.full(tokens.shape, -1)
        if self._spans is not None and self._lengths is not None:
            real = np.flatnonzero(self._real(found.shape[-1]))
            found.put(real[: self._spans.sum()], ids.repeat(self._spans))
        elif len(ids):
            sides, odd = divmod(len(found) - self.dummy_image, len(ids))  # A pair is two rows.
            if odd:
                raise PipelineError("source_ids can't follow pairs that are mixed with other rows.")
            found[: sides * len(ids)] = np.tile(ids, sides)[:, None]
        if self._from_numpy is not None:
            found = self._from_numpy(found).to(tokens.device)
        if padded:
            found[values["attention_mask"] == 0] = -1
        return found

    @property
    def positions(self) -> Ints:
        """For each of `rows`, the `i` for which it is `data[i]` in the data that was batched.

        That is the data after any split, filter or shuffle, and before `pack`. Use it to fill an
        array of your own with results. Asking raises for a stream, and for `sample` after epoch 0.
        A shuffled batch of a class of your own has it only in epoch 0.
        """
        if self._positions is not None:
            return self._positions.of(self._planned, self._draws, self.epoch)
        if len(self.rows):
            raise PipelineError(
                "A stream's rows have no positions. Use ph.read() or stream.cache(), or keep a "
                "column of ids in the rows."
            )
        return self.rows

    @property
    def step_targets(self) -> int:
        """The number of labels in the whole optimiser step: all ranks, and all accumulated batches.

        It is known for packs and chats. It is also known for windows and `labels=True`, unless your
        own code makes those rows. Asking raises where your own code makes labels or masks, as after
        a lazy map of chats, and also after `mask_tokens` and for a stream of several lanes.
        """
        if self._step_targets is None:
            raise PipelineError(
                "The plan does not know how many labels these batches have. It does for packs, and "
                "for windows and .batch(labels=True) unless your own code makes the rows. Count "
                "them in the training loop."
            )
        if isinstance(self._step_targets, str):
            raise PipelineError(self._step_targets)
        return self._step_targets

    def to(self, device: Any, *, non_blocking: bool = False) -> Self:
        """Return the same batch with its tensors on ``device``."""
        torch = sys.modules.get("torch")

        def move(value: Any) -> Any:
            if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
                raise PipelineError(
                    'NumPy arrays have no device. Use tensors="torch" to move them.'
                )
            is_tensor = torch is not None and isinstance(value, torch.Tensor)
            return value.to(device, non_blocking=non_blocking) if is_tensor else value

        moved: Self = map_leaves(move, self)
        return moved

    def _repr_html_(self) -> str | None:
        from packhorse.display.batches import batch_html

        return batch_html(self)


class Batch(BatchFacts, dict[str, Any]):
    """A dict that can go straight into a model. It belongs to you, to keep or to change.

    Its facts, such as `rows` and `step_targets`, are attributes, so `model(**batch)` does not see
    them.

    Example:
        >>> import packhorse as ph
        >>> batch = ph.Loader(ph.from_dict({"x": [5, 6, 7]}).batch(2), tensors="numpy")[1]
        >>> batch["x"].tolist(), batch.rows.tolist(), batch.step
        ([7], [2], 1)
    """

    _packed: ClassVar[bool] = False

    def copy(self) -> Self:
        """Return a batch with the same tensors and attributes, whose keys can be changed."""
        return copy.copy(self)

    def __or__(self, other: dict[str, Any]) -> Self:  # type: ignore[override]
        merged = self.copy()
        merged.update(other)
        return merged

    def shard(
        self,
        rank: int,
        size: int,
        *,
        by: Literal["document", "row"] | None = None,
        shift: str | Iterable[str] | None = None,
    ) -> "BatchShard":
        """Return the tokens for one context-parallel rank: a chunk of the head, and one of the tail.

        The labels are moved on by one before the cut, so a loss must not shift them again. The
        model's attention must fetch the other ranks' keys and values.

        A batch with images is refused. Take them out, embed the whole rows, and cut the embeddings
        by the shard's `indices`.

        Args:
            rank: This rank's number in its context-parallel group.
            size: The number of ranks in that group.
            by: What is cut into `2 * size` chunks. Aligned packs are cut by `"document"`, and their
                `align` must be a multiple of `2 * size`. Plain windows, padded rows and chats are
                cut by `"row"`, and their length or `pad_to` must be such a multiple. Other packs
                and isolated windows are cut only if you pass `"row"`. They need such a length, and
                attention that takes documents anywhere in a row.
            shift: All keys that are to be moved on by one. You must say for a kept column:
                `["labels", "reward"]` moves it with the labels, and `["labels"]` leaves it with the
                inputs. Labels that may not be a causal model's, such as those of `mask_tokens`,
                need `[]` or `["labels"]`.

        Example:
            >>> import packhorse as ph
            >>> packs = ph.from_tokens([[1, 2, 3, 4], [5, 6, 7]]).pack(8, align=4).batch(1)
            >>> shard = ph.Loader(packs, tensors="numpy")[0].shard(1, 2)
            >>> shard["input_ids"].tolist(), shard["labels"].tolist()
            ([[2, 3, 6, 7]], [[3, 4, 7, -100]])
        """
        if isinstance(self, BatchShard):
            raise PipelineError("This is a shard already. Cut each shard from the whole batch.")
        size = checks.whole("size", size, most=2**20)
        rank = checks.whole("rank", rank, least=0, most=size - 1)
        shape = shards.token_shape(self)
        if self._alignment is not None and self._alignment.real.shape != shape:
            raise PipelineError("The batch has been given another shape. Call shard() before that.")
        edges = shards.stretch_edges(shape, size, by, self._packed, self._alignment)
        places = shards.head_and_tail(edges, rank, size).reshape(shape[0], -1)
        per_token = shards.per_token_keys(self, shape)
        shifted = shards.shifted_keys(self, per_token, shift, self._causal)
        shard = BatchShard(shards.cut_values(self, places, per_token, shifted))
        vars(shard).update(vars(self), _whole=self.copy(), _places=places, _lengths=None)
        return shard


class BatchShard(Batch):
    """One context-parallel rank's tokens of a batch. Its bounds, rows and steps are the batch's."""

    _whole: Batch
    _places: Ints
    """Where each token is in the flattened batch."""

    @property
    def indices(self) -> Any:
        """B x L / size: where each token stands in its row of the whole batch."""
        return shards.like(self._places % self._whole[TOKENS].shape[1], self[TOKENS])

    @property
    def lengths(self) -> Any:
        whole = self._whole
        if "attention_mask" in self and not whole._packed:
            counts = (self["attention_mask"] != 0).sum(1)
            return counts if isinstance(counts, np.ndarray) else counts.cpu()
        if whole._lengths is None:
            return None
        counts = whole._real(whole[TOKENS].shape[1]).take(self._places).sum(1)
        return counts if self._from_numpy is None else self._from_numpy(counts)

    @property
    def source_ids(self) -> Any:
        whole = self._whole.source_ids
        found = whole.reshape(-1)[shards.like(self._places, whole)]
        return found if isinstance(found, np.ndarray) else found.to(self[TOKENS].device)


class TupleBatch(BatchFacts, tuple[Any, ...]):
    """A batch of tuple rows, so that ``for x, y in loader`` works."""


class ListBatch(BatchFacts, list[Any]):
    """A batch that is a list."""


class ArrayBatch(BatchFacts, np.ndarray[Any, Any]):
    """A batch that is one NumPy array."""


_BATCH_CLASSES: dict[type, type] = {dict: Batch, tuple: TupleBatch, list: ListBatch}


def as_batch(values: Any) -> Any:
    """Return a batch's values in a form that takes attributes, where there is one."""
    if type(values) is np.ndarray:
        return values.view(ArrayBatch)
    if type(values) in _BATCH_CLASSES:
        return _BATCH_CLASSES[type(values)](values)
    if isinstance(values, tuple) and hasattr(values, "_make"):
        return _named_batch_class(type(values))._make(values)
    return values


@functools.cache
def _named_batch_class(kind: Any) -> Any:
    """Return a named tuple's class with the facts added. A copy or a pickle is the plain tuple."""
    members = {"__reduce__": lambda self: (kind._make, (tuple(self),))}
    return (
        kind if issubclass(kind, BatchFacts) else type(kind.__name__, (kind, BatchFacts), members)
    )


def map_leaves(function: Callable[[Any], Any], value: Any, *, lists: bool = True) -> Any:
    """Apply a function to whatever is no dict, tuple, list or dataclass. The structure stays."""
    kind = type(value)
    if kind is np.ndarray:
        return function(value)
    if kind is dict:
        return {key: map_leaves(function, item, lists=lists) for key, item in value.items()}
    if kind is tuple or (kind is list and lists):
        if value and kind is list and isinstance(value[0], str):
            return value
        return kind([map_leaves(function, item, lists=lists) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_make"):
        result = value._make([map_leaves(function, item, lists=lists) for item in value])
    elif isinstance(value, Batch | TupleBatch | ListBatch):
        plain = next(base(value) for base in _BATCH_CLASSES if isinstance(value, base))
        result = kind(map_leaves(function, plain, lists=lists))
    elif hasattr(kind, "__dataclass_fields__"):
        result = copy.copy(value)
        for name in (field.name for field in dataclasses.fields(value)):
            object.__setattr__(
                result, name, map_leaves(function, getattr(value, name), lists=lists)
            )
    else:
        return function(value)
    if isinstance(value, BatchFacts):
        vars(result).update(vars(value))
    return result
