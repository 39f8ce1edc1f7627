"""The examples run, and so does every Python block in the manual."""

import re
import runpy
import sys

import numpy as np
import pytest
import soundfile
import torch
import transformers
from helpers import ROOT, hub, output_of, photos, real, write_jsonl
from scans import pairs

import packhorse as ph

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODELS = [
    "openai-community/gpt2",
    *(f"HuggingFaceTB/Smol{n}-Instruct" for n in ("LM2-135M", "VLM-256M")),
]


def blocks_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def test_pretraining_resumes_to_the_same_losses():
    out = output_of([sys.executable, ROOT / "examples/pretrain.py"])
    first, last = map(float, re.search(r"from (\S+) to (\S+)", out).groups())
    assert last < 0.7 * first
    assert "has the same losses" in out


@pytest.mark.parametrize(
    ("name", "data", "least"),
    [
        ("wine", None, 0.85),
        ("topics", None, 0.95),
        ("photos", None, 0.85),
        ("wine", "tables/wine/winequality-red.csv", 0.70),
        ("topics", "text/sib200/ben_Beng", 0.50),
        ("photos", "images/clothing", 0.25),
    ],
)
def test_an_example_reaches_its_stated_accuracy(name, data, least, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *([str(real(data))] if data else [])])
    runpy.run_path(f"{ROOT}/examples/{name}.py", run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) >= least


def test_the_segmenter_learns_and_saves_its_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["segment", "--out", str(tmp_path)])
    runpy.run_path(f"{ROOT}/examples/segment.py", run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) >= 0.8
    assert ph.read(tmp_path / "batch.png")[0]["image"].size == (1000, 540)
    assert ph.volumes(tmp_path)[0]["image"].max() == 1


@pytest.mark.parametrize("name", ["finetune", "image_chat"])
def test_a_fine_tuning_example_lowers_its_loss(name, monkeypatch, capsys):
    list(map(hub, MODELS[1:]))
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(f"{ROOT}/examples/{name}.py", run_name="__main__")
    first, last = map(float, re.search(r"from (\S+) to (\S+)", capsys.readouterr().out).groups())
    assert last < first * 2 / 3


@pytest.mark.parametrize("page", list(filter(blocks_in, PAGES)), ids=lambda page: page.name)
def test_the_code_in_the_manual_runs(page, tmp_path, monkeypatch):
    """A page's blocks share their names, and may use `model` and the files that are made here."""
    for name in MODELS:
        if name in "".join(blocks_in(page)):
            hub(name)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus").mkdir()
    write_jsonl(
        tmp_path / "corpus/a.jsonl",
        [{"text": f"Text number {n}. " * (n % 5 + 1)} for n in range(100)],
    )
    orders = (f"{n},{n % 7 or ''},{n}.5,{'ab'[n % 5 == 0]},c{n % 20},it is ok" for n in range(100))
    (tmp_path / "orders.csv").write_text(
        "\n".join(["id,count,price,status,customer,note", *orders])
    )
    photos(tmp_path / "photos", {"cat": 5, "dog": 5})
    (tmp_path / "labels.csv").write_text("file,age\nphotos/cat/0.png,3\n")
    chat = {"question": "What is it?", "answer": "A cat."}
    write_jsonl(tmp_path / "train.jsonl", [chat] * 9)
    write_jsonl(tmp_path / "pictured.jsonl", [chat | {"image": "photos/cat/0.png"}])
    (tmp_path / "clips").mkdir()
    soundfile.write(tmp_path / "clips/a.wav", np.zeros(800), 8000)
    (tmp_path / "scans").mkdir()
    pairs(tmp_path / "scans", [6] * 5, (8, 8))
    cases = (f"scans/ct_{n}.nii.gz,scans/seg_{n}.nii,P{n},{n // 2}" for n in range(5))
    (tmp_path / "scans.csv").write_text("\n".join(["image,mask,case,patient", *cases]))
    config = transformers.GPT2Config(n_embd=4, n_layer=1, n_head=1, n_positions=2048)
    model = transformers.GPT2LMHeadModel(config)
    names = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.01)}
    for block in blocks_in(page):
        exec(block, names)
    assert "ph" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    names = [f"`ph.{name}`" for name in ph.__all__]
    names += [
        f"`.{name}`" for kind in (ph.Dataset, ph.Loader) for name in dir(kind) if name[0] != "_"
    ]
    assert [name for name in names if name not in page] == ["`.sampler`"]  # It is only a warning.
