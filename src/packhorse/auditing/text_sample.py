"""A sample of the texts in one column of a split, for the checks that are too slow for all rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.auditing.findings import EXAMPLES, Example, Finding, Severity
from packhorse.auditing.splits import Split
from packhorse.cleaning.texts import text_of
from packhorse.cleaning.value_hashes import text_bytes
from packhorse.messages import count, redacted
from packhorse.sources.base import read_unplanned
from packhorse.sources.columns import values_of
from packhorse.util.arrays import Array, Ints

_CHARACTERS, _LEAST = 20_000_000, 2000
"""How many characters a sample may have; but so many of each text are looked at in any case."""
_AT_ONCE, _AROUND = 64, 50


@dataclass(frozen=True, eq=False)
class TextSample:
    """Some texts of one column, which the checks search by patterns of RE2.

    ``texts[i]`` is from ``rows[i]``. ``sampled`` says what was left out, if anything was.
    """

    split: Split
    column: str
    rows: Ints
    texts: pa.Array
    sampled: str | None

    @cached_property
    def strings(self) -> list[str]:
        """The texts as Python strings."""
        return list(self.texts.to_pylist())

    @cached_property
    def non_ascii(self) -> Array:
        """A mask of the texts that are not all ASCII."""
        return ~np.asarray(pc.string_is_ascii(self.texts))

    def count(self, pattern: str, among: Array | None = None) -> Array:
        """Count a pattern's matches in each text. Texts outside the mask ``among`` get 0."""
        return self._search(pc.count_substring_regex, pattern, among)

    def having(self, pattern: str, among: Array | None = None) -> Array:
        """Return a mask of the texts that match a pattern, and that are in the mask ``among``."""
        return self._search(pc.match_substring_regex, pattern, among)

    def _search(self, search: Any, pattern: str, among: Array | None) -> Array:
        if among is None or among.all():
            return np.asarray(search(self.texts, pattern))
        some = np.asarray(search(self.texts.filter(among), pattern))
        found = np.zeros(len(among), some.dtype)
        found[among] = some
        return found

    def count_ascii(self, letters: str) -> Ints:
        """Count some ASCII letters in each text. RE2 is slow at it, as it begins anew at each."""
        data, bounds = text_bytes(self.texts)
        table = bytes(chr(code) in letters for code in range(256))
        places = np.flatnonzero(np.frombuffer(data.tobytes().translate(table), bool))
        return np.diff(np.searchsorted(places, bounds))

    def finding(
        self, check: str, severity: Severity, message: str, remedy: str, at: Ints, pattern: str = ""
    ) -> Finding:
        """Make a finding about the texts ``at``, which are shown around ``pattern`` if given."""

        def example(number: int) -> Example:
            text, row = redacted(self.strings[number]), int(self.rows[number])
            byte = pc.find_substring_regex(text, pattern).as_py() if pattern else 0
            start = max(0, len(text.encode()[: max(0, byte)].decode()) - _AROUND)
            stop = start + 3 * _AROUND
            shown = "..." * (start > 0) + text[start:stop] + "..." * (stop < len(text))
            return self.split.quote(row, shown)

        examples = tuple(map(example, at[:EXAMPLES].tolist()))
        return self.split.finding(
            check,
            severity,
            message,
            remedy,
            self.rows[at],
            self.column,
            examples=examples,
            sampled=self.sampled,
        )


def sample_texts(split: Split, column: str, most: int) -> TextSample:
    """Read up to ``most`` evenly spaced texts of a column, and cut those that are very long."""
    rows, source = split.spaced_rows(most), split.source
    room, texts, cut = max(_LEAST, _CHARACTERS // max(1, len(rows))), [], False
    for some in np.array_split(rows, -(-len(rows) // _AT_ONCE)):
        found = read_unplanned(source, some, [column])[column]
        whole = list(map(text_of, values_of(column, found)))
        texts += [text[:room] for text in whole]
        cut = cut or max(map(len, whole)) > room
    limits = [f"{len(rows):,} evenly spaced rows of {len(split):,}"] * (len(rows) < len(split))
    limits += [f"the first {count(room, 'character')} of each text"] * cut
    sampled = ", and ".join(filter(None, [split.sampled, *limits])) or None
    return TextSample(split, column, rows, pa.array(texts, pa.large_string()), sampled)
