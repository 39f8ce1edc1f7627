"""Fuzzing and a soak, which take too long for the tests. See docs/development/faults.md."""

import importlib

_STATES = ("state", "stream", "dataloader", "rounds")
_FILES = ("store", "megatron", "llmc", "mds", "tar", "saved", "tar_index", "offsets_index")
_DATASETS = ("decathlon", "dicom_tree", "dicom_image", "speech", "coco", "yolo", "conll")
_DATASETS += ("intensity", "cached_scans", "joined", "cleaned")
TARGETS = (*_STATES, *_FILES, "pieces", "fitted", *_DATASETS)


def target(name, folder):
    """A generator function: from a fuzzer's choices, it yields what it has damaged and then reads it.

    It works in ``folder``, and ``PACKHORSE_CACHE`` must be the folder ``cache`` in that.
    """
    module = "states" if name in _STATES else "datasets" if name in _DATASETS else "files"
    return getattr(importlib.import_module(f"faults.{module}"), name)(folder)
