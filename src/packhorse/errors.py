"""Errors and warnings. A message gives the place, the rule, the value and the way out."""

import importlib
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType, ModuleType

from packhorse.messages import redacted

_DISTRIBUTIONS = {"nrrd": "pynrrd"}


class PackhorseError(Exception):
    """The base of every error that Packhorse raises on purpose. It shows no credentials."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(redacted(each) if isinstance(each, str) else each for each in args))


class DataError(PackhorseError, ValueError):
    """A file, a row or a value can't be used as it is."""


class PipelineError(PackhorseError, ValueError):
    """An argument, or the order of the operators, makes no sense."""


class OutOfRangeError(PackhorseError, IndexError):
    """A row or a step does not exist."""


class TokenizerError(PackhorseError):
    """A tokenizer can't be found, loaded or run."""


class StoreError(PackhorseError):
    """A store is damaged, is too new, or can't be written."""


class StateError(PackhorseError):
    """A loader state is not for this pipeline or this release."""


class RemoteError(PackhorseError):
    """A remote file is absent, is refused, has changed, or stays out of reach."""


class NoLengthError(PipelineError, TypeError):
    """A stream is asked for its length. It is a TypeError, as ``list`` and trainers expect."""


class MissingExtraError(PackhorseError, ImportError):
    """An optional dependency is not installed."""


class WorkerError(PackhorseError):
    """Workers can't be started, keep dying, or are stuck."""


class ContractError(PackhorseError, AssertionError):
    """A check in ``packhorse.testing`` has failed."""


class Fault(Exception):
    """What is wrong, and the way out. Whoever knows the file and the row makes a DataError of it."""


class PackhorseWarning(UserWarning):
    """Something is allowed, but is probably not what was meant."""


def callers() -> Iterator[tuple[int, FrameType]]:
    """The frames that led here and are not the library's, each with its depth below the caller."""
    package = os.path.dirname(__file__) + os.sep
    for level, (frame, _) in enumerate(traceback.walk_stack(sys._getframe(1)), 1):
        if not frame.f_code.co_filename.startswith(package):
            yield level, frame


def warn(message: str) -> None:
    """Warn at the caller's own line, however deep in the library the cause was found."""
    warnings.warn(redacted(message), PackhorseWarning, stacklevel=next(callers(), (1,))[0])


def _without_credentials(record: logging.LogRecord) -> bool:
    if (shown := redacted(said := record.getMessage())) != said:
        record.msg, record.args = shown, ()
    return True


logging.getLogger("packhorse").addFilter(_without_credentials)


def require(module: str, purpose: str, otherwise: str = "") -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        raise MissingExtraError(
            f"{purpose} needs {package}, which is not installed. "
            f"Run `pip install {_DISTRIBUTIONS.get(package, package)}`{otherwise}."
        ) from None
