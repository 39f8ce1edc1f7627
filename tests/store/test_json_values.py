"""Columns of JSON text, which are spelled and parsed as Python's own ``json`` does it."""

import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from packhorse.store.values import parsed_as_json, to_python

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.slow
@given(st.lists(VALUES, max_size=4))
@example([1e16, [1e-7], {"a": 1e-5}, [float("nan"), 1], -float("inf"), [-0.0], None])
@example(["".join(map(chr, range(0x2100))), [10**30, -(2**63) - 1], {"1.5,": ":null,"}])
def test_json_is_written_and_read_as_python_does(values):
    values = [["a"]] * 20 + values
    array = parsed_as_json(values)
    assert array.storage.to_pylist() == [
        None if each is None else json.dumps(each, ensure_ascii=False, separators=(",", ":"))
        for each in values
    ]
    assert repr(to_python(array)) == repr(values)
