"""Labelled pairs of sentences, from a file that nothing has cached to the end of a bucketed epoch."""

import json
import os
import re
import shutil
from functools import partial

import datasets
import numpy as np
import torch
import transformers
from transformers.trainer_pt_utils import LengthGroupedSampler

import packhorse as ph
from benchmarks.harness import Contender, bar, race
from packhorse.text import huggingface

MODEL, PAIRS, LENGTH, SIZE = "google-bert/bert-base-uncased", 20_000, 128, 32


def write_pairs(path, texts):
    """No sentence comes twice, so nothing is gained by remembering one."""
    pieces = (piece for text in texts for piece in re.split(r"(?<=[.?!])\s|\n\n", text.read_text()))
    found = (" ".join(words) for words in map(str.split, pieces) if 4 <= len(words) <= 40)
    sentences = list(dict.fromkeys(found))
    order = np.random.default_rng(0).permutation(len(sentences))
    drawn = order[: 2 * min(PAIRS, len(order) // 2)].reshape(-1, 2).tolist()
    rows = ({"a": sentences[a], "b": sentences[b], "label": a % 3} for a, b in drawn)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def our_rows(path, tokenizer):
    data = ph.read(path)
    return data.tokenize(tokenizer, column=("a", "b"), max_length=LENGTH)


def ours(path, tokenizer):
    batches = our_rows(path, tokenizer).shuffle(seed=0).bucket(SIZE, labels="label")
    with ph.Loader(batches) as loader:
        return sum(len(batch["labels"]) for batch in loader)


def their_rows(path, tokenizer, cache, processes=None):
    def encode(rows):
        # The collator makes the mask, which is faster than storing it.
        options = {"return_attention_mask": False, "return_length": True}
        return tokenizer(rows["a"], rows["b"], truncation=True, max_length=LENGTH, **options)

    data = datasets.Dataset.from_json(str(path), cache_dir=str(cache))
    return data.map(encode, batched=True, remove_columns=["a", "b"], num_proc=processes)


def theirs(path, tokenizer, cache, processes, workers):
    data = their_rows(path, tokenizer, cache, processes)
    loader = torch.utils.data.DataLoader(
        data.remove_columns("length"),
        SIZE,
        sampler=LengthGroupedSampler(SIZE, lengths=data.data["length"].to_pylist()),
        collate_fn=transformers.DataCollatorWithPadding(tokenizer),
        num_workers=workers,
    )
    return sum(len(batch["labels"]) for batch in loader)


def run(options):
    transformers.logging.set_verbosity_error()
    path, cache = write_pairs(options.folder / "pairs.jsonl", options.texts), options.folder / "hf"
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def clear():
        for folder in (cache, os.environ["PACKHORSE_CACHE"]):
            shutil.rmtree(folder, ignore_errors=True)
        huggingface._load_tokenizer.cache_clear()  # It remembers the words that it has met.

    found, expected = our_rows(path, tokenizer), their_rows(path, tokenizer, cache)
    for name in ("input_ids", "token_type_ids"):
        assert list(map(list, found[name])) == expected.data[name].to_pylist()

    contenders = [Contender("Packhorse", partial(ours, path, tokenizer), "", clear)]
    for processes, workers in [(None, 0), (None, 2), (2, 2)]:
        work = partial(theirs, path, tokenizer, cache, processes, workers)
        contenders.append(Contender("datasets", work, f"num_proc={processes}, {workers=}", clear))
    title = f"From {len(found):,} pairs of sentences to the end of a bucketed epoch for BERT"
    rates = race(title, "pairs", contenders, options.rounds)
    bar("against datasets with its collator", rates["Packhorse"] / rates["datasets"], least=2.5)
