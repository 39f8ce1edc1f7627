import collections
import contextlib
import types

import pytest
from helpers import documents, numbers

import packhorse as ph
from packhorse.loader.device import CudaMover


def test_a_batch_arrives_on_the_device_with_its_lengths_on_the_cpu():
    source = ph.Loader(documents([2, 3]).pack(4).batch(1), device="meta")
    for batch in (source[0], *source):
        assert (batch["labels"].device.type, batch.lengths.device.type) == ("meta", "cpu")


@pytest.mark.parametrize("options", [{"device": "abacus"}, {"device": "cpu", "tensors": "numpy"}])
def test_a_device_that_makes_no_sense_is_refused(options):
    with pytest.raises(ph.PipelineError, match="device"):
        ph.Loader(numbers(2), **options)


class Moving:
    """Moves itself, as the batches of graph libraries do."""

    def __init__(self, x):
        self.x = x

    def to(self, device):
        return Moving(self.x.pin_memory().to(device, True))

    def __getitem__(self, name):
        return self.x


@pytest.mark.parametrize("kind", [dict, collections.UserDict, Moving])
def test_on_cuda_the_next_copy_starts_first_and_an_error_waits_for_its_step(kind):
    """Against a stand-in for torch.cuda, which records the calls."""
    calls = []

    class Tensor:
        def __init__(self, number, is_cpu=True):
            self.number, self.is_cpu = number, is_cpu

        def pin_memory(self):
            return calls.append(f"pin {self.number}") or self

        def to(self, device, non_blocking):
            return calls.append(f"copy {self.number} {non_blocking}") or Tensor(self.number, False)

        def record_stream(self, stream):
            calls.append(f"record {self.number}")

    cuda = types.SimpleNamespace(
        Stream=lambda device: types.SimpleNamespace(record_event=lambda: calls[-1]),
        stream=contextlib.nullcontext,
        current_stream=lambda device: types.SimpleNamespace(
            wait_event=lambda e: calls.append(f"wait for {e}")
        ),
    )

    def made():
        task = types.SimpleNamespace(last=False)
        yield from ((task, None, kind(x=Tensor(number))) for number in range(2))
        raise KeyError

    stream = CudaMover(types.SimpleNamespace(Tensor=Tensor, cuda=cuda), "cuda").stream(made())
    next(stream)
    assert calls == [
        "pin 0",
        "copy 0 True",
        "pin 1",
        "copy 1 True",
        "wait for copy 0 True",
        "record 0",
    ]
    assert next(stream)[2]["x"].number == 1
    with pytest.raises(KeyError):
        next(stream)
