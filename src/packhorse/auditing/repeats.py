"""Checks for rows that occur more than once: in two splits, which is a leak, or in one."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from packhorse.auditing.containment import NOWHERE
from packhorse.auditing.findings import EXAMPLES, KINDS, Example, Finding, Leaks, Severity
from packhorse.auditing.profile import SplitProfile
from packhorse.cleaning import minhash
from packhorse.cleaning.value_hashes import first_equals
from packhorse.messages import count, listing, show
from packhorse.passes.column_passes import keys_of
from packhorse.plan.keys import Words
from packhorse.scans.pieces import scan_names
from packhorse.util.arrays import Array, Ints, offsets_of

_EXACT, _NORMALIZED, _NEAR, _IMAGE, _GROUP, _CONTAINED = range(len(KINDS))


class _Wording(NamedTuple):
    """The text of a finding of repeated rows. In ``message``, OTHERS stands for some splits' names."""

    check: str
    severity: Severity
    message: str
    remedy: str


class RepeatedRows:
    """The leaks between splits and the duplicates within each, with their findings.

    The rows of all splits are numbered in one sequence, so that the first of equal rows is the one
    in the earliest split. Each array called ``firsts`` has the number of that one for every row.
    """

    def __init__(self, profiles: Sequence[SplitProfile], near: float) -> None:
        self._profiles, self._names = profiles, [each.split.name for each in profiles]
        self._bounds = offsets_of(np.array([len(each.split) for each in profiles]))
        self.findings: list[Finding] = []
        same = first_equals(self._all_hashes("row"))
        leaked = self._leaked(same)
        # Only these can be equal in a stricter sense, or within a split.
        again = same != np.arange(len(same))
        again[same[again]] = True
        exact = first_equals(self._all_hashes("exact row") * again) if leaked.any() else same
        verbatim = self._leaked(exact) & leaked
        kinds, same = np.where(verbatim, _EXACT, _NORMALIZED), np.where(verbatim, exact, same)
        if any(each.audited.images for each in profiles):
            pictures = first_equals(self._all_hashes("image"))
            pictured = self._leaked(pictures)
            only = all(each.audited.compared == each.audited.images for each in profiles)
            pictured &= only | ~leaked
            kinds[pictured], same[pictured] = _IMAGE, pictures[pictured]
            leaked |= pictured
        self.findings += self._leak_findings(leaked, same, kinds)
        leaked |= self._find_contained(leaked, same, kinds)
        self.leaks = self._as_leaks(leaked, same, kinds)
        for profile, repeated in zip(profiles, np.split(again, self._bounds[1:-1]), strict=True):
            self.findings += _duplicate_findings(profile, repeated)
        self.near_leaks = self._find_near_leaks(near, leaked) if near else Leaks(self._names)
        self.group_leaks = self._find_group_leaks()

    def _all_hashes(self, kind: str) -> Words:
        """Return one kind of hash for the rows of all splits."""
        return np.concatenate(
            [
                each.hashes(kind) if each.has(kind) else np.zeros(len(each.split), np.uint64)
                for each in self._profiles
            ]
        )

    def _leaked(self, firsts: Ints) -> Array:
        """Return a mask of the rows whose first equal is in an earlier split."""
        return np.asarray(firsts < np.repeat(self._bounds[:-1], np.diff(self._bounds)))

    def _place(self, rows: Any) -> tuple[Any, Any]:
        """Return the split of each row, and its position in that split."""
        splits = np.searchsorted(self._bounds, rows, side="right") - 1
        return splits, rows - self._bounds[splits]

    def _numbered(self, rows: Ints) -> tuple[Ints, Ints]:
        """Return the split of each row, and the number by which the user knows the row."""
        splits, rows = self._place(rows)
        for number, profile in enumerate(self._profiles):
            rows[splits == number] = profile.split.numbers(rows[splits == number])
        return splits, rows

    def _as_leaks(self, chosen: Array, firsts: Ints, kinds: Ints | int) -> Leaks:
        rows = np.flatnonzero(chosen)
        kind = np.broadcast_to(kinds, len(chosen))[rows]
        columns = [*self._numbered(rows), *self._numbered(firsts[rows]), kind]
        return Leaks(self._names, [np.stack(columns, axis=1)])

    def _by_split(self, chosen: Array) -> Iterator[tuple[SplitProfile, Ints]]:
        for number, profile in enumerate(self._profiles):
            start, stop = self._bounds[number : number + 2]
            if len(rows := start + np.flatnonzero(chosen[start:stop])):
                yield profile, rows

    def _finding(
        self, profile: SplitProfile, rows: Ints, firsts: Ints, shown: list[str], wording: _Wording
    ) -> Finding:
        def example(row: int) -> Example:
            number, first = self._place(firsts[row])
            place = self._profiles[number].split.quote(first).place
            return profile.split.example(int(self._place(row)[1]), shown, f"(see {place})")

        others = listing(self._names[n] for n in np.unique(self._place(firsts[rows])[0]).tolist())
        share = f"{count(len(rows), 'row')} ({len(rows) / len(profile.split):.1%})"
        samples = (each.split.sampled for each in self._profiles if each.split.sampled)
        return profile.split.finding(
            wording.check,
            wording.severity,
            f"{share} of {show(profile.split.name)}: {wording.message.replace('OTHERS', others, 1)}.",
            wording.remedy,
            self._place(rows)[1],
            shown[0] if len(shown) == 1 else None,
            examples=tuple(map(example, rows[:EXAMPLES].tolist())),
            sampled=next(samples, None),
        )

    def _leak_findings(self, leaked: Array, firsts: Ints, kinds: Ints) -> Iterator[Finding]:
        ways = {_EXACT: "exactly", _NORMALIZED: "after normalizing", _IMAGE: "as identical images"}
        first = firsts[: self._bounds[1]]
        coarse = 2 * int(np.count_nonzero(first != np.arange(len(first)))) > len(first)
        for profile, rows in self._by_split(leaked):
            chance = coarse and profile.audited.features
            sizes = np.bincount(kinds[rows], minlength=len(KINDS))
            how = ", ".join(f"{sizes[kind]:,} {way}" for kind, way in ways.items() if sizes[kind])
            compared = profile.audited.compared
            wording = _Wording(
                "leaks",
                "warning" if chance else "serious",
                f"also in OTHERS ({how}), going by {listing(compared, 6)}"
                + ", in which most rows repeat anyway, so it may be chance" * chance,
                "A metric on them measures memory. Leave out the rows that .leaks lists, or split "
                "again with group= or stable=True, which keep equal rows together.",
            )
            yield self._finding(profile, rows, firsts, compared, wording)

    def _find_contained(self, leaked: Array, firsts: Ints, kinds: Ints) -> Array:
        """Add the findings of other rows that stand within an earlier split's, and return their mask.

        Their entries in ``firsts`` and ``kinds`` are set.
        """
        contained = np.zeros(len(leaked), bool)
        wording = _Wording(
            "contained-leaks",
            "serious",
            "contained word for word in a row of OTHERS",
            "A metric on them measures memory. Drop the rows that hold them with "
            "train.decontaminate(test), or leave out the rows that .leaks lists.",
        )
        for profile, start in zip(self._profiles[1:], self._bounds[1:], strict=False):
            assert profile.contained is not None
            holders = profile.contained.holders(len(profile.split))
            rows = start + np.flatnonzero(holders != NOWHERE)
            if len(rows := rows[~leaked[rows]]):
                contained[rows], firsts[rows], kinds[rows] = True, holders[rows - start], _CONTAINED
                shown = profile.contained.columns
                self.findings.append(self._finding(profile, rows, firsts, shown, wording))
        return contained

    def _find_near_leaks(self, threshold: float, leaked: Array) -> Leaks:
        """Add the findings of texts that are nearly the same, and return those that leak."""
        pieces = [
            (rows + start, signed)
            for profile, start in zip(self._profiles, self._bounds, strict=False)
            for rows, signed in profile.take_signatures()
        ]
        if not pieces:
            return Leaks(self._names)
        rows, signed = (np.concatenate(each) for each in zip(*pieces, strict=True))
        del pieces
        firsts = np.arange(len(leaked))
        firsts[rows] = rows[minhash.nearest(signed, np.arange(len(rows)), threshold)]
        across = self._leaked(firsts) & ~leaked
        keys = self._all_hashes("row")
        within = ~self._leaked(firsts) & (keys[firsts] != keys) & ~leaked
        alike = f"about {threshold:.0%} or more of its runs of five characters"
        leaks = _Wording(
            "near-leaks",
            "warning",
            f"nearly the same as a row in OTHERS, sharing {alike}",
            "Read the examples. If they are copies, leave out the rows that .near_leaks lists.",
        )
        copies = _Wording(
            "near-duplicates",
            "note",
            f"nearly the same as another of its rows, sharing {alike}",
            "Read the examples. Copies weigh more in the loss, and leak if the data is split. "
            f".drop_duplicates(column, near={threshold:g}) leaves them out.",
        )
        sample = describe_near_sample(self._profiles)
        for chosen, wording in ((across, leaks), (within, copies)):
            for profile, some in self._by_split(chosen):
                found = self._finding(profile, some, firsts, profile.audited.compared, wording)
                self.findings.append(replace(found, sampled=sample or found.sampled))
        return self._as_leaks(across, firsts, _NEAR)

    def _find_group_leaks(self) -> Leaks:
        """Add the findings of groups that are in two splits, and return their rows.

        Pieces of scans that have no column of groups go by their scans.
        """
        keys = np.concatenate(list(map(_group_keys, self._profiles)))
        firsts = first_equals(keys)
        leaked = self._leaked(firsts)
        for profile, rows in self._by_split(leaked):
            name = profile.audited.group
            severity: Severity = (
                "serious" if "group" in profile.audited.named or name is None else "warning"
            )
            whose = "scan" if name is None else show(name)
            wording = _Wording(
                "group-leaks",
                severity,
                f"of a group that is also in OTHERS ({len(np.unique(keys[rows])):,} by {whose})",
                "Rows of one group resemble each other, so the metric will be too good. Split with "
                + ("the scans kept whole." if name is None else f"group={name!r}."),
            )
            shown = [name] if name else []
            self.findings.append(self._finding(profile, rows, firsts, shown, wording))
        return self._as_leaks(leaked, firsts, _GROUP)


