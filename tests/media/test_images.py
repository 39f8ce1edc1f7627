import io
import shutil

import numpy as np
import pytest
from helpers import loader, photos, real, same_batches
from PIL import Image, ImageOps, JpegImagePlugin

import packhorse as ph


def encoded(image, format="PNG", **options):
    image.save(out := io.BytesIO(), format, **options)
    return out.getvalue()


def decoded(contents, **options):
    return np.asarray(ph.from_dict({"image": [contents]}).images(**options)[0]["image"])


def test_class_folders_become_batches(tmp_path):
    photos(tmp_path, {"dog": 2, "cat": 1})
    for stray in (".DS_Store", "cat/Thumbs.db", "cat/._0.png", "README.md"):
        (tmp_path / stray).write_text("x")
    (tmp_path / "dog/1.png").rename(tmp_path / "dog/1.PNG")
    data = ph.read(tmp_path, size=(4, 6))
    batch = loader(data.batch(3))[0]
    assert (data.classes.names, batch["label"].tolist()) == (["cat", "dog"], [0, 1, 1])
    assert (batch["image"].shape, batch["image"].dtype) == ((3, 3, 4, 6), np.float32)
    assert batch["image"][2, :, 0, 0].tolist() == (np.float32([10, 0, 255]) / 255).tolist()
    assert data.origin(2) == str(tmp_path / "dog/1.PNG")
    with pytest.raises(ph.DataError, match=r"1\.PNG: the image is 8 high and 13 wide.*size="):
        loader(ph.read(tmp_path).batch(3))[0]


def test_an_archive_a_pattern_and_a_moved_folder_are_the_same_data(tmp_path):
    photos(tmp_path / "pets", {"cat": 2, "dög": 2})
    shutil.make_archive(tmp_path / "a", "zip", tmp_path, "pets")
    shutil.copytree(tmp_path / "pets", tmp_path / "moved")
    paths = ["pets", "a.zip", "moved", "pets/*/*.png"]
    ways = [ph.read(tmp_path / path, size=4) for path in paths]
    ways.append(ph.read([tmp_path / "pets/cat", tmp_path / "pets/dög"], size=4))
    loaders = [loader(data.shuffle().batch(3)) for data in ways]
    assert len({str(each.state_dict()) for each in loaders}) == 1
    first = list(loaders[0])
    assert all(same_batches(first, each) for each in loaders[1:])


def test_a_folder_that_lacks_a_class_is_refused(tmp_path):
    train = ph.read(photos(tmp_path / "train", {"ant": 1, "bee": 1, "fly": 1}))
    with pytest.raises(ph.DataError, match='id 0 is "fly" here, and "ant".*classes='):
        ph.read(photos(tmp_path / "val", {"fly": 1}))
    assert ph.read(tmp_path / "val", classes=train.classes)["label"].tolist() == [2]
    with pytest.raises(ph.DataError, match="look like splits"):
        ph.read(tmp_path)
    shutil.copy(tmp_path / "val/fly/0.png", tmp_path / "train")
    with pytest.raises(ph.DataError, match="must be in the folder of a class"):
        ph.read(tmp_path / "train")


