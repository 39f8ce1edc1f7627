"""Checking a trainer's model against the batches that it gets, in its first step.

Isolation depends on the call as much as on the model: a step may leave out the positions, or add a
mask. So the probe waits for the first call with a pack, and is given the same arguments. That is
also where sharded weights can be run, and where every rank is at the same point.
"""

import contextlib
import inspect
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from packhorse.api.isolation import (
    UntestableModelError,
    check_model,
    in_planes,
    remedy_for,
    with_aligned_bounds,
)
from packhorse.collate.packs import PackedBatch, sliding_window
from packhorse.errors import PipelineError, require
from packhorse.pipeline import Pipeline
from packhorse.util.arrays import TOKENS
from packhorse.workers import torch_internals

_PADDED = (TOKENS, "attention_mask")
_STEPS = 8
"""How many steps are watched for a call with a pack, which some models never get."""
_steps_watched: weakref.WeakKeyDictionary[Any, Counter[Any]] = weakref.WeakKeyDictionary()
"""For each model and form of batch, how many of those steps are over."""
_poolers: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()
"""For each model, the names of the modules that find the end of a row by its padding."""


@contextlib.contextmanager
def checked_step(models: Iterable[Any], pipeline: Pipeline, batch: Any) -> Iterator[None]:
    """Wrap one step of a trainer, and in the first ones refuse a model that would misread the batch."""
    collator = pipeline.collator
    form, models = (pipeline.isolated, collator.flat), list(models)
    for model in models:
        if model not in _poolers:
            _poolers[model] = [
                name for name, module in model.named_modules() if _pools_last_token(module)
            ]
        for name in _poolers[model]:
            _check_padding(model.get_submodule(name), pipeline, batch)
    models = [
        model for model in models if _steps_watched.setdefault(model, Counter())[form] < _STEPS
    ]
    if not models:
        yield
        return
    modules = [module for model in models for module in model.modules()]
    hooks: dict[Any, Any] = {}
    traced: list[tuple[Any, ...]] = []
    if isinstance(batch, PackedBatch):
        compiler, pack = require("torch", "Checking a model").compiler, batch.copy()
        check = compiler.disable(lambda *call: _before_call(hooks, pack, pipeline, *call))

        def hook(*call: Any) -> None:
            if not compiler.is_compiling():
                check(*call)
            elif not traced:  # The check would break the graph, so it waits for the step.
                traced.append(call)

        hooks |= {
            module: module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
            for module in modules
            if TOKENS in _signature(module).parameters
        }
    waiting = len(hooks)
    try:
        yield
        for call in traced:
            check(*call)
        for model in models:
            _steps_watched[model][form] += 1 if 0 < len(hooks) == waiting else _STEPS
    finally:
        _unhook(hooks, list(hooks))


def _pools_last_token(module: Any) -> bool:
    """Return whether a module classifies the last token that is not its config's padding id."""
    config = getattr(module, "config", None)
    pools = hasattr(module, "score") or getattr(config, "model_type", None) == "ctrl"
    return config is not None and pools and "SequenceClassification" in type(module).__name__


def _check_padding(module: Any, pipeline: Pipeline, batch: Any) -> None:
    """Refuse a classifier whose padding id is not the one that the batches are padded with."""
    wanted = getattr(module.config.get_text_config(), "pad_token_id", None)
    if (rule := pipeline.collator.padding) is not None and pipeline.pads:
        if rule.left or (wanted is None and rule.multiple == 1):
            return
        pad_id, ours = pipeline.pad_id, f"Pass pad_id={wanted} to .batch() or .bucket(), or set"
    else:  # The user's collate= pads, so only its batch can tell.
        ids, mask = (batch.get(n) if isinstance(batch, Mapping) else None for n in _PADDED)
        if ids is None or mask is None or mask.ndim != 2 or mask.shape != ids.shape:
            return
        if not len(padding := ids[:, -1][(mask[:, -1] == 0) & (mask[:, 0] != 0)]):
            return
        pad_id, ours = int(padding[0]), f"Pad with {wanted}, or set"
    if wanted != pad_id:
        raise PipelineError(
            f"{type(module).__name__} finds the end of a row by its pad_token_id, {wanted}, but the "
            f"batches are padded with {pad_id}, so it would classify the padding. "
            f"{'Set' if wanted is None else ours} model.config.pad_token_id = {pad_id}."
        )


