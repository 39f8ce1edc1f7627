"""Each adapter resumes a checkpoint at another length when that is allowed, and only then."""

import re

import pytest
import torch
from helpers import documents
from integrations import stacks
from integrations.test_transformers import llama, trainer_for

import packhorse as ph
from packhorse.integrations.accelerate import prepare

pytestmark = pytest.mark.slow
REFUSED = r'allow=\["length"\]'


def packs(length):
    return documents(stacks.LENGTHS).shuffle(seed=14).pack(length).batch(1)


def check_goes_on(before, after):
    """No document comes twice, and the later packs hold more than the first length could."""
    before, after = ([each["documents"] for each in notes] for notes in (before, after))
    tokens = [token for batch in before + after for text in batch for token in text]
    assert len(tokens) == len(set(tokens))
    assert all(sum(map(len, batch)) > 16 for batch in after)
    assert len(before) == len(after) == 4


def test_the_trainer(tmp_path):
    first = trainer_for(tmp_path, llama(), packs(16), max_steps=2, save_strategy="steps")
    first.train()
    second = trainer_for(tmp_path, llama(), packs(32), max_steps=4)
    with pytest.raises(ph.StateError, match=REFUSED):
        second.train(resume_from_checkpoint=True)
    second.train(resume_from_checkpoint=True, allow=["length"])
    check_goes_on(first.notes, second.notes)

    checkpoint = f"{tmp_path}/checkpoint-2"
    with pytest.raises(ph.PipelineError, match="Set max_steps: ") as refusal:
        trainer_for(tmp_path, llama(), packs(64)).train(checkpoint, allow="length")
    steps = int(re.search(r"max_steps: (\d+)", str(refusal.value))[1])
    (third := trainer_for(tmp_path, llama(), packs(64), max_steps=steps)).train(
        checkpoint, allow="length"
    )
    texts = [text for note in first.notes + third.notes for text in note["documents"]]
    assert sorted(token for text in texts for token in text) == [*range(1, stacks.VOCABULARY)]


def test_lightning(tmp_path):
    from integrations import lightning_runs as runs

    before = runs.fit(tmp_path, data=runs.DataModule(packs(16), steps=8))["notes"]
    with pytest.raises(ph.StateError, match=REFUSED):
        runs.fit(tmp_path, "batch-4", runs.DataModule(packs(32), steps=8))
    after = runs.fit(tmp_path, "batch-4", runs.DataModule(packs(32), steps=8, allow="length"))
    check_goes_on(before[:4], after["notes"][:4])


def test_accelerate_and_fabric(tmp_path):
    from accelerate import Accelerator
    from lightning import Fabric

    from packhorse.integrations.lightning import setup

    def notes(rounds):
        return [stacks.note(batch, torch.zeros(())) for batch in rounds]

    first, second, fabric = Accelerator(cpu=True), Accelerator(cpu=True), Fabric(accelerator="cpu")
    before = notes(rounds := prepare(first, packs(16), steps=4))
    first.save_state(tmp_path / "accelerate")
    fabric.save(tmp_path / "fabric", {"data": rounds})

    rounds = prepare(second, packs(32), steps=4, allow=["length"])
    second.load_state(tmp_path / "accelerate")
    check_goes_on(before, notes(rounds))
    rounds = setup(fabric, packs(32), steps=4, allow=["length"])
    fabric.load(tmp_path / "fabric", {"data": rounds}, weights_only=True)
    check_goes_on(before, notes(rounds))
