"""Making an Encoder of whatever the user gives as a tokenizer: a name, a path or an object."""

import contextlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers

from packhorse.errors import TokenizerError
from packhorse.messages import printable, show
from packhorse.sources.base import Source
from packhorse.text import auto_tokenizer
from packhorse.text.encoder import ByteEncoder, Encoder, UserEncoder
from packhorse.text.hub import HUB_NAME, TokenizerFiles
from packhorse.text.huggingface import HuggingFaceEncoder, TokenizerConfig
from packhorse.text.templates import rules_of_object
from packhorse.text.tokenizers_internals import backend_of

_CHOICES = 'Pass a Hub name such as "openai-community/gpt2", a local file or folder, or "bytes".'
_SETTINGS = ("tokenizer_config.json", "config.json", "special_tokens_map.json", "added_tokens.json")
_ARCHITECTURE = ["model_type", "architectures", "is_encoder_decoder", "is_decoder", "alibi"]
_ARCHITECTURE += ["sliding_window", "use_sliding_window"]


def resolve(tokenizer: Any, version: str | None = None) -> Encoder:
    """Return the encoder for a name, a path or an object."""
    if isinstance(tokenizer, str) and tokenizer == "bytes":
        return ByteEncoder()
    if isinstance(tokenizer, str | os.PathLike):
        return _by_name(os.path.expanduser(os.fsdecode(tokenizer)))
    backend = backend_of(tokenizer)
    # A class of the user's own may do more in encode than the backend that it wraps.
    library = str(getattr(getattr(type(tokenizer), "encode", None), "__module__", None) or "")
    from_library = backend is tokenizer or library.startswith(("transformers.", "tokenizers."))
    model = model_of(tokenizer)
    if isinstance(backend, tokenizers.Tokenizer) and from_library:
        try:
            text = backend.to_str().encode()
        except Exception:  # It has a component written in Python.
            return UserEncoder(tokenizer, version, model)
        eos, pad = (getattr(tokenizer, role, None) for role in ("eos_token", "pad_token"))
        name = str(getattr(tokenizer, "name_or_path", "") or type(tokenizer).__name__)
        config = TokenizerConfig(eos and str(eos), pad and str(pad), model)
        config = replace(config, inputs=rules_of_object(tokenizer, backend), original=tokenizer)
        return HuggingFaceEncoder(name, text, config, from_object=True)
    if not isinstance(tokenizer, type) and callable(getattr(tokenizer, "encode", None)):
        return UserEncoder(tokenizer, version, model)
    raise TokenizerError(
        f"Expected a tokenizer or an object with an encode method, found {show(tokenizer)}. {_CHOICES}"
    )


def model_of(tokenizer: Any) -> dict[str, Any]:
    """Return what is known of the architecture of the model that a tokenizer object belongs to."""
    name = getattr(tokenizer, "name_or_path", None)
    if not isinstance(name, str):
        return {}
    return _architecture(_model_config(TokenizerFiles(name, fetch=False)))


def splitting_in(source: Source) -> str | None:
    """Work out ``splitting`` for a store that does not record it, if its tokenizer's file is here."""
    root = source.provenance.root
    if root.recipe is None or root.info.vocabulary.name is None:
        return None
    name, recipe = root.info.vocabulary.name, root.recipe
    file = name if os.path.isfile(name) else TokenizerFiles(name, fetch=False)("tokenizer.json")
    with contextlib.suppress(TokenizerError):
        if file is not None and (encoder := resolve(file)).cache_key == recipe.get("tokenizer"):
            return encoder.splitting
    return None


def _model_config(files: TokenizerFiles) -> dict[str, Any]:
    """Read the model's settings, if any. In a folder of the user's, ``config.json`` may be anything."""
    try:
        return _read_settings(files("config.json"))
    except TokenizerError:
        return {}


def _architecture(model_config: dict[str, Any]) -> dict[str, Any]:
    facts = {key: model_config[key] for key in _ARCHITECTURE if model_config.get(key) is not None}
    if isinstance(kinds := model_config.get("layer_types"), list):
        facts["layer_types"] = sorted(set(map(str, kinds)))
    if isinstance(text := model_config.get("text_config"), dict):
        facts["text_config"] = _architecture(text)
    return facts


