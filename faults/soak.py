"""Disturb a run until so many processes are killed: ``python -m faults.soak --kills 200``."""

import argparse
import contextlib
import ctypes
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil

from faults.corpora import WRITERS

_SET_CHILD_SUBREAPER = 36
_PATIENCE = 120
_ALLOWED = {
    "full disk": ("StoreError", "the disk is full"),
    "entry removed": ("StoreError", ""),
    "worker killed": ("WorkerError", ""),
}
"""The error that each disturbance may end a run with."""


def require(condition, otherwise):
    if not condition:
        raise SystemExit(f"FAULT: {otherwise}")


def descendants():
    """Every living process that this one has started, at any remove. Orphans are adopted."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


class Run:
    """One trainer, and what it has told."""

    def __init__(self, pipeline, corpus, folder, workers, most_bytes=0):
        places = {"PACKHORSE_CACHE": str(folder / "cache"), "TMPDIR": str(folder / "temporary")}
        (folder / "temporary").mkdir(parents=True, exist_ok=True)
        arguments = map(str, (pipeline, corpus, folder / "checkpoint", workers, most_bytes))
        self.process = subprocess.Popen(
            [sys.executable, "-m", "faults.trainer", *arguments],
            stdout=subprocess.PIPE,
            env=os.environ | places | {"PACKHORSE_PROGRESS": "0"},
        )
        self.told, self.phase = [], "starting"
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self):
        for line in self.process.stdout:
            self.told.append(words := json.loads(line))
            self.phase = words[0] if words[0] in ("building", "loading") else self.phase

    def reach(self, *phases, lines=0):
        """Wait for one of the phases and for so many more lines, or until the trainer has ended."""
        deadline, lines = time.monotonic() + _PATIENCE, len(self.told) + lines
        while (self.phase not in phases or len(self.told) < lines) and self.process.poll() is None:
            require(time.monotonic() < deadline, f"the trainer hangs in {self.phase}")
            time.sleep(0.002)

    def end(self):
        """Wait for the trainer, after which all that it started must end unaided."""
        self.reach()
        deadline = time.monotonic() + 10
        while left := descendants():
            require(time.monotonic() < deadline, f"processes are left: {left}")
            time.sleep(0.01)
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        self._listener.join()
        self.process.stdout.close()
        return {words[1]: words[2] for words in self.told if words[0] == "batch"}


def disturb(run, cache, chance):
    """Do a few things to a run at random moments. Gives the name and the phase of each."""
    run.reach("loading", *["building"] * (chance.random() < 0.4))
    while True:
        # By the clock alone, a busy machine would have all workers killed before their first batch.
        if run.phase == "loading" and chance.random() < 0.7:
            run.reach("loading", lines=chance.randrange(1, 40))
        time.sleep(chance.uniform(0, 0.1 if run.phase == "loading" else 1))
        if run.process.poll() is not None:
            return
        phase, draw = run.phase, chance.random()
        if draw < 0.15:
            run.process.kill()
            yield "parent killed", phase
            return
        if draw < 0.19:
            if entries := sorted(cache.glob("store-*")):
                # At once, as `packhorse cache clear` does it.
                shutil.rmtree(chance.choice(entries).rename(cache.with_name("removed")))
                yield "entry removed", phase
        elif workers := [each for each in descendants() if each.pid != run.process.pid]:
            with contextlib.suppress(psutil.NoSuchProcess):
                chance.choice(workers).kill()
                yield "worker killed", phase


def soak(pipeline, corpus, folder, expected, chance, counts, enough):
    """One training, from an empty cache to its last batch, however many runs that takes."""
    seen, finished = {}, False
    while not finished:
        calm = enough()
        full = not calm and pipeline != "streamed" and chance.random() < (0.1 if seen else 0.4)
        run = Run(pipeline, corpus, folder, 2, chance.randrange(1, 300_000) if full else 0)
        done = [] if calm else list(disturb(run, folder / "cache", chance))
        batches, causes = run.end(), {name for name, _ in done} | ({"full disk"} if full else set())
        counts.update(["runs", *(f"{name} in {phase}" for name, phase in done)])
        wrong = [step for step in batches if batches[step] != expected[step]]
        require(not wrong, f"the batches at {wrong} differ after {done}")
        seen |= batches
        how, *error = run.told[-1]
        if how == "refused":
            allowed = [_ALLOWED[name] for name in causes & _ALLOWED.keys()]
            fitting = any(error[0] == kind and words in error[1] for kind, words in allowed)
            require(fitting, f"{error} after {done}")
            counts["full disk" if "disk is full" in error[1] else error[0]] += 1
        elif how != "finished":
            require(run.process.returncode == -9, f"the trainer crashed after {done}")
        print(dict(sorted(counts.items())), flush=True)
        finished = how == "finished" and run.process.returncode == 0
    require(seen == expected, "batches are missing")
    hidden = [
        each for each in (folder / "cache").glob(".*") if each.name != ".digests"
    ]  # It is kept.
    left = [*hidden, *(folder / "temporary").iterdir()]
    require(not left, f"files are left: {left}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pipeline", choices=WRITERS, default="stored")
    parser.add_argument(
        "--portable", action="store_true", help="run workers as on macOS and Windows"
    )
    asked = parser.parse_args()
    os.environ["PACKHORSE_PORTABLE_WORKERS"] = str(int(asked.portable))
    require(not ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0), "can't adopt orphans")
    chance, counts, shared = random.Random(asked.seed), Counter(), set(os.listdir("/dev/shm"))

    def enough():
        return sum(number for name, number in counts.items() if "killed" in name) >= asked.kills

    with tempfile.TemporaryDirectory(prefix="packhorse-soak-") as top:
        try:
            (corpus := Path(top, "corpus")).mkdir()
            WRITERS[asked.pipeline](corpus, chance)
            expected = (run := Run(asked.pipeline, corpus, Path(top, "undisturbed"), 0)).end()
            require(run.told[-1] == ["finished"], f"the undisturbed run told {run.told[-1]}")
            while not enough():
                folder = Path(top, str(counts["trainings"]))
                soak(asked.pipeline, corpus, folder, expected, chance, counts, enough)
                counts["trainings"] += 1
        finally:
            for process in descendants():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
    require(not (left := set(os.listdir("/dev/shm")) - shared), f"shared memory is left: {left}")
    print(f"{counts['trainings']} trainings gave the undisturbed batches, and nothing is left.")


if __name__ == "__main__":
    main()
