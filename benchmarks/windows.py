"""Shuffled windows with their targets, from 100 million tokens in one file or in many."""

from functools import partial

import numpy as np
import torch

import packhorse as ph
from benchmarks.harness import Contender, bar, count_batches, race

TOKENS, LENGTH, SIZE, SHARDS, DOCUMENT = 100_000_000, 1024, 32, 100, 1000


class Windows(torch.utils.data.Dataset):
    def __init__(self, tokens):
        self.tokens = tokens

    def __len__(self):
        return (len(self.tokens) - 1) // LENGTH

    def __getitem__(self, window):
        span = torch.from_numpy(self.tokens[window * LENGTH :][: LENGTH + 1].astype(np.int64))
        return span[:-1], span[1:]


def run(options):
    ids = np.random.default_rng(0).integers(0, 50_257, TOKENS, dtype=np.uint16)
    docs = ph.from_tokens(ids).save(options.folder / "windows")
    tokens = np.asarray(np.load(options.folder / "windows/input_ids.values.npy", mmap_mode="r"))

    many = options.folder / "windows-shards"
    for number, part in enumerate(np.split(ids, SHARDS)):
        shard = ph.from_tokens(part, np.arange(0, len(part) + 1, DOCUMENT))
        shard.save(many / f"{number:03}", format="megatron")
    shards = ph.read(many)

    def ours(docs):
        with ph.Loader(docs.windows(LENGTH).shuffle(seed=0).batch(SIZE), epoch=0) as loader:
            return count_batches(loader)

    def with_torch(workers):
        return count_batches(
            torch.utils.data.DataLoader(Windows(tokens), SIZE, shuffle=True, num_workers=workers)
        )

    def by_hand(strided):
        starts = np.random.default_rng(0).permutation((TOKENS - 1) // LENGTH) * LENGTH
        view = np.lib.stride_tricks.sliding_window_view(tokens, LENGTH + 1)
        span = np.arange(LENGTH + 1)
        for first in range(0, len(starts), SIZE):
            chosen = starts[first : first + SIZE]
            rows = view[chosen] if strided else tokens[chosen[:, None] + span]
            inputs, targets = rows[:, :-1].astype(np.int64), rows[:, 1:].astype(np.int64)
            yield torch.from_numpy(inputs), torch.from_numpy(targets)

    rates = race(
        f"Shuffled windows of {SIZE} × {LENGTH:,}, one epoch of {TOKENS:,} tokens",
        "batches",
        [
            Contender("Packhorse", partial(ours, docs)),
            Contender("Packhorse, in shards", partial(ours, shards), f"{SHARDS} of Megatron's"),
            Contender("NumPy by hand", lambda: count_batches(by_hand(True)), "strided view"),
            Contender("NumPy by hand", lambda: count_batches(by_hand(False)), "index matrix"),
            *(
                Contender("torch DataLoader", partial(with_torch, n), f"num_workers={n}")
                for n in (0, 2)
            ),
        ],
        3 * options.rounds,
    )
    bar("against torch's DataLoader", rates["Packhorse"] / rates["torch DataLoader"], least=10)
    bar("against NumPy by hand", rates["Packhorse"] / rates["NumPy by hand"], least=1.2)
    bar("in shards, against one file", rates["Packhorse, in shards"] / rates["Packhorse"])
