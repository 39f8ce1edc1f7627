"""Adapters that fit Packhorse into trainers, and its stand-in for torch's DataLoader.

Read ``rounds.py`` and ``evaluation.py`` first: ``transformers``, ``accelerate`` and ``lightning``
here are thin adapters over their two classes. ``dataloader.py`` is ``ph.DataLoader``.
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
