from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import loader, real, same_batches

import packhorse as ph
from packhorse.formats.parquet_in_place import ParquetInPlace
from packhorse.testing.guarantees import make_loaders, run_epoch


@pytest.fixture
def folder(tmp_path):
    for number, (start, stop) in enumerate([(0, 900), (900, 1230)]):
        table = pa.table({"x": range(start, stop), "name": map(str, range(start, stop))})
        pq.write_table(table, tmp_path / f"{number}.parquet", row_group_size=50)
    return tmp_path


@pytest.fixture
def decoded(monkeypatch):
    seen, real_one = Counter(), ParquetInPlace._decode

    def counted(self, group, names):
        seen[group.name, group.span, names] += 1
        return real_one(self, group, names)

    monkeypatch.setattr(ParquetInPlace, "_decode", counted)
    return seen


def test_the_length_comes_from_the_footers_and_nothing_is_copied(folder, cache, decoded):
    data = ph.read(folder, cache=False, columns="name")
    assert (len(data), len(loader(data.shuffle().batch(100))), len(decoded)) == (1230, 13, 0)
    assert (data[1000], data.origin(1000)) == ({"name": "1000"}, f"{folder / '1.parquet'}, row 101")
    assert [names for _, _, names in decoded] == [("name",)]
    assert not list(cache.iterdir())


@pytest.mark.parametrize("world_size", [1, 3])
def test_each_block_is_decoded_once_but_at_the_lanes_ends(folder, decoded, world_size):
    def batches():
        return ph.read(folder, cache=False).shuffle(open_blocks=4).batch(10)

    # Workers would read on into the next epoch.
    given = [
        list(loader(batches(), rank=r, world_size=world_size, workers=0)) for r in range(world_size)
    ]
    assert sorted(np.concatenate([b["x"] for rank in given for b in rank])) == list(range(1230))
    assert 25 <= decoded.total() <= 25 + world_size - 1
    assert np.mean([len(set(batch["x"] // 50)) for batch in given[0]]) > 3


def test_the_lanes_stay_with_the_state(folder):
    batches = ph.read(folder, cache=False).shuffle(open_blocks=3).batch(10)
    loaders = make_loaders(batches, 3)
    for each in loaders:
        list(each.take(5))
    state = loaders[0].state_dict()
    assert same_batches(
        run_epoch(make_loaders(batches, 1, state)), run_epoch(make_loaders(batches, 3))[15:]
    )
    ph.testing.check_pipeline(ph.read(folder, cache=False).take(200).shuffle(lanes=2).batch(16))


def test_a_split_keeps_its_blocks(folder, decoded):
    parts = ph.read(folder, cache=False).shuffle(open_blocks=3).split({"a": 0.8, "b": 0.2})
    rows = [np.concatenate([b["x"] for b in loader(part.batch(4))]) for part in parts.values()]
    assert sorted(np.concatenate(rows)) == list(range(1230))
    assert decoded.total() <= 50


def test_what_would_be_slow_or_too_large_is_refused(folder):
    with pytest.raises(ph.PipelineError, match="cache=False"):
        ph.read(folder, cache=False).sample(weights="x")
    with pytest.raises(ph.DataError, match="max_block_bytes="):
        ph.read(folder, cache=False, max_block_bytes=100)[0]
    (folder / "a.csv").write_text("a\n1\n")
    with pytest.raises(ph.PipelineError, match=r"Only Parquet.*ph\.stream"):
        ph.read(folder / "a.csv", cache=False)


def test_real_files_have_the_same_values_in_place_and_streamed():
    for path in sorted(real("tables/parquet").glob("*.parquet")):
        expected = repr(list(ph.read(path)))
        assert repr(list(ph.read(path, cache=False))) == repr(list(ph.stream(path))) == expected
