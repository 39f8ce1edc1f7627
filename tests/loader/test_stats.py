import io
import json
import time

import pytest
from helpers import documents, loader, numbers
from tqdm import tqdm

import packhorse as ph


def decode(row):
    time.sleep(0.004)
    return row


@pytest.mark.parametrize("workers", [0, 1])
def test_time_is_given_by_function_and_split_between_waiting_and_training(workers):
    with loader(numbers(20).map(decode).map(dict).map(dict).batch(5), workers=workers) as source:
        for _ in source:
            time.sleep(0.002)
    stats = source.stats()
    assert set(stats.stages) == {"decode", "dict", "dict (2)", "reading and collating"}
    assert stats.stages["decode"] >= 0.08
    assert stats.step_seconds >= 0.008
    assert stats.wait_seconds > 0
    assert json.loads(json.dumps(stats.to_dict()))["advice"] == str(stats).splitlines()[-1]


@pytest.mark.parametrize(
    ("facts", "advice"),
    [
        ({"batches": 0}, "Nothing has been loaded"),
        ({"waiting": 0.01}, "is not waiting for data"),
        ({"waiting": 0.01, "padding": 0.6}, "60% is padding"),
        (
            {"waiting": 0.4, "stages": {"decode": 2.0}, "reason": "workers=0"},
            "40% of the time, mostly for decode",
        ),
        ({"waiting": 1.0, "step_seconds": 0.0}, "top speed"),
    ],
)
def test_the_advice_fits_the_figures(facts, advice):
    assert advice in ph.Stats(**{"batches": 10, "step_seconds": 5.0, **facts}).advice


def test_a_functions_name_can_not_act_on_the_terminal():
    assert "\x1b" not in str(
        ph.Stats(batches=1, step_seconds=1, waiting=0.5, stages={"\x1b[2J": 1.0})
    )


def test_tqdm_shows_each_epochs_own_total():
    source = loader(documents(range(1, 60)).shuffle().pack(64, window=7).batch(1))
    for _ in range(3):
        screen = io.StringIO()
        steps = sum(1 for _ in tqdm(source, file=screen))
        assert f"{steps}/{steps}" in screen.getvalue().split("\r")[-1]
