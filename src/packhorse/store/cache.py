"""The cache: stores that Packhorse names, finds again and can remove."""

import contextlib
import os
import re
import shutil
import uuid
import weakref
from dataclasses import dataclass

from packhorse.errors import StoreError
from packhorse.messages import IN_MEMORY
from packhorse.store import manifest as mf
from packhorse.store.build import Build, StaleStoreError, build_at, build_locked
from packhorse.store.cache_folder import cache_folder
from packhorse.store.files import writing
from packhorse.store.lock import hidden_sibling, locked
from packhorse.store.read import Store
from packhorse.store.room import bytes_in
from packhorse.util.hashing import digest

# Nothing else in the cache folder is ever listed or removed.
_ENTRY = re.compile(r"\.?((?:store|temporary)-[0-9a-f]{24})(?:\.building|\.lock)?")


def cached(build: Build) -> Store:
    """Find or build a store in the cache. One without a recipe lasts only while it is in use."""
    if build.recipe is None:
        return _build_temporary(build)
    key, why = digest(mf.VERSION, build.recipe), ""
    while True:
        folder = cache_folder() / f"store-{key[:24]}"
        why = why or ("" if folder.exists() else _rebuild_reason(build))
        try:
            return build_at(folder, build, why=why)
        except StaleStoreError:  # That entry stays, as it may be in use, or be wanted again.
            key, why = digest(key), "your code now gives other rows"


def _rebuild_reason(build: Build) -> str:
    """Say what differs from the closest cached store that was built from the same source."""
    recipe, source, differences = build.recipe or {}, build.about.source, []
    for name in _entry_names():
        with contextlib.suppress(StoreError):
            old = mf.read_manifest(cache_folder() / name)
            if old.about.source == source and old.recipe and set(old.recipe) == set(recipe):
                differences.append([key for key in recipe if recipe[key] != old.recipe[key]])
    if source == IN_MEMORY:  # That is no place, so other input is other data.
        differences = [keys for keys in differences if "input" not in keys]
    closest = min(differences, key=len, default=[])
    if "tokenizer" in closest:  # The options hold its special ids, so they change with it.
        closest = [key for key in closest if key != "options"]
    return f"the {' and the '.join(closest)} changed" if closest else ""


def _build_temporary(build: Build) -> Store:
    """Build a store that stays locked while it is in use, and is removed afterwards."""
    for name in _entry_names():
        if name.startswith("temporary"):
            remove(name)  # Only that of a dead process is unlocked.
    folder = (cache_folder() / f"temporary-{uuid.uuid4().hex[:24]}").absolute()
    with contextlib.ExitStack() as stack:
        stack.enter_context(locked(folder))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        store = build_locked(folder, build, temporary=True)
        weakref.finalize(store, _release, stack.pop_all(), os.getpid())
    return store


def _release(stack: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:
        stack.close()


@dataclass(frozen=True)
class CacheEntry:
    """One store in the cache. ``status`` is "ready", "unfinished" or "damaged"."""

    name: str
    status: str
    bytes: int
    modified: float
    manifest: mf.Manifest | None


def _entry_names() -> list[str]:
    try:
        matches = map(_ENTRY.fullmatch, os.listdir(cache_folder()))
    except OSError:
        return []
    return sorted({match[1] for match in matches if match})


def entries() -> list[CacheEntry]:
    """List everything in the cache, the oldest first."""
    found = []
    for name in _entry_names():
        folder = cache_folder() / name
        status, manifest = "ready", None
        if not folder.exists():
            status, folder = "unfinished", hidden_sibling(folder, "building")
        else:
            try:
                manifest = Store(folder).manifest
            except StoreError:
                status = "damaged"
        with contextlib.suppress(FileNotFoundError):  # It was finished or removed meanwhile.
            size = bytes_in(folder)
            found.append(CacheEntry(name, status, size, folder.stat().st_mtime, manifest))
    return sorted(found, key=lambda entry: entry.modified)


def remove(name: str) -> bool:
    """Remove an entry and its parts, and return True, unless a running process holds its lock."""
    folder = cache_folder() / name
    staging = hidden_sibling(folder, "building")
    with locked(folder, wait=False) as is_locked, writing(folder):
        if is_locked:
            shutil.rmtree(staging, ignore_errors=True)
            if folder.exists():
                folder.rename(staging)  # At once, so that no reader finds half of it.
                shutil.rmtree(staging)
    return is_locked
