"""The examples run, and do what they say."""

import re
import runpy
import sys

import numpy as np
import pytest
from helpers import ROOT, hub, output_of, real
from manual import MODELS

import packhorse as ph

LEARNERS = {"wine": 0.85, "topics": 0.95, "photos": 0.85, "segmentation": 0.8}
FINE_TUNERS = ["finetune", "image_chat"]


def test_every_example_is_run_by_a_test():
    from integrations.test_examples import test_an_example_learns_and_finds_its_checkpoint as test

    (stacks,) = (mark.args[1] for mark in test.pytestmark if mark.name == "parametrize")
    sources = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    names = [*LEARNERS, *FINE_TUNERS, *(f"with_{stack}" for stack in stacks)]
    names += re.findall(r"ROOT\W+examples/(\w+)\.py", sources)
    found = {path.name for path in (ROOT / "examples").iterdir()} - {"__pycache__"}
    assert found == {f"{name}.py" for name in names}


@pytest.mark.slow
def test_pretraining_resumes_to_the_same_losses():
    out = output_of([sys.executable, ROOT / "examples/pretrain.py"])
    first, last = map(float, re.search(r"from (\S+) to (\S+)", out).groups())
    assert last < 0.7 * first
    assert "has the same losses" in out


@pytest.mark.parametrize(
    ("name", "data", "least"),
    [
        *((name, None, least) for name, least in LEARNERS.items()),
        ("wine", "tables/wine/winequality-red.csv", 0.70),
        ("topics", "text/sib200/ben_Beng", 0.50),
        ("photos", "images/clothing", 0.25),
    ],
)
@pytest.mark.slow
def test_an_example_reaches_its_stated_accuracy(name, data, least, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *([str(real(data))] if data else [])])
    runpy.run_path(f"{ROOT}/examples/{name}.py", run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) >= least


@pytest.mark.slow
def test_the_segmenter_learns_and_saves_its_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["segment", "--out", str(tmp_path)])
    runpy.run_path(f"{ROOT}/examples/segment.py", run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) >= 0.8
    assert ph.read(tmp_path / "batch.png")[0]["image"].size == (1000, 300)
    saved = ph.volumes(str(tmp_path / "prediction_*"))
    assert [row["image"].max() for row in saved] == [1, 1]
    assert not np.allclose(*saved["spacing"])


@pytest.mark.parametrize("name", FINE_TUNERS)
@pytest.mark.slow
def test_a_fine_tuning_example_lowers_its_loss(name, monkeypatch, capsys):
    list(map(hub, MODELS[1:]))
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(f"{ROOT}/examples/{name}.py", run_name="__main__")
    first, last = map(float, re.search(r"from (\S+) to (\S+)", capsys.readouterr().out).groups())
    assert last < first * 2 / 3


@pytest.mark.slow
def test_a_run_in_stages_is_killed_and_finishes_its_budget_at_another_length():
    out = output_of([sys.executable, ROOT / "examples/pretrain_stages.py"])
    before, after = out.split("Killed")
    assert "step 10: 2 x 8 x 64 tokens" in before
    assert "step 40: 1 x 2 x 256 tokens" in after
    losses = list(map(float, re.findall(r"loss (\S+)", out)))
    assert losses[-1] < 0.7 * losses[0]
    totals = {
        k: int(n.replace(",", "")) for k, n in re.findall(r"(\w+): (\S+) tokens in all", after)
    }
    # A budget ends with a whole document, and the longest has about 6,000 tokens.
    assert 60_000 <= sum(totals.values()) < 67_000
    assert totals["code"] == pytest.approx(14_000, abs=3_000)
