"""What everything that a notebook shows has in common: its look, and its way of failing."""

import functools
import logging
from collections.abc import Callable
from typing import TypeVar

from packhorse.display import markup

T = TypeVar("T")

_STYLE = """
.ph-shown{direction:ltr;text-align:left;line-height:1.4;overflow-x:auto}
.ph-shown p{margin:.4em 0;overflow-wrap:anywhere}
.ph-shown table{border-collapse:collapse;margin:.4em 0;table-layout:auto;color:inherit;font-size:.9em}
.ph-shown table th,.ph-shown table td{text-align:left;vertical-align:top;padding:.3em .8em;
 border-bottom:1px solid #8884;max-width:none}
.ph-shown td>bdi{display:block;text-align:start;white-space:pre-wrap;overflow-wrap:break-word;
 max-width:36em}
.ph-shown img{display:inline-block;margin:0 4px 2px 0;border-radius:3px;vertical-align:top}
.ph-shown .ph-faint{opacity:.7;font-size:.9em}
.ph-shown .ph-grid{max-width:640px;margin:.6em 0}
.ph-shown .ph-finding{border-left:4px solid #8888;padding-left:.8em;margin:.8em 0}
.ph-shown .ph-serious{border-color:#d9534f}
.ph-shown .ph-warning{border-color:#f2a65a}
""".replace("\n", "")


def render_frame(title: str, facts: str, *parts: str) -> str:
    """Render a heading of text with some HTML under it, in the notebook's style."""
    heading = f"<p><b>{markup.escape(title)}</b> {markup.escape(facts)}</p>"
    return f'<div class="ph-shown"><style>{_STYLE}</style>{heading}{"".join(parts)}</div>'


def note(words: str) -> str:
    """Render a line of small print, or nothing if there are no words."""
    return f'<p class="ph-faint">{markup.escape(words)}</p>' if words else ""


def fall_back_to_repr(show: Callable[[T], str | None]) -> Callable[[T], str | None]:
    """Make a renderer return None in place of an error, so that a notebook shows the ``repr``."""

    @functools.wraps(show)
    def shown(thing: T) -> str | None:
        try:
            return show(thing)
        except Exception:
            logging.getLogger("packhorse").debug("It can't be shown as HTML.", exc_info=True)
            return None

    return shown
