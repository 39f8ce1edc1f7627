"""Finding and opening a file, which may be remote, compressed, or a member of a zip archive.

A member's path is the archive's with its own name after it, as if the archive were a folder.
"""

import bz2
import contextlib
import functools
import lzma
import os
import re
import shutil
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import IO, TYPE_CHECKING, Any

import pyarrow as pa
from isal import igzip, isal_zlib

from packhorse.errors import DataError
from packhorse.io.remote.reader import RemoteReader
from packhorse.messages import printable
from packhorse.util.hashing import digest_bytes

if TYPE_CHECKING:
    from packhorse.io.remote.client import Remote

COMPRESSIONS = {
    ".gz": "gzip",
    ".tgz": "gzip",
    ".bz2": "bz2",
    ".xz": "xz",
    ".zst": "zstd",
    ".zstd": "zstd",
}
_DECOMPRESSORS: dict[str | None, Callable[[IO[bytes]], Any]] = {
    None: contextlib.nullcontext,
    "gzip": igzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zstd": lambda raw: pa.CompressedInputStream(raw, "zstd"),
}
_FAULTS: tuple[Any, ...] = (
    OSError,
    EOFError,
    zlib.error,
    isal_zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    pa.ArrowException,
)
_ARCHIVE = re.compile(r"\.zip(?=[/\\])", re.IGNORECASE)
_UNPACKED_BYTES = 256 << 20
_STRETCH, _STRETCHES = 4096, 8
_UTF8_NAME, _ENCRYPTED = 0x800, 0x1


@dataclass(frozen=True)
class File:
    """A local or remote file as it was when it was found, or one shard of such a file."""

    name: str
    """The path as the user gave it, or the URL without credentials, for messages."""
    size: int
    modified: int | str | None
    """The time of the last write, or a remote file's version, or None if the file can't change."""
    real: str
    """The absolute path, or for a remote file a name that no other URL has."""
    span: tuple[int, int] | None = None
    """The start and the stop of the part that is this shard, if it is not the whole file."""
    url: str = field(default="", repr=False)
    remote: "Remote | None" = field(default=None, repr=False, compare=False)
    member: tuple[str, int] | None = None
    """The name within the archive and the archive's size, for a member of a remote archive."""
    ctime: int = field(default=0, repr=False)
    """The time when a local file's inode last changed.

    No program can set it back, but a change of owner or permissions moves it too.
    """
    inode: int = field(default=0, repr=False)
    checksum: int = field(default=0, repr=False)
    """The checksum that a local zip archive lists for this member."""
    partition: tuple[tuple[str, pa.Scalar], ...] = field(default=(), repr=False, compare=False)
    """The columns that the names of the file's folders give to all its rows."""
    kept_sample: list[str] = field(default_factory=list, repr=False, compare=False)
    """A digest of a sample of the file's bytes, once ``has_changed`` has taken one."""
    stated: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """What a server or a dataset's card says of it: options of ``ph.read``, and ``compression``."""
    content_encoded: bool = field(default=False, repr=False)
    """Whether its server sends it with a Content-Encoding."""
    keep: bool = field(default=False, repr=False, compare=False)
    """Whether to keep its first bytes in memory, as a stream reads them more than once."""

    @property
    def key(self) -> str:
        """The file's place and version as text for cache keys. It is stored format."""
        return (
            f"File(name={self.name!r}, size={self.size!r}, modified={self.modified!r}, "
            f"real={self.real!r}, span={self.span!r}, member={self.member!r})"
        )

    @property
    def compression(self) -> str | None:
        """The compression that the name's ending stands for, or else that the server states."""
        ending = os.path.splitext(self.name)[1].lower()
        return COMPRESSIONS.get(ending, self.stated.get("compression"))


class _ZipArchive:
    """An open local zip archive, with its members under normalized names."""

    def __init__(self, path: str, modified: int, ctime: int) -> None:
        self.modified, self.ctime = modified, ctime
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
def _archive_at(path: str, modified: int, ctime: int, size: int, process: int) -> _ZipArchive:
    """Open an archive once for each version and process. The other arguments are the cache's key."""
    return _ZipArchive(path, modified, ctime)


def _archive(path: str) -> _ZipArchive:
    found = os.stat(path)
    return _archive_at(path, found.st_mtime_ns, found.st_ctime_ns, found.st_size, os.getpid())


def _member(path: str) -> tuple[_ZipArchive, zipfile.ZipInfo] | None:
    """Return the archive and the member that a path names, or None if it is not in an archive."""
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
    """Return the names of the files in a zip archive."""
    with reading(path):
        return list(_archive(os.path.abspath(path)).members)


def exists(path: str) -> bool:
    """Return whether a path names a file, in an archive or not."""
    try:
        return os.path.lexists(path) or _member(path) is not None
    except _FAULTS:
        return False


def find(name: str) -> File:
    """Describe a local file, or a member of a local archive, as it is now."""
    with reading(name):
        if (within := _member(name)) is not None:
            archive, member = within
            file = File(name, member.file_size, archive.modified, os.path.abspath(name))
            return replace(file, ctime=archive.ctime, checksum=member.CRC)
        found = os.stat(name)
    if not stat.S_ISREG(found.st_mode):
        raise DataError(f"{printable(name)} is not a regular file. Save its contents to one.")
    return file_from_stat(name, found)


def file_from_stat(name: str, found: os.stat_result) -> File:
    """Describe a local file by what ``os.stat`` has said of it."""
    real, ctime = os.path.abspath(name), found.st_ctime_ns
    return File(name, found.st_size, found.st_mtime_ns, real, ctime=ctime, inode=found.st_ino)


