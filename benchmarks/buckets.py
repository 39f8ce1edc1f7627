"""The padding in shuffled batches of GSM8K's questions and answers."""

import numpy as np

import packhorse as ph
from benchmarks.harness import bar


def run(options):
    if options.gsm8k:
        rows = ph.read(options.gsm8k).map(
            lambda row: {"text": f"{row['question']}\n{row['answer']}"}
        )
        docs = rows.select_columns("text").tokenize("openai-community/gpt2")
    else:
        lengths = np.random.default_rng(0).lognormal(5.0, 0.35, 7473).astype(int)
        docs = ph.from_tokens(np.zeros(lengths.sum(), np.uint8), np.cumsum([0, *lengths]))
    print(f"\nPadding over five epochs of {len(docs):,} documents")
    shuffled = docs.shuffle(seed=0)
    for name, batches, most in [
        ("batch(32)", shuffled.batch(32), None),
        ("bucket(32)", shuffled.bucket(32), 0.03),
        ("bucket(32, jitter=0)", shuffled.bucket(32, jitter=0), None),
        ("bucket(max_tokens=5000)", shuffled.bucket(max_tokens=5000), None),
    ]:
        with ph.Loader(batches, epoch=0, tensors="numpy") as loader:
            for _ in range(5):
                list(loader)
        bar(name, loader.stats().padding, most=most, form="{:.2%}")
