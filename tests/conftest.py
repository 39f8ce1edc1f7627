import gc
import sys
import tempfile
import threading

import pytest
from helpers import eventually, workers_of

from packhorse.fitted import numbering
from packhorse.formats import files
from packhorse.formats.tabular import delimited, row_bounds
from packhorse.io import decoding
from packhorse.loader import position
from packhorse.store import parts


@pytest.fixture(autouse=True)
def _no_classes_of_earlier_tests():
    numbering.unfitted.clear()


@pytest.fixture(autouse=True)
def _no_loaders_of_earlier_tests():
    position._first_epochs.clear()


@pytest.fixture
def tiny_parts(monkeypatch):
    """Small files take the route of a huge corpus: many blocks and parts, and read lazily."""
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 61)
    monkeypatch.setattr(parts, "PART_BYTES", 9000)
    monkeypatch.setattr(files, "_SMALL_BYTES", 0)
    monkeypatch.setattr(delimited, "_SAMPLE_BYTES", 600)
    monkeypatch.setattr(row_bounds, "SMALL_BYTES", 0)


@pytest.fixture(params=["native", pytest.param("portable", marks=pytest.mark.slow)])
def route(request, monkeypatch, tmp_path_factory):
    """Each way of running worker processes. Afterwards nothing of them may be left."""
    monkeypatch.setenv("PACKHORSE_PORTABLE_WORKERS", str(int(request.param == "portable")))
    folder = tmp_path_factory.mktemp("temporary")
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    gc.collect()  # The loaders of earlier tests.
    yield request.param
    gc.collect()
    assert workers_of() == []
    assert [thread for thread in threading.enumerate() if thread.name.endswith("-receive")] == []
    eventually(lambda: not list(folder.glob("packhorse-*")))


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command line in this process, and gives its exit code and two outputs."""

    from packhorse.cli.main import main

    def run(*arguments):
        monkeypatch.setenv("PACKHORSE_PROGRESS", "0")
        monkeypatch.setattr(sys, "argv", ["packhorse", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code or 0, *capsys.readouterr()

    return run
