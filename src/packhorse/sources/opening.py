"""The bytes of a file, which may be compressed, or a member of a zip archive.

A member's path is the archive's with its own name after it, as if the archive were a folder.
"""

import bz2
import contextlib
import functools
import gzip
import lzma
import os
import re
import shutil
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa

from packhorse.errors import DataError
from packhorse.messages import printable

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_DECOMPRESSORS: dict[str | None, Callable[[IO[bytes]], Any]] = {
    None: contextlib.nullcontext,
    "gzip": gzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zstd": lambda raw: pa.CompressedInputStream(raw, "zstd"),
}
_FAULTS = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)
_ARCHIVE = re.compile(r"\.zip(?=[/\\])", re.IGNORECASE)
_UTF8_NAME, _ENCRYPTED = 0x800, 0x1


@dataclass(frozen=True)
class File:
    """A file as it was when it was found."""

    name: str
    size: int
    modified: int
    real: str

    @property
    def compression(self) -> str | None:
        """The compression that the name's ending stands for."""
        return COMPRESSIONS.get(os.path.splitext(self.name)[1].lower())


class _Archive:
    def __init__(self, path: str, modified: int) -> None:
        self.modified = modified
        self.zip = zipfile.ZipFile(path)
        self.members: dict[str, zipfile.ZipInfo] = {}
        for member in self.zip.infolist():
            name = member.filename
            if not member.flag_bits & _UTF8_NAME:  # macOS writes UTF-8 and does not say so.
                with contextlib.suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            if not name.endswith(("/", "\\")):
                name = os.path.normpath("/" + name.replace("\\", "/")).lstrip("/\\")
                if self.members.setdefault(name, member) is not member:
                    raise zipfile.BadZipFile(f"it holds {name} twice")


@functools.lru_cache(maxsize=8)
def _archive_at(path: str, modified: int, size: int, process: int) -> _Archive:
    return _Archive(path, modified)


def _archive(path: str) -> _Archive:
    found = os.stat(path)
    return _archive_at(path, found.st_mtime_ns, found.st_size, os.getpid())


def _member(path: str) -> tuple[_Archive, zipfile.ZipInfo] | None:
    for match in _ARCHIVE.finditer(path):
        if os.path.isfile(path[: match.end()]):
            archive = _archive(os.path.abspath(path[: match.end()]))
            member = archive.members.get(os.path.normpath(path[match.end() + 1 :]))
            if member is None:
                raise FileNotFoundError("the archive has no such file")
            if member.flag_bits & _ENCRYPTED:
                raise PermissionError("the archive needs a password, so unpack it first")
            return archive, member
    return None


def members_of(path: str) -> list[str]:
    """The names of the files in a zip archive."""
    with reading(path):
        return list(_archive(os.path.abspath(path)).members)


def exists(path: str) -> bool:
    """Whether a path names a file, in an archive or not."""
    try:
        return os.path.lexists(path) or _member(path) is not None
    except _FAULTS:
        return False


def find(name: str) -> File:
    """A file as it is now."""
    with reading(name):
        if (within := _member(name)) is not None:
            return File(name, within[1].file_size, within[0].modified, os.path.abspath(name))
        found = os.stat(name)
    if not stat.S_ISREG(found.st_mode):
        raise DataError(f"{printable(name)} is not a regular file. Save its contents to one.")
    return File(name, found.st_size, found.st_mtime_ns, os.path.abspath(name))


def check_unchanged(file: File) -> None:
    """Refuse a file that is no longer as it was found."""
    now = find(file.real)
    if (now.size, now.modified) != (file.size, file.modified):
        raise DataError(
            f"{printable(file.name)} has changed since ph.read() found it. "
            "Wait until it is complete, then read it again."
        )


def open_raw(path: str) -> IO[bytes]:
    """A file's bytes as they are."""
    within = _member(path)
    try:
        return open(path, "rb") if within is None else within[0].zip.open(within[1])
    except NotImplementedError as error:
        raise OSError(f"{error}, so unpack it first") from None


@contextlib.contextmanager
def streamed(file: File) -> Iterator[tuple[IO[bytes], Callable[[], int]]]:
    """A file's contents, and a function that tells how much of it, as it lies, has been read."""
    with (
        reading(file.name),
        open_raw(file.real) as raw,
        _DECOMPRESSORS[file.compression](raw) as stream,
    ):
        yield stream, raw.tell


@contextlib.contextmanager
def unpacked(file: File) -> Iterator[str]:
    """The path of a file's contents, for a reader that seeks. It may be a temporary copy."""
    with reading(file.name):
        if file.compression is None and os.path.isfile(file.real):
            yield file.real
            return
        with tempfile.TemporaryDirectory(prefix="packhorse-", ignore_cleanup_errors=True) as folder:
            path = os.path.join(folder, "unpacked")
            with streamed(file) as (stream, _), open(path, "wb") as copy:
                shutil.copyfileobj(stream, copy)
            yield path


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn a refusal by the system or a decoder into an error that names the file."""
    try:
        yield
    except _FAULTS as error:
        raise unreadable(name, error) from None


def unreadable(name: str, error: Exception) -> DataError:
    """The error for a file that the system or a decoder has refused."""
    cause = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
    return DataError(f"{printable(name)} can't be read: {printable(cause)}.")
