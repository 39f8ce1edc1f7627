"""Cropping, resizing and normalising, against Pillow and plain NumPy."""

import io
import json
import tarfile
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import loader, real, same_batches
from PIL import Image, ImageOps

import packhorse as ph
from packhorse.media import image_steps
from packhorse.media.levels import Levels

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def noise(width, height, mode="RGB", seed=0):
    shape = (height, width, len(mode)) if mode != "L" else (height, width)
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, shape, np.uint8))


def encoded(image, format="PNG", orientation=None, **options):
    exif = Image.Exif()
    if orientation:
        exif[274] = orientation
    image.save(out := io.BytesIO(), format, exif=exif, **options)
    return out.getvalue()


def of_files(*contents, **options):
    return ph.from_dict({"image": list(contents)}).images(**options)


def planes(image):
    return np.atleast_3d(image).transpose(2, 0, 1)


def alike(first, second):
    """Whether two images differ by no more than the order of the two passes explains."""
    first, second = np.asarray(first), np.asarray(second)
    bound = 1 if first.dtype == np.uint8 else 1e-6
    return first.shape == second.shape and np.abs(first.astype(float) - second).max() <= bound


def by_pillow(image, frame):
    smooth = Image.Resampling.NEAREST if image.mode in "PI" else Image.Resampling.BILINEAR
    part = image.resize(frame.size, smooth, frame.box)
    return ImageOps.mirror(part) if frame.flip else part


@pytest.fixture
def frames(monkeypatch):
    """The frames that the latest read has drawn."""
    seen, each = [], image_steps.Viewports.each

    def noting(self, border):
        seen[:] = each(self, border)
        return seen

    monkeypatch.setattr(image_steps.Viewports, "each", noting)
    return seen


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
@pytest.mark.parametrize("cached", [False, True])
def test_a_crop_has_the_pixels_of_pillow_on_the_same_box(frames, mode, cached):
    sizes = [(1, 1), (1, 40), (90, 2), (31, 17), (24, 16), (333, 250), (700, 40)] * 3
    images = [noise(*size, mode, seed) for seed, size in enumerate(sizes)]
    data = of_files(*map(encoded, images), mode=mode)
    cropped = (data.cache() if cached else data).random_crop((16, 24), flip=True)
    batch = loader(cropped.batch(len(images), dtype="uint8"))[0]["image"]
    assert {frame.flip for frame in frames} == {False, True}
    for image, frame, found in zip(images, frames, batch, strict=True):
        assert alike(found, planes(by_pillow(image, frame)))


@pytest.mark.parametrize("orientation", range(1, 10))
@pytest.mark.parametrize(("size", "bound"), [(200, 0.2), (12, 1.5)])
def test_a_jpeg_is_cropped_upright_at_any_scale(frames, orientation, size, bound):
    smooth = noise(9, 7).resize((403, 301), Image.Resampling.BICUBIC)
    file = encoded(smooth, "JPEG", orientation, quality=95, subsampling=0)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    batch = loader(of_files(*[file] * 4).random_crop(size, flip=True).batch(4, dtype="uint8"))[0]
    for frame, found in zip(frames, batch["image"], strict=True):
        assert np.abs(found - planes(by_pillow(upright, frame)).astype(int)).mean() <= bound


def test_photos_stay_within_the_stated_bound_of_pillow(frames):
    paths = sorted(real("images/clothing").rglob("*.jpg"))[::15]
    images = [Image.open(path).convert("RGB") for path in paths]
    batch = loader(of_files(*paths).random_crop(64).batch(len(paths), dtype="uint8"))[0]["image"]
    wanted = np.stack([planes(by_pillow(*each)) for each in zip(images, frames, strict=True)])
    differences = np.abs(batch - wanted.astype(int)).mean(axis=(1, 2, 3))
    assert 0 < np.median(differences) < 2
    assert differences.max() < 4


def test_shrinking_turns_fine_stripes_grey():
    stripes = Image.fromarray(np.tile(np.uint8([0, 255]), (700, 350)))
    files = encoded(stripes), encoded(stripes, "JPEG", quality=100)
    batch = loader(of_files(*files).random_crop(30, scale=(0.5, 1)).batch(2, dtype="uint8"))[0]
    assert np.abs(batch["image"] - 127.5).max() < 4


