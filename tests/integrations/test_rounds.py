import io
import json
from itertools import islice

import pytest
import torch
from helpers import ROOT, documents, loader, numbers, rows_in
from integrations import stacks

import packhorse as ph
from packhorse.integrations import Evaluation, Rounds
from packhorse.util.hashing import digest


def rounds_on(rank=0, world_size=2, accumulate=2, **options):
    return Rounds(
        stacks.training(), rank=rank, world_size=world_size, accumulate=accumulate, **options
    )


def test_rounds_have_one_length_and_the_epochs_run_on_beneath():
    rounds = rounds_on()
    served = [list(rounds) for _ in range(3)]
    assert [len(rounds), *map(len, served), rounds.round] == [12, 12, 12, 12, 3]
    assert [batch.epoch for batch in served[2]] == [1] * 2 + [2] * 10
    plain = loader(stacks.training(), rank=0, world_size=2, accumulate=2)
    assert rows_in(batch for each in served for batch in each) == rows_in(plain.take(36))


def test_a_loop_that_is_not_begun_or_is_left_early_loses_nothing():
    rounds = Rounds(numbers(5).batch(1), steps=4)
    iter(rounds)
    assert rows_in(islice(rounds, 1)) == [[0]]
    assert (rounds.round, rounds.step) == (0, 1)
    assert [rows_in(rounds), rows_in(rounds)] == [[[1], [2], [3]], [[4], [0], [1], [2]]]


def test_a_peek_uses_no_batch_up():
    rounds, seen = Rounds(numbers(5).batch(1), steps=4), []
    state = rounds.state_dict()
    first = next(iter(rounds))
    assert first.rows.tolist() == [0]
    assert rounds.state_dict() == state
    for _ in range(2):
        for batch in rounds:
            seen += batch.rows.tolist()
            next(iter(rounds))
    assert seen == [0, 1, 2, 3, 4, 0, 1, 2]


def test_the_rank_is_found_when_the_length_is_first_needed(monkeypatch):
    rounds = Rounds(numbers(12).batch(2))
    rounds.load_state_dict(rounds.state_dict())
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert (len(rounds), rows_in(rounds)) == (2, [[2, 3], [8, 9]])


def test_a_state_from_any_step_resumes_with_the_same_rounds():
    def rest(rounds):
        return [rows_in(rounds) for _ in range(rounds.round, 3)]

    straight = rounds_on()
    saved = [straight.state_dict()] + [straight.state_dict() for _ in range(3) for _ in straight]
    whole = rest(rounds_on())
    for done, state in enumerate(saved[:-1]):
        torch.save(state, file := io.BytesIO())
        resumed = rounds_on()
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert rest(resumed) == [whole[done // 12][done % 12 :], *whole[done // 12 + 1 :]]


def test_on_another_world_size_as_large_a_part_of_the_round_is_left():
    before = rounds_on()
    list(islice(before, 4))
    alone = rounds_on(world_size=1, accumulate=4)
    alone.load_state_dict(before.state_dict())
    assert (len(alone), alone.step) == (24, 8)
    assert rows_in(alone) == rows_in(loader(stacks.training()))[8:]


def test_a_stream_needs_steps_and_resumes():
    def stream():
        return documents(stacks.LENGTHS).stream(shards=2).shuffle(buffer=5).pack(16).batch(1)

    with pytest.raises(ph.NoLengthError, match="steps="):
        list(Rounds(stream()))
    first, second = Rounds(stream(), steps=20), Rounds(stream(), steps=20)
    list(islice(first, 7))
    second.load_state_dict(first.state_dict())
    assert rows_in([*second, *second]) == rows_in(loader(stream()).take(40))[7:]


def test_a_loader_keeps_its_own_settings_and_gets_the_rest():
    rounds = Rounds(
        ph.Loader(numbers(9).batch(1)), rank=1, world_size=2, accumulate=3, device="meta"
    )
    assert [(batch["x"].device.type, batch.filler) for batch in rounds][3:5] == [
        ("meta", False),
        ("meta", True),
    ]
    assert len(Rounds(ph.Loader(numbers(9).batch(1), world_size=1), rank=1, world_size=2)) == 9
    with pytest.raises(ph.PipelineError, match="multiple of the 2"):
        rounds_on(steps=5)
    with pytest.raises(ph.PipelineError, match="accumulate=2, but the trainer takes 3"):
        Rounds(ph.Loader(numbers(9).batch(1), accumulate=2), accumulate=3)
    with pytest.raises(ph.DataError, match="no batches"):
        list(Rounds(numbers(1).batch(2, drop_last=True)))


def at_step(text, step, steps):
    fields = json.loads(text) | {"step": step, "steps": steps}
    fields["check"] = digest([1, fields["round"], step, steps, fields["loader"]])[:8]
    return {"packhorse_rounds": json.dumps(fields)}


def test_a_state_at_the_very_end_of_a_round_begins_the_next():
    rounds = Rounds(numbers(3).batch(1))
    rounds.load_state_dict(at_step(*rounds.state_dict().values(), 3, 3))
    assert (rounds.round, rows_in(rounds)) == (1, [[0], [1], [2]])


def test_a_loader_s_own_state_is_taken_and_a_bad_state_moves_nothing():
    plain, rounds = loader(numbers(6).batch(1)), Rounds(numbers(6).batch(1))
    list(plain.take(2))
    rounds.load_state_dict(plain.state_dict())
    ((key, text),) = rounds.state_dict().items()
    assert rows_in(islice(rounds, 1)) == [[2]]
    for bad, message in [
        (at_step(text, -1, 6), "step must be from 0"),
        ({key: text.replace('"round":0', '"round":1')}, "checksum"),
        ({key: text[:-9]}, "damaged"),
        ({key: '{"version": 2}'}, "Upgrade"),
        (Rounds(numbers(7).batch(1)).state_dict(), "another pipeline"),
        (None, "not a Packhorse loader state"),
    ]:
        with pytest.raises(ph.StateError, match=message):
            rounds.load_state_dict(bad)
    assert (rounds.step, rows_in(islice(rounds, 1))) == (1, [[3]])


def test_a_state_of_version_1_resumes_to_the_same_rounds():
    golden = json.loads((ROOT / "tests/golden/rounds-v1.json").read_text())
    rounds = Rounds(numbers(10).shuffle(seed=3).batch(2), steps=4)
    rounds.load_state_dict(golden["state"])
    assert (rounds.round, [rows_in(rounds), rows_in(rounds)]) == (1, golden["rounds"])


@pytest.mark.parametrize("streamed", [False, True])
def test_an_evaluation_is_the_same_whole_pass_each_time(streamed):
    data = numbers(7).stream() if streamed else numbers(7)
    evaluation = Evaluation(data.shuffle().batch(2))
    whole = rows_in(evaluation)
    assert sorted(row for rows in whole for row in rows) == list(range(7))
    for early in (1, 1, 1, 2, 4):
        assert rows_in(islice(evaluation, early)) == whole[:early]
    assert rows_in(evaluation) == whole
    assert streamed or len(evaluation) == 4


def test_an_evaluation_gathers_no_filler():
    evaluation = Evaluation(documents([3]).pack(4).batch(1), rank=1, world_size=2)
    (batch,) = evaluation
    assert evaluation.gather(batch, {"ids": batch["input_ids"]})["ids"].shape == (0, 4)
    with pytest.raises(ph.PipelineError, match="takes tensors, found a float"):
        evaluation.gather(batch, 1.0)
