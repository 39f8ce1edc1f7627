"""One shuffled epoch of slices from each contender. Each gives the number of slices."""

import itertools
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import deflate
import nibabel
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import packhorse as ph

warnings.filterwarnings("ignore", module="torch|monai")


@dataclass(frozen=True)
class Work:
    paths: tuple[str, ...]
    axis: int
    batch: int
    open_scans: int

    @property
    def shape(self):
        return nibabel.load(self.paths[0]).shape

    @property
    def plane(self):
        return tuple(1 if axis == self.axis else size for axis, size in enumerate(self.shape))


def packhorse(work, workers):
    slices = ph.volumes(work.paths).slices(work.axis).shuffle(open_blocks=work.open_scans)
    with ph.Loader(slices.batch(work.batch), workers=workers, epoch=0) as loader:
        return sum(len(batch.rows) for batch in loader)


def inflating(work, workers):
    def inflate(path):
        return len(deflate.gzip_decompress(Path(path).read_bytes()))

    with ThreadPoolExecutor(workers) as pool:
        return len(list(pool.map(inflate, work.paths))) * work.shape[work.axis]


class EachSlice(Dataset):
    def __init__(self, work):
        self.work, self.each = work, work.shape[work.axis]

    def __len__(self):
        return len(self.work.paths) * self.each

    def __getitem__(self, index):
        scan, number = divmod(index, self.each)
        voxels = nibabel.load(self.work.paths[scan]).dataobj
        return np.array(voxels[(slice(None),) * self.work.axis + (number,)], np.float32)[None]


def naive(work, workers):
    """It runs for a part of the epoch only."""
    loader = DataLoader(EachSlice(work), work.batch, shuffle=True, num_workers=workers)
    slices = max(16, 5 * 10**8 // np.prod(work.shape))
    return sum(map(len, itertools.islice(loader, -(-slices // work.batch))))


class OwnPatients(IterableDataset):
    """Each worker reads its own scans once, some at a time, and gathers whole batches from them."""

    def __init__(self, work):
        self.work = work

    def __iter__(self):
        work, worker, rng = self.work, get_worker_info(), np.random.default_rng()
        mine = work.paths if worker is None else work.paths[worker.id :: worker.num_workers]
        together = max(1, work.open_scans // (worker.num_workers if worker else 1))
        for start in range(0, len(mine), together):
            scans = [np.asarray(nibabel.load(path).dataobj) for path in mine[start:][:together]]
            planes = [plane for scan in scans for plane in np.moveaxis(scan, work.axis, 0)]
            order = rng.permutation(len(planes)).tolist()
            for at in range(0, len(order), work.batch):
                batch = np.array([planes[n] for n in order[at : at + work.batch]], np.float32)
                yield torch.from_numpy(batch[:, None])


def by_hand(work, workers):
    return sum(map(len, DataLoader(OwnPatients(work), None, num_workers=workers)))


def queue(work, workers):
    import torchio

    subjects = [torchio.Subject(image=torchio.ScalarImage(path)) for path in work.paths]
    each, sampler = work.shape[work.axis], torchio.UniformSampler(work.plane)
    patches = torchio.Queue(
        torchio.SubjectsDataset(subjects),
        work.open_scans * each,
        each,
        sampler,
        num_workers=workers,
    )
    loader = torchio.SubjectsLoader(patches, batch_size=work.batch)
    return sum(len(batch["image"]["data"].float()) for batch in loader)


def monai(work, workers):
    """It runs on a sixth of the scans only, and on two at least."""
    from monai import data, transforms

    data.set_track_meta(False)
    scans = data.Dataset(
        work.paths[: max(2, len(work.paths) // 6)], transforms.LoadImage(ensure_channel_first=True)
    )
    patches = data.GridPatchDataset(scans, data.PatchIter(work.plane), with_coordinates=False)
    mixed = data.ShuffleBuffer(patches, buffer_size=work.shape[work.axis] * 2)
    return sum(map(len, DataLoader(Unsharded(mixed), work.batch, num_workers=workers)))


class Unsharded(IterableDataset):
    """The patch dataset shards the scans by worker, and the buffer would shard their patches again."""

    def __init__(self, buffer):
        self.buffer = buffer

    def __iter__(self):
        return self.buffer.generate_item()


PEERS = {
    "A Dataset of slices": naive,
    "Read once, by hand": by_hand,
    "TorchIO's Queue": queue,
    "MONAI's GridPatchDataset": monai,
}
