"""The limits of size and depth that no argument sets. An environment variable raises each.

A limit is there so that a damaged or mistaken input is refused before it fills the memory.
"""

import os
from dataclasses import dataclass

from packhorse.errors import PipelineError
from packhorse.messages import byte_size, show

DEEPER = "To allow deeper values, call sys.setrecursionlimit()."
"""The way out for nested values, which have no limit but Python's."""


@dataclass(frozen=True)
class Limit:
    """The largest size or number that something may have. In a message it reads as that value.

    >>> f"at most {COLUMNS}. {COLUMNS.remedy}"
    'at most 100,000. To allow more, set PACKHORSE_MAX_COLUMNS.'
    """

    name: str
    default: int

    @property
    def variable(self) -> str:
        """The name of the environment variable that sets the limit."""
        return f"PACKHORSE_MAX_{self.name}"

    @property
    def value(self) -> int:
        """The limit as it is now: the variable's value, or else the default."""
        text = os.environ.get(self.variable, "").strip()
        try:
            value = int(text or self.default)
        except ValueError:
            value = 0
        if not 0 < value <= 2**62:
            raise PipelineError(
                f"{self.variable} must be a whole number from 1 to 2**62, found {show(text)}."
            )
        return value

    @property
    def remedy(self) -> str:
        """The sentence that tells a user how to raise the limit."""
        return f"To allow more, set {self.variable}."

    def __str__(self) -> str:
        return byte_size(self.value) if self.name.endswith("BYTES") else f"{self.value:,}"


AUDIO_SAMPLES = Limit("AUDIO_SAMPLES", 2**30)
IMAGE_PIXELS = Limit("IMAGE_PIXELS", 178_956_970)
"""The most pixels in an image. The default is Pillow's own limit, which it checks itself."""
SCAN_HEADER_BYTES = Limit("SCAN_HEADER_BYTES", 4 << 20)
COLUMNS = Limit("COLUMNS", 100_000)
JSON_KEYS = Limit("JSON_KEYS", 10_000)
EMPTY_CELLS = Limit("EMPTY_CELLS", 2_000_000)
"""The most keys that rows lack and others have, beyond four for each byte of the rows."""
WORKBOOK_BYTES = Limit("WORKBOOK_BYTES", 4_000_000_000)
SHEET_CELLS = Limit("SHEET_CELLS", 200_000_000)
PARQUET_DEPTH = Limit("PARQUET_DEPTH", 100)
"""The deepest nesting in a Parquet file. The default is Arrow's own limit, which it checks itself."""
TAR_HEADER_BYTES = Limit("TAR_HEADER_BYTES", 1 << 20)
JOINED_BYTES = Limit("JOINED_BYTES", 1_000_000_000)
DOWNLOAD_BYTES = Limit("DOWNLOAD_BYTES", 1_000_000_000)
BRACE_PATHS = Limit("BRACE_PATHS", 1_000_000)
RETRY_SECONDS = Limit("RETRY_SECONDS", 1800)
INDEX_BYTES = Limit("INDEX_BYTES", 1 << 30)
"""The largest file of JSON that is parsed whole: a manifest, another tool's index, a fitted file."""
STATE_BYTES = Limit("STATE_BYTES", 64 << 20)
