import os
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np
import pytest
from helpers import loader
from scan_files import made, nifti, pairs

import packhorse as ph


def same(ours, theirs):
    assert len(ours) == len(theirs)
    for a, b in zip(ours, theirs, strict=True):
        assert list(a) == list(b)
        for name in a:
            assert np.array_equal(a[name], b[name]), name
            assert np.asarray(a[name]).dtype == np.asarray(b[name]).dtype, name


@pytest.mark.parametrize(
    "cut",
    [
        lambda scans: scans,
        lambda scans: scans.slices(1, context=1, size=8),
        lambda scans: scans.slices(only_labelled=True, geometry=True),
        lambda scans: scans.select([3, 0]).patches(3, stride=2),
        lambda scans: scans.patches(5, count=4, foreground=0.5, fit="pad"),
    ],
)
@pytest.mark.parametrize(
    "before",
    [
        lambda scans: scans,
        lambda scans: scans.apply(ph.Intensity.per_scan()),
        lambda scans: scans.map(
            lambda row: {"image": np.sqrt(row["image"]), "big": row["mask"] > 1}
        ),
    ],
)
def test_a_cache_changes_no_batch(tmp_path, before, cut):
    scans = before(pairs(tmp_path, columns={"age": range(5)}, spacing=(2, 2, 4))[0])
    same(list(loader(cut(scans.cache()).batch(1))), list(loader(cut(scans).batch(1))))


def test_scans_are_decoded_once_in_all():
    scans, calls = made([4, 5, 6])
    patches = scans.cache().patches(2, count=9).shuffle(0).batch(4)
    before = len(calls)
    for epoch in range(2):
        assert sum(len(batch["image"]) for batch in loader(patches, epoch=epoch)) == 27
    assert len(calls) == before <= 4


def test_the_cache_takes_three_bytes_for_a_scaled_voxel_and_its_label(tmp_path):
    image = np.random.default_rng(0).normal(0, 300, (64, 64, 64))
    paths = {"image": [nifti(tmp_path / "a.nii", image)]}
    paths["mask"] = [nifti(tmp_path / "b.nii", (image > 1100).astype("f8"))]

    def size():
        files = Path(os.environ["PACKHORSE_CACHE"]).rglob("*")
        return sum(path.stat().st_size for path in files if path.is_file())

    before = size()
    ph.volumes(paths, labels=["mask"]).apply(ph.Intensity.per_scan()).cache()
    assert 3 <= (size() - before) / image.size < 3.1


def test_the_shuffle_of_cached_scans_is_full():
    slices = made([8] * 60)[0].cache().slices()
    first = next(iter(loader(slices.shuffle(0).batch(60))))
    assert len(set(first["volume"].tolist())) > 30  # 38 are expected, and 10 scans would be open.


def test_slices_of_cached_scans_can_be_sampled():
    slices = made([2, 198])[0].cache().slices().sample(balance="volume", size=1000)
    drawn = Counter(n for batch in loader(slices.batch(100)) for n in batch["volume"].tolist())
    assert 440 < drawn[0] < 560


@pytest.mark.parametrize("cached", [False, True])
def test_a_small_class_is_seen_as_often_as_a_large_one(tmp_path, cached):
    mask = np.zeros((30, 30, 30), "u1")
    mask[:20], mask[25, 3, 7] = 1, 9
    paths = {"image": [nifti(tmp_path / "a.nii", mask)], "mask": [nifti(tmp_path / "b.nii", mask)]}
    scans = ph.volumes(paths, labels=["mask"])
    patches = (scans.cache() if cached else scans).patches(1, count=1000, foreground=1.0)
    (batch,) = loader(patches.batch(1000))
    drawn = Counter(batch["mask"].ravel().tolist())
    assert set(drawn) == {1, 9}
    assert 440 < drawn[9] < 560
    assert len(np.unique(batch["corner"], axis=0)) > 400


@pytest.mark.parametrize("options", [{}, {"workers": 2, "executor": "threads"}])
def test_cached_patches_keep_every_guarantee(tmp_path, options):
    scans = pairs(tmp_path, spacing=3)[0].apply(ph.Intensity.window(0, 4000)).cache()
    patches = scans.patches(3, count=5, foreground=0.4).shuffle(1).batch(3)
    ph.testing.check_pipeline(patches, **options)


