"""Sending any object to another process, as a small pickle and shared memory for its large arrays.

An array is copied once, into the block, and the receiver maps it. An array that is a view of a file
is not copied at all: the receiver opens the file.
"""

import contextlib
import functools
import io
import marshal
import mmap
import os
import pickle
import sys
import tempfile
import weakref
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from packhorse.util.hashing import digest_sample
from packhorse.workers import shared_memory

_LARGE_BYTES = 32 << 10
_ALIGNMENT = 64


@dataclass
class SharedPickle:
    """A pickled object whose large arrays lie in shared memory, at ``spans`` of ``block``."""

    pickled: bytes
    spans: list[tuple[int, int]] = field(default_factory=list)
    block: shared_memory.Handle | None = None

    def open(self, *, last: bool) -> Any:
        """Unpickle the object. The ``last`` process to do so frees the block.

        The object's arrays can be written to, which no other process will see.
        """
        if self.block is None:
            return pickle.loads(self.pickled)
        try:
            memory = shared_memory.attach(self.block, sum(self.spans[-1]), private=True, last=last)
        finally:
            if last or isinstance(self.block, int):
                self.release()
        buffers = [memory[start : start + size] for start, size in self.spans]
        return pickle.loads(self.pickled, buffers=buffers)

    def release(self) -> None:
        """Let go of the block."""
        block, self.block = self.block, None
        if block is not None:
            shared_memory.release(block)


def _pickle(value: Any, reopen_files: bool) -> tuple[bytes, list[memoryview]]:
    """Return a value's pickle, lambdas and all, and the large arrays that the pickle leaves out."""
    by_value: list[ModuleType] = []
    try:
        while True:
            buffers: list[memoryview] = []
            pickler = Pickler(stream := io.BytesIO(), buffers, reopen_files)
            pickler.dump(value)
            registered = cloudpickle.list_registry_pickle_by_value()
            unimportable = [name for name in pickler.modules - registered if not _importable(name)]
            if not unimportable:
                return stream.getvalue(), buffers
            for name in unimportable:
                cloudpickle.register_pickle_by_value(sys.modules[name])
                by_value.append(sys.modules[name])
    finally:
        for module in by_value:
            cloudpickle.unregister_pickle_by_value(module)


def serialize(value: Any, folder: str | None, *, reopen_files: bool = False) -> SharedPickle:
    """Return a value in the form that is sent to another process.

    With a ``folder``, the shared memory is a file in it, as systems other than Linux need.
    """
    data, buffers = _pickle(value, reopen_files)
    spans, end = [], 0
    for buffer in buffers:
        spans.append((-(-end // _ALIGNMENT) * _ALIGNMENT, buffer.nbytes))
        end = sum(spans[-1])
    pieces = [(start, buffer) for (start, _), buffer in zip(spans, buffers, strict=True)]
    block = shared_memory.create(pieces, end, folder) if pieces else None
    return SharedPickle(data, spans, block)


@functools.cache
def _importable(name: str) -> bool:
    """Return whether a new interpreter would find a module, unlike one that was loaded by path."""
    if name == "__main__" or name not in sys.modules:  # Those are sent by value in any case.
        return True
    package = name.partition(".")[0]
    for finder in sys.meta_path:
        with contextlib.suppress(Exception):
            spec = finder.find_spec(package, None)
            if spec is not None:
                origin = getattr(sys.modules.get(package), "__file__", None)
                return (
                    origin is None
                    or not spec.has_location
                    or os.path.samefile(str(spec.origin), origin)
                )
    return False


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A pickler that puts large arrays into ``buffers``, and notes the modules that it names."""

    def __init__(self, stream: io.BytesIO, buffers: list[memoryview], reopen_files: bool) -> None:
        def in_band(buffer: pickle.PickleBuffer) -> bool:
            small = buffer.raw().nbytes < _LARGE_BYTES
            if not small:
                buffers.append(buffer.raw())
            return small

        super().__init__(stream, protocol=5, buffer_callback=in_band)
        self.modules: set[str] = set()
        self._reopen_files = reopen_files
        self._torch = sys.modules.get("torch")

    def reducer_override(self, value: Any) -> Any:
        torch = self._torch
        if isinstance(value, np.ndarray):
            if self._reopen_files and (reopened := _as_view_of_file(value)) is not None:
                return reopened
        elif torch is not None and type(value) is getattr(torch, "Tensor", None):
            if value.is_cpu and value.layout == torch.strided and not value.requires_grad:
                with contextlib.suppress(TypeError, RuntimeError):  # NumPy lacks some types.
                    return _tensor, (value.numpy(),)
        elif isinstance(value, CodeType):
            # cloudpickle leaves out the file's name, which a traceback needs. Version 2 has no
            # back-references, so the same code always gives the same bytes.
            return marshal.loads, (marshal.dumps(value, 2),)
        elif isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, type | FunctionType) and isinstance(value.__module__, str):
            self.modules.add(value.__module__)
        return super().reducer_override(value)


def _tensor(array: Any) -> Any:
    import torch

    return torch.from_numpy(array)


def _as_view_of_file(array: Any) -> tuple[Any, ...] | None:
    """Return how to open an array again from the file that it maps, or None if it can't be."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    mapped = isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap)
    # A copy-on-write map may differ from its file.
    if not mapped or root.mode == "c" or not array.size or not os.path.isfile(root.filename or ""):
        return None
    offset = root.offset + array.ctypes.data - root.ctypes.data
    place = (os.fspath(root.filename), offset, array.dtype, array.shape, array.strides)
    with contextlib.suppress(OSError, TypeError, ValueError):
        if digest_sample(_view_of_file(*place)) == digest_sample(array):
            return _view_of_file, place
    return None  # Another file has taken its name.


def _view_of_file(path: str, offset: int, dtype: Any, shape: Any, strides: Any) -> Any:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), offset, strides)


class SharedBlock:
    """A large value that many items refer to, and that reaches worker processes without a copy each.

    It moves to shared memory when it is first pickled, and stays there for as long as this lives.
    """

    __slots__ = ("__weakref__", "_shared", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self._shared: tuple[Any, ...] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        if self._shared is None:
            folder = None if _by_descriptor() else tempfile.gettempdir()
            payload = serialize(self.value, folder, reopen_files=True)
            name = payload.block
            if name is not None:
                weakref.finalize(self, _release, name, os.getpid())
                name = name if isinstance(name, str) else f"/proc/{os.getpid()}/fd/{name}"
            self._shared = payload.pickled, payload.spans, name
            self.value = _attach_block(*self._shared).value
        return _attach_block, self._shared


def _by_descriptor() -> bool:
    """Return whether a worker can open this process's anonymous files.

    It can't after a change of user.
    """
    folder = f"/proc/{os.getpid()}/fd"
    return (
        not shared_memory.portable()
        and os.path.isdir(folder)
        and os.stat(folder).st_uid == os.getuid()
    )


def _release(handle: shared_memory.Handle, owner: int) -> None:
    if os.getpid() == owner:
        shared_memory.release(handle)


def _attach_block(*place: Any) -> SharedBlock:
    return SharedBlock(SharedPickle(*place).open(last=False))
