"""KTO and GRPO on pipelines, against TRL's own trainers. Run as a script, it is one of two ranks."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from chats import HEADERS, tokenizer, turns
from helpers import write_jsonl

import packhorse as ph

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("torchrun")]
# Line breaks would merge across the end of a prompt, where TRL then begins the completion early.
TEMPLATE = HEADERS.replace("\n", "")
USUAL = {
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "disable_tqdm": True,
    "optim": "sgd",
    "learning_rate": 0.1,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "save_strategy": "no",
    "logging_steps": 1,
    "dataloader_pin_memory": False,
}
ANSWERS = [
    {"prompt": turns("What is" + " two" * (n % 3) + f" {n}?")}
    | {"completion": turns("", "four " * (n % 4) + str(n))[1:], "label": n % 3 > 0}
    for n in range(17)
]
PROMPTS = [
    {"prompt": row["prompt"], "id": n, "scale": 0.1 * n, "hints": [n] * (n % 3) or None}
    for n, row in enumerate(ANSWERS[:13])
]


def llama(seed=0):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return LlamaForCausalLM(
        LlamaConfig(
            vocab_size=len(tokenizer()), num_hidden_layers=1, initializer_range=0.2, **sizes
        )
    )


def weights(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()]).numpy()


def answers(rows=ANSWERS):
    return table(rows).chat(tokenizer(TEMPLATE), fields={"label": None})


def table(rows):
    return ph.from_dict({name: [row[name] for row in rows] for name in rows[0]})


def prompts(rows=PROMPTS, **options):
    return table(rows).chat(tokenizer(TEMPLATE), generation=True, **options)


def in_datasets(rows):
    from datasets import Dataset

    return Dataset.from_list(rows)


def kto(folder, data, own=False, **options):
    import trl

    from packhorse.integrations.trl import KTOTrainer

    args = trl.KTOConfig(str(folder), **USUAL | options)
    kind = trl.KTOTrainer if own else KTOTrainer
    return kind(llama(), llama(1), args, train_dataset=data, processing_class=tokenizer(TEMPLATE))


def grpo(folder, data, own=False, parts=None, **options):
    import trl

    from packhorse.integrations.trl import GRPOTrainer

    def score(completion_ids, trainer_state, log_extra, log_metric, **columns):
        calls.append(columns)
        return [sum(ids) % 7 + n for ids, n in zip(completion_ids, columns["id"], strict=True)]

    calls, kind = [], trl.GRPOTrainer if own else GRPOTrainer
    args = trl.GRPOConfig(str(folder), **USUAL | {"max_completion_length": 3} | options)
    parts = {"processing_class": tokenizer(TEMPLATE)} | (parts or {})
    trainer = kind(llama(), score, args, data, **parts)
    trainer.calls = calls
    return trainer


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def assert_same_training(ours, theirs, *names):
    assert np.abs(weights(theirs.model) - weights(llama())).max() > 1e-4
    np.testing.assert_allclose(weights(ours.model), weights(theirs.model), atol=1e-5)
    for name in ("loss", "grad_norm", *names):
        assert logged(ours, name) == pytest.approx(logged(theirs, name), abs=1e-4)


def kto_equals_trl(folder, ranks):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2}
    theirs = kto(folder, in_datasets(ANSWERS[:16]), own=True, **options)
    shuffled = theirs.train_dataset.select_columns(list(ANSWERS[0])).to_list()
    theirs.train()
    ours = kto(folder, answers(shuffled).batch(2), **options)
    ours.train()
    assert max(logged(theirs, "kl")) > 0
    assert_same_training(ours, theirs, "kl", "rewards/margins", "num_tokens")


def kto_resumes(folder, ranks):
    options = {"num_train_epochs": 2, "gradient_accumulation_steps": 2, "save_steps": 2}
    runs = [
        kto(folder, answers().shuffle().batch(2), save_strategy="steps", **options) for _ in "ab"
    ]
    runs[0].train()
    runs[1].train(str(folder / "checkpoint-2"))
    assert_same_training(runs[1], runs[0], "kl")


def kto_ignores_fillers(folder, ranks):
    """One row, in a step of two batches on each rank, is learned as if it were alone."""
    trainer = kto(
        folder, answers(ANSWERS[1:2]).batch(2), gradient_accumulation_steps=2, max_steps=1
    )
    ids = tokenizer(TEMPLATE).apply_chat_template(ANSWERS[1]["prompt"] + ANSWERS[1]["completion"])
    ids, model = torch.tensor([ids["input_ids"]]), llama()
    start = len(prompts()[1]["input_ids"])

    def chance(model):
        chances = model(ids).logits.log_softmax(-1)[0, start - 1 : -1]
        return chances.gather(1, ids[0, start:, None]).sum()

    ratio = chance(model) - chance(llama(1))
    loss = 1 - torch.sigmoid(0.1 * (ratio - ratio.detach().clamp(min=0)))
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    found = trainer.evaluate(answers(ANSWERS[1:2]).batch(2))
    assert found["eval_loss"] == pytest.approx(loss.item(), abs=1e-5)
    trainer.train()
    assert logged(trainer, "rewards/chosen") == pytest.approx([0.1 * ratio.item()], abs=1e-4)
    assert logged(trainer, "num_tokens") == [ids.numel()]
    assert not logged(trainer, "rewards/rejected")
    np.testing.assert_allclose(weights(trainer.model), weights(model), atol=1e-5)


def grpo_equals_trl(folder, ranks):
    """In the second case, the copies of a prompt lie in several batches, and are used twice."""
    for copies, size, more in [
        (2, 4, {}),
        (4, 2, {"steps_per_generation": 4 // ranks, "num_iterations": 2}),
    ]:
        options = {"num_generations": copies, "per_device_train_batch_size": size} | more
        options |= {"gradient_accumulation_steps": 2, "max_steps": 5, "shuffle_dataset": False}
        rows = PROMPTS * 4
        theirs = grpo(folder, in_datasets(rows), own=True, **options)
        theirs.add_callback(reseeding())
        theirs.train()
        ours = grpo(folder, prompts(rows).repeat_each(copies).batch(size), **options)
        ours.add_callback(reseeding())
        ours.train()
        assert ours.calls == theirs.calls
        assert_same_training(ours, theirs, "reward", "num_tokens")


def reseeding():
    """A torch DataLoader draws a seed from the generator that the model samples with."""
    from transformers import TrainerCallback

    class Reseeding(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            torch.manual_seed(2 * state.global_step + args.process_index)

    return Reseeding()


def grpo_resumes(folder, ranks):
    """A generation lasts for two optimiser steps, so the third checkpoint is within one."""

    def run(checkpoint=None):
        data = prompts().shuffle(seed=1).repeat_each(2).batch(4)
        options = {"num_iterations": 2, "num_train_epochs": 2, "save_steps": 1}
        trainer = grpo(folder, data, save_strategy="no" if checkpoint else "steps", **options)
        trainer.train(checkpoint and str(folder / f"checkpoint-{checkpoint}"))
        return trainer

    straight, between, within = run(), run(4), run(3)
    seen = [call["id"] for call in straight.calls]
    assert len(seen) == 2 * (6 // ranks)
    assert all(ids[::2] == ids[1::2] for ids in seen)
    assert len({n for ids in seen[: 6 // ranks] for n in ids}) == 12 // ranks
    assert between.calls == straight.calls[2:]
    assert_same_training(between, straight, "reward")
    assert [call["id"] for call in within.calls] == seen[1:]


def grpo_resumes_a_stream(folder, ranks):
    """Its shards are of unequal sizes, and the run goes beyond the end of an epoch."""

    def run(checkpoint=None):
        rows = ph.stream(folder.parent / "shards").chat(tokenizer(TEMPLATE), generation=True)
        data = rows.shuffle(seed=0).repeat_each(2).batch(4)
        options = {"gradient_accumulation_steps": 2, "max_steps": 4, "save_steps": 2}
        trainer = grpo(folder, data, save_strategy="no" if checkpoint else "steps", **options)
        trainer.train(checkpoint)
        return trainer

    straight, resumed = run(), run(str(folder / "checkpoint-2"))
    assert [len(call["id"]) for call in straight.calls] == [8] * 4
    assert resumed.calls == straight.calls[2:]
    assert_same_training(resumed, straight, "reward")


def grpo_evaluates_each_prompt_equally(folder, ranks):
    trainer = grpo(folder, prompts().repeat_each(2).batch(2), max_steps=1)
    trainer.reward_funcs[0] = lambda id, **_: [n * n for n in id]
    for copies, size in [(1, 3), (3, 3), (2, 4)]:
        found = trainer.evaluate(prompts().repeat_each(copies).batch(size))
        assert found["eval_reward"] == pytest.approx(np.mean(np.arange(13) ** 2))
        assert found.get("eval_frac_reward_zero_std") == pytest.approx(1)


JOBS = [
    *(kto_equals_trl, kto_resumes, kto_ignores_fillers),
    *(grpo_equals_trl, grpo_resumes, grpo_resumes_a_stream, grpo_evaluates_each_prompt_equally),
]


@pytest.fixture
def shards(tmp_path):
    (folder := tmp_path / "shards").mkdir()
    for number, rows in enumerate([PROMPTS[:2], PROMPTS[2:5], PROMPTS[5:7], PROMPTS[7:]]):
        write_jsonl(folder / f"{number}.jsonl", rows)
    return folder


@pytest.mark.parametrize("job", JOBS)
def test_on_one_rank(job, tmp_path, shards):
    job(tmp_path / "run", 1)


def test_on_two_ranks(tmp_path, shards, monkeypatch):
    from integrations.test_torchrun import torchrun

    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=":")
    done = torchrun(2, __file__, tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "done1").read_text()) == [2, len(JOBS)]


def test_kto_unpairs_as_trl_does(tmp_path):
    pairs = [
        {"prompt": one["prompt"], "chosen": one["completion"], "rejected": other["completion"]}
        for one, other in zip(ANSWERS[:2], ANSWERS[2:4], strict=True)
    ]
    rows = [
        {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
        for side in ("chosen", "rejected")
        for pair in pairs
    ]
    theirs = kto(tmp_path, in_datasets(rows), own=True, per_device_train_batch_size=4)
    expected = theirs.evaluate(in_datasets(rows))
    ours = kto(tmp_path, in_datasets(rows), per_device_train_batch_size=4)
    paired = table(pairs).chat(tokenizer(TEMPLATE)).batch(2)
    for data in (in_datasets(rows), paired, answers(rows).batch(4, side="left", pad_to=16)):
        found = ours.evaluate(data)
        for name in ("eval_loss", "eval_kl", "eval_rewards/margins"):
            assert found[name] == pytest.approx(expected[name], abs=1e-5)


def test_kto_refuses_what_it_would_learn_wrongly(tmp_path):
    unlabelled = answers().remove_columns("label")
    signed = [row | {"label": 1 if row["label"] else -1} for row in ANSWERS]
    in_file = ph.read(write_jsonl(tmp_path / "signed.jsonl", signed))
    in_file = in_file.chat(tokenizer(TEMPLATE), fields={"label": None}).select(range(2, 9))
    for data, options, message in [
        (answers().pack(64).batch(2), {}, r"\.pack\(\)"),
        (answers().batch(1), {}, "apo_zero_unpaired"),
        (unlabelled.batch(2), {}, "rename_columns"),
        (in_file.batch(2), {}, "signed.jsonl, line 4, .*true or false, found -1"),
        (answers().batch(2), {"max_length": 30}, "max_length"),
        (answers().batch(2), {"precompute_ref_log_probs": True}, "precompute_ref_log_probs"),
    ]:
        with pytest.raises((ph.PipelineError, ph.DataError), match=message):
            kto(tmp_path, data, max_steps=1, **options).train()
    kto(tmp_path, answers().batch(1), max_steps=1, loss_type="apo_zero_unpaired").train()
    mended = answers(signed).map(lambda row: row | {"label": row["label"] > 0})
    kto(tmp_path, mended.batch(2, max_length=60), max_steps=1, max_length=60).train()


def test_grpo_generates_from_the_ids_of_a_loader_where_it_stands(tmp_path):
    """The trainer's tokenizer has no template of its own."""
    rows = prompts(template="Say: " + TEMPLATE).repeat_each(2).batch(4)
    loader = ph.Loader(rows, workers=1, executor="processes")
    loader.seek(1)
    trainer = grpo(tmp_path, loader, parts={"processing_class": tokenizer(None)}, max_steps=1)
    generate, given = trainer.model.generate, []
    trainer.model.generate = lambda **inputs: given.append(inputs) or generate(**inputs)
    trainer.train()
    expected = tokenizer("Say: " + TEMPLATE).apply_chat_template(
        [PROMPTS[n]["prompt"] for n in (2, 2, 3, 3)], add_generation_prompt=True
    )
    pairs = zip(given[0]["input_ids"], given[0]["attention_mask"], strict=True)
    assert [ids[mask > 0].tolist() for ids, mask in pairs] == expected["input_ids"]
    assert trainer.calls[0]["hints"] == [[2, 2], [2, 2], None, None]


