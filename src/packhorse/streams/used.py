"""Which rows of a mixture's window have been handed over, so that the window can be cut at a step.

A row is known by its *ticket*: the number of its source, and its turn among the rows that the source
has given since the flow was opened. A *span* is a ticket, a first token and the token after the last.
"""

import base64
import zlib
from dataclasses import dataclass

import numpy as np

from packhorse import limits
from packhorse.util.arrays import Array, Ints

TURN_BITS = 40
NO_SPANS: Ints = np.empty((0, 3), np.int64)


@dataclass(frozen=True)
class UsedRows:
    """A record of which of a flow's rows, from some position on, have been handed over."""

    tickets: Ints
    """The tickets of the rows that were planned, sorted."""
    gone: Array
    """Whether each of those rows has been handed over in full."""
    partial_spans: Ints
    """The spans that are left of the documents which have been handed over in part."""
    serial: int
    """The mixture's last window that has any of them."""

    def is_gone(self, tickets: Ints) -> Array:
        """Return whether the row of each ticket counts as handed over.

        A row that was left out, as by a filter, goes with the next of its source that was not.
        The rows that are drawn again then pass the filter as often as any others.
        """
        at = np.searchsorted(self.tickets, tickets)
        following, gone = np.append(self.tickets, -1)[at], np.append(self.gone, False)[at]
        found: Array = gone & (following >> TURN_BITS == tickets >> TURN_BITS)
        return found


def encode_spans(spans: Ints) -> str:
    """Encode sorted spans as the text that a state holds, in a byte or two each.

    >>> decode_spans(encode_spans(np.array([[3, 0, 0], [8, 6, 9]]))).tolist()
    [[3, 0, 0], [8, 6, 9]]
    """
    columns = np.diff(spans[:, 0], prepend=0), spans[:, 1], spans[:, 2] - spans[:, 1]
    return base64.b64encode(zlib.compress(np.stack(columns).astype("<i8").tobytes())).decode()


def decode_spans(text: str, bits: int = TURN_BITS) -> Ints:
    """Decode the text of ``encode_spans``. Any other text raises ``ValueError``."""
    inflater = zlib.decompressobj()
    try:
        raw = inflater.decompress(base64.b64decode(text), limits.STATE_BYTES.value)
    except zlib.error as error:
        raise ValueError(error) from None
    steps, starts, lengths = columns = np.frombuffer(raw, "<i8").reshape(3, -1)
    if not inflater.eof or ((columns < 0) | (columns >> bits > 0)).any():
        raise ValueError("these are no spans of rows")
    return np.stack([np.cumsum(steps), starts, starts + lengths], axis=1)
