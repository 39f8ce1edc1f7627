"""Read a tar's members in order, through subclasses that reach into ``tarfile``.

``tarfile`` takes far longer over a header than a small member takes to read, keeps a list of all
members, reads an extended header of any size, and takes a damaged header for the end of the archive.
No argument changes these. So the header of a plain file is parsed here, and every other is left to
``tarfile``. That needs its undocumented ``offset``, ``firstmember``, ``members`` and ``fileobj``,
the method ``_proc_member``, and the class EOFHeaderError.

If a release of Python changes them, sound archives are refused or misread, or a header's size goes
unchecked.
"""

import io
import re
import tarfile
import zlib
from functools import cached_property
from typing import IO, Any

from packhorse import limits

_BLOCK = tarfile.BLOCKSIZE
_READ_BYTES = 1 << 16
_HEADER = re.compile(
    rb"(?P<name>.{100}).{24}(?P<size>[0-7]{11})[\0 ].{12}(?P<sum>[0-7]{6})\0 (?P<type>[0x]).{188}"
    rb"(?P<folder>.{155}).{12}",
    re.DOTALL,
)
_TIMES = re.compile(rb"(?:\d\d [acm]time=[\d.]+\n)+")
"""An extended header that says nothing of the name or the contents. Python writes one for each."""


class _StrictMember(tarfile.TarInfo):
    """A member whose header is refused if it is too long, cut short or damaged."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"it is cut short or damaged ({error})") from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.type in b"xXgLK" and not 0 <= self.size <= (limit := limits.TAR_HEADER_BYTES).value:
            raise tarfile.ReadError(
                f"a member's header is too long: at most {limit}, or set {limit.variable}"
            )
        return super()._proc_member(archive)  # type: ignore[misc]


class TarReader(tarfile.TarFile):
    """A tar that is read once, in order, and keeps no list of its members.

    Only the name, the size and the place of a plain member are known.
    """

    tarinfo = _StrictMember
    fileobj: IO[bytes]
    firstmember: tarfile.TarInfo | None
    members: list[tarfile.TarInfo]

    def next(self) -> tarfile.TarInfo | None:
        """Return the next member, which may be the same object as the one before."""
        # A global header may say anything of the members after it.
        if self.firstmember is None and not self.pax_headers and (plain := self._next_plain()):
            return plain
        self.fileobj.seek(self.offset)
        member = super().next()
        self.members.clear()
        # It would lead back to an earlier one, for ever.
        if member is not None and member.size < 0:
            raise tarfile.ReadError("a member's size is negative")
        return member

    def _next_plain(self) -> tarfile.TarInfo | None:
        """Parse the next header if it is a plain file's, or return None to leave it to tarfile."""
        self.fileobj.seek(self.offset)
        data = self.fileobj.read(3 * _BLOCK)
        header = _header(data, 0)
        if header and header["type"] == b"x":
            size = int(header["size"], 8)
            timed = size <= _BLOCK and _TIMES.fullmatch(data, _BLOCK, _BLOCK + size)
            header = _header(data, 2 * _BLOCK) if timed else None
        if header is None or header["type"] != b"0":
            return None
        name, folder = header["name"].partition(b"\0")[0], header["folder"].partition(b"\0")[0]
        path = folder + b"/" + name if folder else name
        member = self._latest
        member.name = path.decode(self.encoding or "utf-8", self.errors)
        member.size, member.offset_data = int(header["size"], 8), self.offset + header.end()
        self.offset = member.offset_data + -(-member.size // _BLOCK) * _BLOCK
        return member

    @cached_property
    def _latest(self) -> tarfile.TarInfo:
        return tarfile.TarInfo()

    def is_followed(self) -> bool:
        """Return whether the header of another archive comes after the zeros that end this one."""
        self.fileobj.seek(self.offset + _BLOCK)
        while data := self.fileobj.read(_READ_BYTES):
            if rest := data.lstrip(b"\0"):
                start = (len(data) - len(rest)) // _BLOCK * _BLOCK
                return data[start + 257 : start + 262] == b"ustar"
        return False

    def contents(self, member: tarfile.TarInfo) -> bytes:
        """Read the contents of the latest member."""
        if member.sparse is not None:
            return self.extractfile(member).read()  # type: ignore[union-attr]
        self.fileobj.seek(member.offset_data)
        if len(data := self.fileobj.read(member.size)) < member.size:
            raise tarfile.ReadError("unexpected end of data")
        return data


def _header(data: bytes, start: int) -> re.Match[bytes] | None:
    """Match the header at ``start``, if it has the usual form and the right checksum."""
    header = _HEADER.match(data, start)
    if header is None:
        return None
    # The low half of Adler's checksum is the sum of the bytes. The field itself counts as spaces.
    total = (zlib.adler32(header[0], 0) & 0xFFFF) - sum(header["sum"]) + 7 * ord(" ")
    return header if total == int(header["sum"], 8) else None


class ForwardStream(io.RawIOBase):
    """A stream as a file that can seek ahead, and back to where its latest read began."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._data = stream, b""
        self._start = self._at = 0

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0) -> int:
        if offset < self._start:
            raise tarfile.ReadError("a member leads back to an earlier one")
        self._at = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        begin = self._at - self._start
        if begin + size > len(self._data):
            self._fill(size)
            begin = 0
        data = self._data[begin : begin + size]
        self._at += len(data)
        return data

    def _fill(self, size: int) -> None:
        parts, end = [self._data[self._at - self._start :]], self._start + len(self._data)
        while end < self._at + size and (data := self._stream.read(_READ_BYTES)):
            if end + len(data) > self._at:
                parts.append(data[max(0, self._at - end) :])
            end += len(data)
        self._data, self._start = b"".join(parts), self._at
