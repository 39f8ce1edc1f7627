"""What a new process imports on its way to a first batch. Each of these costs tenths of a second."""

import sys

import pytest
from helpers import output_of, write_jsonl

SCRIPT = """
import sys, packhorse as ph
packs = ph.read(sys.argv[1]).tokenize("bytes").shuffle().pack(64).batch(2)
print(ph.Loader(packs, tensors="numpy")[0]["input_ids"].sum(), *sys.modules)
"""


@pytest.mark.slow
def test_cached_kernels_and_stores_load_without_the_compiler_or_pandas(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "kernels"))
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "ab" * (n % 40)} for n in range(20_000)])
    cold, warm = (output_of([sys.executable, "-c", SCRIPT, path]).split() for _ in range(2))
    assert cold[0] == warm[0]
    assert {"numba", "numba.np.arraymath"} <= set(cold)
    assert "numba" in warm
    assert not {"numba.np.arraymath", "scipy.linalg", "awkward", "pandas"} & set(warm)
    for path_of_kernel in (tmp_path / "kernels").rglob("*.nbc"):
        path_of_kernel.write_bytes(path_of_kernel.read_bytes()[:99])
    assert output_of([sys.executable, "-c", SCRIPT, path]).split()[0] == cold[0]
