"""Finding the row of a table that has each row's key, and explaining a key that finds none or two."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from packhorse.errors import DataError
from packhorse.formats.dicom import may_name_patient
from packhorse.messages import count, listing, show
from packhorse.passes.key_columns import TEXT, first_true, key_column
from packhorse.scans.join_keys import check_is_id, scan_paths
from packhorse.sources.base import Source
from packhorse.util.arrays import Ints

MATCHES = ("exact", "path", "name", "stem")
# Only these are endings, so that an id such as "scan.v2" is left whole.
_ENDING = (
    r"(?i)\.(jpe?g|jp2|png|gif|bmp|tiff?|webp|avif|heic|p[bgpn]m|wav|flac|mp[34]|og[ga]|opus|m4a|"
    r"aiff?|au|sph|nii|nrrd|nhdr|mh[ad]|dcm|np[yz]|txt|md|rst|html?|xml|json|pdf)(\.(gz|bz2|xz|zst))?$"
)
_ZEROS = r"^0+(\d+)$"


@dataclass(frozen=True)
class JoinSide:
    """One side of a join: its rows, and the names and the values of its key columns."""

    source: Source
    names: Sequence[str]
    keys: Sequence[pa.Array]

    @classmethod
    def of(cls, source: Source, names: Sequence[str]) -> "JoinSide":
        """Read the keys. Floats that are whole, as pandas makes of ids with a gap, become ints."""
        for name in names:
            check_is_id(source, name)
        side = cls(source, names, [key_column(source, name) for name in names])
        return replace(side, keys=list(map(side._exact, side.keys)))

    def _exact(self, keys: pa.Array) -> pa.Array:
        if not types.is_floating(keys.type):
            return keys
        most = 2.0 ** (np.finfo(keys.type.to_pandas_dtype()).nmant + 1)
        keys = keys.cast(pa.float64())
        inexact = pc.or_(pc.not_equal(pc.floor(keys), keys), pc.greater_equal(pc.abs(keys), most))
        if (row := first_true(inexact)) is not None:
            raise DataError(
                f"{self.describe(row)} is a float, which may have been rounded and so is no key. "
                'Read the column as text, with ph.read(path, types={name: "string"}).'
            )
        return keys.cast(pa.int64())

    def is_private(self, row: int) -> bool:
        """Return whether a row's key must stay out of messages."""
        return any(
            may_name_patient(keys[row].as_py()) or scan_paths(self.source, name) is not None
            for name, keys in zip(self.names, self.keys, strict=True)
        )

    def key(self, row: int) -> str:
        """Show a row's key, unless it is the path of a scan or of DICOM, which may name a patient."""
        if self.is_private(row):
            return "its path"
        values = [keys[row].as_py() for keys in self.keys]
        return show(values[0] if len(values) == 1 else tuple(values))

    def place(self, row: int) -> str:
        """Describe where a row came from."""
        return self.source.provenance.place(row)

    def describe(self, row: int) -> str:
        """Begin a message about a row's key."""
        return f"{self.place(row)}, column {listing(self.names)}: {self.key(row)}"


