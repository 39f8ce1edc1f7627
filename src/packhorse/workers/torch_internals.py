"""The private parts of PyTorch that Packhorse uses. Importing this does not import torch.

PyTorch has no public way to set what ``get_worker_info()`` returns, to keep a worker's batches out
of /dev/shm, to pin a nested batch, to end a DataLoader's workers, to reach the process group's
store, to count a tensor's changes, or to find the model inside a compiled one.

If a release renames one of these, most of the functions raise. Three fail silently: datasets would
not know their worker, an audit would leave workers running, and a compiled model would be checked
as a plain one.
"""

import copy
import sys
from typing import Any

_UTILS = "torch.utils.data._utils"


class WorkerInfo:
    """The value of ``get_worker_info()``, which notes whether anything has asked for its worker."""

    rng, worker_method = None, "multiprocessing"

    def __init__(self, number: int, num_workers: int, dataset: Any) -> None:
        self.identified, self.seed, self.num_workers = False, 0, num_workers
        self.number, self._dataset = number, dataset

    @property
    def id(self) -> int:
        """The number of this worker."""
        self.identified = True
        return self.number

    @property
    def dataset(self) -> Any:
        """This worker's copy of the dataset."""
        # A worker_init_fn is given the id, and reaches the dataset through this.
        self.identified = True
        return self._dataset

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.number}, num_workers={self.num_workers}, seed={self.seed})"


def become_worker(info: WorkerInfo) -> None:
    """Make torch take this process for a DataLoader's worker, though one that avoids /dev/shm."""
    vars(sys.modules[f"{_UTILS}.worker"])["_worker_info"] = info
    table, tensor = collate_functions(), sys.modules["torch"].Tensor
    if table[tensor] is sys.modules[f"{_UTILS}.collate"].collate_tensor_fn:
        table[tensor] = _stack_privately


def _stack_privately(batch: list[Any], **_: Any) -> Any:
    """Stack tensors as torch does outside a worker. Within one it would put them in /dev/shm."""
    worker: Any = sys.modules[f"{_UTILS}.worker"]
    info, worker._worker_info = worker._worker_info, None
    try:
        return sys.modules[f"{_UTILS}.collate"].collate_tensor_fn(batch)
    finally:
        worker._worker_info = info


def collate_functions() -> Any:
    """Return the dict in which ``default_collate`` looks up the function for each type."""
    return sys.modules[f"{_UTILS}.collate"].default_collate_fn_map


def pinned(batch: Any) -> Any:
    """Copy a batch of any structure to pinned memory, as torch's DataLoader does."""
    return sys.modules[f"{_UTILS}.pin_memory"].pin_memory(batch)


def copy_loader(loader: Any, **attributes: Any) -> Any:
    """Copy a DataLoader without its workers, and set attributes, even those that torch locks."""
    twin = copy.copy(loader)
    vars(twin).update(attributes, _iterator=None)
    return twin


def persistent_iterator(loader: Any) -> Any:
    """Return the iterator in which a DataLoader keeps its persistent workers, or None."""
    return getattr(loader, "_iterator", None)


def end_workers(iterator: Any) -> None:
    """End the worker processes of a DataLoader's iterator. Any other object is left alone."""
    if callable(end := getattr(iterator, "_shutdown_workers", None)):
        end()


def default_store() -> Any:
    """Return the key-value store through which the ranks of the process group found each other."""
    return sys.modules["torch.distributed"].distributed_c10d._get_default_store()


def times_changed(tensor: Any) -> int:
    """Return a count that goes up whenever torch changes a tensor in place."""
    return int(tensor._version)


def uncompiled(module: Any) -> Any:
    """Return the model that ``torch.compile`` has wrapped, or the module if it is no wrapper."""
    return getattr(module, "_modules", {}).get("_orig_mod", module)
