"""The contract suite: random pipelines over one source, against plain Python and the guarantees."""

import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from packhorse.api.dataset import Dataset
from packhorse.errors import PackhorseWarning, require
from packhorse.scans.reader import scan_source_of
from packhorse.testing import reference
from packhorse.testing.guarantees import check_pipeline, make_loaders, run_epoch
from packhorse.testing.operators import CUTS, ORDERS, ROW_OPERATORS, TOKENIZERS, Case, windows
from packhorse.testing.values import expect
from packhorse.testing.whole_pipelines import check_whole
from packhorse.util.arrays import TOKENS
from packhorse.util.compare import frozen

MOST_ROWS = 48
OPERATORS = (*ROW_OPERATORS, *CUTS, *TOKENIZERS, *ORDERS, "windows", "pack", "batch", "bucket")
"""Every operator that the suite draws. A test holds this to the methods of ``Dataset``."""


def _add_packing(case: Case) -> Callable[[list[Any]], None]:
    """Pack the documents, and return the check that the batches hold every token once."""
    documents = [[int(token) for token in row[TOKENS]] for row in case.rows]
    longest = max(1, *(len(row[TOKENS]) for row in case.unshuffled))
    rules = ("drop", "error") if case.has("labels") else ("split", "truncate", "drop", "error")
    overflow = case.choose(*rules)
    length = case.number(longest if overflow == "error" else longest // 4 + 1, 2 * longest)
    numbers = _source_numbers(case.data)
    labelled = case.has("labels")
    wanted = Counter(
        (number, (*piece, *(row["labels"][1:] if labelled else ())))
        for number, document, row in zip(numbers, documents, case.rows, strict=True)
        for piece in reference.pieces(document, length, overflow)
    )
    case.data = case.data.pack(
        length,
        method=case.choose("ffd", "greedy", "balanced"),
        overflow=overflow,
        window=case.choose(1, 3, 7, 1000),
        layout=case.choose("rows", "flat"),
    )

    def check(batches: list[Any]) -> None:
        given = Counter(
            (number, tuple(piece))
            for batch in batches
            for number, piece in zip(
                batch.rows.tolist(), reference.unpack(batch, labelled), strict=True
            )
        )
        expect(given == wanted, "Exactly once: the packs do not hold every token once.")

    return check


def _source_numbers(data: Dataset) -> list[int]:
    """Return the source's number for each row that the data shows."""
    return list(
        data._pipeline.source.provenance.numbers(data._rows_at(np.arange(len(data)))).tolist()
    )


def _check_batches(case: Case, check: Callable[[list[Any]], None] | None) -> None:
    """Batch the data, and check the batches by ``check``, or else against the rows."""
    numbers = [] if check else _source_numbers(case.data)
    size, world_size, accumulate = case.number(1, 6), case.number(2, 4), case.number(1, 2)
    labels = case.documents and not case.has("labels") and case.choose(False, True)
    bucketed = case.documents and case.choose(False, True)
    side: Any = case.choose("right", "left") if case.documents else "right"
    if bucketed:
        cells = max(1, *(len(row[TOKENS]) for row in case.unshuffled)) * case.number(1, 4)
        limits = case.choose({"size": size}, {"max_tokens": cells})
        window = case.choose(5, 1000)
        batches = case.data.bucket(**limits, window=window, labels=labels, side=side)
    else:
        batches = case.data.batch(size, labels=labels, side=side)
    dealt = run_epoch(make_loaders(batches, world_size, accumulate=accumulate))
    if check is not None:
        check(dealt)
    else:
        real = [(batch, index) for batch in dealt for index in range(len(batch.rows))]
        shown = list(zip(numbers, case.rows, strict=True))
        if bucketed or case.in_blocks:  # Lanes have another order than one rank has.
            real.sort(key=lambda at: at[0].rows[at[1]])
            shown.sort(key=lambda pair: pair[0])
        given = [batch.rows[index] for batch, index in real]
        expect(given == [n for n, _ in shown], "Exactly once: the rows are not as shown.")
        for (batch, index), (_, row) in zip(real, shown, strict=True):
            found = frozen(reference.unstack(batch, index, row), exact=False)
            expect(found == frozen(row, exact=False), f"Row {batch.rows[index]} has other values.")

    if dealt and getattr(dealt[0], "_step_targets", None) is not None:
        group = world_size * accumulate
        for start in range(0, len(dealt), group):
            step = dealt[start : start + group]
            total = sum(map(reference.count_targets, step))
            expect(all(batch.step_targets == total for batch in step), "step_targets is wrong.")
    if case.choose(False, False, True):
        batches = case.data.batch(size, drop_last=True) if case.choose(False, True) else case.data
    check_pipeline(batches, world_sizes=[world_size], accumulate=accumulate, **case.options)


def _apply(case: Case, names: list[str]) -> None:
    for name in names:
        (ROW_OPERATORS | CUTS | TOKENIZERS | ORDERS)[name](case)
        case.steps.append(name)
        _check_rows(case)


def _check_rows(case: Case) -> None:
    wanted, after = frozen(case.rows, exact=False), f"after {case.steps}"
    expect(len(case.data) == len(case.rows), f"The length is wrong {after}.")
    expect(frozen(list(case.data), exact=False) == wanted, f"The rows are wrong {after}.")
    index = case.number(0, len(case.rows) - 1)
    expect(frozen(case.data[index], exact=False) == wanted[index], f"Row {index} is wrong {after}.")


def _remove_lookalikes(case: Case) -> None:
    """Remove the suite's own columns where they could pass for having a value for each token."""
    if not case.documents or not any(len(row[TOKENS]) in (1, 2) for row in case.rows):
        return
    if added := [
        name for name in case.rows[0] if name.startswith("extra_") and np.ndim(case.rows[0][name])
    ]:
        case.change_rows(
            case.data.remove_columns(added),
            lambda row: {name: value for name, value in row.items() if name not in added},
        )


def _run_case(case: Case) -> None:
    scans = scan_source_of(case.data._pipeline.source)
    if scans is not None and not scans.timed and case.has("shape") and not case.steps:
        _apply(case, [case.choose(*CUTS)])
    _apply(case, [case.choose(*ROW_OPERATORS) for _ in range(case.number(0, 3))])
    order = case.choose(["shuffle"], ["shuffle"], ["sample"], [])
    _apply(case, case.choose(["tokenize"], ["tokenize"], [], ["chat"]) + order)
    _remove_lookalikes(case)
    if isinstance(case.rows[0], dict) and order != ["sample"] and case.choose(False, True):
        return check_whole(case)
    shapes = ["pack", None] + ["windows"] * (order != ["sample"] and not case.has("labels"))
    shape = case.choose(*shapes) if case.documents else None
    if shape == "windows":
        windows(case)
        _apply(
            case,
            [
                case.choose("select", "take", "skip", "shuffle", "map", "filter")
                for _ in range(case.number(0, 2))
            ],
        )
    check = _add_packing(case) if shape == "pack" else None
    case.steps += ["pack"] * (shape == "pack")
    _check_batches(case, check)


def check_source(
    data: Dataset, *, examples: int = 25, seed: int = 0, shrink: bool = True, **options: Any
) -> None:
    """Check every guarantee on random pipelines over the first 48 rows of some data.

    This is the project's own contract suite, which compares each pipeline with plain Python. It
    needs Hypothesis.

    Args:
        data: The rows alone, with no order or batches. A `from_dataset` works too, without its
            random transforms.
        examples: How many pipelines are drawn.
        seed: The seed by which they are drawn.
        shrink: Whether a failure is reduced to its simplest form.
        **options: A Loader's options, such as `workers=2`. Loaders that have them are compared with
            a plain, inline one.

    Raises:
        ContractError: If a guarantee does not hold.
    """
    hypothesis = require("hypothesis", "check_source")
    strategies = require("hypothesis.strategies", "check_source")
    small = data if len(data) <= MOST_ROWS else data.take(MOST_ROWS)
    rows = [small[index] for index in range(len(small))]
    expect(rows, "The data has no rows to check.")

    def check(source: Any) -> None:
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore", PackhorseWarning)
            steps = ["shuffle"] * small._pipeline.order.shuffled
            case = Case(small, rows, rows, source, Path(folder), options, steps)
            _check_rows(case)
            _run_case(case)

    settings = hypothesis.settings(
        max_examples=examples,
        phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrink],
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.seed(seed)(settings(hypothesis.given(strategies.data())(check)))()