@dataclass(frozen=True)
class Matcher:
    """The rule by which the keys of some data and of a table are compared.

    A ``loose`` one ignores case, spaces and leading zeros. It only serves to explain a fault.
    """

    data: JoinSide
    table: JoinSide
    match: str
    ignore_zeros: bool
    loose: bool = False

    def rows(self, missing: str, repeated: str) -> Ints:
        """Return the table's row for each row of the data, or -1 where ``missing`` allows none."""
        self._check_spellings()
        ours, theirs = self._codes()
        if self.match != "exact":
            self._check_files_differ(ours)
        if repeated == "error" and (twins := _first_repeat(theirs)) is not None:
            raise DataError(
                f"{self.table.describe(twins[1])} is in the table twice, first in "
                f"{self.table.place(twins[0])}, and a row can take the values of only one. Mend the "
                'table, or pass repeated="first" or "last". For a row for each row of the table, '
                "write table.join(data, on=)."
            )
        found = self._look_up(ours, theirs, last=repeated == "last")
        if (found < 0).any():
            self._check_missing(found, theirs, missing)
        return found

    def _check_spellings(self) -> None:
        """Refuse to compare numbers with text that they may have been, before they lost a spelling."""
        for at in range(len(self.data.names)):
            for one, other in ((self.data, self.table), (self.table, self.data)):
                with_text = other.keys[at].type == TEXT
                one.source.info.about.check_as_written(one.names[at], shown=with_text)
                if self.ignore_zeros or not with_text or not types.is_integer(one.keys[at].type):
                    continue
                padded = pc.match_substring_regex(self._spelled(other.keys[at], at, 1), _ZEROS)
                if (row := first_true(padded)) is not None:
                    raise DataError(
                        f"{other.describe(row)} has leading zeros, and the other side's column "
                        f"{show(one.names[at])} holds numbers, which have none. If 007 and 7 are one "
                        "key, pass ignore_zeros=True. If not, read both columns as text."
                    )

    def _spelled(self, keys: pa.Array, at: int, depth: int) -> pa.Array:
        """Return the key column ``at`` as the text that is compared.

        Only the first may hold files, so that a date beside it keeps its slashes. Of a path, the last
        ``depth`` parts are compared.
        """
        if types.is_timestamp(keys.type):
            keys = keys.cast(pa.timestamp("us", keys.type.tz and "UTC"))
        text = pc.utf8_normalize(keys.cast(TEXT), "NFD")
        if self.loose:
            text = pc.utf8_lower(pc.utf8_trim_whitespace(text))
        if self.match != "exact" and not at:
            text = _tail(_slashed(text), depth if self.match == "path" else 1)
        if self.match == "stem" and not at:
            text = pc.replace_substring_regex(text, _ENDING, "")
        if self.ignore_zeros or self.loose:
            text = pc.replace_substring_regex(text, _ZEROS, r"\1")
        return text

    def _codes(self) -> tuple[Ints, Ints]:
        """Number the keys of both sides alike. One that has a missing value gets -1."""
        columns = []
        for at, pair in enumerate(zip(self.data.keys, self.table.keys, strict=True)):
            if pair[0].type != pair[1].type or pair[0].type == TEXT:
                depth = 1
                if self.match == "path":
                    depth = min(pc.min(_depths(keys)).as_py() or 1 for keys in pair)
                pair = self._spelled(pair[0], at, depth), self._spelled(pair[1], at, depth)
            columns.append(_numbered(pa.concat_arrays(pair)))
        codes, size = reduce(_combined, columns), len(self.data.source)
        return codes[:size], codes[size:]

    def _look_up(self, ours: Ints, theirs: Ints, last: bool = False) -> Ints:
        found = _first_places(ours, theirs[::-1] if last else theirs)
        found = np.where(found < 0, -1, len(theirs) - 1 - found) if last else found
        if self.match == "path":
            # The shortest path has set how much is compared, and two longer ones may differ above it.
            pair = self.data.keys[0], self.table.keys[0].take(pa.array(found, mask=found < 0))
            shared = _filled(pc.min_element_wise(*map(_depths, pair), skip_nulls=False))
            for depth in np.unique(shared[shared > 0]).tolist():
                differ = pc.not_equal(*(self._spelled(keys, 0, depth) for keys in pair))
                found[(shared == depth) & (_filled(differ) == 1)] = -1
        return found

    def _check_files_differ(self, ours: Ints) -> None:
        """Refuse two files, such as cat/1.png and dog/1.png, that would get one row of the table."""
        written = reduce(_combined, map(_numbered, self.data.keys))
        distinct = np.sort(np.unique(written, return_index=True)[1])
        if (twins := _first_repeat(ours[distinct])) is not None:
            first, second = distinct[list(twins)].tolist()
            raise DataError(
                f"{self.data.describe(second)} is one key with that of {self.data.place(first)} under "
                f"match={show(self.match)}, so they would get the same values. Give the table their "
                'folders too and pass match="path", or add a column of keys with .add_column().'
            )

    def _check_missing(self, found: Ints, theirs: Ints, missing: str) -> None:
        """Refuse rows without a partner, unless that is allowed and no spelling is the cause."""
        lacking, label = found < 0, self.table.source.info.label
        row, cause = int(lacking.argmax()), None
        unused = ~np.isin(theirs, theirs[found[~lacking]])
        rules = [replace(self, match=each) for each in MATCHES[MATCHES.index(self.match) + 1 :]]
        # Where some paths do agree, a file of the same name in another folder is another file.
        for rule in [replace(self, loose=True), *(rules if lacking.all() else ())]:
            our_codes, their_codes = rule._codes()
            near = rule._look_up(our_codes, np.where(unused, their_codes, -1))
            if (hits := np.flatnonzero(lacking & (near >= 0))).size:
                row, other = int(hits[0]), int(near[hits[0]])
                hidden = self.data.is_private(row) or self.table.is_private(other)
                like = "one like it" if hidden else self.table.key(other)
                cause = f"It has {like}, in {self.table.place(other)}. " + (
                    "If they are one key, mend its case or spaces in a .map(), or for leading zeros "
                    "pass ignore_zeros=True. If they are two, leave that row out of the table."
                    if rule.loose
                    else f"To compare them as files, pass match={show(rule.match)}."
                )
                break
        if cause is None and lacking.all():
            some = f"Its first key is {self.table.key(0)}" if len(theirs) else "It has no rows"
            if len(theirs) and (self.data.is_private(row) or self.table.is_private(0)):
                some = "No key of it is like that"
            cause = f"{some}. Name columns that hold the same keys, with on=."
        if cause is None and missing != "error":
            return
        cause = cause or 'Pass missing="drop" to leave such rows out, or "keep" to give them None.'
        blank = any(not keys[row].is_valid for keys in self.data.keys)
        fault = "is no key, so it finds no row of" if blank else "is not in"
        raise DataError(
            f"{self.data.describe(row)} {fault} the table ({label}). That holds for "
            f"{int(lacking.sum()):,} of {count(len(found), 'row')}. {cause}"
        )


