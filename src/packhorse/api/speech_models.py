"""Reading from a processor of Transformers how its model takes sound and transcripts."""

import copy
import json
import os
from typing import Any

import numpy as np

from packhorse.api.arguments import encoder_for
from packhorse.errors import PipelineError, TokenizerError, require
from packhorse.media.speech_features import LogMel, Waveform
from packhorse.messages import described, show
from packhorse.store.metadata import Speech
from packhorse.text.hub import TokenizerFiles
from packhorse.text.transcripts import LetterLabels, WhisperLabels

_KERNELS, _STRIDES = (10, 3, 3, 3, 3, 2, 2), (5, 2, 2, 2, 2, 2, 2)
"""The convolutions of wav2vec2, HuBERT, WavLM and MMS, for a processor that has no config."""
_ENGLISH_END = 50256
"""The end token of the Whisper models that know only English."""


def processor_parts(model: Any, transcribed: bool) -> tuple[Any, Any, dict[str, Any]]:
    """Return the feature extractor, the tokenizer and the config of a name, folder or processor."""
    name = None
    if isinstance(model, str | os.PathLike):
        name = os.path.expanduser(os.fsdecode(model))
        model = _load(name, "AutoProcessor" if transcribed else "AutoFeatureExtractor")
    tokenizer = getattr(model, "tokenizer", None)
    name = name or getattr(tokenizer, "name_or_path", None)
    file = TokenizerFiles(name, fetch=False)("config.json") if name else None
    config = json.loads(file.read_bytes()) if file else {}
    return getattr(model, "feature_extractor", model), tokenizer, config


def _load(name: str, loader: str) -> Any:
    load = getattr(require("transformers", "Speech"), loader).from_pretrained
    try:
        found = load(name, trust_remote_code=False)
    except Exception as error:  # Its errors have no common base but this.
        raise TokenizerError(
            f"Transformers can't load a processor for {show(name)}: {described(error)[:200]}. Pass a "
            "Hub name, a folder, or the processor itself."
        ) from None
    TokenizerFiles(name)("config.json")  # It is fetched, as it has the model's limits.
    return found


def features_for(extractor: Any, config: dict[str, Any]) -> Waveform | LogMel:
    """Return what makes the values that a feature extractor does."""
    kind = type(extractor).__name__
    if kind not in ("WhisperFeatureExtractor", "Wav2Vec2FeatureExtractor"):
        raise PipelineError(
            f".speech() takes the name or the processor of Whisper, or of a model that takes samples "
            f"as wav2vec2 does; found a {kind}. For another, call its processor in a .map()."
        )
    rate, mask = int(extractor.sampling_rate), bool(extractor.return_attention_mask)
    whisper = kind == "WhisperFeatureExtractor"
    usual = {"dither": 0, "padding_value": 0} if whisper else {"feature_size": 1}
    for name, value in (usual | {"padding_side": "right"}).items():
        if getattr(extractor, name) != value:
            raise PipelineError(
                f".speech() needs a feature extractor whose {name} is {show(value)}, found "
                f"{show(getattr(extractor, name))}. Set that, or call the processor in a .map()."
            )
    if whisper:
        return LogMel(
            Speech("input_features", rate, mask, width=int(extractor.n_samples)),
            np.ascontiguousarray(np.asarray(extractor.mel_filters, np.float32).T),
            extractor.n_fft,
            extractor.hop_length,
            config.get("max_target_positions", 448),
        )
    kernels, strides = config.get("conv_kernel", _KERNELS), config.get("conv_stride", _STRIDES)
    layers = list(zip(kernels, strides, strict=True))
    if config.get("add_adapter"):
        layers += [(1, config.get("adapter_stride", 2))] * config.get("num_adapter_layers", 3)
    speech = Speech("input_values", rate, mask, float(extractor.padding_value))
    return Waveform(speech, bool(extractor.do_normalize), tuple(layers))


def letter_labels(tokenizer: Any, case: str | None, unknown: str) -> LetterLabels:
    """Return what spells transcripts for a CTC model."""
    if type(tokenizer).__name__ != "Wav2Vec2CTCTokenizer":
        raise _no_tokenizer(tokenizer, "Wav2Vec2CTCTokenizer")
    if unknown == "unk" and tokenizer.unk_token_id is None:
        raise PipelineError('The tokenizer has no unknown token. Pass unknown="remove" or "drop".')
    return LetterLabels(copy.deepcopy(tokenizer), case, unknown)


def whisper_labels(
    tokenizer: Any, language: str | None, task: str | None, by_row: bool
) -> WhisperLabels:
    """Return what makes Whisper's labels, for one language or for that of each row."""
    if not hasattr(tokenizer, "prefix_tokens"):
        raise _no_tokenizer(tokenizer, "WhisperTokenizer")
    asked = copy.copy(tokenizer)  # The user's keeps its settings.
    asked.language, asked.task = language or asked.language, task or asked.task
    if tokenizer.eos_token_id == _ENGLISH_END:
        if by_row or (language or "en").lower() not in ("en", "english") or task == "translate":
            raise PipelineError("This Whisper only transcribes English. Take a multilingual one.")
        asked.language = asked.task = None
    elif asked.language is None and not by_row:
        raise PipelineError(
            "Whisper's labels begin with their language, which it is also given when it generates. "
            'Pass it, as in language="en", or name a column with language_column=.'
        )
    else:
        asked.task = asked.task or "transcribe"
    codes = require("transformers.models.whisper.tokenization_whisper", "Speech").TO_LANGUAGE_CODE
    codes = codes | {code: code for code in codes.values()}
    # Only the latest models have the last of these languages.
    added = tokenizer.added_tokens_encoder
    codes = {name: code for name, code in codes.items() if f"<|{code}|>" in added}
    if asked.language is not None and asked.language.lower() not in codes:
        raise PipelineError(
            f'Whisper has no language {show(asked.language)}. Pass a name or a code, such as "french" '
            'or "fr", or name a column with language_column=.'
        )
    prefixes = {}
    for name, asked.language in (codes if by_row else {"": asked.language}).items():  # noqa: B020
        prefixes[name] = asked.prefix_tokens[1:]
    return WhisperLabels(encoder_for(tokenizer, None), prefixes, tokenizer.eos_token_id)


def _no_tokenizer(found: Any, wanted: str) -> TokenizerError:
    has = "none" if found is None else f"a {type(found).__name__}"
    return TokenizerError(
        f"Transcripts need a processor with a {wanted}, and this has {has}. Pass such a processor, or "
        "text=None for batches without labels."
    )
