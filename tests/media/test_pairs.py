"""Folders that are paired by name, such as images and masks, and the file names of rows."""

import json
import shutil
import sys
import unicodedata

import numpy as np
import pytest
import soundfile
from helpers import output_of, photos, same_batches
from PIL import Image, ImageOps

import packhorse as ph

BOTH = {"image": "images", "mask": "masks"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(name, pixels, **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(pixels, np.uint8)).save(tmp_path / name, **options)

    return save


def ids(number, shape=(24, 32)):
    """Blocks of 8 pixels, of the classes 0 to 3, and one that is to be ignored."""
    blocks = np.random.default_rng(number).integers(0, 4, (shape[0] // 8, shape[1] // 8))
    blocks[0, 0] = 255
    return blocks.repeat(8, 0).repeat(8, 1)


def photo(mask):
    return np.stack([np.where(mask == 255, 250, mask * 50)] * 3, axis=2)


@pytest.fixture
def write(here):
    def write(image="images/{}.png", mask="masks/{}.png", names=("a", "b", "b_2", "sub/a")):
        for number, name in enumerate(names):
            here(image.format(name), photo(ids(number)))
            here(mask.format(name), ids(number))

    return write


def agreement(image, mask):
    """The share of the pixels whose brightness is that of their class."""
    return (np.abs(np.asarray(image, int) - photo(np.asarray(mask))) < 20).mean()


def paired(data):
    return [agreement(row["image"], row["mask"]) > 0.95 for row in data]


@pytest.mark.parametrize(
    ("image", "mask", "paths"),
    [
        ("images/{}.jpg", "masks/{}.png", ["images/", "masks"]),
        ("images/{}.JPG", "masks/{}.tif", ["images/**/*.JPG", "masks/*"]),
        ("train/{}.jpg", "train_masks/{}_mask.png", ["train", "train_masks"]),
        ("l/{}_leftImg8bit.png", "g/{}_gtFine_labelIds.png", ["l", "g/**/*_labelIds.png"]),
        ("d/{}.tif", "d/{}_mask.tif", ["d", "d/**/*_mask.tif"]),
        ("d/{}/image.png", "d/{}/mask.png", ["d/**/image.png", "d/**/mask.png"]),
        ("v1.0/{}.x.png", "m [1]/{}.x.png", ["v1.0", "m [1]"]),
    ],
)
def test_files_are_paired_by_name(write, image, mask, paths):
    write(image, mask)
    data = ph.read(dict(zip(BOTH, paths, strict=True)), labels="mask")
    assert paired(data) == [True] * 4
    assert data.column_names == ["image", "mask"]


def test_zips_lists_and_other_spellings_pair_too(write, tmp_path):
    write(names=["café", "x", "y"])
    (tmp_path / "masks/café.png").rename(unicodedata.normalize("NFD", "masks/café.png"))
    shutil.make_archive("masks", "zip", base_dir="masks")
    listed = sorted((tmp_path / "masks").iterdir(), reverse=True)
    for masks in ("masks", "masks.zip", listed):
        assert paired(ph.read({"image": "images", "mask": masks}, labels=["mask"])) == [True] * 3
    (tmp_path / "images/cat").mkdir()
    (tmp_path / "images/x.png").rename("images/cat/x.png")
    assert paired(ph.stream(BOTH, labels=["mask"])) == [True] * 3


def test_remote_folders_are_paired(write, tmp_path):
    write(mask="masks/{}_m.png")
    system = pytest.importorskip("fsspec").filesystem("memory")
    system.put(str(tmp_path), "/pairs", recursive=True)
    for masks in ("memory://pairs/masks/", "memory://pairs/masks/**/*_m.png", "masks"):
        data = ph.read({"image": "memory://pairs/images/", "mask": masks}, labels="mask")
        assert paired(data) == [True] * 4
    system.rm("/pairs", recursive=True)


@pytest.mark.parametrize(
    ("image", "mask"),
    [("i/img_{}.png", "m/seg_{}.png"), ("i/x/{}.png", "m/y/{}.png"), ("i/{}_1.png", "m/{}_2.png")],
)
def test_other_names_are_refused_until_patterns_say_what_is_shared(write, image, mask):
    write(image, mask, "123")
    with pytest.raises(ph.DataError, match=r"3 files with no partner.*whose \* is the part"):
        ph.read({"image": "i", "mask": "m"}, labels="mask", unpaired="drop")
    patterns = {"image": image.format("*"), "mask": mask.format("*")}
    assert paired(ph.read(patterns, labels="mask")) == [True] * 3


def test_a_file_with_no_partner_or_two_is_named(write, here, tmp_path):
    write(mask="masks/{}_mask.png")
    (tmp_path / "masks/b_mask.png").rename("masks/c_mask.png")
    with pytest.raises(ph.DataError, match=r'1 file with no partner.*"images/b.png".*c_mask.png'):
        ph.read(BOTH, labels="mask")
    data = ph.read(BOTH, labels="mask", unpaired="drop")
    assert (paired(data), data.counts) == ([True] * 3, {"unpaired_files": 2})
    here("images/a.jpg", photo(ids(0)))
    with pytest.raises(ph.DataError, match=r'a.jpg", "images/a.png" have the same name'):
        ph.read(BOTH, labels="mask", unpaired="drop")


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        (BOTH, {}, r'looks like masks.*labels=\["mask"\]'),
        (BOTH, {"labels": "maks"}, "maks"),
        (BOTH, {"labels": "mask", "ignore": 255}, "ignore= is the id of the borders"),
        (BOTH, {"labels": "mask", "classes": ["a"]}, "Leave out classes="),
        (BOTH, {"labels": "mask", "rate": 8000}, "rate= does not apply"),
        ({"image": "images", "mask": "images"}, {"labels": "mask"}, "both have"),
        ({"train": "images", "val": "masks"}, {}, "Read each split by itself"),
        ("images", {"labels": "mask"}, "labels= is for folders that are paired"),
    ],
)
def test_what_would_be_misread_is_refused(write, paths, options, message):
    write()
    with pytest.raises(ph.PackhorseError, match=message):
        ph.read(paths, **options)


@pytest.mark.parametrize("ending", ["jpg", "png"])
def test_masks_in_jpeg_or_in_colour_have_a_way_out(here, ending):
    here("images/a.png", photo(ids(0)))
    here(f"masks/a.{ending}", (ids(0) > 1)[..., None] * [255, 0, 0])
    with pytest.raises(ph.DataError, match=rf'masks/a.{ending}.*such as "target"'):
        ph.read(BOTH, labels="mask")[0]

    def to_ids(row):
        return {"mask": Image.fromarray(np.int32(np.asarray(row["target"])[..., 0] > 127))}

    data = ph.read({"image": "images", "target": "masks"}).map(to_ids, remove_columns="target")
    batch = ph.Loader(data.resize((12, 16)).batch(1), tensors="numpy")[0]
    assert batch["mask"].dtype == np.int64
    assert np.array_equal(batch["mask"][0], ids(0)[::2, ::2] > 1)


@pytest.mark.parametrize("options", [{}, {"size": 8, "fit": "stretch"}])
def test_a_mask_of_another_size_or_a_broken_one_is_named(write, here, tmp_path, options):
    write(names="ab")
    here("masks/a.png", ids(0, (16, 32)))
    (tmp_path / "masks/b.png").write_bytes(b"broken")
    data = ph.read(BOTH, labels="mask", **options)
    with pytest.raises(ph.DataError, match=r"24 high and 32 wide.*masks/a.png.* is 16 by 32"):
        ph.Loader(data.batch(1), tensors="numpy")[0]
    with pytest.raises(ph.DataError, match=r"masks/b\.png"):
        data[1]
    with pytest.raises(ph.DataError, match=r"masks/b\.png"):
        ph.read({"image": "images", "target": "masks"})[1]


@pytest.mark.parametrize("ending", ["jpg", "png", "tif"])
@pytest.mark.parametrize("shape", [(24, 32), (24, 24)])
@pytest.mark.parametrize("orientation", [2, 3, 6, pytest.param(7, marks=pytest.mark.slow)])
def test_a_mask_lines_up_with_an_image_that_exif_turns(here, ending, shape, orientation):
    exif, stored = Image.Exif(), ids(1, shape)
    exif[274] = orientation
    here(f"images/a.{ending}", photo(stored), exif=exif)
    here("tagged/a.png", stored, exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open("tagged/a.png")))
    here("stored/a.png", stored)
    here("upright/a.png", upright)
    for kind in ("tagged", "stored", "upright"):
        paths, unclear = {"image": "images", "mask": kind}, upright.shape == shape
        if unclear := unclear and kind != "tagged":
            with pytest.raises(ph.DataError, match="fits either way"):
                ph.read(paths, labels="mask")[0]
        data = ph.read(paths, labels="mask", drawn_on=kind if unclear else None)
        assert paired(data) == [True]
        assert np.array_equal(ph.Loader(data.batch(1), tensors="numpy")[0]["mask"][0], upright)


