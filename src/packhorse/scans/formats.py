"""Telling which format a scan's file is in. Its first bytes decide, and never its name."""

import io
import os
import zlib

import numpy as np

from packhorse.errors import Fault
from packhorse.formats.dicom import is_dicom
from packhorse.formats.npy import header_in
from packhorse.messages import byte_size
from packhorse.scans import dicom, itk, nifti
from packhorse.scans.dicom_tree import SeriesFiles
from packhorse.scans.header import FileStamp, ScanHeader, check_real_type, four_axes
from packhorse.scans.raw import DECOMPRESSION_ERRORS, GZIP, RawVoxels, VoxelCompression, decompress

_HEAD = 4096
_OTHERS = {
    b"version https://git-lfs": "it is a pointer of Git LFS. Run `git lfs pull`.",
    b"PK\x03\x04": "it is a zip archive, or an .npz file. Unpack it, or read it with load=.",
    b"\x89HDF": "it is HDF5. Read it with a function of your own, as load=.",
}


def read_header(path: str, max_bytes: int, is_mask: bool) -> ScanHeader:
    """Read the header of a file or a folder, and check it against the file's size and ``max_bytes``."""
    read = dicom.read_header if os.path.isdir(path) else _file_header
    header = path.read_header(is_mask) if isinstance(path, SeriesFiles) else read(path, is_mask)
    if header.nbytes > max_bytes:
        raise Fault(
            f"its header claims {byte_size(header.nbytes)} of voxels, and a scan may take at most "
            f"{byte_size(max_bytes)}. If the header is right, raise max_scan_bytes=."
        )
    if not np.isfinite(header.affine).all() or not np.linalg.det(header.affine):
        raise Fault("its affine is not valid, so the header is damaged. Export it again.")
    if isinstance(header.voxels, RawVoxels):
        header.voxels.check()
    return header


def _file_header(path: str, is_mask: bool) -> ScanHeader:
    if path.lower().endswith(".img") and os.path.isfile(path[:-3] + "hdr"):
        path = path[:-3] + "hdr"
    file = FileStamp.of(path)
    with open(path, "rb") as stream:
        head = stream.read(_HEAD)
        compression: VoxelCompression = (
            "gzip" if head[:3] == GZIP else "bzip2" if head[:3] == b"BZh" else None
        )
        if compression is not None:
            stream.seek(0)
            try:
                # A reader of streams would inflate far ahead.
                is_gzip = compression == "gzip"
                head = zlib.decompressobj(31).decompress(head, 1024) if is_gzip else b""
                if len(head) != 1024:
                    head = next(decompress(stream, compression, _HEAD), b"")
            except DECOMPRESSION_ERRORS:
                raise Fault("its compressed data is truncated or damaged. Copy it again.") from None
    if compression is None and head[128:132] == b"DICM":
        return dicom.read_header(path, is_mask)
    if nifti.is_nifti(head):
        return nifti.read_header(file, head, compression)
    if head.startswith(b"\x93NUMPY"):
        return _npy_header(file, head, compression)
    if compression is None and head.removeprefix(b"\xef\xbb\xbf").startswith(b"NRRD"):
        return itk.nrrd_header(file)
    if compression is None and itk.is_meta(head):
        return itk.meta_header(file)
    if compression is None and is_dicom(head):
        return dicom.read_header(path, is_mask)
    if not head:
        raise Fault("it is empty. Copy it again.")
    if head.startswith(GZIP):
        raise Fault("it is compressed twice. Unpack it once.")
    known = (why for start, why in _OTHERS.items() if head.startswith(start))
    other = "it is not NIfTI, DICOM, NRRD, MHA or .npy. For another format, pass load=."
    raise Fault(next(known, other))


def _npy_header(file: FileStamp, head: bytes, compression: VoxelCompression) -> ScanHeader:
    try:
        sizes, by_columns, dtype = header_in(stream := io.BytesIO(head))
    except ValueError:
        raise Fault("its header is truncated or damaged. Save it again.") from None
    shape = four_axes(sizes)
    stored_shape, axes = (shape, (0, 1, 2, 3)) if by_columns else (shape[::-1], (3, 2, 1, 0))
    raw = RawVoxels(file, 0, compression, stream.tell(), check_real_type(dtype), stored_shape, axes)
    return ScanHeader(shape, dtype, raw, (file,), np.eye(4), oriented=False)
