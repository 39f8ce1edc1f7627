"""``ph.concat`` gives the rows of each dataset in turn, in one form, or refuses."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import documents, loader, photos, write_jsonl
from scan_files import pairs

import packhorse as ph


def one(values):
    return ph.from_dict({"x": values})


def test_rows_equal_those_of_pandas_and_keep_their_origins(tmp_path):
    pd = pytest.importorskip("pandas")
    (tmp_path / "a.csv").write_text("n,name\n1,a\n2,b\n")
    pq.write_table(pa.table({"name": ["c", "d"], "n": [2.5, 4.0]}), tmp_path / "b.parquet")
    last = pd.DataFrame({"n": [5], "name": ["e"]})
    data = ph.concat(
        [ph.read(tmp_path / "a.csv"), ph.read(tmp_path / "b.parquet"), ph.from_dict(last)]
    )
    wanted = pd.concat(
        [pd.read_csv(tmp_path / "a.csv"), pd.read_parquet(tmp_path / "b.parquet"), last]
    )
    assert list(data) == list(data.cache()) == wanted.to_dict("records")
    assert {batch["n"].dtype for batch in loader(data.batch(1))} == {np.dtype(np.float32)}
    chosen = data.select([3, 1, 4])
    assert chosen.origin(0).endswith("b.parquet, row 2")
    assert chosen.origin(1).endswith("a.csv, line 3")
    assert chosen.cache().origin(1).endswith("a.csv, line 3")
    with pytest.raises(ph.DataError, match="Row 0 of dataset 3"):
        list(chosen.apply(ph.Classes(["b", "d"], "name")))


def test_every_batch_has_one_form_whichever_dataset_it_is_from():
    narrow = ph.concat([one(np.array([1], np.uint8)), one(np.array([300], np.int16))])
    assert {batch["x"].dtype for batch in loader(narrow.batch(1))} == {np.dtype(np.int16)}
    gaps = ph.concat([one([1, None]), one([2.5]), one([None])]).fill_missing(0)
    assert [batch["x"].item() for batch in loader(gaps.batch(1))] == [1, 0, 2.5, 0]
    assert {batch["x"].dtype for batch in loader(gaps.batch(1))} == {np.dtype(np.float32)}
    lists = ph.concat([one([[1, 2]] * 500), one([[3]]), one([[1, 2]] * 500)])
    assert all("x_mask" in batch for batch in loader(lists.batch(167)))
    assert list(ph.concat([one([]), one(["a"])])) == [{"x": "a"}]
    assert list(ph.concat([ph.from_dataset([(1, 2)]), ph.from_dataset([(3, 4)])])) == [
        (1, 2),
        (3, 4),
    ]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: one(["1"]), "numbers in dataset 1, and text in dataset 2"),
        (lambda: one([True]), "bools"),
        (lambda: one([[1]]), "lists of numbers"),
        (lambda: ph.from_dict({"x": [1], "y": [1]}), 'has "y"'),
        (lambda: one(["a"]).apply(ph.Classes(["a"], "x")), "one id would stand for two"),
        (lambda: one([1, 2]).shuffle(), "before their order"),
        (lambda: one([1]).stream(), "ph.mix"),
    ],
)
def test_what_differs_is_refused(other, message):
    with pytest.raises(ph.PipelineError, match=message):
        ph.concat([one([1]), other()])


def test_folders_need_the_same_classes_and_mode(tmp_path):
    a, b = (
        photos(tmp_path / "a", {"cat": 1, "dog": 2}),
        photos(tmp_path / "b", {"fox": 1, "owl": 1}),
    )
    with pytest.raises(ph.PipelineError, match="same classes="):
        ph.concat([ph.read(a), ph.read(b)])
    names = ["cat", "dog", "fox", "owl"]
    with pytest.raises(ph.PipelineError, match="images of mode L"):
        ph.concat([ph.read(a, classes=names), ph.read(b, classes=names, mode="L")])
    data = ph.concat([ph.read(each, classes=names) for each in (a, b)])
    (batch,) = loader(data.random_crop(4).shuffle().batch(5))
    assert sorted(zip(batch["label"], (255 * batch["image"][:, 0, 0, 0]).round(), strict=True)) == [
        (0, 0), (1, 0), (1, 10), (2, 0), (3, 0),
    ]  # fmt: skip
    assert (data.classes.names, data.cache().origin(4)[-11:]) == (names, "b/owl/0.png")


def test_paths_begin_at_their_own_files_and_rates_must_agree(tmp_path):
    soundfile = pytest.importorskip("soundfile")
    for name, size in (("a", 80), ("b", 160)):
        (tmp_path / name).mkdir()
        soundfile.write(tmp_path / name / "x.wav", np.zeros(size), 8000)
        write_jsonl(tmp_path / name / "rows.jsonl", [{"audio": "x.wav"}])
    a, b = (ph.read(tmp_path / name / "rows.jsonl") for name in "ab")
    for data in (ph.concat([a, b]).audio(), ph.concat([a.audio(), b.audio()])):
        assert [len(row["audio"]) for row in data] == [80, 160]
        assert next(iter(loader(data.bucket(2))))["audio"].shape == (2, 160)
    with pytest.raises(ph.PipelineError, match="same rate="):
        ph.concat([a.audio(), b.audio(rate=16000)])


def test_documents_are_packed_and_windowed_across_datasets():
    texts = ph.from_dict({"text": ["ab", "c"]})
    data = ph.concat([texts.tokenize("bytes"), texts.take(1).tokenize("bytes")])
    ids = [97, 98, 256, 99, 256, 97, 98, 256]
    assert list(data.pack(8, method="greedy")[0]["input_ids"]) == ids
    assert (list(data.windows(7)[0]["targets"]), data.eos_id) == (ids[1:], 256)
    with pytest.raises(ph.PipelineError, match="one tokenizer"):
        ph.concat([data, texts.tokenize(ph.Vocab.fit(texts, min_freq=1))])


def test_a_state_and_a_cache_know_each_dataset():
    a, b = documents([1, 2]), documents([3])
    assert len(ph.concat([a, b]).cache()[0]["input_ids"]) == 1
    assert len(ph.concat([b, a]).cache()[0]["input_ids"]) == 3
    with pytest.raises(ph.StateError):
        loader(ph.concat([b, a]).batch(1)).load_state_dict(
            loader(ph.concat([a, b]).batch(1)).state_dict()
        )


def test_scans_that_were_opened_apart_are_refused_until_their_slices_are_cached(tmp_path):
    scans = pairs(tmp_path, (2, 1))[0]
    a, b = scans.slices(), scans.slices()
    with pytest.raises(ph.PipelineError, match="before they are cut"):
        ph.concat([a, b])
    assert list(ph.concat([a.cache(), b.cache()])["slice"]) == [0, 1, 0] * 2


def test_the_parts_of_a_split_of_scans_can_be_cut_together(tmp_path):
    parts = pairs(tmp_path, (1, 2, 3, 1))[0].split({"train": 0.5, "val": 0.25, "test": 0.25})
    slices = ph.concat([parts["train"], parts["val"]]).slices()
    assert list(slices["volume"]) == [
        *parts["train"].slices()["volume"],
        *parts["val"].slices()["volume"],
    ]
    with pytest.raises(ph.PipelineError, match="is given the split"):
        ph.Standardizer.fit(ph.concat([parts["val"], parts["test"]]), "shape")


def test_a_cached_row_keeps_the_unit_of_its_file(tmp_path):
    (tmp_path / "a.csv").write_text("n\n1\n")
    pq.write_table(pa.table({"n": [2]}), tmp_path / "b.parquet")
    parts = [ph.read(tmp_path / "a.csv"), one([0]).rename_columns({"x": "n"})]
    data = ph.concat([*parts, ph.read(tmp_path / "b.parquet")])
    for each in (data, data.cache(), ph.concat([data.cache(), parts[0]])):
        assert each.origin(0).endswith("a.csv, line 2")
        assert each.origin(2).endswith("b.parquet, row 1")
