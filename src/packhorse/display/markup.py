"""The one way to put users' text into HTML."""

import html
from collections.abc import Iterable

from packhorse.messages import _ESCAPES, redacted

_SPELLED = {code: spelled for code, spelled in _ESCAPES.items() if chr(code) not in "\n\t"}


class Html(str):
    """Our own markup, which `table` takes as it is. Adding to it gives a plain string again."""

    __slots__ = ()


def escape(value: object) -> str:
    r"""Escape a value for an element or a quoted attribute. Line breaks and tabs are kept.

    >>> escape('<b title="x">\x1b[2J\r\n')
    '&lt;b title=&quot;x&quot;&gt;\\x1b[2J\n'
    """
    return html.escape(redacted(str(value)).replace("\r\n", "\n").translate(_SPELLED))


def isolate(value: object) -> str:
    """Escape a value and set it in its own direction, so that it can't disturb its neighbours.

    >>> isolate("a < b")
    '<bdi dir="auto">a &lt; b</bdi>'
    """
    return Html(f'<bdi dir="auto">{escape(value)}</bdi>')


def table(header: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    """Render a table. Every cell is isolated, unless it is `Html`. An empty header is left out.

    >>> table([], [["<i>", Html("<hr>")]])
    '<table><tbody><tr><td><bdi dir="auto">&lt;i&gt;</bdi></td><td><hr></td></tr></tbody></table>'
    """
    names = _cells("th", header)
    head = f"<thead><tr>{names}</tr></thead>" if names else ""
    body = "".join(f"<tr>{_cells('td', row)}</tr>" for row in rows)
    return Html(f"<table>{head}<tbody>{body}</tbody></table>")


def _cells(tag: str, values: Iterable[object]) -> str:
    return "".join(
        f"<{tag}>{value if isinstance(value, Html) else isolate(value)}</{tag}>" for value in values
    )
