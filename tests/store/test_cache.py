import errno
import gc
import logging
import os
import pickle
import subprocess

import pytest
from helpers import eventually, ids_in, output_of, python, same_batches, write_jsonl

import packhorse as ph
from packhorse.store import cache as caches
from packhorse.store import manifest, parts
from packhorse.util import progress

# Logs each text that it encodes, and dies at the one that argv[3] names.
BUILD = """
    import os, sys, time
    import packhorse as ph
    from packhorse.formats import files
    from packhorse.io import decoding
    from packhorse.store import parts
    decoding.BLOCK_BYTES, parts.PART_BYTES, files._SMALL_BYTES = 500, 9000, 0

    class Logging:
        def encode(self, text):
            if text == sys.argv[3]:
                os._exit(9)
            with open(sys.argv[2], "a") as log:
                print(text, file=log)
            time.sleep(0.001)
            return [int(text)]

    docs = ph.read(sys.argv[1]).tokenize(Logging(), version=1)
    assert [int(row["input_ids"][0]) for row in docs] == list(range(1000))
"""


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [{"text": str(n)} for n in range(1000)])


def test_only_a_change_rebuilds_and_the_reason_is_given(tmp_path, caplog):
    caplog.set_level(logging.INFO, "packhorse")
    path = tmp_path / "a.txt"

    def tokenized(**options):
        caplog.clear()
        return ids_in(ph.read(path).tokenize("bytes", **options)), caplog.messages

    path.write_text("a")
    assert tokenized() == ([[97, 256]], [f"Reading {path}", f"Tokenizing {path}"])
    assert tokenized() == ([[97, 256]], [])
    assert tokenized(eos=False) == ([[97]], [f"Tokenizing {path} (the options changed)"])
    before = path.stat()
    path.write_text("b")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    ids, messages = tokenized()
    assert (ids, messages[-1]) == ([[98, 256]], f"Tokenizing {path} (the input changed)")


def test_other_data_in_memory_is_not_called_a_change(caplog):
    caplog.set_level(logging.INFO, "packhorse")
    for text, eos in (("a", True), ("b", True), ("b", False)):
        ph.from_dict({"text": [text]}).tokenize("bytes", eos=eos)
    reasons = [message.removeprefix("Tokenizing data in memory") for message in caplog.messages]
    assert reasons == ["", "", " (the options changed)"]


def test_a_file_has_its_reason_when_everything_changes(tmp_path, caplog):
    caplog.set_level(logging.INFO, "packhorse")
    (path := tmp_path / "a.txt").write_text("a")
    ph.read(path).tokenize("bytes")
    path.write_text("other words")
    ph.read(path).tokenize(ph.Vocab.fit(ph.read(path), min_freq=1), eos=False)
    assert caplog.messages[-1].endswith("(the input and the tokenizer changed)")


def test_different_selections_and_values_never_share_an_entry():
    data = ph.from_dict({"text": ["a", "b"], "other": ["c", "d"]})
    variants = [data.take(1), data.skip(1), data.select([1, 0]), ph.from_dict({"text": ["e"]})]
    variants.append(data.rename_columns({"text": "other", "other": "text"}))
    assert [ids_in(each.tokenize("bytes"))[0][0] for each in variants] == list(b"abbec")


@pytest.mark.slow
def test_processes_that_start_at_once_build_once(tmp_path, corpus, cache):
    started = [subprocess.Popen(python(BUILD, corpus, tmp_path / "log", "-")) for _ in range(3)]
    assert [process.wait(120) for process in started] == [0, 0, 0]
    assert (tmp_path / "log").read_text().split() == [str(n) for n in range(1000)]
    assert len(list(cache.iterdir())) == 1


@pytest.mark.parametrize("torn", [False, True])
def test_a_build_whose_types_widen_goes_on_unless_its_files_are_torn(
    tmp_path, cache, tiny_parts, monkeypatch, torn
):
    rows = [{"x": n if n < 30 else [n, None][n % 2] if n < 60 else str(n)} for n in range(120)]
    path, add, added = write_jsonl(tmp_path / "a.jsonl", rows), parts.Parts.add, []

    def interrupted(self, part):
        added.append(len(part.table))
        if len(added) == 8:
            raise KeyboardInterrupt
        add(self, part)

    path.write_text(path.read_text().replace("}", " " * 60 + "}"))
    monkeypatch.setattr(parts.Parts, "add", interrupted)
    with pytest.raises(KeyboardInterrupt):
        len(ph.read(path))
    before = sum(added)
    for file in cache.glob(".*.building/*/x.values.npy") if torn else ():
        file.write_bytes(file.read_bytes()[:-1])
    assert list(ph.read(path)) == rows
    assert (sum(added) - before == 120) == torn


