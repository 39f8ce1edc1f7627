import gzip
import io
import tarfile

import numpy as np
import pytest
from formats.foreign.writers import tar
from helpers import ROOT, loader, real, same_batches

import packhorse as ph
from packhorse.formats.foreign import tars
from packhorse.store import revisions
from packhorse.store.parts import Parts


def sample(n):
    row = {
        "txt": "é" * n,
        "cls": n,
        "bin": bytes(n),
        "json": {"a": [n]},
        "score.json": 2.5 if n == 17 else n,
        "tags.json": [1, 2] if n < 15 else [3],
        "even.npy": np.full((2, 2), n, np.float32),
        "late.npy": np.full(3 if n == 19 else 2, n, np.int16),
    }
    return row | ({"extra.txt": "x", "gap.cls": 1} if n in (12, 13) else {})


@pytest.fixture
def shards(tmp_path):
    tar(tmp_path / "a.tar", map(sample, range(10)))
    tar(tmp_path / "b.tar", [])
    tar(tmp_path / "c.tar", map(sample, range(10, 20)), 10)
    return tmp_path


@pytest.mark.parametrize("rows_a_part", [3, 1000])
def test_rows_and_batches_equal_those_of_a_copy(shards, monkeypatch, rows_a_part):
    monkeypatch.setattr(tars, "_ROWS_A_PART", rows_a_part)
    ours, copied = ph.read(shards), ph.read(shards, cache=True)
    assert ours.column_names == copied.column_names
    assert repr([ours[n] for n in range(20)]) == repr(list(ours.cache())) == repr(list(copied))
    assert list(map(ours.origin, range(20))) == list(map(copied.origin, range(20)))
    for size in (1, 2, 7):
        both = (data.remove_columns("gap.cls").shuffle().batch(size) for data in (ours, copied))
        assert same_batches(*map(loader, both))


def test_a_field_whose_name_shows_its_type_has_that_of_a_copy(shards):
    ours, copied = (ph.read(shards, cache=cache)._pipeline.source.schema for cache in (None, True))
    for name in ("__key__", "txt", "cls", "bin", "extra.txt", "gap.cls"):
        assert ours[name] == copied[name]
    assert ours["late.npy"].dtype is None


def test_an_array_that_some_rows_lack(tmp_path):
    tar(tmp_path / "a.tar", [{"cls": 0, "npy": np.arange(2)}, {"cls": 1}])
    assert ph.read(tmp_path)["npy"] == [[0, 1], None]


@pytest.mark.slow
def test_what_webdataset_wrote_is_read_as_webdataset_reads_it(tmp_path):
    import webdataset

    with webdataset.ShardWriter(str(tmp_path / "%03d.tar"), maxcount=7, verbose=0) as writer:
        for n in range(20):
            row = {"txt": f"é{n}", "cls": n, "json": {"a": [n]}, "npy": np.full(2, n)}
            writer.write({"__key__": f"d.v1/{'long' * 40}{n}", "seg.RAW": bytes(n), **row})
    paths = sorted(map(str, tmp_path.iterdir()))
    theirs = list(webdataset.WebDataset(paths, shardshuffle=False).decode())
    ours = ph.read(tmp_path)
    for n in np.random.default_rng(0).permutation(20):
        assert ours[n] == {k: theirs[n][k] for k in ours.column_names} | {"npy": [n, n]}


def test_a_published_tar():
    path = real("formats/webdataset/compressed.tar")
    assert list(ph.read(path)) == list(ph.stream(path))


def test_the_cache_has_an_index_and_no_member(tmp_path, cache, monkeypatch):
    tar(tmp_path / "a.tar", [{"bin": bytes([n]) * 100_000} for n in range(9)])
    assert ph.read(tmp_path)[7]["bin"] == b"\7" * 100_000
    assert sum(path.stat().st_size for path in cache.rglob("*.*")) < 10_000
    with monkeypatch.context() as patch:
        patch.setattr(tarfile, "open", None)
        assert len(ph.read(tmp_path, columns="bin")) == 9
    monkeypatch.setattr(revisions, "INDEXES", revisions.INDEXES + 1)
    ph.read(tmp_path)
    assert len(list(cache.glob("store-*"))) == 2


