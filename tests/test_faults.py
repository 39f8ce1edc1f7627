"""The fuzzer's targets reach into private names, so they are kept working here, without atheris."""

import contextlib
import sys

import pytest
from helpers import ROOT

import packhorse as ph

sys.path.append(str(ROOT))
from faults import TARGETS, target
from faults.edits import Chance, Untouched


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", TARGETS)
def test_a_target_reads_whole_input_and_refuses_some_that_is_damaged(name, tmp_path, monkeypatch):
    monkeypatch.setenv("PACKHORSE_CACHE", str(tmp_path / "cache"))
    run, read = target(name, tmp_path), 0
    for seed in range(5):
        list(run(Untouched(seed)))
    for seed in range(20):
        with contextlib.suppress(ph.PackhorseError):
            read += len(list(run(Chance(seed))))
    assert read < 20
