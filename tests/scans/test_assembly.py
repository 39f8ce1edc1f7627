import nibabel
import numpy as np
import pytest
import torch
from helpers import loader, same_batches
from scan_files import made, nifti, pairs, voxels

import packhorse as ph

TURNED = np.array([[0, -3, 0, 9], [0, 0, 4, -7], [-2, 0, 0, 5], [0, 0, 0, 1.0]])


@pytest.mark.parametrize("world", [1, 2, 3, 7])
def test_whole_scans_are_dealt_to_ranks(world):
    scans, calls = made([4, 9, 1, 5, 6])
    batches = scans.slices().batch(2, whole_scans=True)
    loaders = [loader(batches, rank=rank, world_size=world) for rank in range(world)]
    steps, finished = len(loaders[0]), []
    for each in loaders:
        assembler, given = ph.Assembler(batches), list(each)
        finished += [s for batch in given for s in assembler.add(batch, batch["image"][:, 0])]
        assert (len(given), assembler.unfinished) == (steps, [])
    assert sorted(scan.volume for scan in finished) == list(range(5))
    assert all(np.array_equal(s.array, voxels(s.volume, s.array.shape)) for s in finished)
    assert steps == {1: 13, 2: 7, 3: 5, 7: 5}[world]
    assert len(calls) == max(5, world)


def test_whole_scans_resume_on_as_many_ranks():
    batches = made([4, 9, 1, 5, 6])[0].slices().batch(2, whole_scans=True)
    first, second = (loader(batches, rank=1, world_size=2) for _ in range(2))
    other = loader(batches, rank=1, world_size=3)
    other.load_state_dict(first.state_dict())
    assert len(other) == 5
    list(first.take(3))
    second.load_state_dict(first.state_dict())
    other.load_state_dict(first.state_dict())
    assert same_batches(second, first.take(4))
    with pytest.raises(ph.StateError, match="dealt to 2 ranks"):
        list(other)


@pytest.mark.parametrize(
    "cut",
    [
        lambda scans: scans.slices("axial", size=9).shuffle(),
        lambda scans: scans.slices(0, size=(60, 60), fit="resize"),
        lambda scans: scans.patches((3, 7, 2), stride=2, fit="pad"),
    ],
)
@pytest.mark.parametrize("orientation", [None, "RAS"])
def test_predictions_go_back_into_the_grid_of_their_file(tmp_path, cut, orientation):
    paths = [nifti(tmp_path / f"{n}.nii", voxels(n), TURNED) for n in range(2)]
    pieces = cut(
        ph.volumes({"mask": paths}, labels="mask", orientation=orientation, ids=["a", "b"])
    )
    assembler = ph.Assembler(pieces)
    for batch in ph.Loader(pieces.batch(3)):
        for scan in assembler.add(batch, batch["mask"]):
            scan.save(tmp_path / f"{scan.volume}.nii.gz")
    for number, name in enumerate("ab"):
        saved = nibabel.load(tmp_path / f"{name}.nii.gz")
        assert np.array_equal(saved.get_fdata(), voxels(number))
        assert np.array_equal(saved.affine, TURNED)


def test_overlapping_scores_are_averaged(tmp_path):
    patches = pairs(tmp_path, [3])[0].patches((6, 5, 2), stride=1)
    (batch,), assembler = loader(patches.batch(2)), ph.Assembler(patches)
    scores = torch.tensor([1.0, 3], dtype=torch.bfloat16).view(2, 1, 1, 1, 1).expand(2, 4, 6, 5, 2)
    with pytest.raises(ph.DataError, match="expected predictions of shape"):
        ph.Assembler(patches).add(batch, scores[:, :, :3])
    (scan,) = assembler.add(batch, scores)
    assert scan.array.shape == (6, 5, 3, 4)
    assert scan.array[0, 0, :, 0].tolist() == [1, 2, 3]


def test_a_batch_that_is_added_twice_or_is_of_other_scans_is_refused(tmp_path):
    scans = pairs(tmp_path)[0]
    slices, other = scans.slices(), loader(scans.skip(1).slices().batch(2))[0]
    with pytest.raises(ph.DataError, match="of other rows"):
        ph.Assembler(slices).add(other, other["mask"])
    batch, assembler = loader(slices.batch(2))[0], ph.Assembler(slices)
    assert (assembler.add(batch, batch["mask"]), assembler.unfinished) == ([], ["P0"])
    with pytest.raises(ph.DataError, match='Scan "P0", slice 0 was added twice'):
        assembler.add(batch, batch["mask"])
