"""Train a small 2D segmenter on slices of 3D scans, and save its prediction for a held-out scan.

    python examples/segment.py [--images "imagesTr/*.nii.gz" --masks "labelsTr/*.nii.gz"] [--out .]

It learns to tell every labelled voxel from the background. With no files it makes up scans of balls,
and reaches a Dice score of at least 0.8. It writes batch.png, which shows a batch with its masks, and
prediction.nii.gz. It needs `pip install "packhorse[scans]" matplotlib tqdm`.
"""

import argparse
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import packhorse as ph


def made_up(folder):
    rng = np.random.default_rng(0)
    for number in range(10):
        grid = np.indices(shape := (40, 40, rng.integers(20, 30))).T
        mask = np.linalg.norm(grid - rng.uniform(0.4, 0.6, 3) * shape, axis=-1).T < 9
        image = rng.normal(100 * mask, 60).astype(np.int16)
        for name, array in {"ct": image, "mask": mask.astype(np.uint8)}.items():
            nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), f"{folder}/{name}_{number}.nii.gz")
    return f"{folder}/ct_*", f"{folder}/mask_*"


def normalize(scan):
    image = scan["image"]
    return {"image": (image - image.mean()) / image.std(), "mask": scan["mask"] > 0}


def save_picture(batch, path):
    figure = Figure(figsize=(10, 5.4), layout="constrained")
    for number, axes in enumerate(figure.subplots(2, 4).flat):
        image, mask = batch["image"][number, 1].numpy().T, batch["mask"][number].numpy().T
        axes.imshow(image, cmap="gray", origin="lower")
        axes.imshow(np.ma.masked_equal(mask, 0), cmap="autumn", alpha=0.4, origin="lower")
        axes.set_title(f"scan {batch['volume'][number]}, slice {batch['slice'][number]}")
        axes.set_axis_off()
    figure.savefig(path)


def main(images, masks, out, size, steps):
    scans = ph.volumes({"image": images, "mask": masks}, labels=["mask"], orientation="RAS")
    train, val = (
        part.map(normalize).slices("axial", context=1, size=size, fit="resize")
        for part in scans.split({"train": 0.8, "val": 0.2}, seed=0).values()
    )
    loader = ph.Loader(train.shuffle(seed=0, open_blocks=8).batch(16))
    save_picture(loader[0], out / "batch.png")

    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv2d(a, 12, 3, padding=n, dilation=n), nn.BatchNorm2d(12), nn.ReLU())
        for a, n in ((3, 1), (12, 2), (12, 4))
    ]
    model = nn.Sequential(*blocks, nn.Conv2d(12, 2, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    with tqdm(loader.take(steps), total=steps) as bar:
        for batch in bar:
            loss = nn.functional.cross_entropy(model(batch["image"]), batch["mask"])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            bar.set_postfix(epoch=batch.epoch, loss=loss.item(), refresh=False)
    print(loader.stats())

    model.eval()
    assembler, common, total = ph.Assembler(val), 0, 0
    for batch in ph.Loader(val.batch(32, whole_scans=True)):
        with torch.no_grad():
            found = model(batch["image"]).argmax(1)
        common, total = (
            common + (found * batch["mask"]).sum(),
            total + (found + batch["mask"]).sum(),
        )
        for scan in assembler.add(batch, found):
            scan.save(out / "prediction.nii.gz")
    print(f"Dice on {len(val):,} held-out slices: {2 * common / total:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--images", help="a pattern or a folder")
    parser.add_argument("--masks")
    parser.add_argument("--out", type=Path, default=Path())
    given = parser.parse_args()
    if (given.images is None) != (given.masks is None):
        parser.error("give both --images and --masks")
    given.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        if given.images:
            main(given.images, given.masks, given.out, size=96, steps=300)
        else:
            main(*made_up(scratch), given.out, size=32, steps=50)
