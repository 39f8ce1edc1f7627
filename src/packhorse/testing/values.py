"""Comparing batches, and failing a check."""

from typing import Any

from packhorse.errors import ContractError
from packhorse.util.compare import frozen


def expect(holds: object, otherwise: str) -> None:
    """Fail the check unless something holds."""
    if not holds:
        raise ContractError(otherwise)


def comparable(batch: Any) -> Any:
    """Return a batch's values, and those of its facts that do not depend on the rank."""
    rows = getattr(batch, "rows", ())
    return frozen(batch), frozen(rows), getattr(batch, "epoch", 0), getattr(batch, "filler", False)


def same_batch(first: Any, second: Any) -> bool:
    """Return whether two batches have equal values, types, rows and epoch.

    Args:
        first: A batch of arrays or tensors.
        second: Another.
    """
    return bool(comparable(first) == comparable(second))