def test_borders_have_the_ignore_id(write):
    write(names="a")
    data = ph.read(BOTH, labels="mask", size=16, fit="pad", ignore=-100)
    wanted = np.pad(ids(0)[::2, ::2], ((2, 2), (0, 0)), constant_values=-100)
    assert np.array_equal(ph.Loader(data.batch(1), tensors="numpy")[0]["mask"][0], wanted)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["files", "cache", "store", "stream"])
def test_masks_follow_crops_and_resume_on_other_workers(write, form):
    write()
    data = (ph.stream if form == "stream" else ph.read)(BOTH, labels="mask")
    data = data.cache() if form == "cache" else data.save("store") if form == "store" else data
    batches = data.random_crop(32, flip=True).shuffle(0).batch(2, dtype="uint8")
    loader = ph.Loader(batches, tensors="numpy", workers=0)
    next(iter(loader))
    state, rest = loader.state_dict(), list(loader.take(4))
    for batch in rest:
        assert batch["mask"].dtype == np.int64
        assert set(np.unique(batch["mask"])) <= {0, 1, 2, 3, 255}
        assert min(map(agreement, batch["image"].transpose(0, 2, 3, 1), batch["mask"])) > 0.75
    with ph.Loader(batches, tensors="numpy", workers=1, executor="processes") as other:
        other.load_state_dict(state)
        assert same_batches(rest, other.take(4))


