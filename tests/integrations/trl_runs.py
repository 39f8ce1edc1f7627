"""Runs of TRL's trainers on tiny models. As a program, it is one of two ranks that does them all."""

import functools
import gc
import os
import sys
from pathlib import Path

import chats
import torch
import transformers
import trl
from helpers import write_jsonl

import packhorse as ph
from packhorse.integrations import trl as ours

KINDS = ("SFT", "DPO", "Reward")
# Nothing follows the end of a turn, so TRL's completion is the same tokens as the labels.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ROWS = 13
STEPS, SAVED = 6, 2


@functools.cache
def tokenizer():
    return chats.tokenizer(TEMPLATE)


def records(kind, count=ROWS):
    def answer(text):
        return [{"role": "assistant", "content": text}]

    def record(n):
        row = {"prompt": chats.turns(f"What is {n} and two?" + " Well?" * (n % 3))}
        good = answer(f"The sum is {n + 2}." + " Yes." * (n % 4))
        if kind == "SFT":
            return row | {"completion": good}
        row |= {"chosen": good, "rejected": answer("No" + "!" * (n % 5))}
        return row | {"margin": n / 8} if kind == "Reward" else row

    return [record(n) | {"id": n, "note": "x"} for n in range(count)]


def rows(kind, folder, count=ROWS, **options):
    path = Path(folder, f"{kind}-{count}.jsonl")
    if not path.exists():
        write_jsonl(path, records(kind, count))
    return ph.read(path).chat(tokenizer(), **options)


def write_files(folder):
    """Write what the ranks read before they start, or else both would."""
    for kind in KINDS:
        for count in (1, 3, ROWS):
            write_jsonl(folder / f"{kind}-{count}.jsonl", records(kind, count))


def model(kind, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer()), num_attention_heads=2, initializer_range=0.3, **sizes
    )
    if kind != "Reward":
        return transformers.LlamaForCausalLM(config)
    config.num_labels = 1
    return transformers.LlamaForSequenceClassification(config)


def trainer(kind, data, folder, *, library=ours, arguments=None, **options):
    """A trainer of Packhorse's or of TRL's, whose steps are plain gradient descent."""
    usual = {
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "optim": "sgd",
        "learning_rate": 0.05,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0,
        "max_steps": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    config = getattr(trl, f"{kind}Config")(str(folder), **usual | options)
    # With the model itself as the reference, the first loss is log 2 on any tokens.
    given = {"ref_model": model(kind, seed=1)} if kind == "DPO" else {}
    given |= {"processing_class": tokenizer(), "args": config, **(arguments or {})}
    return getattr(library, f"{kind}Trainer")(model(kind), train_dataset=data, **given)


def trained(trainer, checkpoint=None):
    """Train, and return the token ids of each batch, the logs of each step, and the weights."""
    seen, step = [], trainer.training_step

    def noting(model, inputs, *others):
        seen.append(None if getattr(inputs, "filler", False) else inputs["input_ids"].tolist())
        return step(model, inputs, *others)

    trainer.training_step = noting
    trainer.train(checkpoint)
    weights = torch.cat([each.detach().flatten() for each in trainer.model.parameters()])
    logs = [log for log in trainer.state.log_history if "loss" in log]
    return {"seen": seen, "logs": logs, "weights": weights}


def through_a_resume(kind, folder):
    """An unbroken run of more than an epoch, and the same from a checkpoint within an epoch."""

    def run(name, checkpoint=None):
        data = rows(kind, folder).shuffle(seed=1)
        data = data.pack(128).batch(1) if kind == "SFT" else data.batch(3)
        saving = {"save_strategy": "steps", "save_steps": SAVED, "max_steps": STEPS}
        return trained(trainer(kind, data, folder / f"{kind}-{name}", **saving), checkpoint)

    whole = run("whole")
    return whole, run("resumed", str(folder / f"{kind}-whole" / f"checkpoint-{SAVED}"))


def uneven(kind, folder):
    """An epoch as one step, and an evaluation, in batches of unlike sizes and with fillers."""
    data = rows(kind, folder)
    accumulate = 8 // int(os.environ.get("WORLD_SIZE", 1))
    made = trainer(kind, data.batch(3), folder / kind, gradient_accumulation_steps=accumulate)
    before = made.evaluate(rows(kind, folder, 3).batch(1)), made.evaluate(data.batch(4))
    result = trained(made) | {"evaluated": before}
    # One row leaves the second rank with nothing but a filler.
    return result | {"alone": trained(trainer(kind, rows(kind, folder, 1).batch(1), folder / kind))}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    trainers = [getattr(ours, f"{kind}Trainer") for kind in KINDS]
    gc.freeze()  # Or else each run would look through all that those have imported.
    results = {kind: (through_a_resume(kind, folder), uneven(kind, folder)) for kind in KINDS}
    torch.save(results, folder / f"rank-{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()
