"""Which rows of a table are its header, and which are no data."""

import csv
import io

import openpyxl
import pytest

import packhorse as ph


def saved(folder, kind, text, *merges):
    """Comma-separated text as a file, or as a workbook whose cells of digits are numbers."""
    path = folder / f"t.{kind}"
    if kind == "csv":
        path.write_text(text, encoding="utf-8")
        return path
    book = openpyxl.Workbook()
    for row in csv.reader(io.StringIO(text)):
        book.active.append([int(cell) if cell.isdigit() else cell or None for cell in row])
    for cells in merges:
        book.active.merge_cells(cells)
    book.save(path)
    return path


KINDS = pytest.mark.parametrize("kind", ["csv", "xlsx"])
HEADER, BODY = "town,people,area\n", "Ulm,120,7\nGraz,290,3\nBern,140,5\nLinz,210,9\n"
ROWS = [
    {"town": town, "people": int(people), "area": int(area)}
    for town, people, area in csv.reader(io.StringIO(BODY))
]


@pytest.mark.parametrize(
    "rows",
    [
        "a1|Hello there|hello there\na2|Good morning|good morning\na3|See you soon|see you soon",
        "Hello there|hello there\nGood morning|good morning\nThank you|thank you",
        "LJ001-0001|Printing|printing\nLJ001-0002|in being modern.|in being modern.",
        "cats/tom.jpg|cat\ndogs/rex.jpg|dog\nfish/nemo.jpg|fish",
        "Go.|Va !\nRun!|Cours !\nWho?|Qui ?",
        "What is the capital of Peru?|Lima\nWhere do kiwis live?|Oceania\nWho wrote it?|Homer",
        "今天天气很好。|好\n我不喜欢这本书。|坏\n还可以吧。|中",
    ],
)
def test_a_first_row_of_text_that_looks_like_the_others_is_not_taken_for_names(tmp_path, rows):
    path = saved(tmp_path, "csv", rows)
    with pytest.raises(ph.DataError, match="line 1: expected the names.*header=False"):
        ph.read(path)
    assert len(ph.read(path, header=False)) == rows.count("\n") + 1


@pytest.mark.parametrize(
    "rows",
    [
        "question|answer\nWhat is it?|A cat.\nWho are you?|A dog.",
        "Full Name|Home Town\nAnn Lee|New York\nBo Ray|San Jose",
        "sentence1|sentence2\nIt is a dog.|It barks.\nIt is a cat.|It purrs.",
        "Source text|Target text\nWe went home late at night.|Wir kamen nachts spät heim.",
        "Timestamp|What do you like best about it?\n2024-01-02|The colour of the lid is nice.",
        "id|file.name\na1|x.jpg\na2|y.jpg",
        "Are you worried about it?|Where do you live?" + "\nNot at all worried|In a big town" * 12,
        "word|tag\nthe|DET\ncat|NOUN",
        "iso2|iso3\nDE|DEU\nFR|FRA",
    ],
)
def test_a_plain_header_over_text_needs_nothing(tmp_path, rows):
    assert ph.read(saved(tmp_path, "csv", rows)).column_names == rows.split("\n")[0].split("|")


@KINDS
@pytest.mark.parametrize(
    ("text", "line"),
    [
        (HEADER + BODY + "Total,760,24\n", 6),
        (HEADER + BODY + "\nИтого,760,\n", 7),
        (HEADER + BODY + ",760,24\n", 6),
        (HEADER + BODY + "Total,9000,\n", 6),
        (HEADER + "All,760,24\n" + BODY, 2),
        (HEADER + BODY + "Average,190,6\n", 6),
        (HEADER + BODY.replace("Bern", "Subtotal,410,10\nBern") + "Subtotal,350,14\n", 4),
        (HEADER + BODY + "\nCounted in the spring\nand again in autumn\n", 7),
        (HEADER + BODY + "Remarks,,\n,Bern was counted twice,\n", 6),
        (HEADER + BODY + "Source: a census\n", 6),
        (HEADER + BODY + "Total,760,24\n\n* without suburbs,,\n", 6),
        (HEADER + ",thousands,km²\n" + BODY, 2),
    ],
)
def test_totals_units_and_notes_are_refused_or_left_out(tmp_path, kind, text, line):
    path = saved(tmp_path, kind, text)
    for opened in (ph.read, ph.stream):
        with pytest.raises(ph.DataError, match=f'(line|row) {line}: .*extra_rows="drop"'):
            list(opened(path))
        assert list(opened(path, extra_rows="drop")) == ROWS
    kept = ph.read(path, extra_rows="keep", types="string")
    assert len(kept) == len(list(filter(None, text.split("\n")))) - 1


