import json
import os

import numpy as np
import pytest
from formats.foreign.writers import megatron, some_documents
from helpers import ids_in, real, write_jsonl

import packhorse as ph
from packhorse.formats.foreign import megatron as reader
from packhorse.formats.foreign import megatron_write

NESTED = [[[1, 2], [3]], [], [[4]], [[], [5, 6], [7]]]
FLAT = [[1, 2, 3], [], [4], [5, 6, 7]]


@pytest.mark.parametrize("name", ["uint16", "int32", "multimodal", "merged"])
def test_what_megatron_wrote_is_read_as_megatron_reads_it(name):
    folder = real("formats/megatron")
    theirs = json.loads((folder / "expected.json").read_text())[name]
    data, documents = ph.read(folder / name), theirs["documents"]
    assert ids_in(data) == [[id for each in document for id in each] for document in documents]
    assert ids_in(ph.read(folder / name, rows="sequence")) == [s for d in documents for s in d]
    if theirs["modes"]:
        assert [row["sequence_modes"] for row in data] == theirs["modes"]


@pytest.mark.parametrize("path", ["a.v1", "a.v1.bin", "a.v1.idx", "", "*", "*.bin", "a.v1.*"])
def test_every_way_to_name_a_pair(tmp_path, path):
    megatron(tmp_path / "a.v1", NESTED)
    assert ids_in(ph.read(tmp_path / path)) == FLAT


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32", "int64"])
def test_several_pairs_keep_their_order_in_every_type(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(reader, "_AT_ONCE", 2)
    pairs = [
        megatron(tmp_path / n, d, dtype) for n, d in zip("cba", (NESTED, [], [[9]]), strict=True)
    ]
    data = ph.read(pairs)
    assert ids_in(data) == [*FLAT, [9]]
    assert data.origin(4) == f"{tmp_path / 'a.bin'}, row 1"
    assert ids_in(ph.read(pairs, rows="sequence")) == [[1, 2], [3], [4], [], [5, 6], [7], [9]]


def test_modes_come_with_the_lengths_of_their_sequences(tmp_path):
    megatron(tmp_path / "a", NESTED, modes=[0, 1, 2, 0, 1, 0])
    megatron(tmp_path / "b", [[[8], [9]]], modes=[3, 4])
    rows = ph.read(tmp_path)[[4, 3, 1, 0]]
    assert rows["sequence_modes"] == [[3, 4], [0, 1, 0], [], [0, 1]]
    assert rows["sequence_lengths"] == [[1, 1], [0, 2, 1], [], [2, 1]]
    assert ph.read(tmp_path).pack(9)[0]["input_ids"].sum() == 45
    megatron(tmp_path / "c", [[10]])
    with pytest.raises(ph.DataError, match='Pass columns="input_ids"'):
        ph.read(tmp_path)
    assert ids_in(ph.read(tmp_path, columns="input_ids")) == [*FLAT, [8, 9], [10]]


def test_what_can_not_be_read_is_named(tmp_path):
    with pytest.raises(ph.DataError, match="expected token ids, found float32"):
        ph.read(megatron(tmp_path / "a", FLAT, "float32"))
    with pytest.raises(ph.DataError, match=r"b\.bin holds int32, and .*a\.bin holds uint16"):
        ph.read([megatron(tmp_path / "a", FLAT), megatron(tmp_path / "b", FLAT, "int32")])
    with pytest.raises(ph.PipelineError, match="eos= does not apply to Megatron's files"):
        ph.read(tmp_path / "a", eos=1)
    os.remove(tmp_path / "b.idx")
    with pytest.raises(ph.DataError, match=r"in pairs, and there is no .*b\.idx"):
        ph.read(tmp_path)


def test_sequences_that_no_document_covers_can_be_read_by_themselves(tmp_path):
    index = megatron(tmp_path / "a", [[1], [2]]).with_suffix(".idx")
    index.write_bytes(index.read_bytes()[:-8] + (1).to_bytes(8, "little"))
    with pytest.raises(ph.DataError, match='pass rows="sequence"'):
        ph.read(index)
    assert ids_in(ph.read(index, rows="sequence")) == [[1], [2]]


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("last", "dtype"), [(65535, "uint16"), (65536, "int32"), (2**31, "int64")])
@pytest.mark.parametrize("through", [lambda d: d, lambda d: d.map(lambda row: {"n": 1})])
def test_the_files_are_written_as_the_layout_says(tmp_path, monkeypatch, last, dtype, through):
    monkeypatch.setattr(megatron_write, "_AT_ONCE", 3)
    documents = [*FLAT, [8, last]]
    saved = through(ph.from_tokens(documents)).save(tmp_path / "ours/a", format="megatron")
    megatron(tmp_path / "theirs/a", [[each] for each in documents], dtype)
    assert files_in(tmp_path / "ours") == files_in(tmp_path / "theirs")
    assert ids_in(saved) == documents


def test_a_document_too_long_for_one_sequence_takes_several(tmp_path, monkeypatch):
    monkeypatch.setattr(megatron_write, "_LONGEST_SEQUENCE", 7)
    documents = some_documents(20)
    shuffled = ph.from_tokens(documents).shuffle(1)
    shuffled.save(tmp_path / "ours/a.bin", format="megatron")
    megatron(tmp_path / "theirs/a", ids_in(shuffled))
    assert files_in(tmp_path / "ours") == files_in(tmp_path / "theirs")


def test_a_failed_write_leaves_the_old_files(tmp_path):
    data = ph.from_tokens(FLAT).save(tmp_path / "out/a", format="megatron")
    before = files_in(tmp_path / "out")
    with pytest.raises(ph.StoreError, match="overwrite=True"):
        data.take(1).save(tmp_path / "out/a", format="megatron")
    for bad, message in [
        ({"input_ids": [1, -1]}, r"line 2, column \"input_ids\".*found -1"),
        ({"input_ids": [1], "labels": [1]}, '"labels" would be lost'),
        ({"input_ids": [1, 0], "attention_mask": [1, 0]}, "padded"),
        ({"input_ids": "a"}, "whole numbers"),
    ]:
        rows = ph.read(write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1]}, bad]))
        with pytest.raises(ph.DataError, match=message):
            rows.save(tmp_path / "out/a", format="megatron", overwrite=True)
    assert files_in(tmp_path / "out") == before
    assert (
        ids_in(data.take(1).save(tmp_path / "out/a", format="megatron", overwrite=True)) == FLAT[:1]
    )
    assert np.fromfile(tmp_path / "out/a.bin", "<u2").tolist() == FLAT[0]