def _group_keys(profile: SplitProfile) -> Words:
    source = profile.split.source
    # Their column "volume" may be only a position, which another split's scans have too.
    cut = source.blocks.opener is not None and profile.audited.group == "volume"
    if profile.has("group") and not cut:
        return profile.hashes("group")
    if (scans := scan_names(source)) is None:
        return np.zeros(len(source), np.uint64)
    names, which = scans
    return np.asarray(keys_of(names)[which])


def describe_near_sample(profiles: Sequence[SplitProfile]) -> str | None:
    """Describe which rows were compared by MinHash, or return None if all were."""
    some = [each for each in profiles if 0 < each.near_rows < len(each.split)]
    samples = (f"{s.near_rows:,} evenly spaced rows of {show(s.split.name)}" for s in some)
    return ", ".join(samples) or None


def _duplicate_findings(profile: SplitProfile, again: Array) -> Iterator[Finding]:
    """Yield the duplicates in one split. Only rows in the mask ``again`` can be equal to another."""
    if not profile.has("row"):
        return
    split, audited = profile.split, profile.audited
    firsts = first_equals(profile.hashes("row") * again)
    copies = np.flatnonzero(firsts != np.arange(len(firsts)))
    if not len(copies):
        return

    def examples(rows: Ints, shown: list[str]) -> tuple[Example, ...]:
        return tuple(
            split.example(row, shown, f"(see {split.quote(firsts[row]).place})")
            for row in rows[:EXAMPLES].tolist()
        )

    column = audited.compared[0] if len(audited.compared) == 1 else None
    yield split.finding(
        "duplicates",
        "warning",
        f"{count(len(copies), 'row')} ({len(copies) / len(split):.1%}) of {show(split.name)}: the same "
        f"as an earlier row, going by {listing(audited.compared, 6)}.",
        "Copies weigh more in the loss and in metrics, and leak if the data is split. Keep one of "
        f"each with .drop_duplicates({column or audited.compared!r}), or split with stable=True.",
        copies,
        column,
        examples=examples(copies, audited.compared),
    )
    if audited.label is not None and profile.has("label"):
        labels = profile.hashes("label")
        earlier = labels[firsts[copies]]
        conflicting = copies[(labels[copies] != earlier) & (labels[copies] != 0) & (earlier != 0)]
        if len(conflicting):
            yield split.finding(
                "conflicting-labels",
                "warning",
                f"{count(len(conflicting), 'row')} of {show(split.name)}: the same as an earlier row, "
                f"but with another {show(audited.label)}.",
                "No model can get both right. Decide on one label for each, or leave them out.",
                conflicting,
                audited.label,
                examples=examples(conflicting, [audited.label, *audited.compared]),
            )
