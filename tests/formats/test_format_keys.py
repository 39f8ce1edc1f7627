"""The text by which users' stores know a format and its options."""

import dataclasses

import pytest

from packhorse.formats.options import ReadOptions
from packhorse.formats.registry import FORMATS
from packhorse.io.file import File

PLAIN = "Decoding(encoding=None, keep_line_ends=False, max_row_bytes=1000000000)"
NO_OPTIONS = "Options(types={}, missing={}, decimal=None)"
FIRST_RELEASE = [
    ("text", {}, f"Text(decoding={PLAIN}, separator=None, paragraphs=False)"),
    ("text", {"rows": "paragraph"}, rf"Text(decoding={PLAIN}, separator=b'\n\n', paragraphs=True)"),
    (
        "jsonl",
        {"encoding": "latin-1", "line_ends": "keep", "max_row_bytes": 9},
        "JsonLines(decoding=Decoding(encoding='iso8859-1', keep_line_ends=True, max_row_bytes=9))",
    ),
    (
        "csv",
        {"delimiter": ";", "header": [1, 2]},
        f"Tabular(grid=Delimited(decoding={PLAIN}, delimiter=';', quote='auto', "
        f"header=range(1, 3)), options={NO_OPTIONS})",
    ),
    (
        "xlsx",
        {"sheet": "b", "header": ["x"], "types": {"x": int}, "missing": -1},
        "Tabular(grid=Sheets(sheet='b', header=('x',)), "
        "options=Options(types={'x': 'int'}, missing={None: ('-1',)}, decimal='.'))",
    ),
    ("parquet", {}, "Parquet()"),
    ("arrow", {}, "Arrow()"),
    ("npy", {}, "NumPy()"),
    ("tar", {}, "Tar(max_row_bytes=1000000000)"),
]
NOT_OPTIONS = {"TypedFormat.classes", "Tabular.types", "Tabular.guessed", "Tabular.streamed"}
NOT_OPTIONS |= {"Delimited.markers", "Sheets.markers"}
"""These fields follow from the files, or from options that are in the key."""


def reader_of(format, **options):
    return ReadOptions.of(options).reader(FORMATS[format])


def with_one_field_changed(value):
    """Each field's name with a copy that differs only there, however deep the field lies."""
    for field in dataclasses.fields(value):
        if {f"{kind.__name__}.{field.name}" for kind in type(value).__mro__} & NOT_OPTIONS:
            continue
        inner = getattr(value, field.name)
        nested = dataclasses.is_dataclass(inner)
        for name, other in with_one_field_changed(inner) if nested else [(field.name, "another")]:
            yield name, dataclasses.replace(value, **{field.name: other})


@pytest.mark.parametrize(("format", "options", "key"), FIRST_RELEASE)
def test_a_key_is_the_text_that_the_first_release_stored(format, options, key):
    assert reader_of(format, **options).key == key


@pytest.mark.parametrize("format", [spec.name for spec in FORMATS.values() if spec.reader])
def test_every_option_of_a_reader_is_in_its_key(format):
    reader = reader_of(format, **({"rows": "line"} if format == "text" else {}))
    forgotten = [
        name
        for name, other in with_one_field_changed(reader)
        if (other.key, other.revision) == (reader.key, reader.revision)
    ]
    assert forgotten == []


def test_a_files_key_is_the_text_that_the_first_release_stored():
    file = File("a.png", 3, 7, "/data/a.png", ctime=8, inode=9)
    key = "File(name='a.png', size=3, modified=7, real='/data/a.png', span=None, member=None)"
    assert file.key == key
