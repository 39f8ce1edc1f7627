"""Some texts of one column of a split, for the checks that are too slow for all."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.auditing import chats
from packhorse.auditing.findings import EXAMPLES, Example, Finding, Severity
from packhorse.auditing.keys import spans
from packhorse.auditing.splits import Split
from packhorse.messages import count, redacted
from packhorse.sources.base import read_unplanned
from packhorse.sources.columns import values_of
from packhorse.util.arrays import Array, Ints

_CHARACTERS, _LEAST = 20_000_000, 2000
"""How many characters a sample may have; but so many of each text are looked at in any case."""
_AT_ONCE, _AROUND = 64, 50


@dataclass(frozen=True, eq=False)
class Sample:
    """``texts[i]`` is of ``rows[i]``."""

    split: Split
    column: str
    rows: Ints
    texts: pa.Array
    sampled: str | None

    @cached_property
    def strings(self) -> list[str]:
        """The texts as Python's."""
        return list(self.texts.to_pylist())

    @cached_property
    def foreign(self) -> Array:
        """Which texts are not all ASCII."""
        return ~np.asarray(pc.string_is_ascii(self.texts))

    def count(self, pattern: str, among: Array | None = None) -> Array:
        """How often each text has a pattern of RE2. Those that are not ``among`` get 0."""
        return self._each(pc.count_substring_regex, pattern, among)

    def having(self, pattern: str, among: Array | None = None) -> Array:
        """Which texts have it."""
        return self._each(pc.match_substring_regex, pattern, among)

    def _each(self, search: Any, pattern: str, among: Array | None) -> Array:
        if among is None or among.all():
            return np.asarray(search(self.texts, pattern))
        some = np.asarray(search(self.texts.filter(among), pattern))
        found = np.zeros(len(among), some.dtype)
        found[among] = some
        return found

    def count_ascii(self, letters: str) -> Ints:
        """How many of some ASCII letters each text has. RE2 would begin anew after each."""
        data, bounds = spans(self.texts)
        table = bytes(chr(code) in letters for code in range(256))
        places = np.flatnonzero(np.frombuffer(data.tobytes().translate(table), bool))
        return np.diff(np.searchsorted(places, bounds))

    def finding(
        self, check: str, severity: Severity, message: str, remedy: str, at: Ints, pattern: str = ""
    ) -> Finding:
        """A finding about some of the texts, which are shown around the pattern if there is one."""

        def example(number: int) -> Example:
            text, row = redacted(self.strings[number]), int(self.rows[number])
            byte = pc.find_substring_regex(text, pattern).as_py() if pattern else 0
            start = max(0, len(text.encode()[: max(0, byte)].decode()) - _AROUND)
            stop = start + 3 * _AROUND
            shown = "..." * (start > 0) + text[start:stop] + "..." * (stop < len(text))
            return self.split.quoted(row, shown)

        examples = tuple(map(example, at[:EXAMPLES].tolist()))
        return self.split.finding(
            check,
            severity,
            message,
            remedy,
            at,
            self.column,
            examples=examples,
            sampled=self.sampled,
        )


def sample_of(split: Split, column: str, most: int) -> Sample:
    """Up to so many evenly spaced texts."""
    rows, source = split.spread(most), split.source
    room, texts, cut = max(_LEAST, _CHARACTERS // max(1, len(rows))), [], False
    for some in np.array_split(rows, -(-len(rows) // _AT_ONCE)):
        found = read_unplanned(source, some, [column])[column]
        whole = list(map(chats.text_of, values_of(column, found)))
        texts += [text[:room] for text in whole]
        cut = cut or max(map(len, whole)) > room
    said = [f"{len(rows):,} evenly spaced rows of {len(split):,}"] * (len(rows) < len(split))
    said += [f"the first {count(room, 'character')} of each text"] * cut
    sampled = ", and ".join(filter(None, [split.sampled, *said])) or None
    return Sample(split, column, rows, pa.array(texts, pa.large_string()), sampled)
