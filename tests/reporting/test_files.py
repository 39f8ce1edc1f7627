"""The command, and the files that it and ``save`` write."""

import os

import pytest
import scan_files
from helpers import numbers, photos, write_jsonl

import packhorse as ph
from packhorse.reporting.report import report


@pytest.fixture
def command(command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: command("report", *arguments, "--loader-seconds", "0")


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [{"text": f"text {n}"} for n in range(5)])


def test_the_command_writes_both_files_even_if_a_finding_is_serious(command, corpus, tmp_path):
    flags = ("--datasheet", "sheet.md", "--tokenizer", "bytes", "--title", "Mine", "--no-packing")
    code, out, _ = command(f"train={corpus}", f"test={corpus}", "-o", "new/r.html", *flags)
    assert (code, out) == (0, "Audit: 1 serious finding.\nWrote new/r.html and sheet.md.\n")
    page = (tmp_path / "new/r.html").read_text(encoding="utf-8")
    assert "<title>Mine</title>" in page
    assert "Packing is ruled out" in page
    assert "| `train` | 5 | 35 |" in (tmp_path / "sheet.md").read_text(encoding="utf-8")


def test_the_command_shows_masks_on_scans(command, tmp_path):
    scan_files.pairs(tmp_path, [3, 4])
    assert command("ct_*.nii.gz", "--masks", "seg_*.nii")[0] == 0
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count(" here, in colour") == 2


@pytest.mark.skipif(os.name == "nt", reason="a name can't hold an escape code")
def test_escape_codes_in_names_do_not_reach_the_terminal(command, tmp_path):
    name = "a\x1b[2J.md"
    (tmp_path / name).write_text("Some text.")
    for target, expected in ((name, 1), ("b\x1b[2J.html", 0)):
        code, out, err = command(name, "-o", target)
        assert code == expected
        assert "\x1b" not in out + err
        assert "\\x1b[2J" in out + err


def test_the_command_checks_both_files_before_it_writes_either(command, corpus, tmp_path):
    assert "same file" in command(corpus, "-o", "x.md", "--datasheet", "./x.md")[2]
    assert "part of the data" in command(corpus, "--datasheet", corpus)[2]
    assert os.listdir(tmp_path) == ["a.jsonl"]


OPENED = {
    "read": lambda at: ph.read(at),
    "tokenized": lambda at: ph.read(at).tokenize("bytes").windows(2).batch(2),
    "cached": lambda at: ph.read(at).select_columns("text").cache(),
    "streamed": lambda at: ph.stream(at).shuffle(0),
    "mixed": lambda at: ph.mix({"a": ph.read(at), "b": ph.stream(at)}, weights={"a": 1, "b": 1}),
}


@pytest.mark.parametrize("how", OPENED)
def test_an_input_is_never_replaced_whatever_it_is_called(how, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts").mkdir()
    (source := tmp_path / "texts/a.md").write_text("Some text.")
    os.link(source, link := tmp_path / "link.html")
    made = report(OPENED[how]("texts"), loader_seconds=0)
    monkeypatch.chdir(tmp_path / "texts")
    for target in (source, link):
        for save in (made.save, made.save_datasheet):
            with pytest.raises(ph.PipelineError, match="part of the data"):
                save(target)
    assert source.read_text() == "Some text."


@pytest.mark.parametrize("opened", [ph.read, ph.stream])
def test_a_page_is_not_written_among_the_texts_that_are_read(opened, tmp_path):
    (tmp_path / "a.txt").write_text("Some text.")
    with pytest.raises(ph.PipelineError, match=r"would be taken for data.*by a pattern"):
        report(opened(tmp_path), tmp_path / "r.html", loader_seconds=0)
    report(opened(tmp_path / "*.txt"), tmp_path / "r.html", loader_seconds=0)
    assert [row["text"] for row in opened(tmp_path / "*.txt")] == ["Some text."]


def test_what_may_be_data_is_not_replaced(tmp_path):
    made = report(numbers(3), loader_seconds=0)
    numbers(3).save(tmp_path / "store")
    photos(tmp_path, {"cat": 1})
    targets = {"cat/0.png": "may be data", "store/r.html": "in a store", "cat": "is a folder"}
    for name, message in targets.items():
        with pytest.raises(ph.PipelineError, match=message):
            made.save(tmp_path / name)
    with pytest.raises(ph.PipelineError, match="local file"):
        made.save("s3://bucket/r.html")


def test_a_failed_write_leaves_the_earlier_page_and_nothing_else(tmp_path, monkeypatch):
    first = report(numbers(3), tmp_path / "r.html", loader_seconds=0)
    second = report(numbers(4), loader_seconds=0)

    def fail(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", fail)
        with pytest.raises(ph.DataError, match="Can't write .*r.html: No space"):
            second.save(tmp_path / "r.html")
    assert [each.read_text(encoding="utf-8") for each in tmp_path.iterdir()] == [first.html]
    assert second.save(tmp_path / "r.html").read_text(encoding="utf-8") == second.html


def test_a_new_datasheet_keeps_the_owners_answers(tmp_path):
    path = report(numbers(3), loader_seconds=0).save_datasheet(tmp_path / "sheet.md")
    path.write_text(path.read_text().replace("_Not answered._", "For counting.", 1))
    text = report(numbers(44), loader_seconds=0).save_datasheet(path).read_text()
    assert "| `data` | 44 |" in text
    assert text.count("For counting.") == text.count("### Purpose") == 1
