"""Messages between the trainer and one worker: over a socket on Linux, and two pipes elsewhere."""

import contextlib
import enum
import os
import pickle
import socket
import struct
from dataclasses import dataclass
from typing import Any

from packhorse.workers.serialization import SharedPickle

_SIZE = struct.Struct("<Q")


class MessageKind(enum.IntEnum):
    """The kinds of message between the trainer and a worker.

    A worker answers JOB with READY, and ITEM with DONE or FAILED; or BROKEN if it can't work.
    """

    JOB = enum.auto()
    ITEM = enum.auto()
    READY = enum.auto()
    BROKEN = enum.auto()
    DONE = enum.auto()
    FAILED = enum.auto()


@dataclass
class Message:
    """A request or its answer. Answers come in the order of the requests, so they need no numbers."""

    kind: MessageKind
    payload: SharedPickle


class Channel:
    """One end of the connection to a worker. One thread may send while another receives."""

    def __init__(self, reader: Any, writer: Any, connection: socket.socket | None = None) -> None:
        self._reader, self._writer, self._socket = reader, writer, connection

    @classmethod
    def over(cls, connection: socket.socket) -> "Channel":
        """Return a channel over a Unix socket, which can carry descriptors."""
        connection.setblocking(True)
        return cls(connection.makefile("rb", 0), connection.makefile("wb", 0), connection)

    def send(self, message: Message) -> None:
        """Send a message, or raise OSError if the other side is gone."""
        payload = message.payload
        name = payload.block if isinstance(payload.block, str) else None
        body = pickle.dumps((int(message.kind), payload.pickled, payload.spans, name), 5)
        data = memoryview(_SIZE.pack(len(body)) + body)
        if self._socket is not None and isinstance(payload.block, int):
            data = data[socket.send_fds(self._socket, [data[: _SIZE.size]], [payload.block]) :]
        while data:
            data = data[self._writer.write(data) :]

    def receive(self) -> Message | None:
        """Return the next message, or None once the other side is gone."""
        descriptors: list[int] = []
        try:
            start = b""
            if self._socket is not None:
                start, descriptors, _, _ = socket.recv_fds(self._socket, _SIZE.size, 1)
            (size,) = _SIZE.unpack(start + self._read(_SIZE.size - len(start)))
            kind, pickled, spans, name = pickle.loads(self._read(size))
        except (OSError, EOFError, ValueError):
            for descriptor in descriptors:
                os.close(descriptor)
            return None
        return Message(
            MessageKind(kind), SharedPickle(pickled, spans, descriptors[0] if descriptors else name)
        )

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            count = self._reader.readinto(rest)
            if not count:
                raise EOFError
            rest = rest[count:]
        return data

    def interrupt(self) -> None:
        """Wake any thread that is waiting on a socket."""
        with contextlib.suppress(OSError):
            if self._socket is not None:
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Close the channel. No thread may be using it any more."""
        for part in (self._reader, self._writer, self._socket):
            with contextlib.suppress(OSError):
                if part is not None:
                    part.close()
