"""Noticing that a file is rewritten while its rows are being read."""

import contextlib
import math
import os
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from packhorse.errors import DataError
from packhorse.messages import printable
from packhorse.sources.base import Source
from packhorse.sources.operators import operators

if TYPE_CHECKING:  # It imports Arrow, which a dataset without files does not need.
    from packhorse.io.file import File

MOST_PATHS = 2048
"""How many of the files that rows name, such as images, are watched."""

_SECONDS_A_CHECK = 0.01
_PAUSE = 200
"""The time until the next check, as a multiple of the last one's. It is at most a second."""


class Watch:
    """A check that the files beneath a source stay as they were while its rows are read.

    Call ``check`` whenever ``time.perf_counter()`` is past ``due``. Without ``loop``, it leaves out
    the files that the user may update between two loops.
    """

    def __init__(self, source: Source, *, loop: bool = True) -> None:
        self.loop = loop
        self._files: list[tuple[File, bool]] = []
        self._next, self.due = 0, math.inf
        self.add_source(source)
        self.check()

    def add_source(self, source: Source) -> None:
        """Watch the files that a source and its operators read where they lie."""
        source.provenance.root.add_files(self)
        for operator in operators(source):
            operator.add_files(self)

    def add(self, files: "Iterable[File]") -> None:
        """Watch files that must stay as they were found, and are mapped or checked when opened."""
        self._files += [(file, True) for file in files if file.remote is None]

    def add_paths(self, paths: Iterable[Any], *, mapped: bool = False) -> None:
        """Watch files that must stay as they are now until the loop ends. Other values are ignored."""
        for path in paths if self.loop else ():
            if isinstance(path, str | os.PathLike):
                from packhorse.io.file import file_from_stat

                with contextlib.suppress(OSError, ValueError):
                    self._files.append((file_from_stat(os.fspath(path), os.stat(path)), mapped))

    def check(self) -> None:
        """Check as many files as 10 ms allow, going on from where the last check stopped."""
        if not self._files:
            return
        began = time.perf_counter()
        for _ in self._files:
            self._check(*self._files[self._next], sample=True)
            self._next = (self._next + 1) % len(self._files)
            if (ended := time.perf_counter()) - began > _SECONDS_A_CHECK:
                break
        self.due = ended + min(0.9, _PAUSE * (ended - began))

    def check_all(self) -> None:
        """Check every file."""
        for file, mapped in self._files:
            self._check(file, mapped, sample=False)

    @staticmethod
    def _check(file: "File", mapped: bool, sample: bool) -> None:
        from packhorse.io.file import has_changed

        try:
            now = os.stat(file.real)
        except OSError:  # A mapping outlives the name, and whoever opens the file will say so.
            return
        if mapped and now.st_ino != file.inode:  # The same holds if another has taken the name.
            return
        if has_changed(file, (now.st_size, now.st_mtime_ns, now.st_ctime_ns), sample=sample):
            raise DataError(
                f"{printable(file.name)} has changed since it was opened, so old and new rows would "
                "be mixed. Wait until it is complete, then open the data again. To write new data "
                "during a run, give it another name."
            )
