"""``packhorse demo``: the library at work on text that every Python has."""

import sysconfig
import time
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

import packhorse as ph

_LENGTH, _SIZE, _STOP = 1024, 8, 10


def demo() -> None:
    """Pack Python's own standard library, stop, resume on other ranks, and check the result."""
    began = time.perf_counter()
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    print(f"Reading {len(files):,} modules of the standard library, one document a paragraph.")
    docs = ph.read(files, rows="paragraph").tokenize("bytes")
    print(f"  {len(docs):,} documents, {docs.num_tokens:,} tokens with the byte tokenizer\n")

    packed = docs.shuffle(seed=0).pack(_LENGTH).batch(_SIZE)
    loader = _loader(packed, 0, 1)
    _print_batch(loader[0])
    whole = list(loader)
    padded = _loader(docs.shuffle(seed=0).batch(_SIZE), 0, 1)
    for _ in padded:
        pass
    print(f"One epoch, in batches of {_SIZE} rows:")
    for name, stats in (("padded to the longest", padded.stats()), ("packed", loader.stats())):
        print(f"  {name:22}{stats.batches:6,} steps, {stats.padding:6.2%} padding")

    print(f"\nRunning {_STOP} steps on 2 ranks, saving the state, and resuming on 3 ranks.")
    before = [_loader(packed, rank, 2) for rank in range(2)]
    given = list(chain.from_iterable(zip(*(rank.take(_STOP) for rank in before), strict=True)))
    state = before[0].state_dict()
    after = [_loader(packed, rank, 3) for rank in range(3)]
    for rank in after:
        rank.load_state_dict(state)
    given += chain.from_iterable(zip(*after, strict=True))

    tokens = sum(int(batch.lengths.sum()) for batch in given)
    same = np.array_equal(_packs(given), _packs(whole))
    if not same or tokens != docs.num_tokens:
        raise ph.ContractError("The resumed run differs from the run that was not stopped.")
    print(f"  The state is {len(state['packhorse'])} bytes.")
    print(f"  Checked: the same {len(_packs(whole)):,} packs in the same order, every token once.")
    print(f"\nDone in {time.perf_counter() - began:.1f} s.")


def _loader(batches: "ph.Dataset", rank: int, world_size: int) -> "ph.Loader":
    return ph.Loader(batches, rank=rank, world_size=world_size, epoch=0, tensors="numpy")


def _packs(batches: list[Any]) -> Any:
    return np.concatenate([batch["input_ids"] for batch in batches if not batch.filler])


def _print_batch(batch: Any) -> None:
    print("The first batch. Each letter is 16 tokens of one document; dots are padding.")
    for segments in batch.segment_ids():
        letters = np.where(segments > 0, ord("a") + (segments - 1) % 26, ord("."))[8::16]
        print(f"  {letters.astype(np.uint8).tobytes().decode()}  documents: {segments.max()}")
    for name, value in batch.items():
        print(f"  {name:14}", f"{value.dtype} {value.shape}" if hasattr(value, "shape") else value)
    print()
