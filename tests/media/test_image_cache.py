"""Caches of images: as JPEG, their size, the work that they take, and other tools' files."""

import io
import re
import shutil
import struct
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from formats.foreign import writers
from helpers import loader, same_batches
from PIL import Image

import packhorse as ph
from packhorse.media.images import ImageDecoder
from packhorse.passes import row_passes
from packhorse.store.jpeg import JpegEncoder
from packhorse.util.arrays import RawImage


def picture(seed, mode="RGB", size=(64, 48)):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 4), np.uint8)
    return Image.fromarray(coarse[..., :3]).resize(size, Image.Resampling.BICUBIC).convert(mode)


def encoded(image, format="PNG", **options):
    image.save(out := io.BytesIO(), format, **options)
    return out.getvalue()


@pytest.fixture
def folder(tmp_path):
    for number in range(10):
        (place := tmp_path / "photos" / "ab"[number // 5]).mkdir(parents=True, exist_ok=True)
        picture(number).save(place / f"{number}.png")
    return tmp_path / "photos"


def watch(monkeypatch, owner, name):
    """Note the thread and the arguments of each call of a method."""
    calls, method = [], getattr(owner, name)

    def noted(*given):
        calls.append((threading.current_thread(), *given))
        return method(*given)

    monkeypatch.setattr(owner, name, noted)
    return calls


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("quality", [None, 30])
def test_jpeg_loses_as_much_as_pillows_of_that_quality(folder, tmp_path, mode, quality):
    data, options = ph.read(folder, mode=mode), {"images": "jpeg", "quality": quality}
    data.save(tmp_path / "saved", **options)
    data.stream().save(tmp_path / "streamed", **options)
    files = [encoded(picture(n, mode), "JPEG", quality=quality or 90) for n in range(10)]
    pillows = np.stack([Image.open(io.BytesIO(each)) for each in files])
    exact = np.stack([picture(n, mode) for n in range(10)]).astype(float)
    expected = np.stack([row["image"] for row in data.cache(**options)])
    assert np.abs(expected - exact).mean() == pytest.approx(np.abs(pillows - exact).mean(), rel=0.2)
    for kept in (
        data.map(dict).cache(**options),
        data.cache().cache(**options),
        data.stream().cache(**options),
        ph.read(tmp_path / "saved"),
        ph.read(tmp_path / "streamed").cache(images="jpeg", quality=5),
    ):
        assert np.array_equal(np.stack([row["image"] for row in kept]), expected)
        batch = loader(kept.batch(10, dtype="uint8"))[0]
        assert np.array_equal(batch["image"].transpose(0, 2, 3, 1).squeeze(), expected)
        assert (kept.classes.names, batch["label"].tolist()) == (["a", "b"], [0] * 5 + [1] * 5)


def test_crops_of_it_are_decoded_at_a_smaller_scale_as_those_of_files_are(folder, monkeypatch):
    kept = ph.read(folder, columns="image").cache(images="jpeg")
    files = kept._pipeline.source.store.column("image").field("pixels").to_pylist()
    plain = ph.from_dict({"image": files}).images()
    found, expected = (each.random_crop(6).normalize(0.5, 0.2).batch(5) for each in (kept, plain))
    slow = watch(monkeypatch, RawImage, "to_pillow")
    assert same_batches(list(loader(found)), list(loader(expected)))
    assert not slow


def test_masks_and_what_jpeg_cannot_hold_stay_lossless():
    files = [encoded(picture(n, "L")) for n in range(3)]
    modes = {"image": "RGB", "ids": "P", "alpha": "RGBA", "depth": "F", "grey_mask": "L"}
    data = ph.from_dict(dict.fromkeys(modes, files))
    for name, mode in modes.items():
        data = data.images(name, mode=mode)
    for before, after in zip(data, data.cache(images="jpeg", quality=20), strict=True):
        assert [name for name in modes if before[name] != after[name]] == ["image"]


def test_images_that_were_never_files_are_encoded_too():
    images = [picture(0), picture(1, "RGBA")]
    kept = ph.from_dataset([{"x": each} for each in images]).cache(images="jpeg")
    assert [row["x"] == each for row, each in zip(kept, images, strict=True)] == [False, True]


def test_options_that_would_do_nothing_are_refused(folder, tmp_path):
    data = ph.read(folder)
    for call, message in [
        (lambda: data.cache(quality=80), 'images="jpeg"'),
        (lambda: data.cache(images="png"), "images must be one of"),
        (lambda: data.cache(images="jpeg", quality=101), "at most 100"),
        (lambda: data.normalize(0, 1).cache(images="jpeg"), "needs a column of Pillow images"),
        (lambda: data.save(tmp_path / "a.parquet", images="jpeg"), "is for a store"),
    ]:
        with pytest.raises(ph.PipelineError, match=message):
            call()


@pytest.mark.parametrize("options", [{}, {"images": "jpeg"}])
def test_it_says_its_size_once_and_a_hit_decodes_nothing(folder, capsys, monkeypatch, options):
    monkeypatch.delenv("PACKHORSE_PROGRESS", raising=False)
    kept = ph.read(folder, size=40, fit="keep").cache(**options)
    said = re.search(r"Caching .*: it will take about ([\d.]+) kB", capsys.readouterr().err)
    assert 1000 * float(said[1]) == pytest.approx(kept._pipeline.source.store.size, rel=0.25)
    opened = watch(monkeypatch, ImageDecoder, "open_item")
    again = ph.read(folder, size=40, fit="keep").cache(**options)
    assert (opened, capsys.readouterr().err) == ([], "")
    assert again._pipeline.source.store.folder == kept._pipeline.source.store.folder


def test_a_small_disk_is_refused_and_the_ways_out_work(folder, tmp_path, monkeypatch, cache):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**6, free=50_000))
    data = ph.read(folder)
    message = r'about 92.\d kB, and .* has 50.0 kB free.*size=.*images="jpeg".*PACKHORSE_CACHE'
    for keep in (data.cache, lambda: data.save(tmp_path / "saved")):
        with pytest.raises(ph.StoreError, match=message):
            keep()
    monkeypatch.setattr(row_passes, "_PART_SECONDS", 0)
    with pytest.raises(ph.StoreError, match="would take about"):
        data.select(list(range(10)) * 9).map(dict).cache()
    assert not list(cache.rglob("*.npy"))
    assert len(data.cache(images="jpeg")) == len(ph.read(folder, size=16, fit="keep").cache()) == 10


