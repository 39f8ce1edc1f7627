"""Packhorse turns files into PyTorch batches: planned first, then read, and exact on any ranks."""

import importlib
from typing import TYPE_CHECKING, Any

from packhorse.errors import (
    ContractError,
    DataError,
    MissingExtraError,
    NoLengthError,
    OutOfRangeError,
    PackhorseError,
    PackhorseWarning,
    PipelineError,
    RemoteError,
    StateError,
    StoreError,
    TokenizerError,
    WorkerError,
)

if TYPE_CHECKING:
    from packhorse import testing
    from packhorse.api.assembly import Assembler
    from packhorse.api.concat import concat
    from packhorse.api.dataset import Dataset, Stream
    from packhorse.api.dicom_series import dicom_series
    from packhorse.api.inputs import (
        from_dataset,
        from_dict,
        from_generator,
        from_tokens,
        read,
        stream,
    )
    from packhorse.api.mix import mix
    from packhorse.api.predictions import Predictions
    from packhorse.api.volumes import volumes
    from packhorse.auditing.audit import audit
    from packhorse.auditing.findings import Audit, Finding
    from packhorse.auditing.loader_audit import audit_loader
    from packhorse.collate.batch import Batch
    from packhorse.collate.masked_mean import masked_mean
    from packhorse.collate.packs import PackedBatch
    from packhorse.fitted.classes import Classes, class_weights
    from packhorse.fitted.intensity import Intensity
    from packhorse.fitted.standardizer import Standardizer
    from packhorse.fitted.vocab import Vocab
    from packhorse.integrations.dataloader import DataLoader as DataLoader
    from packhorse.loader.loader import Loader
    from packhorse.loader.stats import Stats
    from packhorse.plan.mix import SourceTotal
    from packhorse.plan.packers import pack_lengths
    from packhorse.plan.windows import window_count
    from packhorse.preparing import prepare
    from packhorse.reporting.padding import Padding, padding
    from packhorse.reporting.report import Report, report
    from packhorse.scans.assembly import Assembled
    from packhorse.streams.mixture_plan import MixturePlan
    from packhorse.text.normalize import normalize

__version__ = "0.1.0"

# DataLoader is not listed, as it needs torch and `import *` must not.
__all__ = [
    "Assembled",
    "Assembler",
    "Audit",
    "Batch",
    "Classes",
    "ContractError",
    "DataError",
    "Dataset",
    "Finding",
    "Intensity",
    "Loader",
    "MissingExtraError",
    "MixturePlan",
    "NoLengthError",
    "OutOfRangeError",
    "PackedBatch",
    "PackhorseError",
    "PackhorseWarning",
    "Padding",
    "PipelineError",
    "Predictions",
    "RemoteError",
    "Report",
    "SourceTotal",
    "Standardizer",
    "StateError",
    "Stats",
    "StoreError",
    "Stream",
    "TokenizerError",
    "Vocab",
    "WorkerError",
    "audit",
    "audit_loader",
    "class_weights",
    "concat",
    "dicom_series",
    "from_dataset",
    "from_dict",
    "from_generator",
    "from_tokens",
    "masked_mean",
    "mix",
    "normalize",
    "pack_lengths",
    "padding",
    "prepare",
    "read",
    "report",
    "stream",
    "testing",
    "volumes",
    "window_count",
]

# A name is imported at its first use, so that a worker process loads only what it runs.
_HOMES = {
    "Assembled": "scans.assembly",
    "Assembler": "api.assembly",
    "Audit": "auditing.findings",
    "Batch": "collate.batch",
    "Classes": "fitted.classes",
    "DataLoader": "integrations.dataloader",
    "Dataset": "api.dataset",
    "Finding": "auditing.findings",
    "Loader": "loader.loader",
    "MixturePlan": "streams.mixture_plan",
    "PackedBatch": "collate.packs",
    "Padding": "reporting.padding",
    "Predictions": "api.predictions",
    "Report": "reporting.report",
    "SourceTotal": "plan.mix",
    "Intensity": "fitted.intensity",
    "Standardizer": "fitted.standardizer",
    "Stats": "loader.stats",
    "Stream": "api.dataset",
    "Vocab": "fitted.vocab",
    "audit": "auditing.audit",
    "audit_loader": "auditing.loader_audit",
    "class_weights": "fitted.classes",
    "concat": "api.concat",
    "from_dataset": "api.inputs",
    "dicom_series": "api.dicom_series",
    "from_dict": "api.inputs",
    "from_generator": "api.inputs",
    "from_tokens": "api.inputs",
    "masked_mean": "collate.masked_mean",
    "mix": "api.mix",
    "normalize": "text.normalize",
    "pack_lengths": "plan.packers",
    "padding": "reporting.padding",
    "prepare": "preparing",
    "read": "api.inputs",
    "report": "reporting.report",
    "stream": "api.inputs",
    "volumes": "api.volumes",
    "window_count": "plan.windows",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        from packhorse.util.collector import no_collections

        if name == "testing":
            return importlib.import_module("packhorse.testing")
        if name not in _HOMES:
            raise AttributeError(f"module 'packhorse' has no attribute {name!r}")
        with no_collections():
            globals()[name] = getattr(importlib.import_module(f"packhorse.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, *_HOMES})