def test_a_total_under_numbered_rows_in_many_blocks_leaves_them_numbers(tmp_path, tiny_parts):
    path = saved(tmp_path, "csv", "id,n\n" + "7,2\n" * 400 + "Total,800\n")
    with pytest.raises(ph.DataError, match='line 402: the row that begins with "Total"'):
        len(ph.read(path))
    assert list(ph.read(path, extra_rows="drop")) == [{"id": 7, "n": 2}] * 400


@KINDS
@pytest.mark.parametrize(
    "text",
    [
        "word,n\nx,5\ny,2\ntotal,30\n",
        "text,label\nA fine film,1\nA dull one,0\nNot yet rated,\n",
        "town,people,area\n" + BODY + ",77,1\n",
        "scope,n\nall,1\nsome,1\nall,1\nall,4\nall,2\nnone,3\n",
        HEADER + BODY + "Bad Ischl,,\n",
        "name,age\nAnn,NA\nBo,3\nCy,4\n",
    ],
)
def test_rows_that_only_resemble_them_are_data(tmp_path, kind, text):
    assert len(ph.read(saved(tmp_path, kind, text))) == text.count("\n") - 1


@KINDS
@pytest.mark.parametrize("note", ["Exported by,the,office\n", ",A census,of towns\n"])
def test_a_note_as_wide_as_the_table_is_not_its_header(tmp_path, kind, note):
    path = saved(tmp_path, kind, note + HEADER + BODY)
    with pytest.raises(ph.DataError, match="Pass header=1 if this line is the header"):
        ph.read(path)
    assert list(ph.read(path, header=1)) == ROWS


@KINDS
@pytest.mark.parametrize("corner", [("town", ""), ("", "town")])
@pytest.mark.parametrize("title", ["", "A census\n\n"])
def test_a_header_of_two_rows_gives_names_from_both(tmp_path, kind, corner, title):
    text = f"{title}{corner[0]},Now,,Next,\n{corner[1]},count,share,count,share\n"
    text += "Ulm,1,2,3,4\nBern,5,6,7,8\n"
    top = 1 + title.count("\n")
    merges = [f"B{top}:C{top}", f"D{top}:E{top}", *[f"A{top}:A{top + 1}"] * bool(corner[0])]
    path = saved(tmp_path, kind, text, *merges, *["A1:E1"] * bool(title))
    first = {"town": "Ulm", "Now_count": 1, "Now_share": 2, "Next_count": 3, "Next_share": 4}
    assert ph.read(path)[0] == ph.read(path, header=[top - 1, top])[0] == first


def test_merged_cells_are_filled_wherever_the_table_lies(tmp_path):
    text = "\n,land,town,a,b\n,AT,Graz,1,\n,,Linz,2,3\n,CH,Bern,4,5\n"
    rows = ph.read(saved(tmp_path, "xlsx", text, "B3:B4", "D3:E3"))
    assert [list(row.values()) for row in rows] == [
        ["AT", "Graz", 1, 1],
        ["AT", "Linz", 2, 3],
        ["CH", "Bern", 4, 5],
    ]


def test_a_row_of_text_under_merged_names_is_asked_about(tmp_path):
    path = saved(tmp_path, "xlsx", "town,name,\nUlm,Ann,Lee\nBern,Bo,Ray\n", "B1:C1")
    with pytest.raises(ph.DataError, match=r"header=\[0, 1\] .* or header=0"):
        ph.read(path)
    assert ph.read(path, header=0)[0] == {"town": "Ulm", "name": "Ann", "name_2": "Lee"}


def test_a_warning_points_at_the_line_that_read_the_file(tmp_path):
    with pytest.warns(ph.PackhorseWarning) as caught:
        ph.read(saved(tmp_path, "csv", HEADER + BODY * 3 + "Wien,many,2\n"))
    assert [each.filename for each in caught] == [__file__]


def test_a_first_row_of_missing_values_is_data_even_under_names_that_repeat(tmp_path):
    path = saved(tmp_path, "csv", "town,n,n\nWien,absent,sick\n" + BODY)
    assert ph.read(path, missing=["absent", "sick"])[0] == {"town": "Wien", "n": None, "n_2": None}


def test_a_merged_title_with_a_date_beside_it_is_no_part_of_the_names(tmp_path):
    assert list(ph.read(saved(tmp_path, "xlsx", "Towns,,May\n" + HEADER + BODY, "A1:B1"))) == ROWS
