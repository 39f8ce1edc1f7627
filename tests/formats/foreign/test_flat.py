import json
import sys

import numpy as np
import pytest
from formats.foreign.writers import EOS, llm_c, llm_c_shards, some_documents
from helpers import ids_in, loader, real, same_batches

import packhorse as ph
from packhorse.cli.main import main
from packhorse.formats.foreign import flat
from packhorse.store import parts


def bare(path, ids):
    np.array(ids, "<u2").tofile(path)
    return path


def test_nanogpt_s_shakespeare_is_the_text_that_it_was_made_from():
    text, folder = real("text/shakespeare.txt").read_text(), real("formats/nanogpt")
    letters = np.array(sorted(set(text)))
    assert (
        "".join(letters[np.concatenate(ids_in(ph.read(folder, dtype="uint16", split="all")))])
        == text
    )
    lines = ph.read(folder, dtype="uint16", eos=0, split="all")
    assert ["".join(letters[ids]) for ids in ids_in(lines)] == text.splitlines(keepends=True)


@pytest.mark.parametrize("size", [1, 2, 7, 30, 10_000])
def test_documents_begin_with_the_token_and_go_on_across_shards(tmp_path, monkeypatch, size):
    monkeypatch.setattr(flat, "_AT_ONCE", 16)
    documents = [*some_documents(5, longest=12), [], [99]]
    data = ph.read(llm_c_shards(tmp_path, documents, size), eos=EOS)
    assert ids_in(data) == [[EOS, *each] for each in documents]
    assert data.eos_id == EOS
    before = sum(len(each) + 1 for each in documents[:-1])
    assert f"train_{before // size:06}.bin, row" in data.origin(6)


@pytest.mark.parametrize(
    ("write", "ids", "eos_at", "documents"),
    [
        (bare, [1, 9, 9, 2, 3, 9], None, [[1, 9], [9], [2, 3, 9]]),
        (bare, [1, 9, 2], None, [[1, 9], [2]]),
        (bare, [1, 9], None, [[1, 9]]),
        (bare, [9, 1, 9, 2], None, [[9, 1], [9, 2]]),
        (bare, [9, 1], None, [[9, 1]]),
        (bare, [1, 9, 2], "start", [[1], [9, 2]]),
        (llm_c, [1, 9, 2, 9], None, [[1], [9, 2], [9]]),
        (llm_c, [1, 9, 2, 9], "end", [[1, 9], [2, 9]]),
    ],
)
def test_where_the_token_stands(tmp_path, write, ids, eos_at, documents):
    path = write(tmp_path / "a.bin", ids)
    assert ids_in(ph.read(path, dtype=np.uint16, eos=9, eos_at=eos_at)) == documents


def test_without_the_token_a_file_is_a_row_and_windows_run_across_them(tmp_path):
    for name, ids in [("a", range(70000, 70050)), ("b", []), ("c", range(70050, 70100))]:
        llm_c(tmp_path / f"{name}.bin", ids, "uint32")
    data = ph.read(tmp_path)
    assert (len(data), data.origin(2)) == (3, str(tmp_path / "c.bin"))
    whole = ph.from_tokens(np.arange(70000, 70100))
    assert same_batches(*(loader(d.windows(7).shuffle().batch(3)) for d in (data, whole)))


def test_the_documents_are_searched_for_once_and_again_after_a_change(tmp_path, cache):
    path = bare(tmp_path / "a.bin", [1, 9, 2, 9])
    for _ in range(2):
        assert ids_in(ph.read(path, dtype="uint16", eos=9)) == [[1, 9], [2, 9]]
        assert len(list(cache.glob("store-*"))) == 1
    assert ids_in(ph.read(path, dtype="uint16", eos=2)) == [[1, 9, 2], [9]]
    assert ids_in(ph.read(bare(path, [1, 2, 9, 9]), dtype="uint16", eos=9)) == [[1, 2, 9], [9]]


