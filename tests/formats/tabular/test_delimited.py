import bz2
import csv
import gzip
import io
import json
import lzma
import random
import zipfile

import pandas as pd
import pyarrow as pa
import pytest
from helpers import real

import packhorse as ph

CLEAN = 'name,price,count,code\nAnn,1234.5,3,007\n"Bo, ""B""\nRay",-0.25,12,12\nসুমি,7.0,0,x\n'
ROWS = [
    {"name": "Ann", "price": 1234.5, "count": 3, "code": "007"},
    {"name": 'Bo, "B"\nRay', "price": -0.25, "count": 12, "code": "12"},
    {"name": "সুমি", "price": 7.0, "count": 0, "code": "x"},
]


def written(rows, **dialect):
    csv.writer(out := io.StringIO(), **{"lineterminator": "\n", **dialect}).writerows(rows)
    return out.getvalue()


def read(folder, contents, name="t.csv", **options):
    (folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return ph.read(folder / name, **options)


def zipped(text):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("export/t.csv", text)
        archive.writestr("__MACOSX/export/._t.csv", b"\0\5")
        archive.writestr("export/README.txt", "notes")
    return out.getvalue()


CELLS = list(csv.reader(io.StringIO(CLEAN)))
SEMICOLONS = written(CELLS, delimiter=";")
SAVED = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": written(CELLS, delimiter="\t"),
    "bars": written(CELLS, delimiter="|"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "thousands": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "thousands in quotes": CLEAN.replace("1234.5", '"1,234.5"'),
    "all quoted": written(CELLS, quoting=csv.QUOTE_ALL),
    "mark": "\ufeff" + CLEAN,
    "utf-16": written(CELLS, delimiter="\t").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN[:-1],
    "title": "Orders, as of 2024\n\n" + CLEAN,
    "title as wide as the table": "Orders,of,the,year\n\n" + CLEAN,
    "title of cells": "Orders,,,\n,,,\n" + CLEAN,
    "comments": "# exported\n# by hand\n" + CLEAN,
    "sep line": "sep=;\n" + SEMICOLONS,
    "empty rows": "\n" + CLEAN.replace("007\n", "007\n\n,,,\n  \n") + ",,,\n\n",
    "empty columns": written([[*row, "", ""] for row in CELLS]),
    "some trailing commas": CLEAN.replace("007\n", "007,,\n"),
    "spaces around names": CLEAN.replace("name,price", " name , price "),
    "spaces after commas": CLEAN.replace(",", ", ").replace(",  ", ", "),
    "joined files": CLEAN.replace("007\n", "007\n\ufeffname,price,count,code\n"),
    "t.CSV": CLEAN,
    "t.csv.gz": gzip.compress(CLEAN.encode()),
    "t.csv.BZ2": bz2.compress(CLEAN.encode()),
    "t.tsv.xz": lzma.compress(written(CELLS, delimiter="\t").encode()),
    "t.csv.zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "t.zip": zipped(CLEAN),
}


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it_gives_the_rows_of_a_clean_one(tmp_path, how, large, request):
    if large:
        request.getfixturevalue("tiny_parts")
    data = read(tmp_path, SAVED[how], how if how.startswith("t.") else "t.csv")
    assert repr(list(data)) == repr(ROWS)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["001", "01", "1"], None),
        (["null", "NA", "None", "nan"], None),
        (["null", "a word", ""], None),
        (["2024-01-31", "2024-02-01"], None),
        (["0x1F", "0x20"], None),
        (["+8801712345678", "+8801812345678"], None),
        (["12345678901234567890", "1"], None),
        (["9007199254740993", "0.5"], None),
        (["12e345", "34e456"], None),
        (["192.168.100.200", "10.100.100.100"], None),
        (["9007199254740993", "-4"], [9007199254740993, -4]),
        (["1", "2.5", "1e-3", ".5", "+2", "-inf"], [1.0, 2.5, 0.001, 0.5, 2.0, float("-inf")]),
        (["1", "", "NA", " 4 ", "−5", "nan"], [1, None, None, 4, -5, None]),
        (["TRUE", "false", ""], [True, False, None]),
        (["", ""], [None, None]),
    ],
    ids=str,
)
@pytest.mark.parametrize("large", [False, True])
def test_a_guess_loses_nothing(tmp_path, cells, values, large, request):
    if large:
        request.getfixturevalue("tiny_parts")
    data = read(tmp_path, written([["id", "x"], *enumerate(cells * 50)]))
    assert repr([row["x"] for row in data]) == repr((values or cells) * 50)


