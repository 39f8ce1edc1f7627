import json

import numpy as np
import pytest
import torch
from helpers import documents, loader, numbers, output_of, python, rows_in

import packhorse as ph


def test_a_new_process_resumes_at_every_step_of_three_epochs(tmp_path):
    source = loader(numbers(10).shuffle(seed=4).batch(3))
    states, given = [source.state_dict()], []
    for _ in range(3):
        for batch in source:
            given.append(batch.rows.tolist())
            states.append(source.state_dict())
    code = """
        import json, sys, numpy as np, packhorse as ph
        for step, state in enumerate(json.loads(sys.argv[1])):
            data = ph.from_dict({"x": np.arange(10)})
            loader = ph.Loader(data.shuffle(seed=4).batch(3), tensors="numpy")
            loader.load_state_dict(state)
            print([batch.rows.tolist() for batch in loader.take(12 - step)])
    """
    lines = output_of(python(code, json.dumps(states))).splitlines()
    assert list(map(json.loads, lines)) == [given[step:] for step in range(13)]


def test_a_state_is_one_short_string_that_torch_loads_safely(tmp_path):
    source = loader(documents(range(50)).shuffle(seed=2**64 - 1).pack(64).batch(2))
    list(source.take(3))
    torch.save(source.state_dict(), tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt", weights_only=True)
    assert list(state) == ["packhorse"]
    assert len(state["packhorse"]) < 2000
    other = loader(documents(range(50)).shuffle(seed=2**64 - 1).pack(64).batch(2))
    other.load_state_dict(state)
    assert other.state_dict() == state


def test_a_state_loads_under_another_batch_size():
    rows = numbers(20).shuffle(seed=0)
    before, after = loader(rows.batch(3)), loader(rows.batch(8))
    given = rows_in(before.take(2))
    after.load_state_dict(before.state_dict())
    given += rows_in(after)
    assert list(map(len, given)) == [3, 3, 8, 6]
    assert np.concatenate(given).tolist() == rows["x"].tolist()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (documents([5, 4, 3]).shuffle(seed=0).pack(8), "the data differs"),
        (documents([3, 4, 5]).select([0, 2, 1]).shuffle(seed=0).pack(8), "the data differs"),
        (documents([3, 4]).shuffle(seed=0).pack(8), "rows was 3 and is now 2"),
        (documents([3, 4, 5]).shuffle(seed=1).pack(8), ": seed was 0 and is now 1\\. "),
        (documents([3, 4, 5]).pack(8), 'order was "shuffle" and is now "none"'),
        (documents([3, 4, 5]).shuffle(seed=0).pack(9), "pack length was 8 and is now 9"),
        (documents([3, 4, 5]).shuffle(seed=0).pack(8, window=2), "planning window was 65536"),
    ],
    ids=range(7),
)
def test_a_state_of_another_pipeline_names_what_differs(other, message):
    state = loader(documents([3, 4, 5]).shuffle(seed=0).pack(8).batch(1)).state_dict()
    with pytest.raises(ph.StateError, match=message):
        loader(other.batch(1)).load_state_dict(state)


def test_a_foreign_newer_or_damaged_state_is_refused_and_moves_nothing():
    source = loader(numbers(9).batch(2))
    list(source.take(2))
    text = source.state_dict()["packhorse"]
    for state, message in [
        ({"_index_sampler_state": 3}, "not a Packhorse loader state"),
        (text, "not a Packhorse loader state"),
        (None, "not a Packhorse loader state"),
        ({"packhorse": '{"version": 3, "cursor": []}'}, "newer Packhorse"),
        ({"packhorse": text.replace('"planner":1', '"planner":2')}, "newer Packhorse"),
        ({"packhorse": text[:-9]}, "damaged"),
        ({"packhorse": text.replace('"offset":4', '"offset":5')}, "damaged"),
        ({"packhorse": "[" * 100_000}, "damaged"),
    ]:
        with pytest.raises(ph.StateError, match=message):
            source.load_state_dict(state)
    assert source.state_dict() == {"packhorse": text}
