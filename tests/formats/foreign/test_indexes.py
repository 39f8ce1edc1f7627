import numpy as np
import pytest

import packhorse as ph
from packhorse.formats.foreign.indexes import offsets_by


def test_an_index_of_another_type_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PACKHORSE_CACHE", str(tmp_path))
    assert offsets_by(lambda *_: np.array([2, 5]), 1, "a", "a").tolist() == [0, 2, 5]
    with pytest.raises(ph.StoreError, match="other columns than an index of offsets"):
        offsets_by(lambda *_: np.array([2.0, 5.0]), 1, "b", "b")
