"""Patches of 96³ with masks from the cache, a third on foreground, and building that cache."""

import os
import shutil
import sys
import warnings
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import torch

import packhorse as ph
from benchmarks.harness import Contender, bar, in_a_process, race, when_told

SCANS, SHAPE, SPACING = 4, (256, 256, 120), (1.5, 1.5, 2.5)
SIDE, COUNT, BATCH, WINDOW = 96, 48, 2, (-160, 240)
KEYS = ("image", "mask")
OURS, BARE = "Packhorse", "Bare slicing of a memory map"


def made_up(folder):
    """A noisy body in air, with a large organ and a small lesion."""
    rng, (x, y, z) = np.random.default_rng(0), np.ogrid[-1:1:256j, -1:1:256j, -1:1:120j]
    mask = ((x - 0.2) ** 2 + y**2 + z**2 < 0.15).astype(np.uint8)
    mask[(x - 0.3) ** 2 + y**2 + z**2 < 0.002] = 2
    image = np.where(x**2 + y**2 < 0.7, rng.normal(40 + 50 * mask, 20), -1000).astype(np.int16)
    for key, array in zip(KEYS, (image, mask), strict=True):
        affine = np.diag([*SPACING, 1])
        nibabel.save(nibabel.Nifti1Image(array, affine), folder / f"{key}.nii.gz")


def files_of(folder, count):
    return [{key: str(Path(folder, f"{key}.nii.gz")) for key in KEYS}] * int(count)


def empty_cache():
    shutil.rmtree(os.environ["PACKHORSE_CACHE"], ignore_errors=True)


def our_cache(files):
    paths = {key: [each[key] for each in files] for key in KEYS}
    scans = ph.volumes(paths, labels=["mask"], spacing=SPACING[0])
    return scans.apply(ph.Intensity.window(*WINDOW)).cache()


def ours(scans):
    patches = scans.patches(SIDE, count=COUNT, foreground=1 / 3).shuffle(seed=0)
    with ph.Loader(patches.batch(BATCH), epoch=0) as loader:
        return sum(len(batch["mask"]) for batch in loader)


def monai_cache(files, workers, samples=2, tuned=True):
    """``tuned`` follows MONAI's guide to fast training: cached indices, no copies, no metadata."""
    from monai import data, transforms

    steps = [
        transforms.LoadImaged(KEYS, ensure_channel_first=True),
        transforms.Spacingd(KEYS, (SPACING[0],) * 3, mode=("bilinear", "nearest"), dtype="float32"),
        transforms.ScaleIntensityRanged("image", *WINDOW, 0.0, 1.0, clip=True),
    ]
    crop = partial(transforms.RandCropByPosNegLabeld, KEYS, "mask", (SIDE,) * 3, 1, 2, samples)
    if tuned:
        steps += [
            transforms.FgBgToIndicesd("mask"),
            transforms.EnsureTyped(KEYS, dtype=(torch.float32, torch.uint8), track_meta=False),
            crop(fg_indices_key="mask_fg_indices", bg_indices_key="mask_bg_indices"),
            transforms.SelectItemsd(KEYS),
        ]
    else:
        steps.append(crop())
    return data.CacheDataset(
        files, transforms.Compose(steps), num_workers=workers, copy_cache=not tuned, progress=False
    )


