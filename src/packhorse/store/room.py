"""Saying how large a store of images or scans will be, and refusing one that its disk can't hold."""

import shutil
from pathlib import Path

from packhorse.errors import StoreError
from packhorse.messages import byte_size, printable
from packhorse.util.progress import notify


def bytes_in(folder: Path) -> int:
    """Return the size of all the files below a folder."""
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def check_room(title: str, expected: float, staging: Path, advice: str) -> None:
    """Say the ``expected`` size of a build, or raise if its folder has no room for what is to come."""
    disk = shutil.disk_usage(staging)
    room = disk.free + bytes_in(staging)
    if disk.total and expected > room:  # Some mounted file systems state no size.
        raise StoreError(
            f"{printable(title)} would take about {byte_size(expected)}, and "
            f"{printable(staging.parent)} has {byte_size(room)} free. {advice} Or choose another "
            "folder; PACKHORSE_CACHE moves the cache."
        )
    notify(f"{title}: it will take about {byte_size(expected)}")
