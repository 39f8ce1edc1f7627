"""Long recordings as rows of windows, each of which is decoded alone."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from packhorse.media.audio import WINDOW, AudioDecoder
from packhorse.sources.arrow_rows import ArrowRows
from packhorse.sources.base import Source, SourceInfo, StepInfo
from packhorse.sources.blocks import Blocks
from packhorse.sources.columns import Columns, UntypedNumbers, values_of
from packhorse.sources.operators import before_operators, original_name
from packhorse.sources.provenance import Index, Provenance
from packhorse.sources.schema import TEXT, Field, Schema
from packhorse.sources.selected import Selected, SelectedProvenance
from packhorse.sources.sequences import Sequences
from packhorse.sources.steps import StepRows
from packhorse.sources.visit import Visit
from packhorse.store.metadata import DatasetMetadata
from packhorse.util.arrays import Array, Ints, runs
from packhorse.util.hashing import digest, digest_bytes

RECORDING, START = "recording", "start"


class Cuts(NamedTuple):
    """For each window: the row that it is cut from, its first sample there, and its samples."""

    rows: Ints
    starts: Ints
    lengths: Ints


def plan_cuts(samples: Ints, length: int, hop: int, tail: str) -> Cuts:
    """Cut recordings of so many samples into windows that begin ``hop`` apart.

    A last window that is short is kept, dropped, or shifted back until it is full.

    >>> cuts = plan_cuts(np.array([10, 2]), length=4, hop=4, tail="shift")
    >>> cuts.rows.tolist(), cuts.starts.tolist(), cuts.lengths.tolist()
    ([0, 0, 0, 1], [0, 4, 6, 0], [4, 4, 4, 2])
    """
    beyond = np.maximum(samples - length, 0)
    if tail == "drop":
        counts = (1 + beyond // hop) * (samples >= length)
    else:
        counts = (1 + -(-beyond // hop)) * (samples > 0)
    rows, starts = np.repeat(np.arange(len(samples)), counts), runs(0, counts) * hop
    if tail == "shift":
        starts = np.minimum(starts, beyond[rows])
    return Cuts(rows, starts, np.minimum(length, samples[rows] - starts))


class Recordings(NamedTuple):
    """The rows that windows are cut from, as they lie beneath their decoder."""

    decoder: AudioDecoder
    source: Source
    names: list[str]
    """What each row's file is called."""
    offsets: Array
    """The second at which each row begins in its file."""

    @classmethod
    def of(cls, decoder: AudioDecoder, source: Source) -> "Recordings":
        """Read the names and the offsets. A file's bytes are named by where they came from."""
        (column,), names = decoder.inputs, []
        offsets: list[float | None] = []
        offset = None if decoder.segments is None else decoder.segments.offset
        for start in range(0, len(source), 64):  # The rows may hold the bytes of long files.
            rows = np.arange(start, min(start + 64, len(source)))
            found = source.read(rows, [column, *filter(None, [offset])], Visit(0, 0, rows))
            for row, value in zip(rows.tolist(), values_of(column, found[column]), strict=True):
                path = value.get("path") if isinstance(value, dict) else value
                named = path is not None and not isinstance(path, bytes)
                names.append(str(path) if named else source.provenance.place(row))
            offsets += [0] * len(rows) if offset is None else values_of(offset, found[offset])
        return cls(decoder, source, names, np.nan_to_num(np.array(offsets, np.float64)))


class SoundWindows(Source):
    """Windows of the ``column`` of ``whole``, each with the columns ``kept`` of its recording."""

    _rebuilt = (*Source._rebuilt, "provenance", "schema")

    def __init__(
        self, whole: Source, column: str, kept: Sequence[str], recordings: Recordings, cuts: Cuts
    ) -> None:
        self._whole, self._column, self.kept = whole, column, tuple(kept)
        self._recordings, self._cuts = recordings, cuts
        self._repeated = Selected(whole, cuts.rows)

    def __len__(self) -> int:
        return len(self._cuts.rows)

    @cached_property
    def info(self) -> SourceInfo:
        return self._whole.info.after(StepInfo("cut into windows of sound"), self._about)

    def _about(self, about: DatasetMetadata) -> DatasetMetadata:
        about = about.renamed({name: name for name in (self._column, *self.kept)})
        return about.changed(group=about.group or RECORDING)

    @cached_property
    def schema(self) -> Schema:
        whole = self._whole.schema
        own = Field(RECORDING, dtype=TEXT, ndim=0), Field(START, dtype=np.dtype(float), ndim=0)
        return Schema([whole[self._column], *own, *(whole[name] for name in self.kept)])

    def read(self, rows: Ints, columns: Sequence[str] | None, visit: Visit) -> Columns:
        names = self.schema.names if columns is None else columns
        recordings, (owners, starts, lengths) = self._recordings, (c[rows] for c in self._cuts)
        kept = [name for name in names if name in self.kept]
        found = self._repeated.read(rows, kept, visit) if kept else {}
        found[RECORDING] = [recordings.names[owner] for owner in owners.tolist()]
        found[START] = UntypedNumbers(recordings.offsets[owners] + starts / recordings.decoder.rate)
        if self._column in names:
            found[self._column] = self._sound(owners, starts, lengths, visit)
        return {name: found[name] for name in names}

    def _sound(self, owners: Ints, starts: Ints, lengths: Ints, visit: Visit) -> list[object]:
        decoder, source = self._recordings[:2]
        given = source.read(owners, [*decoder.inputs, *decoder.consulted], visit)
        if visit.undecoded or not len(owners):
            return values_of("", given[decoder.inputs[0]])
        located = decoder.locate(given, source, owners)
        for (_, row), start, length in zip(located, starts.tolist(), lengths.tolist(), strict=True):
            row[WINDOW] = start, start + length
        return decoder.decode_located(located, StepRows(source, owners, visit))  # type: ignore[return-value]

    @cached_property
    def _key(self) -> list[object]:
        return [*map(digest_bytes, self._cuts), self._column, self.kept]

    @property
    def fingerprint(self) -> str:
        return digest(self._whole.fingerprint, "sound windows", self._key)

    @property
    def cache_key(self) -> str | None:
        whole = self._whole.cache_key
        return None if whole is None else digest(whole, "sound windows", self._key)

    @cached_property
    def provenance(self) -> Provenance:
        return _CutProvenance(self._whole.provenance, self._cuts.rows)

    def sequences(self, column: str) -> Sequences | None:
        if column == self._column:
            return Sequences.by_reading(self, column, self._cuts.lengths.__getitem__)
        return self._repeated.sequences(column) if column in self.kept else None

    @property
    def blocks(self) -> Blocks:
        return self._repeated.blocks

    @property
    def arrow(self) -> ArrowRows:
        return ArrowRows.of(self, lambda rows: 4 * self._cuts.lengths[rows])


class _CutProvenance(SelectedProvenance):
    """Windows are numbered by themselves, and come from where their recordings do."""

    @property
    def numbering(self) -> tuple[Index, ...]:
        return ()

    def place(self, row: int) -> str:
        return self.place_each(np.array([row]))[0]


def copied_columns(source: Source) -> list[str] | None:
    """If the rows are windows of sound, return the columns that are those of whole recordings."""
    windows = before_operators(source)
    if not isinstance(windows, SoundWindows):
        return None
    return [name for name in source.schema.names if original_name(source, name) in windows.kept]