def monai(cache, workers, tuned):
    from monai import data

    data.set_track_meta(not tuned)
    draws = torch.utils.data.RandomSampler(cache, num_samples=len(cache) * COUNT // BATCH)
    loader = data.DataLoader(cache, sampler=draws, num_workers=workers)
    found = sum(len(batch["mask"].long()) for batch in loader)
    data.set_track_meta(True)
    return found


def torchio(subjects, workers):
    import torchio as tio

    sampler = tio.LabelSampler(SIDE, "mask", {0: 4, 1: 1, 2: 1})
    queue = tio.Queue(subjects, 2 * COUNT, COUNT, sampler, num_workers=workers)
    loader = tio.SubjectsLoader(queue, batch_size=BATCH)
    return sum(len(batch["mask"]["data"].long()) for batch in loader)


def in_memory(scans):
    """TorchIO gets the scans already resampled and scaled, in memory."""
    import torchio as tio

    return tio.SubjectsDataset(
        [
            tio.Subject(
                image=tio.ScalarImage(tensor=row["image"]),
                mask=tio.LabelMap(tensor=row["mask"][None].astype(np.uint8)),
            )
            for row in scans
        ]
    )


def mapped(scans, folder):
    found = []
    for number, row in enumerate(scans):
        arrays = (row["image"][0] * 2**14).astype(np.int16), row["mask"].astype(np.uint8)
        for key, array in zip(KEYS, arrays, strict=True):
            np.save(folder / f"{key}{number}.npy", array)
        found.append([np.load(folder / f"{key}{number}.npy", mmap_mode="r") for key in KEYS])
    return found


def bare(maps):
    """Copy boxes into one float32 and one int64 batch, which are used again and again."""
    rng = np.random.default_rng(0)
    batch = [np.empty((BATCH, SIDE, SIDE, SIDE), kind) for kind in (np.float32, np.int64)]
    for number in range(len(maps) * COUNT):
        arrays = maps[rng.integers(len(maps))]
        box = tuple(slice(at, at + SIDE) for at in rng.integers(np.array(arrays[0].shape) - SIDE))
        for out, array in zip(batch, arrays, strict=True):
            out[number % BATCH] = array[box]
    return len(maps) * COUNT


def run(options):
    warnings.filterwarnings("ignore", module="torch|monai")
    (folder := options.folder / "patches").mkdir()
    made_up(folder)
    files = files_of(folder, SCANS)

    voxels = SCANS * np.prod(SHAPE) / 1e3
    builders = [Contender(OURS, lambda: our_cache(files) and voxels, prepare=empty_cache)]
    builders += [
        Contender("MONAI", lambda n=n: monai_cache(files, n) and voxels, f"workers={n}")
        for n in (1, 2)
    ]
    rates = race(f"Caching {SCANS} scans of {SHAPE}", "thousand voxels", builders, options.rounds)
    bar("against MONAI's CacheDataset", rates[OURS] / rates["MONAI"], least=1)

    scans = our_cache(files)
    contenders = [Contender(OURS, partial(ours, scans), "workers=auto")]
    contenders.append(Contender(BARE, partial(bare, mapped(scans, folder))))
    peers = {
        "MONAI, tuned": partial(monai, monai_cache(files, 2), tuned=True),
        "MONAI, its defaults": partial(monai, monai_cache(files, 2, tuned=False), tuned=False),
        "TorchIO's Queue": partial(torchio, in_memory(scans)),
    }
    for name, peer in peers.items():
        contenders += [Contender(name, partial(peer, n), f"workers={n}") for n in (0, 2)]
    rates = race(f"Patches of {SIDE}³, batches of {BATCH}", "patches", contenders, options.rounds)
    bar("against the fastest peer", rates[OURS] / max(map(rates.get, peers)), least=8)
    for name in peers:
        bar(f"against {name}", rates[OURS] / rates[name])
    bar("against bare slicing", rates[OURS] / rates[BARE], least=0.6)

    print("\nThe most memory that building the cache adds")
    counts = 12, 48  # Fewer would not fill the queue of scans that are under way.
    peaks = [in_a_process("benchmarks.patches", folder, count)[1] for count in counts]
    for count, peak in zip(counts, peaks, strict=True):
        bar(f"{count} scans", peak / 1e6, form="{:,.0f} MB")
    bar("four times the scans", peaks[1] / peaks[0], most=1.25)


if __name__ == "__main__":
    empty_cache()
    our_cache(files_of(sys.argv[1], 1))
    when_told(lambda: len(our_cache(files_of(*sys.argv[1:]))))