def _slashed(paths: pa.Array) -> pa.Array:
    paths = pc.replace_substring_regex(paths.cast(TEXT), r"[\\/]+(\.[\\/]+)*", "/")
    return pc.replace_substring_regex(paths, r"^(\.{0,2}/)+|/$", "")


def _depths(paths: pa.Array) -> pa.Array:
    return pc.add(pc.count_substring(_slashed(paths), "/"), 1)


def _tail(paths: pa.Array, depth: int) -> pa.Array:
    return pc.replace_substring_regex(paths, rf"^.*/((?:[^/]*/){{{depth - 1}}}[^/]*)$", r"\1")


def _filled(numbers: pa.Array) -> Ints:
    return np.array(numbers.cast(pa.int64()).fill_null(-1))


def _numbered(keys: pa.Array) -> Ints:
    if types.is_integer(keys.type):  # Sorting millions takes less time and memory than hashing.
        codes = np.unique(np.asarray(keys.fill_null(0)), return_inverse=True)[1]
        return np.where(keys.is_null(), -1, codes)
    return (
        np.full(len(keys), -1)
        if types.is_null(keys.type)
        else _filled(keys.dictionary_encode().indices)
    )


def _combined(first: Ints, second: Ints) -> Ints:
    pairs = first * (second.max(initial=0) + 1) + second
    return _numbered(pa.array(pairs, mask=(first < 0) | (second < 0)))


def _first_places(wanted: Ints, codes: Ints) -> Ints:
    """Return where each wanted code first stands among some codes, or -1. A code of -1 is nowhere.

    Codes count up from 0, so they index an array, which is far smaller than a hash table.
    """
    places = np.full(max(wanted.max(initial=0), codes.max(initial=0)) + 2, len(codes))
    np.minimum.at(places, codes, np.arange(len(codes)))
    places[-1] = len(codes)
    places[places == len(codes)] = -1
    return places[wanted]


def _first_repeat(codes: Ints) -> tuple[int, int] | None:
    """Return where a key first stands and where it stands again, for the earliest such."""
    first = _first_places(codes, codes)
    again = np.flatnonzero((first != np.arange(len(codes))) & (codes >= 0))
    return (int(first[again[0]]), int(again[0])) if len(again) else None
