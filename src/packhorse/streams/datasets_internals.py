"""The private parts of the ``datasets`` library that Packhorse reads.

An IterableDataset does not say which operators it has been through, and after ``take``, ``skip`` or
mixing, its shards hold other rows than the whole does. So its chain of operators is read from
``_ex_iterable``, and each is known by the name of its class.

If a release renames one, such a dataset is read as one shard. Its rows stay right, but ranks no
longer share the reading, and the states that were saved before are refused.
"""

from typing import Any

_READERS = ("ExamplesIterable", "ArrowExamplesIterable")
_ROW_BY_ROW = (
    "MappedExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
)


def can_be_sharded(dataset: Any) -> bool:
    """Return whether this is a ``datasets`` iterable whose shards together hold just its rows."""
    if not type(dataset).__module__.startswith("datasets."):
        return False
    step: Any = getattr(dataset, "_ex_iterable", None)
    while type(step).__name__ in _ROW_BY_ROW:
        if getattr(step, "with_indices", False) or getattr(step, "batched", False):
            return False
        step = step.ex_iterable
    return type(step).__name__ in _READERS
