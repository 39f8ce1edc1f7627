import numpy as np
import pytest
import soundfile
from helpers import write_jsonl

import packhorse as ph


def manifest(folder, offsets, **more):
    """Segments of a second from four recordings, in which no sample has another's value."""
    rows = []
    for number in range(4):
        samples = np.arange(800 * number, 800 * number + 800, dtype=np.int16)
        soundfile.write(folder / f"{number}.wav", samples, 100)
        rows += [{"audio": f"{number}.wav", "offset": at, "duration": 1} | more for at in offsets]
    return ph.read(write_jsonl(folder / "a.jsonl", rows))


@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"stable": True, "seed": 2}])
def test_a_split_leaves_no_sample_on_both_sides(tmp_path, options):
    clips = manifest(tmp_path, [0, 0.5, 5.5, 1, 5, 3]).audio("audio").shuffle(3)
    parts = clips.split({"a": 0.5, "b": 0.5}, **options).values()
    a, b = (np.concatenate([row["audio"] for row in part]) for part in parts)
    assert len(a) + len(b) == 2400
    assert not np.intersect1d(a, b).size


def test_segments_that_only_touch_are_split_as_any_rows_are(tmp_path):
    rows = manifest(tmp_path, [0, 0.95, 2, 3]).add_column("n", range(16))
    shares = {"a": 0.5, "b": 0.5}
    assert list(rows.audio("audio").split(shares)["a"]["n"]) == list(rows.split(shares)["a"]["n"])
