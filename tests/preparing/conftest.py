import pytest
from helpers import write_jsonl
from servers import s3_server

from packhorse.formats import jsonl
from packhorse.io import decoding
from packhorse.preparing import cuts


@pytest.fixture
def tiny_pieces(monkeypatch, tiny_parts):
    """Small files are cut as a huge corpus is."""
    monkeypatch.setattr(cuts, "LEAST_BYTES", 10_000)
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 3000)
    monkeypatch.setattr(jsonl, "SHARD_BYTES", 1000)


@pytest.fixture
def simple(tmp_path, tiny_pieces):
    """Six pieces."""
    return write_jsonl(tmp_path / "a.jsonl", [{"text": f"{n:04} " * 9} for n in range(1000)])


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as found:
        yield found
