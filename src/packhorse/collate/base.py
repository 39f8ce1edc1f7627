"""The Collator, and what it gives."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from packhorse.collate.batch import Batch
from packhorse.plan.plan import Plan
from packhorse.sources.base import Source
from packhorse.sources.visit import Visit
from packhorse.util.arrays import IGNORE, TOKENS, Ints


@dataclass(slots=True)
class Collated:
    """A batch's values in NumPy. ``cells`` is the room for tokens that ``tokens`` of them fill."""

    values: Any
    lengths: Ints | None = None
    tokens: int = 0
    cells: int = 0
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


class Collator(ABC):
    """Turns the plan of one batch into arrays. It holds no state, so any worker can run it."""

    kind: ClassVar[type[Batch]] = Batch

    @property
    def user_code(self) -> bool:
        """Whether collating runs code of the user's."""
        return False

    @abstractmethod
    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        """The batch that ``plan`` describes."""

    @abstractmethod
    def filler(self, source: Source, visit: Visit) -> Collated:
        """A batch of the same form that adds nothing to a loss or a metric."""

    def tokens(self, source: Source, plan: Plan) -> Ints | None:
        """How many tokens each entry of ``plan.rows`` brings, if that is known without reading."""
        return None

    def targets(self, source: Source, plan: Plan) -> Ints | None:
        """How many labels each entry of ``plan.rows`` brings, if that is known without reading."""
        return None

    def image_counts(self, source: Source, plan: Plan) -> Ints | None:
        """How many images each entry brings, if ranks must know of each other's."""
        return None


def padding_row(pad_id: int, width: int, labels: str) -> dict[str, Any]:
    """One row of padding whose loss is zero, where a mean over no labels would be NaN."""
    return {
        TOKENS: np.full((1, width), pad_id, np.int64),
        labels: np.full((1, width), IGNORE, np.int64),
        "num_items_in_batch": 1,
    }
