"""Notice that a new Loader replays a shuffled epoch, as one that is made for each epoch does."""

from packhorse.errors import warn
from packhorse.util.hashing import digest

_given: dict[str, bool] = {}
"""The pipelines that a Loader has run from epoch 0, and whether one has been warned of."""


def note_first_epoch(facts: object) -> None:
    """Warn, once, if a Loader with the same facts has begun at epoch 0 before.

    It is no refusal, because a second run of an experiment is promised the same batches.
    """
    key = digest(facts)
    if _given.get(key) is False:
        warn(
            "Another Loader has already given epoch 0 of this data, in the same order. Make one "
            "Loader and loop over it once for each epoch, or pass epoch=."
        )
    _given[key] = key in _given
