"""Whether a model keeps packed documents apart: by running it, or else by its config.

The probe is four forward passes over about a hundred tokens. It draws no random numbers and is the
same on every rank, so ranks that share a model stay in step and come to one verdict.
"""

import contextlib
import inspect
import math
import random
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from packhorse.collate.packs import ALIGNED_BOUNDS, PackedBatch, fill_packs
from packhorse.collate.vision import LLAVA, QWEN
from packhorse.errors import ContractError, PipelineError, require
from packhorse.messages import show
from packhorse.pipeline import Pipeline
from packhorse.util.arrays import TOKENS, Ints, Ragged

ModelInputs: TypeAlias = Callable[[PackedBatch], Mapping[str, Any]]
"""A function that returns the arguments that a model gets for a batch."""

REMEDY = "Leave out .pack(), and train on padded batches: .bucket(max_tokens=..., labels=True)."
_WINDOWS_REMEDY = (
    "Write .windows(length, labels=True), in which documents see each other, or train on padded "
    "batches: .bucket(max_tokens=..., labels=True)."
)
_PAIRS, _LENGTH = 4, 13
_COMPARED = 2048
"""How many of a token's logits are kept."""

# What the probe finds with Transformers 5.27, in torch's own layers.
_FAMILIES = """
    bailing_hybrid bamba big_bird bloom camembert cpmant data2vec-text deberta-v2 deepseek_v4
    distilbert falcon_h1 falcon_mamba granitemoehybrid jamba lfm2 lfm2_moe mamba mamba2
    megatron-bert minimax modernbert mpt nemotron_h olmo_hybrid openai-gpt qwen3_next
    recurrent_gemma rembert roberta roberta-prelayernorm roformer rwkv xlm xlm-roberta
    xlm-roberta-xl xlnet xlstm zamba zamba2
"""
_UNLESS_ALL_ATTENTION = ("granitemoehybrid", "lfm2", "lfm2_moe")
_LAYERS = re.compile("mamba|conv|linear|hybrid|recurrent|compress")
_FOUR_PLANES = ("qwen2_vl", "qwen2_5_vl", "qwen2_5_omni", "glm4v", "glm4v_moe", "glm_ocr")
"""The models that take the bounds of documents only from positions in four planes."""


class DocumentLeakError(ContractError, PipelineError):
    """A model has failed the check that it keeps packed documents apart."""


class UntestableModelError(PipelineError):
    """The model can't be run on documents of token ids alone."""


def remedy_for(pipeline: Pipeline) -> str:
    """Return the way out for a model that lets a pipeline's documents see each other."""
    return REMEDY if pipeline.packed else _WINDOWS_REMEDY


def check_packs(pipeline: Pipeline, model: Any) -> None:
    """Refuse packs for a model that leaks, or else for the one whose config is beside the tokenizer."""
    collator, remedy = pipeline.collator, remedy_for(pipeline)
    if not pipeline.isolated:
        if model is not None:
            raise PipelineError(
                "model= is checked against packs, and there are none. Leave it out."
            )
        return
    planes = collator.vision is not None and collator.vision.family == QWEN
    if model is not None:
        if not hasattr(model, "modules"):
            raise PipelineError(f"model must be a torch module, found {show(model)}.")
        vocab_size = None if hasattr(model, "config") else pipeline.source.info.vocabulary.size
        aligned = collator.align and (collator.vision is None or collator.vision.family != LLAVA)
        call: ModelInputs = in_planes if planes else with_aligned_bounds if aligned else dict
        check_model(model, collator.flat, call, vocab_size, None, remedy)
    elif kind := _leaking_type(pipeline.source.info.vocabulary.model, planes):
        chats = " Its chats can be packed after .chat(processor)." if kind.endswith("_vl") else ""
        raise PipelineError(
            f"The config beside the tokenizer has the model_type {show(kind)}, which does not keep "
            f"packed documents apart. {remedy}{chats} If the packs are for another model, or for one "
            "with kernels that read seq_idx, pass it to have it checked: .batch(size, model=model)."
        )


def _leaking_type(config: Mapping[str, Any], planes: bool) -> str | None:
    """Return a model's type if its config shows that it leaks, and otherwise None."""
    kind, layers = config.get("model_type", ""), config.get("layer_types") or ()
    if _LAYERS.search(str(layers)) or (kind in _FOUR_PLANES and not planes):
        return str(kind)
    if kind in _FAMILIES.split() and not (layers and kind in _UNLESS_ALL_ATTENTION):
        return str(kind)
    return _leaking_type(config["text_config"], planes) if config.get("text_config") else None


def in_planes(batch: PackedBatch) -> PackedBatch:
    """Return a batch of text with its positions as Qwen2-VL takes them."""
    return batch | {"position_ids": batch["position_ids"].expand(4, -1, -1)}


def with_aligned_bounds(batch: PackedBatch) -> PackedBatch:
    """Return a batch that has no padding with the keys that ``pack(align=)`` adds."""
    return batch | dict.fromkeys(ALIGNED_BOUNDS, batch["cu_seq_lens_q"])


