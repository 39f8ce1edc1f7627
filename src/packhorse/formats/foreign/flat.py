"""The ``.bin`` files of nanoGPT, which are bare token ids, and of llm.c, which have a header."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from packhorse import limits
from packhorse.errors import DataError, PipelineError
from packhorse.formats.foreign.file_access import damaged, mapped, sample_files
from packhorse.formats.foreign.indexes import offsets_by
from packhorse.formats.foreign.tokens import TokenFiles, one_type
from packhorse.formats.options import FoundData
from packhorse.io.file import File
from packhorse.messages import byte_size, count, printable, show
from packhorse.sources.chunked import ChunkedSequences
from packhorse.store.metadata import Vocabulary
from packhorse.util import checks
from packhorse.util.arrays import TOKENS, Array, Ints, offsets_of, read_only

_HEADER_BYTES = 1024
_HEADERS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
"""For each magic number, the version and the type."""
_OTHERS = {
    20240522: "an evaluation set of llm.c. Read the data that it was made from",
    20240326: "a model of llm.c. Name only the files of tokens",
    20240327: "a debugging state of llm.c. Name only the files of tokens",
    20240328: "a tokenizer of llm.c. Name only the files of tokens",
    int.from_bytes(b"\x93NUM", "little"): 'a NumPy array. Read it with format="npy" and no dtype=, '
    'or with ph.from_tokens(np.load(path, mmap_mode="r"))',
}
"""Headers that would be taken for token ids."""
_AT_ONCE = 1 << 22


class Flat(TokenFiles):
    """The source for ``.bin`` files of token ids.

    A row is a file; or with ``eos`` a document, which may go on in the next file. ``eos_at`` says
    whether that token is a document's "start" or its "end".
    """

    format = "bin"

    def __init__(
        self,
        label: str,
        files: list[File],
        wanted: Sequence[str] | None,
        dtype: str | None,
        eos: int | None,
        eos_at: str | None,
    ) -> None:
        self.arguments = label, files, wanted, dtype, eos, eos_at
        super().__init__(label, files, [TOKENS], wanted)
        ids = [_ids_in(file, dtype) for file in files]
        self.dtype = one_type(files, ids)
        headers = {some.nbytes < file.size for file, some in zip(files, ids, strict=True)}
        if len(headers) > 1:
            bare = next(f for f, some in zip(files, ids, strict=True) if some.nbytes == f.size)
            raise damaged(bare, "it lacks the header of llm.c, which the other files have")
        self._header, self._eos, self._eos_at = headers.pop(), eos, eos_at
        before = offsets_of(np.array(list(map(len, ids))))
        if eos is None:
            self._about = self._about.changed(origin_unit="file")
            self.bounds = np.arange(len(files) + 1)
            self.documents = ChunkedSequences(ids, read_only(before))
            return
        if eos > np.iinfo(self.dtype).max:
            raise DataError(f"{label} holds {self.dtype}, which has no id {eos}. Check eos=.")
        begins = next((some[0] == eos for some in ids if len(some)), False)
        self._eos_at = eos_at or ("start" if self._header or begins else "end")
        self._about = self._about.changed(vocabulary=Vocabulary(eos_id=eos, pad_id=eos or 0))
        offsets = self._document_offsets(ids, before)
        self.bounds = np.searchsorted(offsets[:-1], before)
        self.documents = ChunkedSequences(self._pieces(ids, before, offsets), offsets)

    def _document_offsets(self, ids: list[Array], before: Ints) -> Ints:
        """Find where each document begins. ``before`` is how many tokens precede each file."""
        steps = [
            (n, start) for n, some in enumerate(ids) for start in range(0, len(some), _AT_ONCE)
        ]
        total, after = int(before[-1]), self._eos_at == "end"

        def step(index: int, last: int) -> Ints:
            number, start = steps[index]
            places = np.flatnonzero(ids[number][start : start + _AT_ONCE] == self._eos)
            ends = places + (int(before[number]) + start + after)
            ends = ends[(ends > 0) & (ends < total)]
            if index < len(steps) - 1:
                return ends
            if not (last or len(places) or ids[steps[0][0]][0] == self._eos):
                raise DataError(
                    f"{self.label}: the id {self._eos} does not occur, so it can't mark the "
                    "documents. Check eos= and dtype=, or leave eos= out for one row a file."
                )
            return np.append(ends, total)

        return offsets_by(step, len(steps), self.label, self.key)

    def _pieces(self, ids: list[Array], before: Ints, offsets: Ints) -> list[Array]:
        """Cut the ids into views of whole documents, and a copy of each that lies in several files."""
        inner = before[(before > 0) & (before < before[-1])]
        rows = np.searchsorted(offsets, inner, "right") - 1
        rows = np.unique(rows[offsets[rows] < inner])
        size = int((offsets[rows + 1] - offsets[rows]).sum()) * self.dtype.itemsize
        if size > (limit := limits.JOINED_BYTES).value:
            raise DataError(
                f"{self.label}: the documents that go on from one file to the next may have at most "
                f"{limit}, found {byte_size(size)}. Check eos=, or leave it "
                f"out for one row a file. {limit.remedy}"
            )

        def between(start: int, stop: int) -> list[Array]:
            first, last = np.searchsorted(before, start, "right") - 1, np.searchsorted(before, stop)
            return [
                ids[n][max(0, start - before[n]) : stop - before[n]] for n in range(first, last)
            ]

        pieces, done = [], 0
        for start, stop in zip(offsets[rows].tolist(), offsets[rows + 1].tolist(), strict=True):
            pieces += [*between(done, start), np.concatenate(between(start, stop))]
            done = stop
        return [*pieces, *between(done, int(before[-1]))] or ids

    def contents(self) -> object:
        return sample_files(self.files), self.dtype.str, self._eos, self._eos_at

    def dialect(self) -> dict[str, Any]:
        marks = {} if self._eos is None else {"eos": self._eos, "eos_at": self._eos_at}
        return {"header": self._header, "dtype": self.dtype.name, **marks}


def _ids_in(file: File, dtype: str | None) -> Array:
    """Map a file's token ids, after checking its header if it has one."""
    data = mapped(file)
    magic = int.from_bytes(data[:4].tobytes(), "little")
    if magic in _OTHERS and (data[4:6].tobytes() == b"PY" or not data[5:8].any()):
        raise DataError(f"{printable(file.name)} has the header of {_OTHERS[magic]}.")
    if magic not in _HEADERS:
        if dtype is None:
            raise DataError(
                f"{printable(file.name)} has no header of llm.c's, and no .idx of Megatron's beside "
                'it. If it holds bare token ids, name their type, as in dtype="uint16" for nanoGPT.'
            )
        if len(data) % np.dtype(dtype).itemsize:
            raise damaged(
                file, f"{count(len(data), 'byte')} are no whole number of {np.dtype(dtype)}"
            )
        return data.view(dtype)
    if len(data) < _HEADER_BYTES:
        raise damaged(file, f"its header has {count(len(data), 'byte')} of {_HEADER_BYTES:,}")
    (expected, kind), (version, tokens) = _HEADERS[magic], data[4:12].view("<u4").tolist()
    if version != expected:
        raise damaged(file, f"expected version {expected} in its header, found {version:,}")
    size = _HEADER_BYTES + tokens * np.dtype(kind).itemsize
    if len(data) != size:
        raise damaged(
            file,
            f"its header says {count(tokens, 'token')}, or {size:,} bytes; found {len(data):,}",
        )
    if dtype is not None and np.dtype(dtype) != kind:
        raise DataError(
            f"{printable(file.name)}: its header says {np.dtype(kind)}, not {np.dtype(dtype)}. "
            "Leave out dtype=."
        )
    return data[_HEADER_BYTES:].view(kind)


def open_flat(found: FoundData, *, dtype: Any, eos: int | None, eos_at: str | None) -> Flat:
    """Open ``.bin`` files, after checking the options of ``ph.read`` for them."""
    checks.one_of("eos_at", eos_at, (None, "start", "end"))
    if eos is None and eos_at is not None:
        raise PipelineError("eos_at= says where the token eos= stands, so pass that too.")
    eos = None if eos is None else checks.whole("eos", eos, least=0)
    return Flat(found.label, found.files, found.columns, _id_type(dtype), eos, eos_at)


def _id_type(dtype: Any) -> str | None:
    if dtype is None:
        return None
    try:
        found = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is None or found.kind not in "iu" or found.byteorder == ">":
        raise PipelineError(
            'dtype must be a little-endian type of whole numbers, such as "uint16", found '
            f"{show(dtype)}."
        )
    return str(found.str)
