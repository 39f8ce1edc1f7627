"""Asking Transformers' ``AutoTokenizer`` what it makes of a tokenizer's files.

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

from packhorse.text.hub import read_note, write_note
from packhorse.text.templates import InputRules, rules_of_object
from packhorse.text.tokenizer_json import framing_ids
from packhorse.util.hashing import digest, digest_bytes

_log = logging.getLogger("packhorse")


class AutoTokenizerResult(msgspec.Struct, frozen=True):
    """What Transformers has made of a tokenizer, as it is kept in the cache.

    ``eos`` and ``pad`` are its tokens, and ``text`` is its ``tokenizer.json`` unless that is as good
    as the file.
    """

    eos: str | None
    pad: str | None
    text: bytes | None
    inputs: InputRules


_results: dict[str, AutoTokenizerResult] = {}


def is_installed() -> bool:
    """Return whether Transformers is installed, without importing it."""
    return importlib.util.find_spec("transformers") is not None


def load_auto_tokenizer(
    name: str, files: dict[str, bytes]
) -> tuple[AutoTokenizerResult | Any, str]:
    """Return the result for a name that has these files, and a digest of all that decides it.

    A tokenizer that is written in Python is given itself, and None if Transformers can't load any.
    """
    contents = {file: digest_bytes(text) for file, text in files.items()}
    version = digest(importlib.metadata.version("transformers"), tokenizers.__version__, contents)
    key = f"answer-{digest(name, version)[:24]}"  # Some of its rules go by the name.
    if key not in _results:
        with contextlib.suppress(msgspec.DecodeError):
            _results[key] = msgspec.msgpack.decode(read_note(key) or b"", type=AutoTokenizerResult)
    if key not in _results:
        tokenizer = _load(name)
        try:
            text_now = tokenizer.backend_tokenizer.to_str().encode()
        except Exception:  # It has no such backend, or a component written in Python.
            return tokenizer, version
        eos, pad = (token and str(token) for token in (tokenizer.eos_token, tokenizer.pad_token))
        same = False
        with contextlib.suppress(Exception):  # Transformers may have loaded it from other files.
            plain = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
            same = _id_rules(plain) == _id_rules(tokenizer.backend_tokenizer)
        inputs = rules_of_object(tokenizer, tokenizer.backend_tokenizer)
        _results[key] = AutoTokenizerResult(eos, pad, None if same else text_now, inputs)
    write_note(key, msgspec.msgpack.encode(_results[key]))
    return _results[key], version


def _load(name: str) -> Any:
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(
            name, local_files_only=True, trust_remote_code=False
        )
    except Exception as error:  # Its errors have no common base but this.
        _log.info("Transformers can't load %s, so its tokenizer.json is used: %s", name, error)
        return None


def _id_rules(tokenizer: Any) -> object:
    """Return all that decides a tokenizer's ids.

    Where that is as in the file, stores and states that were made from the file stay valid.
    """
    spec = msgspec.json.decode(tokenizer.to_str())
    model = {
        key: value for key, value in spec["model"].items() if value != "" and value is not None
    }
    steps = [_without_offsets(spec[name]) for name in ("normalizer", "pre_tokenizer")]
    return model, steps, spec["added_tokens"], framing_ids(tokenizer)


def _without_offsets(step: Any) -> Any:
    if isinstance(step, dict):
        return {key: _without_offsets(each) for key, each in step.items() if key != "trim_offsets"}
    return list(map(_without_offsets, step)) if isinstance(step, list) else step
