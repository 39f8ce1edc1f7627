"""Building a store once: under a lock, from finished parts if there are any, and atomically."""

import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packhorse.errors import StoreError, warn
from packhorse.messages import count, listing, printable
from packhorse.store import manifest as mf
from packhorse.store.cache_folder import cached_answer
from packhorse.store.files import writing
from packhorse.store.lock import hidden_sibling, locked
from packhorse.store.metadata import DatasetMetadata
from packhorse.store.parts import Part, Parts, Position, StartOver
from packhorse.store.read import Store
from packhorse.store.recheck import Trial, begins_like_build, passes_trials, run_trials
from packhorse.store.room import bytes_in, check_room
from packhorse.store.types import narrow_ids
from packhorse.store.values import IMAGE
from packhorse.util.hashing import digest, same_keys
from packhorse.util.progress import Progress

_log = logging.getLogger("packhorse")

MOST_NOTES = 20
_UNCACHED = (
    "this will be done again in every run, because it depends on code that has no version. To keep "
    "the result, pass version= to each .map() above it and to a tokenizer of your own, and "
    "fingerprint= to ph.from_dataset()."
)


@dataclass(frozen=True)
class Build:
    """A description of a store to build: where its rows come from, and the keys that identify it."""

    verb: str
    """The first word of the progress line, such as "Tokenizing"."""
    recipe: dict[str, str] | None
    """A digest of each thing that decides the result, by name.

    It is None where that includes code that can't be identified. Such a result is never reused.
    """
    parts: Callable[[Position], Iterator[Part]]
    """A function that yields the rows in parts, from a position on."""
    about: DatasetMetadata
    file_names: Sequence[str]
    uncached_warning: str = _UNCACHED
    """The warning to give if the build takes long and its result can't be kept."""
    via: str = ""
    """Which way to the result this is, where there are several. Each has its own positions."""
    quiet: bool = False
    """Whether to show no progress, as this is a step of some work that shows its own."""
    trial: Trial = lambda number: None
    """A function that makes a few rows afresh, since no recipe wholly covers the user's code."""
    checks_room: bool = False
    """Whether to say the size of a store of images beforehand, and refuse one that would not fit."""
    total: Callable[[], float] | None = None
    """A function that estimates that size. Without one, the first part shows it."""
    smaller: str = (
        'Keep smaller images, with size=256, fit="keep" or .resize(), and put .normalize() '
        'afterwards. Or keep them as JPEG, with images="jpeg".'
    )
    """How to make a store smaller, if it would not fit."""


class StaleStoreError(StoreError):
    """A store has the wanted recipe, but not the rows that its build would make now."""


def build_at(folder: Path, build: Build, *, overwrite: bool = False, why: str = "") -> Store:
    """Return the store that ``build`` describes in ``folder``, building it unless it is there."""
    folder = Path(os.path.realpath(folder))
    if (store := _find_current(folder, build, overwrite)) is not None:
        return store
    with locked(folder):
        if (store := _find_current(folder, build, overwrite)) is not None:
            return store
        return build_locked(folder, build, why)


def _find_current(folder: Path, build: Build, overwrite: bool) -> Store | None:
    """Return the wanted store if it is there, and if rows that are made afresh agree with it."""
    if (store := find_finished(folder, build.recipe, overwrite)) is None:
        return None
    if store.manifest.recipe == build.recipe:
        same = passes_trials(store, build.trial)
    else:  # An earlier release has built it, under a weaker key.
        key = digest(store.manifest.fingerprint, build.recipe, run_trials(build.trial))
        same = cached_answer(key, lambda: str(begins_like_build(store, build.parts))) == "True"
    if same:
        return store
    if not overwrite:
        raise StaleStoreError(
            f"{printable(folder)} holds other rows than your code and files now give. Choose "
            "another folder, or replace it with overwrite=True (--overwrite on the command line). "
            "To use it as it is, open it with ph.read()."
        )
    check_replaceable(folder, os.listdir(folder), overwrite)
    return None


