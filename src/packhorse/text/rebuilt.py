"""What Transformers makes of a tokenizer's files.

It rebuilds some tokenizers as it loads them, so that their ids are not those of ``tokenizer.json``.
A model is served with those ids. Importing Transformers takes seconds, so its answer is remembered.
"""

import contextlib
import importlib.metadata
import importlib.util
import logging
from typing import Any

import msgspec
import tokenizers

from packhorse.text.hub import recall, remember
from packhorse.text.spec import ends_of
from packhorse.util.hashing import digest, digest_bytes

_log = logging.getLogger("packhorse")


class Rebuilt(msgspec.Struct, frozen=True):
    """Its end and padding tokens, and its ``tokenizer.json`` unless that is as good as the file."""

    eos: str | None
    pad: str | None
    text: bytes | None


_answers: dict[str, Rebuilt] = {}


def is_installed() -> bool:
    """Whether there is a Transformers to ask."""
    return importlib.util.find_spec("transformers") is not None


def ask(name: str, files: dict[str, bytes]) -> tuple[Rebuilt | Any, str]:
    """The answer for a name that has these files, and a digest of all that decides it.

    A tokenizer that is written in Python is given itself, and None if Transformers can't load any.
    """
    contents = {file: digest_bytes(text) for file, text in files.items()}
    version = digest(importlib.metadata.version("transformers"), tokenizers.__version__, contents)
    key = f"answer-{digest(name, version)[:24]}"  # Some of its rules go by the name.
    if key not in _answers:
        with contextlib.suppress(msgspec.DecodeError):
            _answers[key] = msgspec.msgpack.decode(recall(key) or b"", type=Rebuilt)
    if key not in _answers:
        tokenizer = _load(name)
        try:
            live = tokenizer.backend_tokenizer.to_str().encode()
        except Exception:  # It has no such backend, or a component written in Python.
            return tokenizer, version
        eos, pad = (token and str(token) for token in (tokenizer.eos_token, tokenizer.pad_token))
        same = False
        with contextlib.suppress(Exception):  # Transformers may have loaded it from other files.
            plain = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
            same = _rules(plain) == _rules(tokenizer.backend_tokenizer)
        _answers[key] = Rebuilt(eos, pad, None if same else live)
    remember(key, msgspec.msgpack.encode(_answers[key]))
    return _answers[key], version


def _load(name: str) -> Any:
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(
            name, local_files_only=True, trust_remote_code=False
        )
    except Exception as error:  # Its errors have no common base but this.
        _log.info("Transformers can't load %s, so its tokenizer.json is used: %s", name, error)
        return None


def _rules(tokenizer: Any) -> object:
    """All that decides a tokenizer's ids. Where that is the file's, stores and states stay valid."""
    spec = msgspec.json.decode(tokenizer.to_str())
    model = {
        key: value for key, value in spec["model"].items() if value != "" and value is not None
    }
    steps = [_without_offsets(spec[name]) for name in ("normalizer", "pre_tokenizer")]
    return model, steps, spec["added_tokens"], ends_of(tokenizer)


def _without_offsets(step: Any) -> Any:
    if isinstance(step, dict):
        return {key: _without_offsets(each) for key, each in step.items() if key != "trim_offsets"}
    return list(map(_without_offsets, step)) if isinstance(step, list) else step
