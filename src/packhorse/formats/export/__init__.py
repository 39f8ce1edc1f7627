"""Handing rows to other programs: in memory (``libraries.py``), or as files (``files.py``)."""
