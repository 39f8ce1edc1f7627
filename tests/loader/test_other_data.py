"""A state loads on the same data wherever that lies, and on no other data of the same size."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import loader, numbers
from PIL import Image
from servers import Handler, serving

import packhorse as ph


def parquet(folder, other, rows=1000):
    """Both have the same footer: the same sizes, and the same least and greatest values."""
    values = np.arange(rows)[:: -1 if other else 1]
    options = {"compression": "none", "use_dictionary": False}
    pq.write_table(pa.table({"x": values}), folder / "a.parquet", **options)
    return ph.read(folder, cache=False)


def images(folder, other):
    for n in range(3):
        Image.new("RGB", (4, 4), (n, other, 0)).save(folder / f"{n}.bmp")
    return ph.read(folder)


def large_array(folder, other):
    values = np.zeros(8_500_000, np.int64)
    values[12_345] = other
    return ph.from_dict({"x": values})


def large_bin(folder, other):
    with open(folder / "a.bin", "wb") as file:
        file.truncate(68_000_000)
        file.seek(123_456)
        file.write(bytes([other]))
    return ph.read(folder, dtype="uint16").windows(8)


def subset(folder, other):
    data = pytest.importorskip("torch.utils.data")
    part = data.Subset(range(20), np.arange(10) + 10 * other)
    return ph.from_dataset(data.ConcatDataset([part, [1, 2]]), fingerprint="v1")


KINDS = {
    "parquet": parquet,
    "large parquet": lambda *both: parquet(*both, rows=600_000),
    "streamed parquet": lambda *both: parquet(*both).stream(2),
    "mixed parquet": lambda *both: ph.mix({"a": parquet(*both), "b": numbers(9)}),
    "images": images,
    "large array": large_array,
    "large bin": large_bin,
    "objects": lambda _, other: ph.from_dict({"x": [Image.new("L", (2, 2), other)] * 3}),
    "list": lambda folder, other: ph.from_dataset([(str(folder / "a.png"), other)] * 3),
    "subset": subset,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_loads_on_a_copy_and_not_on_other_data_of_that_size(kind, tmp_path):
    def batches(name, other):
        (tmp_path / name).mkdir()
        return loader(KINDS[kind](tmp_path / name, other).batch(2))

    state = batches("first", 0).state_dict()
    shutil.rmtree(tmp_path / "first")
    batches("copy", 0).load_state_dict(state)
    with pytest.raises(ph.StateError, match="another pipeline"):
        batches("other", 1).load_state_dict(state)


def test_parquet_is_the_same_data_on_a_server(tmp_path):
    state = loader(parquet(tmp_path, 0).batch(2)).state_dict()
    with serving(Handler) as server:
        server.files["same.parquet"] = (tmp_path / "a.parquet").read_bytes()
        parquet(tmp_path, 1)
        server.files["other.parquet"] = (tmp_path / "a.parquet").read_bytes()
        same, other = (ph.read(f"{server.url}/{name}", cache=False) for name in server.files)
        loader(same.batch(2)).load_state_dict(state)
        with pytest.raises(ph.StateError, match="the data differs"):
            loader(other.batch(2)).load_state_dict(state)
