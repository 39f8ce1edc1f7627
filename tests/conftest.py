import pytest

from packhorse.sources import decode, files
from packhorse.store import parts


@pytest.fixture
def tiny_parts(monkeypatch):
    """Small files take the route of a huge corpus: many blocks and parts, and read lazily."""
    monkeypatch.setattr(decode, "BLOCK_BYTES", 61)
    monkeypatch.setattr(parts, "PART_BYTES", 9000)
    monkeypatch.setattr(files, "_SMALL_BYTES", 0)
