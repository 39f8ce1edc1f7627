"""``ph.audit``: one pass over each split, and then every check."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

from packhorse.api.dataset import Dataset, Stream
from packhorse.auditing import text
from packhorse.auditing.classes import Classes, of_evaluation
from packhorse.auditing.findings import EXAMPLES, Audit, Finding, Summary
from packhorse.auditing.repeats import Repeats, near_sample
from packhorse.auditing.roles import AuditedColumns, aligned, choose_columns
from packhorse.auditing.splits import Split, mark_evaluated, named_splits
from packhorse.auditing.survey import Survey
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
    """Find what is wrong with a dataset, or with its splits, given with the training split first.

    Rows are compared by ``column``, one or several. It is guessed unless it is given, and so are the
    ``label`` and the ``group``. With a ``tokenizer``, text is also checked as tokens, of which a row
    may have ``max_length``. Unknown words are those not in ``vocab``, or else not in training.

    Texts are near-duplicates from a similarity of ``near``; None leaves that check out. It looks at up
    to ``sample`` rows of each split, the checks of spelling at a tenth as many, and all others at
    every row. Of a stream, only the first ``sample`` rows are read.

    >>> import packhorse as ph
    >>> train, test = ph.from_dict({"text": ["a b", "c"]}), ph.from_dict({"text": ["d", " a  b"]})
    >>> ph.audit({"train": train, "test": test}).leaks
    [Leak(split='test', row=1, earlier_split='train', earlier_row=0, kind='normalized')]
    """
    columns = None if column is None else checks.names("column", column)
    limit = None if max_length is None else checks.whole("max_length", max_length)
    sample = checks.whole("sample", sample, least=10)
    if near is not None and not (isinstance(near, Real) and 0.5 <= near <= 1):
        raise PipelineError(f"near must be from 0.5 to 1, or None, found {show(near)}.")
    named = named_splits(data)

    def work(sift: bool) -> Audit:
        splits = mark_evaluated([Split(n, each, sample, sift=sift) for n, each in named.items()])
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
    """The same, with arguments that have been checked."""
    own = [
        choose_columns(each, columns, label, group) if len(each) else AuditedColumns()
        for each in splits
    ]
    surveys = [
        Survey(split, roles, 0 if near is None else sample, limit or limit_of(split.pipeline))
        for split, roles in zip(splits, aligned(own), strict=True)
    ]
    known = {name for each in surveys for name in each.columns.types}
    for name in filter(None, (label, group)):
        checks.has_column(name, sorted(known))
    if tokenizer is not None:
        surveys = [_with_tokens(each, tokenizer, limit) for each in surveys]
    if limit is not None and known and all(each.tokens.lengths is None for each in surveys):
        raise PipelineError(
            "max_length= counts tokens, and the data has none. Pass tokenizer= too."
        )

    repeats, classes = Repeats(surveys, near or 0), list(map(Classes, surveys))
    training = next((each for each in classes if not each.split.evaluated), classes[0])
    findings = [_of_unreadable(split) for split in splits if split.unreadable]
    findings += [*repeats.findings, *_not_compared(surveys, group)]
    for survey, found in zip(surveys, classes, strict=True):
        split = survey.split
        findings += [*found.findings(training), *survey.columns.findings(split), *_of_none(split)]
        findings += [*of_evaluation(split), *survey.tokens.findings(survey.tokenized or split)]
    summaries = {
        each.split.name: _summary(each, found) for each, found in zip(surveys, classes, strict=True)
    }

    spelling = text.check(
        [(each.split, each.roles) for each in surveys],
        training.split,
        vocab or (tokenizer if isinstance(tokenizer, Vocab) else None),
        sample // 10,
    )
    for name, rate in spelling.unknown_rates.items():
        summaries[name].unknown_rate = rate
    return Audit(
        [*findings, *spelling.findings],
        summaries,
        [*_limits(surveys), *spelling.limits],
        repeats.leaks,
        repeats.near_leaks,
        repeats.group_leaks,
        [each for split in splits for each in split.unreadable],
    )


def _limits(surveys: list[Survey]) -> Iterator[str]:
    """What was looked at only in part, or not at all."""
    for survey in surveys:
        split, roles, name = survey.split, survey.roles, show(survey.split.name)
        if split.sampled:
            yield f"Of {name}, only {split.sampled} were read."
        if not split.steady and not survey.cut:
            yield (
                f"The rows of {name} differ each time that they are made, so copies of them can't be "
                "found. Audit the data without its augmentation too."
            )
        if TOKENS in survey.columns.types and not (roles.texts or roles.chats):
            yield (
                f"{name} has token ids and no text, so its spelling and its near-duplicates were not "
                "checked. Audit it as it is before tokenizing too."
            )
    if said := near_sample(surveys):
        yield f"Near-duplicates were looked for in a sample: {said}."


def _not_compared(surveys: list[Survey], group: str | None) -> Iterator[Finding]:
    """The splits in which a leak can't be seen."""
    first, *later = [each for each in surveys if len(each.split)] or surveys[:1]
    for survey in later:
        name, earlier = show(survey.split.name), show(first.split.name)
        if survey.roles.compared != first.roles.compared:
            yield survey.split.finding(
                "not-compared",
                "warning",
                f"Leaks into {name} can't be found: its rows have {listing(survey.roles.compared, 6)}, "
                f"and those of {earlier} have {listing(first.roles.compared, 6)}.",
                "Give both in the same form, and name the column with column=.",
                [0],
                count=len(survey.split),
            )
    for survey in [first, *later] if group is not None else ():
        if survey.roles.group is None:
            yield survey.split.finding(
                "not-compared",
                "warning",
                f"{show(survey.split.name)} has no column {show(group)}, so its groups are not known.",
                "Give every split that column.",
                [0],
                count=len(survey.split),
            )


