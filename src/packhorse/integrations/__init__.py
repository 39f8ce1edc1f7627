"""Packhorse in the shape of other libraries.

``transformers``, ``accelerate`` and ``lightning`` here are thin adapters over these two classes.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from packhorse.integrations.evaluation import Evaluation
    from packhorse.integrations.rounds import Rounds

__all__ = ["Evaluation", "Rounds"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # A worker process imports this package for its job, and needs no Loader.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{name.lower()}"), name)
