"""``ph.Assembler``, which puts the predictions for slices or patches back into scans."""

from packhorse.api.dataset import Dataset
from packhorse.scans.assembly import ScanAssembler


class Assembler(ScanAssembler):
    """Collects a prediction for each row of slices or of a grid of patches, in any order.

    A scan is given back, and let go of, once its last row is there. Padding, cropping, resizing and
    ``orientation=`` are undone. Where patches overlap, real numbers are averaged. A map can't be
    undone, so a scan whose voxels it has moved is refused.

    >>> import numpy as np, packhorse as ph
    >>> slices = ph.volumes([np.ones((4, 5, 3))], load=np.asarray).slices()
    >>> assembler = ph.Assembler(slices)
    >>> for batch in ph.Loader(slices.batch(2), tensors="numpy"):
    ...     print([scan.array.shape for scan in assembler.add(batch, batch["image"][:, 0])])
    []
    [(4, 5, 3)]
    """

    def __init__(self, data: Dataset) -> None:
        super().__init__(data._pipeline.source if isinstance(data, Dataset) else None, data)
