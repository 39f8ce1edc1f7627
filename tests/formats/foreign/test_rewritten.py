"""A file that is rewritten while it is read ends the loop, whatever its format."""

import os
import shutil
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scan_files
from formats.foreign.writers import EOS, TOKEN_FORMATS, some_documents
from helpers import loader, numbers, write_jsonl
from PIL import Image

import packhorse as ph
from packhorse.io import decoding

DOCUMENTS = [[EOS, *each] for each in some_documents(40)]


def parquet(folder):
    pq.write_table(pa.table({"x": range(40)}), folder / "a.parquet", row_group_size=20)
    return ph.read(folder, cache=False)


def store(folder):
    return numbers(40).save(folder / "s")


def npy(folder):
    np.save(folder / "a.npy", np.arange(40))
    return ph.from_dict({"x": np.load(folder / "a.npy", mmap_mode="r")})


def images(folder):
    for n in range(40):
        Image.new("RGB", (2, 2), (n, 0, 0)).save(folder / f"{n:02}.bmp")
    return ph.read(folder)


def table_of_images(folder):
    images(folder)
    return ph.from_dict({"image": [f"{n:02}.bmp" for n in range(40)]}).images(root=folder)


def sounds(folder):
    for n in range(8):
        pytest.importorskip("soundfile").write(folder / f"{n}.wav", np.zeros(80), 8000)
    return ph.read(folder)


def slices(folder):
    return ph.volumes(
        [scan_files.nifti(folder / "a.nii", scan_files.voxels(shape=(2, 2, 40)))]
    ).slices()


def tokens(name):
    return lambda folder: TOKEN_FORMATS[name](folder, DOCUMENTS)


bare = tokens("nanogpt")
KINDS = {name: tokens(name) for name in TOKEN_FORMATS}
KINDS |= {f.__name__: f for f in (parquet, store, npy, images, table_of_images, sounds, slices)}
KINDS |= {
    "windows": lambda folder: bare(folder).windows(16),
    "packs": lambda folder: bare(folder).map(dict).pack(64),
    "stream": lambda folder: bare(folder).stream(2),
    "mixture": lambda folder: ph.mix({"a": bare(folder), "b": ph.from_tokens(DOCUMENTS)}),
}


def rewrite(folder, *, keep_time=False):
    """Change a byte near the end of the largest file of data, in place."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".json"]
    path = max(files, key=lambda path: (path.stat().st_size, path.name))
    before, data = path.stat(), path.read_bytes()
    time.sleep(0.011)  # The clocks of some file systems tick only so often.
    with open(path, "r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(bytes([data[-2] ^ 1]))
    if keep_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def begun(data, **options):
    loop = iter(loader(data.batch(2), **{"workers": 0, **options}))
    next(loop)
    return loop


@pytest.mark.parametrize("keep_time", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_epoch_does_not_end(kind, keep_time, tmp_path):
    loop = begun(KINDS[kind](tmp_path))
    rewrite(tmp_path, keep_time=keep_time)
    with pytest.raises(ph.DataError, match="has changed since"):
        list(loop)


@pytest.mark.parametrize("options", [{"workers": 2}, {"on_error": "skip"}])
def test_workers_and_skipping_do_not_hide_it(options, tmp_path):
    loop = begun(tokens("tar")(tmp_path), **options)
    rewrite(tmp_path)
    with pytest.raises(ph.DataError, match=r"a\.tar has changed since"):
        list(loop)


def test_a_file_that_is_cut_short_is_not_read_again_after_a_second(tmp_path):
    np.arange(50_000, dtype="<u2").tofile(tmp_path / "a.bin")
    loop = begun(ph.read(tmp_path, dtype="uint16").windows(2048))
    (tmp_path / "a.bin").write_bytes(b"")
    time.sleep(0.95)
    with pytest.raises(ph.DataError, match=r"a\.bin has changed .* open the data again"):
        next(loop)
    np.arange(9, dtype="<u2").tofile(tmp_path / "a.bin")
    assert len(list(loader(ph.read(tmp_path, dtype="uint16").windows(4).batch(1)))) == 2


@pytest.mark.parametrize("harmless", ["chmod", "link", "remove", "replace"])
@pytest.mark.parametrize("kind", [bare, store])
def test_what_leaves_the_mapped_bytes_alone_is_no_change(kind, harmless, tmp_path):
    data = kind(tmp_path)
    loop = begun(data)
    for path in [path for path in tmp_path.rglob("*") if path.is_file()]:
        if harmless == "chmod":
            path.chmod(0o400)
        elif harmless == "link":
            os.link(path, f"{path}.backup")
        else:
            path.unlink()
            if harmless == "replace":
                path.write_text("other")
    assert [row for batch in loop for row in batch.rows] == list(range(2, 40))


def test_images_and_mapped_arrays_may_be_updated_between_loops(tmp_path):
    batches = loader(npy(tmp_path).batch(40), workers=0)
    list(batches)
    np.save(tmp_path / "a.npy", np.zeros(40, int))
    assert [batch["x"].sum() for batch in batches] == [0]
    (folder := tmp_path / "images").mkdir()
    batches = loader(images(folder).batch(40), workers=0)
    list(batches)
    shutil.copy(folder / "39.bmp", folder / "00.bmp")
    assert [(batch["image"][0] == batch["image"][39]).all() for batch in batches] == [True]


@pytest.mark.parametrize("then", ["cache", "filter"])
def test_a_pass_keeps_nothing_of_a_file_that_changes_under_it(then, tmp_path, cache):
    def meddle(row):
        if len(row["input_ids"]) == len(DOCUMENTS[-1]):
            rewrite(tmp_path)
        return row if then == "cache" else True

    data = bare(tmp_path)
    before = set(cache.iterdir())
    with pytest.raises(ph.DataError, match="has changed since"):
        data.map(meddle, version=1).cache() if then == "cache" else data.filter(meddle)
    assert set(cache.iterdir()) == before


def test_a_stream_gives_no_row_of_an_open_file_that_was_rewritten(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 1000)
    path = write_jsonl(tmp_path / "a.jsonl", [{"x": "old"}] * 20_000)
    rows, seen = iter(ph.stream(path)), set()
    next(rows)
    time.sleep(0.011)
    write_jsonl(path, [{"x": "new"}] * 20_000)
    with pytest.raises(ph.DataError, match="has changed since"):
        seen.update(row["x"] for row in rows)
    assert "new" not in seen
