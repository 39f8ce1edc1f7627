"""Building pieces on a Ray cluster. The piece folder, not Ray, records which are finished."""

import contextlib
import functools
import logging
import pickle
import socket
import time
from collections.abc import Generator, Iterator
from itertools import islice
from typing import Any
from urllib.parse import urlsplit

import cloudpickle

from packhorse.errors import PackhorseError, PipelineError, WorkerError, require
from packhorse.io.remote.client import public_name
from packhorse.messages import described, show
from packhorse.preparing.cuts import InputPiece
from packhorse.preparing.pieces import PieceJob

TRIES = 5
_MOST_RUNNING = 4096
_CONNECT_SECONDS = 10.0
# There is a task for each core, and a tokenizer would start a thread for each core in each task.
_ONE_THREAD = {"RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


class RayCluster(contextlib.ExitStack):
    """A connection to Ray that builds pieces, for use in a ``with`` block.

    It connects when there is first something to build, unless the program has connected already.
    """

    def __init__(self, address: str) -> None:
        super().__init__()
        self._address = address
        self._ray: Any = require("ray", "Preparing on a cluster")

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

    def build(self, job: PieceJob, pieces: list[InputPiece]) -> Generator[InputPiece, None, None]:
        """Build pieces as tasks, and yield each when it is finished. An error cancels the others."""
        self._connect()
        ray, sent = self._ray, self._ray.put(_pickle_job(job))
        task = ray.remote(
            num_cpus=1,
            max_retries=TRIES - 1,
            scheduling_strategy="SPREAD",
            runtime_env={"env_vars": _ONE_THREAD},
        )(build_piece)
        waiting: Iterator[InputPiece] = iter(pieces)
        running: dict[Any, InputPiece] = {}
        try:
            while True:
                for piece in islice(waiting, _MOST_RUNNING - len(running)):
                    running[task.remote(sent, piece)] = piece
                if not running:
                    return
                (ended,), _ = ray.wait(list(running))
                self._check_result(ended, piece := running.pop(ended))
                yield piece
        finally:
            for each in running:
                ray.cancel(each)

    def _check_result(self, ended: Any, piece: InputPiece) -> None:
        try:
            error = self._ray.get(ended)
        except self._ray.exceptions.RayTaskError as failure:  # It is in the user's own code.
            failure.add_note(f"On a Ray worker, in {piece}.")
            raise
        except self._ray.exceptions.RayError as failure:
            raise WorkerError(
                f"Ray has given up on {piece} ({type(failure).__name__}), which is tried {TRIES} "
                "times if its worker is lost. See Ray's logs for the cause, and run this again to "
                "go on from the finished pieces."
            ) from None
        if error is not None:
            raise error


def _pickle_job(job: PieceJob) -> bytes:
    try:
        return bytes(cloudpickle.dumps(job))
    except (TypeError, pickle.PicklingError) as error:
        raise PipelineError(
            f"The work can't be sent to Ray's workers ({described(error)}). Name the tokenizer by "
            "its folder, and let storage_options hold plain values or be a function."
        ) from None


@functools.lru_cache(maxsize=1)
def _unpickle_job(pickled: bytes) -> PieceJob:
    job: PieceJob = pickle.loads(pickled)
    return job


def build_piece(pickled: bytes, piece: InputPiece) -> Exception | None:
    """Build one piece on a worker. Our errors are returned, since Ray would wrap and log them."""
    try:
        _unpickle_job(pickled)(piece)
    except PackhorseError as error:
        return error
    return None