def test_an_interrupted_index_goes_on(shards, monkeypatch):
    monkeypatch.setattr(tars, "_ROWS_A_PART", 3)
    add, added = Parts.add, []

    def interrupted(self, part):
        added.append(part)
        if len(added) == 5:
            raise KeyboardInterrupt
        add(self, part)

    monkeypatch.setattr(Parts, "add", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ph.read(shards)
    assert ph.read(shards)["cls"].tolist() == list(range(20))
    assert len(added) == 7 + 1


def test_a_compressed_tar_is_copied_as_before(shards):
    (shards / "c.tar.gz").write_bytes(gzip.compress((shards / "c.tar").read_bytes()))
    paths = [shards / "a.tar", shards / "c.tar.gz"]
    assert ph.read(paths)["cls"].tolist() == list(range(20))
    with pytest.raises(ph.PipelineError, match=r"c\.tar\.gz is compressed"):
        ph.read(paths, cache=False)


def test_a_bad_value_costs_only_its_row(tmp_path):
    tar(tmp_path / "a.tar", [{"cls": 0}, {"cls": "one"}, {"cls": 2}])
    data = ph.read(tmp_path)
    with pytest.raises(ph.DataError, match=r'a\.tar, row 2, column "cls"'):
        data[1]
    assert [n for b in loader(data.batch(3), on_error="skip") for n in b["cls"].tolist()] == [0, 2]


@pytest.mark.parametrize("size", [512 * 4, 512 * 4 + 100, 512 * 5, 512 * 5 + 1])
def test_a_tar_that_is_cut_short_is_refused(tmp_path, size):
    path = tar(tmp_path / "a.tar", [{"txt": "some"}] * 4)
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ph.DataError, match=r"a\.tar, after row \d, can't be read"):
        ph.read(path)


def test_a_sparse_member_is_refused_with_the_way_out(tmp_path):
    member = tarfile.TarInfo("a.bin")
    member.size = 2
    member.pax_headers = {"GNU.sparse.map": "3,2", "GNU.sparse.realsize": "5"}
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.addfile(member, io.BytesIO(b"ab"))
    with pytest.raises(ph.DataError, match="is sparse.*cache=True"):
        ph.read(tmp_path)
    assert ph.read(tmp_path, cache=True)[0]["bin"] == b"\0\0\0ab"


def test_a_negative_size_does_not_lead_round_for_ever(tmp_path):
    first, member = tarfile.TarInfo("a.txt"), tarfile.TarInfo("skipped")
    member.size = -512
    headers = [each.tobuf(tarfile.GNU_FORMAT) for each in (first, member)]
    (tmp_path / "a.tar").write_bytes(b"".join(headers) + bytes(1024))
    with pytest.raises(ph.DataError, match="can't be read"):
        ph.read(tmp_path)


@pytest.mark.parametrize("name", ["tar-index-v1", "offsets-index-v1"])
def test_the_indexes_of_version_1_keep_their_contents(tmp_path, cache, name):
    def read():
        if name == "tar-index-v1":
            return ph.read(tmp_path / "a.tar")["npy"]
        rows = ph.read(tmp_path / "a.bin", dtype="uint8", eos=0, eos_at="start")
        return [ids.tolist() for ids in rows["input_ids"]]

    tar(tmp_path / "a.tar", [{"txt": "a", "npy": np.arange(2)}, {"npy": np.arange(3)}])
    (tmp_path / "a.bin").write_bytes(bytes([0, 1, 0, 1, 2]))
    assert read() == [[0, 1], [0, 1, 2]]
    (entry,) = cache.glob("store-*")
    golden = sorted((ROOT / "tests/golden" / name).glob("*.values.npy"))
    assert [path.name for path in golden] == sorted(p.name for p in entry.glob("*.values.npy"))
    assert all(path.read_bytes() == (entry / path.name).read_bytes() for path in golden)