@pytest.mark.parametrize(
    "file",
    [
        encoded(noise(30, 20).convert("CMYK"), "JPEG"),
        encoded(noise(30, 20, "L"), "JPEG", 6),
        encoded(noise(30, 20), "JPEG", progressive=True),
        encoded(noise(30, 20), "JPEG")[:-2] + b"stray bytes\xff\xd9",
        encoded(noise(30, 20, "RGBA")),
        encoded(noise(30, 20), "PNG", 6),
        encoded(noise(30, 20), "WEBP", 8),
        encoded(noise(30, 20), "TIFF", 6),
        encoded(Image.fromarray(np.asarray(noise(30, 20, "L")).astype(np.uint16) * 255)),
    ],
    ids=range(9),
)
@pytest.mark.parametrize("mode", ["RGB", "L", "F"])
def test_any_file_is_cropped_as_it_is_decoded(frames, file, mode):
    data = of_files(file, mode=mode)
    found = data.random_crop(40)[0]["image"]
    assert alike(found, by_pillow(data[0]["image"], frames[0]))
    whole = planes(data[0]["image"]) / np.float32(1 if mode == "F" else 255)
    assert np.array_equal(loader(data.batch(1))[0]["image"][0], whole)


@pytest.mark.parametrize("workers", [0, 3])
def test_a_broken_file_is_named_or_skipped(tmp_path, workers):
    whole = encoded(noise(60, 60), "JPEG")
    for number, file in enumerate([whole, whole[: len(whole) // 2], whole, b"text", whole]):
        (tmp_path / f"{number}.jpg").write_bytes(file)
    cropped = ph.read(tmp_path).random_crop(8)
    with pytest.raises(ph.DataError, match=r"1\.jpg: the image can't be read: .*truncated"):
        list(loader(cropped.batch(3), workers=workers))
    (batch,) = loader(cropped.batch(5), on_error="skip", workers=workers)
    assert batch.rows.tolist() == [0, 2, 4]


def test_a_mask_follows_its_image_and_gets_no_new_id():
    ids = np.random.default_rng(0).choice(np.uint8([1, 2, 255]), (4, 6)).repeat(40, 0).repeat(40, 1)
    file = encoded(Image.fromarray(ids))
    data = ph.from_dict({"image": [file] * 8, "mask": [file] * 8}).images(mode="L")
    data = data.images("mask", mode="P")
    for pairs in (data, data.resize(200, fit="keep").cache()):
        batch = loader(pairs.random_crop(128, flip=True).normalize(0.5, 0.5).batch(8))[0]
        assert batch["mask"].dtype == np.int64
        assert np.unique(batch["mask"]).tolist() == [1, 2, 255]
        assert (np.rint((batch["image"][:, 0] + 1) * 127.5) == batch["mask"]).mean() > 0.9
    for ignore in (255, -100):
        batch = loader(data.resize(60, fit="pad", ignore=ignore).batch(2))[0]
        assert (batch["mask"][0, 10:50] == ids[2::4, 2::4]).all()
        assert (batch["mask"][:, :10] == ignore).all()
        assert not batch["image"][:, :, :10].any()


@pytest.fixture
def pairs():
    file = encoded(Image.fromarray(np.uint8([[1, 2, 2, 3]] * 4)))
    return ph.from_dict({"image": [file] * 8, "mask": [file] * 8}).images().images("mask", mode="P")


def test_a_mask_whose_ids_a_map_changes_stays_a_mask(pairs):
    moved = pairs.map(lambda mask: Image.fromarray(np.asarray(mask) - 1), column="mask")
    masks = loader(moved.resize(8).batch(2))[0]["mask"]
    assert (masks.dtype, masks[0, 0].tolist()) == (np.int64, [0, 0, 1, 1, 1, 1, 2, 2])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda data: data.map(ImageOps.mirror, column="image"), "mirror moves the pixels"),
        (
            lambda data: data.map(lambda r: {"image": ImageOps.flip(r["image"])})[0],
            "leaves the masks",
        ),
        (lambda data: data.map(lambda r: {"y": np.array(r["mask"])}).random_crop(2), 'leave "y"'),
        (lambda data: data.center_crop(2).images("mask", mode="P"), "would not follow"),
    ],
)
def test_no_mask_is_left_behind(pairs, mistake, message):
    with pytest.raises(ph.PipelineError, match=message):
        mistake(pairs)


