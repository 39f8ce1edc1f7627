import bz2
import gzip
import lzma
import re

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packhorse as ph
from packhorse.io import decoding

TEXT = "Café one\ntwo বাংলা\n\n \n\n  three\u2028still three\n"
ROWS = {
    "file": [TEXT],
    "line": ["Café one", "two বাংলা", "  three\u2028still three"],
    "paragraph": ["Café one\ntwo বাংলা", "  three\u2028still three"],
}
SAVED = {
    "plain.txt": TEXT.encode(),
    "windows.TXT": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.txt": TEXT.replace("\n", "\r").encode(),
    "notepad.txt": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "big-endian.txt": ("\ufeff" + TEXT).encode("utf-16-be"),
    "wide.txt": TEXT.encode("utf-32"),
    "two-members.txt.gz": gzip.compress(TEXT.encode()[:4]) + gzip.compress(TEXT.encode()[4:]),
    "a.txt.bz2": bz2.compress(TEXT.encode()),
    "a.txt.xz": lzma.compress(TEXT.encode()),
    "a.txt.zst": pa.compress(TEXT.encode(), "zstd", asbytes=True),
    "no [ending]": TEXT.encode(),
}


def read(tmp_path, data, name="a.txt", **options):
    (tmp_path / name).write_bytes(data)
    return ph.read(tmp_path / name, **options)


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_rows_however_it_was_saved(tmp_path, name, rows):
    assert read(tmp_path, SAVED[name], name, rows=rows)["text"] == ROWS[rows]


def test_a_separator_cuts_documents_and_blank_ones_are_counted(tmp_path):
    data = read(
        tmp_path,
        b"a\n<|endoftext|>\nb<|endoftext|><|endoftext|>c<|endoftext|>\n",
        separator="<|endoftext|>",
    )
    assert data["text"] == ["a\n", "\nb", "c"]
    assert data.counts == {"blank_skipped": 1}
    assert data.origin(2) == f"{tmp_path / 'a.txt'}, line 3"


@settings(max_examples=60)
@given(
    st.text("ab-é \r\n\n", min_size=1, max_size=40),
    st.integers(1, 9),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_rows_and_lines_do_not_depend_on_the_block_size(tmp_path_factory, tail, block, encoding):
    folder = tmp_path_factory.mktemp("blocks")
    # The first read is always large enough to tell the encoding.
    written = "x" * (4094 if encoding == "utf-8" else 2045) + tail
    text = written.replace("\r\n", "\n").replace("\r", "\n")
    paragraphs = re.finditer(r"(?m)^.*\S.*(\n.*\S.*)*", text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "BLOCK_BYTES", block)
        data = read(folder, written.encode(encoding), rows="paragraph")
        found = [(row["text"], data.origin(n).rpartition(" ")[2]) for n, row in enumerate(data)]
        assert found == [(m[0], str(text.count("\n", 0, m.start()) + 1)) for m in paragraphs]
        for option, cut in (({"rows": "line"}, "\n"), ({"separator": "--"}, "--")):
            expected = [piece for piece in text.split(cut) if piece.strip()]
            assert ph.read(folder, **option)["text"] == expected


def test_line_ends_can_be_kept(tmp_path):
    assert read(tmp_path, b"a\r\nb\r", line_ends="keep")["text"] == ["a\r\nb\r"]


@pytest.mark.parametrize("rows", ROWS)
def test_invalid_utf8_names_the_line_and_the_way_out(tmp_path, cache, rows):
    data = "one\n\ntwo\ncafé\n".encode("cp1252")
    with pytest.raises(ph.DataError) as error:
        read(tmp_path, data, rows=rows)
    assert str(error.value) == (
        f"{tmp_path / 'a.txt'}, line 4: expected UTF-8 text, found the byte 0xE9. Pass the file's "
        "encoding as encoding=."
    )
    assert not list(cache.iterdir())
    assert "café" in read(tmp_path, data, rows=rows, encoding="cp1252")[-1]["text"]


def test_an_encoding_that_was_named_and_fails_is_not_advised_again(tmp_path):
    with pytest.raises(ph.DataError, match=r"line 2: expected cp1252 text.* as encoding=\.$"):
        read(tmp_path, "a\n、\n".encode("shift_jis"), encoding="cp1252")


@pytest.mark.parametrize(
    "names",
    [
        ("train.en", "train.de"),
        ("questions.txt", "answers.txt"),
        ("en/a.txt", "de/a.txt"),
        ("eng_Latn.txt", "ben_Beng.txt"),
    ],
)
@pytest.mark.parametrize("opened", [ph.read, ph.stream])
def test_the_sides_of_a_parallel_text_are_not_shifted(tmp_path, names, opened):
    sides = [["one", "", "three", "four", ""], ["eins", "zwei", " ", "vier", "fünf"]]
    for name, lines in zip(names, sides, strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")

    def lines_of(name, **options):
        return [
            row["text"] for row in opened(tmp_path / name, format="text", rows="line", **options)
        ]

    for name, lines in zip(names, sides, strict=True):
        with pytest.raises(ph.DataError, match='line 2 is blank in only one.*blank_lines="keep"'):
            lines_of(name)
        assert lines_of(name, blank_lines="keep") == lines
        assert lines_of(name, blank_lines="drop") == list(filter(str.strip, lines))


@pytest.mark.parametrize("names", [("1.txt", "2.txt"), ("xaa", "xab"), ("train.txt", "test.txt")])
def test_shards_and_splits_of_one_length_are_no_sides(tmp_path, names):
    (tmp_path / names[0]).write_text("a\n\nb\nc\n")
    (tmp_path / names[1]).write_text("d\ne\n\nf\n")
    assert ph.read(tmp_path / names[1], format="text", rows="line")["text"] == ["d", "e", "f"]


def test_utf16_without_a_mark_is_not_taken_for_utf8(tmp_path):
    with pytest.raises(
        ph.DataError, match=r"line 1: expected UTF-8 text, found the byte 0x00\. Pass"
    ):
        read(tmp_path, "some text".encode("utf-16-le"))
    assert read(tmp_path, "some text".encode("utf-16-le"), encoding="utf-16-le")["text"] == [
        "some text"
    ]


@pytest.mark.parametrize("name", [name for name in SAVED if name.count(".") == 2])
def test_a_cut_archive_is_an_error_and_not_a_short_file(tmp_path, name):
    with pytest.raises(ph.DataError, match="can't be read"):
        read(tmp_path, SAVED[name][:-6], name)


def test_a_row_past_the_limit_is_refused_before_it_is_inflated(tmp_path):
    bomb = gzip.compress(b"a" * 2**20) * 20_000
    for rows in ("file", "line"):
        with pytest.raises(ph.DataError, match=r"at most 3\.0 MB.*max_row_bytes="):
            read(tmp_path, bomb, "a.txt.gz", rows=rows, max_row_bytes=3_000_000)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": "word"}, 'rows must be one of None, "file", "line", "paragraph", found "word"'),
        ({"rows": "line", "separator": "x"}, "Pass one of them"),
        ({"separator": ""}, "separator must be some text"),
        ({"encoding": "klingon"}, "encoding must name an encoding"),
        ({"columns": "body"}, 'There is no column "body". The columns are: "text"'),
        ({"format": "jsonl", "rows": "line"}, "rows= does not apply to JSON Lines"),
    ],
)
def test_options_that_make_no_sense_are_refused(tmp_path, options, message):
    with pytest.raises(ph.PackhorseError, match=message):
        read(tmp_path, b"a", **options)
