"""A random crop to 224, a flip and normalising, from JPEG files to float32 batches.

It needs torchvision, and so runs in an environment of its own, by `make bench-images`.
"""

import os
import random
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import simplejpeg
import torch
from PIL import Image

import packhorse as ph
from benchmarks.harness import Contender, bar, race

SIDE, SIZE = 224, 64
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OURS, CACHED, PEER = "Packhorse", "Packhorse, from its cache", "torchvision"


def paths_in(folder):
    return sorted(map(str, Path(folder).rglob("*.jpg")))


def with_packhorse(photos, epochs=1):
    batches = photos.random_crop(SIDE, flip=True).normalize(MEAN, STD).shuffle(seed=0).batch(SIZE)
    loader = ph.Loader(batches)
    return lambda: sum(len(batch["image"]) for _ in range(epochs) for batch in loader)


def from_files(folder, _):
    return with_packhorse(ph.read(folder))


def from_cache(folder, _):
    return with_packhorse(ph.read(folder, size=256, fit="keep").cache(), epochs=5)


def with_torchvision(folder, workers):
    from torchvision import datasets, io
    from torchvision.transforms import v2

    steps = [v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()]
    steps += [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)]
    photos = datasets.ImageFolder(
        folder, v2.Compose(steps), loader=lambda path: io.decode_image(path, "RGB")
    )
    loader = torch.utils.data.DataLoader(
        photos, SIZE, shuffle=True, num_workers=workers, persistent_workers=True
    )
    return lambda: sum(len(images) for images, _ in loader)


def with_spdl(folder, threads):
    """FFmpeg decodes, crops, scales and flips. The sizes for drawing the crops are known beforehand."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder
    from torchvision.transforms import v2

    photos = [(path, Image.open(path).size) for path in paths_in(folder)]
    mean, std = torch.tensor([MEAN, STD])[..., None, None] * 255

    def decode(photo):
        blank = torch.empty(0, *photo[1][::-1])
        top, left, high, wide = v2.RandomResizedCrop.get_params(blank, (0.08, 1), (3 / 4, 4 / 3))
        steps = [f"crop={wide}:{high}:{left}:{top}", f"scale={SIDE}:{SIDE}:flags=bilinear"]
        steps += ["hflip"] * (random.random() < 0.5) + ["format=rgb24"]
        return spdl.io.decode_packets(spdl.io.demux_image(photo[0]), filter_desc=",".join(steps))

    def stack(frames):
        pixels = spdl.io.to_torch(spdl.io.convert_frames(frames))
        return pixels.permute(0, 3, 1, 2).float().sub_(mean).div_(std)

    def epoch():
        steps = PipelineBuilder().add_source(random.sample(photos, len(photos)))
        steps = steps.pipe(decode, concurrency=threads).aggregate(SIZE).pipe(stack).add_sink(2)
        pipeline = steps.build(num_threads=threads + 1)
        with pipeline.auto_stop():
            return sum(map(len, pipeline))

    return epoch


def only_decoding(folder, threads):
    def decode(path):
        return simplejpeg.decode_jpeg(Path(path).read_bytes()).size > 0

    pool, paths = ThreadPoolExecutor(threads), paths_in(folder)
    return lambda: sum(pool.map(decode, paths))


CORES = os.cpu_count()
CONTENDERS = {
    OURS: (from_files, "", [0]),
    CACHED: (from_cache, "", [0]),
    PEER: (with_torchvision, "num_workers={}", [CORES, CORES + 1, 2 * CORES]),
    "SPDL": (with_spdl, "{} threads", [CORES, 2 * CORES]),
    "Only decoding, at full size": (only_decoding, "", [CORES]),
}


def made_up(folder):
    generator = np.random.default_rng(0)
    for number in range(225):
        coarse = Image.fromarray(generator.integers(0, 256, (50, 40, 3), np.uint8))
        coarse.resize((400, 533)).save(folder / f"{number}.jpg")
    return folder


def repeated(paths, folder, enlarged, copies):
    """A folder with some copies of each photo, so that an epoch has many batches."""
    (folder / "photos").mkdir(parents=True)
    for number, path in enumerate(paths):
        first = folder / f"photos/{number}.jpg"
        if enlarged == 1:
            first.write_bytes(Path(path).read_bytes())
        else:
            with Image.open(path) as image:
                size = image.width * enlarged, image.height * enlarged
                image.resize(size, Image.Resampling.BICUBIC).save(first, quality=90)
        for copy in range(1, copies):
            first.with_stem(f"{number}-{copy}").hardlink_to(first)
    return folder


def peak_memory(name, setting, folder):
    """The peak, over a run in a new process, of all its processes' proportional set sizes."""
    trainer, peak = psutil.Popen([sys.executable, "-m", __name__, name, str(setting), folder]), 0
    while trainer.poll() is None:
        try:
            tree = [trainer, *trainer.children(recursive=True)]
            peak = max(peak, sum(process.memory_full_info().pss for process in tree))
        except psutil.Error:  # One has just ended.
            pass
        time.sleep(0.1)
    if trainer.returncode:
        raise subprocess.CalledProcessError(trainer.returncode, name)
    return peak


def has_ffmpeg(path):
    import spdl.io

    try:
        spdl.io.demux_image(path)
    except RuntimeError:
        print("SPDL is left out, as it finds no FFmpeg.")
        return False
    return True


def compare(folder, title, names, rounds):
    def into_memory():
        """The system may have dropped the pages of some files while the others ran."""
        for path in [*folder.rglob("*.jpg"), *Path(os.environ["PACKHORSE_CACHE"]).rglob("*.npy")]:
            with path.open("rb") as file:
                while file.read(1 << 24):
                    pass

    contenders = {
        (name, setting): Contender(name, begin(folder, setting), label.format(setting), into_memory)
        for name, (begin, label, settings) in CONTENDERS.items()
        for setting in settings
        if name in names
    }
    rates = race(title, "images", list(contenders.values()), rounds)
    bar("from the files, against torchvision", rates[OURS] / rates[PEER], least=1.6)
    bar("from the cache, against torchvision", rates[CACHED] / rates[PEER], least=10)
    return {name: setting for (name, setting), each in contenders.items() if each.chosen}


def run(options):
    warnings.simplefilter("ignore")
    paths = paths_in(options.images or made_up(options.folder))
    names = [name for name in CONTENDERS if name != "SPDL" or has_ffmpeg(paths[0])]
    for enlarged, copies in ((1, 12), (4, 4)):
        folder = repeated(paths, options.folder / f"sides-{enlarged}", enlarged, copies)
        title = f"{len(paths) * copies:,} photos with {enlarged}× the sides, in batches of {SIZE}"
        best = compare(folder, title, names, options.rounds)
        memory = {name: peak_memory(name, best[name], folder) for name in (OURS, PEER)}
        for name, peak in memory.items():
            bar(f"memory over all processes: {name}", peak / 1e6, form="{:.0f} MB")
        bar("memory against torchvision", memory[OURS] / memory[PEER], most=1)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    CONTENDERS[sys.argv[1]][0](sys.argv[3], int(sys.argv[2]))()
