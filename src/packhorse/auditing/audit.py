"""``ph.audit``, which reads each split once and then runs every check on what it has kept."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from packhorse.api.cleaning import checked_similarity
from packhorse.api.dataset import Dataset, Stream
from packhorse.auditing import text
from packhorse.auditing.audited_columns import AuditedColumns, align_columns, choose_columns
from packhorse.auditing.classes import ClassCounts, check_evaluation
from packhorse.auditing.containment import plan_search
from packhorse.auditing.findings import EXAMPLES, Audit, Finding, Summary
from packhorse.auditing.profile import SplitProfile
from packhorse.auditing.repeats import RepeatedRows, describe_near_sample
from packhorse.auditing.splits import Split, mark_evaluated, named_splits
from packhorse.auditing.tokens import limit_of
from packhorse.auditing.unreadable import retry_without_faults
from packhorse.errors import PipelineError
from packhorse.fitted.vocab import Vocab
from packhorse.messages import count, listing, show
from packhorse.pipeline import Pipeline
from packhorse.util import checks
from packhorse.util.arrays import TOKENS

_NEAR = 0.7


def audit(
    data: Dataset | Stream | Mapping[str, Dataset | Stream],
    *,
    column: str | Iterable[str] | None = None,
    label: str | None = None,
    group: str | None = None,
    tokenizer: Any = None,
    max_length: int | None = None,
    vocab: Vocab | None = None,
    near: float | None = _NEAR,
    sample: int = 200_000,
) -> Audit:
    """Find what is wrong with a dataset or its splits, such as leaks, copies and garbled text.

    Splits are compared by the columns that they share. If they share none, each text of a later
    split is still looked for within the earlier ones.

    Each split is read once, and about 100 bytes a row are kept; no value is. Near-duplicates take
    250 bytes more for each sampled row, and the search for contained texts 160 for each text of a
    later split. If a row can't be read, the audit begins again with a pass that finds all such
    rows. A fault in every row is raised instead.

    Rows are compared by 64-bit hashes, as they are and after normalizing. That is NFKD, without
    invisible marks and with runs of white space made one; case counts. Rows are checked as they are
    beneath any random map. A Dataset's images are checked as they are before the crops, resizes and
    normalising that follow its last map or cache.

    Args:
        data: A Dataset or a Stream, or splits by name with the training split first. Splits named
            like `val`, `dev` or `test` are taken to be for evaluation; if none is, all but the
            first are. A pipeline's order, maps and batches are checked too.
        column: The column, or several, by which rows are compared and whose text is checked. The
            default is those of `text`, `input_ids`, `messages`, `conversations`, images and sound;
            or else the long texts; or else all but the label, the group and ids.
        label: The column of classes. The default is that of `.batch(labels=)` or of class folders;
            or else `label`, `class`, `category`, `topic`, `target`, `sentiment`, `intent` or `y`.
        group: A column whose values must not be in two splits. The default is that of scans; or
            else `patient`, `subject`, `user`, `speaker`, `customer`, `author` or `group`, also with
            `_id`.
        tokenizer: Checks the text as tokens too. A pipeline's own ids are checked without it.
        max_length: The most tokens that a row may have, by default the pipeline's limit.
        vocab: Says which words are unknown. The default is the words of the training split.
        near: The similarity from which texts are near-duplicates, or None for no such check. It is
            estimated to about ±0.04, by MinHash over runs of five folded characters, from the first
            20,000 characters of texts that have at least 30.
        sample: How many evenly spaced rows of each split are searched for near-duplicates.
            Spelling, encodings and unknown words are checked in a tenth as many. Of a stream, only
            the first `sample` rows are read, and they are kept in the cache meanwhile.

    Example:
        >>> import packhorse as ph
        >>> train, test = ph.from_dict({"text": ["a b", "c"]}), ph.from_dict({"text": ["d", " a  b"]})
        >>> ph.audit({"train": train, "test": test}).leaks
        [Leak(split='test', row=1, earlier_split='train', earlier_row=0, kind='normalized')]
    """
    columns = None if column is None else checks.names("column", column)
    limit = None if max_length is None else checks.whole("max_length", max_length)
    sample = checks.whole("sample", sample, least=10)
    near = checked_similarity(near)
    named = named_splits(data)

    def work(skip_faults: bool) -> Audit:
        splits = [Split(n, each, sample, skip_faults=skip_faults) for n, each in named.items()]
        mark_evaluated(splits)
        return audit_splits(splits, columns, label, group, tokenizer, limit, sample, vocab, near)

    return retry_without_faults(work)


def audit_splits(
    splits: list[Split],
    columns: list[str] | None,
    label: str | None,
    group: str | None,
    tokenizer: Any,
    limit: int | None,
    sample: int,
    vocab: Vocab | None = None,
    near: float | None = _NEAR,
) -> Audit:
    """Audit splits that are ready to be read, with arguments that have been checked."""
    chosen = [
        choose_columns(each, columns, label, group) if len(each) else AuditedColumns()
        for each in splits
    ]
    near_rows = 0 if near is None else sample
    chosen = align_columns(chosen)
    # From the last to the first, so that each is searched for the texts of the later ones.
    backwards = reversed(list(zip(splits, chosen, plan_search(splits, chosen), strict=True)))
    profiles = [
        SplitProfile(split, audited, near_rows, limit or limit_of(split.pipeline), contained)
        for split, audited, contained in backwards
    ][::-1]
    known = {name for each in profiles for name in each.columns.types}
    for name in filter(None, (label, group)):
        checks.has_column(name, sorted(known))
    if tokenizer is not None:
        profiles = [_with_tokens(each, tokenizer, limit) for each in profiles]
    if limit is not None and known and all(each.tokens.lengths is None for each in profiles):
        raise PipelineError(
            "max_length= counts tokens, and the data has none. Pass tokenizer= too."
        )

    repeats, classes = RepeatedRows(profiles, near or 0), list(map(ClassCounts, profiles))
    training = next((each for each in classes if not each.split.evaluated), classes[0])
    findings = [_unreadable_finding(split) for split in splits if split.unreadable]
    findings += [*repeats.findings, *_not_compared(profiles, group)]
    for profile, found in zip(profiles, classes, strict=True):
        split = profile.split
        findings += [*found.findings(training), *profile.columns.findings(split)]
        findings += [*_no_rows_findings(split), *check_evaluation(split)]
        findings += profile.tokens.findings(profile.tokenized or split)
    summaries = {
        each.split.name: _summary(each, found)
        for each, found in zip(profiles, classes, strict=True)
    }

    spelling = text.check_texts(
        [(each.split, each.audited) for each in profiles],
        training.split,
        vocab or (tokenizer if isinstance(tokenizer, Vocab) else None),
        sample // 10,
    )
    for name, rate in spelling.unknown_rates.items():
        summaries[name].unknown_rate = rate
    return Audit(
        [*findings, *spelling.findings],
        summaries,
        [*_limits(profiles), *spelling.limits],
        repeats.leaks,
        repeats.near_leaks,
        repeats.group_leaks,
        [each for split in splits for each in split.unreadable],
    )


def _limits(profiles: list[SplitProfile]) -> Iterator[str]:
    """Yield a sentence for each thing that was looked at only in part, or not at all."""
    for profile in profiles:
        split, audited, name = profile.split, profile.audited, show(profile.split.name)
        if split.sampled:
            yield f"Of {name}, only {split.sampled} were read."
        if not split.repeatable and not profile.of_scan_pieces:
            yield (
                f"The rows of {name} differ each time that they are made, so copies of them can't be "
                "found. Audit the data without its augmentation too."
            )
        if TOKENS in profile.columns.types and not (audited.texts or audited.chats):
            yield (
                f"{name} has token ids and no text, so its spelling and its near-duplicates were not "
                "checked. Audit it as it is before tokenizing too."
            )
    if sampled := describe_near_sample(profiles):
        yield f"Near-duplicates were looked for in a sample: {sampled}."


def _not_compared(profiles: list[SplitProfile], group: str | None) -> Iterator[Finding]:
    """Yield a warning for each split in which a leak could not be seen."""
    first, *later = [each for each in profiles if len(each.split)] or profiles[:1]
    for profile in later:
        name, earlier = show(profile.split.name), show(first.split.name)
        if profile.audited.compared != first.audited.compared:
            yield profile.split.finding(
                "not-compared",
                "warning",
                f"Leaks into {name} can't be found: its rows have "
                f"{listing(profile.audited.compared, 6)}, and those of {earlier} have "
                f"{listing(first.audited.compared, 6)}.",
                "Give both in the same form, and name the column with column=.",
                profile.split.all_rows,
                shown=[0],
            )
    for profile in [first, *later] if group is not None else ():
        if profile.audited.group is None:
            yield profile.split.finding(
                "not-compared",
                "warning",
                f"{show(profile.split.name)} has no column {show(group)}, so its groups are not known.",
                "Give every split that column.",
                profile.split.all_rows,
                shown=[0],
            )


def _with_tokens(profile: SplitProfile, tokenizer: Any, limit: int | None) -> SplitProfile:
    """Tokenize a split's text, and return its profile with the counts of those tokens."""
    texts, split = profile.audited.texts, profile.split
    if len(split):
        if len(texts) != 1 and "text" not in texts:
            raise PipelineError("tokenizer= needs one column of text. Name it with column=.")
        column = "text" if "text" in texts else texts[0]
        rows = Dataset(Pipeline(split.source)).select_columns([column])
        rows = rows.tokenize(tokenizer, column=column, special_tokens=False)
        tokenized = Split(split.name, rows, len(split), split.chosen)
        tokenized.sampled = split.sampled
        profile.tokens = SplitProfile(tokenized, AuditedColumns(), 0, limit).tokens
        profile.tokenized = tokenized
    return profile