def find_finished(folder: Path, recipe: dict[str, str] | None, overwrite: bool) -> Store | None:
    """Return the store with this recipe if it is in ``folder``, or None if it may be built there."""
    if not mf.is_store(folder):
        taken = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
        # Another process may have finished the store between the two looks.
        if taken and not mf.is_store(folder):
            raise not_a_store(folder)
        return None
    try:
        store = Store(folder)
    except StoreError:
        if not folder.exists():  # It was removed between the two looks.
            return None
        if not overwrite:
            raise
    else:
        if same_keys(store.manifest.recipe, recipe):
            return store
    check_replaceable(folder, os.listdir(folder), overwrite)
    return None


def not_a_store(folder: Path | str) -> StoreError:
    """Return the error for an output folder that holds something other than a store."""
    return StoreError(
        f"{printable(folder)} exists and is not a store. Choose a new or empty folder."
    )


def check_replaceable(folder: Path | str, names: Sequence[str], overwrite: bool) -> None:
    """Refuse to replace a store without ``overwrite``, or with other files among its ``names``."""
    if not overwrite:
        raise StoreError(
            f"{printable(folder)} holds a store of other data, or of files that have changed "
            "since. Choose another folder, or replace it with overwrite=True (--overwrite on the "
            "command line)."
        )
    names = [name for name in names if not name.startswith(".")]
    if others := [name for name in names if name != mf.NAME and not mf.is_array_file(name)]:
        raise StoreError(
            f"{printable(folder)} also holds {listing(others)}, which replacing the store would "
            "remove. Move them out, or choose another folder."
        )


def build_locked(folder: Path, build: Build, why: str = "", *, temporary: bool = False) -> Store:
    """Build a store whose lock is held. Only a kill or an interrupt leaves parts behind."""
    staging = hidden_sibling(folder, "building")
    key = build.recipe and build.recipe | ({"via": build.via} if build.via else {})
    try:
        with writing(folder):
            parts = Parts(staging, key)
        if parts.written:
            why = f"going on after {count(parts.written, 'finished part')}"
        title = f"{build.verb} {build.about.source}" + (f" ({why})" if why else "")
        _log.info("%s", printable(title))
        should_warn = temporary and not build.quiet
        unchecked = build.checks_room and build.total is None
        if build.checks_room and build.total is not None:
            check_room(title, build.total(), staging, build.smaller)
        with Progress(title, quiet=build.quiet) as progress:
            for part in build.parts(parts.position):
                table = narrow_ids(part.table, build.about.vocabulary.size)
                with writing(folder):
                    parts.add(replace(part, table=table))
                if unchecked and part.share and (build.about.images or IMAGE in table.schema.types):
                    check_room(title, bytes_in(staging) / part.share, staging, build.smaller)
                unchecked = False
                progress.update(part.share)
                if should_warn and progress.is_slow:
                    should_warn = False
                    warn(f"{title}: {build.uncached_warning}")
        # Afterwards, so that code which keeps a state has made the store's rows undisturbed.
        trials = [] if build.recipe is None else run_trials(build.trial)
        with writing(folder):
            _commit(parts, build, trials, staging, folder)
    except StartOver:
        shutil.rmtree(staging)
        return build_locked(folder, build, "again, as a column's type changes", temporary=temporary)
    except Exception:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    shutil.rmtree(staging, ignore_errors=True)
    return Store(folder)


def _commit(
    parts: Parts, build: Build, trials: list[dict[str, str]], staging: Path, folder: Path
) -> None:
    """Write the manifest of the finished parts, and move the store into its folder."""
    with Progress(f"Writing the store of {build.about.source}", quiet=build.quiet) as progress:
        writer = parts.joined(progress.update)
        about = build.about.changed(notes=tuple(parts.notes[:MOST_NOTES]))
        writer.finish(about, build.file_names, parts.counts, build.recipe, trials)
    if folder.exists():
        folder.rename(staging / "old")
    writer.folder.rename(folder)
