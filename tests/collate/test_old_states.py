"""States that were saved before masks were honoured resume to the same token ids."""

import json

import numpy as np
import pytest
from helpers import ROOT, loader

import packhorse as ph

LENGTHS = [3, 9, 5, 2, 7, 4, 11, 6]
IDS = [list(range(20 * row, 20 * row + n)) for row, n in enumerate(LENGTHS)]


def masked():
    return ph.from_dict(
        {"input_ids": IDS, "completion_mask": [[0] + [1] * (n - 1) for n in LENGTHS]}
    )


def sounds():
    return ph.from_dict({"input_ids": IDS, "audio": [np.zeros(10 * n) for n in LENGTHS]})


PIPELINES = {
    "packs": lambda: masked().shuffle(1).pack(8).batch(1),
    "windows": lambda: masked().shuffle(1).windows(4).batch(2),
    "buckets": lambda: masked().shuffle(1).bucket(2, labels=True),
    "sound": lambda: sounds().bucket(max_tokens=12, lengths="input_ids"),  # It had no lengths=.
}


@pytest.mark.parametrize("name", PIPELINES)
def test_an_old_state_resumes_to_the_same_ids(name):
    saved = json.loads((ROOT / "tests/golden/masked-states-v1.json").read_text())[name]
    resumed = loader(PIPELINES[name]())
    resumed.load_state_dict(saved["state"])
    assert [batch["input_ids"].tolist() for batch in resumed] == saved["rest"]
