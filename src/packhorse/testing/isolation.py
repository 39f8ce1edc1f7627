"""Whether a model keeps packed documents apart. Some families do not, and say nothing."""

from typing import Any

import numpy as np

from packhorse.errors import ContractError, PipelineError, require
from packhorse.inputs import from_tokens
from packhorse.run.loader import Loader

_LENGTHS = (9, 14, 7, 12, 11)
_PACK = 32
_REMEDY = "Use padded batches, .batch(size, labels=True), or give the model batch.dense_mask()."


def check_isolation(
    model: Any,
    *,
    vocab_size: int | None = None,
    layout: Any = "rows",
    tolerance: float | None = None,
) -> float:
    """Check that ``model(**batch)`` gives each packed document the logits that it has alone.

    Returns the largest difference, as a share of the largest logit. ``tolerance`` defaults to what
    rounding explains in the model's type. The model runs in evaluation mode, without gradients, on
    its own device and with its own attention backend; it is left as it was.
    """
    torch = require("torch", "check_isolation")
    if vocab_size is None:
        config = getattr(model, "config", None)
        vocab_size = getattr(getattr(config, "text_config", config), "vocab_size", None)
    if vocab_size is None:
        raise PipelineError("The model has no config.vocab_size. Pass vocab_size=.")
    parameter = next(model.parameters())
    if tolerance is None:
        tolerance = 1e-4 if parameter.element_size() >= 4 else 4e-2

    # The low ids are ordinary tokens in nearly every vocabulary, where high ones may be images.
    generator = np.random.default_rng(0)
    documents = [generator.integers(0, min(vocab_size, 1000), length) for length in _LENGTHS]
    packs = from_tokens(documents).pack(_PACK, method="greedy", layout=layout).batch(2)
    batch = Loader(packs, rank=0, world_size=1)[0].to(parameter.device)

    def logits(**inputs: Any) -> Any:
        output = model(**inputs)
        return getattr(output, "logits", output).float()

    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            alone = torch.cat(
                [
                    logits(input_ids=torch.tensor(ids)[None].to(parameter.device))[0]
                    for ids in documents
                ]
            )
            try:
                packed = logits(**batch)[batch.segment_ids() > 0]
            except Exception as error:
                raise ContractError(
                    f"{type(model).__name__} does not take a packed batch: {error!r}. {_REMEDY}"
                ) from error
    finally:
        for module, training in modes:
            module.training = training

    difference = float((packed - alone).abs().max() / alone.abs().max())
    if not difference <= tolerance:
        raise ContractError(
            f"{type(model).__name__} does not keep packed documents apart: their logits differ from "
            f"those alone by {difference:.2g} of the largest, and rounding explains {tolerance:.2g}. "
            f"{_REMEDY}"
        )
    return difference
