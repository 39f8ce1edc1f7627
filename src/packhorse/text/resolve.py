"""From whatever the user calls a tokenizer to an Encoder."""

import json
import logging
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers

from packhorse.errors import TokenizerError
from packhorse.messages import printable, show
from packhorse.text.encoder import Bytes, Encoder, Foreign
from packhorse.text.standard import Roles, Standard

_log = logging.getLogger("packhorse")

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)(?<!\.model)")
_CHOICES = 'Pass a Hub name such as "openai-community/gpt2", a local file or folder, or "bytes".'

_ARCHITECTURE = ["model_type", "architectures", "is_encoder_decoder", "is_decoder", "alibi"]
_ARCHITECTURE += ["sliding_window", "use_sliding_window"]

_OPTIONAL = ("special_tokens_map.json", "preprocessor_config.json", "processor_config.json")
_absent: set[tuple[str, str]] = set()
"""Optional files that were not to be had. The Hub's own cache notes that, but not behind a mirror."""

Finder = Callable[[str], Path | None]


def resolve(tokenizer: Any, version: str | None = None) -> Encoder:
    """The encoder for a name, a path or an object."""
    if isinstance(tokenizer, str) and tokenizer == "bytes":
        return Bytes()
    if isinstance(tokenizer, str | os.PathLike):
        return _by_name(os.path.expanduser(os.fsdecode(tokenizer)))
    backend = getattr(tokenizer, "backend_tokenizer", getattr(tokenizer, "_tokenizer", tokenizer))
    # A class of the user's own may do more in encode than the backend that it wraps.
    library = str(getattr(getattr(type(tokenizer), "encode", None), "__module__", None) or "")
    ours = backend is tokenizer or library.startswith(("transformers.", "tokenizers."))
    model = model_of(tokenizer)
    if isinstance(backend, tokenizers.Tokenizer) and ours:
        try:
            text = backend.to_str().encode()
        except Exception:  # It has a component written in Python.
            return Foreign(tokenizer, version, model)
        eos, pad = (getattr(tokenizer, role, None) for role in ("eos_token", "pad_token"))
        name = str(getattr(tokenizer, "name_or_path", "") or type(tokenizer).__name__)
        roles = Roles(eos and str(eos), pad and str(pad), model=model.copy)
        return Standard(name, text, roles, live=True)
    if not isinstance(tokenizer, type) and callable(getattr(tokenizer, "encode", None)):
        return Foreign(tokenizer, version, model)
    raise TokenizerError(
        f"Expected a tokenizer or an object with an encode method, found {show(tokenizer)}. {_CHOICES}"
    )


def finder(name: str) -> Finder:
    """What finds the files of a folder, or else of a model on the Hub."""
    if name and Path(name).is_dir():
        return partial(_in_folder, Path(name))
    return partial(_on_hub, name) if _HUB_NAME.fullmatch(name) else lambda _: None


def model_of(tokenizer: Any) -> dict[str, Any]:
    """What is known of the architecture of the model that a tokenizer object was loaded from."""
    name = getattr(tokenizer, "name_or_path", None)
    return _model(finder(name)) if isinstance(name, str) and name else {}


def _model(find: Finder) -> dict[str, Any]:
    """The part of a ``config.json`` that bears on attention. No id depends on it, so it may lack."""
    try:
        config = _settings(find("config.json"))
    except TokenizerError:
        return {}
    return _architecture(config) if "model_type" in config else {}


def _architecture(config: dict[str, Any]) -> dict[str, Any]:
    facts = {key: config[key] for key in _ARCHITECTURE if config.get(key) is not None}
    if isinstance(kinds := config.get("layer_types"), list):
        facts["layer_types"] = sorted(set(map(str, kinds)))
    if isinstance(text := config.get("text_config"), dict):
        facts["text_config"] = _architecture(text)
    return facts


def _by_name(name: str) -> Encoder:
    path = Path(name)
    find: Finder
    if path.is_file():
        # Only the standard name ties a file to the settings that lie beside it.
        find = partial(_in_folder, path.parent) if path.name == "tokenizer.json" else lambda _: None
        return _standard(name, path, find)
    local = bool(name) and path.is_dir()
    if not local and not _HUB_NAME.fullmatch(name):
        raise TokenizerError(f"There is no tokenizer file or folder {show(name)}. {_CHOICES}")
    find = finder(name)
    if (file := find("tokenizer.json")) is not None:
        return _standard(name, file, find)
    if find("tokenizer_config.json") is None and not (local and find("config.json")):
        where = "in that folder" if local else "on the Hub, or the Hub can't be reached"
        login = "" if local else " A gated model needs `hf auth login`."
        raise TokenizerError(f"There is no tokenizer {show(name)} {where}. {_CHOICES}{login}")
    raise TokenizerError(
        f"{show(name)} has no tokenizer.json. Load it with "
        "transformers.AutoTokenizer.from_pretrained(), and pass the tokenizer itself."
    )


def _standard(name: str, file: Path, find: Finder) -> Standard:
    settings = _settings(find("tokenizer_config.json"))
    if "eos_token" not in settings:
        # Older versions of Transformers saved the roles apart from the other settings.
        settings = _settings(find("special_tokens_map.json")) | settings
    try:
        text = file.read_bytes()
    except OSError as error:
        raise TokenizerError(f"{printable(file)} can't be read: {error.strerror}.") from None

    def model_eos_ids() -> list[int]:
        found = _settings(find("config.json")).get("eos_token_id")
        return [id for id in (found if isinstance(found, list) else [found]) if isinstance(id, int)]

    eos, pad = (_spelling(settings.get(role)) for role in ("eos_token", "pad_token"))
    return Standard(name, text, Roles(eos, pad, model_eos_ids, partial(_model, find)))


def _spelling(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _settings(file: Path | None) -> dict[str, Any]:
    try:
        text = b"{}" if file is None else file.read_bytes().removeprefix(b"\xef\xbb\xbf")
        found = json.loads(text)
        return {key: value for key, value in found.items() if value is not None}
    except (OSError, ValueError, AttributeError) as error:
        raise TokenizerError(f"{printable(file)} can't be read: {printable(error)}.") from None


def _in_folder(folder: Path, name: str) -> Path | None:
    return folder / name if (folder / name).is_file() else None


def _on_hub(repository: str, name: str) -> Path | None:
    """A file of a Hub model. A copy that is here already is used without asking the Hub."""
    import huggingface_hub

    try:
        found = huggingface_hub.try_to_load_from_cache(repository, name)
        if found is None and (repository, name) not in _absent:
            found = huggingface_hub.hf_hub_download(repository, name)
    except Exception as error:  # Its errors have no common base but this.
        _log.info("%s of %s can't be fetched: %s", name, repository, error)
        if name in _OPTIONAL:
            _absent.add((repository, name))
        return None
    return Path(found) if isinstance(found, str) else None
