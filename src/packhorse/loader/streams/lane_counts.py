"""Learning how many batches the other ranks' lanes have, which is all that the ranks must agree on.

Each rank posts what it knows of its own lanes in the process group's key-value store, so no
collective is touched. Without a group, or without an answer, a lane is read here just to count it.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

PATIENCE_SECONDS = 60.0
_log = logging.getLogger("packhorse")
BatchCount = tuple[int, bool]
"""How many batches a lane is known to have, and whether that is all."""


class LaneCounts:
    """The numbers of batches that each lane is known to have, in one phase of an epoch.

    ``count(lane)`` reads a lane here, and yields its count as that grows.
    """

    def __init__(self, store: Any, key: str, count: Callable[[int], Iterator[BatchCount]]) -> None:
        self._store, self._key, self._count = store, key, count
        self._patient = True
        self._known: dict[int, BatchCount] = {}
        self._counting: dict[int, Iterator[BatchCount]] = {}

    def post(self, lane: int, count: BatchCount) -> None:
        """Tell the other ranks the count of a lane that this rank reads."""
        if self._known.get(lane) != count:
            self._known[lane] = count
            if self._store is not None:
                # Ranks that share a lane may be apart, and the one behind must not take back its end.
                with contextlib.suppress(RuntimeError):
                    self._store.set(f"{self._key}/{lane}/{count[1]}", str(count[0]))

    def has_any(self, wanted: Mapping[int, int]) -> bool:
        """Return whether any of some lanes has the batch with the given number, waiting if need be."""
        began, pause = time.monotonic(), 0.001
        while (answer := self._answer(wanted)) is None:
            waited = time.monotonic() - began
            if self._store is not None and self._patient and waited >= PATIENCE_SECONDS:
                _log.warning("No word from the other ranks, so their lanes are read to count them.")
                self._patient = False
            asking = self._store is not None and self._patient
            for lane in wanted:
                if self._answer({lane: wanted[lane]}) is None:
                    (self._ask if asking else self._read)(lane)
                    if self._answer({lane: wanted[lane]}):
                        return True
            if asking and self._answer(wanted) is None:
                time.sleep(pause := min(2 * pause, 0.05))
        return answer

    def _answer(self, wanted: Mapping[int, int]) -> bool | None:
        """Answer ``has_any`` from what is known already, or return None if that is too little."""
        counts = [(self._known.get(lane, (0, False)), batch) for lane, batch in wanted.items()]
        if any(batch < count for (count, _), batch in counts):
            return True
        return False if all(final for (_, final), _ in counts) else None

    def _ask(self, lane: int) -> None:
        """Look in the store for what a lane's rank has posted."""
        try:
            for final in (True, False):
                key = f"{self._key}/{lane}/{final}"
                if self._store is not None and self._store.check([key]):
                    return self._learn(lane, (int(self._store.get(key)), final))
        except RuntimeError:  # The rank that served it has gone.
            self._store = None

    def _read(self, lane: int) -> None:
        """Read a lane a little further, just to count its batches."""
        if lane not in self._counting:
            self._counting[lane] = self._count(lane)
        self._learn(lane, next(self._counting[lane]))

    def _learn(self, lane: int, count: BatchCount) -> None:
        self._known[lane] = max(count, self._known.get(lane, count))
