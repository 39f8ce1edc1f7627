"""Every adapter that is handed a model refuses one that would misread its batches."""

import importlib
import os
from unittest import mock

import pytest
import torch
from families import LEAKING, tiny
from integrations import stacks
from integrations.test_transformers import trainer_for

import packhorse as ph

pytestmark = pytest.mark.slow
DOCS = ph.from_tokens([list(range(5, 5 + length)) for length in (9, 6, 7, 8, 3, 12)])
PACKS = DOCS.pack(16).batch(2)


def as_it_is(model, batch):
    return model(**batch).loss


def with_trainer(folder, model, data, step=as_it_is, evaluate=False, **options):
    trainer = trainer_for(
        folder, model, data, max_steps=2, gradient_accumulation_steps=1, **options
    )
    trainer.compute_loss = lambda model, batch, return_outputs=False, **_: (
        (step(model, batch), {}) if return_outputs else step(model, batch)
    )
    trainer.evaluate(data) if evaluate else trainer.train()


def with_accelerate(folder, model, data, step=as_it_is, evaluate=False):
    from accelerate import Accelerator

    from packhorse.integrations.accelerate import prepare, prepare_evaluation

    accelerator = Accelerator(cpu=True)
    batches = (prepare_evaluation if evaluate else prepare)(accelerator, data)
    model = accelerator.prepare(model)
    list(batches)  # A loop that does not call the model has not checked it.
    for batch in batches:
        step(model, batch)


def with_lightning(folder, model, data, step=as_it_is, evaluate=False, **options):
    with mock.patch.dict(os.environ):
        runs = importlib.import_module("integrations.lightning_runs")
        module = runs.Unhurried()
        module.model = model
        module.training_step = module.test_step = lambda batch: step(model, batch)
        trainer = runs.trainer_for(max_epochs=1, accumulate_grad_batches=1, **options)
        (trainer.test if evaluate else trainer.fit)(module, runs.DataModule(data, test=data))


ADAPTERS = pytest.mark.parametrize("run", [with_trainer, with_accelerate, with_lightning])


@ADAPTERS
@pytest.mark.parametrize("evaluate", [False, True])
def test_a_model_that_leaks_is_refused_before_it_learns_and_takes_padded_batches(
    run, evaluate, tmp_path
):
    model = tiny("bloom").bfloat16()
    before = stacks.weights(model)
    for _ in range(2):
        with pytest.raises(ph.PipelineError, match="BloomForCausalLM does not keep"):
            run(tmp_path, model, PACKS, evaluate=evaluate)
    assert stacks.weights(model).equal(before)
    run(tmp_path, model, DOCS.bucket(max_tokens=32, labels=True), evaluate=evaluate)


def test_a_model_that_leaks_is_refused_isolated_windows_and_takes_plain_ones(tmp_path):
    model = tiny("bloom")
    with pytest.raises(ph.PipelineError, match=r"does not keep.*windows\(length, labels=True\)"):
        with_accelerate(tmp_path, model, DOCS.windows(16, isolate=True).batch(2))
    with_accelerate(tmp_path, model, DOCS.windows(16, labels=True).batch(2))


@ADAPTERS
def test_the_model_is_checked_as_the_step_calls_it(run, tmp_path):
    def without_positions(model, batch):
        return model(batch["input_ids"], labels=batch["labels"]).loss

    def padded(model, batch):
        return model(**batch, attention_mask=batch.segment_ids() > 0).loss

    def masked(model, batch):
        return model(**batch, attention_mask=batch.dense_mask()).loss

    def in_planes(model, batch):
        return model(**batch | {"position_ids": batch["position_ids"].expand(4, -1, -1)}).loss

    for step in (without_positions, padded):
        with pytest.raises(ph.PipelineError, match="LlamaForCausalLM does not keep"):
            run(tmp_path, tiny("llama"), PACKS, step)
    with pytest.raises(ph.PipelineError, match="sliding window of 4 .* Leave the mask out"):
        run(tmp_path, tiny("mistral", sliding_window=4), PACKS, masked)
    run(tmp_path, tiny("mistral", sliding_window=4), PACKS)

    with pytest.raises(ph.PipelineError, match="does not keep"):
        run(tmp_path, tiny("qwen2_vl", **LEAKING["qwen2_vl"]), PACKS)
    for step in (masked, in_planes):
        run(tmp_path, tiny("qwen2_vl", **LEAKING["qwen2_vl"]), PACKS, step)


