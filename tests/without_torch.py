"""A plugin, `-p without_torch`, for where PyTorch is not installed: tests that reach for it skip.

A test module's `import torch` gets a stand-in, so that its other tests still run. The library and
its dependencies see the truth.
"""

import builtins
import importlib.util
from pathlib import Path

import pytest

TESTS = str(Path(__file__).parent)
REASON = "it needs torch"


class Absent:
    def __getattr__(self, name):
        if name.startswith(("_", "pytest")):  # Collection asks such things of every global.
            raise AttributeError(name)
        pytest.skip(REASON, allow_module_level=True)


def pytest_configure():
    assert importlib.util.find_spec("torch") is None, "this run is to show that torch is not needed"
    real = builtins.__import__

    def importing(name, globals=None, locals=None, fromlist=(), level=0):
        ours = str((globals or {}).get("__file__")).startswith(TESTS)
        if ours and name.partition(".")[0] == "torch":
            return Absent()
        return real(name, globals, locals, fromlist, level)

    builtins.__import__ = importing


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Only the library's own refusal counts. A bare ImportError from it is a fault."""
    from packhorse import MissingExtraError

    try:
        return (yield)
    except MissingExtraError as error:
        if "needs torch" not in str(error):
            raise
        pytest.skip(REASON)
