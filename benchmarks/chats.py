"""GSM8K from a file that nothing has cached to the end of an epoch of packs."""

import json
import os
import shutil
import warnings
from functools import partial

import datasets
import numpy as np
import torch
import transformers
import trl

import packhorse as ph
from benchmarks.harness import Contender, bar, race
from packhorse.chat import tokens

MODEL, LENGTH, SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024, 8


def made_up(path):
    rng = np.random.default_rng(0)

    def sums(count):
        return " ".join(f"{a} and {b} make {a + b}." for a, b in rng.integers(0, 99, (count, 2)))

    rows = (
        {"question": sums(rng.integers(2, 9)), "answer": sums(rng.integers(3, 16))}
        for _ in range(7473)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tiny_llama(vocabulary):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(vocab_size=vocabulary, num_attention_heads=4, **sizes)
    return transformers.LlamaForCausalLM(config)


def loading(path, tokenizer, options):
    their_cache, model = options.folder / "datasets", tiny_llama(16)
    rows = len(ph.read(path))

    def clear():
        for cache in (their_cache, os.environ["PACKHORSE_CACHE"]):
            shutil.rmtree(cache, ignore_errors=True)
        tokens._load_chat_tokenizer.cache_clear()

    def ours():
        chats = ph.read(path).chat(tokenizer)
        with ph.Loader(chats.shuffle(seed=0).pack(LENGTH).batch(SIZE)) as loader:
            return sum(len(batch.rows) for batch in loader)

    def as_chat(row):
        return {
            "prompt": [{"role": "user", "content": row["question"]}],
            "completion": [{"role": "assistant", "content": row["answer"]}],
        }

    def with_trl(processes):
        data = datasets.Dataset.from_json(str(path), cache_dir=str(their_cache))
        settings = trl.SFTConfig(
            options.folder / "trl",
            packing=True,
            max_length=LENGTH,
            per_device_train_batch_size=SIZE,
            dataset_num_proc=processes,
            use_cpu=True,
            bf16=False,
            dataloader_pin_memory=False,
            report_to=[],
        )
        data = data.map(as_chat, remove_columns=data.column_names)
        trainer = trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer)
        for _ in trainer.get_train_dataloader():
            pass
        return rows

    peers = [
        Contender("datasets + TRL", partial(with_trl, n), f"num_proc={n}", clear) for n in (None, 2)
    ]
    title = f"From {rows:,} questions and answers to the end of a packed epoch"
    rates = race(title, "chats", [Contender("Packhorse", ours, "", clear), *peers], options.rounds)
    bar("against datasets + TRL", rates["Packhorse"] / rates["datasets + TRL"], least=15)


def run(options):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    path = options.gsm8k or made_up(options.folder / "sums.jsonl")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    loading(path, tokenizer, options)