def sample_of(file: File, stretches: int = _STRETCHES, whole: int = 0) -> str:
    """Digest evenly spaced stretches of 4 kB of a file, or all if it has at most ``whole`` bytes."""
    with reading(file.name), open_raw(file, None) as raw:
        if file.size <= max(whole, 2 * stretches * _STRETCH):
            return digest_bytes(raw.read(file.size))
        pieces = []
        for number in range(stretches):
            raw.seek((file.size - _STRETCH) * number // (stretches - 1))
            pieces.append(raw.read(_STRETCH))
    return digest_bytes(b"".join(pieces))


def has_changed(file: File, now: tuple[int, object, int], *, sample: bool) -> bool:
    """Return whether a file has been rewritten, given its size, ``modified`` and ``ctime`` now.

    With ``sample``, a sample of its bytes is kept. That later tells a chmod from a rewrite that keeps
    the size and the time.
    """
    if now[:2] != (file.size, file.modified):
        return True
    if now[2] != file.ctime and file.kept_sample:
        return sample_of(file) != file.kept_sample[0]
    if sample and not file.kept_sample and file.inode:  # Seeking in a zip's member would unpack it.
        with contextlib.suppress(DataError):
            file.kept_sample.append(sample_of(file))
    return False


def check_unchanged(file: File, *, sample: bool = False) -> None:
    """Refuse a file that is no longer as it was found."""
    now = find(file.real)
    if has_changed(file, (now.size, now.modified, now.ctime), sample=sample):
        raise DataError(
            f"{printable(file.name)} has changed since ph.read() found it. "
            "Wait until it is complete, then read it again."
        )


def open_local(path: str) -> IO[bytes]:
    """Open a local file, or a member of a local archive, without decompressing by its ending."""
    within = _member(path)
    try:
        return open(path, "rb") if within is None else within[0].zip.open(within[1])
    except NotImplementedError as error:
        raise OSError(f"{error}, so unpack it first") from None


def open_raw(file: File, stop: int | None = 2**62) -> IO[bytes]:
    """Open any file without decompressing it by its ending.

    A remote one is read ahead up to ``stop``, or with None not at all.
    """
    if file.remote is None:
        return open_local(file.real)
    size = file.size if file.member is None else file.member[1]
    version = None if file.modified is None else str(file.modified)
    fetch = functools.partial(
        file.remote.fetch,
        file.url,
        size,
        version,
        content_encoded=file.content_encoded,
        keep=file.keep,
    )
    if file.member is not None:
        archive = zipfile.ZipFile(raw := RemoteReader(fetch, size, None))
        info, member = archive.getinfo(file.member[0]), archive.open(file.member[0])
        raw.stop = min(raw.tell() + info.compress_size, size)
        return member
    return RemoteReader(fetch, size, stop and min(stop, size))  # type: ignore[return-value]


def head_of(file: File) -> bytes:
    """Return a file's first 4 kB, not decompressed."""
    with reading(file.name), open_raw(file, None) as raw:
        return raw.read(4096)


@contextlib.contextmanager
def open_stream(file: File) -> Iterator[tuple[IO[bytes], Callable[[], int]]]:
    """Open a file's decompressed contents, with a function that tells how many raw bytes are read.

    For a span of bytes, the contents are the lines that begin in it.
    """
    with reading(file.name), open_raw(file, 2**62 if file.span is None else file.span[1]) as raw:
        if file.span is not None:
            yield _SpanReader(raw, *file.span), raw.tell  # type: ignore[misc]
            return
        with _DECOMPRESSORS[file.compression](raw) as stream:
            yield stream, raw.tell


class _SpanReader:
    """Reads the lines that begin within a range of a file's bytes, each to its end."""

    def __init__(self, raw: IO[bytes], start: int, stop: int) -> None:
        self._raw, self._stop, self._in_line = raw, stop, False
        raw.seek(max(0, start - 1))
        while start and raw.tell() < stop and (data := raw.read(1 << 16)):
            if (end := data.find(b"\n")) >= 0:
                raw.seek(end + 1 - len(data), os.SEEK_CUR)
                break

    def read(self, size: int) -> bytes:
        """Read up to ``size`` bytes, going past the range's stop only to finish a line."""
        room = self._stop - self._raw.tell()
        if room > 0:
            data = self._raw.read(min(size, room))
        else:  # Only to finish the last line.
            data = b"".join(self._raw.read(min(size, 1 << 16) * self._in_line).partition(b"\n")[:2])
        self._in_line = bool(data) and not data.endswith(b"\n")
        return data


@contextlib.contextmanager
def open_seekable(file: File, *, ahead: bool = False) -> Iterator[str | IO[bytes]]:
    """Give a file's contents to a reader that seeks, as a path or as an open file.

    A compressed one is unpacked into memory, or if it is large into a temporary file.
    """
    with reading(file.name):
        if file.compression is None and file.remote is None and os.path.isfile(file.real):
            yield file.real
        elif file.compression is None and file.remote is not None and file.member is None:
            yield open_raw(file, file.size if ahead else None)
        else:
            with tempfile.SpooledTemporaryFile(_UNPACKED_BYTES) as copy:
                with open_stream(replace(file, span=None)) as (stream, _):
                    shutil.copyfileobj(stream, copy)
                copy.seek(0)
                yield copy


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn a refusal by the system or a decoder into an error that names the file."""
    try:
        yield
    except _FAULTS as error:
        raise unreadable(name, error) from None


def unreadable(name: str, error: Exception) -> DataError:
    """Return the error for a file that the system or a decoder has refused."""
    cause = getattr(error, "strerror", None) or str(error).strip().rstrip(".")
    return DataError(f"{printable(name)} can't be read: {printable(cause)}.")
