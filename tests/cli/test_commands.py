import json
import re
import subprocess
import sys

import numpy as np
import pytest
from helpers import hub, ids_in, output_of, photos, python, real, write_jsonl

import packhorse as ph


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [{"text": "abc"}] * 5)


def test_load_prints_what_an_epoch_held(command, corpus):
    arguments = ("load", corpus, "--tokenizer", "bytes", "--pack", 8, "--batch", 2)
    code, out, _ = command(*arguments, "--json")
    facts = json.loads(out)
    assert (code, facts["documents"], facts["tokens"], facts["steps"]) == (0, 5, 20, 2)
    assert facts["padding"] == pytest.approx(4 / 24)
    assert facts["tokens_per_second"] > 0
    assert "padding            16.67%" in command(*arguments)[1]


@pytest.mark.slow
def test_load_on_the_real_corpus_in_a_process_of_its_own():
    options = [
        "--tokenizer",
        hub("openai-community/gpt2"),
        "--pack",
        "2048",
        "--batch",
        "8",
        "--json",
    ]
    facts = json.loads(
        output_of([sys.executable, "-m", "packhorse", "load", real("text/peps"), *options])
    )
    assert (facts["documents"], facts["tokens"]) == (694, 3_929_500)
    assert facts["padding"] < 0.01


def test_prepare_makes_a_store_that_read_and_load_open(command, corpus, tmp_path):
    prepare = ("prepare", corpus.parent, "--tokenizer", "bytes", "--out", tmp_path / "s")
    assert command(*prepare)[0] == command(*prepare)[0] == 0
    assert ids_in(ph.read(tmp_path / "s")) == [[97, 98, 99, 256]] * 5
    assert "--overwrite" in command(*prepare, "--eos", "none")[2]
    assert command(*prepare, "--eos", "none", "--overwrite")[0] == 0
    assert json.loads(command("load", tmp_path / "s", "--json")[1])["tokens"] == 15


def test_prepare_in_parts_says_whether_the_store_is_finished(command, tmp_path, monkeypatch):
    monkeypatch.setattr("packhorse.preparing.cuts.LEAST_BYTES", 1)
    paths = [write_jsonl(tmp_path / f"{text}.jsonl", [{"text": text}]) for text in "ab"]
    prepare = ("prepare", *paths, "--tokenizer", "bytes", "--out", tmp_path / "s", "--json")
    assert json.loads(command(*prepare, "--part", "1/2")[1]) == {"part": "1/2", "finished": False}
    facts = json.loads(command(*prepare, "--part", "0/2")[1])
    assert (facts["finished"], facts["tokens"]) == (True, 4)
    assert ids_in(ph.read(tmp_path / "s")) == [[97, 256], [98, 256]]


def test_prepare_writes_megatron_and_can_name_both_formats(command, corpus, tmp_path):
    ids = np.array([97, 98, 99, 256] * 5, "<u2").tobytes()
    prepare = ("prepare", corpus, "--tokenizer", "bytes", "--format", "megatron", "--out")
    assert command(*prepare, tmp_path / "p")[0] == 0
    assert (tmp_path / "p.bin").read_bytes() == ids
    assert "--overwrite" in command(*prepare, tmp_path / "p")[2]
    assert command(*prepare, tmp_path / "p", "--overwrite")[0] == 0

    odd = corpus.rename(tmp_path / "a.txt")
    both = ("--format", "jsonl", "--out-format", "megatron", "--out", tmp_path / "q")
    assert command("prepare", odd, "--tokenizer", "bytes", *both)[0] == 0
    assert (tmp_path / "q.bin").read_bytes() == ids
    back = ("--format", "megatron", "--out-format", "store", "--out", tmp_path / "s")
    assert command("prepare", tmp_path / "q", *back)[0] == 0
    assert ids_in(ph.read(tmp_path / "s")) == [[97, 98, 99, 256]] * 5


def test_cache_lists_and_clears_only_what_it_made(command, corpus, cache):
    (cache / "mine.txt").write_text("keep")
    command("prepare", corpus, "--tokenizer", "bytes")
    assert f"5 rows of {corpus}, tokenized with bytes" in command("cache")[1]
    first, _ = json.loads(command("cache", "list", "--json")[1])["entries"]
    assert command("cache", "clear", "mine.txt")[0] == 1
    assert "Removed 1 store" in command("cache", "clear", first["name"])[1]
    assert "Removed 1 store" in command("cache", "clear")[1]
    assert [path.name for path in cache.iterdir()] == ["mine.txt"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["load", "no\x1b[2J\nthing"], r'No file matches "no\x1b[2J\nthing"'),
        (["load", "{}"], "Pass --tokenizer"),
        (["load", "{}", "--tokenizer", "./none"], "no tokenizer file"),
        (["load", "{}", "--tokenizer", "bytes", "--column", "body"], "with --column."),
        (["load", "{}", "--batch", "0"], "--batch must be a whole number of at least 1"),
        (["load", "{}", "--pack", "many"], "--pack"),
        (["prepare", "{}", "--part", "0/2"], "need --out"),
        (["prepare", "{}", "--out", "{}.s", "--part", "2/2"], "counted from 0"),
        (["prepare", "{}", "--out", "{}.s", "--out-format", "npy"], "--out-format must be one of"),
        (["prepare", "{}", "--out", "{}.s", "--format", "megatron"], "token ids"),
        (["prepare", "{}", "--out", "memory://a/b", "--format", "megatron"], "a store first"),
        (["lode"], "No such command"),
    ],
)
def test_a_mistake_is_one_line_and_a_non_zero_exit(command, corpus, arguments, message):
    code, out, err = command(*(argument.format(corpus) for argument in arguments))
    assert code != 0
    assert (out, err.count("\n")) == ("", 1)
    assert err.startswith("packhorse: error: ")
    assert message in err