def test_a_function_may_flip_both_on_some_visits_and_only_change_colours_on_others(pairs):
    def augment(row, rng):
        if rng.random() < 0.5:
            row = {name: ImageOps.mirror(row[name]) for name in ("image", "mask")}
        return row | {"image": ImageOps.invert(row["image"])}

    batch = loader(pairs.map(augment, random=True).batch(8, dtype="uint8"))[0]
    assert np.array_equal(255 - batch["image"][:, 0], batch["mask"])
    assert set(batch["mask"][:, 0, 0]) == {1, 3}


def test_a_mask_of_another_size_is_refused():
    files = {"image": [encoded(noise(8, 6))], "mask": [encoded(noise(6, 8, "L"))]}
    data = ph.from_dict(files).images().images("mask", mode="P")
    with pytest.raises(ph.DataError, match=r"6 high and 8 wide, but .mask. is 8 high"):
        data.random_crop(4)[0]
    assert data.random_crop(4, columns="image")[0]["mask"].size == (6, 8)


@pytest.mark.parametrize("fit", ["crop", "pad", "stretch"])
def test_resize_gives_what_size_gives(fit):
    files = [encoded(noise(*size)) for size in [(50, 21), (9, 33), (16, 12)]]
    rows = zip(
        of_files(*files).resize((12, 16), fit=fit),
        of_files(*files, size=(12, 16), fit=fit),
        strict=True,
    )
    assert all(alike(first["image"], second["image"]) for first, second in rows)


def test_the_shorter_side_is_kept_and_the_centre_is_cut():
    image = noise(60, 30)
    kept = of_files(encoded(image), size=20, fit="keep")
    wanted = image.resize((40, 20), Image.Resampling.BILINEAR)
    assert alike(kept[0]["image"], wanted)
    assert alike(kept.center_crop((24, 10))[0]["image"], wanted.crop((15, -2, 25, 22)))
    assert of_files(encoded(noise(400, 712)), size=256, fit="keep")[0]["image"].size == (256, 455)
    with pytest.raises(ph.DataError, match="1,000 by 500,000"):
        of_files(encoded(noise(500, 1)), size=1000, fit="keep")[0]


def test_each_visit_has_its_own_crop_on_any_workers_and_ranks():
    data = of_files(*[encoded(noise(40, 40))] * 12).random_crop(8, flip=True).shuffle(seed=0)
    first, second = (list(loader(data.batch(3), epoch=epoch)) for epoch in (0, 1))
    assert len({image.tobytes() for batch in first + second for image in batch["image"]}) == 24
    assert same_batches(first, loader(data.batch(3), workers=3))
    begun = loader(data.batch(3))
    list(begun.take(1))
    (resumed := loader(data.batch(3), rank=1, world_size=3)).load_state_dict(begun.state_dict())
    crops = {
        row: image for each in first for row, image in zip(each.rows, each["image"], strict=True)
    }
    (batch,) = resumed
    assert np.array_equal(batch["image"], [crops[row] for row in batch.rows])
    with pytest.raises(ph.PipelineError, match="random crop"):
        data.cache()


def test_a_map_gets_the_images_that_a_batch_would():
    def unchanged(row):
        assert isinstance(row["image"], Image.Image | np.ndarray)
        return row

    for data in (files := of_files(*[encoded(noise(40, 30), "JPEG")] * 4), files.cache()):
        fused = list(loader(data.random_crop(32).normalize(MEAN, STD).batch(4)))
        steps = data.map(unchanged).random_crop(32).map(unchanged).normalize(MEAN, STD)
        assert same_batches(fused, loader(steps.map(unchanged).batch(4)))


@pytest.mark.parametrize("kind", ["parquet", "tar", "table"])
@pytest.mark.parametrize("way", ["read", "stream", "mix"])
def test_tables_shards_streams_and_mixtures_are_cropped(tmp_path, frames, kind, way):
    images = [noise(30 + n, 20, seed=n) for n in range(4)]
    pq.write_table(pa.table({"png": list(map(encoded, images))}), tmp_path / "a.parquet")
    with tarfile.open(tmp_path / "a.tar", "w") as tar, open(tmp_path / "a.jsonl", "w") as table:
        for number, image in enumerate(images):
            image.save(path := tmp_path / f"{number}.png")
            tar.add(path, path.name)
            print(json.dumps({"png": path.name}), file=table)
    path = tmp_path / f"a.{kind.replace('table', 'jsonl')}"
    data = (ph.stream if way == "stream" else ph.read)(path).images("png").select_columns("png")
    data = ph.mix({"only": data}) if way == "mix" else data
    (batch,) = loader(data.random_crop(16).batch(4, dtype="uint8"), workers=0)
    for row, frame, found in zip(batch.rows, frames, batch["png"], strict=True):
        assert alike(found, planes(by_pillow(images[row], frame)))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("mapped", [False, True])