@pytest.mark.processes
def test_worker_processes_cut_the_same_patches(tmp_path):
    patches = pairs(tmp_path)[0].cache().patches(3, count=5, foreground=0.4).map(dict)
    batches = patches.shuffle(1).batch(3)
    same(list(loader(batches, workers=2, executor="processes")), list(loader(batches)))


def test_a_changed_file_or_setting_makes_a_new_cache(tmp_path):
    def first(**options):
        return ph.volumes([tmp_path / "a.nii"], **options).cache()[0]["image"]

    nifti(tmp_path / "a.nii", np.full((4, 4, 4), 1, "i2"))
    assert first().max() == 1
    assert first(spacing=4).shape == (1, 2, 3, 4)
    nifti(tmp_path / "a.nii", np.full((4, 4, 4), 2, "i2"))
    assert first().max() == first(spacing=4).max() == 2


@pytest.mark.parametrize(
    ("old", "new"), [(b"\x06", b"\x7f"), (b"<i2", b"<U1"), (b"\x93", b"\xa3"), (b"\x01", b"\x00")]
)
def test_a_damaged_layout_is_refused(tmp_path, monkeypatch, old, new):
    """The checksum that is compared on opening covers only a sample of a large file."""
    scans, encode = pairs(tmp_path)[0], msgspec.msgpack.encode
    monkeypatch.setattr(msgspec.msgpack, "encode", lambda value: encode(value).replace(old, new))
    with pytest.raises(ph.StoreError, match="layout of its scans"):
        list(scans.cache(workers=0))


@pytest.mark.parametrize("cut", [lambda scans: scans.slices(), lambda scans: scans.patches(3)])
def test_whole_cached_scans_are_dealt_to_the_ranks(tmp_path, cut):
    pieces, finished = cut(pairs(tmp_path)[0].cache()), []
    for rank in range(2):
        assembler = ph.Assembler(pieces)
        for batch in loader(pieces.batch(2, whole_scans=True), rank=rank, world_size=2):
            finished += [scan.volume for scan in assembler.add(batch, batch["mask"])]
        assert assembler.unfinished == []
    assert sorted(finished) == ["P0", "P1", "P2", "P3", "P4"]


@pytest.mark.parametrize(
    "again",
    [
        lambda scans, cut: cut(scans).shuffle(0).repeat(),
        lambda scans, cut: cut(scans.cache()).stream().repeat(50),
        lambda scans, cut: ph.mix({"a": cut(scans.cache())}, stop="never"),
        lambda scans, cut: cut(scans.cache()).sample(balance="volume", size=200),
        lambda scans, cut: cut(scans.select([0, 1] * 50)),
    ],
)
def test_a_patch_that_comes_again_within_an_epoch_lies_elsewhere(tmp_path, again):
    scans, arrays = pairs(tmp_path, (20, 20), (20, 20))
    batches = again(scans, lambda each: each.patches(1, count=2, foreground=0.5)).batch(20)
    found = list(loader(batches).take(10))
    same(found, list(loader(batches, workers=2).take(10)))
    rows = [row for b in found for row in zip(b["volume"], b["corner"], b["image"], strict=True)]
    assert len({(name, *corner) for name, corner, _ in rows}) > 190
    assert all(image == arrays[int(name[1])][*corner] for name, corner, image in rows)
    # Half are centred on a label, and two thirds of the others meet one.
    assert 0.75 < np.mean([batch["mask"] > 0 for batch in found]) < 0.92


def test_a_random_map_before_the_cut_is_not_repeated_with_one_draw(tmp_path):
    slices = pairs(tmp_path)[0].map(lambda row, rng: row, random=True).slices()
    for repeated in (slices.repeat, lambda: ph.mix({"a": slices}, stop="never")):
        with pytest.raises(ph.PipelineError, match="Put the map after the cut"):
            repeated()


def test_damaged_offsets_of_the_layout_are_refused(tmp_path, cache):
    cached = pairs(tmp_path)[0].cache(workers=0)
    (path := next(cache.rglob("packhorse_scan_layout.offsets.npy"))).chmod(0o644)
    np.load(path, mmap_mode="r+")[1] = 1 << 50
    vars(cached._pipeline.source).pop("_layouts", None)  # As if the sampled checksum had missed it.
    with pytest.raises(ph.StoreError, match="layout of its scans"):
        _ = cached._pipeline.source.shapes
