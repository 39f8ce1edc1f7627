"""Comparing the ranks' loaders, and waiting for other ranks, through the process group's store.

No collective is used, so nothing here has a time limit, and a rank that is alone goes on after a
short wait. Ranks find each other in the key-value store under a key made from the lines of the script
that led to the call, so calls from different lines are never matched.
"""

import contextlib
import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from packhorse.errors import PipelineError, callers
from packhorse.loader.ranks import process_group
from packhorse.loader.state import differences
from packhorse.util.hashing import digest
from packhorse.util.progress import notify
from packhorse.workers import torch_internals

GRACE_SECONDS = 2.0
"""How long a rank waits for others that have not come."""
_SILENCE_SECONDS = 60.0
_FRAMES = 3
_MOST_MISSED = 3
"""After so many loops in a row that the others did not come to, a rank stops waiting for them."""
_calls_by_site: Counter[str] = Counter()
"""How often this process has made a key at each call site."""


def group_store(world_size: int = 2) -> Any:
    """Return the process group's key-value store, if there is a group of at least so many ranks."""
    distributed = process_group()
    if distributed is None or not 2 <= world_size <= distributed.get_world_size():
        return None
    return torch_internals.default_store()


def call_site_key() -> str:
    """Return a key that ranks share if they reach this call by the same lines, equally often."""
    lines = [(frame.f_code.co_qualname, frame.f_lineno) for _, frame in islice(callers(), _FRAMES)]
    _calls_by_site[name := digest(lines)[:16]] += 1
    # A launcher's store may outlive a restart of its ranks.
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
    return f"packhorse/{restarts}/{name}/{_calls_by_site[name]}"


def _wait_until(done: Callable[[], bool]) -> None:
    pause = 0.001
    while not done():
        time.sleep(pause := min(2 * pause, 0.2))


class RankCheck:
    """A check that the loaders of some ranks, by default of all, deal the same batches."""

    def __init__(self, members: list[int] | None) -> None:
        self._key, self.members = f"{call_site_key()}/{digest(members)[:8]}", members
        self._pipeline_compared = False
        self._tried: object = None
        self._comparisons = self._missed = 0

    def compare_pipeline(self, facts: Callable[[], dict[str, Any]]) -> None:
        """Compare the ranks' pipelines, once, before the first batch.

        A pipeline never changes, so the ranks may come at any time.
        """
        if not self._pipeline_compared:
            self._pipeline_compared = True
            self._compare(f"{self._key}/pipeline", facts, lasting=True)

    def compare_position(
        self, history: object, facts: Callable[[], dict[str, Any]], left_early: int | None
    ) -> None:
        """Compare the ranks' positions, after a loop's first batch.

        A rank that is alone may still move, so all must be there. Until they have been, this is tried
        once for each ``history`` of the position. From then on they compare, in each loop that gives
        the number, how many epochs they have ``left_early``.
        """
        if not self._comparisons:
            if self._tried != history:
                self._tried = history
                self._comparisons += self._compare(f"{self._key}/position", facts, lasting=False)
        elif left_early is not None and self._missed < _MOST_MISSED:
            left = {"the number of loops that were left early": left_early}
            met = self._compare(
                f"{self._key}/loop/{self._comparisons}", lambda: left, lasting=False
            )
            self._comparisons += met
            self._missed = 0 if met else self._missed + 1

    def _compare(self, key: str, facts: Callable[[], dict[str, Any]], lasting: bool) -> bool:
        """Raise if the ranks' facts differ, and return whether they were compared.

        Facts that are not ``lasting`` are withdrawn unless all ranks come in time.
        """
        if (store := group_store()) is None:
            return False
        distributed = process_group()
        expected = len(self.members or range(distributed.get_world_size()))
        mine, deadline = json.dumps([distributed.get_rank(), facts()]), time.monotonic()
        deadline += GRACE_SECONDS
        try:
            first = json.loads(store.compare_set(f"{key}/first", "", mine))
            if first[1] != json.loads(mine)[1]:
                store.compare_set(f"{key}/other", "", json.dumps(sorted([first, json.loads(mine)])))
            store.add(f"{key}/here", 1)
            _wait_until(
                lambda: store.add(f"{key}/here", 0) >= expected or time.monotonic() > deadline
            )
            if not lasting and store.add(f"{key}/here", 0) < expected:
                store.add(f"{key}/here", -1)
                for name in ("first", "other"):
                    store.delete_key(f"{key}/{name}")
                return False
            # Unlike get(), this does not wait for a key that is absent.
            if not (found := store.compare_set(f"{key}/other", "?", "?").strip(b"?")):
                return True
        except RuntimeError:  # The rank that served the store has gone.
            return False
        (low, theirs), (high, others) = json.loads(found)
        causes = differences(theirs, others, f"is {{}} on rank {low} and {{}} on rank {high}")
        raise PipelineError(
            f"Ranks {low} and {high} do not have the same loader: {'; '.join(causes)}. Each rank takes "
            "its own share, so give all the same data, seed and state. A loop that is left early ends "
            "its epoch, so look at batches with loader[step], or call loader.set_epoch() on all ranks. "
            "For a rank that is to have data of its own, pass world_size=1; for groups of ranks, "
            "group= or check_ranks=False."
        )


@contextlib.contextmanager
def wait_for_ranks() -> Iterator[None]:
    """Wait at the end of some long work until the ranks that are at the same work have done it.

    Otherwise a rank whose disk has the result already would time out in its next collective.
    """
    if (store := group_store()) is None:
        yield
        return
    key, ended = call_site_key(), threading.Event()

    def bump(name: str, by: int = 1) -> int:
        try:
            return int(store.add(f"{key}/{name}", by))
        except RuntimeError:
            return 0

    def beat() -> None:
        while not ended.wait(_SILENCE_SECONDS / 10):
            bump("beats")

    bump("begun")
    began = heard = time.monotonic()
    threading.Thread(target=beat, name="packhorse-beat", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        bump("done")
    world, beats, notified = int(process_group().get_world_size()), -1, False

    def all_done() -> bool:
        nonlocal beats, heard, notified
        done, now = bump("done", 0), time.monotonic()
        if beats != (beats := bump("beats", 0)):
            heard = now
        if done >= world or now - began < GRACE_SECONDS:
            return done >= world
        if done >= bump("begun", 0) or now - heard > _SILENCE_SECONDS:
            return True
        if not notified:
            notify("waiting for other ranks to prepare the same data")
        notified = True
        return False

    _wait_until(all_done)
