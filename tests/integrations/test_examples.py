import os
import runpy
import sys

import pytest
from helpers import ROOT
from integrations import stacks

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("stack", ["trainer", "accelerate", "lightning", "fabric"])
def test_an_example_learns_and_finds_its_checkpoint(stack, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(sys, "argv", [stack, str(tmp_path)])
    results = []
    for _ in range(2):
        runpy.run_path(f"{ROOT}/examples/with_{stack}.py", run_name="__main__")
        results.append(capsys.readouterr().out.splitlines()[-1])
    stacks.check_loss_falls(results[0])
    assert results[1] == results[0]
