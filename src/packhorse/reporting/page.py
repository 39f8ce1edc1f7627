"""The page around the sections, and the two that only retell what is known."""

import base64
from importlib import resources

import packhorse
from packhorse.auditing.findings import Audit
from packhorse.display.markup import Html, escape, isolate, table
from packhorse.display.values import clip_text
from packhorse.messages import count, show
from packhorse.reporting.columns import columns_of
from packhorse.reporting.lineage import Lineage
from packhorse.reporting.parts import SplitPart
from packhorse.reporting.wording import note, scrolling

POLICY = (
    "default-src 'none'; img-src data:; style-src 'unsafe-inline'; "
    "base-uri 'none'; form-action 'none'"
)
_MOST_COLUMNS = 40
_MARKED = '<p class="note">What the model learns to write is <mark>marked like this</mark>.</p>'


def page(title: str, audit: Audit, sections: dict[str, str]) -> str:
    """The whole document, from the HTML of each section by its heading."""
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


def overview(parts: list[SplitPart], lineages: list[Lineage], audit: Audit, rows: list[str]) -> str:
    """What the data is. ``rows`` has the HTML of each split's sample."""
    lines = []
    for part, lineage in zip(parts, lineages, strict=True):
        summary, files = audit.splits[part.name], lineage.files
        tokens = "" if summary.tokens is None else f"{summary.tokens:,}"
        tokens += " in the rows read" * bool(tokens and part.sampled)
        source = clip_text(lineage.source, 200) + f" ({count(len(files), 'file')})" * (
            len(files) > 1
        )
        lines.append([part.name, part.size, tokens, Html(f'<p class="path">{isolate(source)}</p>')])
    header = ["Split", "Rows", "Tokens", "Source"]
    used = [at for at in range(len(header)) if any(line[at] for line in lines)]
    splits = table([header[at] for at in used], ([line[at] for at in used] for line in lines))
    known = columns_of(parts, audit)
    kinds = "".join(
        f'<span>{isolate(name)} <span class="name">{isolate(clip_text(kind, 60))}'
        f"{f', {gaps:,} missing' * bool(gaps)}</span></span>"
        for name, kind, gaps in known[:_MOST_COLUMNS]
    )
    kinds += f"<span>and {len(known) - _MOST_COLUMNS:,} more</span>" * (len(known) > _MOST_COLUMNS)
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


def sheet(markdown: str) -> str:
    """The datasheet, to copy or to download."""
    encoded = base64.b64encode(markdown.encode()).decode()
    link = f'<a download="datasheet.md" href="data:text/markdown;charset=utf-8;base64,{encoded}">'
    return (
        f"<p>It is Markdown, to keep and to pass on with the data: {link}datasheet.md</a>. Its last "
        "section has "
        f'the questions that only the owner can answer.</p><pre class="sheet">{escape(markdown)}</pre>'
    )
