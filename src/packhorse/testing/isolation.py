"""The check that a model keeps packed documents apart. Some families do not, and say nothing."""

from typing import Any

from packhorse.api.isolation import check_model
from packhorse.errors import require
from packhorse.util import checks


def check_isolation(
    model: Any,
    *,
    vocab_size: int | None = None,
    layout: Any = "rows",
    tolerance: float | None = None,
) -> float:
    """Check that in ``model(**batch)``, a packed document's logits do not depend on its neighbour.

    They must also be those that it has alone. Returns how far the usual token's are from that, as a
    share of the largest logit; ``tolerance`` is the limit for it, by default what rounding explains
    in the model's type. The model runs in evaluation mode, without gradients, on its own device and
    with its own attention backend; it is left as it was.
    """
    torch = require("torch", "check_isolation")
    checks.one_of("layout", layout, ("rows", "flat"))
    if tolerance is None:
        exact = all(each.element_size() >= 4 and each.is_cpu for each in model.parameters())
        tolerance = 1e-4 if exact and not torch.is_autocast_enabled("cpu") else 4e-2
    return check_model(model, layout == "flat", vocab_size=vocab_size, tolerance=tolerance)
