"""From a JSON Lines file that nothing has cached to the end of one packed epoch."""

import json
import os
import shutil
from functools import partial

import datasets
import torch
import transformers
import trl
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import packhorse as ph
from benchmarks.harness import Contender, bar, race
from packhorse.text import huggingface, resolve

MODEL, LENGTH, SIZE = "openai-community/gpt2", 2048, 8
UNFLATTERING = ("google-bert/bert-base-uncased", "google-t5/t5-small")
"""Tokenizers that go word by word, as gigatoken can't load them."""


def with_zephon(folder, tokenizer, documents, tokens, runner, parallelism):
    import zephon
    from zephon.io import Dataset as ZephonDataset
    from zephon.work import MixtureSpec, StaticMixtureWorkSource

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


def with_trl(corpus, tokenizer, cache, processes):
    # BERT and T5 end a document themselves.
    end = [] if tokenizer("")["input_ids"] else [tokenizer.eos_token_id]

    def encode(rows):
        found = tokenizer(rows["text"], return_attention_mask=False, return_token_type_ids=False)
        return {"input_ids": [document + end for document in found["input_ids"]]}

    data = datasets.Dataset.from_json(str(corpus), cache_dir=str(cache))
    data = data.map(encode, batched=True, remove_columns="text", num_proc=processes)
    data = trl.pack_dataset(data.shuffle(seed=0), LENGTH, "bfd_split").with_format("numpy")
    for _ in torch.utils.data.DataLoader(
        data, SIZE, shuffle=True, collate_fn=DataCollatorForLanguageModeling(0)
    ):
        pass


def compare(model, corpus, options):
    tokens = ph.read(corpus).tokenize(model).num_tokens
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    their_cache = options.folder / "datasets"

    def clear(load_tokenizer=False):
        for cache in (their_cache, os.environ["PACKHORSE_CACHE"]):
            shutil.rmtree(cache, ignore_errors=True)
        # A new engine each time, or it would remember this text's words from the last round.
        huggingface._load_tokenizer.cache_clear()
        if load_tokenizer:
            assert resolve.resolve(model).engine.fast.active

    def ours():
        docs = ph.read(corpus).tokenize(model)
        with ph.Loader(docs.shuffle(seed=0).pack(LENGTH).batch(SIZE)) as loader:
            for _ in loader:
                pass
        assert loader.stats().tokens == tokens
        return tokens

    def theirs(processes):
        with_trl(corpus, tokenizer, their_cache, processes)
        return tokens

    peer = partial(with_zephon, corpus.parent, tokenizer, len(options.texts), tokens)
    zephons = (("inline", 1), ("threads", 1), ("threads", 2)) if model == MODEL else ()
    rates = race(
        f"Raw text to the end of a packed epoch: {model}, {tokens:,} tokens",
        "tokens",
        [
            Contender("Packhorse", ours, "", partial(clear, True)),
            Contender("Packhorse, loading the tokenizer too", ours, "", clear),
            *(
                Contender("datasets + TRL", partial(theirs, n), f"num_proc={n}", clear)
                for n in (None, 2)
            ),
            *(
                Contender("Zephon", partial(peer, runner, n), f"{runner}, parallelism={n}")
                for runner, n in zephons
            ),
        ],
        options.rounds,
    )
    least = 50 if model == MODEL else None
    bar("against datasets + TRL", rates["Packhorse"] / rates["datasets + TRL"], least=least)
    loading = rates["Packhorse, loading the tokenizer too"]
    bar("loading the tokenizer too, against datasets + TRL", loading / rates["datasets + TRL"])
    if zephons:
        bar("against Zephon", rates["Packhorse"] / rates["Zephon"], least=1)


def write_corpus(folder, texts):
    folder.mkdir()
    with open(folder / "corpus.jsonl", "w") as file:
        file.writelines(json.dumps({"text": path.read_text()}) + "\n" for path in texts)
    return folder / "corpus.jsonl"


def run(options):
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    corpus = write_corpus(options.folder / "corpus", options.texts)
    for model in (MODEL, *UNFLATTERING):
        compare(model, corpus, options)
