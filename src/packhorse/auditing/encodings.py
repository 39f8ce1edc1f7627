"""Checks for text that was decoded wrongly, or typed for a font that fakes a script."""

from collections.abc import Iterator, Sequence
from string import ascii_letters

import numpy as np

from packhorse.auditing.findings import Finding, Severity
from packhorse.auditing.text_sample import TextSample
from packhorse.messages import count, show
from packhorse.util.arrays import Array

_LOST = r"\x{FFFD}|\?{3,} \?{3,} \?{2,}"
_ACCENTS = r"[\x{C0}-\x{FF}]{5,}"
"""A run that no language has. Arabic or Russian of one byte a letter, read as Latin-1, is all such."""
_SHAPES = r"[\x{FB50}-\x{FD3D}\x{FE70}-\x{FEFC}]{2,}"
_STRAY = r"(^|\s)[\x{93F}\x{9BF}\x{9C7}\x{9C8}][\p{Bengali}\p{Devanagari}]"
"""A vowel sign before its letter, where it is drawn and must not be stored."""
_PRIVATE = r"\p{Co}{3,}"
_SUSPECT = r"[\x{C2}-\x{F4}√‚][^\x00-\x7F]|Ã |[РС][\x{80}-\x{BF}\x{402}-\x{40F}\x{452}-\x{45F}]"
"""How the first bytes of UTF-8 look in Latin-1, in Mac Roman and in Windows-1251."""
_BIJOY = r"[†‡‰ˆ][A-Za-z]"


def _mojibake(sample: TextSample) -> Array:
    """Return a mask of the texts that ftfy shows to be UTF-8 that was read as something else."""
    found = sample.having(_SUSPECT, sample.non_ascii).copy()
    if not found.any():
        return found
    import ftfy

    texts = [sample.strings[number] for number in np.flatnonzero(found).tolist()]
    found[found] = [ftfy.fix_encoding(text) != text for text in texts]
    return found


def _severity(sample: TextSample, at: Array) -> Severity:
    return "serious" if 20 * len(at) > len(sample.rows) else "warning"


def check_decoding(samples: Sequence[TextSample]) -> Iterator[Finding]:
    """Yield findings of texts that were at some time decoded with a wrong encoding."""
    for sample in samples:
        if len(at := np.flatnonzero(_mojibake(sample) | sample.having(f"{_LOST}|{_ACCENTS}"))):
            yield sample.finding(
                "garbled",
                _severity(sample, at),
                f"{count(len(at), 'row')} of column {show(sample.column)}: decoded with a wrong "
                "encoding at some time.",
                "Read the original file with its encoding=. Failing that, ftfy.fix_encoding mends "
                "most, though not what has become U+FFFD or question marks.",
                at,
                rf"{_LOST}|[\x{{C2}}-\x{{F4}}][^\x00-\x7F]",
            )


def _in_legacy_font(sample: TextSample) -> Array:
    """Return a mask of the texts in Latin letters that a legacy font would draw as an Indic script.

    Bijoy puts Bangla's commonest vowel signs on v and w, and Kruti Dev puts Hindi's on k.
    """
    letters, vowels, vw, k = map(sample.count_ascii, (ascii_letters, "aeiouAEIOU", "vw", "k"))
    dense = (vw > 0.13 * letters) | (k > 0.17 * letters)
    # Words that no one could say, which have capitals within them.
    odd = sample.having(r"[a-z][A-Z]|[A-Z]k", dense & (vowels < 0.3 * letters))
    daggers = sample.count(_BIJOY, sample.non_ascii)
    words = sample.count(r"\S*[A-Za-z]\S*", odd | (daggers >= 2))
    prose = (words >= 4) & (letters >= 15) & (letters < 10 * words)
    return np.asarray(prose & (odd | ((daggers >= 2) & (10 * daggers > words))))


def check_fonts(samples: Sequence[TextSample]) -> Iterator[Finding]:
    """Yield findings of shapes stored in place of letters, as by old fonts and copying from a PDF."""
    for sample in samples:
        pattern = f"{_SHAPES}|{_STRAY}|{_PRIVATE}"
        if len(
            at := np.flatnonzero(_in_legacy_font(sample) | sample.having(pattern, sample.non_ascii))
        ):
            yield sample.finding(
                "legacy-font",
                _severity(sample, at),
                f"{count(len(at), 'row')} of column {show(sample.column)}: typed for a font such as "
                "Bijoy or Kruti Dev, or stored as shapes and not as letters.",
                "Convert them to Unicode with a converter for that font, or leave them out. Arabic "
                'shapes become letters with ph.normalize(text, form="NFKC").',
                at,
                pattern,
            )


CHECKS = (check_decoding, check_fonts)
