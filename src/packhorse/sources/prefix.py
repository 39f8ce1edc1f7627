"""Recognising the rows that some data had before files were added to it.

A fingerprint covers all rows, and that of a part would cost reading the part. So a state also holds a
digest of a few rows' lengths and origins, which files that come after those rows leave as it is.
"""

import os
from typing import NamedTuple

import numpy as np

from packhorse.sources.base import Source
from packhorse.sources.operators import rebased
from packhorse.sources.selected import Selected
from packhorse.sources.sequences import has_lengths, sequences_of
from packhorse.sources.windows import Windows, windows_under
from packhorse.store.metadata import FILE, LINE
from packhorse.util.hashing import digest, digest_bytes

_SAMPLED_ROWS = 256


class Outline(NamedTuple):
    """How many rows or shards some data has, a digest of a sample of them, and its fingerprint."""

    size: int
    sample: str
    fingerprint: str


class Prefix(Selected):
    """The first rows of ``inner``, under the fingerprint that they had when they were all."""

    def __init__(self, inner: Source, outline: Outline) -> None:
        super().__init__(inner, range(outline.size))
        self._outline = outline

    @property
    def fingerprint(self) -> str:
        return self._outline.fingerprint


def outline_of(source: Source) -> Outline | None:
    """Return the outline of some rows, or of the documents beneath windows, if they can have one."""
    source = windows.documents if (windows := windows_under(source)) else source
    sample = _sample_of(source, len(source))
    return None if sample is None else Outline(len(source), sample, source.fingerprint)


def as_outlined(source: Source, outline: Outline) -> Source | None:
    """Return the source as it was when it had an outline, or None unless it has only grown since."""
    if (windows := windows_under(source)) is not None:
        documents = as_outlined(windows.documents, outline)
        return None if documents is None else rebased(source, Windows(documents, windows.shape))
    grown = 0 < outline.size < len(source) and _sample_of(source, outline.size) == outline.sample
    return Prefix(source, outline) if grown else None


def _sample_of(source: Source, size: int) -> str | None:
    """Digest what is known without a read of some of the first rows, or return None if nothing is."""
    rows = np.unique(np.arange(_SAMPLED_ROWS + 1) * (size - 1) // _SAMPLED_ROWS)[: max(0, size)]
    root, facts = source.provenance.root, []
    if size and has_lengths(source):
        facts.append(sequences_of(source).lengths(rows).tolist())
    origins = source.provenance.origins(rows) if size and not root.fetches_file_names else None
    if origins is not None:
        names = dict(enumerate(source.provenance.file_names))
        sizes = {file.name: file.size for file in root.files}
        files = [names.get(number, "") for number in origins[FILE].to_pylist()]
        facts.append([(os.path.basename(name), sizes.get(name)) for name in files])
        facts.append(origins[LINE].to_pylist())
    # A shuffle goes by the blocks, and those of a store at a URL depend on its size.
    bounds = source.blocks.bounds if facts else None
    blocks = None if bounds is None else digest_bytes(bounds[bounds < size])
    return digest(facts, blocks)[:16] if facts else None
