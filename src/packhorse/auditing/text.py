"""Checks of how text is written. They look at a sample, and at the beginning of a long text."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from packhorse.auditing import encodings, spelling
from packhorse.auditing.audited_columns import AuditedColumns
from packhorse.auditing.findings import Finding
from packhorse.auditing.splits import Split
from packhorse.auditing.text_sample import TextSample, sample_texts
from packhorse.fitted.vocab import Vocab
from packhorse.messages import listing, show
from packhorse.text.normalize import Normalizer
from packhorse.text.words import words_of

_MOST_UNKNOWN = 0.2
_LEAST_WORDS = 200


@dataclass
class TextResults:
    """What the checks of text give: findings, each split's share of unknown words, and limits."""

    findings: list[Finding] = field(default_factory=list)
    unknown_rates: dict[str, float] = field(default_factory=dict)
    limits: list[str] = field(default_factory=list)


def check_texts(
    columns: Sequence[tuple[Split, AuditedColumns]], training: Split, vocab: Vocab | None, most: int
) -> TextResults:
    """Run every check of text on up to ``most`` rows of each split's columns of text."""
    samples = [
        sample_texts(split, name, most)
        for split, audited in columns
        for name in (*audited.texts, *audited.chats, *audited.short)
    ]
    short = {name for _, audited in columns for name in audited.short}
    results = TextResults()
    for name in dict.fromkeys(each.column for each in samples):
        selected = [each for each in samples if each.column == name]
        for finder in (*spelling.CHECKS, *encodings.CHECKS):
            results.findings += finder(selected)
    _unknown_words([each for each in samples if each.column not in short], training, vocab, results)
    for each in samples:
        if each.sampled:
            results.limits.append(
                f"Spelling and unknown words in {show(each.split.name)} are from a sample: "
                f"{each.sampled}."
            )
    return results


def _unknown_words(
    samples: list[TextSample], training: Split, vocab: Vocab | None, out: TextResults
) -> None:
    """Add each split's share of unknown words to ``out``, with a finding where it is too high.

    Without a vocabulary, the words seen once in training foretell how many will be new.
    """
    normalizer = Normalizer() if vocab is None else vocab._normalizer
    cut = [(each, *words_of(each.texts, normalizer)) for each in samples]
    trained = [words for each, words, _ in cut if each.split is training]
    if vocab is not None:
        known, most = pa.array(vocab.tokens, pa.large_string()), _MOST_UNKNOWN
    elif sum(map(len, trained)):
        counts = pc.value_counts(pa.concat_arrays(trained))
        known, times = counts.field("values"), counts.field("counts").to_numpy()
        most = 0.1 + 2 * float((times == 1).sum() / times.sum())
    else:
        return
    for split in dict.fromkeys(each.split for each in samples):
        selected = [found for found in cut if found[0].split is split]
        if vocab is None and split is training:
            continue
        gaps = [~np.asarray(pc.is_in(words, known)) for _, words, _ in selected]
        total, unknown = sum(map(len, gaps)), sum(map(np.count_nonzero, gaps))
        rate = out.unknown_rates[split.name] = int(unknown) / max(1, total)
        if rate <= most or total < _LEAST_WORDS:
            continue
        at = int(np.argmax(list(map(np.count_nonzero, gaps))))
        (sample, words, lengths), gap = selected[at], gaps[at]
        each = np.bincount(np.repeat(np.arange(len(lengths)), lengths)[gap], minlength=len(lengths))
        commonest = [word for word, _ in Counter(words.filter(gap).to_pylist()).most_common(5)]
        whose = f"in {show(training.name)}" if vocab is None else "in the vocabulary"
        finding = sample.finding(
            "unknown-words",
            "warning",
            f"{rate:.0%} of the words of {show(split.name)} are not {whose}, such as "
            f"{listing(commonest)}.",
            "Check that it has the same language and spelling. Otherwise lower min_freq=, pass options "
            "of ph.normalize to ph.Vocab.fit, or use a tokenizer of subwords.",
            np.argsort(-each / np.maximum(1, lengths), kind="stable")[: np.count_nonzero(each)],
        )
        out.findings.append(finding)
