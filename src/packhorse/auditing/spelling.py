"""Checks for one thing that is written in two ways, so that a model has to learn it twice.

Each check takes the samples of one column in all splits, since the two ways may be one in each.
"""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.auditing.findings import Finding
from packhorse.auditing.text_sample import TextSample
from packhorse.messages import count, show

_INDIC = r"[\p{Bengali}\p{Devanagari}\p{Gurmukhi}\p{Oriya}]"
_CJK = r"[\p{Han}\p{Hiragana}\p{Katakana}]"
_ARABIC = r"[\x{621}-\x{64A}\x{671}-\x{6D3}]"
_MARKS = (
    (_INDIC + " ?", ("।", "৷", "|", ".")),
    (_ARABIC + " ?", ("؟", "?")),
    (_ARABIC + " ?", ("،", ",")),
    (_ARABIC + " ?", ("؛", ";")),
    (_ARABIC + " ?", ("۔", ".")),
    (_CJK, ("。", "．", ".")),
    (_CJK, ("，", ",")),
)
"""What a mark must follow, and the marks that do one job there."""
_LETTERS = (("\u064a", "\u06cc"), ("\u0643", "\u06a9"))

_ENGLISH = "the of and to in is a that for it was with on as are be by this from at or an not you i"
_ROMANIZED = {
    "Bengali": "ami amar amra tumi tomar apni apnar ebong kintu khub bhalo valo ache achi nei hobe hoy "
    "kore korte korbo theke jonno ekta kemon keno kothay onek shob ekhon aaj chilo tara oi ei na",
    "Devanagari": "hai hain nahi nahin aur kya mein mujhe bahut tha thi kaise kyun yeh woh hum tum "
    "aap ka ki ke ko se bhi lekin accha",
    "Arabic": "kheili khoob khub hast nist baraye mikonam mishe chetori salam ast az dar va ra ke "
    "ana enta mesh msh kteer habibi shu leh fi ala hai hain nahi aur kya mein",
    "Cyrillic": "chto eto kak ochen privet spasibo tozhe bylo net ya ne da je su nije sam koji",
    "Greek": "kai einai den gia tha apo poly pou sto sthn",
}
"""Common words of the languages of each script, as people type them in Latin letters."""


def _rows(at: np.ndarray) -> str:
    return count(len(at), "row")


def check_unicode_forms(samples: Sequence[TextSample]) -> Iterator[Finding]:
    """Yield findings of words that look the same and have other code points."""
    gap = r"[^\pL\pM\x{200C}\x{200D}]+"
    pieces = [pc.split_pattern_regex(each.texts.filter(each.non_ascii), gap) for each in samples]
    counted = pc.value_counts(pa.concat_arrays([each.flatten() for each in pieces]))
    counted = counted.filter(pc.invert(pc.string_is_ascii(counted.field("values"))))
    forms: dict[str, Counter[str]] = defaultdict(Counter)
    for word, times in zip(*(each.to_pylist() for each in counted.flatten()), strict=True):
        forms[unicodedata.normalize("NFC", word)][word] = times
    rarer = [word for each in forms.values() for word, _ in each.most_common()[1:]]
    for sample, words in zip(samples, pieces, strict=True):
        odd = pc.is_in(words.flatten(), pa.array(rarer, pa.large_string()))
        at = np.flatnonzero(sample.non_ascii)[np.unique(pc.list_parent_indices(words).filter(odd))]
        if len(at):
            found = Counter(words.flatten().filter(odd).to_pylist())
            word = found.most_common(1)[0][0]
            usual = forms[unicodedata.normalize("NFC", word)].most_common(1)[0][0]
            yield sample.finding(
                "unicode-forms",
                "warning",
                f"{count(len(found), 'word')} in {_rows(at)} of column {show(sample.column)}: spelled "
                f"elsewhere with other code points. {show(word)} has {_extra_code_points(word, usual)} "
                f"here, and {_extra_code_points(usual, word)} there.",
                "Each spelling gets other ids. Map the texts through ph.normalize, for training and "
                "for inference; ph.Vocab does so itself.",
                at,
                "|".join(f"\\Q{each}\\E" for each, _ in found.most_common(200)),
            )


def _extra_code_points(word: str, other: str) -> str:
    """List the code points that a word has and another spelling of it lacks."""
    extra = [c for c in word if word.count(c) > other.count(c)] or list(word)
    return " ".join(f"U+{ord(c):04X}" for c in dict.fromkeys(extra))


def _rarer_ways(
    samples: Sequence[TextSample], ways: dict[str, str]
) -> Iterator[tuple[TextSample, np.ndarray, str, str]]:
    """Yield each sample that uses any but the commonest of some ways to write one thing.

    With it come the texts that do, a phrase that counts each way, and a pattern for the rarer ways.
    """
    if sum(any(each.having(way).any() for each in samples) for way in ways.values()) < 2:
        return
    counts = {name: [each.count(pattern) for each in samples] for name, pattern in ways.items()}
    totals = Counter({name: int(sum(map(np.sum, found))) for name, found in counts.items()})
    used = (+totals).most_common()
    usage = ", ".join(f"{name} {count(times, 'time')}" for name, times in used)
    usage += " in all splits" * (len(samples) > 1)
    for number, sample in enumerate(samples):
        if len(at := np.flatnonzero(sum(counts[name][number] for name, _ in used[1:]))):
            yield sample, at, usage, "|".join(ways[name] for name, _ in used[1:])


