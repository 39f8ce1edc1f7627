"""Codes that look like numbers are names as they were written, or are refused."""

import openpyxl
import pytest
from chats import learned, tokenizer

import packhorse as ph

CODES = [["250.10", "250.1"], ["+44", "44"], ["250.0", "250"], ["1E5", "100000"]]
REFUSED = 'line 2, column "code": found .* loses its spelling'


def table(folder, codes):
    path = folder / "t.csv"
    path.write_text("question,code\n" + "".join(f"Which?,{code}\n" for code in codes * 2))
    return path


@pytest.mark.parametrize("codes", CODES)
def test_as_classes_or_groups(tmp_path, codes):
    path = table(tmp_path, codes)
    data = ph.read(path)
    assert list(data["code"]) == list(map(float, codes * 2))
    for _ in range(2):  # The second time, from the cache.
        later = ph.read(path).tokenize("bytes", column="question").rename_columns({"code": "y"})
        with pytest.raises(ph.DataError, match=REFUSED):
            ph.Classes.fit(later, "y")
    with pytest.raises(ph.DataError, match=REFUSED):
        data.save(tmp_path / "store").split({"a": 0.5, "b": 0.5}, group="code")
    assert ph.Classes.fit(ph.read(path, types={"code": "string"}), "code").names == sorted(codes)
    numbers = ph.Classes.fit(ph.read(path, types={"code": "float"}), "code").names
    assert numbers == sorted(set(map(float, codes)))


@pytest.mark.parametrize("opened", [ph.read, ph.stream])
def test_as_answers(tmp_path, opened):
    path, model = table(tmp_path, CODES[0]), tokenizer()
    with pytest.raises(ph.DataError, match=REFUSED):
        list(opened(path).chat(model, fields={"completion": "code"}))
    row, *_ = opened(path, types="string").chat(model, fields={"completion": "code"})
    assert learned(row, model) == ["250.10<|im_end|>"]


def test_as_ids_of_scans(tmp_path):
    with pytest.raises(ph.DataError, match=REFUSED):
        ph.volumes(range(4), load=str, columns=ph.read(table(tmp_path, CODES[0])), ids="code")


def test_cells_that_a_sheet_has_as_text(tmp_path):
    book = openpyxl.Workbook()
    for row in (["n", "code"], [1, "250.10"], [2, "250.1"]):
        book.active.append(row)
    book.save(path := tmp_path / "t.xlsx")
    with pytest.raises(ph.DataError, match='row 2, column "code": found "250.10"'):
        ph.Classes.fit(ph.read(path), "code")
    assert ph.read(path, types={"code": "string"})["code"] == ["250.10", "250.1"]


@pytest.mark.parametrize("codes", [["0.5", "1.0"], ["10", "-20"], ["1", "2.5"]])
def test_numbers_that_keep_their_spelling_need_nothing(tmp_path, codes):
    assert ph.Classes.fit(ph.read(table(tmp_path, codes)), "code").names == sorted(
        map(float, codes)
    )


def test_as_labels_they_are_refused_only_where_they_merge(tmp_path):
    for codes in CODES[:3]:
        with pytest.raises(ph.DataError, match=REFUSED):
            ph.read(table(tmp_path, codes)).batch(2, labels="code")
    prices = ph.read(table(tmp_path, ["10.50", "3.25"])).batch(2, labels="code")
    assert ph.Loader(prices, tensors="numpy")[0]["labels"].tolist() == [10.5, 3.25]
