"""Whether the model is waiting for data, and what a loader has handed over and left out."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from packhorse.collate.base import Collated
from packhorse.errors import DataError
from packhorse.loader.tasks import Task
from packhorse.messages import byte_size, count, printable
from packhorse.plan.mix import SourceTotal
from packhorse.plan.overflow import LeftOut
from packhorse.workers.runner import Runner

_log = logging.getLogger("packhorse")

OWN_WORK = "reading and collating"
DECODING = "decoding scans"
BACKGROUND = "scans are decoded in the background"
_NOTICEABLE = 0.05
_SHOWN_IF_ANY = ("fillers", "dropped", "truncated", "empty", "skipped", "replaced", "contaminated")


@dataclass(frozen=True)
class Stats:
    """Where a loader's time goes, and what it has handed over and left out, since it was made.

    `loader.stats()` returns one. Printed, it ends with one line of `advice`.

    What was handed over, or cut to `max_length`, is counted for this rank. What the plan leaves out
    belongs to no rank, so it is counted for all ranks together, as each planning window is reached.

    Attributes:
        batches: The batches that were handed over.
        fillers: How many of them had no rows, and only kept the ranks in step.
        rows: The rows in the batches.
        tokens: The tokens in the batches, without padding.
        padding: The share of the room for tokens that is padding.
        dropped_rows: The rows that were left out, as by `overflow="drop"` or `drop_last`.
        truncated_rows: The rows that were cut short.
        empty_rows: The rows that were left out because they have no tokens, or nothing to learn.
        dropped_tokens: The tokens that were dropped or cut off.
        skipped_rows: The rows that raised under `on_error="skip"`.
        skipped_shards: The shards of a stream that were left unfinished because of a fault.
        wait_seconds: The time that the loop has waited for batches.
        step_seconds: The time in the body of the loop.
        waiting: `wait_seconds` as a share of both times. A GPU works on after the body has
            returned, so some waiting may be hidden behind it.
        stages: The seconds in each function, by name, over all workers, the longest first.
        executor: Where batches are made: `"inline"`, `"threads"` or `"processes"`.
        workers: The number of workers.
        reason: Why it is that executor.
        replaced_workers: The workers that died and were replaced.
        decodes: How often this rank has decoded a scan for its slices or patches.
        decodes_per_volume: The decodes for each scan that an epoch needed, which is 1 unless the
            order jumps about.
        peak_bytes: The most that the open scans and those being read ahead have taken.
        skipped_steps: The steps that `Loader.skip` has passed over.
        contaminated_rows: The rows that a stream's `decontaminate` has left out.
        sources: The rows, tokens, share and epochs of each source of a mixture. They are for all
            ranks together, and from the beginning of the epoch, also after a resume.
        sources_note: What `sources` covers. It says so if they are estimated, or count only from a
            resume.
    """

    batches: int = 0
    fillers: int = 0
    rows: int = 0
    tokens: int = 0
    padding: float = 0.0
    dropped_rows: int = 0
    truncated_rows: int = 0
    empty_rows: int = 0
    dropped_tokens: int = 0
    skipped_rows: int = 0
    skipped_shards: int = 0
    wait_seconds: float = 0.0
    step_seconds: float = 0.0
    waiting: float = 0.0
    stages: dict[str, float] = field(default_factory=dict)
    executor: str = "inline"
    workers: int = 0
    reason: str = ""
    replaced_workers: int = 0
    decodes: int = 0
    decodes_per_volume: float = 0.0
    peak_bytes: int = 0
    skipped_steps: int = 0
    contaminated_rows: int = 0
    sources: dict[str, SourceTotal] = field(default_factory=dict)
    sources_note: str = ""

    @property
    def advice(self) -> str:
        """One line on what to do."""
        if not self.batches:
            return "Nothing has been loaded yet."
        if self.waiting < _NOTICEABLE:
            if self.padding > 0.2:
                return (
                    f"The model is not waiting, but {self.padding:.0%} is padding: "
                    "try .bucket() or .pack()."
                )
            return "The model is not waiting for data."
        waits = f"The model waits for data {self.waiting:.0%} of the time"
        if self.step_seconds < 1e-4 * self.batches:
            return (
                "The loop does next to nothing with its batches, so this is the loader's top speed."
            )
        slowest = next(iter(self.stages), "the dataset")
        if slowest == OWN_WORK:
            return (
                f"{waits}, mostly for {OWN_WORK}: read less, such as fewer columns or smaller "
                "images, or from a faster disk."
            )
        if slowest == DECODING:
            return (
                f"{waits}, mostly for {DECODING}: give it more workers, or store the scans plain."
            )
        cause = f" It runs inline because {self.reason}." if self.executor == "inline" else ""
        if self.reason == BACKGROUND:
            cause = " It runs on one scan at a time; with workers=, it runs in processes."
        return f"{waits}, mostly for {slowest}: speed it up, or .cache() it if not random.{cause}"

    def to_dict(self) -> dict[str, Any]:
        """Return the totals as plain values, the advice included."""
        return asdict(self) | {"advice": self.advice}

    def _lines(self) -> dict[str, str]:
        executor = f"{self.workers} {self.executor}" if self.workers else self.executor
        lines = {
            "batches": f"{self.batches:,}" + (f" ({count(self.rows, 'row')})" if self.rows else ""),
            "waiting": f"{self.wait_seconds:.2f} s ({self.waiting:.1%})",
            "training step": f"{self.step_seconds:.2f} s",
            "executor": f"{executor} ({self.reason})",
        }
        lines |= {f"  {stage}": f"{seconds:.2f} s" for stage, seconds in self.stages.items()}
        if self.tokens:
            lines["tokens"] = f"{self.tokens:,} ({self.padding:.2%} padding)"
        if self.decodes:
            lines["decodes"] = f"{self.decodes:,} ({self.decodes_per_volume:.2f} a volume)"
            lines["peak of open scans"] = byte_size(self.peak_bytes)
        for name, value in vars(self).items():
            if value and name.startswith(_SHOWN_IF_ANY):
                lines[name.replace("_", " ")] = f"{value:,}"
        if self.sources:
            lines["sources"] = self.sources_note
            lines |= {f"  from {name}": _described(each) for name, each in self.sources.items()}
        return lines

    def __str__(self) -> str:
        lines = self._lines()
        width = max(map(len, lines)) + 2
        rows = [f"{name:{width}}{value}" for name, value in lines.items()]
        return "\n".join(map(printable, [*rows, self.advice]))

    def _repr_html_(self) -> str:
        from packhorse.display import markup
        from packhorse.display.frame import render_frame

        return render_frame("Stats", self.advice, markup.table([], self._lines().items()))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def _described(total: SourceTotal) -> str:
    counts = [(total.rows, "row"), (total.tokens, "token")]
    facts = [count(number, noun) for number, noun in counts if number is not None]
    epochs = "" if total.epochs is None else f", {total.epochs:,.2f} epochs"
    return f"{total.share:.1%} ({', '.join(facts)}{epochs})"


class Tally:
    """The running counts behind ``Stats``. At most ``budget`` rows may be skipped in an epoch."""

    def __init__(self, budget: int) -> None:
        self.waited = self.stepped = self.seconds = 0.0
        self._budget = budget
        self.batches = self._fillers = self.rows = self.tokens = self.cells = 0
        self._times: dict[str, float] = {}
        self._skipped = self.skipped_steps = 0
        self._left_out: LeftOut = Counter()
        self._epoch = -1
        self._counted: set[object] = set()
        self._skipped_draws: set[int] = set()
        self._causes: set[str | None] = set()

    def count(self, task: Task, collated: Collated) -> None:
        """Count a batch that is about to be handed over."""
        rows = len(task.plan.rows)
        if collated.skipped:
            self._skip(task, collated.skipped)
            rows = len(task.plan.without(collated.skipped).rows)
        self._fillers += not rows
        self.rows += rows
        self.tokens += collated.tokens
        self.cells += collated.cells
        self.seconds += collated.seconds
        if collated.cut:
            self._left_out.update(truncated_rows=collated.cut[0], dropped_tokens=collated.cut[1])
        if collated.times:
            for stage, seconds in collated.times.items():
                self._times[stage] = self._times.get(stage, 0.0) + seconds

    def _skip(self, task: Task, skipped: dict[int, str]) -> None:
        """Count and log the rows that have failed in a batch, and raise once they are too many."""
        self._enter(task.epoch)
        new = skipped.keys() - self._skipped_draws
        # All rows of a scan that can't be opened have one cause, and count as one.
        distinct = dict.fromkeys(map(skipped.get, sorted(new)))
        causes = [cause for cause in distinct if cause not in self._causes]
        if len(self._causes) + len(causes) > self._budget:
            raise DataError(
                f"More than {count(self._budget, 'row')} failed in epoch {task.epoch:,}, the latest "
                f"in step {task.step:,}: {skipped[max(new)].rstrip('.')}. Mend the cause, or raise "
                "max_skipped=."
            )
        for cause in causes:
            _log.warning("Skipped in step %d of epoch %d: %s", task.step, task.epoch, cause)
        self._skipped_draws |= new
        self._causes.update(causes)
        self._skipped += len(new)

    def _enter(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch = epoch
            self._counted, self._skipped_draws, self._causes = set(), set(), set()

    def leave_out(self, epoch: int, found: Mapping[object, LeftOut]) -> None:
        """Count what the plan leaves out, but not again if an epoch is begun again."""
        self._enter(epoch)
        for key in found.keys() - self._counted:
            self._left_out.update(found[key])
            self._counted.add(key)

    def stats(self, runner: Runner | None) -> Stats:
        """Return the counts as they are now, with those of the runner if there is one."""
        times = dict(self._times)
        if self.seconds:
            times[OWN_WORK] = max(0.0, self.seconds - sum(times.values()))
        known: dict[str, Any] = {
            **self._left_out,
            **({} if runner is None else runner.stats_fields()),
        }
        times |= known.pop("stages", {})
        return Stats(
            batches=self.batches,
            fillers=self._fillers,
            rows=self.rows,
            tokens=self.tokens,
            padding=1 - self.tokens / self.cells if self.cells else 0.0,
            skipped_rows=self._skipped + known.pop("skipped_rows", 0),
            skipped_steps=self.skipped_steps,
            wait_seconds=self.waited,
            step_seconds=self.stepped,
            waiting=self.waited / (self.waited + self.stepped or 1),
            stages=dict(sorted(times.items(), key=lambda stage: -stage[1])),
            **known,
        )
