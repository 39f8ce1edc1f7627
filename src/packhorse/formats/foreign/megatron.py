"""Megatron's pairs of files: ids in ``PREFIX.bin``, and sequences and documents in ``PREFIX.idx``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from packhorse.errors import DataError
from packhorse.formats.foreign import indexes
from packhorse.formats.foreign.file_access import damaged, mapped, sample_files
from packhorse.formats.foreign.megatron_write import HEADER, MAGIC, TYPES, pair_paths
from packhorse.formats.foreign.tokens import TokenFiles, one_type
from packhorse.formats.options import FoundData
from packhorse.io.file import File, find
from packhorse.messages import count, printable
from packhorse.sources.blocks import by_block
from packhorse.sources.chunked import ChunkedSequences
from packhorse.sources.columns import Column, UntypedNumbers
from packhorse.util import checks
from packhorse.util.arrays import TOKENS, Array, Ints, Ragged, offsets_of, runs
from packhorse.util.hashing import digest

LENGTHS, MODES = "sequence_lengths", "sequence_modes"
_AT_ONCE = 1 << 17


class _FilePair:
    """One ``.bin`` and its ``.idx``, as views of their arrays. ``ends`` checks the index's entries."""

    def __init__(self, data: File, index: File, by_sequence: bool) -> None:
        self._data, self._index = data, index
        raw = mapped(index)
        if len(raw) < HEADER.size or raw[: len(MAGIC)].tobytes() != MAGIC:
            raise damaged(index, 'expected an index of Megatron\'s, which begins with "MMIDIDX"')
        _, version, code, sequences, entries = HEADER.unpack(raw[: HEADER.size].tobytes())
        if version != 1 or code not in TYPES:
            raise damaged(
                index, f"expected version 1 and a type from 1 to 8, found {version} and {code}"
            )
        kind = np.dtype(TYPES[code])
        if kind.kind == "f":
            raise DataError(
                f"{printable(index.name)}: expected token ids, found {kind}. Write the files with "
                "a type of whole numbers."
            )
        size = HEADER.size + 12 * sequences + 8 * entries
        if len(raw) not in (size, size + sequences) or not entries:
            raise damaged(
                index,
                f"{count(sequences, 'sequence')} in {count(entries - 1, 'document')} take "
                f"{size:,} bytes, found {len(raw):,}",
            )
        cuts = HEADER.size + np.cumsum([0, 4 * sequences, 8 * sequences, 8 * entries])
        _, lengths, pointers, firsts, modes = np.split(raw, cuts)
        self.lengths, self._pointers = lengths.view("<i4"), pointers.view("<i8")
        self.modes = modes.view(np.int8) if len(modes) else None
        self._firsts = None if by_sequence else firsts.view("<i8")
        self.rows = sequences if by_sequence else entries - 1
        self._check_ends(kind.itemsize)
        self.ids = mapped(data).view(kind)

    def _check_ends(self, width: int) -> None:
        """Refuse an index that does not cover all its sequences, or all of the ``.bin``."""
        firsts, sequences = self._firsts, len(self.lengths)
        if firsts is not None and (firsts[0] != 0 or firsts[-1] != sequences):
            raise DataError(
                f"{printable(self._index.name)}: its documents must cover the sequences from 0 to "
                f"{sequences:,}, found {firsts[0]:,} to {firsts[-1]:,}. Copy or write it again, or "
                'pass rows="sequence" to do without them.'
            )
        if sequences and self._pointers[0] != 0:
            raise damaged(self._index, f"its first sequence begins at byte {self._pointers[0]:,}")
        size = int(self._pointers[-1]) + int(self.lengths[-1]) * width if sequences else 0
        if size != self._data.size or size % width:
            raise damaged(
                self._data,
                f"it has {count(self._data.size, 'byte')}, and {self._index.name} says {size:,}",
            )

    def firsts(self, rows: Ints) -> Ints:
        """Return the first sequence of each row."""
        return rows if self._firsts is None else self._firsts[rows]

    def ends(self, start: int) -> Ints:
        """Return the token at which each of a run of rows from ``start`` ends, after checking them."""
        firsts = self.firsts(np.arange(start, min(start + _AT_ONCE, self.rows) + 1))
        sequences = len(self.lengths)
        if (bad := (firsts[1:] < firsts[:-1]) | (firsts[1:] > sequences)).any():
            at = int(bad.argmax())
            raise damaged(
                self._index,
                f"document {start + at + 1:,} has the sequences from {firsts[at]:,} to "
                f"{firsts[at + 1]:,}, of {sequences:,}",
            )
        for first in range(int(firsts[0]), int(firsts[-1]), _AT_ONCE):
            starts = self._starts(np.arange(first, min(first + _AT_ONCE, int(firsts[-1])) + 1))
            lengths = self.lengths[first : first + len(starts) - 1].astype(np.int64)
            if (bad := (np.diff(starts) != lengths * self.ids.itemsize) | (lengths < 0)).any():
                at = int(bad.argmax())
                raise damaged(
                    self._index,
                    f"sequence {first + at + 1:,} has {count(lengths[at], 'token')}, from byte "
                    f"{starts[at]:,} to {starts[at + 1]:,}",
                )
        return self._starts(firsts[1:]) // self.ids.itemsize

    def _starts(self, sequences: Ints) -> Ints:
        """Return ascending sequences' first bytes. The one after the last begins at the file's end."""
        starts = np.full(len(sequences), self._data.size)
        known = int(np.searchsorted(sequences, len(self.lengths)))
        starts[:known] = self._pointers[sequences[:known]]
        return starts


