"""TRL's trainers, with a pipeline or a Loader as their ``train_dataset`` or ``eval_dataset``.

Each takes TRL's own arguments and computes TRL's own loss. ``base.py`` has what they share.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from packhorse.integrations.trl.dpo import DPOTrainer
    from packhorse.integrations.trl.grpo import GRPOTrainer
    from packhorse.integrations.trl.kto import KTOTrainer
    from packhorse.integrations.trl.reward import RewardTrainer
    from packhorse.integrations.trl.sft import SFTTrainer

__all__ = ["DPOTrainer", "GRPOTrainer", "KTOTrainer", "RewardTrainer", "SFTTrainer"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Each of TRL's trainers takes long to import.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = name.removesuffix("Trainer").lower()
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
