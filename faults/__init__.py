"""Fuzzing and a soak, which take too long for the tests. See docs/development/faults.md."""

import importlib

_STATES = ("state", "stream", "dataloader", "rounds")
_FILES = ("store", "megatron", "llmc", "mds", "tar", "saved", "tar_index", "offsets_index")
TARGETS = (*_STATES, *_FILES, "pieces", "fitted")


def target(name, folder):
    """A generator function: from a fuzzer's choices, it yields what it has damaged and then reads it.

    It works in ``folder``, and ``PACKHORSE_CACHE`` must be the folder ``cache`` in that.
    """
    module = importlib.import_module("faults.states" if name in _STATES else "faults.files")
    return getattr(module, name)(folder)