def _unreadable_finding(split: Split) -> Finding:
    # All slices of a broken scan have one cause.
    causes = {each.text: each for each in split.unreadable[::-1]}
    examples = sorted(causes.values(), key=lambda each: each.row)
    found = split.finding(
        "unreadable",
        "serious",
        f"{count(len(split.unreadable), 'row')} of {show(split.name)} can't be read. The other "
        "checks are of the rest.",
        'A loader would stop there. Mend or remove the files, or pass on_error="skip" to the Loader. '
        ".unreadable lists them all.",
        [],
        examples=tuple(examples[:EXAMPLES]),
    )
    rows = np.array([each.row for each in split.unreadable], np.int64)
    return replace(found, count=len(rows), rows=rows)


def _no_rows_findings(split: Split) -> list[Finding]:
    if len(split) or split.unreadable:
        return []
    message = f"{show(split.name)} has no rows."
    remedy = "Check its share of the split, and any .filter() above it."
    return [split.finding("no-rows", "serious", message, remedy, [])]


def _summary(profile: SplitProfile, classes: ClassCounts) -> Summary:
    counts, lengths = profile.columns, profile.tokens.lengths
    return Summary(
        rows=len(profile.split),
        columns={name: kind.replace("large_", "") for name, kind in counts.types.items()},
        missing={name: each.count for name, each in counts.missing.items() if each.count},
        compared=[] if profile.of_scan_pieces else profile.audited.compared,
        texts=profile.audited.texts,
        label=profile.audited.label,
        classes=classes.sizes,
        tokens=None if lengths is None else int(lengths.sum()),
        lengths=profile.tokens.percentiles(),
    )
