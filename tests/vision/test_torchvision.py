"""These run in an environment of their own, by `make test-vision`."""

import numpy as np
import pytest
import torch
from helpers import photos, same_batches
from PIL import Image

import packhorse as ph
from packhorse.media.image_steps import RandomCrop
from packhorse.sources.steps import StepRows
from packhorse.sources.visit import Visit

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


@pytest.mark.parametrize("size", [(400, 533), (900, 100), (3, 2)])
@pytest.mark.parametrize("scale", [(0.08, 1), (0.9, 1)])
def test_crops_are_drawn_as_by_random_resized_crop(size, scale):
    torch.manual_seed(0)
    count, ratio, image = 4000, (3 / 4, 4 / 3), torch.empty(1, *size[::-1])
    drawn = [v2.RandomResizedCrop.get_params(image, scale, ratio) for _ in range(count)]
    theirs = np.array([(left, top, left + wide, top + high) for top, left, high, wide in drawn])
    rows, source = np.arange(count), ph.from_dict({"x": [0]})._pipeline.source
    ours = RandomCrop(("image",), (8, 8), scale, ratio, True).viewports(
        np.tile(size, (count, 1)), StepRows(source, rows, Visit(0, 0, rows))
    )

    def features(boxes):
        wide, high = (boxes[:, 2:] - boxes[:, :2]).T
        return [*boxes.T, wide * high, wide / high]

    for mine, other in zip(features(ours.boxes), features(theirs), strict=True):
        points = np.append(mine, other)
        first, second = (np.sort(each).searchsorted(points, "right") for each in (mine, other))
        # Kolmogorov and Smirnov's distance, which chance exceeds once in 10,000 times.
        assert np.abs(first - second).max() / count < 0.05
    assert abs(ours.flips.mean() - 0.5) < 0.03


def test_the_recipe_for_validation_gives_what_torchvision_gives(tmp_path):
    (tmp_path / "a").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (75, 50, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a/0.png")
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    steps = torchvision.transforms
    theirs = steps.Compose(
        [steps.Resize(32), steps.CenterCrop(27), steps.ToTensor(), steps.Normalize(mean, std)]
    )
    ours = ph.read(tmp_path, size=32, fit="keep").center_crop(27).normalize(mean, std)
    found = ph.Loader(ours.batch(1))[0]["image"][0]
    assert (found - theirs(Image.fromarray(pixels))).abs().max() < 1.01 / 255 / min(std)


@pytest.mark.parametrize("batched", [False, True])
def test_a_transform_takes_masks_for_masks(tmp_path, batched):
    rng = np.random.default_rng(0)
    ids = rng.choice(np.uint8([0, 7, 255]), (9, 12))
    for name, pixels in {"image": rng.integers(0, 256, (9, 12, 3), np.uint8), "mask": ids}.items():
        (tmp_path / name).mkdir()
        Image.fromarray(pixels).save(tmp_path / name / "a.png")
    data = ph.read({name: tmp_path / name for name in ("image", "mask")}, labels="mask")
    mask = torchvision.tv_tensors.Mask
    steps = [v2.ToImage(), v2.Resize((18, 24)), v2.ColorJitter(0.5), v2.RandomHorizontalFlip(1)]
    steps += [v2.Pad(1, {mask: -100, "others": 0}), v2.ToDtype(torch.float32, scale=True)]
    transform = v2.Compose([*steps, v2.Normalize([0.5], [0.2])])
    wanted = np.pad(np.int64(ids).repeat(2, 0).repeat(2, 1)[:, ::-1], 1, constant_values=-100)
    batch = ph.Loader(data.map(transform, batched=batched).batch(1))[0]
    assert batch["mask"].dtype == torch.int64
    assert np.array_equal(batch["mask"][0], wanted)
    assert batch["image"].min() < 0
    with pytest.raises(ph.PipelineError, match=r"taken the masks .* for pictures"):
        data.map(lambda row: transform(row), batched=batched)[0]
    wrapped = data.map(lambda row: transform(row | {"mask": mask(row["mask"], dtype=torch.int64)}))
    assert np.array_equal(wrapped[0]["mask"][0], wanted)
