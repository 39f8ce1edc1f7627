import json
import shutil

import numpy as np
from helpers import ROOT, loader

import packhorse as ph
from packhorse.util.hashing import digest_bytes


def test_a_row_whose_file_has_no_name_is_given_by_its_number(tmp_path):
    folder = shutil.copytree(ROOT / "tests" / "golden" / "store-v1", tmp_path / "store")
    path, files = folder / "packhorse.file.values.npy", np.array([0, 7, -1], "<i4").tobytes()
    path.write_bytes(path.read_bytes()[:128] + files)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"][path.stem]["checksum"] = digest_bytes(files)
    (folder / "manifest.json").write_text(json.dumps(manifest))

    first, *others = loader(ph.read(folder).batch(3)).origins(0)
    assert first.endswith("golden.jsonl, line 1")
    assert [place.lower()[-5:] for place in others] == ["row 1", "row 2"]
