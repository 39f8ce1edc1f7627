"""The Collator, which makes one batch from its plan, and the form in which it returns the batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import numpy as np

from packhorse.collate.batch import Batch
from packhorse.collate.padding import PaddingRule
from packhorse.collate.shapes import ShapeProbe
from packhorse.collate.shards import Alignment
from packhorse.media.levels import Levels
from packhorse.plan.plan import Plan
from packhorse.sources.base import Source
from packhorse.sources.visit import Visit
from packhorse.store.metadata import Vision
from packhorse.util.arrays import IGNORE, TOKENS, Ints


@dataclass(slots=True)
class Collated:
    """One batch in NumPy, with the counts that the loader's statistics are made from."""

    values: Any
    lengths: Ints | None = None
    tokens: int = 0
    cells: int = 0
    """The room for tokens in the batch, of which ``tokens`` are not padding."""
    cut: tuple[int, int] | None = None
    """How many rows were cut to ``max_length``, and how much they lost."""
    seconds: float = 0.0
    times: dict[str, float] | None = None
    """The part of ``seconds`` spent in each stage of the user's code."""
    skipped: dict[int, str] | None = None
    """The draws that were left out because they failed, and why."""
    dummy_image: bool = False
    wants_filler: bool = False
    """Whether no row is left, and the worker had no other to make a filler like."""
    alignment: Alignment | None = None
    unfinished: dict[str, Levels] | None = None
    """The columns of images that the delivery is to convert, each with its rule."""
    is_plain: bool = False
    """Whether a burst may follow. Unless the collator makes bursts itself, the values are then
    columns in which no row depends on another, so that a batch of more rows can be sliced."""


LightBatch: TypeAlias = tuple[Batch, Ints | None, int, int]
"""A batch of a burst as the caller gets it, with its ``lengths``, ``tokens`` and ``cells``."""


class Collator(ABC):
    """Turns the plan of one batch into arrays. It holds no state, so any worker can run it.

    The attributes say how it makes its batches. A subclass has a field for each that it uses.
    """

    pad_id: int | None = None
    """The id that pads token ids, or None for the tokenizer's."""
    padding: PaddingRule | None = None
    """How rows are padded and cut, if each is padded by itself."""
    probe: ShapeProbe | None = None
    """What finds out which columns are ragged, if rows are padded."""
    labels: bool | str = False
    """The ``labels=`` of ``batch``: True to learn the tokens themselves, or the column to learn."""
    dtype: str = "float32"
    """The type of the numbers that images become."""
    function: Callable[[list[Any]], Any] | None = None
    """The user's ``collate=``, if that makes the batch."""
    packed_columns: tuple[str, ...] = ()
    """The columns that packs are made from if the rows have them, beginning with the token ids."""
    kept: tuple[str, ...] = ()
    """The other columns that packs carry."""
    flat: bool = False
    """Whether all packs of a batch lie in a single row that has no padding."""
    align: int | None = None
    """The multiple that each document of a pack is padded to."""
    vision: Vision | None = None
    """How the model takes images, if the rows are chats for such a model."""
    dummy_image: bool = False
    """Whether a batch without images gets a blank one in a step in which another rank has some."""

    @property
    def kind(self) -> type[Batch]:
        """The class in which the caller gets a batch that is a dict."""
        return Batch

    @property
    def causal(self) -> bool:
        """Whether any ``labels`` that it makes are the tokens themselves, which a model shifts."""
        return self.labels is True

    @property
    def user_code(self) -> bool:
        """Whether collating runs code of the user's."""
        return self.function is not None

    @abstractmethod
    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        """Make the batch that ``plan`` describes."""

    @abstractmethod
    def filler(self, source: Source, visit: Visit) -> Collated:
        """Make a batch of the same form that adds nothing to a loss or a metric."""

    def burst(
        self, source: Source, plan: Plan, firsts: Ints, size: int, convert: Callable[[Any], Any]
    ) -> Iterator[LightBatch] | None:
        """Make the batches of ``size`` units from each of ``firsts`` on, unless slicing can do that.

        It is asked only after a batch that ``is_plain``. ``convert`` turns an array into a tensor.
        """
        return None

    def with_length(self, length: int) -> Self:
        """Return the collator for packs or windows of another length."""
        return self

    def tokens(self, source: Source, plan: Plan) -> Ints | None:
        """Count the tokens of each entry of ``plan.rows``, if that is known without reading."""
        return None

    def targets(self, source: Source, plan: Plan) -> Ints | None:
        """Count the labels of each entry of ``plan.rows``, if that is known without reading."""
        return None

    def image_counts(self, source: Source, plan: Plan) -> Ints | None:
        """Count the images of each entry, if ranks must know of each other's."""
        return None


def padding_row(pad_id: int, width: int, labels: str) -> dict[str, Any]:
    """Return one row of padding whose loss is zero, where a mean over no labels would be NaN."""
    return {
        TOKENS: np.full((1, width), pad_id, np.int64),
        labels: np.full((1, width), IGNORE, np.int64),
        "num_items_in_batch": 1,
    }
