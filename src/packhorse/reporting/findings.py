"""The audit, on the page."""

from collections.abc import Callable
from typing import TypeAlias

from packhorse.auditing.findings import Audit, Example, Finding
from packhorse.display.markup import escape, isolate
from packhorse.reporting.wording import note, passage, place, sentence
from packhorse.util.arrays import TOKENS

Spell: TypeAlias = Callable[[Example], str | None]
"""The text of an example that is token ids."""
_MOST = 100


def html(audit: Audit, spell: Spell) -> str:
    """Each finding with its examples and its remedy, and then what was not looked at."""
    more = [f"Only the first {_MOST} are shown; report.audit has all."] * (len(audit) > _MOST)
    findings = "".join(_finding(each, spell) for each in audit.findings[:_MOST])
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
    said = f"{place(example.place)} {sentence(example.remark)}"
    return f'<li>{passage(spelled or example.text)}<span class="name">{said}</span></li>'