class Megatron(TokenFiles):
    """The source for Megatron's pairs of files.

    A row is a document, however many sequences it has, or with ``by_sequence`` one of those.
    """

    format = "megatron"

    def __init__(
        self,
        label: str,
        pairs: list[tuple[File, File]],
        wanted: Sequence[str] | None,
        by_sequence: bool,
    ) -> None:
        self.arguments = label, pairs, wanted, by_sequence
        self._indexes, self._by_sequence = [index for _, index in pairs], by_sequence
        self._pairs = [_FilePair(*pair, by_sequence) for pair in pairs]
        modal = {pair.modes is not None for pair in self._pairs if len(pair.lengths)}
        if len(modal) > 1 and list(wanted or ()) != [TOKENS]:
            raise DataError(
                f'{label}: only some of the files have modes. Pass columns="{TOKENS}" to do without.'
            )
        names = [TOKENS, LENGTHS, MODES] if modal == {True} else [TOKENS]
        super().__init__(label, [data for data, _ in pairs], names, wanted)
        ids = [pair.ids for pair in self._pairs]
        self.dtype = one_type(self.files, ids)
        self.bounds = offsets_of(np.array([pair.rows for pair in self._pairs]))
        self.documents = ChunkedSequences(
            ids, self._ends(offsets_of(np.array(list(map(len, ids)))))
        )

    def _ends(self, before: Ints) -> Ints:
        """Find the offsets of all rows. ``before`` is how many tokens precede each file."""
        steps = [
            (number, start)
            for number, pair in enumerate(self._pairs)
            for start in range(0, pair.rows, _AT_ONCE)
        ]

        def step(index: int, _: int) -> Ints:
            number, start = steps[index]
            return self._pairs[number].ends(start) + before[number]  # type: ignore[no-any-return]

        entries = len(self) + sum(len(pair.lengths) for pair in self._pairs)
        key = self.key if entries >= indexes.KEPT_FROM else None
        return indexes.offsets_by(step, len(steps), self.label, key)

    def contents(self) -> object:
        return sample_files(self.files), sample_files(self._indexes), self._by_sequence

    @property
    def key(self) -> str:
        return digest(super().key, [file.modified for file in self._indexes])

    @property
    def all_files(self) -> list[File]:
        return [*self.files, *self._indexes]

    def dialect(self) -> dict[str, Any]:
        return {"dtype": self.dtype.name, "sequences": sum(len(p.lengths) for p in self._pairs)}

    def column(self, name: str, rows: Ints) -> Column:
        if name == TOKENS:
            return super().column(name, rows)
        files, back = by_block(self.bounds, rows)
        values: list[Array] = [np.empty(0, np.int32)]
        counts = [np.empty(0, np.int64)]
        for number, within in files:
            pair = self._pairs[number]
            firsts = pair.firsts(within)
            counts.append(pair.firsts(within + 1) - firsts)
            every = pair.lengths if name == LENGTHS or pair.modes is None else pair.modes
            values.append(every[runs(firsts, counts[-1])])
        found = Ragged(np.concatenate(values), offsets_of(np.concatenate(counts)))
        return UntypedNumbers(found.take(back))


def open_megatron(found: FoundData, *, rows: str | None) -> Megatron:
    """Open Megatron's files, of which each ``.bin`` is followed by its ``.idx``."""
    checks.one_of("rows", rows, (None, "document", "sequence"))
    pairs = list(zip(found.files[::2], found.files[1::2], strict=True))
    return Megatron(found.label, pairs, found.columns, rows == "sequence")


def open_prefix(prefix: Path) -> Megatron:
    """Open the documents of the one pair that a prefix names."""
    data, index = (find(str(path)) for path in pair_paths(prefix))
    return Megatron(printable(prefix), [(data, index)], None, by_sequence=False)