def check_digits(samples: Sequence[TextSample]) -> Iterator[Finding]:
    """Yield findings of digits of more than one script."""
    zeros = {48}
    for each in samples:
        texts = each.texts.filter(each.non_ascii)
        others = pc.replace_substring_regex(texts, r"[\P{Nd}0-9]+", "").to_pylist()
        zeros |= {ord(c) - int(c) for c in set("".join(others)) if c.isdecimal()}
    ways = {f"{chr(zero)} to {chr(zero + 9)}": f"[{chr(zero)}-{chr(zero + 9)}]" for zero in zeros}
    for sample, at, usage, pattern in _rarer_ways(samples, dict(sorted(ways.items()))):
        yield sample.finding(
            "mixed-digits",
            "warning",
            f"Column {show(sample.column)} mixes digits: {usage}. The rarer are in {_rows(at)}.",
            "Make them one with ph.normalize(text, digits=True), or ph.Vocab.fit(data, digits=True).",
            at,
            pattern,
        )


def check_letters(samples: Sequence[TextSample]) -> Iterator[Finding]:
    """Yield findings of both Arabic and Persian yeh and kaf, which look the same within a word."""
    arabic, persian = ("[" + "".join(each) + "]" for each in zip(*_LETTERS, strict=True))
    ways = {"Arabic (U+064A, U+0643)": arabic, "Persian (U+06CC, U+06A9)": persian}
    for sample, at, usage, pattern in _rarer_ways(samples, ways):
        to = "True" if usage.startswith("Persian") else '"arabic"'
        yield sample.finding(
            "mixed-letters",
            "warning",
            f"Column {show(sample.column)} has two forms of yeh and kaf: {usage}. The rarer is in "
            f"{_rows(at)}.",
            f"If it is one language, make them one with ph.normalize(text, yeh_kaf={to}).",
            at,
            pattern,
        )


def check_marks(samples: Sequence[TextSample]) -> Iterator[Finding]:
    """Yield findings of two punctuation marks for one job.

    A full stop counts only at a text's end, since elsewhere it may abbreviate.
    """
    used = {
        before: any(each.having(before, each.non_ascii).any() for each in samples)
        for before in dict(_MARKS)
    }
    for before, rivals in _MARKS:
        ways = {show(m): before + re.escape(m) + (r"\s*$" if m == "." else "") for m in rivals}
        for sample, at, usage, pattern in _rarer_ways(samples, ways) if used[before] else ():
            yield sample.finding(
                "mixed-marks",
                "note",
                f"Column {show(sample.column)} has several marks for one job: {usage}. The rarer are "
                f"in {_rows(at)}.",
                "Replace them by one in a .map(), or the model can tell sources apart by their marks.",
                at,
                pattern,
            )


def check_scripts(samples: Sequence[TextSample]) -> Iterator[Finding]:
    """Yield findings of rows in Latin letters whose language is elsewhere in its own script."""

    def any_of(words: str) -> str:
        return rf"(?i)\b({words.replace(' ', '|')})\b"

    latin: list[np.ndarray] = []
    for script, words in _ROMANIZED.items():
        if not any(each.having(rf"\p{{{script}}}", each.non_ascii).any() for each in samples):
            continue
        word = rf"\p{{{script}}}[\p{{{script}}}\pM]*"
        in_script = [each.count(word, each.non_ascii) for each in samples]
        latin = latin or [each.count(r"\p{Latin}+") for each in samples]
        native = sum(
            int((script_words > latin_words).sum())
            for script_words, latin_words in zip(in_script, latin, strict=True)
        )
        mostly = 2 * native > sum(map(len, latin))
        for sample, script_words, latin_words in (
            zip(samples, in_script, latin, strict=True) if native else ()
        ):
            roman = latin_words > 4 * script_words
            typical, english = (sample.count(any_of(each), roman) for each in (words, _ENGLISH))
            certain = (typical >= 2) & (typical > english) & (5 * typical >= latin_words)
            likely = mostly & (latin_words >= 5) & (english == 0)
            if len(at := np.flatnonzero(roman & (certain | likely))):
                yield sample.finding(
                    "two-scripts",
                    "warning",
                    f"{_rows(at)} of column {show(sample.column)}: in Latin letters, but not English, "
                    f"beside {count(native, 'row')} in the {script} script.",
                    "One language in two scripts shares no tokens. Transliterate those rows, or keep "
                    "enough of both in every split.",
                    at,
                )


CHECKS = (check_unicode_forms, check_digits, check_letters, check_marks, check_scripts)