def test_an_interrupted_search_goes_on(tmp_path, monkeypatch):
    from packhorse.store.parts import Parts

    monkeypatch.setattr(flat, "_AT_ONCE", 4)
    path, add, added = bare(tmp_path / "a.bin", [1, 2, 9] * 6), Parts.add, []

    def interrupted(self, part):
        added.append(part)
        if len(added) == 3:
            raise KeyboardInterrupt
        add(self, part)

    monkeypatch.setattr(Parts, "add", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ph.read(path, dtype="uint16", eos=9)
    assert ids_in(ph.read(path, dtype="uint16", eos=9)) == [[1, 2, 9]] * 6
    assert len(added) == 5 + 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, 'name their type, as in dtype="uint16"'),
        ({"dtype": "uint32"}, "6 bytes are no whole number of uint32"),
        ({"dtype": "float16"}, "type of whole numbers"),
        ({"dtype": "u-16"}, "type of whole numbers"),
        ({"dtype": "uint16", "eos": 5}, "the id 5 does not occur"),
        ({"dtype": "uint16", "eos": 70000}, "has no id 70000"),
        ({"dtype": "uint16", "eos": "</s>"}, "eos must be a whole number"),
        ({"dtype": "uint16", "eos_at": "end"}, "pass that too"),
        ({"dtype": "uint16", "rows": "line"}, "marks their documents is eos="),
    ],
)
def test_options_that_do_not_fit_are_refused(tmp_path, options, message):
    with pytest.raises(ph.PackhorseError, match=message):
        ph.read(bare(tmp_path / "a.bin", [1, 2, 3]), **options)


def test_a_header_must_agree_with_dtype_and_with_the_other_files(tmp_path):
    with pytest.raises(ph.DataError, match="its header says uint16, not uint32"):
        ph.read(llm_c(tmp_path / "a.bin", [1, 2]), dtype="uint32")
    bare(tmp_path / "b.bin", [1])
    with pytest.raises(ph.DataError, match=r"b\.bin is damaged.*lacks the header"):
        ph.read(tmp_path, dtype="uint16")


def test_another_name_needs_the_format(tmp_path):
    path = bare(tmp_path / "a.tokens", [1, 2])
    with pytest.raises(ph.PipelineError, match='pass format="bin" too'):
        ph.read(path, dtype="uint16")
    assert ids_in(ph.read(path, dtype="uint16", format="nanogpt")) == [[1, 2]]


def test_a_wrong_token_can_not_have_whole_shards_copied(tmp_path, monkeypatch):
    monkeypatch.setenv("PACKHORSE_MAX_JOINED_BYTES", "100")
    with pytest.raises(ph.DataError, match=r"at most 100 B.*Check eos="):
        ph.read(llm_c_shards(tmp_path, [range(1, 99)], 20), eos=3)


def test_the_command_line(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["packhorse", *map(str, arguments)])
        with pytest.raises(SystemExit):
            main()
        return capsys.readouterr()

    path = bare(tmp_path / "a.bin", [*range(1, 60000), 0] * 2)
    assert '--dtype "uint16"' in run("inspect", path).err
    facts = json.loads(run("inspect", path, "--dtype", "uint16", "--json").out)
    assert (facts["format"], facts["rows"], len(facts["head"][0]["input_ids"])) == ("bin", 1, 65536)
    assert "list of int" in run("inspect", path, "--dtype", "uint16", "--eos", 0).out
    facts = json.loads(run("load", path, "--dtype", "uint16", "--eos", 0, "--json").out)
    assert (facts["documents"], facts["tokens"]) == (2, 120000)


def test_an_index_that_was_begun_in_other_steps_is_begun_again(tmp_path, monkeypatch):
    np.array([1, 2, 0] * 20, np.uint16).tofile(tmp_path / "a.bin")
    real = parts.Parts.add

    def interrupted(self, part):
        real(self, part)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(flat, "_AT_ONCE", 30)
        patch.setattr(parts.Parts, "add", interrupted)
        with pytest.raises(KeyboardInterrupt):
            ph.read(tmp_path / "a.bin", dtype="uint16", eos=0)
    monkeypatch.setattr(flat, "_AT_ONCE", 6)
    assert len(ph.read(tmp_path / "a.bin", dtype="uint16", eos=0)) == 20
