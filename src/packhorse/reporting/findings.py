"""The audit, on the page."""

from packhorse.auditing.findings import Audit, Example, Finding
from packhorse.markup import isolated, text
from packhorse.reporting.wording import note, passage, sentence

_MOST = 100


def html(audit: Audit) -> str:
    """Each finding with its examples and its remedy, and then what was not looked at."""
    more = [f"Only the first {_MOST} are shown; report.audit has all."] * (len(audit) > _MOST)
    findings = "".join(map(_finding, audit.findings[:_MOST]))
    return f"<p>{text(audit.verdict)}</p>{findings}{''.join(map(note, [*more, *audit.limits]))}"


def _finding(finding: Finding) -> str:
    where = "" if finding.split is None else f" in {isolated(finding.split)}"
    sampled = note(f"This is from a sample: {finding.sampled}.") if finding.sampled else ""
    examples = "".join(map(_example, finding.examples))
    return (
        f'<article class="finding is-{finding.severity}"><h3><span class="badge">{finding.severity}'
        f"</span> {text(finding.check)}{where}</h3><p>{sentence(finding.message)}</p>{sampled}"
        f"<ul>{examples}</ul><p><b>Remedy.</b> {sentence(finding.remedy)}</p></article>"
    )


def _example(example: Example) -> str:
    place = f"{isolated(example.place)} {sentence(example.remark)}"
    return f'<li>{passage(example.text)}<span class="name">{place}</span></li>'