def _with_tokens(survey: Survey, tokenizer: Any, limit: int | None) -> Survey:
    """The survey with the counts of its text's tokens."""
    texts, split = survey.roles.texts, survey.split
    if len(split):
        if len(texts) != 1 and "text" not in texts:
            raise PipelineError("tokenizer= needs one column of text. Name it with column=.")
        column = "text" if "text" in texts else texts[0]
        rows = Dataset(Pipeline(split.source)).select_columns([column])
        rows = rows.tokenize(tokenizer, column=column, special_tokens=False)
        tokenized = Split(split.name, rows, len(split), split.chosen)
        tokenized.sampled = split.sampled
        survey.tokens = Survey(tokenized, AuditedColumns(), 0, limit).tokens
        survey.tokenized = tokenized
    return survey


def _of_unreadable(split: Split) -> Finding:
    # All slices of a broken scan have one cause.
    causes = {each.text: each for each in split.unreadable[::-1]}
    examples = sorted(causes.values(), key=lambda each: each.row)
    return split.finding(
        "unreadable",
        "serious",
        f"{count(len(split.unreadable), 'row')} of {show(split.name)} can't be read. The other "
        "checks are of the rest.",
        'A loader would stop there. Mend or remove the files, or pass on_error="skip" to the Loader. '
        ".unreadable lists them all.",
        [],
        count=len(split.unreadable),
        examples=tuple(examples[:EXAMPLES]),
    )


def _of_none(split: Split) -> list[Finding]:
    message = f"{show(split.name)} has no rows."
    remedy = "Check its share of the split, and any .filter() above it."
    return (
        []
        if len(split) or split.unreadable
        else [split.finding("no-rows", "serious", message, remedy, [])]
    )


def _summary(survey: Survey, classes: Classes) -> Summary:
    counts, lengths = survey.columns, survey.tokens.lengths
    return Summary(
        rows=len(survey.split),
        columns={name: kind.replace("large_", "") for name, kind in counts.types.items()},
        missing={name: each.count for name, each in counts.missing.items() if each.count},
        compared=[] if survey.cut else survey.roles.compared,
        texts=survey.roles.texts,
        label=survey.roles.label,
        classes=classes.sizes,
        tokens=None if lengths is None else int(lengths.sum()),
        lengths=survey.tokens.spread(),
    )
