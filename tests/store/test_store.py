import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pytest
from helpers import described, documents, ids_in, loader, write_jsonl

import packhorse as ph
from packhorse.store import read


@pytest.mark.parametrize(
    ("largest", "dtype"),
    [(255, "u1"), (256, "u2"), (65_535, "u2"), (65_536, "u4"), (119_546, "u4"), (2**32, "i8")],
)
def test_ids_are_stored_in_the_narrowest_safe_type(tmp_path, tiny_parts, largest, dtype):
    ids = np.array([1] * 5000 + [largest])
    saved = ph.from_tokens(ids, np.arange(5002)).save(tmp_path / "s")
    assert np.load(tmp_path / "s/input_ids.values.npy").dtype == dtype
    assert loader(saved.pack(1).batch(1))[-1]["input_ids"].tolist() == [[largest]]


def test_numpy_alone_or_pyarrow_alone_reads_a_store(tmp_path):
    ph.from_dict({"text": ["hi", "é"]}).tokenize("bytes").save(tmp_path / "s")
    values, offsets = (tmp_path / f"s/input_ids.{piece}.npy" for piece in ("values", "offsets"))
    assert np.load(values, mmap_mode="r").tolist() == [104, 105, 256, 195, 169, 256]
    assert np.load(offsets).tolist() == [0, 3, 6]
    buffer = pa.memory_map(str(values)).read_buffer()[128:]
    assert pa.Array.from_buffers(pa.uint16(), 6, [None, buffer])[2].as_py() == 256


def test_saving_keeps_values_types_and_the_tokenizer(tmp_path):
    data = ph.from_dict(
        {
            "text": ["a", "b"],
            "own": np.ones((2, 2, 3), np.float16),
            "plain": [0.1, 2.0],
            "ragged": [np.ones((1, 2), np.int8), np.ones((3, 2), np.int8)],
            "uneven": [np.ones((1, 2), np.uint8), np.ones((3, 4), np.uint8)],
            "meta": [{"a": 1}, {"b": [None]}],
        }
    ).tokenize("bytes")
    data.save(tmp_path / "s")
    saved = ph.read(tmp_path / "s")
    assert (saved.vocab_size, saved.eos_id, saved.pad_id) == (257, 256, 256)
    assert (saved[0]["plain"], saved[1]["meta"]) == (0.1, {"b": [None]})
    assert (saved[1]["uneven"].shape, saved[1]["uneven"].dtype) == ((3, 4), np.uint8)
    batch = loader(saved.remove_columns("uneven").batch(2))[0]
    assert [batch[name].dtype for name in ("own", "plain", "ragged")] == ["f2", "f4", "i1"]
    assert batch["ragged"].shape == (2, 3, 2)


def test_what_can_not_be_stored_as_it_is_is_refused(tmp_path):
    for values in ([object()], [{1: "a"}], [{"a": b"x"}, {"b": b"y"}]):
        with pytest.raises(ph.DataError, match='Column "x" can\'t be stored'):
            ph.from_dict({"x": values}).save(tmp_path / "s")
    assert not list(tmp_path.iterdir())


def test_a_moved_or_saved_dataset_is_the_same_data(tmp_path, request):
    rows = [{"text": "x" * (n % 50), "id": n if n % 7 else None} for n in range(1, 50)] * 20

    def state(data):
        return described(loader(data.shuffle(seed=0).pack(64).batch(2)))

    docs = ph.read(write_jsonl(tmp_path / "a.jsonl", rows)).tokenize("bytes")
    docs.save(tmp_path / "saved")
    shutil.copytree(tmp_path / "saved", tmp_path / "copied")
    request.getfixturevalue("tiny_parts")
    halves = [
        write_jsonl(tmp_path / f"{n}.jsonl", half) for n, half in enumerate((rows[:9], rows[9:]))
    ]
    assert (
        state(docs)
        == state(ph.read(tmp_path / "copied"))
        == state(ph.read(halves).tokenize("bytes"))
    )


