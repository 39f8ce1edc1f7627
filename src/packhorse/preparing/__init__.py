"""Preparing a store in pieces, on many machines, in a shared folder or at a URL.

The input is cut into pieces (``cuts.py``), each piece is built as a small store (``pieces.py``), and
those are joined (``join.py``). Read ``coordinator.py`` first, which runs these steps in one process.
"""

from packhorse.preparing.api import prepare

__all__ = ["prepare"]
