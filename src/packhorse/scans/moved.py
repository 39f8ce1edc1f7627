"""Whether a map has moved the voxels of a piece, or has only changed their values."""

import numpy as np

from packhorse.util.arrays import Array

_MOST_LEVELS, _VOXELS_A_LEVEL = 256, 16
_ALIKE = 0.5


def has_moved(before: Array, after: Array) -> bool | None:
    """Compare one channel of a piece before and after the maps. None if it is too plain to tell.

    The best function from old values to new ones undoes any window, scale or renaming of labels.
    What is then left of ``before`` must have its edges where ``after`` has them, along each axis.

    >>> image = np.random.default_rng(0).normal(size=(32, 32))
    >>> has_moved(image, image.clip(0, 1)), has_moved(image, image[::-1])
    (False, True)
    """
    before, after = (
        np.nan_to_num(each.astype(np.float32)).astype(float) for each in (before, after)
    )
    if not np.ptp(after) or not np.ptp(before):
        return None
    order = np.argsort(before, axis=None)
    steps = np.diff(after.ravel()[order])
    if (steps >= 0).all() or (steps <= 0).all():
        return False
    levels = np.unique(before, return_inverse=True)[1].reshape(before.shape)
    most = min(_MOST_LEVELS, max(2, before.size // _VOXELS_A_LEVEL))
    if levels.max() >= most:
        levels = levels * most // (levels.max() + 1)
    expected = np.bincount(levels.ravel(), after.ravel()) / np.bincount(levels.ravel())
    # A function that is fitted in steps does worse on a smooth image than the image itself.
    return not any(_aligned(guess, after) for guess in (expected[levels], before))


def _aligned(ours: Array, theirs: Array) -> bool:
    """Whether the steps between neighbours are alike along each axis, and most so with no shift."""
    for axis in range(ours.ndim):
        a, b = (np.moveaxis(np.diff(each, axis=axis), axis, 0) for each in (ours, theirs))
        shifted = max((a[1:] * b[:-1]).sum(), (a[:-1] * b[1:]).sum())
        if b.any() and (a * b).sum() <= max(
            shifted, _ALIKE * np.sqrt((a * a).sum() * (b * b).sum())
        ):
            return False
    return True
