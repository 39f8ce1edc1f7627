"""The parts of a Pillow image that are meant for Pillow's plugins. This does not import Pillow.

Pillow does not say whether an image has been decoded, and does not give the bit depth that a PNG or
PPM file states. Both are read from ``tile``, the list of what is still to be decoded. An image
that was opened from memory can be opened again only through its file object, ``fp``.

If a release changes these, images are decoded earlier than they need be, a map sees one frame of an
animation, and a deep image that is too dim for 8 bits may not be refused.
"""

import io
import re
import sys
from typing import Any


def is_undecoded(image: Any) -> bool:
    """Return whether an image's pixels are still only in its file."""
    return bool(getattr(image, "tile", None))


def reopened(image: Any) -> Any:
    """Open an image's file a second time, at the same frame. Raises if the file is gone."""
    fresh = sys.modules["PIL.Image"].open(image.filename or io.BytesIO(image.fp.getvalue()))
    fresh.seek(image.tell())
    return fresh


def stated_maximum(image: Any) -> int | None:
    """Return the largest value that an undecoded PNG or PPM file can hold, if its header says so."""
    if image.format not in ("PNG", "PPM") or not image.tile:
        return None
    layout = image.tile[0].args
    if isinstance(layout, tuple) and image.tile[0].codec_name.startswith("ppm"):
        return int(layout[-1])
    bits = re.search(r";(\d+)", str(layout))
    return 2 ** int(bits[1]) - 1 if bits else None
