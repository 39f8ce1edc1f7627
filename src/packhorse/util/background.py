"""Running work on threads, ahead of the code that needs its results.

Threads that may wait for a server are daemons, so that a stalled request can't keep the program alive.
"""

import contextlib
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from itertools import pairwise
from typing import Any, Generic, Self, TypeVar

from packhorse.errors import WorkerError
from packhorse.util import machine

T = TypeVar("T")
Item = TypeVar("Item")
_END = object()
_GRACE_SECONDS = 1.0
_MOST_CORES, _LEAST_ROWS = 8, 2048


def start_call(function: Callable[..., T], *arguments: Any) -> "Future[T]":
    """Begin a call on a new daemon thread, and return its future."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="packhorse-fetch", daemon=True).start()
    return future


def thread_map(
    function: Callable[[Item], T],
    items: Iterable[Item],
    ahead: int,
    *,
    weight: Callable[[Item], int] = lambda item: 1,
    waits: bool = False,
) -> Generator[T, None, None]:
    """Call a function on threads, and yield its results in the order of the items.

    Calls are begun until the items whose results have not been taken weigh ``ahead``. Errors come in
    the same order as results, also one from ``items`` itself.

    A function that ``waits`` gets a daemon thread for each call. Any other shares a thread for each
    core. Those are joined at the end, since native code may crash if Python exits beneath it.

    >>> list(thread_map(abs, [-1, 2, -3], ahead=2))
    [1, 2, 3]
    """
    pool, cores = None, min(_MOST_CORES, os.cpu_count() or 1)
    pending: deque[tuple[Callable[[], T], int]] = deque()
    load, items = 0, iter(items)
    try:
        while True:
            try:
                item = next(items)
            except StopIteration:
                break
            except Exception:
                for result, _ in pending:
                    result()
                raise
            try:
                if waits:
                    result = start_call(function, item).result
                else:
                    pool = pool or futures.ThreadPoolExecutor(cores, "packhorse-map")
                    result = pool.submit(function, item).result
            except RuntimeError:  # Once the main thread has ended, pools can't be imported or used.
                result = partial(function, item)
            pending.append((result, item_weight := weight(item)))
            load += item_weight
            while pending and load >= ahead:
                result, item_weight = pending.popleft()
                load -= item_weight
                yield result()
        while pending:
            yield pending.popleft()[0]()
    finally:
        if pool is not None:
            pool.shutdown(cancel_futures=True)


def side_by_side(function: Callable[[Item], T], items: Iterable[Item], most: int = 32) -> list[T]:
    """Return a function's result for each item, with up to ``most`` calls at once on daemon threads."""
    items = list(items)
    if len(items) == 1:
        return [function(items[0])]
    return list(thread_map(function, items, most, waits=True))


def on_cores(function: Callable[[int, int], T], rows: int) -> list[T]:
    """Cut some rows into a run for each core, and return ``function(start, stop)`` for each run."""
    parts = min(machine.cores(), _MOST_CORES) if rows >= _LEAST_ROWS else 1
    cuts = [rows * part // parts for part in range(parts + 1)]
    return side_by_side(lambda ends: function(*ends), pairwise(cuts))


class Ahead(Generic[T]):
    """An iterator that runs a generator on a thread, up to ``depth`` items ahead. It starts at once."""

    def __init__(self, items: Generator[T, None, None], depth: int) -> None:
        self._ready: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._room = threading.Semaphore(depth)
        self._closed, self._owner = False, os.getpid()
        self._thread = threading.Thread(
            target=self._run, args=(items,), name="packhorse-ahead", daemon=True
        )
        self._thread.start()

    def _run(self, items: Generator[T, None, None]) -> None:
        try:
            with contextlib.closing(items):
                while self._room.acquire() and not self._closed:
                    self._ready.put((item := next(items, _END), None))
                    if item is _END:
                        break
                    del item
        except BaseException as error:
            self._ready.put((_END, error))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if self._owner != os.getpid():
            raise WorkerError(
                "This process was forked in the middle of a loop, and lacks the thread that was "
                "reading. Begin a new loop after the fork."
            )
        item, error = self._ready.get()
        if item is _END:
            self._ready.put((_END, None))
            raise error or StopIteration
        self._room.release()
        return item  # type: ignore[no-any-return]

    def close(self) -> None:
        """Stop after the item at hand."""
        self._closed = True
        if self._owner == os.getpid():
            self._room.release()
            if self._thread is not threading.current_thread():
                self._thread.join(_GRACE_SECONDS)
