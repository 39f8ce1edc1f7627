import datetime

import openpyxl
import pytest

import packhorse as ph

TABLE = [
    ["code", "price", "count", "day", "paid"],
    ["007", 1.234, 3, datetime.date(2024, 1, 31), True],
    ["12", 2, None, datetime.datetime(2024, 2, 1, 9, 30), False],
]
ROWS = [
    {"code": "007", "price": 1.234, "count": 3, "day": "2024-01-31", "paid": True},
    {"code": "12", "price": 2.0, "count": None, "day": "2024-02-01 09:30:00", "paid": False},
]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    ("rows", "last"),
    [
        (TABLE, 3),
        ([["Orders"], [], *TABLE[:2], [], TABLE[2]], 6),
        ([[], [], *([None, *row] for row in TABLE)], 5),
    ],
    ids=["plain", "title and gap", "away from the corner"],
)
def test_a_sheet_gives_its_rows(tmp_path, rows, last):
    data = ph.read(workbook(tmp_path / "a.XLSX", notes=[["See next"]], orders=rows, empty=[]))
    assert repr(list(data)) == repr(ROWS)
    assert data.origin(1).endswith(f"a.XLSX, row {last}")


def test_one_of_several_tables_must_be_chosen(tmp_path):
    path = workbook(tmp_path / "a.xlsx", first=[["a", "b"], [1, 2]], second=TABLE)
    with pytest.raises(ph.DataError, match='sheets "first", "second".*sheet="first"'):
        ph.read(path)
    assert list(ph.read(path, sheet="second")) == list(ph.read(path, sheet=1)) == ROWS
    with pytest.raises(ph.DataError, match='no sheet "third"'):
        ph.read(path, sheet="third")


def test_a_damaged_or_boundless_workbook_is_refused(tmp_path):
    path = workbook(tmp_path / "a.xlsx", first=TABLE)
    book = openpyxl.load_workbook(path)
    book.active["XFD1048576"] = "stray"
    book.save(tmp_path / "b.xlsx")
    with pytest.raises(ph.DataError, match="reaches XFD1048576"):
        ph.read(tmp_path / "b.xlsx")
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(ph.DataError, match=r"a\.xlsx can't be read"):
        ph.read(path)
