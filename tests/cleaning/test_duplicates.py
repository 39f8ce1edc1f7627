import random
import tracemalloc
import unicodedata

import numpy as np
import pytest
from cleaning.planted import SCRIPTS, Writer, jaccard, runs
from helpers import ids_in, photos, real, rows_in, write_jsonl

import packhorse as ph
from packhorse.cleaning import column_pass, duplicates, folding
from packhorse.util import machine


def texts(values):
    return ph.from_dict({"text": values, "n": range(len(values))})


def pairs(data):
    return [(row["row"], row["matched_row"], row["reason"]) for row in data.dropped.to_pylist()]


def with_copies(count=60):
    writer = Writer()
    own = [writer.text(60) for _ in range(count)]
    return own + own[::5] + [writer.near_copy(text, 0.9) for text in own[1::5]]


def test_the_first_copy_stays_and_the_others_are_listed_with_origins(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PACKHORSE_PROGRESS", "1")
    own = [f"Text {n}" for n in range(1200)] + ["café হ\u09df", "", None]
    later = [own[1100], " " + unicodedata.normalize("NFD", own[1200]), "TEXT 3", "", None, own[7]]
    for name, some in (("a", own), ("b", later)):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": text} for text in some])
    data = ph.read([tmp_path / "a.jsonl", tmp_path / "b.jsonl"])
    clean = data.drop_duplicates("text")
    assert list(clean["text"]) == [*own, "TEXT 3", "", None]
    assert pairs(clean) == [(1203, 1100, "exact"), (1204, 1200, "normalized"), (1208, 7, "exact")]
    first = clean.dropped.to_pylist()[0]
    assert first["origin"] == f"{tmp_path}/b.jsonl, line 1"
    assert first["matched_origin"] == f"{tmp_path}/a.jsonl, line 1,101" == data.origin(1100)
    assert clean.origin(1203) == data.origin(1205)
    said = capsys.readouterr().err
    assert "dropped 3 of 1,209 rows" in said
    assert "(2 exact, 1 the same after normalizing;" in said
    assert len(data.dropped) == 0


def test_any_columns_are_compared_as_a_set_would():
    draw = random.Random(0).randrange
    rows = [(draw(3), [draw(2)] * (1 + draw(3)), "ab"[draw(2)]) for _ in range(200)]
    data = ph.from_dict(dict(zip("xyz", map(list, zip(*rows, strict=True)), strict=True)))
    kept = [
        tuple(row.values()) for row in data.drop_duplicates(["x", "y", "z"]).to_arrow().to_pylist()
    ]
    assert kept == [row for at, row in enumerate(rows) if row not in rows[:at]]
    assert len(ph.from_tokens([[1, 2], [1], [1, 2]]).drop_duplicates("input_ids")) == 2
    assert len(data.take(0).drop_duplicates("x")) == 0


def test_it_removes_the_chats_that_the_audit_finds():
    turns = [{"role": "user", "content": "Hi  there"}, {"role": "assistant", "content": "Yes?"}]
    other = [{"content": "Hi there", "role": "user"}, turns[1]]
    data = ph.from_dict({"messages": [turns, turns[:1], other]})
    assert ph.audit(data)["duplicates"][0].rows.tolist() == [2]
    assert pairs(data.drop_duplicates("messages")) == [(2, 0, "normalized")]


def test_the_result_is_the_selection_that_a_filter_makes():
    data = texts(["ab", "c", "ab", "d", "c", "e", "f"]).shuffle(3)
    clean, filtered = data.drop_duplicates(), data.filter(lambda row: row["n"] not in (2, 4))
    begun, resumed = (
        ph.Loader(each.batch(2), epoch=0, tensors="numpy") for each in (clean, filtered)
    )
    wanted = rows_in(ph.Loader(filtered.batch(2), epoch=0, tensors="numpy"))
    first = rows_in(begun.take(1))
    resumed.load_state_dict(begun.state_dict())
    assert first + rows_in(resumed) == wanted
    assert pairs(clean.tokenize("bytes").pack(8)) == [(2, 0, "exact"), (4, 1, "exact")]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda d: d.drop_duplicates("body"), ph.DataError, 'no column "body"'),
        (lambda d: d.drop_duplicates("text", 90), ph.PipelineError, "near must be from 0.5 to 1"),
        (lambda d: d.drop_duplicates("text", True), ph.PipelineError, "near must be"),
        (lambda d: d.drop_duplicates("n", 0.9), ph.DataError, 'Row 0, column "n": expected text'),
        (lambda d: d.drop_duplicates(ray=3), ph.PipelineError, "ray must be the address"),
        (lambda d: d.batch(2).drop_duplicates(), ph.PipelineError, "can't follow .batch"),
        (
            lambda d: d.map(lambda row, rng: row, random=True).drop_duplicates(),
            ph.PipelineError,
            "would fix one draw",
        ),
    ],
)
def test_what_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(texts(["a", "a"]))


