"""A row that can't be read is a finding, and the other rows are audited."""

import json

import numpy as np
import pytest
import soundfile
from PIL import Image
from scan_files import nifti

import packhorse as ph


@pytest.fixture
def photos(tmp_path):
    """Twelve images, of which 0 and 7 are broken, and 9 is a copy of 8."""
    for n in range(12):
        (path := tmp_path / "photos" / "ab"[n // 6] / f"{n:02}.png").parent.mkdir(
            parents=True, exist_ok=True
        )
        Image.new("RGB", (4, 4), (n - (n == 9), 0, 0)).save(path)
        if n in (0, 7):
            path.write_bytes(path.read_bytes()[:20])
    return tmp_path / "photos"


class Own:
    def __init__(self, folder):
        self.paths = sorted(folder.glob("*/*"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, n):
        return np.asarray(Image.open(self.paths[n])), n // 6


def listed(folder):
    rows = [{"image": str(path.relative_to(folder))} for path in sorted(folder.glob("*/*"))]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "rows.jsonl"


KINDS = {
    "folder": ph.read,
    "pipeline": lambda folder: ph.read(folder).sample(balance="label").batch(4),
    "mapped": lambda folder: ph.read(folder).map(lambda row: {"image": np.asarray(row["image"])}),
    "own dataset": lambda folder: ph.from_dataset(Own(folder)),
    "streamed folder": ph.stream,
    "streamed table": lambda folder: ph.stream(listed(folder)).images(),
}


@pytest.mark.parametrize("kind", KINDS)
def test_broken_images(photos, kind):
    data = KINDS[kind](photos)
    made = ph.report(data, loader_seconds=0.01)
    assert "unreadable" in made.html
    for found in (ph.audit(data), made.audit):
        (finding,) = found["unreadable"]
        assert (found.ok, finding.count, finding.sampled) == (False, 2, None)
        assert [each.row for each in found.unreadable] == [0, 7]
        assert "duplicates" in found
        assert found.splits["data"].rows == 10


def test_other_findings_keep_their_row_numbers_and_the_remedy_works(photos, command):
    data = ph.read(photos)
    found = ph.audit({"train": data.take(9), "test": data.skip(9)})
    assert [(leak.row, leak.earlier_row) for leak in found.leaks] == [(0, 8)]
    code, out, _ = command("audit", photos)
    assert (code, "a/00.png" in out, "b/07.png" in out) == (3, True, True)
    assert len(list(ph.Loader(data, on_error="skip", workers=0, tensors="numpy"))) >= 10


def test_broken_sound(tmp_path):
    for n in range(4):
        soundfile.write(tmp_path / f"{n}.wav", np.full(800, n / 9), 8000)
    (tmp_path / "2.wav").write_bytes(b"RIFF")
    for found in (
        ph.audit(ph.read(tmp_path)),
        ph.report(ph.read(tmp_path), loader_seconds=0).audit,
    ):
        assert [each.row for each in found.unreadable] == [2]


@pytest.mark.parametrize("sliced", [False, True])
def test_a_broken_scan(tmp_path, sliced):
    rng = np.random.default_rng(0)
    paths = [nifti(tmp_path / f"{n}.nii.gz", rng.random((32, 32, 20), "f4")) for n in range(3)]
    content = bytearray((tmp_path / "1.nii.gz").read_bytes())
    content[-9000:-8000] = bytes(1000)
    (tmp_path / "1.nii.gz").write_bytes(content)
    scans = ph.volumes(paths)
    parts = {"train": scans.take(2), "val": scans.select([1])}
    parts = {name: each.slices() if sliced else each for name, each in parts.items()}
    for found in (ph.audit(parts), ph.report(parts, loader_seconds=0).audit):
        assert [each.count for each in found["unreadable"]] == [20 if sliced else 1] * 2
        assert [each.text[:6] for each in found["unreadable"][0].examples] == ["Scan 1"]


def test_a_map_that_fails_on_every_row_is_raised():
    with pytest.raises(KeyError, match="absent"):
        ph.audit(ph.from_dict({"x": range(50)}).map(lambda row: row["absent"]))
