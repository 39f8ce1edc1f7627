"""The datasheet, in Markdown: what can be measured, and what only the owner can answer."""

import re
import string
from collections.abc import Iterable

import packhorse
from packhorse.auditing.findings import Audit, Summary
from packhorse.display.values import clip_text
from packhorse.messages import count, printable
from packhorse.reporting.columns import ColumnSummary, columns_of, largest_classes
from packhorse.reporting.lineage import Lineage
from packhorse.reporting.parts import SplitPart

OWNER_HEADING = "\n## Questions for the owner\n"
_QUESTIONS = {
    "Purpose": "What was the data made for, by whom, and who paid for it?",
    "Collection": "Where, when and how was it gathered? What is it a sample of, and what is left out?",
    "Labels": "Who or what labelled it, by which rules, and how well did they agree?",
    "Earlier processing": "What was cleaned, filtered or removed before these files were made?",
    "People": "Does it hold personal or sensitive data? Did those people agree, and can they withdraw?",
    "Licence": "Under which terms may it be used and passed on? Whom should a user credit?",
    "Limits": "Which errors and biases are known? What should it not be used for?",
    "Upkeep": "Who keeps it, how are faults reported, and will it change?",
}
_MOST_FILES, _MOST_COLUMNS, _MOST_FINDINGS = 10, 100, 100
_MARKS = re.compile(rf"[{re.escape(string.punctuation)}]|\A\s|\s\Z")


def literal(value: object) -> str:
    """Turn users' text into Markdown that no renderer takes for markup, even in a table.

    >>> literal("<b>x</b>"), literal("a|b")
    ('`<b>x</b>`', 'a&#124;b')
    """
    text = clip_text(printable(value), 500)
    # Renderers disagree on a bar within code in a table, and entities end nothing in any of them.
    if re.search(r"[|`]|\A\s|[\s\\]\Z", text):
        return _MARKS.sub(lambda mark: f"&#{ord(mark[0])};", text)
    return f"`{text}`" if text else ""


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    names = list(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in (names, ["---"] * len(names), *rows))


def render_markdown(
    title: str, parts: list[SplitPart], lineages: list[Lineage], audit: Audit
) -> str:
    """Return the whole datasheet, with the owner's questions unanswered at its end."""
    summaries = audit.splits
    blocks = [
        f"# Datasheet: {literal(title)}",
        f"All but the last section was measured by Packhorse {packhorse.__version__}.",
        "## Splits",
        _table(
            ["Split", "Rows", "Tokens", "Classes", "Fingerprint"],
            _split_rows(parts, lineages, audit),
        ),
        *(f"Of {literal(p.name)}, only {p.sampled}, were read." for p in parts if p.sampled),
        "## Sources and steps",
        "Steps that came before the rows were tokenized, cached or stored are not known.",
        *(block for each in zip(parts, lineages, strict=True) for block in _source_blocks(*each)),
        "## Columns",
        *_column_blocks(columns_of(parts, audit)),
        *_class_blocks(summaries),
        "## Audit",
        audit.verdict,
    ]
    if len(audit):
        lines = (
            [
                each.severity,
                each.check,
                literal(each.split or ""),
                literal(each.column or ""),
                f"{each.count:,}",
            ]
            for each in audit.findings[:_MOST_FINDINGS]
        )
        blocks.append(_table(["Severity", "Check", "Split", "Column", "Count"], lines))
    blocks += ["\n".join(f"- {literal(limit)}" for limit in audit.limits)] * bool(audit.limits)
    questions = (
        f"### {topic}\n\n{question}\n\n_Not answered._\n" for topic, question in _QUESTIONS.items()
    )
    return "\n\n".join(blocks) + "\n" + "\n".join([OWNER_HEADING, *questions])


def _split_rows(parts: list[SplitPart], lineages: list[Lineage], audit: Audit) -> list[list[str]]:
    """Return a table's row for each split: its name, rows, tokens, classes and fingerprint."""
    lines = []
    for part, lineage in zip(parts, lineages, strict=True):
        summary, read = audit.splits[part.name], " in the rows read" * bool(part.sampled)
        tokens = "" if summary.tokens is None else f"{summary.tokens:,}{read}"
        kinds = f"{len(summary.classes):,}{read}" if summary.classes else ""
        lines.append(
            [
                literal(part.name),
                part.size,
                tokens or "-",
                kinds or "-",
                literal(lineage.fingerprint),
            ]
        )
    return lines


def _source_blocks(part: SplitPart, lineage: Lineage) -> list[str]:
    lines = [f"- Source: {literal(lineage.source)}"]
    lines += [f"- Format: {literal(lineage.format)}"] * bool(lineage.format)
    if (files := lineage.files) and files != [lineage.source]:
        more = f" and {len(files) - _MOST_FILES:,} more" * (len(files) > _MOST_FILES)
        lines.append(
            f"- {count(len(files), 'file')}: {', '.join(map(literal, files[:_MOST_FILES]))}{more}"
        )
    counts = {} if part.streamed else +part.pipeline.source.provenance.counts
    lines += [f"- Counted while reading: {literal(name)} {size:,}" for name, size in counts.items()]
    lines.append("- Steps applied:" + " none" * (not lineage.steps))
    lines += [f"  {number}. {literal(step)}" for number, step in enumerate(lineage.steps, 1)]
    return [f"### {literal(part.name)}", "\n".join(lines)]


def _column_blocks(known: list[ColumnSummary]) -> list[str]:
    lines = [
        [literal(name), literal(kind), f"{gaps:,}"] for name, kind, gaps in known[:_MOST_COLUMNS]
    ]
    more = [f"There are {len(known) - _MOST_COLUMNS:,} more."] * (len(known) > _MOST_COLUMNS)
    return [_table(["Column", "Type", "Missing"], lines), *more] if known else ["There are none."]


def _class_blocks(summaries: dict[str, Summary]) -> list[str]:
    known, names, others = largest_classes(summaries)
    if not known:
        return []
    lines = (
        [literal(n), *(f"{each.classes.get(n, 0):,}" for each in known.values())] for n in names
    )
    header = map(literal, [next(iter(known.values())).label, *known])
    return ["## Classes", _table(header, lines), *[f"There are {others:,} more."] * bool(others)]
