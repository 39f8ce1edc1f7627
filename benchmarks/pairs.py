"""Preference pairs from a file that nothing has cached to the end of an epoch of padded batches."""

import json
import os
import shutil
import warnings
from functools import partial

import datasets
import transformers
import trl

import packhorse as ph
from benchmarks.chats import LENGTH, MODEL, SIZE, made_up, tiny_llama
from benchmarks.harness import Contender, bar, race
from packhorse.chat import tokens


def write_pairs(questions, path):
    """Each question's own answer is chosen, and that of the question before it is rejected."""
    rows = list(map(json.loads, questions.read_text().splitlines()))
    with path.open("w") as file:
        for number, row in enumerate(rows):
            pair = {
                "prompt": [{"role": "user", "content": row["question"]}],
                "chosen": [{"role": "assistant", "content": row["answer"]}],
                "rejected": [{"role": "assistant", "content": rows[number - 1]["answer"]}],
            }
            print(json.dumps(pair), file=file)
    return len(rows)


def run(options):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    datasets.disable_progress_bars()
    path, their_cache = options.folder / "pairs.jsonl", options.folder / "datasets"
    rows = write_pairs(options.gsm8k or made_up(options.folder / "sums.jsonl"), path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model, reference = tiny_llama(16), tiny_llama(16)

    def clear():
        for cache in (their_cache, os.environ["PACKHORSE_CACHE"]):
            shutil.rmtree(cache, ignore_errors=True)
        tokens._load_chat_tokenizer.cache_clear()

    def ours():
        pairs = ph.read(path).chat(tokenizer)
        with ph.Loader(pairs.shuffle(seed=0).batch(SIZE, max_length=LENGTH)) as loader:
            return sum(len(batch["input_ids"]) for batch in loader) // 2

    def with_trl(processes):
        data = datasets.Dataset.from_json(str(path), cache_dir=str(their_cache))
        settings = trl.DPOConfig(
            options.folder / "trl",
            max_length=LENGTH,
            per_device_train_batch_size=SIZE,
            dataset_num_proc=processes,
            use_cpu=True,
            bf16=False,
            dataloader_pin_memory=False,
            report_to=[],
        )
        trainer = trl.DPOTrainer(
            model, reference, settings, train_dataset=data, processing_class=tokenizer
        )
        return sum(len(batch["input_ids"]) for batch in trainer.get_train_dataloader()) // 2

    peers = [
        Contender("datasets + TRL", partial(with_trl, n), f"num_proc={n}", clear) for n in (None, 2)
    ]
    title = f"From {rows:,} preference pairs to the end of an epoch"
    rates = race(title, "pairs", [Contender("Packhorse", ours, "", clear), *peers], options.rounds)
    bar("against datasets + TRL", rates["Packhorse"] / rates["datasets + TRL"], least=7)
