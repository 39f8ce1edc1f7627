"""Rows that occur more than once: in two splits, which is a leak, or in one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from packhorse.auditing import minhash
from packhorse.auditing.findings import EXAMPLES, KINDS, Example, Finding, Leaks, Severity
from packhorse.auditing.survey import Survey
from packhorse.messages import count, listing, show
from packhorse.passes.column_passes import keys_of
from packhorse.plan.keys import Words
from packhorse.scans.pieces import scan_names
from packhorse.util.arrays import Array, Ints, offsets_of

_EXACT, _NORMALIZED, _NEAR, _IMAGE, _GROUP = range(len(KINDS))
_Words = tuple[str, Severity, str, str]
"""A check, its severity, what is said of the rows, and the remedy. OTHERS stands for some splits."""


def firsts_of(keys: Words) -> Ints:
    """For each key, the place of the first that equals it. A key of 0 equals no other."""
    firsts, some = np.arange(len(keys)), np.flatnonzero(keys)
    keys = keys[some]
    ordered = np.sort(keys)
    twice = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(twice):  # Most keys occur once, and sorting values is far faster than sorting places.
        bits = min(24, len(twice).bit_length() + 8)
        sieve, shift = np.zeros(1 << bits, bool), np.uint64(64 - bits)
        sieve[twice >> shift] = True
        likely = sieve[(keys >> shift).view(np.int64)]
        _, first, which = np.unique(keys[likely], return_index=True, return_inverse=True)
        some = some[likely]
        firsts[some] = some[first[which]]
    return firsts


class Repeats:
    """The rows of all splits are numbered on from each other, so that the first is the earliest."""

    def __init__(self, surveys: Sequence[Survey], near: float) -> None:
        self._surveys, self._names = surveys, [each.split.name for each in surveys]
        self._bounds = offsets_of(np.array([len(each.split) for each in surveys]))
        self.findings: list[Finding] = []
        same = firsts_of(self._joined("row"))
        leaked = self._leaked(same)
        # Only these can be equal in a stricter sense, or within a split.
        again = same != np.arange(len(same))
        again[same[again]] = True
        exact = firsts_of(self._joined("exact row") * again) if leaked.any() else same
        verbatim = self._leaked(exact) & leaked
        kinds, same = np.where(verbatim, _EXACT, _NORMALIZED), np.where(verbatim, exact, same)
        if any(each.roles.images for each in surveys):
            pictures = firsts_of(self._joined("image"))
            pictured = self._leaked(pictures)
            only = all(each.roles.compared == each.roles.images for each in surveys)
            pictured &= only | ~leaked
            kinds[pictured], same[pictured] = _IMAGE, pictures[pictured]
            leaked |= pictured
        self.leaks = self._listed(leaked, same, kinds)
        self.findings += self._of_leaks(leaked, same, kinds)
        for survey, own in zip(surveys, np.split(again, self._bounds[1:-1]), strict=True):
            self.findings += _within(survey, own)
        self.near_leaks = self._near(near, leaked) if near else Leaks(self._names)
        self.group_leaks = self._groups()

    def _joined(self, kind: str) -> Words:
        return np.concatenate(
            [
                each.hashes(kind) if each.has(kind) else np.zeros(len(each.split), np.uint64)
                for each in self._surveys
            ]
        )

    def _leaked(self, firsts: Ints) -> Array:
        return np.asarray(firsts < np.repeat(self._bounds[:-1], np.diff(self._bounds)))

    def _place(self, rows: Any) -> tuple[Any, Any]:
        """The split of each row, and its place in that."""
        splits = np.searchsorted(self._bounds, rows, side="right") - 1
        return splits, rows - self._bounds[splits]

    def _numbered(self, rows: Ints) -> tuple[Ints, Ints]:
        """The same, with the rows as the user knows them."""
        splits, rows = self._place(rows)
        for number, survey in enumerate(self._surveys):
            rows[splits == number] = survey.split.numbers(rows[splits == number])
        return splits, rows

    def _listed(self, chosen: Array, firsts: Ints, kinds: Ints | int) -> Leaks:
        rows = np.flatnonzero(chosen)
        kind = np.broadcast_to(kinds, len(chosen))[rows]
        columns = [*self._numbered(rows), *self._numbered(firsts[rows]), kind]
        return Leaks(self._names, [np.stack(columns, axis=1)])

    def _by_split(self, chosen: Array) -> Iterator[tuple[Survey, Ints]]:
        for number, survey in enumerate(self._surveys):
            start, stop = self._bounds[number : number + 2]
            if len(rows := start + np.flatnonzero(chosen[start:stop])):
                yield survey, rows

    def _finding(
        self, survey: Survey, rows: Ints, firsts: Ints, shown: list[str], words: _Words
    ) -> Finding:
        check, severity, said, remedy = words

        def example(row: int) -> Example:
            number, first = self._place(firsts[row])
            place = self._surveys[number].split.quoted(first).place
            return survey.split.example(int(self._place(row)[1]), shown, f"(see {place})")

        others = listing(self._names[n] for n in np.unique(self._place(firsts[rows])[0]).tolist())
        share = f"{count(len(rows), 'row')} ({len(rows) / len(survey.split):.1%})"
        samples = (each.split.sampled for each in self._surveys if each.split.sampled)
        return survey.split.finding(
            check,
            severity,
            f"{share} of {show(survey.split.name)}: {said.replace('OTHERS', others, 1)}.",
            remedy,
            rows,
            shown[0] if len(shown) == 1 else None,
            examples=tuple(map(example, rows[:EXAMPLES].tolist())),
            sampled=next(samples, None),
        )

    def _of_leaks(self, leaked: Array, firsts: Ints, kinds: Ints) -> Iterator[Finding]:
        ways = {_EXACT: "exactly", _NORMALIZED: "after normalizing", _IMAGE: "as identical images"}
        first = firsts[: self._bounds[1]]
        coarse = 2 * int(np.count_nonzero(first != np.arange(len(first)))) > len(first)
        for survey, rows in self._by_split(leaked):
            chance = coarse and survey.roles.features
            sizes = np.bincount(kinds[rows], minlength=len(KINDS))
            how = ", ".join(f"{sizes[kind]:,} {way}" for kind, way in ways.items() if sizes[kind])
            compared = survey.roles.compared
            words: _Words = (
                "leaks",
                "warning" if chance else "serious",
                f"also in OTHERS ({how}), going by {listing(compared, 6)}"
                + ", in which most rows repeat anyway, so it may be chance" * chance,
                "A metric on them measures memory. Leave out the rows that .leaks lists, or split "
                "again with group= or stable=True, which keep equal rows together.",
            )
            yield self._finding(survey, rows, firsts, compared, words)

    def _near(self, threshold: float, leaked: Array) -> Leaks:
        pieces = [
            (rows + start, signed)
            for survey, start in zip(self._surveys, self._bounds, strict=False)
            for rows, signed in survey.signatures()
        ]
        if not pieces:
            return Leaks(self._names)
        rows, signed = (np.concatenate(each) for each in zip(*pieces, strict=True))
        del pieces
        firsts = np.arange(len(leaked))
        firsts[rows] = rows[minhash.nearest(signed, threshold)]
        across = self._leaked(firsts) & ~leaked
        keys = self._joined("row")
        within = ~self._leaked(firsts) & (keys[firsts] != keys) & ~leaked
        alike = f"about {threshold:.0%} or more of its runs of five characters"
        leaks: _Words = (
            "near-leaks",
            "warning",
            f"nearly the same as a row in OTHERS, sharing {alike}",
            "Read the examples. If they are copies, leave out the rows that .near_leaks lists.",
        )
        copies: _Words = (
            "near-duplicates",
            "note",
            f"nearly the same as another of its rows, sharing {alike}",
            "Read the examples. Copies weigh more in the loss, and leak if the data is split.",
        )
        sample = near_sample(self._surveys)
        for chosen, words in ((across, leaks), (within, copies)):
            for survey, some in self._by_split(chosen):
                found = self._finding(survey, some, firsts, survey.roles.compared, words)
                self.findings.append(replace(found, sampled=sample or found.sampled))
        return self._listed(across, firsts, _NEAR)

    def _groups(self) -> Leaks:
        """By the column of groups. Pieces of scans that have none go by their scans."""
        keys = np.concatenate(list(map(_group_keys, self._surveys)))
        firsts = firsts_of(keys)
        leaked = self._leaked(firsts)
        for survey, rows in self._by_split(leaked):
            name = survey.roles.group
            severity: Severity = (
                "serious" if "group" in survey.roles.named or name is None else "warning"
            )
            whose = "scan" if name is None else show(name)
            words: _Words = (
                "group-leaks",
                severity,
                f"of a group that is also in OTHERS ({len(np.unique(keys[rows])):,} by {whose})",
                "Rows of one group resemble each other, so the metric will be too good. Split with "
                + ("the scans kept whole." if name is None else f"group={name!r}."),
            )
            self.findings.append(self._finding(survey, rows, firsts, [name] if name else [], words))
        return self._listed(leaked, firsts, _GROUP)


def _group_keys(survey: Survey) -> Words:
    source = survey.split.source
    # Their column "volume" may be only a position, which another split's scans have too.
    cut = source.blocks.opener is not None and survey.roles.group == "volume"
    if survey.has("group") and not cut:
        return survey.hashes("group")
    if (scans := scan_names(source)) is None:
        return np.zeros(len(source), np.uint64)
    names, which = scans
    return np.asarray(keys_of(names)[which])


def near_sample(surveys: Sequence[Survey]) -> str | None:
    """What was compared by MinHash, unless that was every row."""
    some = [each for each in surveys if 0 < each.near_rows < len(each.split)]
    said = (f"{s.near_rows:,} evenly spaced rows of {show(s.split.name)}" for s in some)
    return ", ".join(said) or None


def _within(survey: Survey, again: Array) -> Iterator[Finding]:
    if not survey.has("row"):
        return
    split, roles = survey.split, survey.roles
    firsts = firsts_of(survey.hashes("row") * again)
    copies = np.flatnonzero(firsts != np.arange(len(firsts)))
    if not len(copies):
        return

    def examples(rows: Ints, shown: list[str]) -> tuple[Example, ...]:
        return tuple(
            split.example(row, shown, f"(see {split.quoted(firsts[row]).place})")
            for row in rows[:EXAMPLES].tolist()
        )

    column = roles.compared[0] if len(roles.compared) == 1 else None
    yield split.finding(
        "duplicates",
        "warning",
        f"{count(len(copies), 'row')} ({len(copies) / len(split):.1%}) of {show(split.name)}: the same "
        f"as an earlier row, going by {listing(roles.compared, 6)}.",
        "Copies weigh more in the loss and in metrics, and leak if the data is split. Keep one of "
        "each, or split with stable=True.",
        copies,
        column,
        examples=examples(copies, roles.compared),
    )
    if roles.label is not None and survey.has("label"):
        labels = survey.hashes("label")
        theirs = labels[firsts[copies]]
        if len(odd := copies[(labels[copies] != theirs) & (labels[copies] != 0) & (theirs != 0)]):
            yield split.finding(
                "conflicting-labels",
                "warning",
                f"{count(len(odd), 'row')} of {show(split.name)}: the same as an earlier row, but with "
                f"another {show(roles.label)}.",
                "No model can get both right. Decide on one label for each, or leave them out.",
                odd,
                roles.label,
                examples=examples(odd, [roles.label, *roles.compared]),
            )
