"""An Audit as a notebook shows it."""

from typing import TYPE_CHECKING

from packhorse.display import markup
from packhorse.display.cells import cell
from packhorse.display.frame import fall_back_to_repr, note, render_frame

if TYPE_CHECKING:
    from packhorse.auditing.findings import Audit, Finding


@fall_back_to_repr
def audit_html(audit: "Audit") -> str:
    """The splits, each finding with its examples, and what was not looked at."""
    splits = [(name, str(each).replace("\n  ", "\n")) for name, each in audit.splits.items()]
    return render_frame(
        "Audit",
        audit.verdict,
        markup.table([], splits) if splits else "",
        *map(_finding, audit.findings),
        *map(note, audit.limits),
    )


def _finding(found: "Finding") -> str:
    where = "" if found.split is None else f" in {markup.isolate(found.split)}"
    examples = [(each.place, cell(each.text), each.remark) for each in found.examples]
    return (
        f'<div class="ph-finding ph-{markup.escape(found.severity)}">'
        f"<p><b>{markup.escape(f'{found.severity}: {found.check}')}</b>{where}</p>"
        f"<p>{markup.escape(found.message)}</p>{markup.table([], examples) if examples else ''}"
        f"{note(f'This is from a sample: {found.sampled}.' if found.sampled else '')}"
        f"<p><b>Remedy:</b> {markup.escape(found.remedy)}</p></div>"
    )
