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
    """Check that in `model(**batch)`, a packed document's logits do not depend on its neighbour.

    It changes only a document's neighbour, and demands that the document's logits do not change at
    all, in any precision. They must also be those of the document alone. That takes four forward
    passes over 104 tokens. The model runs in evaluation mode, without gradients, on its own device
    and with its own attention backend. It is left as it was.

    Args:
        model: A torch module that takes a packed batch.
        vocab_size: The number of ids, for a model with no `config`.
        layout: The layout of the packs, `"rows"` or `"flat"`.
        tolerance: The most that the result may be. The default is what rounding explains in the
            model's type.

    Returns:
        How far the usual token's logits are from those alone, as a share of the largest logit.

    Raises:
        ContractError: If the model fails the check.
    """
    torch = require("torch", "check_isolation")
    checks.one_of("layout", layout, ("rows", "flat"))
    if tolerance is None:
        exact = all(each.element_size() >= 4 and each.is_cpu for each in model.parameters())
        tolerance = 1e-4 if exact and not torch.is_autocast_enabled("cpu") else 4e-2
    return check_model(model, layout == "flat", vocab_size=vocab_size, tolerance=tolerance)
