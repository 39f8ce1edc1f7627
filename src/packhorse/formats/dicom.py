"""What scans and 2D images both need of a DICOM file: knowing it, and reading its pixels."""

import contextlib
import functools
import logging
import os
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import IO, Any

import numpy as np

from packhorse.errors import Fault, require
from packhorse.messages import DICOM_ENDINGS
from packhorse.util.arrays import Array

HEAD = 132
"""How many bytes ``is_dicom`` needs."""
GROUPS = ["PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"]
_QUIET = ContextVar("quiet", default=False)


class DicomFault(Fault):
    """A fault of a DICOM file or series, with the word under which it is counted."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.cause = cause


def is_dicom(head: bytes) -> bool:
    """Return whether a file's first bytes are those of DICOM, with its preamble or without."""
    return head[128:132] == b"DICM" or (head[:2] in (b"\x02\0", b"\x08\0") and head[3:4] == b"\0")


def import_pydicom() -> Any:
    """Import pydicom, or raise an error that says how to install it."""
    return require("pydicom", "Reading DICOM", ', or `pip install "packhorse[scans]"`')


class _WhileQuiet(type):
    """Makes every warning one of ``_Hushed`` for as long as its thread is within ``quietly``."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return _QUIET.get()


class _Hushed(Warning, metaclass=_WhileQuiet):
    """The category that ``quietly`` ignores, as ``catch_warnings`` is not safe on several threads."""


def _may_log(record: logging.LogRecord) -> bool:
    return not _QUIET.get()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keep pydicom from quoting a tag's value in a warning or its log, on this thread alone."""
    if not warnings.filters or warnings.filters[0][2] is not _Hushed:
        warnings.simplefilter("ignore", _Hushed)
    import_pydicom().config.logger.addFilter(_may_log)
    token = _QUIET.set(True)
    try:
        yield
    finally:
        _QUIET.reset(token)


def may_name_patient(path: Any) -> bool:
    """Return whether a path is that of a DICOM file or of a folder, which messages must not show."""
    if not isinstance(path, str):
        return False
    if path.lower().endswith(DICOM_ENDINGS) or os.path.isdir(path):
        return True
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return is_dicom(file.read(HEAD))
    return False


def frame_tag(tags: Any, frame: int, name: str, group: str = "") -> Any:
    """Return a tag's value for one frame, or None. A file of many frames has it in a ``group``."""
    per_frame, shared = (_value(tags, each) or [] for each in GROUPS) if group else ([], [])
    groups = (*per_frame[frame : frame + 1], *shared)
    places = (*(item for each in groups for item in _value(each, group) or ()), tags)
    return next((v for place in places if (v := _value(place, name)) not in (None, "")), None)


def _value(tags: Any, name: str) -> Any:
    """Return what ``tags.get(name)`` does, several times faster if the tag is absent, as most are."""
    return tags[number].value if (number := tag_number(name)) in tags.keys() else None  # noqa: SIM118


@functools.cache
def tag_number(name: str) -> Any:
    """Look up a tag's keyword once."""
    return import_pydicom().tag.Tag(name)


def check_decoder(syntax: Any) -> None:
    """Refuse a compression that no installed library decodes."""
    try:
        available = import_pydicom().pixels.get_decoder(syntax).is_available
    except NotImplementedError:
        available = False
    if not available:
        raise DicomFault(
            "no decoder",
            f"no decoder for its compression is installed ({syntax.name}). Run "
            "`pip install python-gdcm`, or export it uncompressed.",
        )


class _CappedReads:
    """A file of which no more than its size is asked, since Python allocates all that is asked."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.seek, self.tell = stream, stream.seek, stream.tell
        start, self._size = stream.tell(), stream.seek(0, os.SEEK_END)
        stream.seek(start)

    def read(self, size: int = -1) -> bytes:
        return self._stream.read(min(size, self._size))


def parse(stream: IO[bytes], **options: Any) -> Any:
    """Parse a file with pydicom's options. A damaged length in it takes no more memory than it has."""
    return import_pydicom().dcmread(_CappedReads(stream), force=True, **options)


def read_whole(stream: IO[bytes]) -> Any:
    """Read a file with its pixels, also one that has no preamble."""
    whole = parse(stream)
    if "TransferSyntaxUID" not in whole.file_meta:
        implicit = whole.original_encoding[0]
        whole.file_meta.TransferSyntaxUID = "1.2.840.10008.1.2" + ("" if implicit else ".1")
    return whole


def look_up(pixels: Array, whole: Any, table: str) -> Array:
    """Take pixels through their file's "palette" or "modality" table, if ``table`` names one."""
    tables = import_pydicom().pixels
    if table == "palette":
        if not whole.original_encoding[1]:  # pydicom takes a plain palette as little-endian.
            for colour in ("Red", "Green", "Blue"):
                if (data := whole.get(name := f"{colour}PaletteColorLookupTableData")) is not None:
                    setattr(whole, name, np.frombuffer(data, ">u2").astype("<u2").tobytes())
        pixels = tables.apply_color_lut(pixels, whole)[..., :3]
    elif table:
        pixels = tables.apply_modality_lut(pixels, whole)
    return np.asarray(pixels)


def is_part_of_scan(path: str) -> bool:
    """Return whether a file is a slice that has a place in the patient, or has many frames."""
    wanted = ["ImagePositionPatient", "NumberOfFrames"]
    read = import_pydicom().dcmread
    with quietly(), contextlib.suppress(Exception):  # A damaged file is named when it is decoded.
        tags = read(path, stop_before_pixels=True, force=True, specific_tags=wanted)
        return bool(tags.get(wanted[0])) or int(tags.get(wanted[1]) or 1) > 1
    return False
