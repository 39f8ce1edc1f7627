"""The same as tensors, so that a worker has to import torch."""

import torch

from benchmarks.samples import Samples


class TorchSamples(Samples, torch.utils.data.Dataset):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.features = torch.from_numpy(self.features)


def torch_loader(dataset, size, workers):
    return torch.utils.data.DataLoader(
        dataset, size, shuffle=True, num_workers=workers, persistent_workers=workers > 0
    )
