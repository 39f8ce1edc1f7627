"""Inputs that are far past a limit, and cheap to make. Files are written in the working folder."""

import gzip
import json
import struct
import tarfile
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
from formats.foreign import writers
from servers import Handler

import packhorse as ph

HUGE = 64 << 30


def sparse(name, start=b"", size=HUGE):
    """Zeros follow its start, and take no room."""
    Path(name).parent.mkdir(exist_ok=True)
    with open(name, "wb") as file:
        file.write(start)
        file.truncate(size)


def bomb(name, start, filling=b"a"):
    """16 GB once unpacked."""
    part = gzip.compress(filling * ((16 << 20) // len(filling)))
    Path(name).write_bytes(gzip.compress(start) + part * 1024)


class Endless(Handler):
    """Takes no ranges, and sends a huge file for any name."""

    def route(self, name):
        if self.path == "/busy.txt":
            return self.answer(429, Retry_After=10**9)
        self.answer(200, **{"Content-Length": HUGE})
        while self.command == "GET":
            self.wfile.write(b"a\n" * 65536)


def tar_header(name, kind):
    member = tarfile.TarInfo(name)
    member.type, member.size = kind, HUGE // 16
    sparse("a.tar", member.tobuf(tarfile.GNU_FORMAT))


def repeated_parquet():
    """One row group of 16 GB, in which each value is the same."""
    column = pa.DictionaryArray.from_arrays(np.zeros(1 << 23, np.int32), ["a" * 2048])
    pq.write_table(pa.table({"x": column}), "a.parquet", 1 << 23, store_schema=False)


def many_keys():
    Path("a.jsonl").write_text(json.dumps(dict.fromkeys(range(500_000), 1)))


def lying_mds():
    index = writers.mds(Path("mds"), {"x": "str"}, [{"x": "a"}], zstd=True) / "index.json"
    listed = json.loads(index.read_text())
    listed["shards"][0]["raw_data"]["bytes"] = 4_000_000_000
    index.write_text(json.dumps(listed))


def lying_nifti():
    header = nibabel.Nifti1Header()
    header.set_data_shape((4096, 4096, 1024))
    header["vox_offset"] = 352
    sparse("a.nii", header.binaryblock, HUGE + 352)


def lying_flac():
    soundfile.write("a.flac", np.zeros(800), 8000)
    data = bytearray(Path("a.flac").read_bytes())
    data[21] |= 0x0F  # The top of its 36 bits that count the samples.
    Path("a.flac").write_bytes(data)


def workbook(**cells):
    book = openpyxl.Workbook()
    for place, value in ({"A1": "x", "B1": "y", "A2": 1, "B2": 2} | cells).items():
        book.active[place] = value
    book.save("a.xlsx")


def stray_cell(declared):
    """A sheet with a value in its last cell. ``declared`` is the corner that its header gives."""
    workbook(C3=1)
    with zipfile.ZipFile("a.xlsx") as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile("a.xlsx", "w") as archive:
        for name, data in parts.items():
            data = data.replace(b'"A1:C3"', b'"A1:%s"' % declared).replace(b'"C3"', b'"XFD1048576"')
            archive.writestr(name, data.replace(b'<row r="3"', b'<row r="1048576"'))


def lying_workbook():
    """Each of its members claims 4 GB."""
    workbook()
    first, *entries = Path("a.xlsx").read_bytes().split(b"PK\1\2")
    entries = [each[:20] + struct.pack("<I", 4_000_000_000) + each[24:] for each in entries]
    Path("a.xlsx").write_bytes(b"PK\1\2".join([first, *entries]))


def store(count=1):
    ph.from_tokens(np.arange(count, dtype=np.uint8)).save("store")


def sparse_in(make, name):
    make()
    sparse(name)


def nested(depth, opening="[", closing="]"):
    return '{"x":' + opening * depth + "1" + closing * depth + "}"


def deep_parquet(depth):
    """Returns the one value of its one column: so many lists, each within the last."""
    value = 1
    for _ in range(depth):
        value = [value]
    pq.write_table(pa.table({"x": [value]}), "a.parquet", store_schema=False)
    return value
