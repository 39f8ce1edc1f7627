import json
from pathlib import Path

import pytest
from helpers import documents, loader, numbers, rows_in, write_jsonl

import packhorse as ph
from packhorse.integrations import Rounds

LENGTHS = [n * n % 23 + 1 for n in range(200)]
PIPELINES = {
    "rows": lambda: numbers(200).shuffle(1).batch(3),
    "packs": lambda: documents(LENGTHS).shuffle(1).pack(32, window=40).batch(1),
    "stream": lambda: documents(LENGTHS).stream(1).shuffle(1, buffer=30).pack(32).batch(1),
    "lanes": lambda: documents(LENGTHS).stream(8).shuffle(1, buffer=30, lanes=2).pack(32).batch(1),
}


def seen(batches):
    return [(batch.epoch, batch.step, batch.rows.tolist()) for batch in batches]


@pytest.mark.parametrize("name", PIPELINES)
def test_the_other_steps_are_as_they_were_from_any_state(name):
    def new():
        return loader(PIPELINES[name](), rank=1, world_size=2)

    whole = new()
    gone = {(0, 0), *((0, step) for step in [*range(4, 9), *range(25, 999)]), (1, 2)}
    plain = seen(whole) + seen(whole)
    wanted = [each for each in plain if each[:2] not in gone]
    skipping = new()
    for start, stop, epoch in [(0, 1, None), (4, 9, None), (25, 999, 0), (2, 3, 1)]:
        skipping.skip(start, stop, epoch=epoch)
    for done in range(len(wanted)):
        (resumed := new()).load_state_dict(json.loads(json.dumps(skipping.state_dict())))
        assert seen(resumed.take(min(6, len(wanted) - done))) == wanted[done : done + 6]
        assert seen(skipping.take(1)) == [wanted[done]]
    assert skipping.stats().skipped_steps == len(plain) - len(wanted)
    assert "skipped" not in skipping.state_dict()["packhorse"]


def test_a_loop_skips_steps_that_were_prefetched_and_ends_its_epoch():
    with loader(numbers(20).map(lambda row: row).batch(2), workers=2, executor="threads") as own:
        steps = []
        for batch in own:
            steps.append(batch.step)
            if batch.step == 1:
                own.skip(2, 4)
                own.skip(8, 10)
        assert (steps, own.epoch, len(list(own))) == ([0, 1, 4, 5, 6, 7], 1, 10)


def test_skipped_rows_are_not_read():
    own = loader(numbers(10).map(lambda row: {"y": 1 // (int(row["x"]) - 4)}).batch(2))
    own.skip(2, 3)
    assert rows_in(own) == [[0, 1], [2, 3], [6, 7], [8, 9]]


@pytest.mark.parametrize(
    ("world", "accumulate", "gone"),
    [(2, 2, range(24, 40)), (1, 1, range(24, 40)), (3, 1, range(20, 44))],
)
def test_the_same_rows_are_skipped_on_another_world_size(world, accumulate, gone):
    batches = numbers(96).batch(2)
    first = loader(batches, rank=0, world_size=4)
    list(first.take(1))
    first.skip(3, 5)
    rows = []
    for rank in range(world):
        own = loader(batches, rank=rank, world_size=world, accumulate=accumulate)
        own.load_state_dict(first.state_dict())
        rows += [row for batch in own for row in batch.rows.tolist()]
    assert sorted(rows) == [row for row in range(8, 96) if row not in gone]


def test_a_state_replaces_the_ranges_of_a_state_and_not_the_users_own():
    first, own = loader(numbers(12).batch(2), epoch=3), loader(numbers(12).batch(2))
    plain = first.state_dict()
    first.skip(0, 2)
    own.skip(3, 5)
    own.load_state_dict(first.state_dict())
    assert own.skipped == [(3, range(2)), (3, range(3, 5))]
    next(iter(own))
    own.load_state_dict(plain)
    assert [batch.step for batch in own] == [0, 1, 2, 5]


def test_steps_are_those_of_a_world_size_that_is_known_later():
    (own := loader(numbers(24).batch(2))).skip(2, 4)
    assert [batch.step for batch in Rounds(own, rank=0, world_size=2, steps=4)] == [0, 1, 4, 5]


def test_a_window_is_placed_by_its_first_token():
    own = loader(documents([7, 9]).windows(3).skip(1).batch(3))
    assert own.origins(0) == [f"Row {row}, from token {at}" for row, at in [(0, 3), (0, 6), (1, 2)]]


def test_part_of_an_optimiser_step_is_not_skipped():
    with pytest.raises(ph.PipelineError, match="multiples of accumulate=2, found 1 and 4"):
        loader(numbers(20).batch(2), accumulate=2).skip(1, 4)


@pytest.mark.parametrize("name", ["rows", "lanes"])
def test_states_of_version_2_resume_to_the_same_batches(name):
    golden = json.loads((Path(__file__).parents[1] / "golden/skips-v2.json").read_text())[name]
    (own := loader(PIPELINES[name](), rank=1, world_size=2)).load_state_dict(golden["state"])
    assert [[batch.step, batch.rows.tolist()] for batch in own.take(5)] == golden["batches"]


@pytest.mark.parametrize("way", [ph.read, ph.stream])
def test_a_batch_leads_back_to_files_and_lines(tmp_path, way):
    for file in "ab":
        write_jsonl(tmp_path / f"{file}.jsonl", [{"text": f"{file} {n}"} for n in range(1, 30)])
    docs = way(tmp_path).tokenize("bytes").shuffle(3).skip(5)
    own = loader(docs.pack(32).batch(2), rank=1, world_size=2)
    *_, batch = own.take(2)
    ids = batch["input_ids"]
    texts = bytes((ids % 256).ravel().tolist()).decode().split("\0")
    wanted = [f"{tmp_path / text[0]}.jsonl, line {text[2:]}" for text in texts if text]
    assert own.origins() == wanted
    if way is ph.read:
        assert own.origins(1) == wanted


def test_rows_without_a_file_are_numbered_and_those_that_failed_are_left_out():
    data = numbers(9).skip(3).map(lambda row: {"y": 1 // (int(row["x"]) - 4)})
    own = loader(data.batch(3), on_error="skip")
    with pytest.raises(ph.PipelineError, match="No batch"):
        own.origins()
    assert (next(iter(own)).rows.tolist(), own.origins()) == ([3, 5], ["Row 3", "Row 5"])
    assert own.origins(0) == own.origins()
