"""This process's share of the machine's cores and memory."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE")


def cores() -> int:
    """Count the cores that this rank may fill, given its affinity, any quota, and the other ranks."""
    total, ranks = os.cpu_count() or 1, _local_ranks()
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
    # Ranks that are bound to cores of their own do not have to share them again.
    bound = ranks > 1 and allowed * ranks <= total and "LOCAL_WORLD_SIZE" not in os.environ
    return max(1, int(min(allowed if bound else allowed / ranks, _quota() / ranks) + 0.5))


def spare_memory() -> int:
    """Return the bytes that this rank could still take, or a great many if that is not known."""
    return free_memory() // _local_ranks()


def free_memory() -> int:
    """Return the bytes that are free for all ranks on this machine together, or for its page cache."""
    spare = [2**62]
    with contextlib.suppress(OSError, ValueError, StopIteration):
        lines = Path("/proc/meminfo").read_text().splitlines()
        spare.append(1024 * int(next(line for line in lines if "MemAvailable" in line).split()[1]))
    for words in _settings("memory.max", "memory/memory.limit_in_bytes"):
        spare += [int(word) for word in words if word.isdecimal()]
    return min(spare)


def _local_ranks() -> int:
    """Count the ranks on this machine, by the variables that launchers set."""
    for name in _LOCAL_RANKS:
        count = os.environ.get(name, "").partition("(")[0].partition(",")[0]
        if count.isdecimal() and int(count):
            return int(count)
    # Lightning's launcher tells only the world size, of which one rank a GPU can be here.
    world = os.environ.get("WORLD_SIZE", "")
    if "LOCAL_RANK" in os.environ and world.isdecimal() and int(world):
        torch = sys.modules.get("torch")
        return min(int(world), (torch and torch.cuda.device_count()) or int(world))
    return 1


def _quota() -> float:
    """Return how many cores' worth of time the container may use."""
    pairs = list(_settings("cpu.max"))
    old = zip(_settings("cpu/cpu.cfs_quota_us"), _settings("cpu/cpu.cfs_period_us"), strict=False)
    pairs += [quota + period for quota, period in old]
    limited = [pair for pair in pairs if len(pair) == 2 and all(map(str.isdecimal, pair))]
    return min((int(quota) / int(period) for quota, period in limited), default=math.inf)


def _settings(*names: str) -> Iterator[list[str]]:
    """Yield the words in each named file of this process's control group, and of those above it."""
    folders = [CGROUPS]
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            if line.startswith("0::"):
                for part in Path(line[3:]).parts[1:]:
                    folders.append(folders[-1] / part)
    for path in (folder / name for folder in folders for name in names):
        with contextlib.suppress(OSError):
            yield path.read_text().split()
