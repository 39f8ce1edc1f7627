"""Moving batches to a device: on CUDA through pinned memory and a side stream, one batch ahead."""

import copy
import gc
from collections import UserDict
from collections.abc import Generator, Iterator
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

from packhorse.collate.base import Collated
from packhorse.collate.batch import map_leaves
from packhorse.errors import PipelineError, require
from packhorse.loader.tasks import Task
from packhorse.messages import printable, show

_Step: TypeAlias = tuple[Task, Collated, Any]
"""A task, what was made for it, and the values to move."""


class Mover:
    """The plain way to move batches, which is all that devices other than CUDA get."""

    def __init__(self, torch: Any, device: Any) -> None:
        self._torch = torch
        self.device = device

    def _on_tensors(self, function: Any, values: Any) -> Any:
        """Apply a function to each tensor of a batch. Other objects with ``to`` move themselves."""

        def visit(leaf: Any) -> Any:
            if isinstance(leaf, self._torch.Tensor):
                return function(leaf)
            if isinstance(leaf, UserDict):  # Such as a BatchEncoding from a collate function.
                moved = copy.copy(leaf)
                moved.data = map_leaves(visit, leaf.data)
                return moved
            return leaf.to(self.device) if callable(getattr(leaf, "to", None)) else leaf

        return map_leaves(visit, values)

    def move(self, values: Any) -> Any:
        """Return the values on the device, ready to use."""
        return self._on_tensors(lambda tensor: tensor.to(self.device), values)

    def stream(self, made: Iterator[_Step]) -> Generator[_Step, None, None]:
        """Yield each task and what was made for it, with its values on the device."""
        for task, collated, values in made:
            yield task, collated, self.move(values)


class CudaMover(Mover):
    """A mover that copies the next batch to the GPU while the model works on this one."""

    def stream(self, made: Iterator[_Step]) -> Generator[_Step, None, None]:
        side = self._torch.cuda.Stream(self.device)
        ahead = None
        while (ahead := ahead or self._stage(made, side)) is not None:
            task, collated, values, copied = ahead
            failure = None
            try:
                # The next epoch may begin by opening scans, and may never be asked for.
                ahead = None if task.last else self._stage(made, side)
            except Exception as error:  # It belongs to the next step.
                failure = error
            current = self._torch.cuda.current_stream(self.device)
            current.wait_event(copied)
            # The memory came from the side stream, and must not go back before the model is done.
            for tensor in self._within(values):
                tensor.record_stream(current)
            yield task, collated, values
            if failure is not None:
                raise failure

    def _within(self, value: Any, depth: int = 8) -> Iterator[Any]:
        """Yield the tensors on the device in a batch, also those of objects that moved themselves."""
        if isinstance(value, self._torch.Tensor):
            yield from [] if value.is_cpu else [value]
        elif depth and not isinstance(value, type | ModuleType | FunctionType):
            for part in gc.get_referents(value):
                yield from self._within(part, depth - 1)

    def _stage(self, made: Iterator[_Step], side: Any) -> tuple[Any, ...] | None:
        """Begin to copy the next batch, and return it with the event that ends the copy."""

        def send(tensor: Any) -> Any:
            pinned = tensor.pin_memory() if tensor.is_cpu else tensor
            return pinned.to(self.device, non_blocking=True)

        for task, collated, values in made:
            with self._torch.cuda.stream(side):
                return task, collated, self._on_tensors(send, values), side.record_event()
        return None


def mover_for(device: Any) -> Mover:
    """Return the mover for a device, which must exist."""
    torch = require("torch", "device=")
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise PipelineError(
            f"device must name a device, found {show(device)}: {printable(error)}"
        ) from None
    if device.type != "cuda":
        return Mover(torch, device)
    if not torch.cuda.is_available():
        raise PipelineError(
            f"device is {device}, but this PyTorch sees no CUDA device. Leave out device=."
        )
    return CudaMover(torch, device)
