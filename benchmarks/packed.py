"""Packing 200,000 documents that are already tokenized, and loading the packs."""

from functools import partial
from itertools import islice

import datasets
import grain
import numpy as np
import pyarrow as pa
import torch
import trl
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import packhorse as ph
from benchmarks.harness import Contender, bar, count_batches, race

DOCUMENTS, LENGTH, SIZE = 200_000, 2048, 8
GRAIN_BATCHES = 600  # It packs as it goes, so a part of the epoch has the rate of the whole.


class GrainSource:
    def __init__(self, ids, offsets):
        self.ids, self.offsets = ids, offsets

    def __len__(self):
        return len(self.offsets) - 1

    def __getitem__(self, row):
        return {"input_ids": self.ids[self.offsets[row] : self.offsets[row + 1]]}


def run(options):
    generator = np.random.default_rng(0)
    # Clipped, as Grain can't split a document.
    lengths = generator.lognormal(5.6, 0.9, DOCUMENTS).astype(np.int64).clip(2, LENGTH)
    offsets = np.cumsum([0, *lengths])
    ids = generator.integers(0, 50_257, offsets[-1], dtype=np.uint16)
    docs = ph.from_tokens(ids, offsets).save(options.folder / "packed")
    wide = ids.astype(np.int32)
    column = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), pa.array(wide))
    datasets.disable_progress_bars()
    theirs = datasets.Dataset(pa.table({"input_ids": column}), fingerprint="documents")
    made = {}

    def pack_ours():
        made["Packhorse"] = len(docs.shuffle(seed=0).pack(LENGTH))
        return DOCUMENTS

    def pack_trl(rows):
        packed = trl.pack_dataset(theirs, LENGTH, map_kwargs={"batch_size": rows})
        made[f"TRL, {rows:,} at a time"] = len(packed)
        return DOCUMENTS

    rates = race(
        f"Packing {DOCUMENTS:,} documents into {LENGTH:,} tokens",
        "documents",
        [
            Contender("Packhorse", pack_ours),
            *(Contender("TRL", partial(pack_trl, n), f"batch_size={n}") for n in (1000, 10_000)),
        ],
        options.rounds,
    )
    bar("against TRL's pack_dataset", rates["Packhorse"] / rates["TRL"], least=100)

    def grain_packs(bins):
        source = grain.MapDataset.source(GrainSource(wide, offsets)).shuffle(seed=0)
        rows = source.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        return grain.experimental.FirstFitPackIterDataset(
            rows, length_struct={"input_ids": LENGTH}, num_packing_bins=bins
        )

    made["Grain, 128 bins"] = count_batches(grain_packs(128))
    for name, packs in made.items():
        most = 0.0005 if name == "Packhorse" else None
        bar(f"padding: {name}", 1 - offsets[-1] / (packs * LENGTH), most=most, form="{:.3%}")

    def with_trl(workers):
        collate = DataCollatorForLanguageModeling(0)
        packed = trl.pack_dataset(theirs, LENGTH).with_format("numpy")
        loader = torch.utils.data.DataLoader(
            packed, SIZE, shuffle=True, collate_fn=collate, num_workers=workers
        )
        return count_batches(loader)

    def with_grain(bins):
        return count_batches(islice(grain_packs(bins).batch(SIZE), GRAIN_BATCHES))

    def only_fill():
        for _ in range(5000):
            batch = [np.empty((SIZE, LENGTH), np.int64) for _ in range(3)]
            for array in batch:
                array.fill(1)
        return 5000

    def ours():
        with ph.Loader(docs.shuffle(seed=0).pack(LENGTH).batch(SIZE), epoch=0) as loader:
            return count_batches(loader)

    rates = race(
        f"Packed batches of {SIZE} × {LENGTH:,}, one epoch, packing included",
        "batches",
        [
            Contender("Packhorse", ours),
            Contender("only filling three arrays", only_fill),
            *(Contender("TRL", partial(with_trl, n), f"num_workers={n}") for n in (0, 2)),
            *(Contender("Grain", partial(with_grain, n), f"{n} bins") for n in (8, 128)),
        ],
        options.rounds,
    )
    bar(
        "against the faster of Grain and TRL",
        rates["Packhorse"] / max(rates["Grain"], rates["TRL"]),
        least=80,
    )
    bar("against only filling", rates["Packhorse"] / rates["only filling three arrays"], least=0.5)
