"""Batches, states, stores, cache keys and errors are as they were when they were recorded.

With ``RECORD=1`` in the environment, the cases that are run replace their recordings.
"""

import json
import os
from pathlib import Path

import pytest
from golden.recorded_cases import CASES, VARYING
from golden.recorder import digest, record

FILE = Path(__file__).parent / "recordings.json"
RECORDED = json.loads(FILE.read_text())


def write_recordings():
    lines = [f'"{name}": {json.dumps(RECORDED[name])}' for name in CASES if name in RECORDED]
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


@pytest.mark.skipif(not os.path.isdir("/proc/self/cwd"), reason="the inputs' paths need Linux")
@pytest.mark.parametrize("name", CASES)
def test_a_case_gives_what_was_recorded(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notes = record(*CASES[name])
    found = {
        aspect: digest("\n".join(lines).encode())
        for aspect, lines in sorted(notes.items())
        if aspect not in VARYING.get(name, ())
    }
    if os.environ.get("RECORD") == "1":
        RECORDED[name] = found
        write_recordings()
    expected = RECORDED[name]
    if changed := [each for each in expected | found if expected.get(each) != found.get(each)]:
        Path("found.json").write_text(json.dumps(notes, indent=1))
    assert not changed, f"What the case gives now is in {tmp_path / 'found.json'}"


def test_the_recordings_are_those_of_the_cases():
    assert list(RECORDED) == list(CASES)
    assert VARYING.keys() <= CASES.keys()