@pytest.mark.parametrize("where", ["wrapper", "in place", "step"])
def test_a_model_that_is_compiled_into_one_graph_is_checked(where, tmp_path):
    options = {"backend": "eager", "fullgraph": True}
    torch.compiler.reset()

    def compiled(model):
        if where == "in place":
            model.compile(**options)
        return torch.compile(model, **options) if where == "wrapper" else model

    def step(model, batch):
        return model(**batch)["loss"]

    step = torch.compile(step, **options) if where == "step" else step
    with_accelerate(tmp_path, compiled(stacks.Bigram()), PACKS, step)
    with pytest.raises(ph.PipelineError, match="does not keep"):
        with_accelerate(tmp_path, compiled(Recurrent()), PACKS, step)


class Recurrent(stacks.Bigram):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Sequential(self.inner)
        self.inner.register_forward_hook(lambda *call: call[2].cumsum(1))


def test_a_model_of_ones_own_that_gives_only_a_loss_is_checked(tmp_path):
    with pytest.raises(ph.PipelineError, match="Recurrent does not keep"):
        with_trainer(tmp_path, Recurrent(), PACKS, lambda model, batch: model(**batch)["loss"])


def test_a_model_is_checked_once_and_learns_as_if_it_had_not_been(tmp_path):
    """Under autocast, which keeps the weights that it has cast, and with dropout."""
    model, plain = (tiny("llama", attention_dropout=0.5) for _ in range(2))
    calls = []
    model.lm_head.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    with_lightning(tmp_path, model, PACKS, precision="bf16-mixed")
    assert calls == [False] * 4 + [True] * 2

    stacks.Bigram()  # It seeds the generator, as it did in the Lightning module.
    optimizer = torch.optim.SGD(plain.parameters(), lr=stacks.RATE)
    for batch in ph.Loader(PACKS, epoch=0):
        with torch.autocast("cpu"):
            loss = plain(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert stacks.weights(model).equal(stacks.weights(plain))


@ADAPTERS
def test_a_classifier_that_would_pool_the_padding_is_refused(run, tmp_path):
    rows = ph.from_dict({"input_ids": [[5, 6, 7], [8], [9, 10], [11]], "topic": [0, 1, 0, 1]})
    model = tiny("gpt2", "SequenceClassification", pad_token_id=2)
    with pytest.raises(ph.PipelineError, match="padded with 0.*pad_id=2 .*pad_token_id = 0"):
        run(tmp_path, model, rows.batch(2, labels="topic"))
    right = rows.batch(2, labels="topic", pad_id=2)
    run(tmp_path, model, right)
    padded = model.eval()(**ph.Loader(right)[0]).logits[1]
    torch.testing.assert_close(padded, model(torch.tensor([[8]])).logits[0])

    def collate(rows):
        ids = [torch.tensor(row["input_ids"]) for row in rows]
        ids = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True, padding_value=3)
        return {
            "input_ids": ids,
            "attention_mask": ids != 3,
            "labels": torch.zeros(len(ids)).long(),
        }

    with pytest.raises(ph.PipelineError, match="padded with 3.*Pad with 2"):
        run(tmp_path, model, rows.batch(2, collate=collate))
    model.config.pad_token_id = 3
    run(tmp_path, model, rows.batch(2, collate=collate))
    with pytest.raises(ph.PipelineError, match="padded with 2"):
        run(tmp_path, model, right)

    # These never look at the id.
    run(tmp_path, model, rows.batch(2, labels="topic", side="left"))
    run(tmp_path, tiny("gpt2", pad_token_id=2), DOCS.batch(2, labels=True))
    run(tmp_path, tiny("bert", "SequenceClassification"), right)
