"""The keys and the widths of a batch do not depend on which rows it got."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import loader, write_jsonl

import packhorse as ph

LENGTHS = (2, 2, 1, 3, 0, 0, 4)
ROWS = [{"x": [1.0] * n, "vector": [1, 2]} for n in LENGTHS]


def in_groups(folder):
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "a.parquet", row_group_size=2)
    return folder / "a.parquet"


SOURCES = {
    "own": lambda _: ph.from_dataset(ROWS),
    "objects": lambda _: ph.from_dict(
        {"x": [np.ones(n, np.float32) for n in LENGTHS], "vector": [np.arange(2)] * 7}
    ),
    "mapped": lambda _: ph.from_dict({"n": range(7)}).map(
        lambda row: ROWS[row["n"]], remove_columns="n"
    ),
    "generator": lambda _: ph.from_generator(lambda: ROWS),
    "iterator": lambda _: ph.stream(iter(ROWS)),
    "gaps": lambda folder: ph.read(
        write_jsonl(folder / "a.jsonl", [*ROWS, {"vector": [1, 2]}])
    ).drop_missing(),
    "in place": lambda folder: ph.read(in_groups(folder), cache=False),
}


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("kind", SOURCES)
def test_a_ragged_column_has_its_mask_in_every_batch(tmp_path, kind, size):
    batches = list(loader(SOURCES[kind](tmp_path).batch(size)))
    assert all(batch.keys() == {"x", "x_mask", "vector"} for batch in batches)
    assert tuple(n for batch in batches for n in batch["x_mask"].sum(1)) == LENGTHS
    assert {batch["x"].dtype for batch in batches} == {np.dtype(np.float32)}


def test_so_has_one_in_a_dict_within_a_row():
    rows = [({"x": np.ones(n)}, n) for n in LENGTHS]
    assert all(x.keys() == {"x", "x_mask"} for x, _ in loader(ph.from_dataset(rows).batch(2)))


def test_a_length_that_no_sampled_row_had_is_refused_until_the_column_is_named():
    data = ph.from_dataset([{"x": np.ones(3 - (n == 77))} for n in range(100)])
    with pytest.raises(ph.DataError, match='Row 77, column "x": its length is 2.*ragged="x"'):
        list(loader(data.batch(10)))
    assert sum(batch["x_mask"].sum() for batch in loader(data.batch(10, ragged="x"))) == 299


def test_the_shards_of_a_generator_are_not_sampled_so_its_ragged_columns_are_named():
    data = ph.from_generator(lambda shard: ROWS, shards=2)
    with pytest.raises(ph.DataError, match='ragged="x"'):
        list(loader(data.batch(2)))
    assert all(b.keys() == {"x", "x_mask", "vector"} for b in loader(data.batch(2, ragged="x")))


@pytest.mark.parametrize("own", [False, True])
def test_labels_beside_features_are_padded_with_what_losses_leave_out(own):
    columns = {"input_features": np.ones((3, 2, 4)), "labels": [[5, 0], [7], [8]]}
    data = ph.from_dict(columns)
    first, last = loader((ph.from_dataset(list(data)) if own else data).batch(2))
    assert first["labels"].tolist() == [[5, 0], [7, -100]]
    assert first.keys() == last.keys() == {"input_features", "labels", "labels_mask"}


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_length": 2}, [[1, 2], [4, 0]]),
        ({"pad_to": 4}, [[1, 2, 3, 0], [4, 0, 0, 0]]),
        ({"pad_to": 4, "side": "left"}, [[0, 1, 2, 3], [0, 0, 0, 4]]),
    ],
    ids=str,
)
def test_a_column_with_a_value_for_each_token_has_the_tokens_width(options, expected, own):
    values = [[1, 2, 3], [4]]
    data = ph.from_dict({"input_ids": values, "weights": values, "vector": [[7, 8, 9]] * 2})
    data = ph.from_dataset(list(data)) if own else data
    batch = loader(data.batch(2, **options))[0]
    assert batch["weights"].tolist() == batch["input_ids"].tolist() == expected
    alone = loader(data.batch(1, **options))[0]
    assert alone["vector"].tolist() == [[7, 8, 9]]
    assert batch.keys() == alone.keys() == {"input_ids", "attention_mask", "weights", "vector"}


def test_so_has_one_beside_frames():
    data = ph.from_dict({"x": [[0.5] * 3, [0.5]], "labels": [[1, 2, 3], [4]]})
    batch = loader(data.bucket(2, lengths="x", max_length=2))[0]
    assert batch["labels"].tolist() == [[4, -100], [1, 2]]


def test_a_vector_that_is_as_long_as_the_ids_is_not_cut_unasked():
    data = ph.from_dict({"input_ids": np.ones((2, 8), int), "teacher": np.ones((2, 8), "f")})
    assert loader(data.batch(2))[0]["teacher"].shape == (2, 8)
    with pytest.raises(ph.DataError, match='ragged="teacher".*"token_teacher"'):
        loader(data.batch(2, max_length=4))[0]
    assert loader(data.batch(2, max_length=4, ragged="teacher"))[0]["teacher"].shape == (2, 8)
    named = data.rename_columns({"teacher": "token_teacher"})
    assert loader(named.batch(2, max_length=4))[0]["token_teacher"].shape == (2, 4)


def test_translations_are_not_cut_whichever_rows_are_sampled():
    def widths(lengths, **options):
        data = ph.from_dict({"input_ids": [[5] * 6] * 200, "labels": [[7] * n for n in lengths]})
        return [
            batch["labels"].shape[1] for batch in loader(data.batch(1, max_length=4, **options))
        ]

    assert widths(periodic := [6, 5, 5] * 66 + [6, 5]) == periodic
    with pytest.raises(ph.DataError, match='ragged="labels"'):
        widths(rare := [6] * 199 + [5])
    assert widths(rare, ragged="labels") == rare


def test_a_translation_is_not_cut_for_being_as_long_as_its_source():
    data = ph.from_dict({"input_ids": [[1, 2, 3], [4]], "labels": [[7, 8, 9], [6, 5]]})
    assert loader(data.batch(1, max_length=2))[0]["labels"].tolist() == [[7, 8, 9]]


def bert(closing):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    ids = {"[PAD]": 0, "[CLS]": 1, "[SEP]": 2, "[END]": 3, "a": 4, "b": 5}
    tokenizer = Tokenizer(models.WordLevel(ids, "[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        " ".join(["[CLS]", "$A", *closing]), special_tokens=list(ids.items())[1:4]
    )
    return tokenizer


@pytest.mark.parametrize(
    ("how", "closing"),
    [
        ("tokenize", ["[SEP]"]),
        ("stream", ["[SEP]", "[END]"]),
        ("map", ["[SEP]"]),
        ("old", ["[SEP]"]),
    ],
)
def test_truncation_keeps_the_closing_tokens_as_the_tokenizer_does(how, closing, tmp_path):
    texts, tokenizer = ["a b b a b", "b", "b a a a"], bert(closing)
    data = ph.from_dict({"text": texts})

    def encode(row):
        found = tokenizer.encode(row["text"])
        return {"input_ids": found.ids, "attention_mask": found.attention_mask}

    if how == "map":
        data = data.map(encode)
    else:
        data = (data.stream() if how == "stream" else data).tokenize(tokenizer)
    if how == "old":  # The first release stored less about the tokenizer.
        data.save(tmp_path / "store")
        manifest = json.loads((path := tmp_path / "store/manifest.json").read_text())
        del manifest["about"]["vocabulary"]["closing"], manifest["about"]["vocabulary"]["splitting"]
        path.write_text(json.dumps(manifest))
        data = ph.read(tmp_path / "store")
    (batch,) = loader(data.batch(3, max_length=5))
    reference = bert(closing)
    reference.enable_truncation(5)
    found = [ids[:n].tolist() for ids, n in zip(batch["input_ids"], batch.lengths, strict=True)]
    assert found == [each.ids for each in reference.encode_batch(texts)]


def test_an_end_token_that_only_says_where_a_document_ends_is_cut_off():
    docs = ph.from_dict({"text": ["abc", "abcd"]}).tokenize("bytes")
    assert loader(docs.batch(2, max_length=2))[0]["input_ids"].tolist() == [[97, 98]] * 2


def test_pad_id_pads_batches_buckets_and_fillers():
    docs = ph.from_tokens([[1, 2], [3]])
    assert loader(docs.batch(2, pad_id=9))[0]["input_ids"].tolist() == [[1, 2], [3, 9]]
    assert loader(docs.bucket(2, pad_id=9))[0]["input_ids"].tolist() == [[3, 9], [1, 2]]
    assert loader(docs.batch(2, pad_id=9), rank=2, world_size=3)[0]["input_ids"].max() == 9
    assert docs.batch(2, pad_id=9).pad_id == 9
    for wrong in (lambda: docs.pack(4).batch(1, pad_id=9), lambda: docs.batch(1, pad_id=-1)):
        with pytest.raises(ph.PipelineError, match="pad_id"):
            wrong()


@pytest.mark.parametrize("decoded", [False, True])
def test_a_budget_of_tokens_is_not_kept_for_text_alone_beside_sound(tmp_path, decoded):
    sounds = [np.zeros(400 + 10 * n, np.float32) for n in range(8)]
    if decoded:
        soundfile = pytest.importorskip("soundfile")
        for n, sound in enumerate(sounds):
            soundfile.write(tmp_path / f"{n}.wav", sound, 8000)
        sounds = [str(tmp_path / f"{n}.wav") for n in range(8)]
    data = ph.from_dict({"text": ["yes"] * 8, "audio": sounds}).tokenize("bytes")
    data = data.audio() if decoded else data
    with pytest.raises(ph.PipelineError, match='Pass lengths="audio"'):
        data.bucket(max_tokens=1000)
    batches = list(loader(data.bucket(max_tokens=1000, lengths="audio")))
    assert [batch["audio"].shape for batch in batches] == [(2, n) for n in (410, 430, 450, 470)]


def test_rows_with_labels_that_are_padded_in_front_count_their_positions_from_their_first_token():
    docs = ph.from_tokens([[1, 2, 3], [4, 5]])
    batch = loader(docs.batch(2, labels=True, side="left"))[0]
    assert batch["position_ids"].tolist() == [[0, 1, 2], [0, 0, 1]]
    assert "position_ids" not in loader(docs.batch(2, side="left"))[0]
