"""Running a job on a Ray cluster, a piece at a time. The caller records which are finished."""

import contextlib
import functools
import logging
import pickle
import socket
import time
from collections.abc import Callable, Generator, Sequence
from itertools import islice
from typing import Any, TypeVar
from urllib.parse import urlsplit

import cloudpickle

from packhorse.errors import PackhorseError, PipelineError, StoreError, WorkerError, require
from packhorse.io.remote.client import public_name
from packhorse.messages import described, show

T = TypeVar("T")
Item = TypeVar("Item")
TRIES = 5
_MOST_RUNNING = 4096
_CONNECT_SECONDS = 10.0
# There is a task for each core, and a tokenizer would start a thread for each core in each task.
_ONE_THREAD = {"RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


def cluster_at(ray: object) -> "RayCluster | None":
    """Return the cluster that the argument ``ray=`` names, or None if it asks for none."""
    if not isinstance(ray, str | bool | None) or ray == "":
        raise PipelineError(f"ray must be the address of a cluster, or True, found {show(ray)}.")
    return RayCluster("auto" if ray is True else ray) if ray else None


class RayCluster(contextlib.ExitStack):
    """A connection to Ray that runs pieces of work, for use in a ``with`` block.

    It connects when there is first something to do, unless the program has connected already.
    """

    def __init__(self, address: str) -> None:
        super().__init__()
        self._address = address
        self._ray: Any = require("ray", "Working on a cluster")

    def _connect(self) -> None:
        if self._ray.is_initialized():
            return
        try:
            self._check_reachable()
            self._ray.init(self._address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, ValueError, RuntimeError, ImportError) as error:
            address = public_name(self._address)
            cause = described(error) if address == self._address else type(error).__name__
            raise WorkerError(
                f"The Ray cluster at {show(address)} can't be reached ({cause}). Give the address "
                'that `ray start --head` has printed, or "auto" on one of its nodes.'
            ) from None
        self.callback(self._ray.shutdown)

    def _check_reachable(self) -> None:
        """Raise OSError if nothing listens at the address, which Ray would try for many minutes."""
        address = urlsplit(self._address if "://" in self._address else f"//{self._address}")
        if (host := address.hostname) is None or address.port is None:
            return
        if host in ("localhost", "127.0.0.1", "::1") and not address.scheme:
            host = self._ray.util.get_node_ip_address()  # As Ray reads it.
        deadline = time.monotonic() + _CONNECT_SECONDS
        while True:
            try:
                return socket.create_connection((host, address.port), _CONNECT_SECONDS).close()
            except OSError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)  # It may be starting.

    def run(
        self, job: Callable[[Item], T], pieces: Sequence[Item], *, in_order: bool = False
    ) -> Generator[tuple[Item, T], None, None]:
        """Run a task for each piece, and yield the pieces with their results as they are finished.

        An error cancels the others.
        """
        self._connect()
        ray, sent = self._ray, self._ray.put(_pickle_job(job))
        task = ray.remote(
            num_cpus=1,
            max_retries=TRIES - 1,
            scheduling_strategy="SPREAD",
            runtime_env={"env_vars": _ONE_THREAD},
        )(run_piece)
        waiting = iter(pieces)
        running: dict[Any, Item] = {}
        try:
            while True:
                for piece in islice(waiting, _MOST_RUNNING - len(running)):
                    running[task.remote(sent, piece)] = piece
                if not running:
                    return
                ended = next(iter(running)) if in_order else ray.wait(list(running))[0][0]
                piece = running.pop(ended)
                yield piece, self._result(ended, piece)
        finally:
            for each in running:
                ray.cancel(each)

    def _result(self, ended: Any, piece: object) -> Any:
        try:
            result = self._ray.get(ended)
        except self._ray.exceptions.RayTaskError as failure:  # It is in the user's own code.
            failure.add_note(f"On a Ray worker, in {piece}.")
            raise
        except self._ray.exceptions.RayError as failure:
            raise WorkerError(
                f"Ray has given up on {piece} ({type(failure).__name__}), which is tried {TRIES} "
                "times if its worker is lost. See Ray's logs for the cause, and run this again to "
                "go on from the finished pieces."
            ) from None
        if isinstance(result, PackhorseError):
            raise result
        return result


def _pickle_job(job: object) -> bytes:
    try:
        return bytes(cloudpickle.dumps(job))
    except (TypeError, pickle.PicklingError) as error:
        raise PipelineError(
            f"The work can't be sent to Ray's workers ({described(error)}). Name the tokenizer by "
            "its folder, and let storage_options hold plain values or be a function."
        ) from None


@functools.lru_cache(maxsize=1)
def _unpickle_job(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except StoreError as error:
        raise StoreError(
            "A worker can't open the data, which may not be in storage that all nodes share. Store it "
            f"in a shared folder with ph.prepare, or set PACKHORSE_CACHE to one. It said: {error}"
        ) from None


def run_piece(pickled: bytes, piece: object) -> Any:
    """Do one piece on a worker. Our errors are returned, since Ray would wrap and log them."""
    try:
        return _unpickle_job(pickled)(piece)
    except PackhorseError as error:
        return error
