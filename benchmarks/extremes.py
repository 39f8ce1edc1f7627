"""A late resume as the data grows, and sizes at which loaders tend to break. Needs Linux and 10 GB."""

import os
import resource
import shutil
import statistics
import sys
from pathlib import Path

import numpy as np

import packhorse as ph
from benchmarks.harness import bar, in_a_process, when_told
from benchmarks.scale import packed, store

TOKENS, DOCUMENT = 2**31 + 10**8, 10**4


def resume(folder):
    loader = ph.Loader(packed(ph.read(folder)), tensors="numpy")
    loader.load_state_dict({"packhorse": Path(f"{folder}.state").read_text()})
    return next(iter(loader)).step


def write_long_store(folder):
    """Every id of a document is its number, modulo 50,000."""
    with open(folder / "a.bin", "wb") as file:
        for start in range(0, TOKENS // DOCUMENT, 1000):
            ids = np.repeat(np.arange(start, start + 1000) % 50_000 + 1, DOCUMENT).astype(np.uint16)
            ids[DOCUMENT - 1 :: DOCUMENT] = 0
            file.write(ids.data)


def long_store(folder):
    docs = ph.read(folder / "a.bin", dtype="uint16", eos=0).save(folder / "store")
    tokens = 0
    for batch in ph.Loader(packed(docs), tensors="numpy"):
        firsts = batch["input_ids"].ravel()[batch["cu_seq_lens_q"][:-1]]
        assert np.array_equal(firsts[firsts > 0], batch.rows % 50_000 + 1)
        tokens += int(batch.lengths.sum())
    assert tokens == docs.num_tokens > 2**31
    assert docs.windows(1000)[-1]["input_ids"][0] == (len(docs) - 1) % 50_000 + 1
    return f"{tokens:,} tokens"


def write_small_files(folder):
    for n in range(100_000):
        (folder / str(n // 1000)).mkdir(exist_ok=True)
        (folder / f"{n // 1000}/{n}.txt").write_text(f"Text {n}")


def small_files(folder):
    loader = ph.Loader(packed(ph.read(folder).tokenize("bytes")), tensors="numpy")
    assert len(np.unique(np.concatenate([batch.rows for batch in loader]))) == 100_000
    return "100,000 documents"


def write_shards(folder):
    for n in range(5000):
        (folder / f"{n}.jsonl").write_text("".join(f'{{"x": {20 * n + k}}}\n' for k in range(20)))
        np.array([*range(20 * n + 1, 20 * n + 21), 0], np.uint32).tofile(folder / f"{n}.bin")


def shards(folder):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    for data in (ph.read(folder / "*.jsonl"), ph.stream(folder / "*.jsonl")):
        loader = ph.Loader(data.shuffle().batch(256), tensors="numpy", workers=2)
        assert sorted(np.concatenate([batch["x"] for batch in loader])) == list(range(100_000))
    loader = ph.Loader(packed(ph.read(folder / "*.bin", dtype="uint32", eos=0)), tensors="numpy")
    assert sum(int(batch["input_ids"].sum()) for batch in loader) == sum(range(100_001))
    return "read, streamed and mapped"


def write_document(folder):
    text = Path(os.__file__).read_text()
    with open(folder / "a.txt", "w") as file:
        file.writelines(text for _ in range(500_000_000 // len(text) + 1))


def document(folder):
    docs = ph.read(folder / "a.txt").tokenize("openai-community/gpt2")
    loader = ph.Loader(packed(docs), tensors="numpy")
    assert sum(int(batch.lengths.sum()) for batch in loader) == docs.num_tokens
    return f"{docs.num_tokens:,} tokens"


CASES = {
    "One store past 2^31 tokens": (write_long_store, long_store),
    "100,000 files": (write_small_files, small_files),
    "5,000 shards under 256 descriptors": (write_shards, shards),
    "One document of 500 MB": (write_document, document),
}


def run(options):
    print("\nFrom opening a store to the first batch after a state at 90% of the epoch")
    (folder := options.folder / "extremes").mkdir()
    found = []
    for rows in (2_000_000, 20_000_000):
        store(path := folder / str(rows), rows)
        loader = ph.Loader(packed(ph.read(path)), tensors="numpy")
        loader.seek(len(loader) * 9 // 10)
        Path(f"{path}.state").write_text(loader.state_dict()["packhorse"])
        runs = [in_a_process("benchmarks.extremes", "", path) for _ in range(options.rounds)]
        found.append(
            [statistics.median(each) for each in zip(*((r[1], m) for r, m in runs), strict=True)]
        )
        print(f"  {rows:>10,} documents: {found[-1][0] * 1e3:.0f} ms, {found[-1][1] / 1e6:.0f} MB")
    bar("time at ten times the data", found[1][0] / found[0][0], most=2)
    bar("more private memory", (found[1][1] - found[0][1]) / 1e6, most=50, form="{:.0f} MB")

    print("\nFrom the files to the end of an epoch, every row checked")
    for name, (write, _) in CASES.items():
        shutil.rmtree(folder)
        folder.mkdir()
        write(folder)
        (said, seconds), memory = in_a_process("benchmarks.extremes", name, folder)
        print(f"  {name:38}{seconds:6.1f} s{memory / 1e6:8,.0f} MB  {said}")


if __name__ == "__main__":
    list(ph.Loader(packed(ph.from_tokens([[60_000]] * 70_000)), tensors="numpy"))  # The kernels.
    when_told(lambda: (CASES[sys.argv[1]][1] if sys.argv[1] else resume)(Path(sys.argv[2])))