def test_save_replaces_nothing_without_being_told(tmp_path):
    folder = tmp_path / "s"
    documents([1]).save(folder)
    written = (folder / "manifest.json").stat().st_mtime_ns
    documents([1]).save(folder).save(folder)
    assert (folder / "manifest.json").stat().st_mtime_ns == written
    with pytest.raises(ph.StoreError, match="overwrite=True"):
        documents([2]).save(folder)
    assert ids_in(documents([2, 1]).save(folder, overwrite=True)) == [[1, 2], [3]]
    assert ids_in(ph.read(folder).skip(1).save(folder, overwrite=True)) == [[3]]

    (folder / "notes.txt").write_text("mine")
    for target in (folder, tmp_path, folder / "notes.txt"):
        with pytest.raises(ph.StoreError, match=r"notes\.txt|not a store"):
            documents([4]).save(target, overwrite=True)
    assert (folder / "notes.txt").read_text() == "mine"


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x40
    path.write_bytes(data)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "harm",
    [
        lambda s: (s / "input_ids.values.npy").unlink(),
        lambda s: (s / "input_ids.values.npy").write_bytes(b""),
        lambda s: flip(s / "input_ids.values.npy", -3),
        lambda s: flip(s / "input_ids.offsets.npy", -10),
        lambda s: flip(s / "input_ids.offsets.npy", 20),
        lambda s: (s / "manifest.json").unlink(),
        lambda s: (s / "manifest.json").write_text('{"format": "packhorse-st'),
        lambda s: edit(s / "manifest.json", rows=7),
        lambda s: edit(s / "manifest.json", columns=[]),
        lambda s: edit(s / "manifest.json", files={"../outside": {}}),
    ],
)
def test_a_damaged_store_is_refused(tmp_path, harm):
    documents([3, 4]).save(tmp_path / "s")
    harm(tmp_path / "s")
    with pytest.raises(ph.StoreError, match=r"is damaged: .*Remove the folder"):
        ph.read(tmp_path / "s")
    assert len(documents([3, 4]).save(tmp_path / "s", overwrite=True)) == 2


def test_a_newer_store_asks_for_an_upgrade(tmp_path):
    documents([3]).save(tmp_path / "s")
    edit(tmp_path / "s/manifest.json", version=2, rows="another form")
    with pytest.raises(ph.StoreError, match=r"format version 2.*Upgrade"):
        ph.read(tmp_path / "s")


@pytest.mark.parametrize("column", ["input_ids", "text"])
def test_damage_between_the_samples_of_a_large_store_is_never_a_crash(
    tmp_path, monkeypatch, column
):
    ph.from_dict({"input_ids": np.ones((100_000, 1), int), "text": ["a"] * 100_000}).save(
        tmp_path / "s"
    )
    flip(tmp_path / f"s/{column}.offsets.npy", 128 + 8 * 1000 + 5)
    monkeypatch.setattr(read, "WHOLE_BYTES", 0)
    data = ph.read(tmp_path / "s")
    for use in (lambda: data[999], lambda: list(loader(data.pack(8).batch(64))))[
        : 1 + (column != "text")
    ]:
        with pytest.raises(ph.PackhorseError, match="damaged"):
            use()
    with pytest.raises(ph.StoreError, match="checksum"):
        ph.read(tmp_path / "s", verify=True)


def test_a_pickled_store_is_opened_again_and_not_copied(tmp_path):
    saved = documents([100_000]).save(tmp_path / "s")
    assert len(pickle.dumps(saved)) < 2000
    assert pickle.loads(pickle.dumps(saved)).num_tokens == 100_000


def test_a_url_is_not_taken_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    docs = ph.from_tokens([[1, 2]])
    with pytest.raises(ph.PipelineError, match="found a URL"):
        docs.save("memory://saved/store")
    docs.save("store")
    assert ph.prepare("store", "memory://saved/store").num_tokens == 2
