"""Where a store and its pieces are kept: a folder, or a prefix of some URL.

A file appears whole or not at all. That is all that the machines need to work together, so there is
no lock that a shared disk or an object store could lack.
"""

import contextlib
import os
import shutil
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.request import url2pathname

from packhorse.errors import PipelineError, RemoteError, StoreError
from packhorse.io.remote.client import REQUEST_BYTES, Remote, is_url, public_name
from packhorse.messages import printable, show
from packhorse.store import manifest as mf
from packhorse.store.build import check_replaceable, find_finished, not_a_store
from packhorse.store.files import sync, writing
from packhorse.store.lock import hidden_sibling
from packhorse.store.read import Store
from packhorse.util import checks
from packhorse.util.background import side_by_side
from packhorse.util.hashing import same_keys

T = TypeVar("T")
_AT_ONCE = 8


class Location(ABC):
    """A folder, on a disk or at a URL, that need not exist yet. Its ``str`` is fit for a message."""

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    @abstractmethod
    def hidden_sibling(self, ending: str) -> Self:
        """Return the hidden folder beside this one that has the given ending."""

    @abstractmethod
    def names(self) -> list[str]:
        """Return the names of the files and folders that are in it now."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """Return the bytes of a small file, or None if it is not there."""

    @abstractmethod
    def write(self, name: str, data: bytes) -> None:
        """Make or replace a small file."""

    @abstractmethod
    def create(self, name: str, data: bytes) -> None:
        """Make a small file unless it is there, as far as the storage can tell."""

    @abstractmethod
    def put(self, folder: Path) -> None:
        """Copy the files of a local folder into this one."""

    @abstractmethod
    def open_store(self) -> contextlib.AbstractContextManager[Store]:
        """Open the store that it holds, downloaded if need be, with every byte checked."""

    @abstractmethod
    def remove(self, names: list[str]) -> None:
        """Remove some files."""

    @abstractmethod
    def clear(self) -> None:
        """Remove the folder with all that it holds. Other processes may be doing the same."""

    @abstractmethod
    def find_finished(self, recipe: dict[str, str] | None, overwrite: bool) -> mf.Manifest | None:
        """Return the wanted store's manifest if it is here, or None if it may be written here."""