@pytest.mark.parametrize("late", ["007", "2.5", "", "1,234,567", "1e20"])
def test_a_type_depends_on_neither_the_block_nor_the_order_of_files(tmp_path, late, request):
    (tmp_path / "a.csv").write_text(written([["id", "x"], *enumerate(range(3000))]))
    (tmp_path / "b.csv").write_text(written([["id", "x"], [3000, late]]), encoding="utf-8")
    small = list(ph.read([tmp_path / "a.csv", tmp_path / "b.csv"]))
    request.getfixturevalue("tiny_parts")
    forwards = ph.read([tmp_path / "a.csv", tmp_path / "b.csv"])
    backwards = list(ph.read([tmp_path / "b.csv", tmp_path / "a.csv"]))
    assert repr(list(forwards)) == repr(small) == repr(backwards[1:] + backwards[:1])
    assert repr(small[5]["x"]) == {"007": "'5'", "2.5": "5.0", "1e20": "5.0"}.get(late, "5")


@pytest.mark.parametrize("seed", range(6))
def test_any_cells_come_back_whatever_the_blocks(tmp_path, tiny_parts, seed):
    rng = random.Random(seed)
    pieces = ["a", "é", " ", ",", '"', "\n", ";", "\t", "0", "\r\n" if seed % 2 else "b"]
    rows = [
        [n, "x" + "".join(rng.choices(pieces, k=rng.choice([0, 3, 90]))), rng.random()]
        for n in range(400)
    ]
    text = written([["n", "text", "x"], *rows], delimiter=",;\t"[seed % 3], lineterminator="\r\n")
    data = read(tmp_path, text, line_ends="keep" if seed % 2 else "unify")
    assert [list(row.values()) for row in data] == rows
    line = 2 + sum(1 + row[1].count("\n") for row in rows[:-1])
    assert data.origin(399).endswith(f"t.csv, line {line:,}")


def test_quotes_that_are_ordinary_text_stay(tmp_path, tiny_parts):
    texts = ['a 5" nail', '"Hello," he said', 'ends with "', '"opens'] * 30
    contents = "id\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))
    assert read(tmp_path, contents, "t.tsv")["text"] == texts
    assert read(tmp_path, "id,text\n" + '1,a 5" nail\n' * 90)["text"] == ['a 5" nail'] * 90


@pytest.mark.parametrize(
    ("contents", "message", "options", "first"),
    [
        (
            "1,2.5\n3,4.5\n",
            "line 1: expected the names",
            {"header": False},
            {"column_1": 1, "column_2": 2.5},
        ),
        ("7,2.5\n3,4.5\n", "header=False or a list", {"header": ["a", "b"]}, {"a": 7, "b": 2.5}),
        (
            "ham,hi\n" + "ham,yo\nspam,buy\n" * 9,
            '"ham", which looks',
            {"header": True},
            {"ham": "ham", "hi": "yo"},
        ),
        (
            "text\nHello, you\nBye, now\n",
            "header or a title.*delimiter=",
            {"delimiter": "\t"},
            {"text": "Hello, you"},
        ),
        (
            "a;b, c\nd;e, f\n",
            'separated by ";" or by ","',
            {"delimiter": ";"},
            {"a": "d", "b, c": "e, f"},
        ),
        (
            "a;b\nx;1,234\n",
            'line 2, column "b".*decimal=',
            {"decimal": ","},
            {"a": "x", "b": 1.234},
        ),
        ("Reviews, 2024\n\na,b\nx,y\n", "header=0 .*header=2", {"header": 2}, {"a": "x", "b": "y"}),
        (
            "a,,\nx,y,z\nu,v,w\n",
            "header=0 ",
            {"header": 0},
            {"a": "x", "column_2": "y", "column_3": "z"},
        ),
        (
            'a\tb\n"I\tx\nam"\ty\n',
            "quote=None",
            {"quote": None, "format": "tsv"},
            {"a": '"I', "b": "x"},
        ),
        ('a,b\nx,"1,234"\n', "decimals or thousands", {"decimal": "."}, {"a": "x", "b": 1234}),
        (
            b"a,b\ncaf\xe9,1\n",
            "line 2: expected UTF-8.*encoding=",
            {"encoding": "cp1252"},
            {"a": "café", "b": 1},
        ),
        (
            'a,b\n1,"x\n2,y\n',
            "line 2: .*never closed.*quote=None",
            {"quote": None},
            {"a": 1, "b": '"x'},
        ),
        ('a,b\n1,"x" y\n', "line 2: .*text after", {"quote": None}, {"a": 1, "b": '"x" y'}),
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(
    tmp_path, contents, message, options, first
):
    with pytest.raises(ph.DataError, match=message):
        read(tmp_path, contents)
    assert read(tmp_path, contents, **options)[0] == first


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("7,8", "line 302: expected 3 values, found 2"),
        ("7,8,9,10", "line 302: expected 3 values, found 4"),
        ('7,8,"9', "line 302: .*never closed"),
    ],
)
def test_a_damaged_row_is_named(tmp_path, tiny_parts, last, message):
    with pytest.raises(ph.DataError, match=message):
        len(read(tmp_path, "a,b,c\n" + "1,2,3\n" * 300 + last))


