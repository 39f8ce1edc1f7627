"""Writes down all that a user can see of a pipeline, as lines of text under the name of each aspect.

Cache keys hold each file's full path and time. So inputs are named through ``/proc/self/cwd``, which
is the same text in any folder, and ``dated`` gives them all one time.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

import packhorse as ph

IN, OUT = Path("/proc/self/cwd/in"), Path("/proc/self/cwd/out")
TIME = 10**9
FACTS = ["rows", "sources", "epoch", "step", "filler", "dummy_image", "lengths", "step_targets"]
COUNTS = ["batches", "fillers", "rows", "tokens", "padding", "dropped_rows", "truncated_rows"]
COUNTS += ["empty_rows", "dropped_tokens", "skipped_rows", "skipped_shards", "skipped_steps"]
MEMBERS = ["column_names", "vocab_size", "eos_id", "pad_id", "classes", "rate"]
KINDS = [ph.PackedBatch, ph.Batch, dict, tuple, list]

cleanup = contextlib.ExitStack()
"""What a case has started, such as a server. It is closed when the case ends."""


def dated(path):
    """The path, once every input has the fixed time."""
    for file in IN.rglob("*"):
        if file.is_file() and file.stat().st_mtime != TIME:
            os.utime(file, (TIME, TIME))
    return path


def digest(data):
    return hashlib.sha256(data).hexdigest()[:10]


def spelled(value):
    """A value as text, with its types. It has no name of a class that is not public."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.hasobject:
            return f"object{value.shape}{spelled(value.tolist())}"
        values = value.tolist() if value.size <= 200 else digest(value.tobytes())
        return f"{value.dtype.str}{value.shape}{values}"
    if isinstance(value, Image.Image):
        return f"image {value.mode} {spelled(np.asarray(value))}"
    if isinstance(value, ph.Classes):
        return f"classes {list(value.names)}"
    if dataclasses.is_dataclass(value):
        return f"dataclass {spelled(dataclasses.asdict(value))}"
    kind = next((kind.__name__ for kind in KINDS if isinstance(value, kind)), "")
    if isinstance(value, Mapping):
        return f"{kind}({', '.join(f'{key}={spelled(item)}' for key, item in value.items())})"
    if isinstance(value, tuple | list):
        return f"{kind}({', '.join(map(spelled, value))})"
    assert isinstance(value, int | float | str | bytes | date | Decimal | None), type(value)
    return repr(value)


def said(error):
    return "\n".join([f"{type(error).__name__}: {error}", *getattr(error, "__notes__", [])])


def answer(function, *arguments):
    """The result of a call as text, or the library's reason for having none."""
    try:
        return spelled(function(*arguments))
    except ph.PackhorseError as error:
        return said(error)


def inline(batches, **options):
    return ph.Loader(batches, **{"tensors": "numpy", "workers": 0, "epoch": 0, **options})


@dataclasses.dataclass
class Run:
    """Batches for a Loader with more ``options``. ``steps`` cuts short an epoch that never ends."""

    batches: ph.Dataset | ph.Stream
    options: dict = dataclasses.field(default_factory=dict)
    steps: int | None = None


def _describe(data, notes):
    notes["repr"].append(repr(data))
    notes["members"] += [f"{name} {answer(getattr, data, name)}" for name in MEMBERS]
    if isinstance(data, ph.Dataset):
        notes["members"].append(f"len {answer(len, data)}")
        notes["members"].append(f"counts {answer(lambda: sorted(data.counts.items()))}")
        notes["members"].append(f"num_tokens {answer(getattr, data, 'num_tokens')}")
        notes["origins"].append(answer(lambda: str(data.origin(0))))


def _note_batch(place, batch, notes):
    notes["batches"].append(f"{place} {spelled(batch)}")
    facts = [f"{name}={answer(getattr, batch, name, 'absent')}" for name in FACTS]
    if isinstance(batch, ph.PackedBatch):
        facts.append(f"segment_ids={spelled(batch.segment_ids())}")
    notes["facts"].append(f"{place} {' '.join(facts)}")


