import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import packhorse as ph

ROOT = Path(__file__).parents[1]


def real(name):
    """A public file from the folder beside the checkout, or from PACKHORSE_TEST_DATA."""
    path = Path(os.environ.get("PACKHORSE_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"the public data file {name} is not here")
    return path


def hub(name):
    """A model's name, once its tokenizer is known to be at hand."""
    import huggingface_hub

    try:
        if not isinstance(huggingface_hub.try_to_load_from_cache(name, "tokenizer.json"), str):
            huggingface_hub.hf_hub_download(name, "tokenizer.json")
    except Exception as error:
        pytest.skip(f"{name} can't be downloaded: {error}")
    return name


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def documents(lengths):
    """Documents in which no token occurs twice, and none is 0."""
    offsets = np.cumsum([0, *lengths])
    return ph.from_tokens(np.arange(1, offsets[-1] + 1), offsets)


def numbers(count):
    return ph.from_dict({"x": np.arange(count)})


def loader(batches, **options):
    return ph.Loader(batches, **{"tensors": "numpy", "epoch": 0, **options})


def described(loader):
    """A loader's state without its outlines, which also cover the names of the files."""
    return json.loads(loader.state_dict()["packhorse"]) | {"outlines": None, "check": None}


def rows_in(batches):
    return [batch.rows.tolist() for batch in batches]


def ids_in(data):
    return [row["input_ids"].tolist() for row in data]


def python(code, *arguments):
    """The command that runs some code in a new interpreter."""
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def output_of(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def workers_of(process=None):
    """The living worker processes beneath a process, by default this one."""
    found = []
    for child in (process or psutil.Process()).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if child.name() == "packhorse" or "packhorse-worker" in child.cmdline():
                found.append(child)
    return found


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def same_batches(first, second):
    first, second = list(first), list(second)
    return len(first) == len(second) > 0 and all(map(ph.testing.same_batch, first, second))


def photos(folder, classes):
    """Class folders of plain pictures. The n-th of a class is 12 + n wide, and has 10 n of red."""
    from PIL import Image

    for name, size in classes.items():
        (folder / name).mkdir(parents=True)
        for n in range(size):
            Image.new("RGB", (12 + n, 8), (10 * n, 0, 255)).save(folder / name / f"{n}.png")
    return folder