def test_a_value_in_a_column_without_a_name_is_not_lost(tmp_path, tiny_parts):
    with pytest.raises(ph.DataError, match="line 302: column 3 has no name"):
        len(read(tmp_path, "a,b,\n" + "1,2,\n" * 300 + "1,2,3\n"))
    assert read(tmp_path, ",a,a\n0,x,y\n")[0] == {"column_1": 0, "a": "x", "a_2": "y"}


def test_a_stray_word_among_numbers_is_reported_on_every_run(tmp_path):
    contents = "id,price\n" + "1,2.5\n" * 20 + "2,12 kg\n"
    for _ in range(2):
        with pytest.warns(ph.PackhorseWarning, match='line 22, column "price": found "12 kg"'):
            assert read(tmp_path, contents)[0]["price"] == "2.5"
    assert read(tmp_path, contents, missing=["12 kg"])["price"] == [2.5] * 20 + [None]
    assert read(tmp_path, contents, types={"price": "string"})[20]["price"] == "12 kg"
    with pytest.raises(ph.DataError) as caught:
        read(tmp_path, contents, types={"price": float})
    assert str(caught.value).endswith(
        't.csv, line 22, column "price": expected a number, found "12 kg". Pass '
        'types={"price": "string"} to keep this column as text, or name the value in missing=.'
    )


@pytest.mark.parametrize(
    ("contents", "mark", "point", "comma"),
    [
        ("a\tb\nx\t8,20\n", "comma", "8,20", 8.2),
        ("a;b\n2,5;48.137\n", "point", 48.137, 48137),
        ("a;b\nx;1.234\ny;987\n", "point", 1.234, 1234),
    ],
)
@pytest.mark.filterwarnings("ignore:.*read as text")
def test_a_decimal_mark_that_rests_on_little_is_asked_for(tmp_path, contents, mark, point, comma):
    with pytest.raises(ph.DataError, match=f'line 2, column "b".*whose {mark} may mark.*decimal='):
        read(tmp_path, contents)
    assert [read(tmp_path, contents, decimal=each)[0]["b"] for each in ".,"] == [point, comma]


def test_amounts_are_text(tmp_path):
    with pytest.warns(ph.PackhorseWarning, match=r"12\.50.* read as text"):
        assert read(tmp_path, "a,b\nx,$12.50\ny,$3\n")[1]["b"] == "$3"


@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize("ends", ["\n", "\r\n"])
def test_quotes_far_apart_do_not_join_the_rows_between_them(tmp_path, delimiter, ends):
    texts = [f"the text number {n}" for n in range(4000)]
    texts[3434], texts[3500] = '"An opening', 'a closing"'
    contents = "".join(
        f"{n}{delimiter}{text}{ends}" for n, text in [("id", "text"), *enumerate(texts)]
    )
    with pytest.raises(ph.DataError, match="line 3,436: a quote runs over.*quote=None"):
        read(tmp_path, contents)
    assert read(tmp_path, contents, quote=None)["text"] == texts
    assert len(read(tmp_path, contents, quote='"')) == 3934