def test_paths_in_a_table_are_relative_to_it(tmp_path, monkeypatch):
    photos(tmp_path / "set", {"a": 2})
    (tmp_path / "set/t.csv").write_text("file,text\na/0.png,x\na\\1.png,y\ngone.png,z\n")
    monkeypatch.chdir(tmp_path)
    table = ph.read("set/t.csv")
    monkeypatch.chdir(tmp_path / "set/a")
    for data in (table.images("file"), table.take(2).tokenize("bytes").images("file")):
        assert [data[n]["file"].width for n in (0, 1)] == [12, 13]
    with pytest.raises(ph.DataError, match=r't\.csv, line 4, column "file": .*gone\.png.*root='):
        table.images("file")[2]
    assert ph.from_dict({"image": ["a/1.png"]}).images(root="..")[0]["image"].width == 13


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_are_upright(orientation, format):
    pixels = np.kron(np.arange(6).reshape(2, 3) * 50, np.ones((32, 32))).astype(np.uint8)
    (exif := Image.Exif())[0x0112] = orientation
    contents = encoded(Image.fromarray(pixels), format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(contents))).convert("L")
    np.testing.assert_array_equal(decoded(contents, mode="L"), upright)
    small = decoded(contents, mode="L", size=(upright.height // 4, upright.width // 4))
    np.testing.assert_allclose(small[4::8, 4::8], np.asarray(upright)[16::32, 16::32], atol=4)


def test_every_mode_is_converted_without_clipping():
    deep = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    palette = Image.new("P", (2, 1))
    palette.putpalette([9, 8, 7, 1, 2, 3])
    palette.putpixel((1, 0), 1)
    for contents, expected in [
        (encoded(deep), [[0] * 3, [100] * 3, [255] * 3]),
        (encoded(deep, "PPM"), [[0] * 3, [100] * 3, [255] * 3]),
        (encoded(palette, transparency=1), [[9, 8, 7], [255] * 3]),
        (encoded(Image.new("RGBA", (1, 1), (0, 0, 0, 51))), [[204] * 3]),
        (encoded(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "TIFF"), [[0, 255, 255]]),
    ]:
        assert decoded(contents)[0].tolist() == expected
    fine = Image.fromarray(np.array([[1000, 1001]], np.uint16))
    np.testing.assert_allclose(decoded(encoded(fine), mode="F") * 65535, [[1000, 1001]], atol=0.01)
    with pytest.raises(ph.DataError, match='would clip.*mode="F"'):
        decoded(encoded(Image.new("F", (1, 1), 300.0), "TIFF"))


@pytest.mark.parametrize(
    ("fit", "row"), [("crop", [200] * 4), ("stretch", [50, 200, 200, 50]), ("pad", [0] * 4)]
)
def test_the_ways_to_fit_a_size(fit, row):
    wide = np.kron([[50, 200, 200, 50]], np.ones((40, 40))).astype(np.uint8)
    found = decoded(encoded(Image.fromarray(wide)), size=40, mode="L", fit=fit)
    assert found[0, 5::10].tolist() == row


def test_a_jpeg_is_decoded_small_when_a_size_is_asked_for(monkeypatch):
    sizes, load = [], JpegImagePlugin.JpegImageFile.load
    monkeypatch.setattr(
        JpegImagePlugin.JpegImageFile, "load", lambda self: sizes.append(self.size) or load(self)
    )
    assert decoded(encoded(Image.new("RGB", (1600, 800)), "JPEG"), size=150).shape == (150, 150, 3)
    assert set(sizes) == {(400, 200)}


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_a_broken_file_is_named_or_skipped_with_the_ranks_level(tmp_path, executor):
    photos(tmp_path, {"a": 9})
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64), np.uint8))
    (tmp_path / "a/4.jpg").write_bytes(encoded(noise, "JPEG")[:900])
    (tmp_path / "a/6.jpg").write_bytes(b"%!PS-Adobe-3.0")
    batches = ph.read(tmp_path, size=4).batch(2)
    with pytest.raises(ph.DataError, match=r"4\.jpg: the image can't be read: .*truncated"):
        list(loader(batches))
    options = {"world_size": 2, "on_error": "skip", "workers": 1, "executor": executor}
    given = [list(loader(batches, rank=rank, **options)) for rank in (0, 1)]
    assert len(given[0]) == len(given[1])
    assert sorted(row for rank in given for b in rank for row in b.rows) == [
        0,
        1,
        2,
        3,
        5,
        6,
        8,
        9,
        10,
    ]


def test_cached_images_follow_their_files(tmp_path):
    photos(tmp_path, {"a": 2})
    assert ph.read(tmp_path).cache()[0]["image"].getpixel((0, 0)) == (0, 0, 255)
    Image.new("RGB", (9, 9), "red").save(tmp_path / "a/0.png")
    cached = ph.read(tmp_path, size=3).cache()
    assert loader(cached.batch(2))[0]["image"][0, :, 0, 0].tolist() == [1, 0, 0]
    assert cached.classes.names == ["a"]


def test_real_orientations_and_modes():
    turned = loader(ph.read(real("images/exif") / "Landscape_*", size=(40, 60)).batch(9))[0][
        "image"
    ]
    assert np.abs(turned - turned[1]).mean(axis=(1, 2, 3)).max() < 0.02
    for mode, channels in {"RGB": 3, "L": 1, "RGBA": 4, "F": 1}.items():
        batches = ph.read(real("images/modes"), size=16, mode=mode).batch(99)
        images = loader(batches, on_error="skip")[0]["image"]
        # Three use few of their 16 bits, and only "F" can hold those.
        assert images.shape == (16 if mode == "F" else 13, channels, 16, 16)
        assert 0 <= images.min() < images.max() <= 1.0001
    pair = ph.read(real("images/modes") / "pil_sample_*", size=16)
    cmyk, rgb = loader(pair.batch(2))[0]["image"]
    assert np.abs(cmyk - rgb).mean() < 0.05
