"""The private memory of `packhorse prepare`, as the corpus grows. Needs Linux."""

import json
import sys
import time

import numpy as np

from benchmarks.harness import bar, watched


def write_corpus(path, texts, size):
    """The texts over and over, each time with new made-up words, as a real corpus keeps having."""
    generator = np.random.default_rng(0)
    with open(path, "w") as file:
        while file.tell() < size:
            for text in texts:
                letters = generator.integers(97, 123, (len(text) // 200, 10), dtype=np.uint8)
                letters[:, 0] = 32
                file.write(json.dumps({"text": text + letters.tobytes().decode()}) + "\n")


def run(options):
    print("\nPeak private memory of preparing a corpus")
    texts = [path.read_text() for path in options.texts]
    corpus = options.folder / "large.jsonl"
    for tokenizer, size in (
        ("openai-community/gpt2", 200e6),
        ("openai-community/gpt2", 2000e6),
        ("google-bert/bert-base-uncased", 100e6),
    ):
        write_corpus(corpus, texts, size)
        command = [sys.executable, "-m", "packhorse", "prepare", corpus, "--tokenizer", tokenizer]
        began = time.perf_counter()
        peak = watched(command)
        rate = size / (time.perf_counter() - began) / 1e6
        name = tokenizer.partition("/")[2]
        bar(
            f"{size / 1e6:,.0f} MB with {name}, at {rate:.0f} MB/s",
            peak / 1e6,
            most=1000,
            form="{:.0f} MB",
        )
