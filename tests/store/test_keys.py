"""Other rows never come from an entry of the cache, and the same rows are not made twice."""

import dataclasses
import functools
import itertools
import os
import sys
import time
import types
from argparse import Namespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ids_in, numbers, output_of, python, write_jsonl
from PIL import Image

import packhorse as ph
from packhorse.formats import files
from packhorse.io import file_digests
from packhorse.sources.code_digest import digest_settings
from packhorse.util import hashing

UNSEEN = 41
"""A row of 100 that no trial makes, so that only the key can tell a change in it."""


def rewrite(path, old, new):
    """Replace some bytes, and leave the size and the time as they were."""
    before, data = path.stat(), path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def entries(cache):
    return len(list(cache.glob("store-*")))


class Fold:
    def __init__(self, indices):
        self.indices, self.reads, self.memo = indices, 0, {}

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, index):
        self.reads += 1
        self.memo[index + 0] = row = {"x": int(np.asarray(self.indices).reshape(-1)[index])}
        return row


def as_subset(indices):
    return pytest.importorskip("torch.utils.data").Subset(Fold(range(1000)), indices)


def as_frame(indices):
    return Fold(pytest.importorskip("pandas").DataFrame({"x": indices}))


@pytest.mark.parametrize("fold", [Fold, lambda rows: Fold(np.array(rows)), as_subset, as_frame])
def test_folds_of_one_size_and_fingerprint_are_kept_apart(fold, cache):
    one_other = [500 if n == UNSEEN else n for n in range(100)]
    for rows in [list(range(100)), list(range(100, 200)), one_other]:
        data = ph.from_dataset(fold(rows), fingerprint="v1")
        for _ in range(2):
            assert list(data.cache(workers=0)["x"]) == rows
    assert entries(cache) == 3


@dataclasses.dataclass(slots=True)
class Slotted:
    n: int
    out: str


class Scaler:
    def __init__(self, args):
        self.args = args

    @property
    def factor(self):
        return self.args.n

    def __call__(self, row):
        return changed(row, self.factor)


def changed(row, n):
    return {"x": n if row["x"] == UNSEEN else 0}


def helped(row, settings):
    return changed(row, settings.n)


def module_of(**values):
    vars(module := types.ModuleType("settings_of_a_run")).update(values)
    return module


@pytest.mark.parametrize(
    "holder", [Namespace, Slotted, module_of, lambda **values: type("Config", (), values)]
)
@pytest.mark.parametrize(
    "function",
    [
        lambda args: lambda row: changed(row, args.n),
        lambda args: lambda row: helped(row, args),
        lambda args: functools.partial(helped, settings=args),
        Scaler,
    ],
)
def test_a_versioned_map_follows_the_settings_that_it_reads_and_no_others(holder, function, cache):
    for n, out in [(1, "a"), (2, "a"), (1, "b")]:
        data = numbers(100).map(function(holder(n=n, out=out)), version=1)
        assert data.cache(workers=0)[UNSEEN]["x"] == n
    assert entries(cache) == 2


def test_a_setting_counts_as_it_is_when_the_rows_are_made():
    args = Namespace(n=1)
    data = numbers(100).map(lambda row: changed(row, args.n), version=1)
    for args.n in (1, 2):
        assert data.cache(workers=0)[UNSEEN]["x"] == args.n


@pytest.mark.parametrize("kind", [list, np.array, lambda table: dict(enumerate(table))])
def test_every_entry_of_a_large_table_counts(kind):
    def key(at):
        table = kind([int(n == at) for n in range(100_000)])
        return digest_settings(lambda row: table[row])

    assert key(50_001) == key(50_001) != key(50_002)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: ph.Vocab(["a", str(n)]),
        lambda n: ph.Vocab(["a"], lower=n == 1),
        lambda n: ph.Vocab(["a", str(n)]).encode,
        lambda n: ph.Classes(["a", n]),
        lambda n: ph.Classes(["a"], column=str(n)),
        lambda n: ph.Standardizer({"x": n}, {"x": 1}),
        lambda n: ph.from_dict({"x": [0, n]}),
        lambda n: ph.from_dict({"x": [0, n]}).map(dict),
        lambda n: numbers(9).shuffle(seed=n),
        lambda n: numbers(9).batch(n),
        lambda n: numbers(9).map(lambda row: {"y": n}),
        lambda n: numbers(9).apply(ph.Standardizer({"x": n}, {"x": 1})),
        lambda n: ph.from_generator(lambda: [{"x": n}]),
    ],
)
def test_the_contents_of_an_object_of_packhorse_count(make):
    def key(n):
        made = make(n)
        return digest_settings(lambda row: (row, made))

    assert key(1) == key(1) != key(2)


