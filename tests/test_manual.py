"""The examples run, and so does every Python block in the manual."""

import re
import sys

import pytest
import torch
import transformers
from helpers import ROOT, hub, output_of, write_jsonl

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_in(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def test_pretraining_resumes_to_the_same_losses():
    out = output_of([sys.executable, ROOT / "examples/pretrain.py"])
    first, last = map(float, re.search(r"from (\S+) to (\S+)", out).groups())
    assert last < 0.7 * first
    assert "has the same losses" in out


@pytest.mark.parametrize("page", list(filter(blocks_in, PAGES)), ids=lambda page: page.name)
def test_the_code_in_the_manual_runs(page, tmp_path, monkeypatch):
    """A page's blocks share their names, and may use `model` and the files in `corpus/`."""
    if "openai-community/gpt2" in "".join(blocks_in(page)):
        hub("openai-community/gpt2")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus").mkdir()
    write_jsonl(
        tmp_path / "corpus/a.jsonl",
        [{"text": f"Text number {n}. " * (n % 5 + 1)} for n in range(100)],
    )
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
