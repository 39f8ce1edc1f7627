"""Errors and warnings. A message gives the place, the rule, the value and the way out."""

import errno
import importlib
import logging
import os
import re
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
    """Raised when a file, a row or a value can't be used as it is."""


class PipelineError(PackhorseError, ValueError):
    """Raised when an argument, or the sequence of the operators, makes no sense."""


class OutOfRangeError(PackhorseError, IndexError):
    """Raised when a row or a step does not exist."""


class TokenizerError(PackhorseError):
    """Raised when a tokenizer can't be found, loaded or run."""


class StoreError(PackhorseError):
    """Raised when a store is damaged, is too new, or can't be written."""


class StateError(PackhorseError):
    """Raised when a state is not Packhorse's, is damaged, is too new, or is of another pipeline."""


class RemoteError(PackhorseError):
    """Raised when a remote file is absent, is refused, has changed, or stays out of reach."""


class NoLengthError(PipelineError, TypeError):
    """Raised when a stream is asked for its length.

    It is a `TypeError`, as `list` and trainers expect.
    """


class MissingExtraError(PackhorseError, ImportError):
    """Raised when an optional dependency is not installed. It says how to install it."""


class WorkerError(PackhorseError):
    """Raised when workers can't be started, keep dying, or are stuck.

    It is also raised when something that they have a copy of was changed in the middle of a loop,
    and they can't follow.
    """


class ContractError(PackhorseError, AssertionError):
    """Raised when a check of `ph.testing` fails."""


class Fault(Exception):
    """A problem and its way out, without a place. Code that knows the row makes a DataError of it."""


class PackhorseWarning(UserWarning):
    """The category of every warning: something is allowed, but is probably not what was meant."""


_NEVER_A_ROWS_FAULT = (RemoteError, WorkerError, ImportError, MemoryError)
_NETWORK_FAULT = re.compile(
    "Connect|Timeout|gaierror|IncompleteRead|SSLError|^URLError|Operational"
)
"""The names of the classes of network errors. Each client has its own, which share only names."""
_MACHINE_FAULTS = {
    getattr(errno, name)
    for name in "EIO EBADF ENOMEM EMFILE ENFILE ENOSPC ESTALE ENETDOWN ENETUNREACH EHOSTUNREACH".split()  # noqa: SIM905
}


def is_rows_fault(error: BaseException) -> bool:
    """Return whether an error may be a row's own, so that ``on_error="skip"`` may leave it out.

    A fault of the network, the machine or the installation would lose rows that are sound.
    """
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause is not None and cause not in seen:
        seen.append(cause)
        response = getattr(cause, "response", cause)
        codes = [getattr(response, name, None) for name in ("status_code", "status")]
        answered = [code for code in codes if isinstance(code, int)]
        if (
            isinstance(cause, _NEVER_A_ROWS_FAULT)
            or (isinstance(cause, OSError) and cause.errno in _MACHINE_FAULTS)
            or (
                not answered and any(_NETWORK_FAULT.search(k.__name__) for k in type(cause).__mro__)
            )
            or any(code in (408, 429) or 500 <= code < 600 for code in answered)
        ):
            return False
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
    return isinstance(error, Exception)


def callers() -> Iterator[tuple[int, FrameType]]:
    """Yield the frames outside the library that led here, each with its depth below the caller."""
    package = os.path.dirname(__file__) + os.sep
    for level, (frame, _) in enumerate(traceback.walk_stack(sys._getframe(1)), 1):
        if not frame.f_code.co_filename.startswith(package):
            yield level, frame


def warn(message: str) -> None:
    """Warn at the caller's own line, however deep in the library the cause was found."""
    # A cached property or a context manager of the standard library may lie between.
    levels = [
        level
        for level, frame in list(callers())
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in sys.stdlib_module_names
    ]
    warnings.warn(redacted(message), PackhorseWarning, stacklevel=min(levels, default=1))


def _without_credentials(record: logging.LogRecord) -> bool:
    if (shown := redacted(message := record.getMessage())) != message:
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
