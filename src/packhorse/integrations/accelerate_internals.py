"""The private parts of Accelerate that Packhorse uses.

An Accelerator does not list what it has prepared, and it knows the last batch of a loop only from
a DataLoader that it has wrapped itself, which would shard a pipeline's batches a second time.

If a release renames one of these, the adapters raise AttributeError. Two fail silently: ranks that
share a model under DeepSpeed would get different batches, and ranks that train after an evaluation
would each train alone.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

_PREPARED = "_is_accelerate_prepared"


def prepared_models(accelerator: Any) -> list[Any]:
    """Return the models that have been through ``accelerator.prepare``."""
    return list(accelerator._models)


def prepared_schedulers(accelerator: Any) -> list[Any]:
    """Return the learning-rate schedulers that have been through ``accelerator.prepare``."""
    return list(accelerator._schedulers)


def is_prepared(model: Any) -> bool:
    """Return whether Accelerate has marked a model as prepared."""
    return hasattr(model, _PREPARED)


def forget_prepared(model: Any) -> None:
    """Remove a model's mark of being prepared, so that Accelerate wraps it for training."""
    vars(model).pop(_PREPARED, None)


def deepspeed_tensor_parallel(accelerator: Any) -> int | None:
    """Return how many ranks share a model under DeepSpeed's tensor parallelism, or None."""
    mesh = getattr(accelerator.state, "ds_device_mesh", None)
    return mesh["tp"].size() if mesh is not None and "tp" in mesh.mesh_dim_names else None


@contextlib.contextmanager
def as_active_dataloader(accelerator: Any, batches: Any) -> Iterator[None]:
    """Have Accelerate read ``end_of_dataloader`` and ``remainder`` from ``batches`` meanwhile."""
    accelerator.gradient_state._add_dataloader(batches)
    try:
        yield
    finally:
        accelerator.gradient_state._remove_dataloader(batches)
