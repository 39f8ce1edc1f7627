"""The private parts of torch are where Packhorse looks for them, and do what it expects."""

import dataclasses

import pytest
import torch
from helpers import numbers

import packhorse as ph
from packhorse.workers import torch_internals


def test_a_worker_has_torchs_own_info_and_stacks_outside_shared_memory():
    def collate(rows):
        info = torch.utils.data.get_worker_info()
        missing = [each.name for each in dataclasses.fields(theirs) if not hasattr(info, each.name)]
        return info.id, missing, torch.utils.data.default_collate([torch.ones(2)]).is_shared()

    theirs = torch.utils.data._utils.worker.WorkerInfo
    assert list(ph.DataLoader(range(1), num_workers=1, collate_fn=collate)) == [(0, [], False)]


def test_every_part_of_a_batch_is_pinned():
    class Part:
        def pin_memory(self):
            return "pinned"

    batch = torch.utils.data.default_convert({"x": [Part()]})
    assert torch_internals.pinned(batch) == {"x": ["pinned"]}


def test_a_loaders_persistent_workers_are_found_ended_and_not_copied():
    loader = torch.utils.data.DataLoader(numbers(2), num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    assert torch_internals.persistent_iterator(loader) is iterator
    twin = torch_internals.copy_loader(loader, batch_sampler=[[1]], num_workers=0)
    assert [batch["x"].tolist() for batch in twin] == [[1]]
    torch_internals.end_workers(iterator)
    assert [worker.is_alive() for worker in iterator._workers] == [False]


def test_a_change_in_place_is_counted():
    tensor = torch.zeros(2, dtype=torch.bfloat16)
    before = torch_internals.times_changed(tensor)
    tensor[1:] += 1
    assert torch_internals.times_changed(tensor) > before


@pytest.mark.slow
def test_the_model_within_a_compiled_one_is_found():
    model = torch.nn.Linear(1, 1)
    assert torch_internals.uncompiled(torch.compile(model, backend="eager")) is model
    assert torch_internals.uncompiled(model) is model