@pytest.mark.slow
def test_a_changed_mask_is_noticed_and_moved_folders_are_not(write, here):
    write()
    data = ph.read(BOTH, labels="mask")
    assert [len(each) for each in data.split({"a": 0.5, "b": 0.5}).values()] == [2, 2]
    assert paired(data.cache()) == [True] * 4
    state = ph.Loader(data.batch(2)).state_dict()
    moved = {name: shutil.copytree(path, f"moved/{path}") for name, path in BOTH.items()}
    ph.Loader(ph.read(moved, labels="mask").batch(2)).load_state_dict(state)
    here("masks/a.png", ids(9))
    assert paired(ph.read(BOTH, labels="mask").cache()) == [False, True, True, True]
    with pytest.raises(ph.StateError):
        ph.Loader(ph.read(BOTH, labels="mask").batch(2)).load_state_dict(state)


@pytest.mark.slow
def test_the_commands_take_masks(write, tmp_path):
    def run(*arguments):
        return output_of([sys.executable, "-m", "packhorse", *arguments])

    write(names=["train/a", "train/b", "val/c"])
    flags = ["images", "--masks", "masks"]
    facts = json.loads(run("inspect", *flags, "--split", "train", "--json"))
    assert [each["type"] for each in facts["columns"]] == ["image", "mask"]
    assert facts["head"][1] == {"image": "b.png", "mask": "b.png"}
    assert "val" in run("audit", *flags)
    run("report", *flags, "--loader-seconds", "0")
    assert "255 is left clear" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_sound_is_paired_and_gives_its_names(tmp_path):
    for folder, level in (("noisy", 0.5), ("clean", 0.25)):
        (tmp_path / folder).mkdir()
        for length in (8, 16):
            soundfile.write(f"{folder}/{length}.wav", np.full(length, level), 8000)
    data = ph.read({"noisy": "noisy", "clean": "clean"}, columns=["file", "noisy", "clean"])
    found = [(row["file"], row["noisy"].sum(), row["clean"].sum()) for row in data]
    assert found == [("16.wav", 8, 4), ("8.wav", 4, 2)]
    assert ph.read("clean", columns=["audio", "file"])[1]["file"] == "8.wav"


def test_rows_give_their_files_names_for_predictions(tmp_path):
    photos(tmp_path / "test", {"cat": 2, "dog": 1})
    data = ph.read("test", columns=["image", "file"], size=4)
    results = ph.Predictions(ph.read("test", columns="file"))
    for batch in ph.Loader(data.batch(2), tensors="numpy"):
        red = np.rint(batch["image"][:, 0, 0, 0] * 25.5).astype(int)
        results.add(batch, number=red, again=batch["file"])
    results.gather().save("out.csv")
    rows = [tuple(row.values()) for row in ph.read("out.csv")]
    assert rows == [(n, int(n[4]), n) for n in ("cat/0.png", "cat/1.png", "dog/0.png")]
    assert ph.read("test").column_names == ["image", "label"]
    assert next(iter(ph.stream("test/dog", columns=["file", "image"])))["file"] == "0.png"
    (tmp_path / "test/dog/metadata.csv").write_text("file_name,age\n0.png,3\n")
    row = ph.read("test/dog", columns=["image", "file"])[0]
    assert (row["image"].size, row["file"]) == ((12, 8), "0.png")