@dataclass(frozen=True)
class LocalFolder(Location):
    """A folder on this machine's disk, or on a disk that the machines share."""

    path: Path

    def __str__(self) -> str:
        return printable(self.path)

    def __truediv__(self, name: str) -> Self:
        return replace(self, path=self.path / name)

    def hidden_sibling(self, ending: str) -> Self:
        return replace(self, path=hidden_sibling(self.path, ending))

    def names(self) -> list[str]:
        with writing(self.path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return os.listdir(self.path)
        return []

    def read(self, name: str) -> bytes | None:
        with writing(self.path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return (self.path / name).read_bytes()
        return None

    @contextlib.contextmanager
    def _atomic_file(self, name: str) -> Iterator[Path]:
        """Give a temporary path to write to, and then move that file to its name in one step."""
        unfinished = self.path / f".{uuid.uuid4().hex}"
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                yield unfinished
                sync(unfinished)
                os.replace(unfinished, self.path / name)
            finally:
                unfinished.unlink(missing_ok=True)

    def write(self, name: str, data: bytes) -> None:
        with self._atomic_file(name) as path:
            path.write_bytes(data)

    def create(self, name: str, data: bytes) -> None:
        with (
            writing(self.path),
            contextlib.suppress(FileExistsError),
            open(self.path / name, "xb") as file,
        ):
            file.write(data)

    def put(self, folder: Path) -> None:
        for file in folder.iterdir():
            with self._atomic_file(file.name) as path:
                shutil.copyfile(file, path)

    def open_store(self) -> contextlib.AbstractContextManager[Store]:
        return contextlib.nullcontext(Store(self.path, verify=True))

    def remove(self, names: list[str]) -> None:
        with writing(self.path):
            for name in names:
                (self.path / name).unlink(missing_ok=True)

    def clear(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def find_finished(self, recipe: dict[str, str] | None, overwrite: bool) -> mf.Manifest | None:
        store = find_finished(self.path, recipe, overwrite)
        return None if store is None else store.manifest


@dataclass(frozen=True, repr=False)
class UrlPrefix(Location):
    """The objects under a URL. ``without_retries`` is like ``remote``, but tries a request once."""

    url: str
    remote: Remote
    without_retries: Remote

    def __str__(self) -> str:
        return printable(public_name(self.url))

    def __truediv__(self, name: str) -> Self:
        return replace(self, url=f"{self.url}/{name}")

    def hidden_sibling(self, ending: str) -> Self:
        above, _, name = self.url.rpartition("/")
        return replace(self, url=f"{above}/.{name}.{ending}")

    def modify(self, request: Callable[[Any], T], *, retry: bool = True) -> T:
        """Make a request that writes, given the file system. Not all are safe to ``retry``."""
        remote = self.remote if retry else self.without_retries
        try:
            return remote.with_retries(
                self.url, lambda: request(remote.filesystem(self.url, writing=True))
            )
        except RemoteError as error:
            raise RemoteError(str(error).replace(" can't be read:", " can't be written:")) from None

    def _query(self, url: str, method: str, **options: Any) -> Any:
        """Call a method of the file system past its cache, and return None for what is absent."""

        def request() -> Any:
            self.remote.filesystem(url).invalidate_cache()
            with contextlib.suppress(FileNotFoundError):
                return self.remote.call(url, method, **options)

        return self.remote.with_retries(url, request)

    def names(self) -> list[str]:
        found = self._query(self.url, "ls", detail=False) or []
        # Some tools mark a folder with an empty object of its name.
        return [path.rpartition("/")[2] for path in found if not path.endswith("/")]

    def read(self, name: str) -> bytes | None:
        data: bytes | None = self._query(f"{self.url}/{name}", "cat_file")
        return data

    def _make_folder(self) -> None:
        """Make the folder, on a file system that has real ones. A bucket is never made."""
        if not self.remote.filesystem(self.url).async_impl:
            self.modify(lambda system: system.makedirs(self.url, exist_ok=True))

    def write(self, name: str, data: bytes) -> None:
        self._make_folder()
        self.modify(lambda system: system.pipe_file(f"{self.url}/{name}", data))

    def create(self, name: str, data: bytes) -> None:
        if self.read(name) is None:
            # Servers refuse the loser in different ways, and some refuse the condition itself.
            with contextlib.suppress(RemoteError):
                url = f"{self.url}/{name}"
                self.modify(lambda system: system.pipe_file(url, data, mode="create"), retry=False)

    def put(self, folder: Path) -> None:
        def upload(file: Path) -> None:
            self.modify(lambda system: system.put_file(str(file), f"{self.url}/{file.name}"))

        self._make_folder()
        side_by_side(upload, folder.iterdir(), _AT_ONCE)

    def fetch(self, name: str, size: int, start: int, stop: int) -> bytes:
        """Download a range of the bytes of a file, whose ``size`` is known."""
        return self.remote.fetch(f"{self.url}/{name}", size, None, start, stop)

    @contextlib.contextmanager
    def open_store(self) -> Iterator[Store]:
        text = self.read(mf.NAME) or b""
        files, step = self._complete_manifest(text).files, 4 * REQUEST_BYTES

        def download(stem: str) -> None:
            name, size = f"{stem}.npy", mf.HEADER_BYTES + files[stem].nbytes
            with writing(folder), open(folder / name, "wb") as file:
                for start in range(0, size, step):
                    file.write(self.fetch(name, size, start, start + step))

        with tempfile.TemporaryDirectory(prefix="packhorse-", ignore_cleanup_errors=True) as made:
            with writing(folder := Path(made)):
                (folder / mf.NAME).write_bytes(text)
            side_by_side(download, files, _AT_ONCE)
            yield Store(folder, verify=True)

    def _complete_manifest(self, text: bytes) -> mf.Manifest:
        """Parse a manifest, and refuse it unless all its files are here at their full size."""
        manifest, found = (
            mf.parse_manifest(str(self), text),
            self._query(self.url, "ls", detail=True),
        )
        sizes = {each["name"].rpartition("/")[2]: each["size"] for each in found or []}
        mf.check_sizes(str(self), manifest, sizes)
        return manifest

    def remove(self, names: list[str]) -> None:
        def request(system: Any) -> None:
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    system.rm_file(f"{self.url}/{name}")

        self.modify(request)

    def clear(self) -> None:
        if self.names():
            with contextlib.suppress(RemoteError):
                self.modify(lambda system: system.rm(self.url, recursive=True))

    def find_finished(self, recipe: dict[str, str] | None, overwrite: bool) -> mf.Manifest | None:
        names, text = self.names(), self.read(mf.NAME)
        if text is None or mf.FORMAT.encode() not in text[:100]:
            # Arrays without a manifest are what a join has left that was stopped, or is under way.
            others = [
                name for name in names if not (name.startswith(".") or mf.is_array_file(name))
            ]
            if others and (text is not None or others != [mf.NAME]):
                raise not_a_store(str(self))
            return None
        try:
            manifest = self._complete_manifest(text)
        except StoreError:
            if not overwrite:
                raise
        else:
            if same_keys(manifest.recipe, recipe):
                return manifest
        check_replaceable(str(self), names, overwrite)
        return None


def location_of(out: Any, options: Any, retries: int, timeout: float) -> Location:
    """Return the folder or the URL that a user has given as ``out``, or refuse it."""
    if isinstance(out, str) and out.lower().startswith("file://"):
        out = url2pathname(out[7:])
    if not (isinstance(out, str) and is_url(out)):
        return LocalFolder(Path(os.path.realpath(checks.folder("out", out))))
    protocol, _, rest = out.partition("://")
    if protocol.lower() in ("http", "https", "hf") or "/" not in rest.strip("/"):
        raise PipelineError(
            'out must be a folder, or one in a bucket, as in "s3://bucket/store", found '
            f"{show(public_name(out))}."
        )
    if any(mark in rest for mark in "*?["):
        raise PipelineError("out has a *, a ? or a [, so its URL would be read as a pattern.")
    return UrlPrefix(out.rstrip("/"), *(Remote(options, n, timeout, 0) for n in (retries, 0)))
