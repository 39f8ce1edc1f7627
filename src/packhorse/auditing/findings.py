"""The result of an audit: findings, leaks and summaries, and how they are shown as text and HTML."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias, overload

import numpy as np

from packhorse.display import markup
from packhorse.display.cells import cell
from packhorse.display.frame import fall_back_to_repr, note, render_frame
from packhorse.messages import count, printable, redacted, show
from packhorse.util import checks
from packhorse.util.arrays import Ints

Severity: TypeAlias = Literal["serious", "warning", "note"]
SEVERITIES = ("serious", "warning", "note")
EXAMPLES = 3
KINDS = ("exact", "normalized", "near", "image", "group", "contained")
_LISTED = 10_000


@dataclass(frozen=True)
class Example:
    """A row, by its position in its split before any shuffle. ``text`` shows no credentials."""

    split: str | None
    row: int
    origin: str | None
    text: str
    remark: str = ""

    @property
    def place(self) -> str:
        """Its file and line, or else its split and row."""
        return self.origin or f"{self.split or ''} row {self.row:,}".strip()


@dataclass(frozen=True)
class Finding:
    """One thing that an audit has found wrong.

    Attributes:
        check: The name of the check, such as `"leaks"`.
        severity: `"serious"`, `"warning"` or `"note"`.
        count: How many cases were found.
        message: What is wrong.
        remedy: What to do about it.
        split: The split that it is in, if it is in one.
        column: The column that it is in, if it is in one.
        examples: A few rows, each with its `split`, `row`, `origin` and `text`.
        sampled: What was looked at, or None if that was every row.
        rows: All the rows that it counts, ascending. A row's number is its position in its split,
            before any `.shuffle()` or `.sample()`. The findings of `audit_loader` have none.
    """

    check: str
    severity: Severity
    count: int
    message: str
    remedy: str
    split: str | None = None
    column: str | None = None
    examples: tuple[Example, ...] = ()
    sampled: str | None = None
    rows: Ints = field(default_factory=lambda: np.empty(0, np.int64), repr=False, compare=False)

    def __str__(self) -> str:
        where = "" if self.split is None else f" in {show(self.split)}"
        lines = [f"{self.severity}: {self.check}{where}", f"  {self.message}"]
        lines += [f"  This is from a sample: {self.sampled}."] if self.sampled else []
        for each in self.examples:
            lines.append(f"    {each.place}: {show(each.text)} {each.remark}".rstrip())
        return "\n".join(map(printable, [*lines, f"  Remedy: {self.remedy}"]))


class Leak(NamedTuple):
    """A row of a later split, and the first row of an earlier split that it repeats or is within."""

    split: str
    row: int
    earlier_split: str
    earlier_row: int
    kind: str


class Leaks(Sequence[Leak]):
    """A list of leaks that is held as numbers, since there may be millions of them."""

    def __init__(self, splits: Sequence[str] = (), pieces: Iterable[Ints] = ()) -> None:
        self._splits = list(splits)
        self._table = np.concatenate([np.empty((0, 5), np.int64), *pieces])

    def __len__(self) -> int:
        return len(self._table)

    @overload
    def __getitem__(self, index: int) -> Leak: ...
    @overload
    def __getitem__(self, index: slice) -> "Leaks": ...
    def __getitem__(self, index: int | slice) -> "Leak | Leaks":
        if isinstance(index, slice):
            return Leaks(self._splits, [self._table[index]])
        split, row, earlier, first, kind = self._table[index].tolist()
        return Leak(self._splits[split], row, self._splits[earlier], first, KINDS[kind])

    def rows(self, split: str) -> Ints:
        """Return the rows of one split that leak."""
        checks.one_of("split", split, self._splits)
        number = self._splits.index(split)
        return np.asarray(self._table[self._table[:, 0] == number, 1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"{list(self[:5])}" + (f" and {len(self) - 5:,} more" if len(self) > 5 else "")


@dataclass
class Summary:
    """What was measured of a split. ``lengths`` has percentiles of its rows' numbers of tokens."""

    rows: int
    columns: dict[str, str] = field(default_factory=dict)
    missing: dict[str, int] = field(default_factory=dict)
    compared: list[str] = field(default_factory=list)
    """The columns by which rows were taken to be the same."""
    texts: list[str] = field(default_factory=list)
    label: str | None = None
    classes: dict[str, int] = field(default_factory=dict)
    tokens: int | None = None
    lengths: dict[str, int] = field(default_factory=dict)
    unknown_rate: float | None = None
    """The share of its words that the vocabulary lacks."""

    def __str__(self) -> str:
        lines = [count(self.rows, "row")]
        if self.classes:
            sizes = [f"{show(name)} {size:,}" for name, size in list(self.classes.items())[:12]]
            more = f" and {len(self.classes) - 12:,} more" * (len(self.classes) > 12)
            lines.append(f"  classes of {show(self.label)}: {', '.join(sizes)}{more}")
        if self.tokens is not None:
            spread = ", ".join(f"{name} {length:,}" for name, length in self.lengths.items())
            lines.append(f"  {count(self.tokens, 'token')}; in a row: {spread}")
        if self.unknown_rate is not None:
            lines.append(f"  unknown words: {self.unknown_rate:.1%}")
        return "\n".join(lines)


