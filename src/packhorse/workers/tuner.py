"""The choice behind ``workers="auto"``: whether workers would win, how many, and whether they did."""

import math
import statistics
from collections import deque

PATIENCE_SECONDS = 0.05
"""How long the caller must have waited in all, so that a short run never starts a worker."""

LIGHT_SECONDS = 0.001
_BYTES_PER_SECOND = 5e8
_NEGLIGIBLE = 0.02
_MOST_SLEEPERS = 16
_TRIAL_SECONDS = 2.0


class Tuner:
    """The judge of whether workers pay, from the waits for results and the time between them."""

    def __init__(self) -> None:
        self.reason = "too little has been loaded to tell whether workers would help"
        self._recent: deque[tuple[float, float, float]] = deque(maxlen=9)
        self._waited = 0.0
        self._due = PATIENCE_SECONDS
        self._inline_period = math.inf
        self._trial: list[tuple[float, float]] | None = []

    def due(self, waited: float, busy: float, step: float, at_once: bool = False) -> bool:
        """Note an inline result, of which ``busy`` was CPU time, and return whether to choose now.

        It takes two results, unless it is to choose ``at_once``.
        """
        self._recent.append((waited, busy, step))
        self._waited += waited
        return self._waited >= self._due and (at_once or len(self._recent) > 1)

    def choose(self, size: int, cores: int) -> int:
        """Return how many workers to start for results of ``size`` bytes, or 0 and set ``reason``."""
        self._due = self._waited + min(self._waited, 5.0)
        # The low median passes over a first batch that had something to load.
        cost, busy, _ = map(statistics.median_low, zip(*self._recent, strict=True))
        step = statistics.median_low([step for _, _, step in list(self._recent)[1:]] or [0.0])
        computing = busy > 0.25 * cost
        if cost < LIGHT_SECONDS + size / _BYTES_PER_SECOND:
            self.reason = "a batch is made faster than a worker could hand it over"
        elif cost < _NEGLIGIBLE * (cost + step):
            self.reason = "the training step takes nearly all the time"
        elif computing and cores < 2:
            self.reason = "this rank has only one core"
        else:
            self._inline_period = cost + step
            enough = math.ceil(1.5 * cost / max(step, 1e-9))
            return min(enough, cores if computing else max(cores, min(4 * cores, _MOST_SLEEPERS)))
        return 0

    def lost(self, waited: float, step: float, workers: int) -> bool:
        """Note a result from workers. Return True, once, if they have turned out slower than none."""
        trial = self._trial
        if trial is None:
            return False
        trial.append((waited, step))
        settled = trial[2 * workers :]
        if len(settled) < 8 * workers or len(settled) * self._inline_period < _TRIAL_SECONDS:
            return False
        self._trial = None
        # Waits come in bursts, so they need a mean; a step may be a pause, so those need a median.
        wait = statistics.fmean(wait for wait, _ in settled)
        step = statistics.median(step for _, step in settled)
        return wait + step > 1.1 * self._inline_period and wait > 0.1 * step
