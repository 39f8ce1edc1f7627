"""Users' text, made safe to stand in a message: short, printable and without credentials."""

import os
import re
import reprlib
from collections.abc import Collection, Iterable
from typing import Any

IN_MEMORY = "data in memory"
"""The label of all data that has no name of its own."""

# pathlib leaves a URL one slash, and JSON may escape them.
_SCHEME = r"(?<=[a-z0-9]{2}):(?:\\{0,4}/){1,2}(?!\\{0,4}/)"
# A colon before anything but a port begins a password, which may hold any mark or be cut short.
_PASSWORD = r'[^\s/:@"\[]*:(?!\d*[.,:;)]*(?:[\s/?#"\'\\]|\Z))'
_USER = re.compile(
    rf'({_SCHEME})(?:[^\s/?#"]*@|{_PASSWORD}(?:(?:(?!://)[^\n"@]){{0,200}}@(?:[^\s/"]*@)?|[^\s"]*))',
    re.IGNORECASE,
)
_QUERY = re.compile(rf'({_SCHEME}[^\s"?#]{{0,2000}})([?#][^\s"<>]*[^\s"\'<>.,:;)\]}}\\])', re.I)
_VALUE = re.compile(r"(?<==)(?!\d{1,4}(?:&|\Z))[^&]+|(?<=[?&])[\w%+-]{8,}(?:\.[\w-]{8,})*(?=&|\Z)")
_SECRET = re.compile(
    r"([?&][\w.-]{0,40}?(?:sig|token|key|secret|credential|passw|auth)[\w.-]{0,40}=)"
    r"""[^\s&"<>]*[^\s&"'<>.,:;)\]}\\]""",
    re.IGNORECASE,
)

DICOM_ENDINGS = (".dcm", ".dicom", ".ima")
"""The endings of files that are often named after a patient, and so are not named in messages."""
_USUAL_ENDING = r"\.(dcm|dicom|ima|png|jpe?g|tiff?|bmp|gif|pdf|txt|csv|xlsx|xml|json|zip)"
_EXPORT = re.compile(r"(dicom:series-[0-9a-f]{16}):[\w.:-]*")
"""What follows a series' pseudonym in ``ph.dicom_series`` spells the path of the export."""


def redacted(text: str) -> str:
    """Hide the user of each URL in a text, and every value in its query but a short number.

    Whatever shortens a text calls this first, as half a URL may not be recognized.

    >>> redacted("at https://me:pw@host/a?size=2&se=2030-01&sig=f00: status 403")
    'at https://***@host/a?size=2&se=***&sig=***: status 403'
    """
    if "dicom:" in text:
        text = _EXPORT.sub(r"\1:***", text)
    if ":/" in text or ":\\" in text:
        text = _QUERY.sub(
            lambda url: url[1] + _VALUE.sub("***", url[2]), _USER.sub(r"\1***@", text)
        )
    return _SECRET.sub(r"\1***", text) if "=" in text else text


class Brief(reprlib.Repr):
    """A ``repr`` of bounded size, without credentials."""

    def repr_str(self, x: str, level: int) -> str:
        return super().repr_str(redacted(x), level)

    def repr_instance(self, x: Any, level: int) -> str:
        try:
            text = redacted(repr(x))
        except Exception:
            return super().repr_instance(x, level)
        head = (self.maxother - 3) // 2
        tail = self.maxother - 3 - head
        return text if len(text) <= self.maxother else f"{text[:head]}...{text[-tail:]}"


_brief = Brief()
_brief.maxstring = _brief.maxother = 70

# Control codes and the marks that reorder a line. Joiners stay: some scripts are spelled with them.
_UNSAFE = [*range(32), *range(127, 160), *range(0x2028, 0x202F), *range(0x2066, 0x206A)]
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in [*_UNSAFE, *range(0xD800, 0xE000)]}


def printable(text: object) -> str:
    r"""Spell out whatever would act on a terminal, and hide credentials.

    >>> printable("a\x1b[2Jb")
    'a\\x1b[2Jb'
    """
    spelled = redacted(str(text))
    return spelled if spelled.isprintable() else spelled.translate(_ESCAPES)


def show(value: object) -> str:
    """Render a value briefly for a message, with text in double quotes."""
    if isinstance(value, str):
        start = redacted(value[:2000])
        return '"' + printable(start[:200]) + "..." * (len(start) > 200 or len(value) > 2000) + '"'
    return printable(_brief.repr(value))


def described(error: BaseException) -> str:
    """Return an exception's type and the start of its message."""
    return printable(f"{type(error).__name__}: {error}")[:300]


def listing(values: Iterable[object], most: int = 20) -> str:
    """List the first few values for a message, and say how many more there are."""
    items = list(values)
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return (", ".join(map(show, items[:most])) or "none") + more


def has_dicom(names: Iterable[str]) -> bool:
    """Return whether any of some files has an ending of DICOM's."""
    return any(name.lower().endswith(DICOM_ENDINGS) for name in names)


def file_listing(names: Iterable[str], among: Collection[str], private: bool = False) -> str:
    """List a few of the files ``among`` which they lie. Beside DICOM, they go by number and ending.

    >>> file_listing(["roe.png"], ["roe.png", "doe.dcm"])
    "file 2 (.png) of 2, in the order of their paths, which may hold patients' names"
    """
    names = list(names)
    if not private and not has_dicom(among):
        return listing(names, 3)
    order, each = sorted(among), []
    for name in names[:3]:
        ending = os.path.splitext(name)[1]
        known = re.fullmatch(_USUAL_ENDING, ending.lower())
        each.append(f"file {order.index(name) + 1:,}" + f" ({ending})" * bool(known))
    more = f" and {len(names) - 3:,} more" * (len(names) > 3)
    return (
        f"{', '.join(each)}{more} of {len(order):,}, in the order of their paths, which may hold "
        "patients' names"
    )


def count(number: int, noun: str) -> str:
    """Write a number with its noun, in the singular or the plural.

    >>> count(1, "row"), count(1200, "row")
    ('1 row', '1,200 rows')
    """
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def byte_size(size: float) -> str:
    """Write a number of bytes in decimal units.

    >>> byte_size(13_800_000)
    '13.8 MB'
    """
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"
