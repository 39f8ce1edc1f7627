import pytest

from packhorse.formats.tabular import row_bounds
from packhorse.formats.tabular.dialect import Dialect


@pytest.mark.parametrize("cell", ["07", "-07", "+7", " 7", "\t7", "0", "0.7", "70", "7 7"])
def test_a_spelled_cell_is_seen_wherever_a_tile_ends(monkeypatch, cell):
    monkeypatch.setattr(row_bounds, "SMALL_BYTES", 0)
    texts = [f"1,2\n3,{cell}\n5,6\n", f"1,2\n{cell},4\n5,6\n", f"{cell},2\n3,4\n5,6\n"]
    for size in range(1, 14):
        monkeypatch.setattr(row_bounds, "_TILE_BYTES", size)
        for text in map(str.encode, texts):
            rows = row_bounds.find_rows(text, len(text), Dialect(","))
            assert (rows.lines, rows.spelled.any()) == (3, cell not in ("0", "0.7", "70", "7 7"))


def test_more_rows_than_usual_are_all_found(monkeypatch):
    monkeypatch.setattr(row_bounds, "SMALL_BYTES", 0)
    monkeypatch.setattr(row_bounds, "_USUAL_ROWS", 2)
    text = b'"a"\n\n"b\nc"\nd\n"e\n'
    rows = row_bounds.find_rows(text, len(text), Dialect(","))
    assert (rows.begins.tolist(), rows.size, rows.lines) == ([0, 2, 4], 13, 5)
