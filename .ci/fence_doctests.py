"""An extension of Griffe that fences doctests, which Markdown would take for quotations."""

import re
from typing import Any

import griffe

_FENCED_OR_DOCTEST = re.compile(r"^ *```(?s:.*?)```|^( *)>>> .*(?:\n\1.*\S.*)*", re.MULTILINE)


def _fenced(found: re.Match[str]) -> str:
    indent = found[1]
    return found[0] if indent is None else f"{indent}```pycon\n{found[0]}\n{indent}```"


class FenceDoctests(griffe.Extension):
    """Changes each docstring as it is read."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Fence the doctests of one module, class, function or attribute."""
        if obj.docstring:
            obj.docstring.value = _FENCED_OR_DOCTEST.sub(_fenced, obj.docstring.value)
