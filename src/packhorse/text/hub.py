"""Finding the files of a tokenizer in a folder or on the Hub, and telling absent from unreachable."""

import contextlib
import logging
import re
import uuid
from pathlib import Path

from packhorse.errors import TokenizerError
from packhorse.messages import described, show
from packhorse.store.cache_folder import cache_folder
from packhorse.util.hashing import digest

_log = logging.getLogger("packhorse")

HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)(?<!\.model)")

_absent: set[str] = set()


class UnreachableError(TokenizerError):
    """The error for a file that the Hub has neither given nor said to be absent."""

    overloaded = False
    """Whether the Hub has answered, with an error that should pass."""


class TokenizerFiles:
    """Finds the files of a folder, or else of a model on the Hub.

    A copy that is here already is used without asking the Hub. Without ``fetch``, only such a copy is.
    """

    def __init__(self, name: str, *, fetch: bool = True) -> None:
        self.name, self._fetch = name, fetch
        self.folder = Path(name) if name and Path(name).is_dir() else None
        self.unreachable: dict[str, UnreachableError] = {}
        self._failure: Exception | None = None
        self._online = False

    def __call__(self, file: str) -> Path | None:
        """Return a file's path, or None if it is absent or is now listed in ``unreachable``."""
        if self.folder is not None:
            return self.folder / file if (self.folder / file).is_file() else None
        return self._on_hub(file) if HUB_NAME.fullmatch(self.name) else None

    def require(self, file: str) -> Path | None:
        """Return a file's path, or None if it is known to be absent. Raise if it can't be reached."""
        found = self(file)
        if file in self.unreachable:
            raise self.unreachable[file]
        return found

    def _on_hub(self, file: str) -> Path | None:
        import huggingface_hub

        note = None
        try:
            if (found := huggingface_hub.try_to_load_from_cache(self.name, file)) is not None:
                return Path(found) if isinstance(found, str) else None
            if not self._fetch:
                return None
            # The Hub's own cache notes an absent file too, but not behind a mirror.
            main = huggingface_hub.try_to_load_from_cache(self.name, "tokenizer.json")
            note = f"absent-{digest(main, file)[:24]}" if isinstance(main, str) else None
            if note is not None and (note in _absent or read_note(note) is not None):
                write_note(note, b"")
                return None
            if self._failure is None:
                if note is not None and not self._online:
                    # A download tries for half a minute, and a machine may have no network by design.
                    url = huggingface_hub.hf_hub_url(self.name, file)
                    huggingface_hub.get_hf_file_metadata(url)
                self._online = True
                return Path(huggingface_hub.hf_hub_download(self.name, file))
        except Exception as error:  # Its errors have no common base but this.
            _log.info("%s of %s can't be fetched: %s", file, self.name, error)
            if _status(error) == 404:
                if note is not None:
                    _absent.add(note)
                    write_note(note, b"")
                return None
            self._failure = error
        self.unreachable[file] = self._refusal(file, self._failure)
        return None

    def _refusal(self, file: str, error: Exception) -> UnreachableError:
        status = _status(error)
        refusal = UnreachableError(
            f"{show(self.name)}: its {file} is not on this machine, and the Hub can't be reached "
            f"for it ({f'status {status}' if status else described(error.__cause__ or error)[:80]}"
            "). That file may change the ids, the end token or the padding. Run this once with the "
            "Hub in reach (a gated model needs `hf auth login`), or pass the path of a folder with "
            "the tokenizer's files."
        )
        refusal.overloaded = status is not None and (status == 429 or status >= 500)
        return refusal


def _status(error: BaseException | None) -> int | None:
    """Return the HTTP status behind an error, if the Hub has answered."""
    while error is not None:
        if (status := getattr(getattr(error, "response", None), "status_code", None)) is not None:
            return int(status)
        error = error.__cause__
    return None


def read_note(name: str) -> bytes | None:
    """Read what an earlier run has found out about a tokenizer, if the cache has it."""
    try:
        return (cache_folder() / "tokenizers" / name).read_bytes()
    except OSError:
        return None


def write_note(name: str, answer: bytes) -> None:
    """Keep a finding for later runs, which find it out again if the cache can't be written."""
    folder = cache_folder() / "tokenizers"
    with contextlib.suppress(OSError):
        if read_note(name) != answer:
            folder.mkdir(parents=True, exist_ok=True)
            (written := folder / f".{uuid.uuid4().hex}").write_bytes(answer)
            written.replace(folder / name)