def _run_rank(run, rank, world_size, notes):
    """Two epochs on one rank. It returns the state after the first step of the optimiser."""
    states = []
    with inline(run.batches, rank=rank, world_size=world_size, **run.options) as loader:
        for epoch in range(2):
            place = f"rank {rank}/{world_size} epoch {epoch}"
            loader.set_epoch(epoch)
            notes["len"].append(f"{place} {answer(len, loader)}")
            for step, batch in enumerate(islice(loader, run.steps)):
                _note_batch(f"{place} step {step}", batch, notes)
                states.append(loader.state_dict())
                notes["states"].append(f"{place} step {step} {states[-1]}")
                if step < 3 and len(getattr(batch, "rows", ())) < 100:  # They are slow to list.
                    notes["origins"].append(f"{place} step {step} {answer(loader.origins)}")
            stats = loader.stats()
            notes["stats"].append(f"{place} { {name: getattr(stats, name) for name in COUNTS} }")
        notes["states"].append(f"rank {rank}/{world_size} end {loader.state_dict()}")
        notes["loader repr"].append(repr(loader))
    return states[run.options.get("accumulate", 1) - 1]


def of_batches(make, notes):
    """Every batch of a pipeline on one, two and three ranks, and those that follow a resume."""
    run = made if isinstance(made := make(), Run) else Run(made)
    _describe(run.batches, notes)
    ranks = [(rank, world_size) for world_size in (1, 2, 3) for rank in range(world_size)]
    states = {each: _run_rank(run, *each, notes) for each in ranks}

    def resumed():
        with inline(run.batches, rank=1, world_size=3, **run.options) as loader:
            loader.load_state_dict(states[0, 2])
            return list(loader.take(2))

    notes["resumed"].append(answer(resumed))


def of_rows(make, notes):
    """The rows of a dataset, its fingerprint as a state has it, and a store that is made of it."""
    _describe(data := make(), notes)
    notes["rows"] += map(spelled, data)
    with inline(data) as loader:
        notes["states"].append(str(loader.state_dict()))
    _describe(saved := data.save(OUT / "saved"), notes)
    notes["saved rows"] += map(spelled, saved)


def of_refusal(make, notes):
    """The error that a call must raise."""
    try:
        make()
    except (ph.PackhorseError, ZeroDivisionError) as error:  # The latter is from a user's function.
        notes["error"].append(said(error))
    else:
        raise AssertionError("It was not refused.")


def _note_stores(cache, notes):
    """Entries of the cache are sorted by their contents, so that a new key changes only the keys."""
    entries = sorted(cache.glob("store-*"))
    notes["keys"] += [entry.name for entry in entries]
    arrays = []
    for folder in [*entries, OUT]:
        lines = []
        for file in sorted(file for file in folder.rglob("*") if file.is_file()):
            name, data = file.relative_to(folder), file.read_bytes()
            if file.name == "manifest.json":
                notes["keys"].append(f"{name} {json.loads(data)['recipe']}")
                notes["manifests"] += data.decode().splitlines(keepends=True)
            elif file.suffix != ".lock":
                lines.append(f"{name} {len(data)} {digest(data)}")
        arrays.append(lines)
    notes["arrays"] += [line for lines in sorted(arrays) for line in lines]


def record(how, make):
    """Run a case in the working folder and the cache, both empty. It gives each aspect's lines."""
    notes, cache = defaultdict(list), Path(os.environ["PACKHORSE_CACHE"])
    IN.mkdir()
    with cleanup, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ph.PackhorseWarning)
        warnings.filterwarnings("ignore", ".*done again in every run")  # It depends on the clock.
        how(make, notes)
    notes["warnings"] += [str(w.message) for w in caught if w.category is ph.PackhorseWarning]
    if how is not of_refusal:
        _note_stores(cache, notes)

    def anywhere(line):
        line = line.replace(str(cache), "CACHE").replace(os.getcwd(), "FOLDER")
        return re.sub(r"127\.0\.0\.1:\d+", "SERVER", line)

    return {aspect: list(map(anywhere, lines)) for aspect, lines in notes.items() if lines}
