"""The blocks that were read last, kept decoded."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """At most ``room`` of them. Threads that want the same one wait for a single decode."""

    def __init__(self, room: int) -> None:
        self.room = room
        self._open: OrderedDict[Hashable, Future[T]] = OrderedDict()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self.room,)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._open

    def get(self, key: Hashable, decode: Callable[[], T]) -> T:
        """A block, decoded now unless it is at hand."""
        mine = Future[T]()
        with self._lock:
            future = self._open.setdefault(key, mine)
            self._open.move_to_end(key)
            while len(self._open) > self.room:
                self._open.popitem(last=False)
        if future is mine:
            try:
                mine.set_result(decode())
            except BaseException as error:
                self._open.pop(key, None)
                mine.set_exception(error)
        return future.result()

    def clear(self) -> None:
        """Let go of them all."""
        with self._lock:
            self._open.clear()
