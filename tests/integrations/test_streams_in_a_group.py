"""Streams on real ranks, which agree through the process group's store."""

import json
from pathlib import Path

import pytest
from integrations.test_torchrun import torchrun

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("torchrun")]


@pytest.fixture(scope="module")
def saw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streams")
    done = torchrun(2, Path(__file__).with_name("streams_job.py"), folder)
    assert done.returncode == 0, done.stderr
    assert "No word from the other ranks" not in done.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_the_weights_change_in_one_step_on_both_ranks(saw):
    steps = [one + other for one, other in zip(*(rank["scheduled"] for rank in saw), strict=True)]
    assert [name for step in steps for name in step][:401] == ["a"] * 400 + ["b"]
    assert all(len(set(step)) == 1 for step in steps)
    assert {name for rank in saw for step in rank["remixed"] for name in step} == {"a"}


def test_a_generator_that_picks_a_share_by_its_rank_is_refused(saw):
    assert all("generator's first row" in rank["refusal"] for rank in saw)
    assert "pass world_size=1" in saw[0]["refusal"]
    assert sorted(saw[0]["own"] + saw[1]["own"]) == list(range(20))