@pytest.mark.parametrize("made", [ph.Vocab(["a"]), ph.Classes(["a"]), numbers(3)], ids=repr)
def test_the_internals_of_an_object_of_packhorse_do_not_count(made):
    before = digest_settings(lambda row: made[row])
    made._new_in_a_later_release = 1
    made.__class__ = type("Renamed", (type(made),), {"__module__": type(made).__module__})
    assert digest_settings(lambda row: made[row]) == before


def test_a_wrapper_of_a_function_of_packhorse_is_the_users_code():
    def key(lower):
        return digest_settings(
            functools.wraps(ph.normalize)(lambda t: ph.normalize(t, lower=lower))
        )

    assert key(True) == key(True) != key(False)


def test_a_function_may_refer_to_the_dataset_that_it_maps():
    def key(n):
        data = numbers(3).map(lambda row: {"y": n * len(data)}, version=1)
        return data._pipeline.source.cache_key

    assert key(1) == key(1) != key(2)


def test_an_object_that_can_not_be_looked_into_hides_no_other_setting():
    class Closed:
        __slots__ = ()

        def __getattr__(self, name):
            raise KeyError(name)

    def key(n, closed=Closed()):  # noqa: B008
        return digest_settings(lambda row: (closed.a, n))

    assert key(1) == key(1) != key(2)


@pytest.mark.slow
def test_settings_are_the_same_in_every_process():
    code = """
        import argparse, logging, os, re
        from packhorse.sources.code_digest import digest_settings
        args = argparse.Namespace(words=set("abcdef"), many=set(map(str, range(2000))), pid=os.getpid())
        log, pattern = logging.getLogger(), re.compile("a")
        def function(row):
            log.debug(pattern.sub("", row))
            return row in args.words or row in args.many or row in {"x", "y", "z"}
        print(digest_settings(function))
    """
    seeds = [os.environ | {"PYTHONHASHSEED": seed} for seed in "12"]
    assert len({output_of(python(code), env=env) for env in seeds}) == 1


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("then", ["cache", "tokenize"])
def test_what_no_key_can_see_is_found_by_rows_made_afresh(monkeypatch, cache, batched, then):
    def late_rows(row):
        return {"text": os.environ["LETTER"] if row["x"] > 50 else "-"}

    def twice(columns):
        return {"text": [late_rows({"x": x})["text"] for x in columns["x"] for _ in "ab"]}

    function = twice if batched else late_rows
    data = numbers(100).map(function, batched=batched, remove_columns="x", version=1)
    made = []
    for letter in "aba":
        monkeypatch.setenv("LETTER", letter)
        made.append(data.cache() if then == "cache" else data.tokenize("bytes", eos=False))
    last = [each[-1].get("text") or chr(each[-1]["input_ids"][0]) for each in made]
    assert (last, entries(cache)) == (list("aba"), 2)


def test_a_folder_with_other_rows_is_refused_until_it_may_be_replaced(monkeypatch, tmp_path):
    data = numbers(3).map(lambda row: {"y": os.environ["LETTER"]}, version=1)
    monkeypatch.setenv("LETTER", "a")
    assert data.save(tmp_path / "s")["y"] == data.save(tmp_path / "s")["y"] == ["a"] * 3
    monkeypatch.setenv("LETTER", "b")
    with pytest.raises(ph.StoreError, match=r"holds other rows .* overwrite=True"):
        data.save(tmp_path / "s")
    assert data.save(tmp_path / "s", overwrite=True)["y"] == ["b"] * 3


