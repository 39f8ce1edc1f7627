"""What holds for token ids in every format."""

import functools
import os
import pickle
import shutil
import sys

import numpy as np
import psutil
import pytest
from formats.foreign.writers import EOS, TOKEN_FORMATS, in_format, megatron, some_documents
from helpers import ids_in, loader, same_batches

import packhorse as ph
from packhorse.formats.foreign import indexes
from packhorse.store import paging

every_format = pytest.mark.parametrize("name", TOKEN_FORMATS)
MAPPED = [name for name in TOKEN_FORMATS if name != "mds zstd"]
SHAPES = [
    lambda docs: docs.shuffle(1).pack(16).batch(3),
    lambda docs: docs.windows(24, stride=17, tail="pad").shuffle(2).batch(4),
    lambda docs: docs.split({"a": 0.7, "b": 0.3})["b"].bucket(max_tokens=90),
    lambda docs: docs.skip(3).shuffle(3).batch(5),
]


def in_memory(name, documents):
    """Files that are read with eos= are padded with it."""
    return ph.from_tokens(documents, pad_id=EOS if name in ("nanogpt", "llm.c shards") else 0)


@pytest.mark.parametrize("name", MAPPED)
def test_batches_equal_those_of_the_same_ids_in_memory(tmp_path, name):
    documents, data = in_format(name, tmp_path)
    assert [list(row["input_ids"]) for row in data] == documents
    assert data.num_tokens == sum(map(len, documents))
    for shaped in SHAPES:
        assert same_batches(loader(shaped(data)), loader(shaped(in_memory(name, documents))))


def test_packs_of_compressed_shards_hold_every_token_once(tmp_path):
    documents, data = in_format("mds zstd", tmp_path)
    batches = data.shuffle(open_blocks=2).pack(16).batch(3)
    ranks = [loader(batches, rank=rank, world_size=2) for rank in range(2)]
    ids = np.concatenate([batch["input_ids"].ravel() for own in ranks for batch in own])
    assert sorted(ids[ids > 0].tolist()) == sorted(id for each in documents for id in each)


@every_format
def test_it_is_pickled_as_paths(tmp_path, name):
    documents = [[EOS, *each] for each in some_documents(9, longest=9000)]
    if name == "llm.c shards":
        documents = documents[:1]
    data = TOKEN_FORMATS[name](tmp_path, documents)
    data.num_tokens, data[0]
    sent = pickle.dumps(data)
    assert len(sent) < 2000 + 350 * len(os.listdir(tmp_path))
    assert [list(row["input_ids"]) for row in pickle.loads(sent)] == documents


@pytest.mark.slow
@every_format
def test_worker_processes_give_the_same_batches(tmp_path, name):
    data = in_format(name, tmp_path)[1]
    for shaped in SHAPES[:2]:
        with loader(shaped(data), workers=2, executor="processes") as far:
            assert same_batches(far, loader(shaped(data), workers=0))


@every_format
def test_a_state_outlives_a_move_and_not_a_changed_token(tmp_path, name):
    def batches(folder, documents):
        (tmp_path / folder).mkdir()
        return loader(SHAPES[0](TOKEN_FORMATS[name](tmp_path / folder, documents)))

    documents = [[EOS, *each] for each in some_documents(30)]
    first = batches("a", documents)
    list(first.take(3))
    state, rest = first.state_dict(), list(first.take(4))
    moved = batches("b", documents)
    moved.load_state_dict(state)
    assert same_batches(moved.take(4), rest)
    documents[-1][-1] += 1
    with pytest.raises(ph.StateError):
        batches("c", documents).load_state_dict(state)


@every_format
def test_a_stream_has_every_document_once(tmp_path, name):
    documents, _ = in_format(name, tmp_path)
    options = {"nanogpt": {"dtype": "uint16", "eos": EOS}, "llm.c shards": {"eos": EOS}}
    stream = ph.stream(tmp_path, **options.get(name, {})).shuffle(1)
    column = "ids.npy" if name == "tar" else "input_ids"
    assert sorted(list(row[column]) for row in stream) == sorted(documents)