@pytest.mark.slow
def test_a_killed_build_goes_on_from_its_finished_parts(tmp_path, corpus, cache):
    assert subprocess.run(python(BUILD, corpus, tmp_path / "first", "800")).returncode == 9
    assert [entry.status for entry in caches.entries()] == ["unfinished"]
    output_of(python(BUILD, corpus, tmp_path / "second", "-"))
    assert 700 < int((tmp_path / "second").read_text().split()[0]) <= 800
    assert len(list(cache.iterdir())) == 1


def test_a_file_size_limit_is_a_clear_error_and_leaves_nothing(corpus, cache):
    code = """
        import resource, sys, packhorse as ph
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        try:
            ph.read(sys.argv[1])
        except ph.StoreError as error:
            print(error)
    """
    assert "the disk is full" in output_of(python(code, corpus))
    assert not list(cache.iterdir())


@pytest.mark.parametrize("failing", [0, 3, 6])
def test_a_full_disk_at_any_point_leaves_nothing(corpus, cache, tiny_parts, monkeypatch, failing):
    calls = iter(range(1000))

    def fsync(_):
        if next(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(ph.StoreError, match=r"the disk is full.*PACKHORSE_CACHE"):
        ph.read(corpus).tokenize("bytes")
    assert not list(cache.iterdir())


def test_a_cache_that_can_not_be_made_is_a_clear_error(corpus, monkeypatch):
    monkeypatch.setenv("PACKHORSE_CACHE", str(corpus / "cache"))
    with pytest.raises(ph.StoreError, match="Can't write the store"):
        ph.read(corpus)


def test_the_output_of_unversioned_code_lasts_only_while_it_is_used(cache):
    class Scaled:
        def __init__(self, factor):
            self.encode = lambda text: [len(text) * factor]

    data = ph.from_dict({"text": ["ab"]})
    first, second = data.tokenize(Scaled(1)), data.tokenize(Scaled(2))
    assert (ids_in(first), ids_in(second)) == ([[2]], [[4]])
    assert not any(caches.remove(entry.name) for entry in caches.entries())
    del first, second
    gc.collect()
    assert not list(cache.iterdir())


def test_data_in_use_outlives_its_entry(corpus):
    docs = ph.read(corpus).tokenize("bytes")
    assert all([caches.remove(entry.name) for entry in caches.entries()])  # noqa: C419
    assert ids_in(docs)[999] == [*b"999", 256]


def test_slow_work_is_announced_before_its_first_part_is_done(monkeypatch, capsys):
    class Slow:
        def encode(self, text):
            eventually(lambda: "Tokenizing data in memory" in capsys.readouterr().err)
            return [1]

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)
    assert ids_in(ph.from_dict({"text": ["a"]}).tokenize(Slow())) == [[1]]


def test_progress_is_shown_only_for_long_work(corpus, tiny_parts, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1000)
    ph.read(corpus).tokenize("bytes")
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    ph.read(corpus).tokenize("bytes", eos=False)
    assert f"packhorse: Tokenizing {corpus} (the options changed): 2" in capsys.readouterr().err


def test_an_entry_that_is_removed_while_in_use_is_said_to_be_so(corpus):
    def batches():
        return ph.Loader(ph.read(corpus).tokenize("bytes").shuffle().batch(9), tensors="numpy")

    first = batches()
    list(first.take(2))
    state, sent = first.state_dict(), pickle.dumps(ph.read(corpus).tokenize("bytes"))
    for entry in caches.entries():
        caches.remove(entry.name)
    with pytest.raises(ph.StoreError, match=r"was removed while it was in use\. .* run this again"):
        pickle.loads(sent)  # As a worker that starts does.
    (again := batches()).load_state_dict(state)
    assert same_batches(again.take(3), first.take(3))


def test_an_entry_that_is_removed_while_it_is_opened_is_built_again(corpus, monkeypatch):
    ph.read(corpus).cache()
    real = manifest.read_manifest

    def removing(folder):
        monkeypatch.setattr(manifest, "read_manifest", real)
        found = real(folder)
        caches.remove(folder.name)
        return found

    monkeypatch.setattr(manifest, "read_manifest", removing)
    assert len(ph.read(corpus).cache()) == 1000
    assert manifest.read_manifest is real


def test_a_store_that_is_replaced_while_in_use_is_not_called_damaged(tmp_path):
    sent = pickle.dumps(ph.from_tokens([[1]]).save(tmp_path / "s"))
    ph.from_tokens([[2]]).save(tmp_path / "s", overwrite=True)
    with pytest.raises(ph.StoreError, match=r"s was replaced with other data .* Put the old one"):
        pickle.loads(sent)