def test_a_stream_is_refused_with_a_way_out():
    stream = texts(["a", "b", "a"]).stream()
    with pytest.raises(ph.PipelineError, match=r"stream.cache\(\).drop_duplicates"):
        stream.drop_duplicates("text")
    assert stream.cache().drop_duplicates("text")["text"] == ["a", "b"]


def test_a_second_run_reads_no_row_and_other_data_is_read(monkeypatch):
    values = with_copies(10)
    wanted = texts(values).drop_duplicates(near=0.8).dropped
    assert len(wanted) == 4
    monkeypatch.setattr(column_pass.ColumnPass, "results", None)
    assert texts(values).drop_duplicates(near=0.8).dropped == wanted
    for other, near in ((values[1:], 0.8), (values, 0.85)):
        with pytest.raises(TypeError, match="not callable"):
            texts(other).drop_duplicates(near=near)


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_planted_copies_are_found_and_clean_rows_stay(script):
    writer = Writer(script)
    own = [writer.text(writer.random.randrange(60, 200)) for _ in range(1500)]
    near = [writer.near_copy(text, 0.9) for text in own[:120]]
    far = [writer.near_copy(text, 0.8) for text in own[120:140]]
    values = [*own, *far, *own[200:300], *near]
    clean = texts(values).drop_duplicates("text", near=0.9)
    found = {row["row"]: row for row in clean.dropped.to_pylist()}
    assert min(found) == 1520
    assert [found[1520 + n]["matched_row"] for n in range(100)] == list(range(200, 300))
    assert sum(1620 + n in found for n in range(120)) >= 0.95 * 120
    for row, each in found.items():
        true = jaccard(runs(values[row]), runs(values[each["matched_row"]]))
        assert each["similarity"] == pytest.approx(true)
    assert list(clean["n"]) == [n for n in range(len(values)) if n not in found]


@pytest.mark.slow
@pytest.mark.parametrize(("near", "share"), [(0.6, 0.95), (0.75, 0.95), (1, 1)])
def test_copies_at_other_thresholds(near, share):
    writer = Writer()
    own = [writer.text(40) for _ in range(200)]
    copies = [writer.near_copy(text, near).upper() for text in own]
    clean = texts(own + copies).drop_duplicates(near=near)
    assert clean["text"][:200] == own
    assert len(clean.dropped) >= share * 200


@pytest.mark.slow
def test_long_texts_are_compared_whole_and_few_letters_make_no_copy():
    writer = Writer()
    header = writer.text(5000)
    genes = ["".join(writer.random.choices("ACGT", k=8000)) for _ in range(3)]
    assert jaccard(runs(genes[0]), runs(genes[1])) > 0.99
    values = [*genes, header + Writer(seed=1).text(5000), header + Writer(seed=2).text(5000)]
    assert len(texts(values).drop_duplicates(near=0.8)) == 5
    copies = [genes[0], values[3], genes[0][:-9], values[3][500:]]
    assert pairs(texts(copies).drop_duplicates(near=0.8)) == [(2, 0, "near"), (3, 1, "near")]


