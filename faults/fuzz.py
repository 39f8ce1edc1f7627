"""Fuzz one parser: ``python -m faults.fuzz TARGET --seconds N``. The exit status is 1 on a fault."""

import argparse
import faulthandler
import gc
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path
from types import FunctionType

import atheris

from faults import TARGETS, target
from faults.edits import Untouched

_HANG_SECONDS, _MOST_BYTES = 5, 4 << 30
# Numba can't compile instrumented code, so no module here may have a kernel.
_TRACED = [
    "loader.state",
    "loader.skips",
    "loader.streams",
    "streams",
    "plan.deal",
    "store.manifest",
    "store.read",
    "store.layout",
    "sources.column_data",
    "formats.tar",
    "formats.foreign.megatron",
    "formats.foreign.flat",
    "formats.foreign.mds",
    "formats.foreign.tars",
    "formats.foreign.saved",
    "formats.foreign.indexes",
    "formats.conll",
    "formats.detection",
    "formats.dicom",
    "scans.dicom",
    "scans.task_lists",
    "scans.cached",
    "media.dicom_images",
    "media.durations",
    "media.segments",
    "media.sound_windows",
    "api.joining",
    "api.concat",
    "integrations",
    "fitted",
    "preparing",
]


class Hang(BaseException):
    """An input has taken too long."""


def _hang(*_):
    # Compiling a kernel is slow, and happens once.
    if not any("numba" in frame.filename for frame in traceback.extract_stack()):
        raise Hang


def _target(name, folder):
    kernels = Path(tempfile.gettempdir()) / f"packhorse-bounds-{os.getuid()}"
    os.environ.update(NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=str(kernels))
    os.environ.update(PACKHORSE_CACHE=str(folder / "cache"), PACKHORSE_PROGRESS="0")
    run = target(name, folder)
    for seed in range(20):  # For the imports that are made late.
        list(run(Untouched(seed)))
    traced = tuple(f"packhorse.{module}" for module in _TRACED)
    for function in [each for each in gc.get_objects() if type(each) is FunctionType]:
        if str(function.__globals__.get("__name__")).startswith(traced):
            atheris.instrument_func(function)
    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--replay", metavar="HEX", help="run only the input that a report gave")
    asked = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="packhorse-fuzz-"))
    warnings.simplefilter("ignore")
    run = _target(asked.target, folder)
    from packhorse import PackhorseError

    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    signal.signal(signal.SIGPROF, _hang)
    faulthandler.enable()
    counts, faults, end = Counter(), set(), time.monotonic() + asked.seconds

    print(f"After a crash, the --replay argument is in {folder / 'latest'}", flush=True)

    def one(data):
        (folder / "latest").write_text(data.hex())
        steps = run(atheris.FuzzedDataProvider(data))
        what = next(steps)
        try:
            try:
                signal.setitimer(signal.ITIMER_PROF, _HANG_SECONDS, _HANG_SECONDS)
                next(steps, None)
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        except PackhorseError:
            counts["refused"] += 1
        except (Exception, Hang) as error:
            ours = [f for f in traceback.extract_tb(error.__traceback__) if "faults" not in f[0]]
            ours = [frame for frame in ours if "packhorse" in frame.filename][-3:]
            if (key := (type(error), *[(f.filename, f.lineno) for f in ours[-1:]])) not in faults:
                faults.add(key)
                print(f"FAULT {repr(error)[:200]}\n  --replay {data.hex()}\n  {what}")
                print("".join(traceback.format_list(ours)), flush=True)
        counts["inputs"] += 1
        if asked.replay is not None or time.monotonic() > end:
            print(f"{asked.target}: {dict(counts)}, {len(faults)} distinct faults", flush=True)
            shutil.rmtree(folder)
            os._exit(bool(faults))  # libFuzzer never returns.

    if asked.replay is not None:
        one(bytes.fromhex(asked.replay))
    (corpus := folder / "corpus").mkdir()
    generator = random.Random(asked.seed)
    for number in range(300):
        (corpus / str(number)).write_bytes(generator.randbytes(48))
    flags = [f"-seed={asked.seed}", "-max_len=64", "-timeout=90", "-verbosity=0"]
    flags += ["-rss_limit_mb=0", f"-artifact_prefix={folder}/"]
    atheris.Setup([sys.argv[0], *flags, str(corpus)], one)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
