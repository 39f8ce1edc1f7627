"""A relative path in a joined column begins in its own table's folder, whatever follows the join."""

import numpy as np
import pytest
from PIL import Image

import packhorse as ph


def table(folder, grey, id=1):
    folder.mkdir()
    Image.new("L", (2, 2), grey).save(folder / "x.png")
    (folder / "t.csv").write_text(f"id,path\n{id},x.png\n")
    return ph.read(folder / "t.csv")


def greys(data, column="path"):
    return [int(np.asarray(row[column])[0, 0]) for row in data.images(column, mode="L")]


def test_a_cache_does_not_change_what_a_path_means(tmp_path):
    rows = table(tmp_path / "rows", 10).select_columns("id")
    for grey in (20, 30):  # The tables differ only in where they lie.
        joined = rows.join(table(tmp_path / str(grey), grey), on="id")
        assert greys(joined) == greys(joined.cache()) == greys(joined.cache().cache()) == [grey]
        assert greys(joined.rename_columns({"path": "p"}).cache(), "p") == [grey]
        assert greys(ph.concat([joined, joined.cache()])) == [grey] * 2
        assert greys(ph.mix({"a": joined, "b": joined}).take(2)) == [grey] * 2
        joined.save(tmp_path / f"store {grey}")
        assert greys(ph.read(tmp_path / f"store {grey}")) == [grey]


def test_paths_of_a_table_with_gaps_and_of_a_list_keep_their_meaning(tmp_path, monkeypatch):
    rows, other = table(tmp_path / "rows", 10).select_columns("id"), table(tmp_path / "b", 20)
    gaps = ph.from_dict({"id": [1, 2]}).join(other, on="id", missing="keep")
    assert greys(gaps.take(1)) == [20]
    monkeypatch.chdir(tmp_path / "b")
    assert greys(rows.add_column("path", ["x.png"]).cache()) == [20]


def test_tables_in_several_folders_are_decoded_before_a_cache(tmp_path):
    both = ph.concat([table(tmp_path / "a", 10), table(tmp_path / "b", 20, id=2)])
    joined = ph.from_dict({"id": [2, 1]}).join(both, on="id")
    assert greys(joined) == greys(joined.images("path", mode="L").cache()) == [20, 10]
    with pytest.raises(ph.PipelineError, match="several folders.*before .cache"):
        greys(joined.cache())
