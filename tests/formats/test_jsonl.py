import json
import math

import pytest
from helpers import ids_in, loader, output_of, python, real, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

import packhorse as ph

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=5,
)


@settings(max_examples=120)
@given(st.lists(st.lists(VALUES, min_size=1, max_size=3), min_size=1, max_size=4))
def test_a_value_comes_back_as_written_whatever_its_neighbours(tmp_path_factory, tiny_parts, files):
    folder = tmp_path_factory.mktemp("values")
    for number, values in enumerate(files):
        write_jsonl(folder / f"{number}.jsonl", [{"v": value} for value in values])
    # As JSON text, in which 1, 1.0 and true differ, and NaN equals itself.
    found = [row["v"] for row in ph.read(folder)]
    assert json.dumps(found) == json.dumps([value for values in files for value in values])


def test_what_arrow_would_change_is_kept(tmp_path):
    rows = [
        {"date": "2024-01-02", "big": 2**70, "mixed": 1, "tool": {"a": 1}, "word": "null"},
        {"date": "2024-01-03", "big": 1, "mixed": 2.5, "tool": {"b": None}, "word": "NA"},
    ]
    assert repr(list(ph.read(write_jsonl(tmp_path / "a.jsonl", rows)))) == repr(rows)


def test_files_with_different_columns_give_the_same_rows_in_either_order(tmp_path, tiny_parts):
    first = write_jsonl(tmp_path / "a.jsonl", [{"tags": [], "meta": None}] * 500)
    second = write_jsonl(tmp_path / "b.jsonl", [{"tags": [{"x": 1}], "meta": {}, "extra": 3}])
    forwards, backwards = list(ph.read([first, second])), list(ph.read([second, first]))
    assert forwards[0] == backwards[1] == {"tags": [], "meta": None, "extra": None}
    assert forwards[-1] == backwards[0] == {"tags": [{"x": 1}], "meta": {}, "extra": 3}


def test_marks_blank_lines_and_any_line_end_change_nothing(tmp_path):
    path = tmp_path / "a.NDJSON"
    path.write_bytes('\ufeff{"a": 1}\r\n\r\n  \r\ufeff{"a": 2}\n{"a": NaN} '.encode())
    data = ph.read(path)
    assert data["a"][:2] == [1, 2]
    assert math.isnan(data[2]["a"])
    assert data.origin(1) == f"{path}, line 4"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', r"expected one JSON object on each line.*Unterminated string"),
        (b'{"text": "a"} {"text": "b"}', "Extra data at character 15"),
        (b'["a"]', r"expected one JSON object on each line, found \['a'\]"),
        (b"[", "one object on each line"),
        (b'{"text": "\xff"}', "expected UTF-8 text, found the byte 0xFF"),
        (b'{"text": "\\ud83d"}', "half of a surrogate pair"),
        (b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deeply"),
        (b"\x1b[2J", r"\\x1b\[2J"),
    ],
    ids=range(8),
)
def test_a_broken_line_is_named(tmp_path, cache, tiny_parts, line, message):
    path = tmp_path / "a.jsonl"
    path.write_bytes(b'{"text": "fine"}\n' * 1203 + line + b"\n")
    with pytest.raises(ph.DataError, match=rf"a\.jsonl, line 1,204: .*{message}"):
        ph.read(path).tokenize("bytes")
    assert not list(cache.iterdir())


def test_columns_are_chosen_in_order_and_a_missing_one_lists_those_there_are(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"a": 1, "b": 2, "c": 3}])
    assert list(ph.read(path, columns=["c", "a"])[0].items()) == [("c", 3), ("a", 1)]
    with pytest.raises(ph.DataError, match='no column "d". The columns are: "a", "b", "c"'):
        ph.read(path, columns=["a", "d"])


def test_token_ids_in_a_file_can_be_packed(tmp_path):
    rows = [{"input_ids": [1, 70_000]}, {"input_ids": None}, {"input_ids": []}, {"input_ids": [3]}]
    data = ph.read(write_jsonl(tmp_path / "a.jsonl", rows))
    assert ids_in(data) == [[1, 70_000], [], [], [3]]
    assert loader(data.pack(3).batch(1))[0]["input_ids"].tolist() == [[1, 70_000, 3]]


@pytest.mark.parametrize("ids", [[1, -100], [1, None], [1.5], "text"])
def test_bad_token_ids_in_a_file_are_named(tmp_path, ids):
    data = ph.read(write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1]}, {"input_ids": ids}]))
    with pytest.raises(ph.DataError, match='line 2, column "input_ids": expected a list of whole'):
        data.pack(4)


def test_real_chats_equal_what_json_reads():
    path = real("chat/messages/tool_calls.jsonl")
    assert list(ph.read(path)) == [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    "odd",
    [
        '{"n": 1.0}',
        '{"n": 1, "x": 2}',
        '{"n": 18446744073709551616}',
        '{"n": "1"}',
        '{"n": 1, "s": 5}',
        '{"n": 1, "x": NaN}',
        '{"n": 1, "n": 2}',
        '{"n": true}',
        "{}",
        '{"n": 1, "s": "\\u0000\\ud83d\\ude00"}',
    ],
)
@pytest.mark.parametrize(
    ("rows", "text"), [(400, "2024-01-31"), (9, "é\n" * 9000)], ids=["short", "long"]
)
def test_one_odd_row_among_many_flat_ones_stays_as_written(tmp_path, odd, rows, text):
    lines = [json.dumps({"n": n, "x": (n + 0.5) / 7e9, "s": text}) for n in range(rows)]
    (tmp_path / "a.jsonl").write_text("\n".join([*lines, odd]))
    expected = [dict.fromkeys("nxs") | json.loads(line) for line in [*lines, odd]]
    assert repr(list(ph.read(tmp_path))) == repr(expected)


def test_of_two_faults_the_earlier_is_named(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"t": 1}\n' * 5 + "{bad\n")
    (tmp_path / "b.jsonl").write_text('[{"t": 1},')
    with pytest.raises(ph.DataError, match=r"a\.jsonl, line 6"):
        ph.read(tmp_path)


@pytest.mark.parametrize("after", [0, 300_000])
def test_a_row_that_is_too_long_is_named_by_its_own_line(tmp_path, after):
    write_jsonl(tmp_path / "a.jsonl", [{"t": "a"}] * 2 + [{"t": "a" * 2000}] + [{"t": "a"}] * after)
    with pytest.raises(ph.DataError, match="from line 3: a row may have at most"):
        ph.read(tmp_path, max_row_bytes=1000)


def test_a_thread_reads_after_the_main_one_has_ended(tmp_path):
    for name in "ab":
        write_jsonl(tmp_path / f"{name}.jsonl", [{"t": name}])
    script = """
import threading, packhorse as ph
ph.read("a.jsonl")
def late():
    threading.main_thread().join()
    print(ph.read("b.jsonl")[0])
threading.Thread(target=late).start()
"""
    assert output_of(python(script), cwd=tmp_path) == "{'t': 'b'}\n"
