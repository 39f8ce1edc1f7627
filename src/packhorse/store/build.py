"""Building a store once: under a lock, from finished parts if there are any, and atomically."""

import contextlib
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
from packhorse.store.recheck import Trial, begins_alike, passes_trials, trials_of
from packhorse.store.types import narrow_ids
from packhorse.util.hashing import digest, same_keys
from packhorse.util.progress import Progress

_log = logging.getLogger("packhorse")

MOST_NOTES = 20
_UNKEPT = (
    "this will be done again in every run, because it depends on code that has no version. To keep "
    "the result, pass version= to each .map() above it and to a tokenizer of your own, and "
    "fingerprint= to ph.from_dataset()."
)


@dataclass(frozen=True)
class Build:
    """What to build.

    ``recipe`` has a digest of everything that decides the result, by name. It is None where that
    includes code that can't be identified; such a result is never taken for another's.
    """

    verb: str
    recipe: dict[str, str] | None
    parts: Callable[[Position], Iterator[Part]]
    about: DatasetMetadata
    file_names: Sequence[str]
    unkept: str = _UNKEPT
    """What to say if it takes long and can't be kept."""
    via: str = ""
    """Where there are several ways to one result, which this is. Each has positions of its own."""
    quiet: bool = False
    """Whether it is a step of some work that reports its own progress."""
    trial: Trial = lambda number: None
    """Its source's, where that may run code of the user's, which no recipe can wholly cover."""


class StaleStoreError(StoreError):
    """A store has the wanted recipe, and yet other rows."""


def build_at(folder: Path, build: Build, *, overwrite: bool = False, why: str = "") -> Store:
    """The store that ``build`` describes in ``folder``, built unless it is there already."""
    folder = Path(os.path.realpath(folder))
    if (store := _current(folder, build, overwrite)) is not None:
        return store
    with locked(folder):
        if (store := _current(folder, build, overwrite)) is not None:
            return store
        return build_locked(folder, build, why)


def _current(folder: Path, build: Build, overwrite: bool) -> Store | None:
    """Return the wanted store if it is there, and if rows that are made afresh agree with it."""
    if (store := find_finished(folder, build.recipe, overwrite)) is None:
        return None
    if store.manifest.recipe == build.recipe:
        same = passes_trials(store, build.trial)
    else:  # An earlier release has built it, under a weaker key.
        key = digest(store.manifest.fingerprint, build.recipe, trials_of(build.trial))
        same = cached_answer(key, lambda: str(begins_alike(store, build.parts))) == "True"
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
    """The wanted store if it is there, and None if the place is free for it."""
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
    """The error for a place that holds something else."""
    return StoreError(
        f"{printable(folder)} exists and is not a store. Choose a new or empty folder."
    )


def check_replaceable(folder: Path | str, names: Sequence[str], overwrite: bool) -> None:
    """Refuse to replace a store unasked, or one that has other files among its ``names``."""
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
        unkept = temporary and not build.quiet
        with _progress(build, title) as progress:
            for part in build.parts(parts.position):
                table = narrow_ids(part.table, build.about.vocabulary.size)
                with writing(folder):
                    parts.add(replace(part, table=table))
                progress.update(part.share)
                if unkept and progress.long:
                    unkept = False
                    warn(f"{title}: {build.unkept}")
        # Afterwards, so that code which keeps a state has made the store's rows undisturbed.
        trials = [] if build.recipe is None else trials_of(build.trial)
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


class _Unseen(Progress):
    def update(self, share: float) -> None:
        pass


def _progress(build: Build, title: str) -> contextlib.AbstractContextManager[Progress]:
    return contextlib.nullcontext(_Unseen(title)) if build.quiet else Progress(title)


def _commit(
    parts: Parts, build: Build, trials: list[dict[str, str]], staging: Path, folder: Path
) -> None:
    with _progress(build, f"Writing the store of {build.about.source}") as progress:
        writer = parts.joined(progress.update)
        about = build.about.changed(notes=tuple(parts.notes[:MOST_NOTES]))
        writer.finish(about, build.file_names, parts.counts, build.recipe, trials)
    if folder.exists():
        folder.rename(staging / "old")
    writer.folder.rename(folder)