def check_model(
    model: Any,
    flat: bool,
    call: ModelInputs = dict,
    vocab_size: int | None = None,
    tolerance: float | None = None,
    remedy: str = REMEDY,
) -> float:
    """Raise unless packed documents have outputs of their own, which are those that they have alone.

    Returns how far the usual token's are from those alone, as a share of the largest. ``tolerance``
    limits that, and by default allows for any precision. It allows a neighbour no effect at all.
    """
    torch, name = require("torch", "Checking a model"), type(model).__name__
    config = getattr(model, "config", None)
    vocab_size = vocab_size or getattr(getattr(config, "text_config", config), "vocab_size", None)
    parameter = next(model.parameters(), None)
    if vocab_size is None or parameter is None:
        raise UntestableModelError(f"{name} has no config.vocab_size. Pass vocab_size=.")
    ids = _documents(min(vocab_size, 1000))
    plain = hasattr(config, "model_type") and TOKENS in inspect.signature(model.forward).parameters
    if tolerance is None:  # A model of the user's own may count positions along the whole row.
        tolerance = 0.1 if plain else math.inf

    def outputs(documents: Ints, rows: int, alone: bool = False) -> Any:
        """Return the outputs for the second document of each pair."""
        batch = _batch(documents, rows, torch).to(_device(parameter, torch))
        inputs = {TOKENS: batch[TOKENS], "use_cache": False} if alone and plain else call(batch)
        with _evaluating(model, batch[TOKENS].device, torch):
            found = _by_token(model(**inputs), batch[TOKENS].shape, torch)
        return found.reshape(_PAIRS, 2, _LENGTH, -1)[:, 1] if found.ndim else found.view(1, 1, 1)

    # The first documents change places. New tokens would change the number that each expert of a
    # mixture gets, and with that the rounding of the others.
    swapped = np.stack([np.roll(ids[:, 0], 1, axis=0), ids[:, 1]], axis=1)
    try:
        alone, control = (outputs(each, 2 * _PAIRS, alone=True) for each in (ids, swapped))
    except Exception as error:
        raise UntestableModelError(
            f"{name} gives no logits for {TOKENS} alone: {error!r}."
        ) from error
    try:
        first, second = (outputs(each, 1 if flat else _PAIRS) for each in (ids, swapped))
    except Exception as error:
        raise DocumentLeakError(
            f"{name} does not take a packed batch: {error!r}. {remedy}"
        ) from error

    if not alone.isfinite().all() or not alone.any():
        raise UntestableModelError(
            f"{name}'s logits are all zero, or are not finite. Give it weights first."
        )
    largest = float(alone.abs().max())
    change = float((first - second).abs().amax((1, 2)).median()) / largest
    # Some kernels round a row by its place in the batch, and a loss is summed in another order.
    noise = 4 * float((alone - control).abs().max()) / largest
    if not change <= max(noise, 1e-6 if alone.numel() > 1 else 1e-5):
        raise DocumentLeakError(
            f"{name} does not keep packed documents apart: when only its neighbour changes, a "
            f"document's output changes by {change:.2g} of the largest. {remedy}"
        )
    difference = float((first - alone).abs().amax(2).median()) / largest
    if not difference <= max(noise, tolerance):
        raise DocumentLeakError(
            f"{name} does not treat a packed document as it does one alone: their outputs differ by "
            f"{difference:.2g} of the largest, and rounding explains {tolerance:.2g}. {remedy}"
        )
    return difference


def _documents(size: int) -> Ints:
    """Make pairs of documents. The low ids are seldom images, and the lowest may be padding."""
    return np.random.default_rng(0).integers(min(4, size // 4), size, (_PAIRS, 2, _LENGTH))


def _batch(documents: Ints, rows: int, torch: Any) -> PackedBatch:
    """Pack the pairs of documents into a batch of so many rows."""
    each = np.arange(2 * _PAIRS)
    runs = Ragged(documents.reshape(-1), np.arange(0, documents.size + 1, _LENGTH))
    bounds = np.arange(0, len(each) + 1, len(each) // rows)
    values, used, _ = fill_packs(
        runs, each, each * 0, runs.lengths(), bounds, documents.size // rows, 0
    )
    batch = PackedBatch(
        {k: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for k, v in values.items()}
    )
    batch._lengths, batch._from_numpy = used, torch.from_numpy
    return batch


def _device(parameter: Any, torch: Any) -> Any:
    """Return the device for the inputs. Offloaded weights lie on none, and their hooks move inputs."""
    return torch.device("cpu") if parameter.is_meta else parameter.device


def _by_token(output: Any, shape: tuple[int, ...], torch: Any) -> Any:
    """Return the first of a model's outputs that has a vector for each token, or else its loss."""
    output = list(output.values()) if isinstance(output, Mapping) else output
    parts = output if isinstance(output, list | tuple) else [getattr(output, "logits", output)]
    parts = [getattr(part, "full_tensor", part.detach)() for part in parts if torch.is_tensor(part)]
    for part in parts:
        if part.ndim == 3 and part.shape[:2] == shape:
            # Tokens that a model never gives have the lowest logit that there is.
            kept = part[..., :_COMPARED].float().cpu()
            return kept.masked_fill(kept <= torch.finfo(torch.float16).min, 0)
    loss, *_ = (part for part in parts if part.ndim == 0 and part.dtype == torch.float32)
    return loss.cpu()


@contextlib.contextmanager
def _evaluating(model: Any, device: Any, torch: Any) -> Iterator[None]:
    """Evaluate without gradients, and then leave the model and the generators as they were."""
    modes = [(module, module.training) for module in model.modules()]
    states = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type), torch.no_grad():
            for module, _ in modes:  # Not by eval(), in which some layers merge their weights.
                module.training = False
            yield
    finally:
        for module, training in modes:
            module.training = training
        random.setstate(states[0])
        np.random.set_state(states[1])
        # Or else autocast would go on using the weights that it has cast without gradients.
        torch.clear_autocast_cache()