def _by_name(name: str) -> Encoder:
    path = Path(name)
    if path.is_file():
        # Only the standard name ties a file to the settings that lie beside it.
        files = TokenizerFiles(str(path.parent) if path.name == "tokenizer.json" else "")
        return HuggingFaceEncoder(name, _read(path), _tokenizer_config(files))
    files = TokenizerFiles(name)
    local = files.folder is not None
    if not local and not HUB_NAME.fullmatch(name):
        raise TokenizerError(f"There is no tokenizer file or folder {show(name)}. {_CHOICES}")
    if (file := files("tokenizer.json")) is not None:
        return _as_transformers_loads(name, file, files)
    if files.unreachable or not (
        files("tokenizer_config.json") or (local and files("config.json"))
    ):
        where = "in that folder" if local else "on the Hub, or the Hub can't be reached"
        login = "" if local else " A gated model needs `hf auth login`."
        raise TokenizerError(f"There is no tokenizer {show(name)} {where}. {_CHOICES}{login}")
    raise TokenizerError(
        f"{show(name)} has no tokenizer.json. Load it with "
        "transformers.AutoTokenizer.from_pretrained(), and pass the tokenizer itself."
    )


def _as_transformers_loads(name: str, file: Path, files: TokenizerFiles) -> Encoder:
    """Return the encoder of a name or a folder as Transformers loads it, or else as its file has it."""
    config = _tokenizer_config(files)
    settings = _read_settings(files("tokenizer_config.json"))
    if not auto_tokenizer.is_installed() or not (settings or config.model):
        return HuggingFaceEncoder(name, _read(file), config)
    contents = {each.name: _read(each) for each in (file, *map(files, _SETTINGS)) if each}
    # With no network at all, Transformers too goes by the files that are here.
    refusal = files.unreachable.get("config.json")
    if refusal is not None and refusal.overloaded and "tokenizer_class" not in settings:
        raise refusal
    answer, version = auto_tokenizer.load_auto_tokenizer(name, contents)
    if not isinstance(answer, auto_tokenizer.AutoTokenizerResult):
        return (
            HuggingFaceEncoder(name, _read(file), config)
            if answer is None
            else resolve(answer, version)
        )
    config = replace(
        config, eos=answer.eos or config.eos, pad=answer.pad or config.pad, inputs=answer.inputs
    )
    if answer.text is None:
        return HuggingFaceEncoder(name, _read(file), config)
    encoder = HuggingFaceEncoder(name, answer.text, config, from_object=True)
    encoder.plain_file = str(file)
    return encoder


def _tokenizer_config(files: TokenizerFiles) -> TokenizerConfig:
    """Read the end token, the padding token and the model's architecture from a tokenizer's files."""
    settings, model_config = (
        _read_settings(files.require("tokenizer_config.json")),
        _model_config(files),
    )
    unreachable = None
    if "eos_token" not in settings:
        # Older versions of Transformers saved the roles apart from the other settings.
        settings = _read_settings(files("special_tokens_map.json")) | settings
        if "eos_token" not in settings:
            unreachable = next(map(str, files.unreachable.values()), None)
    eos, pad = (_spelling(settings.get(role)) for role in ("eos_token", "pad_token"))
    ids = model_config.get("eos_token_id")
    ends = tuple(id for id in (ids if isinstance(ids, list) else [ids]) if isinstance(id, int))
    # DistilBERT has the tokenizer.json of BERT, and takes no token types.
    usual = ["input_ids"] if model_config.get("model_type") == "distilbert" else None
    names, side = settings.get("model_input_names", usual), settings.get("truncation_side")
    return TokenizerConfig(eos, pad, _architecture(model_config), ends, unreachable, names, side)


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes().removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        raise TokenizerError(f"{printable(file)} can't be read: {error.strerror}.") from None


def _spelling(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _read_settings(file: Path | None) -> dict[str, Any]:
    text = b"{}" if file is None else _read(file)
    try:
        found = json.loads(text)
        return {key: value for key, value in found.items() if value is not None}
    except (ValueError, AttributeError) as error:
        raise TokenizerError(f"{printable(file)} can't be read: {printable(error)}.") from None
