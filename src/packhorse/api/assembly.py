"""``ph.Assembler``, which puts the predictions for slices or patches back into scans."""

from typing import Literal

from packhorse.api.dataset import Dataset
from packhorse.scans.assembly import ScanAssembler
from packhorse.util import checks


class Assembler(ScanAssembler):
    """Collects a prediction for each row of slices or of a grid of patches, in any order.

    A scan is given back, and let go of, once its last row is there. It is then in the grid of its
    file: ``spacing=``, ``crop=``, ``orientation=`` and ``fit=`` are undone. A map can't be undone, so
    a scan whose voxels it has moved is refused.

    Where patches overlap, scores are averaged with Gaussian weights that favour each patch's centre,
    or evenly with ``blend="mean"``. Whole numbers come from the patch whose centre is nearest. With
    ``argmax``, the predictions are a score for each class, and a scan has the likeliest class at each
    voxel, which is chosen after blending and resampling.

    >>> import numpy as np, packhorse as ph
    >>> slices = ph.volumes([np.ones((4, 5, 3))], load=np.asarray).slices()
    >>> assembler = ph.Assembler(slices)
    >>> for batch in ph.Loader(slices.batch(2), tensors="numpy"):
    ...     print([scan.array.shape for scan in assembler.add(batch, batch["image"][:, 0])])
    []
    [(4, 5, 3)]
    """

    def __init__(
        self,
        data: Dataset,
        *,
        argmax: bool = False,
        blend: Literal["gaussian", "mean"] = "gaussian",
    ) -> None:
        checks.one_of("blend", blend, ("gaussian", "mean"))
        source = data._pipeline.source if isinstance(data, Dataset) else None
        super().__init__(source, data, bool(argmax), blend)