@pytest.mark.slow
def test_real_sentences_lose_just_the_pairs_that_plain_python_finds():
    for language in ("ben_Beng", "pes_Arab", "eng_Latn"):
        own = ph.read(real(f"text/sib200/{language}/train.tsv"))["text"]
        longer = [text + " 12" for text in own[:100]]
        assert all(jaccard(runs(a), runs(b)) > 0.85 for a, b in zip(own, longer, strict=False))
        clean = texts(own + longer).drop_duplicates(near=0.8)
        assert pairs(clean) == [(len(own) + n, n, "near") for n in range(100)]


@pytest.mark.slow
def test_threads_runs_maps_and_files_change_nothing(tmp_path, monkeypatch):
    values = with_copies(300)
    wanted = (
        texts(values).drop_duplicates(near=0.8).dropped.drop_columns(["origin", "matched_origin"])
    )
    assert len(wanted) == 120
    monkeypatch.setattr(machine, "cores", lambda: 1)
    monkeypatch.setattr(column_pass, "_RUN_BYTES", 3000)
    monkeypatch.setattr(column_pass, "_PART_BYTES", 5000)
    monkeypatch.setattr(duplicates, "_PART_ROWS", 37)
    monkeypatch.setattr(folding, "_PIECE_BYTES", 700)
    texts(values).save(tmp_path / "a.parquet")
    for data in (texts(values).map(dict), ph.read(tmp_path / "a.parquet", cache=False)):
        assert data.drop_duplicates(near=0.8).dropped.select(wanted.column_names) == wanted


@pytest.mark.slow
def test_a_pass_that_is_interrupted_goes_on(monkeypatch):
    monkeypatch.setattr(column_pass, "_RUN_ROWS", 10)
    monkeypatch.setattr(column_pass, "_PART_BYTES", 1)
    seen, stops, hash_rows = [], [50], duplicates._hash_rows

    def watched(*arguments):
        seen.append(first := int(arguments[-2][0]))
        if first in stops:
            raise KeyboardInterrupt
        return hash_rows(*arguments)

    monkeypatch.setattr(duplicates, "_hash_rows", watched)
    data = texts([str(n % 70) for n in range(100)])
    with pytest.raises(KeyboardInterrupt):
        data.drop_duplicates()
    seen.clear()
    stops.clear()
    assert list(data.drop_duplicates()["n"]) == list(range(70))
    assert sorted(seen) == [50, 60, 70, 80, 90]


@pytest.mark.slow
def test_images_go_by_their_pixels(tmp_path):
    photos(tmp_path / "p", {"cat": 3})
    (tmp_path / "p/cat/9.png").write_bytes((tmp_path / "p/cat/1.png").read_bytes())
    data = ph.read(tmp_path / "p")
    (row,) = data.drop_duplicates("image").dropped.to_pylist()
    assert (row["origin"], row["matched_origin"]) == (data.origin(3), data.origin(1))
    assert len(data.drop_duplicates("label")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("distinct", [1, 2_000_000])
def test_exact_copies_take_at_most_32_bytes_a_row(distinct):
    texts(["a", "a"]).drop_duplicates()
    data = ph.from_dict({"x": np.arange(2_000_000) % distinct})
    tracemalloc.start()
    try:
        assert len(data.drop_duplicates("x")) == distinct
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    mapped = 12  # The hashes, in the cache.
    assert peak / len(data) + mapped <= 32


def test_prepare_takes_the_rows_that_are_left(tmp_path):
    clean = texts(["a", "b", "a"]).drop_duplicates()
    assert ids_in(ph.prepare(clean, tmp_path / "s", tokenizer="bytes")) == [[97, 256], [98, 256]]
    with pytest.raises(ph.PipelineError, match="rows= is for reading files"):
        ph.prepare(clean, tmp_path / "t", rows="line")
    with pytest.raises(ph.PipelineError, match=r"does not run maps. Put .cache\(\)"):
        ph.prepare(clean.map(dict), tmp_path / "t")
    assert ph.prepare(clean.map(dict).cache(), tmp_path / "t")["text"] == ["a", "b"]
