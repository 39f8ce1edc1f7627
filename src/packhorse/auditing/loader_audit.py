"""``ph.audit_loader``, which finds rows that workers duplicate, and orders or draws that repeat.

It runs the loader (``loader_runs.py``), notes the states of the random generators after each batch
(``loader_generators.py``), and compares workers and epochs (``loader_checks.py``).
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from packhorse.auditing.findings import Audit, Summary
from packhorse.auditing.loader_checks import FEWEST, Baseline, check_epochs, check_workers
from packhorse.auditing.loader_runs import LoaderRun, can_be_watched, run_loader
from packhorse.errors import DataError, PipelineError
from packhorse.loader.loader import Loader
from packhorse.messages import count, show
from packhorse.sources import randomness
from packhorse.util import checks


def audit_loader(
    make_loader: Callable[..., Any],
    *,
    max_batches: int = 200,
    epochs: int = 2,
    set_epoch: Callable[[Any, int], object] | None = None,
    workers: int = 2,
) -> Audit:
    """Run any loader, and find rows that workers duplicate, and orders or draws that repeat.

    A finding is serious where the evidence has no other reading, and otherwise a warning.
    Duplicates that are in the data are left to `ph.audit`. Afterwards the loader's workers are
    ended, and the global generators of `random`, NumPy and torch are put back.

    What it sees depends on the loader:

    - torch's `DataLoader` and `ph.DataLoader` are copied, and the copy's sampler and `collate_fn`
      are watched. After each batch, it notes the state of the global generators, and of those that
      the dataset and `collate_fn` can reach through attributes, closures and globals. So a repeated
      flip is found, though no two batches are alike. To count duplicates, it runs one more epoch on
      one worker.
    - A `ph.Loader` is seen by its batches and their `rows`.
    - Any other, or a subclass with its own `__iter__`, is seen by its batches alone: dicts, tuples,
      lists, arrays, tensors, texts or packs. Equal values count only where chance can't explain
      them, so labels, masks and padding raise no alarm.

    It can't see these:

    - Other ranks, and anything after `max_batches`. If an epoch is cut short and every field is
      augmented, duplicates can't be counted.
    - Generators that are local to a function, on a GPU, or inside a compiled library such as
      OpenCV, unless their numbers are in a batch as they were drawn. That holds for all generators
      of the last kind of loader.
    - A generator from which a worker draws in fewer than two batches.
    - Whether an iterable's repeated order was shuffled, unless it holds a generator, or is read
      whole and has a field that numbers its rows. It then gives the note `same-order`. The same
      holds for the last kind of loader, unless it has a `sampler`.
    - Whether a repeat is meant, as fixed noise for validation is.

    Args:
        make_loader: A function that makes the loader. It is called again for each epoch if it gives
            an iterator. For the last kind of loader, let it take the number of workers, as its one
            argument or as one whose name ends in `workers`. It is then also called with 0, which
            tells the data's own repeats from those of workers.
        max_batches: The most batches that are read of an epoch. If it stops early, `limits` and
            each finding say so. An iterable that moves to its next order only at its end then seems
            to repeat. That is a warning at most; raise this to settle it.
        epochs: How many epochs are run.
        set_epoch: What your loop does before each epoch, such as
            `lambda loader, epoch: loader.sampler.set_epoch(epoch)`. Without it, the audit takes
            your loop to do nothing.
        workers: What `make_loader` is given, if it has one argument without a default.

    Example:
        >>> import random
        >>> def make_loader():
        ...     yield from random.Random(0).sample(range(100), 100)
        >>> [finding.check for finding in audit_loader(make_loader)]
        ['repeated-shuffle']
    """
    if not callable(make_loader):
        raise PipelineError(
            f"Expected a function that makes the loader, found {show(make_loader)}. Write "
            "ph.audit_loader(lambda: DataLoader(...))."
        )
    if set_epoch is not None and not callable(set_epoch):
        raise PipelineError(
            f"set_epoch must be a function of the loader and the epoch, found {show(set_epoch)}."
        )
    size = (
        checks.whole("epochs", epochs, 2, 100),
        checks.whole("max_batches", max_batches, 2, 10**6),
    )
    make, without = _makers(make_loader, checks.whole("workers", workers, 0, 1024))
    with _keep_generators():
        made = [make()]
        watched, ours = can_be_watched(made[0]), isinstance(made[0], Loader)
        # Only a DataLoader is kept: the workers within another may end only when it is let go.
        found = run_loader(made[0] if watched else made.pop(), make, set_epoch, size)
        if not all(epoch.rows for epoch in found.epochs[:1]):
            raise DataError("The loader gave no rows, so there is nothing to audit.")
        baseline: Baseline = None
        if watched:  # One worker and not none, as a dataset may count on get_worker_info().
            baseline = functools.cache(
                lambda: run_loader(made[0], make, set_epoch, (1, size[1]), workers=1)
            )
        elif without is not None and not ours:
            baseline = functools.cache(
                lambda: run_loader(without(), without, set_epoch, (2, size[1]))
            )
        findings = [*check_workers(found, baseline), *check_epochs(found, baseline)]
    sampled = None
    if not all(epoch.whole for epoch in found.epochs):
        sampled = f"the first {size[1]:,} batches of each of {size[0]} epochs"
    return Audit(
        (replace(each, sampled=sampled) for each in findings),
        {f"epoch {number}": Summary(epoch.rows) for number, epoch in enumerate(found.epochs)},
        _limits(found, sampled, ours, baseline is not None),
    )


def _makers(
    make_loader: Callable[..., Any], workers: int
) -> tuple[Callable[[], Any], Callable[[], Any] | None]:
    """Return a function that makes the loader, and one that makes it without workers, if possible."""
    try:
        every = inspect.signature(make_loader).parameters.values()
    except (TypeError, ValueError):
        return make_loader, None
    named = [each for each in every if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    needed = [each for each in named if each.default is each.empty]
    if len(needed) > 1:
        raise PipelineError(
            f"make_loader may take a number of workers and nothing else, but needs {len(needed)} "
            "arguments. Wrap it in a lambda."
        )
    number = next(iter(needed or [each for each in named if each.name.endswith("workers")]), None)
    if number is None:
        return make_loader, None

    def given(workers: int) -> Callable[[], Any]:
        if number.kind == number.POSITIONAL_ONLY:
            return functools.partial(make_loader, workers)
        return functools.partial(make_loader, **{number.name: workers})

    return given(workers) if needed else make_loader, given(0)


@contextlib.contextmanager
def _keep_generators() -> Iterator[None]:
    """Put the global generators back afterwards, as the audited loader draws from them."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    on_gpus = cuda.get_rng_state_all() if cuda is not None and cuda.is_initialized() else None
    randomness.restore(state := randomness.save())
    try:
        yield
    finally:
        randomness.restore(state)
        if cuda is not None and on_gpus is not None:
            cuda.set_rng_state_all(on_gpus)


def _limits(found: LoaderRun, sampled: str | None, ours: bool, compared: bool) -> Iterator[str]:
    """Yield a sentence for each thing that this run could not show."""
    first = found.epochs[0]
    if sampled:
        yield f"It stopped early, after {sampled}. Raise max_batches= to see more."
    if not all(epoch.rows for epoch in found.epochs):
        yield "A later epoch had no rows, so epochs could not be compared: is an iterator used up?"
    if first.rows < 2 * FEWEST:
        yield f"With only {count(first.rows, 'row')}, a repeat can't be told from chance."
    elif found.watched and min(len(worker.batches) for worker in first.workers) < 2:
        yield "A worker made only one batch, which is too few to see what it draws."
    if found.watched and found.workers in (0, 1):
        yield f"The loader has {count(found.workers, 'worker')}, so none could repeat another."
    if not found.watched and not ours:
        yield (
            "It is no DataLoader, so only its batches were seen. Random numbers show only where they "
            "are in a batch as they were drawn."
            + " Let make_loader take the number of workers, to tell more."
            * (not compared)
        )
