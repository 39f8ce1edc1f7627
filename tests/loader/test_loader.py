import json
import subprocess
import sys
from itertools import islice

import pytest
import torch
from helpers import documents, loader, numbers, output_of, python, rows_in

import packhorse as ph


@pytest.fixture
def batches():
    return numbers(20).shuffle(seed=0).batch(3)


@pytest.fixture
def epochs(batches):
    reference = loader(batches)
    return [rows_in(reference) for _ in range(3)]


def test_each_loop_is_a_new_epoch_in_a_new_order(batches, epochs):
    assert epochs[0] != epochs[1] != epochs[2]
    assert rows_in(loader(batches, epoch=2)) == epochs[2]
    source = loader(batches)
    source.set_epoch(1)
    assert [(batch.epoch, batch.step) for batch in source] == [(1, step) for step in range(7)]


@pytest.mark.parametrize("size", [3, 20])
def test_the_last_batch_moves_the_epoch_without_the_loop_ending(size):
    source = loader(numbers(20).shuffle(seed=0).batch(size))
    for epoch in range(3):
        assert {batch.epoch for batch in islice(source, len(source))} == {epoch}
        assert source.epoch == epoch + 1


def test_an_iterator_takes_its_position_at_its_first_next(batches, epochs):
    source = loader(batches)
    iter(source)
    iterator = iter(source)
    source.set_epoch(2)
    assert rows_in(iterator) == epochs[2]


def test_take_goes_on_across_epochs(batches, epochs):
    source = loader(batches)
    taken = [*source.take(1), *source.take(0), *source.take(9), *source.take(11)]
    assert rows_in(taken) == [*epochs[0], *epochs[1], *epochs[2]]
    assert (source.epoch, source.step) == (3, 0)


def test_take_goes_on_from_a_loop_that_was_left(batches, epochs):
    source = loader(batches)
    list(islice(source, 2))
    assert rows_in(source.take(2)) == epochs[0][2:4]


@pytest.mark.parametrize("step", [0, 3, 6])
def test_a_peek_loses_nothing(batches, epochs, step):
    for rest in (list, lambda source: source.take(7 - step)):
        source = loader(batches)
        source.seek(step)
        assert next(iter(source)).step == step
        assert rows_in(rest(source)) == epochs[0][step:]


def test_a_loaded_position_stays_the_start_until_the_epoch_changes(batches, epochs):
    before, after = loader(batches), loader(batches)
    list(before.take(10))
    after.load_state_dict(before.state_dict())
    after.set_epoch(1)
    assert (len(after), after.step) == (7, 3)
    assert (rows_in(after), rows_in(after)) == (epochs[1][3:], epochs[2])


def test_any_step_can_be_looked_at_without_moving(batches, epochs):
    source = loader(batches)
    assert rows_in([source[4], source[-1], source[0]]) == [epochs[0][n] for n in (4, 6, 0)]
    assert rows_in(source) == epochs[0]
    with pytest.raises(IndexError, match="no step 7: epoch 1 has 7 steps"):
        source[7]
    source.seek(7)
    assert source.epoch == 2


def test_moving_the_loader_within_a_loop_is_an_error(batches):
    source = loader(batches)
    iterator = iter(source)
    next(iterator)
    source.seek(4)
    with pytest.raises(ph.PipelineError, match="middle of this loop"):
        next(iterator)


def test_a_new_loader_for_each_shuffled_epoch_warns_once(batches):
    def repeat(batches):
        for _ in range(5):
            list(ph.Loader(batches, tensors="numpy"))

    with pytest.warns(ph.PackhorseWarning, match="Another Loader") as caught:
        repeat(batches)
    assert len(caught) == 1
    repeat(numbers(20).batch(3))  # Any warning fails a test.


def test_loaders_for_other_ranks_subsets_or_epochs_are_no_replay():
    data = numbers(20).shuffle(seed=0)
    loaders = [ph.Loader(data.batch(2), rank=rank, world_size=2) for rank in range(2)]
    loaders += [ph.Loader(subset.batch(2)) for subset in (data.take(10), data.skip(10))]
    loaders += [ph.Loader(data.batch(4), epoch=epoch) for epoch in range(2)]
    assert [len(list(each)) for each in loaders] == [5] * 6


def test_unbatched_rows_have_epochs_and_resume():
    data = ph.from_dict({"name": list("abcde")}).shuffle(seed=0)
    assert list(ph.Loader(data)) == list(data)
    ph.testing.check_pipeline(data)
    assert ph.Loader(documents([2, 1]).pack(4))[0]["input_ids"].tolist() == [1, 2, 3, 0]


def test_an_epoch_with_no_batches_is_never_silent_or_endless():
    source = loader(numbers(3).batch(4, drop_last=True))
    with pytest.warns(ph.PackhorseWarning, match="drop_last=True"):
        assert (len(source), list(source)) == (0, [])
    assert source.stats().dropped_rows == 3
    with pytest.raises(ph.DataError, match="no batches"):
        list(source.take(1))


def test_what_drop_last_leaves_out_is_counted():
    source = loader(documents([4] * 7).pack(4).batch(2, drop_last=True), rank=0, world_size=2)
    list(source)
    assert (source.stats().dropped_rows, source.stats().dropped_tokens) == (3, 12)


def test_the_rank_is_found_late_from_the_environment(monkeypatch):
    source = loader(numbers(8).batch(2))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ph.PipelineError, match="rank among them is not known"):
        len(source)
    monkeypatch.setenv("RANK", "1")
    assert rows_in(source) == [[2, 3], [6, 7]]
    assert len(loader(numbers(8).batch(2), world_size=1)) == 4


@pytest.mark.skipif(not torch.distributed.is_gloo_available(), reason="needs gloo")
@pytest.mark.slow
def test_real_ranks_take_level_steps_with_an_all_reduce_in_each(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    code = """
        import sys, torch, torch.distributed as dist, packhorse as ph
        loader = ph.Loader(ph.from_dict({"x": range(23)}).shuffle(seed=0).batch(5))
        dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
        total = 0
        for batch in loader:
            dist.all_reduce(step := batch["x"].sum())
            total += int(step)
        print(total)
        dist.destroy_process_group()
    """
    started = [
        subprocess.Popen(python(code, tmp_path / "group", rank), stdout=subprocess.PIPE)
        for rank in (0, 1)
    ]
    assert [int(process.communicate(timeout=120)[0].split()[-1]) for process in started] == [
        253,
        253,
    ]


def test_importing_loads_neither_torch_nor_numba_and_torch_is_optional():
    code = """
        import json, sys
        import packhorse as ph
        names = [getattr(ph, name) for name in ph.__all__]
        loaded = [name for name in ("torch", "numba", "hypothesis") if name in sys.modules]
        sys.modules["torch"] = None
        batches = ph.from_tokens([1, 2]).pack(2).batch(1)
        try:
            ph.Loader(batches)
        except ph.MissingExtraError as error:
            print(json.dumps([loaded, str(error), len(list(ph.Loader(batches, tensors="numpy")))]))
    """
    assert json.loads(output_of(python(code))) == [
        [],
        "A Loader needs torch, which is not installed. "
        'Run `pip install torch`, or pass tensors="numpy".',
        1,
    ]


@pytest.mark.parametrize(
    "options",
    [
        {"rank": 2, "world_size": 2},
        {"world_size": 0},
        {"accumulate": 0},
        {"epoch": -1},
        {"tensors": "jax"},
    ],
)
def test_bad_options_are_refused(batches, options):
    with pytest.raises(ph.PipelineError, match=f"{next(iter(options))} must be"):
        ph.Loader(batches, **options)
