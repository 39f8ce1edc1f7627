"""The pieces of HTML that the report's sections share: passages, notes, bars and tables.

Users' text is set in its own direction, so that Arabic or Hebrew does not disturb the words around
it.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from packhorse.display.markup import Html, escape, isolate
from packhorse.reporting.decoding import TextRun

_PLACE = 40
_TAG = re.compile(r"(<[!-;=?-~]{1,40}>)")
_IN_QUOTES = re.compile(r'("[^"]*")')


def direction(line: str) -> str:
    """Return the direction of most of a line's letters.

    A browser would go by the first letter, which may be of a foreign name.

    >>> direction("CNN این خبر را تایید کرد"), direction("The word سلام")
    ('rtl', 'ltr')
    """
    kinds = Counter(map(unicodedata.bidirectional, _TAG.sub("", line)))
    return "rtl" if kinds["R"] + kinds["AL"] > kinds["L"] else "ltr"


def passage(runs: str | Iterable[TextRun]) -> Html:
    """Render a text, each line in its own direction, with what is learned marked."""
    lines: list[list[TextRun]] = [[]]
    for learned, whole in [TextRun(False, runs)] if isinstance(runs, str) else runs:
        for number, piece in enumerate(whole.replace("\r\n", "\n").split("\n")):
            lines += [[]] * (number > 0)
            lines[-1].append(TextRun(learned, piece))
    while len(lines) > 1 and not any(run.text for run in lines[-1]):
        lines.pop()
    return Html(f'<div class="passage">{"".join(map(_line, lines))}</div>')


def _line(runs: list[TextRun]) -> str:
    way, pieces = direction("".join(run.text for run in runs)), []
    for learned, piece in runs:
        # A special token would have its brackets mirrored among letters that run the other way.
        parts = _TAG.split(piece) if way == "rtl" else [piece]
        shown = "".join(
            f'<bdi dir="ltr">{escape(part)}</bdi>' if at % 2 else escape(part)
            for at, part in enumerate(parts)
        )
        pieces.append(f"<mark>{shown}</mark>" if learned and shown else shown)
    return f'<div dir="{way}">{"".join(pieces)}</div>'


def sentence(message: str) -> Html:
    """Render one of our messages, so that the values it quotes can't change the order of its words."""
    parts = enumerate(_IN_QUOTES.split(message))
    return Html(
        "".join(f"<bdi>{escape(part)}</bdi>" if at % 2 else escape(part) for at, part in parts)
    )


def place(origin: str) -> str:
    """Render where a row is, by the end of its path. The whole of it shows on hovering."""
    *above, name = re.split("(?<=/)", origin) if len(origin) > _PLACE else [origin]
    short = f".../{above[-1]}{name}" if len(above) > 2 else origin
    return f'<span title="{escape(origin)}">{isolate(short)}</span>'


def note(message: str) -> str:
    """Render a paragraph in small print."""
    return f'<p class="note">{sentence(message)}</p>'


def scrolling(table: str, kind: str = "") -> str:
    """Wrap a table that may be wider than the page, so that it scrolls."""
    return f'<div class="scroll {kind}" tabindex="0">{table}</div>'


def bar(share: float, label: str) -> Html:
    """Render a table's cell that has a bar, and a label beside it."""
    length = f'<span class="track"><i style="width:{100 * share:.1f}%"></i></span>'
    return Html(f'<span class="bar">{length}<span>{escape(label)}</span></span>')
