"""Where the cache is, and the short answers that are kept there beside its stores."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

import platformdirs

from packhorse.util.hashing import digest

_ANSWERS = ".digests"


def cache_folder() -> Path:
    """Return the cache's folder: ``PACKHORSE_CACHE``, or else the user's cache folder."""
    chosen = os.environ.get("PACKHORSE_CACHE")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("packhorse", False)


def cached_answer(key: str, find: Callable[[], str]) -> str:
    """Return one word that is costly to ``find``, from the cache if that can be read and written."""
    path = cache_folder() / _ANSWERS / key[:32]
    with contextlib.suppress(OSError, ValueError):
        answer, check = path.read_text().split()
        if check == digest(answer)[:8]:  # Another process may be writing it.
            return answer
    answer = find()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{answer} {digest(answer)[:8]}")
    return answer