class Audit:
    """The result of `ph.audit` or `ph.audit_loader`. Print it to read it.

    `audit["leaks"]` gives the findings of one check, and `"leaks" in audit` says if there are any.

    Attributes:
        findings: Every `Finding`, the most serious first.
        leaks: An entry for each row of a later split that is also in an earlier one, or within one
            of its rows. Each has `split`, `row`, `earlier_split`, `earlier_row`, and the `kind`:
            `"exact"`, `"normalized"`, `"image"` or `"contained"`. `leaks.rows(split)` gives one
            split's rows as an array.
        near_leaks: The same for near-duplicates.
        group_leaks: The same for groups.
        splits: For each split's name, its `rows`, `classes`, `missing` values, `tokens`,
            percentiles of `lengths`, `unknown_rate`, and the columns that were `compared`.
        unreadable: Each row that can't be read: its `split`, `row`, `origin`, and the fault as
            `text`.
        limits: A sentence for each check that looked only at a sample, or could not be made.
    """

    def __init__(
        self,
        findings: Iterable[Finding],
        splits: dict[str, Summary] | None = None,
        limits: Iterable[str] = (),
        leaks: Leaks | None = None,
        near_leaks: Leaks | None = None,
        group_leaks: Leaks | None = None,
        unreadable: Iterable[Example] = (),
    ) -> None:
        self.findings = sorted(findings, key=lambda each: SEVERITIES.index(each.severity))
        self.splits = splits or {}
        self.limits = list(dict.fromkeys(limits))
        self.unreadable = list(unreadable)
        self.leaks, self.near_leaks, self.group_leaks = (
            Leaks(list(self.splits)) if each is None else each
            for each in (leaks, near_leaks, group_leaks)
        )

    @property
    def ok(self) -> bool:
        """Whether no finding is serious."""
        return all(each.severity != "serious" for each in self.findings)

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.findings)

    def __len__(self) -> int:
        return len(self.findings)

    def __getitem__(self, check: str) -> list[Finding]:
        return [each for each in self.findings if each.check == check]

    def __contains__(self, check: object) -> bool:
        return any(check in (each, each.check) for each in self.findings)

    def to_dict(self) -> dict[str, Any]:
        """Return the audit as plain values, with the first 10,000 of each list of rows or leaks."""
        lists = {
            "leaks": self.leaks,
            "near_leaks": self.near_leaks,
            "group_leaks": self.group_leaks,
        }
        splits = {name: asdict(summary) for name, summary in self.splits.items()}
        for each in splits.values():
            each["classes"] = {redacted(name): size for name, size in each["classes"].items()}
        return {
            "ok": self.ok,
            "findings": [
                asdict(replace(each, rows=each.rows[:0])) | {"rows": each.rows[:_LISTED].tolist()}
                for each in self
            ],
            "splits": splits,
            "limits": self.limits,
            "unreadable": list(map(asdict, self.unreadable[:_LISTED])),
            **{name: [leak._asdict() for leak in all[:_LISTED]] for name, all in lists.items()},
        }

    @property
    def verdict(self) -> str:
        """One line on how many findings there are."""
        sizes = [sum(each.severity == severity for each in self) for severity in SEVERITIES]
        nouns = ("serious finding", "warning", "note")
        counts = [count(size, noun) for size, noun in zip(sizes, nouns, strict=True) if size]
        return ", ".join(counts) + "." if counts else "Nothing was found."

    def __str__(self) -> str:
        splits = "\n".join(f"{printable(name)}: {each}" for name, each in self.splits.items())
        parts = [splits, *map(str, self.findings), "\n".join(map(printable, self.limits))]
        return "\n\n".join(filter(None, [*parts, self.verdict]))

    def __repr__(self) -> str:
        return f"<Audit: {self.verdict}>"

    def _repr_html_(self) -> str | None:
        return _audit_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


@fall_back_to_repr
def _audit_html(audit: Audit) -> str:
    """Render the splits, each finding with its examples, and what was not looked at."""
    splits = [(name, str(each).replace("\n  ", "\n")) for name, each in audit.splits.items()]
    return render_frame(
        "Audit",
        audit.verdict,
        markup.table([], splits) if splits else "",
        *map(_finding_html, audit.findings),
        *map(note, audit.limits),
    )


def _finding_html(found: Finding) -> str:
    where = "" if found.split is None else f" in {markup.isolate(found.split)}"
    examples = [(each.place, cell(each.text), each.remark) for each in found.examples]
    return (
        f'<div class="ph-finding ph-{markup.escape(found.severity)}">'
        f"<p><b>{markup.escape(f'{found.severity}: {found.check}')}</b>{where}</p>"
        f"<p>{markup.escape(found.message)}</p>{markup.table([], examples) if examples else ''}"
        f"{note(f'This is from a sample: {found.sampled}.' if found.sampled else '')}"
        f"<p><b>Remedy:</b> {markup.escape(found.remedy)}</p></div>"
    )
