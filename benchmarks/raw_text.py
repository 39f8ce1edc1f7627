"""From a JSON Lines file that nothing has cached to the end of one packed epoch."""

import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial

import datasets
import torch
import transformers
import trl
import zephon
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling
from zephon.io import Dataset as ZephonDataset
from zephon.work import MixtureSpec, StaticMixtureWorkSource

import packhorse as ph
from benchmarks.harness import Contender, bar, race
from packhorse.text import resolve, standard

MODEL, LENGTH, SIZE = "openai-community/gpt2", 2048, 8


def with_zephon(folder, tokenizer, documents, tokens, runner, parallelism):
    source = ZephonDataset.from_path("train", str(folder))
    work = StaticMixtureWorkSource(
        [source],
        MixtureSpec({"train": 1.0}),
        chunk_size=documents,
        shuffle_within_shard=True,
    )
    pipeline = (
        zephon.Pipeline(work)
        .tokenize(
            tokenizer,
            field="text",
            add_attention_mask=False,
            max_length=LENGTH,
            split_long_samples=True,
            special_tokens="eos",
            parallelism=parallelism,
        )
        .pack_flat(LENGTH, num_bins=64, pad_token_id=tokenizer.eos_token_id)
        .batch(SIZE, drop_last=False)
        .options(runner=runner, auto_validation="off")
    )
    cells = sum(batch.to_training(return_labels=True)["input_ids"].numel() for batch in pipeline)
    assert 0.98 * tokens < cells < 1.1 * tokens, (cells, tokens)
    return tokens


def run(options):
    folder = options.folder / "corpus"
    folder.mkdir()
    corpus = folder / "corpus.jsonl"
    with open(corpus, "w") as file:
        file.writelines(json.dumps({"text": path.read_text()}) + "\n" for path in options.texts)
    tokens = ph.read(corpus).tokenize(MODEL).num_tokens
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    their_cache = options.folder / "datasets"

    def clear(load_tokenizer=False):
        for cache in (their_cache, os.environ["PACKHORSE_CACHE"]):
            shutil.rmtree(cache, ignore_errors=True)
        # A new engine each time, or gigatoken would remember this text's words from the last round.
        standard._engine.cache_clear()
        if load_tokenizer:
            assert resolve.resolve(MODEL).engine.fast.active

    def ours():
        docs = ph.read(corpus).tokenize(MODEL)
        with ph.Loader(docs.shuffle(seed=0).pack(LENGTH).batch(SIZE)) as loader:
            for _ in loader:
                pass
        assert loader.stats().tokens == tokens
        return tokens

    def with_trl(processes):
        def encode(rows):
            ids = tokenizer(rows["text"], return_attention_mask=False)["input_ids"]
            return {"input_ids": [[*document, tokenizer.eos_token_id] for document in ids]}

        data = datasets.Dataset.from_json(str(corpus), cache_dir=str(their_cache))
        data = data.map(encode, batched=True, remove_columns="text", num_proc=processes)
        data = trl.pack_dataset(data.shuffle(seed=0), LENGTH, "bfd_split").with_format("numpy")
        collate = DataCollatorForLanguageModeling(tokenizer.eos_token_id)
        for _ in torch.utils.data.DataLoader(data, SIZE, shuffle=True, collate_fn=collate):
            pass
        return tokens

    peer = partial(with_zephon, folder, tokenizer, len(options.texts), tokens)
    rates = race(
        f"Raw text to the end of a packed epoch: {len(options.texts):,} documents, {tokens:,} tokens",
        "tokens",
        [
            Contender("Packhorse", ours, "", partial(clear, True)),
            Contender("Packhorse, loading the tokenizer too", ours, "", clear),
            *(
                Contender("datasets + TRL", partial(with_trl, n), f"num_proc={n}", clear)
                for n in (None, 2)
            ),
            *(
                Contender("Zephon", partial(peer, runner, n), f"{runner}, parallelism={n}")
                for runner, n in (("inline", 1), ("threads", 1), ("threads", 2))
            ),
        ],
        options.rounds,
    )
    bar("against datasets + TRL", rates["Packhorse"] / rates["datasets + TRL"], least=20)
    bar("against Zephon", rates["Packhorse"] / rates["Zephon"], least=1)
    loading = rates["Packhorse, loading the tokenizer too"]
    bar("loading the tokenizer too, against datasets + TRL", loading / rates["datasets + TRL"])

    clear()
    command = [sys.executable, "-m", "packhorse", "load", str(corpus), "--tokenizer", MODEL]
    for what, more in (
        ("a new process", {}),
        ("a new process that compiles its kernels", {"NUMBA_CACHE_DIR": str(folder / "kernels")}),
    ):
        clear()
        began = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True, env=os.environ | more)
        bar(what, time.perf_counter() - began, form="{:.1f} s")
