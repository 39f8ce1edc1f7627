"""A large value that many items refer to, and that reaches worker processes without a copy each."""

import os
import tempfile
import weakref
from typing import Any

from packhorse.workers import shared_memory
from packhorse.workers.serialization import Parcel, wrap


class Lent:
    """It moves to shared memory when it is first pickled, and stays there for as long as this lives."""

    __slots__ = ("__weakref__", "_place", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self._place: tuple[Any, ...] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._place is None:
            parcel = wrap(
                self.value, None if _by_descriptor() else tempfile.gettempdir(), reopen_files=True
            )
            name = parcel.block
            if name is not None:
                weakref.finalize(self, _release, name, os.getpid())
                name = name if isinstance(name, str) else f"/proc/{os.getpid()}/fd/{name}"
            self._place = parcel.pickled, parcel.spans, name
            self.value = _borrow(*self._place).value
        return _borrow, self._place


def _by_descriptor() -> bool:
    """Whether a worker can open this process's anonymous files, as it can't after a change of user."""
    folder = f"/proc/{os.getpid()}/fd"
    return (
        not shared_memory.portable()
        and os.path.isdir(folder)
        and os.stat(folder).st_uid == os.getuid()
    )


def _release(handle: shared_memory.Handle, owner: int) -> None:
    if os.getpid() == owner:
        shared_memory.release(handle)


def _borrow(*place: Any) -> Lent:
    return Lent(Parcel(*place).open(last=False))