def test_the_row_names_of_r_are_a_column(tmp_path):
    contents = '"mpg"\t"cyl"\t"make"\n"Mazda RX4"\t21\t6\t"a"\n"Datsun 710"\t22.8\t4\t"b"\n'
    theirs = pd.read_csv(io.StringIO(contents), sep="\t").reset_index(names="column_1")
    for options in ({}, {"header": 0}):
        assert list(read(tmp_path, contents, "t.tsv", **options)) == theirs.to_dict("records")
    assert read(tmp_path, "a,b\n1,x,y\n2,z,w\n")[1] == {"column_1": 2, "a": "z", "b": "w"}
    with pytest.raises(ph.DataError):
        read(tmp_path, "id,name\n1,Smith, Jo\n2,Ray, Bo\n")


def test_declared_types_and_markers(tmp_path, tiny_parts):
    contents = "a,b,c\n" + "007,-999,NA\n1,5,ok\n" * 100
    data = read(tmp_path, contents, types={"a": "int"}, missing=[-999, "NA"])
    assert [data[-2], data[-1]] == [{"a": 7, "b": None, "c": None}, {"a": 1, "b": 5, "c": "ok"}]
    assert read(tmp_path, contents, missing={"b": -999})[-2] == {"a": "007", "b": None, "c": "NA"}
    with pytest.raises(ph.DataError, match='no column "d"'):
        len(read(tmp_path, contents, types={"d": "int"}))


def test_files_from_two_locales_are_read_together(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1.5,a\n")
    (tmp_path / "b.csv").write_text("y;x\nb;2,5\n")
    assert list(ph.read(tmp_path)) == [{"x": 1.5, "y": "a"}, {"x": 2.5, "y": "b"}]


def test_a_row_past_the_limit_is_refused(tmp_path, tiny_parts):
    with pytest.raises(ph.DataError, match=r"line 202: a row may have at most 5\.0 kB"):
        len(read(tmp_path, "a,b\n" + "1,x\n" * 200 + '2,"' + "y\n" * 9000, max_row_bytes=5000))
    assert len(read(tmp_path, "a,b\n1," + "y" * 300_000)[0]["b"]) == 300_000


@pytest.mark.parametrize(
    "options",
    [{"sheet": 0}, {"separator": ";"}, {"delimiter": ";;"}, {"types": "date"}, {"header": "yes"}],
    ids=str,
)
def test_an_option_that_makes_no_sense_is_refused(tmp_path, options):
    with pytest.raises(ph.PipelineError):
        read(tmp_path, CLEAN, **options)


def test_the_public_csv_cases():
    for path in sorted(real("tables/csv-spectrum/csvs").iterdir()):
        text = (path.parents[1] / "json" / f"{path.stem}.json").read_text(encoding="utf-8")
        assert list(ph.read(path, types="string")) == json.loads(text.replace("\\r", ""))


@pytest.mark.parametrize(
    ("name", "delimiter"),
    [
        ("tables/wine/winequality-white.csv", ";"),
        ("tables/penguins/penguins_raw.csv", ","),
        ("text/sib200/pes_Arab/train.tsv", "\t"),
    ],
)
def test_real_tables_equal_what_pandas_reads(name, delimiter):
    theirs = pd.read_csv(real(name), sep=delimiter)
    ours = pd.DataFrame(list(ph.read(real(name), missing="NA")))
    pd.testing.assert_frame_equal(ours, theirs, rtol=1e-15, atol=0)


def test_files_without_rows_and_rows_without_values(tmp_path):
    for contents in ("", "\n\n", "a,b\n"):
        with pytest.raises(ph.DataError, match="has no rows"):
            read(tmp_path, contents)
    assert read(tmp_path, 'y\n1.5\n""\n\n-999.0\n', missing=-999)["y"] == [1.5, None, None]


@pytest.mark.filterwarnings("ignore:.*among numbers")
@pytest.mark.parametrize("cell", ["007", "-01", "0x1F", " 007", "+8801712345678"])
@pytest.mark.parametrize("first", [False, True])
def test_a_code_is_noticed_wherever_it_lies_in_a_block(tmp_path, tiny_parts, cell, first):
    for row in range(700, 712):
        cells = [cell if n == row else str(n) for n in range(720)]
        lines = (f"{each},1\n" if first else f"1,{each}\n" for each in cells)
        assert read(tmp_path, "a,b\n" + "".join(lines), f"{row}.csv")["ba"[first]] == cells
