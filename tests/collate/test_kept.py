"""Columns through packs. Each token id is unique, so it says what every kept value must be."""

import json

import numpy as np
import pytest
from helpers import loader

import packhorse as ph

LENGTHS = [n * n % 29 + 1 for n in range(40)]
IDS = np.split(np.arange(1, sum(LENGTHS) + 1), np.cumsum(LENGTHS)[:-1])
OWNER = np.repeat(np.arange(40), LENGTHS)
ROWS = [
    {
        "input_ids": ids.tolist(),
        "weight": (ids / 4).tolist(),
        "top": [[i, -i] for i in ids.tolist()],
        "reward": n + 0.5,
        "name": f"row {n}",
    }
    for n, ids in enumerate(IDS)
]
KEEP = ["weight", "top", "reward", "name"]


def table(rows=ROWS):
    return ph.from_dict({name: [row[name] for row in rows] for name in rows[0]})


def in_file(folder, rows=ROWS):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def with_labels(row):
    return {"labels": row["input_ids"]}


DATA = {
    "memory": lambda _: table().shuffle(),
    "file": lambda folder: ph.read(in_file(folder)).select(range(39, -1, -1)).shuffle(),
    "map": lambda _: table().map(dict).shuffle(),
    "masked": lambda _: table([row | {"loss_mask": [1] * len(row["weight"])} for row in ROWS]),
    "stream": lambda folder: ph.stream(in_file(folder)).shuffle(),
    "mixture": lambda _: ph.mix({"a": table().take(20), "b": table().skip(20)}, {"a": 1, "b": 1}),
}


def check(batches):
    """Hold every batch to its ids, and return those."""
    seen = []
    for batch in batches:
        ids, numbers = batch["input_ids"], batch["seq_idx"]
        assert batch["weight"].dtype == batch["reward"].dtype == np.float32
        assert batch["weight"].tolist() == (ids / 4).tolist()
        assert batch["top"].tolist() == np.stack([ids, -ids], -1).tolist()
        assert batch["reward"][numbers].tolist() == np.where(ids, OWNER[ids - 1] + 0.5, 0).tolist()
        names = [f"row {OWNER[id - 1]}" if id else None for id in ids.flat]
        assert [batch["name"][number] for number in numbers.flat] == names
        assert len(batch["reward"]) == len(batch["cu_seq_lens_q"]) - 1
        seen += ids[ids > 0].tolist()
    return sorted(seen)


@pytest.mark.parametrize(("layout", "ranks"), [("rows", 1), ("flat", 3)])
@pytest.mark.parametrize("name", DATA)
def test_kept_columns_are_split_and_padded_with_their_tokens(tmp_path, name, layout, ranks):
    batches = DATA[name](tmp_path).pack(12, layout=layout, keep=KEEP).batch(3)
    every = (
        batch for rank in range(ranks) for batch in loader(batches, rank=rank, world_size=ranks)
    )
    assert check(every) == list(range(1, sum(LENGTHS) + 1))


@pytest.mark.parametrize("labelled", [False, True])
def test_they_are_cut_with_their_tokens_and_fillers_have_them(labelled):
    data = table().map(with_labels).cache() if labelled else table()
    batches = data.take(6).pack(8, overflow="truncate", keep=KEEP).batch(1)
    given = [batch for rank in range(7) for batch in loader(batches, rank=rank, world_size=7)]
    assert any(batch.filler for batch in given)
    assert check(given) == [id for ids in IDS[:6] for id in ids[:8]]


def test_both_sides_of_a_pair_have_its_value():
    pairs = {"input_ids": [[1, 2, 3, 4, 5]], "labels": [[1, 2, 3, 4, 5]], "chosen_length": [2]}
    pack = ph.from_dict(pairs | {"margin": [0.25]}).pack(8, keep="margin")[0]
    assert pack["margin"][pack["seq_idx"]].tolist() == [0.25] * 5 + [0] * 3


def test_ids_and_their_column_come_from_one_draw_of_the_global_generator():
    def redraw(row):
        ids = np.random.randint(1, 99, len(row["input_ids"]))
        return {"input_ids": ids, "half": (ids / 2).astype(np.float16)}

    batches = table().select_columns("input_ids").map(redraw).pack(12, keep="half").batch(3)
    for batch in loader(batches):
        assert batch["half"].dtype == np.float16
        assert batch["half"].tolist() == (batch["input_ids"] / 2).tolist()


@pytest.mark.parametrize("begin", [ph.read, ph.stream])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"weight": [1.0]},
            'line 4, column "weight": expected one value for each of the 10 tokens',
        ),
        ({"weight": [None] * 10}, 'line 4, column "weight": expected numbers, found a missing'),
        (
            {"weight": [float("nan")] * 10},
            'line 4, column "weight": expected numbers, found a missing',
        ),
        ({"weight": [1e60] * 10}, '"weight" has a number that is too large for float32'),
        ({"reward": None}, 'line 4, column "reward": expected numbers, found a missing'),
    ],
)
def test_a_bad_value_is_refused(tmp_path, begin, change, message):
    path = in_file(tmp_path, [*ROWS[:3], ROWS[3] | change, *ROWS[4:]])
    with pytest.raises(ph.DataError, match=message):
        list(loader(begin(path).pack(12, keep=KEEP).batch(3)))


def test_what_can_not_be_kept_is_refused():
    with pytest.raises(ph.DataError, match=r"\.pack\(length, keep=\)"):
        table().pack(12, keep="top")
    with pytest.raises(ph.PipelineError, match='make "labels" themselves'):
        table().map(with_labels).pack(40, keep=[*KEEP, "labels"])
    lacking = ph.mix({"a": table(), "b": ph.from_tokens([[1, 2]])}, {"a": 1, "b": 1})
    with pytest.raises(ph.DataError, match="that all rows have"):
        lacking.pack(12, keep=KEEP)


@pytest.mark.parametrize("end", [lambda d: d.pack(12).batch(3), lambda d: d.batch(5, side="left")])
def test_source_ids_give_each_tokens_source(end):
    ids = table().select_columns("input_ids")
    mixture = ph.mix({"late": ids.skip(25), "early": ids.take(25)}, {"late": 1, "early": 2})
    for batch in loader(end(mixture)):
        ids, early = batch["input_ids"], batch.source_names.index("early")
        wanted = np.where(OWNER[ids - 1] < 25, early, 1 - early)
        assert batch.source_ids.tolist() == np.where(ids, wanted, -1).tolist()
    with pytest.raises(ph.PipelineError, match="pack the mixture"):
        _ = next(iter(loader(mixture.windows(4).batch(2)))).source_ids
