"""Raw text that is tokenized and packed as it is streamed."""

from functools import partial

import datasets
import torch
import transformers
import trl

import packhorse as ph
from benchmarks.corpora import write_shards
from benchmarks.harness import Contender, bar, race
from benchmarks.raw_text import LENGTH, MODEL, SIZE, with_zephon


def run(options):
    rows = [{"text": path.read_text()} for path in options.texts]
    paths = write_shards(folder := options.folder / "stream-text", rows, "jsonl", 8)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, model_max_length=10**9)
    tokens = ph.read(paths).tokenize(MODEL).num_tokens
    padding = []

    def ours():
        batches = ph.stream(paths).tokenize(MODEL).shuffle().pack(LENGTH).batch(SIZE)
        with ph.Loader(batches, epoch=0) as loader:
            for _ in loader:
                pass
        padding.append(loader.stats().padding)
        return loader.stats().tokens

    def encode(columns):
        ids = tokenizer(columns["text"])["input_ids"]
        return {"input_ids": [[*each, tokenizer.eos_token_id] for each in ids]}

    def with_datasets(workers):
        data = datasets.load_dataset("json", data_files=paths, split="train", streaming=True)
        data = data.shuffle(seed=0).map(encode, batched=True, remove_columns="text")
        packs = trl.pack_dataset(data, LENGTH, "bfd_split").with_format("numpy")
        for _ in torch.utils.data.DataLoader(packs, SIZE, collate_fn=list, num_workers=workers):
            pass
        return tokens

    zephon = partial(with_zephon, folder, tokenizer, len(rows), tokens)
    rates = race(
        f"Streamed text to packed batches: {len(rows):,} documents, {tokens:,} tokens",
        "tokens",
        [
            Contender("Packhorse", ours),
            *(
                Contender("datasets + TRL", partial(with_datasets, n), f"num_workers={n}")
                for n in (0, 2)
            ),
            Contender("Zephon", partial(zephon, "threads", 2), "threads, parallelism=2"),
        ],
        options.rounds,
    )
    for peer in ("datasets + TRL", "Zephon"):
        bar(f"against {peer}", rates["Packhorse"] / rates[peer], least=10)
    bar("padding", max(padding), most=0.005, form="{:.3%}")