def test_a_column_that_is_never_the_same_twice_is_kept_and_the_others_still_count(monkeypatch):
    data = numbers(9).map(lambda row: {"id": os.urandom(8), "y": os.environ["LETTER"]}, version=1)
    monkeypatch.setenv("LETTER", "a")
    assert data.cache()["id"] == data.cache()["id"]
    monkeypatch.setenv("LETTER", "b")
    assert data.cache()["y"] == ["b"] * 9


def test_trials_do_not_disturb_code_that_keeps_a_state():
    def numbered():
        counter = itertools.count()
        return numbers(50).map(lambda row: {"id": next(counter)}, version=1).cache(workers=0)

    assert list(numbered()["id"]) == list(numbered()["id"]) == list(range(50))


def test_an_entry_serves_where_its_code_can_no_longer_run(tmp_path):
    (path := tmp_path / "a").write_text("a")
    data = numbers(2).map(lambda row: {"y": path.read_text()}, version=1)
    data.cache()
    path.unlink()
    assert data.cache()["y"] == ["a", "a"]


def test_slow_code_makes_only_two_rows_for_a_hit(monkeypatch):
    calls = []

    def slow(row):
        calls.append(time.sleep(0.11 * (row["x"] in (0, 99))))
        return row

    numbers(100).map(slow, version=1).cache(workers=0)
    calls.clear()
    numbers(100).map(slow, version=1).cache(workers=0)
    assert len(calls) == 2


def test_tokenizers_of_one_class_and_version_are_kept_apart():
    class Scaled:
        def __init__(self, factor):
            self.factor = factor

        def encode(self, text):
            return [len(text) * self.factor]

    data = ph.from_dict({"text": ["ab"]})
    assert [ids_in(data.tokenize(Scaled(n), version=1)) for n in (1, 2)] == [[[2]], [[4]]]


def test_a_large_file_with_its_old_size_and_time_gives_its_new_rows(tmp_path, cache, monkeypatch):
    values = np.arange(4_300_000)
    np.save(path := tmp_path / "a.npy", values)
    time.sleep(0.06)
    assert ph.read(path)[1_234_567]["x"] == 1_234_567
    with monkeypatch.context() as patch:  # A warm cache is opened without reading the file.
        patch.setattr(file_digests, "digest_file", lambda file: sys.exit("It was read."))
        assert len(ph.read(path)) == len(values)
    path.chmod(0o600)
    assert (len(ph.read(path)), entries(cache)) == (len(values), 1)
    rewrite(path, values[1_234_567].tobytes(), np.int64(7).tobytes())
    assert ph.read(path)[1_234_567]["x"] == 7


def test_input_too_large_to_hash_is_known_by_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_SMALL_BYTES", 0)
    monkeypatch.setattr(hashing, "ALL_BYTES", 0)
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "a" * 1000}] * 1000)
    ph.read(path).tokenize("bytes")
    rewrite(path, b"aa", b"bb")
    assert ph.read(path).tokenize("bytes")[0]["input_ids"][0] == ord("b")


def test_parquet_in_place_with_its_old_size_and_time_is_cached_anew(tmp_path):
    texts = [f"row {n:06}" for n in range(100_000)]
    options = {"compression": "none", "use_dictionary": False}
    pq.write_table(pa.table({"text": texts}), path := tmp_path / "a.parquet", **options)
    ph.read(path, cache=False).cache()
    rewrite(path, b"row 012345", b"row 054321")
    assert ph.read(path, cache=False).cache()[12_345]["text"] == "row 054321"


def test_an_image_with_its_old_size_and_time_is_decoded_anew(tmp_path):
    Image.new("RGB", (1, 1), (77, 77, 77)).save(tmp_path / "a.bmp")
    ph.read(tmp_path).cache()
    rewrite(tmp_path / "a.bmp", bytes([77] * 3), bytes([88] * 3))
    assert ph.read(tmp_path).cache()[0]["image"].getpixel((0, 0)) == (88, 88, 88)
