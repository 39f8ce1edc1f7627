"""``masked_mean``, which pools a padded batch in a model by its mask."""

from typing import Any

import numpy as np

from packhorse.errors import PipelineError


def masked_mean(values: Any, mask: Any) -> Any:
    """Return the mean over each row's real positions.

    What lies in the padding has no effect, even NaN. A row that is all padding gives 0.

    Args:
        values: B x T and any further axes, as a NumPy array or a tensor. Gradients flow through.
        mask: B x T, and 0 on the padding.

    Example:
        >>> masked_mean(np.array([[1.0, 3.0, 99.0]]), np.array([[1, 1, 0]])).tolist()
        [2.0]
    """
    if len(mask.shape) != 2 or tuple(mask.shape) != tuple(values.shape[:2]):
        raise PipelineError(
            f"The mask must have the first two axes of the values, {tuple(values.shape[:2])}, "
            f"found {tuple(mask.shape)}."
        )
    real = (mask != 0).reshape(*mask.shape, *[1] * (len(values.shape) - 2))
    counts = real.sum(1).clip(min=1)
    if isinstance(values, np.ndarray):
        sums = np.where(real, values, 0).sum(1, np.promote_types(values.dtype, np.float32))
        return (sums / counts).astype(values.dtype if values.dtype.kind == "f" else sums.dtype)
    kept = values.masked_fill(~real, 0)
    if not kept.is_floating_point():
        return kept.sum(1) / counts
    # A sum in half precision overflows long before the mean does.
    return ((kept.float() if kept.element_size() < 4 else kept).sum(1) / counts).to(kept.dtype)