def test_workers_decode_each_image_once_and_large_ones_few_at_a_time(folder, monkeypatch):
    monkeypatch.setattr(row_passes, "_RUN_BYTES", 30_000)
    monkeypatch.setattr(row_passes, "_SAMPLED_ROWS", 1)
    decoded = watch(monkeypatch, ImageDecoder, "decode")
    runs = watch(monkeypatch, JpegEncoder, "__call__")
    ph.read(folder).resize(48, fit="keep").cache(images="jpeg", workers=2)
    assert len(decoded) == 1 + 10
    assert sorted(len(table) for _, _, table in runs[1:]) == [1, 3, 3, 3]
    assert threading.current_thread() not in {thread for thread, *_ in runs[1:]}


def test_a_random_crop_is_refused_above_a_streams_cache(folder, tmp_path):
    data = ph.read(folder)
    for stream in (
        data.stream().random_crop(8),
        data.stream().random_crop(8).filter(bool).take(3),
        data.random_crop(8).repeat(2),
        ph.mix({"a": data.stream().random_crop(8), "b": data.resize(8)}, stop=4),
    ):
        with pytest.raises(ph.PipelineError, match="would fix one draw"):
            stream.cache()
    assert data.stream().cache().random_crop(8)[0]["image"].size == (8, 8)
    assert len(data.stream().random_crop(8).save(tmp_path / "drawn")) == 10


def check_crops(path, files):
    """Other tools' files must give the batches of the same files' bytes in memory."""

    def batches(data):
        crops = data.images().random_crop(16, flip=True).normalize(0.5, 0.25)
        return [batch["image"] for batch in loader(crops.batch(4))]

    plain = ph.from_dict({"image": files})
    expected = np.concatenate(batches(plain))
    assert expected.shape == (len(files), 3, 16, 16)
    assert np.array_equal(np.concatenate(batches(ph.read(path))), expected)
    streamed = np.concatenate(batches(ph.stream(path)))
    assert np.array_equal(streamed, np.concatenate(batches(plain.stream())))
    for data in (ph.read(path), ph.stream(path)):
        kept = data.images(size=20, fit="keep").cache(images="jpeg")
        assert [row["image"].size for row in kept] == [(26, 20)] * len(files)


@pytest.mark.parametrize("encoding", ["jpeg", "png", "pil"])
def test_images_in_mds_shards_are_cropped_and_cached(tmp_path, encoding):
    images = [picture(number) for number in range(7)]
    files = values = [encoded(each, "JPEG" if encoding == "jpeg" else "PNG") for each in images]
    if encoding == "pil":
        values = [struct.pack("<III", *each.size, 3) + b"RGB" + each.tobytes() for each in images]
    rows = [{"image": value, "label": number} for number, value in enumerate(values)]
    check_crops(writers.mds(tmp_path / "mds", {"image": encoding, "label": "int"}, rows, 3), files)


@pytest.mark.slow
def test_images_that_datasets_saved_are_cropped_and_cached(tmp_path):
    datasets = pytest.importorskip("datasets")
    files = [encoded(picture(number), "JPEG") for number in range(7)]
    rows = {"image": [{"bytes": each, "path": None} for each in files]}
    saved = datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())
    saved.save_to_disk(tmp_path / "saved", num_shards=2)
    check_crops(tmp_path / "saved", files)
