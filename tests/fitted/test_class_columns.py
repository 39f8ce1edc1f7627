"""Classes of several columns, of tags and of the unknown; and filling gaps with what was fitted."""

import json

import numpy as np
import pytest
from helpers import loader

import packhorse as ph
from packhorse.cli.inspect import _describe_columns

pd = pytest.importorskip("pandas")


def test_several_columns_reach_the_model_as_the_int64_codes_of_pandas(tmp_path):
    train = pd.DataFrame({"city": ["Oslo", "Bern", "Oslo"], "zip": [9, 2**40 + 1, 4]})
    val = pd.DataFrame({"city": ["Rome", "Oslo"], "zip": [4, 5]})
    ph.Classes.fit(ph.from_dict(train), ["city", "zip"], unknown=True).save(tmp_path / "c.json")
    classes = ph.Classes.load(tmp_path / "c.json")
    assert classes.sizes == {"city": 3, "zip": 4}
    assert classes["city"].names == ["Bern", "Oslo", "<unknown>"]
    wanted = [pd.Index(sorted(set(train[n]))).get_indexer(val[n]) % classes.sizes[n] for n in val]
    data = ph.from_dict(val).apply(classes)
    for each in (data, data.cache()):
        (batch,) = loader(each.stack(["city", "zip"], into="ids").batch(2))
        assert (batch["ids"].dtype, batch["ids"].T.tolist()) == (
            np.int64,
            np.array(wanted).tolist(),
        )
    with pytest.raises(ph.PipelineError, match="Choose one column"):
        len(classes)


def test_a_file_has_the_first_version_that_can_hold_it(tmp_path):
    for version, classes in enumerate([ph.Classes(["a"]), ph.Classes(["a"], unknown="a")], 1):
        classes.save(tmp_path / "c.json")
        assert json.loads((tmp_path / "c.json").read_text())["version"] == version
        assert ph.Classes.load(tmp_path / "c.json") == classes


@pytest.mark.parametrize(
    ("value", "message"), [("Oslo ", "only in case"), ("7", "type"), (None, "missing")]
)
def test_the_unknown_hides_no_fault(value, message):
    classes = ph.Classes(["Oslo", 7], unknown=True)
    with pytest.raises(ph.DataError, match=f"Row 1.*{message}"):
        list(ph.from_dict({"label": ["new", value]}).apply(classes))


@pytest.mark.parametrize("separator", [None, "|"])
def test_tags_become_the_dummies_of_pandas(separator):
    texts = pd.Series(["b|a", "", "c", "a|a|c"])
    tags = list(texts) if separator else [text.split("|") if text else [] for text in texts]
    data = ph.from_dict({"tags": tags})
    classes = ph.Classes.fit(data, "tags", separator=separator)
    wanted = texts.str.get_dummies("|")[["a", "b", "c"]]
    assert classes.names == list(wanted)
    applied = data.apply(classes)
    for each in (applied, applied.cache(), data.stream().apply(classes)):
        (batch,) = loader(each.batch(4, labels="tags"))
        assert (list(batch), batch["labels"].dtype) == (["labels"], np.float32)
        assert batch["labels"].tolist() == wanted.to_numpy().tolist()
    with pytest.raises(ph.DataError, match=r'Row 2.*found "c"'):
        list(data.apply(ph.Classes(["a", "b"], "tags", separator=separator)))


@pytest.mark.parametrize("name", ["tags", "labels"])
def test_tags_beside_tokens_stay_one_vector_a_row(name):
    data = ph.from_dict({"text": ["a", "bcd", "e"], name: [["x"], ["x", "y"], []]})
    data = data.apply(ph.Classes.fit(data, name)).tokenize("bytes")
    for size in (1, 3):
        batches = list(loader(data.batch(size, labels=name)))
        assert np.concatenate([b["labels"] for b in batches]).tolist() == [[1, 0], [1, 1], [0, 0]]


def test_a_store_of_tags_is_inspected_and_audited(tmp_path):
    data = ph.from_dict({"n": range(4), "tags": [["x"], ["x", "y"], [], ["x"]]})
    saved = data.apply(ph.Classes.fit(data, "tags")).save(tmp_path / "s")
    assert _describe_columns(saved._pipeline.source)[1]["classes"] == {"x": 3, "y": 1}
    assert "classes of" not in str(ph.audit({"train": saved}))


def test_the_word_mean_is_refused_and_the_way_out_uses_the_training_mean():
    train = ph.from_dict({"x": [1.0, None, 4.0], "name": ["a", None, "b"]})
    for value in ("mean", {"x": "median"}, {"name": "mode"}):
        with pytest.raises(ph.PipelineError, match=r"Standardizer.fit\(train, columns\).mean"):
            train.fill_missing(value)
    means = ph.Standardizer.fit(train, ["x"]).mean
    assert list(ph.from_dict({"x": [100, None]}).fill_missing(means)["x"]) == [100, 2.5]
    assert train.map(lambda text: text or "mean", column="name")["name"] == ["a", "mean", "b"]


def test_class_weights_of_tags_point_to_the_weights_of_a_binary_loss():
    data = ph.from_dict({"tags": [["a"], ["a", "b"], ["a"], []]})
    data = data.apply(ph.Classes.fit(data, "tags"))
    with pytest.raises(ph.DataError, match=r'np.mean\(data\["tags"\], axis=0\).*pos_weight'):
        ph.class_weights(data, "tags")
    assert np.mean(data["tags"], axis=0).tolist() == [0.75, 0.25]
