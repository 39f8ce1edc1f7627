"""Users' text, made safe and short enough to stand in a message."""

import reprlib
from collections.abc import Iterable

IN_MEMORY = "data in memory"
"""The label of all data that has no name of its own."""

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 70

# Control codes and the marks that reorder a line. Joiners stay: some scripts are spelled with them.
_UNSAFE = [*range(32), *range(127, 160), *range(0x2028, 0x202F), *range(0x2066, 0x206A)]
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in [*_UNSAFE, *range(0xD800, 0xE000)]}


def printable(text: object) -> str:
    r"""Spell out whatever would act on a terminal.

    >>> printable("a\x1b[2Jb")
    'a\\x1b[2Jb'
    """
    spelled = str(text)
    return spelled if spelled.isprintable() else spelled.translate(_ESCAPES)


def show(value: object) -> str:
    """A short rendering of a value, with text in double quotes."""
    if isinstance(value, str):
        return '"' + printable(value if len(value) <= 200 else value[:200] + "...") + '"'
    return printable(_brief.repr(value))


def described(error: BaseException) -> str:
    """An exception's type and the start of its message."""
    return printable(f"{type(error).__name__}: {error}")[:300]


def listing(values: Iterable[object], most: int = 20) -> str:
    """The first few values, and how many more there are."""
    items = list(values)
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return (", ".join(map(show, items[:most])) or "none") + more


def count(number: int, noun: str) -> str:
    """A number with its noun.

    >>> count(1, "row"), count(1200, "row")
    ('1 row', '1,200 rows')
    """
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def byte_size(size: float) -> str:
    """A size in decimal units.

    >>> byte_size(13_800_000)
    '13.8 MB'
    """
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"
