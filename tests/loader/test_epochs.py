"""Loops that are left early, peeks, and reads outside a plan never repeat rows or draws."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import documents, loader, numbers, output_of, python, rows_in, write_jsonl

import packhorse as ph


@pytest.fixture(params=["dataset", "stream"])
def batches(request):
    data = numbers(40)
    return (data.stream() if request.param == "stream" else data).shuffle(seed=0).batch(4)


@pytest.fixture
def epochs(batches):
    return [rows_in(loader(batches, epoch=epoch)) for epoch in range(4)]


def rest_after(state, batches):
    resumed = loader(batches)
    resumed.load_state_dict(state)
    return rows_in(resumed)


def peek(source):
    return next(iter(source)).rows.tolist()


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_each_loop_that_is_left_early_has_a_new_order(batches, epochs, steps):
    source, found = loader(batches), []
    for _ in range(4):
        found.append([])
        for batch in source:
            found[-1].append(batch.rows.tolist())
            if len(found[-1]) == steps:
                break
    assert found == [epoch[:steps] for epoch in epochs]
    assert rest_after(source.state_dict(), batches) == epochs[3][steps:]
    assert rows_in(source.take(1)) == [epochs[3][steps] if steps > 1 else epochs[0][0]]


def test_zip_with_a_shorter_loader_has_a_new_order_each_time(batches, epochs):
    source = loader(batches)
    found = [[batch.rows.tolist() for batch, _ in zip(source, "abc", strict=False)] for _ in "123"]
    assert found == [epoch[:3] for epoch in epochs[:3]]


def test_naming_the_epoch_after_a_break_gives_that_epoch(batches, epochs):
    source = loader(batches)
    for epoch in (0, 0, 1):
        source.set_epoch(epoch)
        assert rows_in(islice(source, 3)) == epochs[epoch][:3]


def test_data_that_never_varies_begins_again_in_the_same_epoch():
    source = loader(numbers(9).batch(2))
    list(islice(source, 2))
    assert [(batch.epoch, batch.step) for batch in source] == [(0, step) for step in range(5)]


def test_unshuffled_data_gets_new_draws_after_a_break():
    source = loader(numbers(9).map(lambda row: {"y": random.random()}).batch(1))
    assert len({batch["y"].item() for _ in range(3) for batch in islice(source, 2)}) == 6


def test_the_length_after_a_break_is_that_of_the_next_loop():
    lengths = np.random.default_rng(0).integers(1, 16, 60)
    packs = documents(lengths).shuffle(seed=0).pack(16, method="greedy").batch(1)
    counts = [len(list(loader(packs, epoch=epoch))) for epoch in range(6)]
    source, found = loader(packs), []
    for _ in counts:
        found.append(len(source))
        list(islice(source, 2))
    assert (found, len(set(counts)) > 1) == (counts, True)


def test_a_peek_changes_neither_a_state_nor_the_next_loop(batches, epochs):
    source = loader(batches)
    state = source.state_dict()
    assert peek(source) == epochs[0][0]
    assert (source.state_dict(), rows_in(source)) == (state, epochs[0])


def test_a_look_by_a_loop_of_one_batch_loses_nothing_after_a_resume(batches, epochs):
    before, source = loader(batches), loader(batches)
    list(before.take(3))
    source.load_state_dict(before.state_dict())
    for _ in source:
        break
    assert rows_in(source) == epochs[0][3:]


@pytest.mark.parametrize("look", [peek, lambda source: rows_in(islice(source, 1))])
@pytest.mark.parametrize("loop", [iter, lambda source: source.take(10)])
def test_a_peek_inside_a_loop_changes_neither_it_nor_its_states(batches, epochs, look, loop):
    source, found = loader(batches), []
    for batch in loop(source):
        found.append(batch.rows.tolist())
        if batch.step < 9:
            look(source)
            assert rest_after(source.state_dict(), batches) == epochs[0][len(found) :]
    assert (found, rows_in(source)) == (epochs[0], epochs[1])


def test_peeks_in_a_row_go_through_the_data(batches, epochs):
    source = loader(batches)
    first, second = next(iter(source)), next(iter(source))
    found = [*rows_in([first, second]), *(peek(source) for _ in range(13))]
    assert (found, rows_in(source)) == (epochs[0] + epochs[1][:5], epochs[0])


def test_an_iterator_that_began_as_a_peek_can_go_on_as_a_loop(batches, epochs):
    source = loader(batches)
    found = [next(rest := iter(source)), *islice(rest, 2)]
    assert rows_in(found) + rest_after(source.state_dict(), batches) == epochs[0]


def test_a_peek_is_no_part_of_a_dataloaders_state():
    def made():
        return ph.DataLoader(range(12), 2, shuffle=True)

    def rest(source):
        resumed = made()
        resumed.load_state_dict(source.state_dict())
        next(iter(resumed))
        return [batch.tolist() for batch in resumed]

    source, found, rests = made(), [], []
    for batch in source:
        found.append(batch.tolist())
        next(iter(source))
        for _ in source:
            break
        rests.append(rest(source))
    assert rests[:5] == [found[step:] for step in range(1, 6)]


def test_a_loader_that_is_made_again_from_the_file_is_warned_of(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"x": x} for x in range(9)])

    def epoch(**options):
        return list(ph.Loader(ph.read(path).shuffle(seed=0).batch(2), tensors="numpy", **options))

    epoch()
    epoch(epoch=1)
    with pytest.warns(ph.PackhorseWarning, match="Another Loader.*pass epoch="):
        epoch()


@pytest.mark.slow
def test_ranks_that_come_apart_by_a_break_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    code = """
        import itertools, sys, torch, torch.distributed as dist, packhorse as ph
        dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
        def train(loader):
            for batch in itertools.islice(loader, 3):
                dist.all_reduce(batch["x"].sum())
            return batch.epoch
        for before, mended in ((0, False), (2, False), (2, True)):
            loader = ph.Loader(ph.from_dict({"x": range(99)}).shuffle().batch(5), epoch=0)
            for _ in range(before):
                train(loader)
            if dist.get_rank() == 0:
                list(itertools.islice(loader, 3))
            dist.barrier()
            if mended:
                loader.set_epoch(before)
            try:
                print(">", train(loader))
            except ph.PipelineError as error:
                print(">", "call loader.set_epoch() on all ranks" in str(error))
            dist.barrier()
        dist.destroy_process_group()
    """
    torch.distributed.is_available()
    with ThreadPoolExecutor() as pool:
        found = pool.map(lambda rank: output_of(python(code, tmp_path / "group", rank)), (0, 1))
    assert [text.splitlines()[-3:] for text in found] == [["> True", "> True", "> 2"]] * 2


DRAWING = {
    "rng": lambda data: data.map(lambda row, rng: {"y": rng.random()}, random=True),
    "python": lambda data: data.map(lambda row: {"y": random.random()}),
    "torch": lambda data: data.map(lambda row: {"y": torch.rand((), dtype=torch.float64)}),
}
LOADERS = {
    "ours": lambda data: ph.DataLoader(data, 4),
    "our workers": lambda data: ph.DataLoader(data, 4, num_workers=2, persistent_workers=True),
    "torch": lambda data: torch.utils.data.DataLoader(data, 4),
    "torch's workers": lambda data: torch.utils.data.DataLoader(
        data, 4, num_workers=2, persistent_workers=True, multiprocessing_context="fork"
    ),
}


def three_epochs(kind, data, name):
    torch.manual_seed(0)
    source = LOADERS[kind](data)
    return [[value for batch in source for value in batch[name].tolist()] for _ in range(3)]


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("drawing", DRAWING)
@pytest.mark.processes
def test_a_random_map_draws_anew_in_any_dataloader_and_again_under_one_seed(kind, drawing):
    data = torch.utils.data.ConcatDataset([DRAWING[drawing](numbers(6))] * 2)
    found = three_epochs(kind, data, "y")
    assert len({value for epoch in found for value in epoch}) == 36
    assert found == three_epochs(kind, data, "y")


def test_each_read_draws_anew_without_torch_too():
    data = DRAWING["rng"](numbers(3))
    found = [data[0]["y"], data[0]["y"], *data["y"], *(row["y"] for row in [*data, *data])]
    found += [row["y"] for rows in [DRAWING["rng"](numbers(3).stream())] * 2 for row in rows]
    assert len(set(found)) == 17


def test_random_patches_draw_anew_and_a_scan_is_not_loaded_for_each():
    loads = []

    def load(name):
        loads.append(name)
        return np.arange(30**3, dtype=np.float32).reshape(30, 30, 30)

    patches = ph.volumes(["a"], load=load, shapes=[(30, 30, 30)]).patches(2, count=4)
    loads.clear()
    found = three_epochs("torch", patches, "corner")
    assert (len({tuple(corner) for epoch in found for corner in epoch}), loads) == (12, ["a"])
    assert found == three_epochs("torch", patches, "corner")
    row = patches[0]
    assert row["image"][0, 0, 0, 0] == np.dot(row["corner"], [900, 30, 1])


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.processes
def test_a_stream_gives_each_row_once_in_a_new_order_in_any_dataloader(kind):
    stream = ph.from_generator(lambda: ({"x": x} for x in range(30))).shuffle(seed=0)
    found = three_epochs(kind, stream, "x")
    assert [sorted(epoch) for epoch in found] == [list(range(30))] * 3
    assert len(set(map(tuple, found))) == 3
    assert found == three_epochs(kind, stream, "x")


def test_a_stream_in_a_dataloader_is_refused_on_several_ranks(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    stream = numbers(4).stream()
    with pytest.raises(ph.PipelineError, match=r"ph.Loader\(stream.batch\(size\)\)"):
        list(torch.utils.data.DataLoader(stream))
    assert rows_in(loader(stream.batch(2))) == [[2, 3]]
