"""The report's page, and the sections of it that need no further reading of the data.

Those are the overview, the classes, the audit's findings and the datasheet.
"""

import base64
from collections.abc import Callable
from importlib import resources
from typing import TypeAlias

import packhorse
from packhorse.auditing.findings import Audit, Example, Finding, Summary
from packhorse.display.markup import Html, escape, isolate, table
from packhorse.display.values import clip_text
from packhorse.messages import count, show
from packhorse.plan.sample import Sample
from packhorse.reporting.columns import columns_of, largest_classes
from packhorse.reporting.elements import bar, note, passage, place, scrolling, sentence
from packhorse.reporting.lineage import Lineage
from packhorse.reporting.parts import SplitPart
from packhorse.util.arrays import TOKENS

POLICY = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
    "base-uri 'none'; form-action 'none'"
)
_MOST_COLUMNS = 40
_MARKED = '<p class="note">What the model learns to write is <mark>marked like this</mark>.</p>'
Spell: TypeAlias = Callable[[Example], str | None]
"""A function that decodes an example of token ids, or gives None if it can't."""
_MOST_FINDINGS = 100


def render_page(title: str, audit: Audit, sections: dict[str, str]) -> str:
    """Render the whole document from the HTML of each section, which is given by its heading."""
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    ids = {heading: heading.lower() for heading in sections}
    links = "".join(f'<a href="#{id}">{heading}</a>' for heading, id in ids.items())
    body = "\n".join(
        f'<section id="{id}"><h2>{heading}</h2>{sections[heading]}</section>'
        for heading, id in ids.items()
    )
    tone = audit.findings[0].severity if len(audit) else "note"
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<title>{escape(title)}</title><link rel="icon" href="data:,">\n'
        f"<style>{style}</style></head>\n"
        f'<body><header><h1>{isolate(title)}</h1><p class="note">A report by Packhorse '
        f'{packhorse.__version__}.</p><p class="verdict is-{tone}">Audit: {escape(audit.verdict)}</p>'
        f"<nav>{links}</nav></header>\n<main>{body}</main></body></html>\n"
    )


def render_overview(
    parts: list[SplitPart], lineages: list[Lineage], audit: Audit, rows: list[str]
) -> str:
    """Render the splits, the columns and some rows. ``rows`` has the HTML of each split's rows."""
    lines = []
    for part, lineage in zip(parts, lineages, strict=True):
        summary, files = audit.splits[part.name], lineage.files
        tokens = "" if summary.tokens is None else f"{summary.tokens:,}"
        tokens += " in the rows read" * bool(tokens and part.sampled)
        source = clip_text(lineage.source, 200)
        source += f" ({count(len(files), 'file')})" * (len(files) > 1)
        lines.append([part.name, part.size, tokens, Html(f'<p class="path">{isolate(source)}</p>')])
    header = ["Split", "Rows", "Tokens", "Source"]
    used = [at for at in range(len(header)) if any(line[at] for line in lines)]
    splits = table([header[at] for at in used], ([line[at] for at in used] for line in lines))
    columns = columns_of(parts, audit)
    kinds = "".join(
        f'<span>{isolate(name)} <span class="name">{isolate(clip_text(kind, 60))}'
        f"{f', {gaps:,} missing' * bool(gaps)}</span></span>"
        for name, kind, gaps in columns[:_MOST_COLUMNS]
    )
    kinds += f"<span>and {len(columns) - _MOST_COLUMNS:,} more</span>" * (
        len(columns) > _MOST_COLUMNS
    )
    samples = "".join(
        f"<h3>Rows of {isolate(part.name)}</h3>"
        + note(f"Steps: {'; '.join(lineage.steps)}.") * bool(lineage.steps)
        + _MARKED * ("<mark>" in html)
        + html
        for part, lineage, html in zip(parts, lineages, rows, strict=True)
    )
    cut = (note(f"Of {show(p.name)}, only {p.sampled}, were read.") for p in parts if p.sampled)
    return (
        f"{scrolling(splits)}{''.join(cut)}"
        f'<h3>Columns</h3><div class="facts">{kinds or "None."}</div>{samples}'
    )


def render_datasheet(markdown: str) -> str:
    """Render the datasheet, to copy or to download."""
    encoded = base64.b64encode(markdown.encode()).decode()
    link = f'<a download="datasheet.md" href="data:text/markdown;charset=utf-8;base64,{encoded}">'
    return (
        f"<p>It is Markdown, to keep and to pass on with the data: {link}datasheet.md</a>. Its last "
        "section has the questions that only the owner can answer.</p>"
        f'<pre class="sheet">{escape(markdown)}</pre>'
    )


def render_classes(parts: list[SplitPart], summaries: dict[str, Summary]) -> str:
    """Render a table of the largest classes, with each one's count and share in each split."""
    labelled, names, others = largest_classes(summaries)
    if not labelled:
        return note("No column of classes was found. To name one, pass label= or --label.")
    totals = {split: sum(each.classes.values()) for split, each in labelled.items()}
    widest = max(max(each.classes.values()) / totals[split] for split, each in labelled.items())

    def cell(split: str, name: str) -> Html:
        size = labelled[split].classes.get(name, 0)
        share = size / totals[split]
        return bar(share / widest, f"{size:,} ({share:.1%})") if size else Html("<em>none</em>")

    lines = [[clip_text(name, 80, 1), *(cell(split, name) for split in labelled)] for name in names]
    notes = [f"These are the largest {len(names)} classes; there are {others:,} more."] * bool(
        others
    )
    for part in (part for part in parts if part.name in labelled):
        notes += [f"Of {show(part.name)}, these are {part.sampled}."] * bool(part.sampled)
        if isinstance(part.pipeline.order, Sample):
            notes += [f"{show(part.name)} is counted as it is before .sample() draws from it."]
    label = next(iter(labelled.values())).label
    return scrolling(table([label, *labelled], lines), "classes") + "".join(map(note, notes))


def render_audit(audit: Audit, spell: Spell) -> str:
    """Render each finding with its examples and its remedy, and then what was not looked at."""
    more = [f"Only the first {_MOST_FINDINGS} are shown; report.audit has all."]
    more *= len(audit) > _MOST_FINDINGS
    findings = "".join(_finding(each, spell) for each in audit.findings[:_MOST_FINDINGS])
    return f"<p>{escape(audit.verdict)}</p>{findings}{''.join(map(note, [*more, *audit.limits]))}"


def _finding(finding: Finding, spell: Spell) -> str:
    where = "" if finding.split is None else f" in {isolate(finding.split)}"
    sampled = note(f"This is from a sample: {finding.sampled}.") if finding.sampled else ""
    examples = "".join(
        _example(each, spell(each) if _is_ids(each, finding) else None) for each in finding.examples
    )
    return (
        f'<article class="finding is-{finding.severity}"><h3><span class="badge">{finding.severity}'
        f"</span> {escape(finding.check)}{where}</h3><p>{sentence(finding.message)}</p>{sampled}"
        f"<ul>{examples}</ul><p><b>Remedy.</b> {sentence(finding.remedy)}</p></article>"
    )


def _is_ids(example: Example, finding: Finding) -> bool:
    return finding.column in (None, TOKENS) and example.text.removeprefix(f"{TOKENS}: ")[:1] == "["


def _example(example: Example, spelled: str | None) -> str:
    caption = f"{place(example.place)} {sentence(example.remark)}"
    return f'<li>{passage(spelled or example.text)}<span class="name">{caption}</span></li>'
