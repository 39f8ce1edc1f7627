"""Train a small convolutional network on a folder of photos.

    python examples/photos.py [FOLDER]

FOLDER has one folder of images for each class. On 225 photos of ten kinds of clothes, from
A. Grigorev's dataset, it reaches an accuracy of at least 0.25 from scratch, where guessing reaches
0.11. With no FOLDER it draws shapes.
"""

import argparse
import random
import tempfile
from pathlib import Path

import torch
from PIL import Image, ImageDraw
from torch import nn

import packhorse as ph


def made_up(folder):
    rng = random.Random(0)
    for shape in ("ellipse", "line", "rectangle"):
        (Path(folder) / shape).mkdir()
        for number in range(30):
            image = Image.new("RGB", (rng.randint(60, 70), 64), "white")
            box = [rng.randint(4, 20), rng.randint(4, 20), rng.randint(40, 58), rng.randint(40, 58)]
            getattr(ImageDraw.Draw(image), shape)(box, fill=tuple(rng.choices(range(180), k=3)))
            image.save(Path(folder) / shape / f"{number}.jpg")
    return folder


def main(folder, steps):
    photos = ph.read(folder, size=48, fit="keep").cache()  # Decoded once.
    train, test = photos.split({"train": 0.8, "test": 0.2}, stratify="label").values()

    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2))
        for a, b in ((3, 16), (16, 32), (32, 64))
    ]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Dropout(), nn.Linear(1024, len(photos.classes)))
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps)
    train = train.random_crop(32, scale=(0.6, 1), flip=True).normalize(0.5, 0.25)
    batches = train.sample(balance="label").batch(32, drop_last=True)
    for batch in ph.Loader(batches).take(steps):
        nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    model.eval()
    batches = ph.Loader(test.resize(32).normalize(0.5, 0.25).batch(64))
    right = sum((model(batch["image"]).argmax(1) == batch["label"]).sum() for batch in batches)
    print(f"Accuracy on {len(test):,} held-out photos: {right / len(test):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", nargs="?")
    given = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as scratch:
        main(given or made_up(scratch), steps=300 if given else 60)
