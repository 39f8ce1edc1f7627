"""Find the topic of a sentence, in any script, from a vocabulary of words.

    python examples/topics.py [FOLDER]

FOLDER has a train.tsv and a test.tsv with the columns "category" and "text", as each language of
SIB-200 (Adelani et al.) has. On its 701 Bangla sentences it reaches an accuracy of at least 0.50 on
seven topics, where always naming the commonest reaches 0.25. With no FOLDER it makes up sentences.
"""

import argparse
import random
import tempfile
from pathlib import Path

import torch

import packhorse as ph

WORDS = {"খেলা": "বল গোল দল মাঠ", "ভ্রমণ": "ট্রেন হোটেল পথ টিকিট", "স্বাস্থ্য": "রোগ ওষুধ জ্বর রক্ত"}


def made_up(folder):
    rng, common = random.Random(0), ["আজ", "খুব", "আমরা", "একটি", "এবং", "হয়"]
    for name, size in (("train", 200), ("test", 60)):
        lines = ["category\ttext"]
        for topic in rng.choices(list(WORDS), k=size):
            words = rng.choices(common, k=rng.randint(2, 9)) + rng.choices(
                WORDS[topic].split(), k=2
            )
            lines.append(f"{topic}\t{' '.join(words)}।")
        (Path(folder) / f"{name}.tsv").write_text("\n".join(lines), encoding="utf-8")
    return folder


def main(folder):
    train, test = (ph.read(Path(folder) / f"{name}.tsv") for name in ("train", "test"))
    vocab = ph.Vocab.fit(train, min_freq=1, lower=True, digits=True)
    classes = ph.Classes.fit(train, "category")
    print(f"{len(vocab):,} tokens; {vocab.unknown_rate(test):.0%} of the test's words are unknown.")
    train, test = (part.apply(classes).tokenize(vocab) for part in (train, test))

    scores = torch.nn.Embedding(len(vocab), len(classes))  # Each word votes for each topic.
    torch.nn.init.zeros_(scores.weight)
    optimizer = torch.optim.Adam(scores.parameters(), lr=0.1)

    def model(batch):
        return ph.masked_mean(scores(batch["input_ids"]), batch["attention_mask"])

    weights = torch.from_numpy(ph.class_weights(train, "category"))
    for batch in ph.Loader(train.shuffle(seed=0).bucket(32, labels="category")).take(400):
        torch.nn.functional.cross_entropy(model(batch), batch["labels"], weights).backward()
        optimizer.step()
        optimizer.zero_grad()

    batches = ph.Loader(test.bucket(64, labels="category"))
    right = sum((model(batch).argmax(1) == batch["labels"]).sum() for batch in batches)
    print(f"Accuracy on {len(test):,} held-out sentences: {right / len(test):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", nargs="?")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().folder or made_up(scratch))
