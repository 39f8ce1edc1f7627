import json

import pytest
from helpers import loader, real

import packhorse as ph

ROWS = [
    {"text": 'a "}" \\ [' * (n % 9), "n": [n, 0.5][n % 2], "meta": {"k": [{"a": None}, {}]}}
    for n in range(300)
]


@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_comes_back_as_written(tmp_path, tiny_parts, indent):
    (tmp_path / "a.json").write_text("\n" + json.dumps(ROWS, indent=indent), encoding="utf-16")
    data = ph.read(tmp_path / "a.json")
    assert repr(list(data)) == repr(ROWS)
    assert data.origin(2).endswith("line 27" if indent else "line 2")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"a": 1},\n{"a": 2', "line 2: the file ends before"),
        ('[{"a": 1}\n{"a": 2}]', "line 2: expected a comma"),
        ('[{"a": 1},\n"b"]', "line 2: expected an object"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2: expected the end of the file"),
        ('[{"a": 1,\n\n"b": oops}]', "line 3: expected a JSON object"),
        ("[]", "has no rows"),
    ],
)
def test_a_damaged_array_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(ph.DataError, match=message):
        ph.read(tmp_path / "a.json")


def test_whole_numbers_beside_fractions_are_floats_in_every_batch(tmp_path):
    (tmp_path / "a.json").write_text('[{"x": 1, "v": [0, 0]}, {"x": 2.5, "v": [0, 0.5]}]')
    for data in (ph.read(tmp_path), ph.read(tmp_path).map(lambda row: {"y": 0})):
        kinds = {str(batch[name].dtype) for batch in loader(data.batch(1)) for name in "xv"}
        assert kinds == {"float32"}


def test_real_conversations():
    path = real("chat/sharegpt/dummy_conversation.json")
    assert list(ph.read(path)) == json.loads(path.read_text(encoding="utf-8"))