def test_grpo_refuses_what_it_would_not_apply(tmp_path):
    twice = prompts().shuffle().repeat_each(2)
    for data, options, message in [
        (prompts().batch(4), {}, "repeat_each"),
        (answers().repeat_each(2).batch(4), {}, "generation=True"),
        (prompts().repeat_each(4).batch(2), {}, r"multiple of the 4 copies.*batch\(4\)"),
        (twice.batch(4), {"num_generations": 4}, r"repeat_each\(4\)"),
        (twice.batch(4), {"per_device_train_batch_size": 16}, r"batch\(16\)"),
        (twice.batch(4), {"generation_batch_size": 16}, "per_device_train_batch_size=4"),
        (twice.batch(4), {"shuffle_dataset": False}, "shuffle_dataset"),
        (twice.batch(4), {"chat_template_kwargs": {"a": 1}}, "template_options"),
        (twice.batch(4), {"remove_unused_columns": True}, "remove_columns"),
        (twice.batch(4), {"parts": {"rollout_func": print}}, "rollout_func"),
    ]:
        with pytest.raises(ph.PipelineError, match=message):
            grpo(tmp_path, data, max_steps=1, **options).train()
    options = {"per_device_train_batch_size": 4, "num_generations": 2, "generation_batch_size": 16}
    trainer = grpo(tmp_path, twice.batch(4), max_steps=1, **options)
    trainer.train()
    assert len(trainer.calls[0]["id"]) == 16
    grpo(tmp_path, in_datasets(PROMPTS), max_steps=1).train()


if __name__ == "__main__":
    for each in JOBS:
        each(Path(sys.argv[1], each.__name__), 2)
    place = [torch.distributed.get_world_size(), len(JOBS)]
    Path(sys.argv[1], f"done{torch.distributed.get_rank()}").write_text(json.dumps(place))
    torch.distributed.destroy_process_group()
