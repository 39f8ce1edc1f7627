"""torchvision's transforms as maps of one column. These run by `make test-vision`."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers import photos, same_batches
from PIL import Image

import packhorse as ph

torchvision = pytest.importorskip("torchvision")
v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")


@pytest.fixture
def folder(tmp_path):
    return photos(tmp_path, {"cat": 5, "dog": 4})


def test_a_first_compose_needs_its_column_and_then_gives_what_an_image_folder_does(folder):
    transform = v1.Compose([v1.Resize((6, 6)), v1.ToTensor(), v1.Normalize([0.5] * 3, [0.2] * 3)])
    expected = torch.stack([x for x, _ in torchvision.datasets.ImageFolder(folder, transform)])
    for data in (ph.read(folder), ph.read(folder).stream()):
        with pytest.raises(ph.PipelineError, match=r'\.map\(transform, column="image"\)'):
            data.map(transform)
        (batch,) = ph.Loader(data.map(transform, column="image").batch(9))
        assert torch.equal(batch["image"], expected)


def test_a_first_compose_that_suits_the_rows_needs_no_column(folder):
    assert ph.from_dataset([Image.new("L", (2, 3))]).map(v1.ToTensor())[0].shape == (1, 3, 2)
    own = v1.Compose([lambda row: row["image"], v1.ToTensor()])
    assert ph.read(folder).map(own)[0].shape == (3, 8, 12)


def test_random_transforms_repeat_in_processes(folder):
    augment = v1.Compose([v1.RandomResizedCrop(6), v1.ColorJitter(0.5, hue=0.3), v1.ToTensor()])
    batches = ph.read(folder).map(augment, column="image").batch(3)
    inline = list(ph.Loader(batches, workers=0).take(6))
    with ph.Loader(batches, workers=2, executor="processes") as workers:
        assert same_batches(inline, workers.take(6))
    assert not torch.equal(inline[0]["image"], inline[3]["image"])


def test_geometric_transforms_are_refused_beside_masks():
    columns = {"image": [Image.new("RGB", (8, 8))], "mask": [Image.new("L", (8, 8))]}
    data = ph.from_dict(columns).images().images("mask", mode="P")
    flip = v1.RandomHorizontalFlip()
    for function in (
        flip,
        v1.Compose([v1.ColorJitter(), v1.RandomApply([v1.RandomRotation(9)])]),
        v2.Compose([v2.RandomChoice([v2.RandAugment()])]),
        torch.nn.Sequential(v2.RandomVerticalFlip()),
        v1.Lambda(lambda image: flip(image)),
        lambda image: torchvision.transforms.functional.hflip(image),
        partial(v2.functional.rotate, angle=3),
    ):
        with pytest.raises(ph.PipelineError, match='moves the pixels of "image", so "mask"'):
            data.map(function, column="image")
        data.remove_columns("mask").map(function, column="image")
    colours = v1.Compose(
        [v1.ColorJitter(0.3), v1.GaussianBlur(3), v1.ToTensor(), v1.RandomErasing()]
    )
    for function in (colours, lambda image: v1.functional.to_tensor(image)):
        assert data.map(function, column="image")[0]["image"].shape == (3, 8, 8)


@pytest.mark.parametrize("cached", [False, True])
def test_a_transform_after_normalize_moves_the_image_with_its_mask(cached):
    ids = Image.frombytes("L", (6, 1), bytes([0, 0, 0, 0, 0, 255])).resize((6, 6))
    data = ph.from_dict({"image": [ids], "mask": [ids]}).images().images("mask", mode="P")
    data = data.normalize(0, 1).cache() if cached else data.normalize(0, 1)
    batch = ph.Loader(data.map(v2.RandomHorizontalFlip(1)).batch(1))[0]
    assert batch["mask"][0, 0].tolist() == [255, 0, 0, 0, 0, 0]
    assert torch.equal(batch["image"][:, 0] * 255, batch["mask"].float())
    erasing = {"p": 1, "scale": (0.2, 0.3), "value": 7}
    for erased in (
        data.map(v2.Compose([v2.ToImage(), v2.RandomErasing(**erasing)])),
        data.map(v1.RandomErasing(**erasing), column="image"),
    ):
        image = ph.Loader(erased.batch(1))[0]["image"]
        assert (image.shape, image.max()) == ((1, 3, 6, 6), 7)


def test_a_transform_that_would_leave_arrays_or_boxes_behind_is_refused():
    flip, image = v2.RandomHorizontalFlip(1), Image.new("L", (8, 8))
    data = (
        ph.from_dict({"image": [image] * 2, "mask": [image] * 2}).images().images("mask", mode="P")
    )
    with pytest.raises(ph.PipelineError, match='passes over the array in "image"'):
        data.map(np.array, column="image").map(flip)[0]
    table = ph.from_dict({"image": [image] * 2, "boxes": [[[0, 0, 2, 2]], []]})
    with pytest.raises(ph.PipelineError, match="leaves the boxes"):
        ph.Loader(table.images(boxes="boxes", box_format="xyxy").map(flip, batched=True).batch(2))[
            0
        ]