def _signature(module: Any) -> inspect.Signature:
    """Return the signature of a module's ``forward``, or of the model within a compiled one."""
    try:
        return inspect.signature(torch_internals.uncompiled(module).forward)
    except (AttributeError, TypeError, ValueError):
        return inspect.Signature()


def _unhook(hooks: dict[Any, Any], modules: Iterable[Any]) -> None:
    for module in modules:
        if module in hooks:
            hooks.pop(module).remove()


def _before_call(
    hooks: dict[Any, Any],
    batch: PackedBatch,
    pipeline: Pipeline,
    module: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> None:
    """Probe a module that is about to be given the pack. Its verdict holds for those within it."""
    if module not in hooks:  # Compiled code goes on calling a hook that has been removed.
        return
    torch = require("torch", "Checking a model")
    given = dict(zip(_signature(module).parameters, args, strict=False)) | kwargs
    ids: Any = given.get(TOKENS)
    if not torch.is_tensor(ids) or not ids.cpu().long().equal(batch[TOKENS].cpu()):
        return
    within = {each: hooks.pop(each) for each in module.modules() if each in hooks}
    try:
        _check_window(module, given.get("attention_mask"))
        size = None if hasattr(module, "config") else _embedding_size(module, torch)
        compiled = torch_internals.uncompiled(module) is not module
        with torch.compiler.set_stance("force_eager") if compiled else contextlib.nullcontext():
            call = partial(_probe_arguments, given, batch)
            check_model(module, pipeline.collator.flat, call, size, None, remedy_for(pipeline))
    except UntestableModelError:  # It takes more than a pack has. A module within it may not.
        hooks.update(within)
        _unhook(hooks, [module])
    finally:
        _unhook(within, [each for each in within if each not in hooks])


def _embedding_size(module: Any, torch: Any) -> int | None:
    """Return how many ids a model of the user's own is sure to take."""
    tables = (each for each in module.modules() if isinstance(each, torch.nn.Embedding))
    return min((table.num_embeddings for table in tables), default=None)


def _check_window(module: Any, mask: Any) -> None:
    """Refuse a 4D mask that reaches beyond the model's sliding window.

    Transformers takes such a mask as it is, in place of the one with a layer's window.
    """
    config = getattr(module, "config", None)
    if getattr(mask, "ndim", 0) != 4 or not hasattr(config, "get_text_config"):
        return
    assert config is not None
    window = sliding_window(vars(config.get_text_config()))
    if window and (mask == 0 if mask.is_floating_point() else mask).tril(-window).any():
        raise PipelineError(
            f"{type(module).__name__} has a sliding window of {window:,} tokens, and the "
            "attention_mask that it is given reaches further. Leave the mask out: the model makes "
            "one for each layer from position_ids."
        )


def _probe_arguments(
    given: Mapping[str, Any], real: PackedBatch, probe: PackedBatch
) -> dict[str, Any]:
    """Return arguments for the probe that are like those the model was given for a real batch."""
    if getattr(given.get("position_ids"), "ndim", 2) == 3:
        planes = in_planes(probe)["position_ids"][: len(given["position_ids"])]
    else:
        planes = probe["position_ids"]
    known = with_aligned_bounds(probe) | {
        "position_ids": planes,
        "segment_ids": probe.segment_ids(),
    }
    made: dict[str, Any] = {}
    for name, value in given.items():
        if name == "fused_lm_head":  # With it, a model that TRL has patched gives no logits.
            continue
        if value is None or isinstance(value, bool):
            made[name] = value
        elif name in known:
            made[name] = known[name]
        elif name == "attention_mask":
            made[name] = _mask_like(value, probe)
        elif name == "images":
            made[name] = value[:0]
        elif name.startswith(("num_items_in_batch", "pixel_")):
            continue
        elif isinstance(value, int | float | str):
            made[name] = value
        elif name not in real or "mask" in name:
            raise UntestableModelError(name)
    return made


def _mask_like(mask: Any, probe: PackedBatch) -> Any:
    """Return the probe's attention mask, in the form of the mask that the model was given."""
    if isinstance(mask, Mapping):
        return {kind: _mask_like(each, probe) for kind, each in mask.items()}
    if not hasattr(mask, "ndim"):
        return probe.flex_mask()
    if mask.ndim == 2:  # Patched models read the documents' numbers from it, and others leak.
        return probe.segment_ids().to(mask.dtype)
    dense = probe.dense_mask(mask.dtype if mask.is_floating_point() else bool).to(mask.dtype)
    return dense if mask.ndim == 4 else dense[:, 0]
