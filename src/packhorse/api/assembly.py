"""``ph.Assembler``, which puts the predictions for slices or patches back into scans."""

from typing import Literal

from packhorse.api.dataset import Dataset
from packhorse.scans.assembly import ScanAssembler
from packhorse.util import checks


class Assembler(ScanAssembler):
    """Puts the predictions for slices, or for a grid of patches, together into scans.

    Rows may come in any order. A scan is returned, and its memory freed, once its last row is
    there. It is then in the voxel order of its file, with that file's affine: `spacing=`, `crop=`,
    `orientation=` and `fit=` are undone. What was cropped or not chosen is 0.

    A map can't be undone, so a scan is refused if a map has changed its shape or moved its voxels.
    To find out, each mapped scan is decoded up to twice more, and the edges in some rows of your
    batches are compared with the file's. The labels are compared if the batches have them, and else
    the image.

    Args:
        data: The slices or patches that the batches are made of.
        argmax: Take a score for each class, and give the likeliest class at each voxel. It is
            chosen after blending and resampling.
        blend: How scores are averaged where patches overlap. `"gaussian"` favours each patch's
            centre, and `"mean"` weighs all evenly. Whole numbers always come from the patch whose
            centre is nearest.

    Example:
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