@every_format
def test_no_descriptor_is_kept_and_no_id_is_copied_into_the_cache(tmp_path, cache, name):
    data = in_format(name, tmp_path)[1]
    list(loader(SHAPES[0](data)))
    assert [f.path for f in psutil.Process().open_files() if str(tmp_path) in f.path] == []
    assert not any(
        np.array([EOS, 1], "<i4").tobytes() in f.read_bytes() for f in cache.rglob("*.npy")
    )


@every_format
def test_it_can_be_saved_and_keeps_its_origins(tmp_path, name):
    (tmp_path / "in").mkdir()
    documents, data = in_format(name, tmp_path / "in")
    store = data.save(tmp_path / "store")
    assert ids_in(store) == documents
    assert store.origin(39) == data.origin(39)
    assert data.origin(1).endswith(", row 2")


@pytest.mark.parametrize("name", ["megatron shards", "datasets"])
def test_the_offsets_of_large_data_are_kept(tmp_path, cache, monkeypatch, name):
    monkeypatch.setattr(indexes, "KEPT_FROM", 1)
    documents, data = in_format(name, tmp_path)
    assert ids_in(data) == documents
    (kept,) = cache.glob("store-*/offsets.values.npy")
    assert np.diff(np.load(kept)).tolist() == list(map(len, documents))


def test_a_file_that_has_changed_is_refused_by_a_worker(tmp_path):
    sent = pickle.dumps(ph.read(megatron(tmp_path / "a", [[1, 2, 3]])))
    megatron(tmp_path / "a", [[1, 2, 3, 4]])
    with pytest.raises(ph.DataError, match=r"has changed since ph\.read"):
        pickle.loads(sent)


@pytest.mark.parametrize("name", ["megatron", "nanogpt", "datasets"])
def test_a_url_is_refused_with_the_way_out(tmp_path, name):
    import fsspec

    in_format(name, tmp_path)
    fsspec.filesystem("memory").put(f"{tmp_path}/", f"/{tmp_path.name}/", recursive=True)
    with pytest.raises(ph.DataError, match="from plain files on a disk. Download"):
        ph.read(f"memory://{tmp_path.name}")
    if name == "datasets":
        with pytest.warns(ph.PackhorseWarning, match="left out 2 files"):
            assert len(ph.read(f"memory://{tmp_path.name}", format="arrow")) == 40


def test_an_archive_is_refused_with_the_way_out(tmp_path):
    megatron(tmp_path / "in" / "a", [[1]])
    with pytest.raises(ph.DataError, match="unpack it first"):
        ph.read(shutil.make_archive(tmp_path / "a", "zip", tmp_path / "in"))


@pytest.mark.parametrize("name", ["megatron shards", "llm.c shards", "datasets"])
@pytest.mark.parametrize("options", [{}, {"within_documents": True}, {"labels": True}])
def test_windows_are_the_same_within_a_piece_and_over_its_end(tmp_path, name, options):
    documents, data = in_format(name, tmp_path)
    ours, plain = (
        each.windows(5, stride=3, tail="pad", **options).batch(1)
        for each in (data, in_memory(name, documents))
    )
    assert same_batches(loader(pickle.loads(pickle.dumps(ours))), loader(plain))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is told of pages")
def test_shards_beyond_the_page_cache_give_the_same_batches(tmp_path, monkeypatch):
    documents, data = in_format("megatron shards", tmp_path)
    monkeypatch.setattr(paging, "needs_prefetch", functools.cache(lambda: True))
    monkeypatch.setattr(paging, "_NEAR_BYTES", 0)
    for shaped in SHAPES[:2]:
        assert same_batches(loader(shaped(data)), loader(shaped(ph.from_tokens(documents))))
