"""Train a tiny network that gives each pixel of an image its class.

    python examples/segmentation.py [--report PAGE]

It draws discs and squares with their masks, whose outlines have the id 255 as in Pascal VOC, and
reaches a mean intersection over union of at least 0.8 on held-out images.
"""

import argparse
import random
import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import nn

import packhorse as ph

CLASSES, IGNORE = 3, 255


def made_up(folder):
    rng = random.Random(0)
    paths = {"image": Path(folder, "images"), "mask": Path(folder, "masks")}
    for path in paths.values():
        path.mkdir()
    for number in range(60):
        size = rng.randint(64, 80), 64
        image = Image.new("RGB", size, tuple(rng.choices(range(90), k=3)))
        mask = Image.new("L", size)
        for id, shape in enumerate(("ellipse", "rectangle"), 1):
            x, y, side = rng.randint(0, 36), rng.randint(0, 32), rng.randint(20, 30)
            colour = [rng.randint(40, 130) + 120 * (channel == id) for channel in range(3)]
            getattr(ImageDraw.Draw(image), shape)([x, y, x + side, y + side], tuple(colour))
            getattr(ImageDraw.Draw(mask), shape)([x, y, x + side, y + side], id, IGNORE)
        image.save(paths["image"] / f"{number}.jpg")
        mask.save(paths["mask"] / f"{number}.png")
    return paths


def main(paths, page):
    pairs = ph.read(paths, labels=["mask"])
    train, test = pairs.split({"train": 0.8, "test": 0.2}).values()
    train = train.random_crop(32, scale=(0.3, 1), flip=True).normalize(0.5, 0.25)
    train = train.shuffle(seed=0).batch(8)
    test = test.resize(32, fit="pad", ignore=IGNORE).normalize(0.5, 0.25).batch(8)
    if page:
        ph.report({"train": train, "test": test}, page)

    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, CLASSES, 3, padding=1)]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for batch in ph.Loader(train).take(60):
        scores = model(batch["image"])
        nn.functional.cross_entropy(scores, batch["mask"], ignore_index=IGNORE).backward()
        optimizer.step()
        optimizer.zero_grad()

    confusion = torch.zeros(CLASSES, CLASSES)
    for batch in ph.Loader(test):
        known = batch["mask"] != IGNORE
        cells = batch["mask"][known] * CLASSES + model(batch["image"]).argmax(1)[known]
        confusion += cells.bincount(minlength=CLASSES**2).view(CLASSES, CLASSES)
    overlap = confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())
    print(f"Mean intersection over union on held-out images: {overlap.mean():.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--report", metavar="PAGE")
    with tempfile.TemporaryDirectory() as scratch:
        main(made_up(scratch), parser.parse_args().report)
