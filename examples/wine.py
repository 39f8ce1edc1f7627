"""Tell good wine from the rest by its chemistry.

    python examples/wine.py [PATH]

PATH is a table of numbers with a column "quality", such as winequality-red.csv of Cortez et al.
(2009). There it reaches an accuracy of at least 0.70, where always saying "good" reaches 0.53. With
no PATH it makes up a table.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch

import packhorse as ph


def made_up(folder):
    rng = np.random.default_rng(0)
    alcohol, acidity = rng.normal(10.5, 1, 600), rng.normal(0.5, 0.15, 600)
    quality = (5.5 + (alcohol - 10.5) - 4 * (acidity - 0.5) + rng.normal(0, 0.3, 600)).round()
    path, rows = Path(folder) / "wine.csv", np.stack([alcohol, acidity, quality], axis=1)
    np.savetxt(path, rows, "%.4g", ";", header="alcohol;acidity;quality", comments="")
    return path


def main(path):
    wines = ph.read(path)
    features = [name for name in wines.column_names if name != "quality"]
    wines = wines.map(lambda rows: {"good": 1 * (rows["quality"] >= 6)}, batched=True)
    # The same wine is often in the table twice, and must not be on both sides.
    same_wine = [str(row) for row in wines.stack(features)["features"].tolist()]
    parts = wines.split({"train": 0.8, "test": 0.2}, stratify="good", group=same_wine)
    scaler = ph.Standardizer.fit(parts["train"], features)
    train, test = (part.apply(scaler).stack(features) for part in parts.values())

    torch.manual_seed(0)
    layers = torch.nn.Linear(len(features), 32), torch.nn.ReLU(), torch.nn.Linear(32, 2)
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for batch in ph.Loader(train.shuffle(seed=0).batch(64)).take(600):
        torch.nn.functional.cross_entropy(model(batch["features"]), batch["good"]).backward()
        optimizer.step()
        optimizer.zero_grad()

    batches = ph.Loader(test.batch(256))
    right = sum((model(batch["features"]).argmax(1) == batch["good"]).sum() for batch in batches)
    print(f"Accuracy on {len(test):,} held-out wines: {right / len(test):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("path", nargs="?")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().path or made_up(scratch))
