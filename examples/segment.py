"""Train a small 3D segmenter on patches of scans, and save its predictions for the held-out ones.

    python examples/segment.py [--images imagesTr --masks labelsTr] [--out .]

It learns to tell every labelled voxel from the background. With no files it makes up CT scans of balls,
each with a spacing of its own, and reaches a Dice score of at least 0.8 in the files' own grids. It
writes batch.png, intensity.json, and a NIfTI file for each held-out scan. It needs
`pip install "packhorse[scans]" matplotlib tqdm`.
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
        spacing = rng.uniform([0.8, 0.8, 1.5], [1.2, 1.2, 2.5])
        millimetres = np.indices((40 / spacing).astype(int)).T * spacing
        mask = np.linalg.norm(millimetres - rng.uniform(15, 25, 3), axis=-1).T < 9
        image = rng.normal(100 * mask, 60).astype(np.int16)
        image[:2] = -1000
        for name, array in {"ct": image, "mask": mask.astype(np.uint8)}.items():
            scan = nibabel.Nifti1Image(array, np.diag([*spacing, 1]))
            nibabel.save(scan, f"{folder}/{name}_{number}.nii.gz")
    return f"{folder}/ct_*", f"{folder}/mask_*"


def save_picture(batch, path):
    figure = Figure(figsize=(10, 3), layout="constrained")
    middle = batch["mask"].shape[-1] // 2
    for number, axes in enumerate(figure.subplots(1, 4)):
        image = batch["image"][number, 0, ..., middle].numpy()
        mask = batch["mask"][number, ..., middle].numpy()
        axes.imshow(image.T, cmap="gray", origin="lower")
        axes.imshow(np.ma.masked_equal(mask.T, 0), cmap="autumn", alpha=0.4, origin="lower")
        axes.set_title(f"scan {batch['volume'][number]} at {batch['corner'][number].tolist()}")
        axes.set_axis_off()
    figure.savefig(path)


def train_model(loader, steps):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Conv3d(a, 8, 3, padding=n, dilation=n), nn.BatchNorm3d(8), nn.ReLU())
        for a, n in ((1, 1), (8, 2))
    ]
    model = nn.Sequential(*blocks, nn.Conv3d(8, 2, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.03)
    with tqdm(loader.take(steps), total=steps) as bar:
        for batch in bar:
            loss = nn.functional.cross_entropy(model(batch["image"]), (batch["mask"] > 0).long())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            bar.set_postfix(epoch=batch.epoch, loss=loss.item(), refresh=False)
    return model.eval()


def main(images, masks, out, size, steps):
    paths = {"image": images, "mask": masks}
    scans = ph.volumes(paths, labels=["mask"], orientation="RAS", spacing="median")
    train, val = scans.split({"train": 0.8, "val": 0.2}).values()
    intensity = ph.Intensity.fit(train)
    intensity.save(out / "intensity.json")

    patches = train.apply(intensity).cache().patches(size, count=25, foreground=0.33, fit="pad")
    loader = ph.Loader(patches.shuffle(seed=0).batch(4))
    save_picture(loader[0], out / "batch.png")
    model = train_model(loader, steps)

    grid = val.apply(intensity).patches(size, stride=size // 2, fit="pad")
    assembler, scores = ph.Assembler(grid, argmax=True), []
    as_saved = ph.volumes(paths, labels=["mask"])
    for batch in ph.Loader(grid.batch(4, whole_scans=True)):
        with torch.no_grad():
            found = model(batch["image"]).softmax(1)
        for scan in assembler.add(batch, found):
            scan.save(out / f"prediction_{scan.volume}.nii.gz")
            true = as_saved[scan.volume]["mask"] > 0
            scores.append(2 * (true * scan.array).sum() / (true.sum() + scan.array.sum()))
    print(f"Mean Dice on {len(scores):,} held-out scans: {np.mean(scores):.2f}")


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
            main(given.images, given.masks, given.out, size=48, steps=300)
        else:
            main(*made_up(scratch), given.out, size=16, steps=80)
