import os

import pytest
from helpers import write_jsonl

import packhorse as ph


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def test_a_folder_is_read_in_a_fixed_order_without_hidden_and_system_files(tmp_path):
    fill(tmp_path, "b.txt", "a/z.md", "a.txt", "B.txt")
    fill(tmp_path, ".DS_Store", "._a.txt", "Thumbs.db", "__MACOSX/a.txt", ".git/x", "a.txt~")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert ph.read(tmp_path)["text"] == ["B.txt", "a/z.md", "a.txt", "b.txt"]


def test_patterns_and_lists_keep_the_order_given(tmp_path):
    fill(tmp_path, "a/1.txt", "a/deep/2.txt", "a/__MACOSX/3.txt", "b.txt")
    data = ph.read([tmp_path / "b.txt", f"{tmp_path}/a/**/*.txt"])
    assert data["text"] == ["b.txt", "a/1.txt", "a/deep/2.txt"]


def test_notes_beside_the_data_are_left_out(tmp_path):
    fill(tmp_path, "README.md", "LICENSE", "_SUCCESS")
    write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}])
    assert ph.read(tmp_path)["text"] == ["a"]


def test_mixed_formats_must_be_chosen_among(tmp_path):
    fill(tmp_path, "notes.txt")
    write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}])
    with pytest.raises(ph.DataError, match=r"must have one format.*format="):
        ph.read(tmp_path)
    with pytest.warns(ph.PackhorseWarning, match=r"left out 1 file.*notes\.txt"):
        assert ph.read(tmp_path, format="jsonl")["text"] == ["a"]


def test_a_picture_is_not_read_as_text_unless_asked(tmp_path):
    fill(tmp_path, "a.pdf")
    with pytest.raises(ph.DataError, match='format="text"'):
        ph.read(tmp_path / "a.pdf")
    assert ph.read(tmp_path / "a.pdf", format="text")["text"] == ["a.pdf"]


def test_paths_that_give_no_rows_or_repeat_them_are_refused(tmp_path):
    fill(tmp_path, "a.txt")
    (tmp_path / "empty").mkdir()
    (tmp_path / "none.jsonl").touch()
    os.mkfifo(tmp_path / "pipe")
    for paths, message in [
        (tmp_path / "*.parquet", r'No file matches ".*\*\.parquet"'),
        (tmp_path / "empty", "No file matches"),
        ([], "list of paths is empty"),
        (42, "Expected a file"),
        (tmp_path / "none.jsonl", "has no rows"),
        (tmp_path / "pipe", "not a regular file"),
        ([tmp_path / "a.txt", tmp_path / "*.txt"], "named 2 times"),
    ]:
        with pytest.raises(ph.DataError, match=message):
            ph.read(paths)


def test_a_large_corpus_is_tokenized_without_a_copy_of_its_text(tmp_path, cache, tiny_parts):
    docs = ph.read(write_jsonl(tmp_path / "a.jsonl", [{"text": "abc"}] * 900)).tokenize("bytes")
    assert docs.num_tokens == 3600
    assert docs.origin(899).endswith("line 900")
    assert not list(cache.rglob("text.*"))


def test_a_file_that_changes_before_it_is_read_is_refused(tmp_path, tiny_parts):
    data = ph.read(write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}]))
    write_jsonl(tmp_path / "a.jsonl", [{"text": "longer"}])
    with pytest.raises(ph.DataError, match="has changed since"):
        len(data)