def test_each_type_has_the_numbers_of_torch(dtype, mapped):
    data = of_files(encoded(image := noise(32, 32))).normalize(MEAN, STD)
    data = data.map(lambda row: {"image": torch.from_numpy(row["image"])}) if mapped else data
    mean, std = torch.tensor([MEAN, STD])[..., None, None]
    wanted = ((torch.tensor(planes(image)) / 255 - mean) / std).to(kind := getattr(torch, dtype))
    found = ph.Loader(data.batch(1, dtype=kind))[0]["image"]
    assert found.dtype == kind
    assert torch.equal(found[0], wanted)
    filler = next(iter(ph.Loader(data.batch(1, dtype=dtype), rank=1, world_size=2)))["image"]
    assert (filler.dtype, filler.shape) == (kind, (0, 3, 32, 32))
    late = Levels(MEAN, STD, dtype).finish(torch, torch.tensor(planes(image))[None])
    assert torch.equal(late[0], wanted)


@pytest.mark.parametrize("device", ["meta", "cuda"])
def test_images_reach_a_device_as_bytes(monkeypatch, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("it needs CUDA")
    batches = of_files(*[encoded(noise(9, 9))] * 4).normalize(MEAN, STD).batch(2, dtype="float16")
    arrived, finish = [], Levels.finish

    def noting(self, torch, tensor):
        arrived.append((tensor.dtype, tensor.device.type))
        return finish(self, torch, tensor)

    monkeypatch.setattr(Levels, "finish", noting)
    found = [batch["image"] for batch in ph.Loader(batches, device=device, workers=2)]
    assert arrived == [(torch.uint8, device)] * 2
    assert (found[0].dtype, found[0].shape) == (torch.float16, (2, 3, 9, 9))
    assert device == "meta" or torch.equal(found[0].cpu(), ph.Loader(batches)[0]["image"])


def test_batches_that_are_kept_are_not_written_over():
    data = of_files(*(encoded(noise(8, 8, seed=n)) for n in range(24))).resize(256).batch(2)
    copies = [batch["image"].copy() for batch in loader(data)]
    kept = [batch["image"][1] for batch in loader(data, workers=2)]
    assert all(np.array_equal(a[1], b) for a, b in zip(copies, kept, strict=True))


def test_idle_threads_help_with_a_batch(monkeypatch):
    both, write = threading.Barrier(2, timeout=30), image_steps.Picture.write

    def together(*arguments):
        both.wait()
        return write(*arguments)

    batches = of_files(*[encoded(noise(8, 8))] * 4).batch(4)
    monkeypatch.setattr(image_steps.Picture, "write", together)
    assert next(iter(loader(batches, workers=2, prefetch=0)))["image"].shape == (4, 3, 8, 8)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda data: data.random_crop(8, scale=(0.5, 2)), "at most 1"),
        (lambda data: data.random_crop(8, ratio=2), "a least and a most"),
        (lambda data: data.random_crop(8, columns="n"), "holds none"),
        (lambda data: data.select_columns("n").random_crop(8), r"\.images\(column\)"),
        (lambda data: data.normalize(0, 1).random_crop(8), "then normalize"),
        (lambda data: data.normalize(123.7, 58.4), "by 255"),
        (lambda data: data.normalize(0.5, 0), "above 0"),
        (lambda data: data.normalize([0.5] * 2, 1)[0], "3 channels, and normalize has 2 means"),
        (lambda data: data.normalize(0, 1).batch(1, dtype="uint8"), "as bytes"),
        (lambda data: data.batch(1, dtype="int8"), "one of"),
        (lambda data: data.batch(1, dtype="uint8", collate=list), "stacks itself"),
        (lambda data: loader(data.batch(1, dtype="bfloat16")), "no bfloat16"),
        (lambda data: data.random_crop(8).images("mask", mode="P"), "would not follow"),
    ],
)
def test_mistakes_are_refused(mistake, message):
    file = encoded(noise(8, 8, "L"))
    with pytest.raises(ph.PackhorseError, match=message):
        mistake(ph.from_dict({"image": [file], "mask": [file], "n": [1]}).images())
