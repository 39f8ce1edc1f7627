"""Progress on standard error: nothing for quick work, a bar on a terminal, lines in a log."""

import math
import os
import sys
import threading
import time
from typing import TYPE_CHECKING, Self

from packhorse.messages import printable

if TYPE_CHECKING:
    import rich.progress

QUIET_SECONDS = 2.0
LOG_SECONDS = 30.0


def notify(message: str) -> None:
    """Write one line for the person who is waiting, unless ``PACKHORSE_PROGRESS`` is 0."""
    if _enabled():
        print(f"packhorse: {printable(message)}", file=sys.stderr, flush=True)


def _enabled() -> bool:
    return sys.stderr is not None and os.environ.get("PACKHORSE_PROGRESS") != "0"


class Progress:
    """Reports the share of one piece of work that is done. If ``quiet``, it only keeps the time."""

    def __init__(self, title: str, *, quiet: bool = False) -> None:
        self._title = printable(title)
        self._began = time.monotonic()
        self._quiet = quiet
        self._due = math.inf if quiet else self._began + QUIET_SECONDS
        self._bar: rich.progress.Progress | None = None
        self._shown = False
        self._lock = threading.Lock()
        # The first update may be minutes away, as with a slow tokenizer.
        self._timer = threading.Timer(QUIET_SECONDS, self._show)
        self._timer.daemon = True

    @property
    def is_slow(self) -> bool:
        """Whether the work has taken long enough for its progress to be worth showing."""
        return time.monotonic() >= self._began + QUIET_SECONDS

    def update(self, share: float) -> None:
        """Say that ``share`` of the work, from 0 to 1, is done."""
        if time.monotonic() < self._due or not _enabled():
            return
        self._show()
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=share)
        else:
            notify(f"{self._title}: {share:.0%}")
            self._due = time.monotonic() + LOG_SECONDS

    def _show(self) -> None:
        with self._lock:
            if not self._shown and _enabled():
                self._shown = True
                if sys.stderr.isatty():
                    self._bar = _start_bar(self._title)
                else:
                    notify(self._title)

    def __enter__(self) -> Self:
        if not self._quiet:
            self._timer.start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._quiet:
            return
        self._timer.cancel()
        self._timer.join()
        if self._bar is not None:
            self._bar.stop()
        if self._shown and kind is None:
            notify(f"{self._title}: done in {time.monotonic() - self._began:.0f} s")


def _start_bar(title: str) -> "rich.progress.Progress":
    from rich import console, progress

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task(title, total=1.0)
    bar.start()
    return bar