@pytest.mark.slow
def test_the_demo_needs_no_torch_and_no_network(monkeypatch):
    code = """
        import socket, sys
        sys.modules["torch"] = sys.modules["huggingface_hub"] = socket.socket.connect = None
        from packhorse.cli.main import main
        main()
    """
    monkeypatch.setenv("PACKHORSE_PROGRESS", "0")
    done = subprocess.run(python(code, "demo"), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "every token once" in done.stdout


def test_a_command_imports_no_other():
    code = """
        import atexit, sys
        atexit.register(lambda: print(*sys.modules))
        from packhorse.cli.main import main
        main()
    """
    modules = set(output_of(python(code, "load", "--help")).split())
    assert "packhorse.cli.load" in modules
    assert not modules & {"packhorse.cli.inspect", "packhorse.cli.audit", "pyarrow", "numba"}


def test_a_misspelled_command_is_refused_and_help_lists_all(command):
    assert command("lod")[0] == 2
    listed = command("--help")[1].partition("Commands:")[2].strip().splitlines()
    names = "inspect audit report load prepare demo cache"
    assert [line.split()[0] for line in listed] == names.split()


def test_inspect_shows_what_was_understood(tmp_path, command):
    path = tmp_path / "t.csv"
    path.write_text("Orders\n\nid;pri\x1b[2Jce;note\n007;1,5;NA\n8;;[b]x\x1b\n", encoding="utf-16")
    code, out, _ = command("inspect", path, "--json", "--head", 1)
    facts = json.loads(out)
    assert (code, facts["format"], facts["rows"]) == (0, "csv", 2)
    expected = {"encoding": "utf-16", "delimiter": ";", "decimal": ",", "header_line": 3}
    assert facts["dialect"].items() >= expected.items()
    kinds = [(column["type"], column["missing"]) for column in facts["columns"]]
    assert kinds == [("string", 0), ("float", 1), ("string", 0)]
    assert facts["head"] == [{"id": "007", "pri\x1b[2Jce": 1.5, "note": "NA"}]
    code, out, _ = command("inspect", path, "--types", "id=int", "--missing", "NA")
    assert (code, "\x1b" in out) == (0, False)
    assert re.search(r"id +int +0\n.*float +1\nnote +string +1\n", out)


def test_an_ambiguous_table_names_the_flag_that_settles_it(tmp_path, command):
    (tmp_path / "t.csv").write_text("5,2\n3,4\n")
    code, _, error = command("inspect", tmp_path)
    assert (code, "--header none" in error) == (1, True)
    for flag, name in (("none", "column_1"), ("a,b", "a"), ("0", "5")):
        out = command("inspect", tmp_path, "--header", flag, "--json")[1]
        assert json.loads(out)["columns"][0]["name"] == name


def test_inspect_counts_the_classes_of_a_folder_without_decoding(tmp_path, command):
    (photos(tmp_path, {"cat": 2, "dog": 1}) / "dog/0.png").write_bytes(b"broken")
    facts = json.loads(command("inspect", tmp_path, "--json")[1])
    assert facts["columns"][1]["classes"] == {"cat": 2, "dog": 1}
    assert facts["head"][2] == {"image": "dog/0.png", "label": "dog"}


def test_inspect_counts_classes_whose_names_are_numbers(tmp_path, command):
    data = ph.from_dict({"stars": [1, 2, 2, 3, 3, 3]})
    data.apply(ph.Classes([1, 2, 3], "stars")).save(tmp_path / "store")
    (column,) = json.loads(command("inspect", tmp_path / "store", "--json")[1])["columns"]
    assert column["classes"] == {"1": 1, "2": 2, "3": 3}


def test_inspect_does_not_call_a_column_an_image_once_it_holds_something_else(command, tmp_path):
    data = ph.from_dict({"image": [b"P5 2 1 255 \x00\xff"]}).images("image", mode="L")
    data.save(tmp_path / "kept")
    data.map(lambda row: {"image": "a caption"}).save(tmp_path / "replaced")
    for store, expected in {"kept": "image", "replaced": "string"}.items():
        facts = json.loads(command("inspect", tmp_path / store, "--json")[1])
        assert facts["columns"][0]["type"] == expected
