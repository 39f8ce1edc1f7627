"""These run in an environment of their own, by `make test-vision`."""

import pytest
import torch
from helpers import photos, same_batches

import packhorse as ph

torchvision = pytest.importorskip("torchvision")
v2 = pytest.importorskip("torchvision.transforms.v2")


@pytest.fixture
def folder(tmp_path):
    return photos(tmp_path, {"cat": 5, "dog": 4})


def test_a_transform_gives_what_it_gives_on_an_image_folder(folder):
    steps = [v2.Resize((6, 6)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    transform = v2.Compose([*steps, v2.Normalize([0.5] * 3, [0.2] * 3)])
    theirs = torchvision.datasets.ImageFolder(folder, transform)
    images, labels = next(iter(torch.utils.data.DataLoader(theirs, 9)))
    data = ph.read(folder)
    for function in (transform, lambda row: {"image": transform(row["image"])}):
        batch = ph.Loader(data.map(function).batch(9))[0]
        assert torch.equal(batch["image"], images)
        assert torch.equal(batch["label"], labels)
    assert data.classes.names == theirs.classes


def test_images_that_stay_images_are_stacked_as_to_tensor_would(folder):
    batch = ph.Loader(ph.read(folder).map(v2.CenterCrop(5)).batch(9))[0]
    convert = v2.Compose([v2.CenterCrop(5), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    expected = [image for image, _ in torchvision.datasets.ImageFolder(folder, convert)]
    torch.testing.assert_close(batch["image"], torch.stack(expected))


def test_random_transforms_repeat_on_any_workers_and_change_with_the_epoch(folder):
    augment = v2.Compose([v2.RandomResizedCrop(6), v2.ColorJitter(0.5, hue=0.3), v2.ToImage()])
    batches = ph.read(folder).map(augment).batch(3)
    inline = list(ph.Loader(batches, workers=0).take(6))
    with ph.Loader(batches, workers=2, executor="processes") as workers:
        assert same_batches(inline, workers.take(6))
    assert not torch.equal(inline[0]["image"], inline[3]["image"])
