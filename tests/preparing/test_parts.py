import json
import os
import shutil
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import fsspec
import numpy as np
import pytest
from helpers import ROOT, ids_in, output_of, photos, python
from preparing import corpora
from preparing.corpora import CORPORA, files_in, in_one_process, in_parts, made, warned

import packhorse as ph
from packhorse.formats import jsonl
from packhorse.preparing import coordinator, cuts, join, pieces, prepare


@pytest.fixture
def built(monkeypatch):
    """The numbers of the pieces that are built."""
    numbers, keep = [], pieces.PieceFolder.keep

    def counting(self, piece, *rest):
        keep(self, piece, *rest)
        numbers.append(piece.number)

    monkeypatch.setattr(pieces.PieceFolder, "keep", counting)
    return numbers


@pytest.mark.parametrize(
    ("corpus", "tokenizer"),
    [
        pytest.param(corpus, tokenizer, marks=() if corpus is corpora.texts else pytest.mark.slow)
        for corpus in CORPORA
        for tokenizer in (None, "bytes")
    ],
)
def test_parts_make_the_bytes_and_warnings_of_one_process(corpus, tokenizer, tmp_path, tiny_pieces):
    folder, options = made(corpus, tmp_path)
    _, expected = warned(in_one_process, folder, tmp_path / "one", tokenizer, **options)
    assert in_parts(folder, tmp_path / "parts", tokenizer=tokenizer, **options) == expected
    assert files_in(tmp_path / "parts") == files_in(tmp_path / "one")
    assert sorted(os.listdir(tmp_path)) == ["corpus", "one", "parts"]


@pytest.mark.slow
@pytest.mark.parametrize("corpus", [corpora.lines, corpora.misfit])
def test_so_they_do_of_small_files_which_are_read_at_once(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(cuts, "LEAST_BYTES", 10_000)
    monkeypatch.setattr(jsonl, "SHARD_BYTES", 1000)
    folder, _ = made(corpus, tmp_path)
    _, expected = warned(in_one_process, folder, tmp_path / "one", "bytes")
    assert in_parts(folder, tmp_path / "parts", tokenizer="bytes") == expected != []
    assert files_in(tmp_path / "parts") == files_in(tmp_path / "one")


@pytest.mark.slow
@pytest.mark.parametrize("corpus", [corpora.lines, corpora.parquet])
def test_a_url_gets_the_same_bytes(corpus, tmp_path, tiny_pieces):
    folder, _ = made(corpus, tmp_path)
    local, _ = warned(in_one_process, folder, tmp_path / "one", "bytes")
    far, _ = warned(prepare, folder, f"memory://{tmp_path.name}/s", tokenizer="bytes")
    found = fsspec.filesystem("memory").cat(f"/{tmp_path.name}", recursive=True, on_error="omit")
    expected = {
        f"/{tmp_path.name}/s/{name}": data for name, data in files_in(tmp_path / "one").items()
    }
    assert found == expected
    assert ids_in(far) == ids_in(local)


def test_one_large_file_is_spread_and_its_rows_keep_their_lines(simple, tmp_path, built):
    assert prepare(simple, tmp_path / "s", part="1/2") is None
    assert built == [1, 3, 5]
    data = prepare(simple, tmp_path / "s", part="0/2")
    assert data["text"] == [f"{n:04} " * 9 for n in range(1000)]
    assert [data.origin(n) for n in (0, 500, 999)] == [
        f"{simple}, line {n}" for n in ("1", "501", "1,000")
    ]


def test_without_a_part_it_builds_what_is_missing_and_then_nothing(simple, tmp_path, built):
    prepare(simple, tmp_path / "s", tokenizer="bytes", part=(0, 4))
    for options in ({}, {}, {"part": (3, 4)}):
        assert len(prepare(simple, tmp_path / "s", tokenizer="bytes", **options)) == 1000
    assert built == [0, 4, 1, 2, 3, 5]
    assert sorted(os.listdir(tmp_path)) == ["a.jsonl", "s"]


def test_more_parts_than_pieces(simple, tmp_path):
    results = [prepare(simple, tmp_path / "s", part=(n, 9)) for n in reversed(range(9))]
    assert [result is None for result in results] == [True] * 8 + [False]


def test_pieces_of_other_input_or_ids_are_not_mixed_in(simple, tmp_path):
    out = tmp_path / "s"
    prepare(simple, out, tokenizer="bytes", part="0/2", eos=False)
    assert prepare(simple, out, tokenizer="bytes", part="1/2") is None
    simple.write_text(simple.read_text().replace("0", "a"))
    assert prepare(simple, out, tokenizer="bytes", part="0/2") is None
    data = prepare(simple, out, tokenizer="bytes", part="1/2")
    assert ids_in(data) == [
        [*(f"{n:04} " * 9).replace("0", "a").encode(), 256] for n in range(1000)
    ]
    assert sorted(os.listdir(tmp_path)) == ["a.jsonl", "s"]


@pytest.fixture(params=["folder", pytest.param("url", marks=pytest.mark.slow)])
def out(request, tmp_path):
    return str(tmp_path / "s") if request.param == "folder" else f"memory://{tmp_path.name}/s"


def test_another_store_is_replaced_only_when_asked(simple, out):
    prepare(simple, out)
    with pytest.raises(ph.StoreError, match="overwrite=True"):
        prepare(simple, out, tokenizer="bytes", part="0/2")
    in_parts(simple, out, tokenizer="bytes", overwrite=True)
    assert ph.read(out, verify=True).column_names == ["input_ids"]
    system, path = fsspec.url_to_fs(out)
    assert not system.glob(f"{path}/text.*")
    system.pipe(f"{path}/mine.txt", b"keep")
    with pytest.raises(ph.StoreError, match='also holds "mine.txt"'):
        prepare(simple, out, part="0/1", overwrite=True)
    system.rm(system.glob(f"{path}/*.[nj]*"))
    with pytest.raises(ph.StoreError, match="is not a store"):
        prepare(simple, out, part="0/1", overwrite=True)


def test_of_parts_that_finish_at_once_one_joins(simple, out, monkeypatch):
    barrier, joins = threading.Barrier(3), []
    fill, into = coordinator.Coordinator._build_missing, join.Join.into
    monkeypatch.setattr(
        coordinator.Coordinator, "_build_missing", lambda *a: (fill(*a), barrier.wait(60))
    )
    monkeypatch.setattr(join.Join, "into", lambda *a: (joins.append(1), into(*a)))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda n: prepare(simple, out, part=(n, 3)), range(3)))
    assert {len(result) for result in results if result is not None} == {1000}
    assert len(joins) == 1


def test_a_join_whose_pieces_another_has_joined_and_removed_succeeds(simple, out, monkeypatch):
    into = join.Join.into

    def overtaken(*arguments):
        monkeypatch.setattr(join.Join, "into", into)
        prepare(simple, out)
        next(arguments[0]._parts(()))

    monkeypatch.setattr(join.Join, "into", overtaken)
    assert len(prepare(simple, out, part="0/1")) == len(ph.read(out, verify=True)) == 1000


@pytest.mark.parametrize("again", [{}, {"part": "1/2"}])
def test_a_stopped_join_leaves_no_store_and_builds_nothing_again(
    simple, out, built, monkeypatch, again
):
    placed = join.Join._renumber_origins

    def stopping(self, table, piece):
        if piece.number == 4:
            raise KeyboardInterrupt
        return placed(self, table, piece)

    prepare(simple, out, part="0/2")
    with monkeypatch.context() as patch:
        patch.setattr(join.Join, "_renumber_origins", stopping)
        with pytest.raises(KeyboardInterrupt):
            prepare(simple, out, part="1/2")
    with pytest.raises(ph.PackhorseError):
        ph.read(out)
    assert prepare(simple, out, part="0/2") is None
    assert prepare(simple, out, **again)["text"] == [f"{n:04} " * 9 for n in range(1000)]
    assert len(built) == 6


def test_a_damaged_piece_is_named_and_then_rebuilt(simple, out, built):
    prepare(simple, out, part="0/2")
    system, path = fsspec.url_to_fs(out)
    (name,) = system.glob(f"{path[:-1]}.s.pieces/*/*/2/text.values.npy")
    system.pipe(name, system.cat(name)[:-1] + b"!")
    with pytest.raises(ph.StoreError, match="share 3 of 6 of .*a.jsonl, in .* is damaged"):
        prepare(simple, out)
    assert prepare(simple, out)["text"] == [f"{n:04} " * 9 for n in range(1000)]
    assert built == [0, 2, 4, 1, 3, 5, 2]


@pytest.mark.parametrize("row", [b"{broken", b'{"text": 5}', b'{"text": "\xff"}'])
def test_an_error_in_a_row_is_that_of_one_process(simple, tmp_path, row):
    text = simple.read_bytes().split(b"\n")
    simple.write_bytes(b"\n\n".join([*text[:800], row, *text[800:]]))
    with pytest.raises(ph.DataError) as alone:
        in_one_process(simple, tmp_path / "one", "bytes")
    with pytest.raises(ph.DataError, match="a.jsonl, line 1,601") as caught:
        prepare(simple, tmp_path / "s", tokenizer="bytes", part="0/1")
    assert str(caught.value) == str(alone.value)


@pytest.mark.slow
def test_a_store_or_a_folder_of_images_is_cut_by_rows(tmp_path, tiny_pieces):
    folder, options = made(corpora.texts, tmp_path)
    (folder / "z.txt").write_text("many lines\n" * 4000)
    ph.read(folder, **options).save(tmp_path / "raw")
    for name, tokenizer, more in (("raw", "bytes", {}), ("photos", None, {"size": 40})):
        photos(tmp_path / "photos", {"cat": 4, "dog": 3}) if name == "photos" else None
        in_one_process(tmp_path / name, tmp_path / f"{name}-one", tokenizer, **more)
        in_parts(tmp_path / name, tmp_path / f"{name}-parts", 2, tokenizer=tokenizer, **more)
        assert files_in(tmp_path / f"{name}-parts") == files_in(tmp_path / f"{name}-one")
    assert json.loads((tmp_path / "raw-parts/manifest.json").read_text())["counts"]


class Lengths:
    def encode(self, text):
        return [int(text[:4]) * 100]


def test_a_tokenizer_of_ones_own_needs_a_version_and_its_ids_may_widen(simple, tmp_path):
    with pytest.raises(ph.PipelineError, match="version="):
        prepare(simple, tmp_path / "s", tokenizer=Lengths(), part="0/2")
    in_parts(simple, tmp_path / "s", tokenizer=Lengths(), version=1)
    ph.read(simple).tokenize(Lengths(), version=1, out=tmp_path / "one")
    assert files_in(tmp_path / "s") == files_in(tmp_path / "one")
    assert ids_in(ph.read(tmp_path / "s"))[-1] == [99_900]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"part": "4/4"}, "counted from 0, so the last of 4 is 3/4"),
        ({"part": "4"}, 'as in "0/8"'),
        ({"part": (-1, 2)}, "at least 0"),
        ({"ray": 5}, "address of a cluster"),
        ({"tokenizer": "bytes", "chat": "x"}, "leave out tokenizer="),
        ({"tokenizer": "bytes", "column": "body", "part": "1/2"}, 'no column "body"'),
        ({"columns": ["body"], "part": "1/2"}, 'no column "body"'),
        ({"out": "memory://bucket"}, "one in a bucket"),
        ({"out": "http://me:secret@127.0.0.1/s"}, 'found "http://127.0.0.1/s"'),
    ],
)
def test_a_mistake_is_refused_before_any_piece(simple, tmp_path, options, message):
    with pytest.raises(ph.PackhorseError, match=message):
        prepare(simple, **{"out": tmp_path / "s", **options})
    assert os.listdir(tmp_path) == ["a.jsonl"]


@pytest.mark.slow
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 0)])
def test_a_misfit_before_or_after_the_other_parts(order, tmp_path, tiny_pieces):
    folder, _ = made(corpora.misfit, tmp_path)
    *_, (data, _) = [warned(prepare, folder, tmp_path / "s", part=(n, 3)) for n in order]
    assert data[1] == {"text": "t 0 1", "code": "1", "price": "1.5"}
    assert data[2000] == {"text": "late", "code": "007", "price": "free"}


@pytest.mark.slow
def test_a_job_array_of_real_processes(tmp_path, tiny_pieces):
    folder, _ = made(corpora.lines, tmp_path)
    flags = (folder, "--tokenizer", "bytes", "--out", tmp_path / "s", "--json", "--part")
    with ThreadPoolExecutor(4) as pool:
        outputs = pool.map(output_of, [corpora.command(*flags, f"{n}/4") for n in range(4)])
    assert any(json.loads(output)["finished"] for output in outputs)
    warned(in_one_process, folder, tmp_path / "one", "bytes")
    assert files_in(tmp_path / "s") == files_in(tmp_path / "one")
    assert sorted(os.listdir(tmp_path)) == ["corpus", "one", "s"]


def test_pieces_of_version_1_are_still_joined(tmp_path, monkeypatch, built):
    monkeypatch.setattr(cuts, "LEAST_BYTES", 30)
    monkeypatch.setattr(jsonl, "SHARD_BYTES", 1)
    text = b'{"text": "ab", "n": 1}\n\n{"text": "c"}\n{"text": "d", "n": "x"}\n'
    fsspec.filesystem("memory").pipe("/golden/a.jsonl", text)
    prepare("memory://golden/a.jsonl", tmp_path / "s", tokenizer="bytes", part="0/9")
    (shelf,) = tmp_path.glob(".s.pieces/*/*")
    shutil.copytree(ROOT / "tests/golden/pieces-v1", shelf, dirs_exist_ok=True)
    data = prepare("memory://golden/a.jsonl", tmp_path / "s", tokenizer="bytes")
    assert (ids_in(data), data["n"]) == ([[97, 98, 256], [99, 256], [100, 256]], [1, None, "x"])
    assert (data.origin(2), built) == ("memory://golden/a.jsonl, line 4", [0])


def test_other_tools_files_are_cut_by_rows(tmp_path, tiny_pieces):
    np.tile(np.array([1, 2, 3, 9], "<u2"), 5000).tofile(tmp_path / "a.bin")
    ph.read(tmp_path / "a.bin", dtype="uint16", eos=9).save(tmp_path / "one")
    in_parts(tmp_path / "a.bin", tmp_path / "s", dtype="uint16", eos=9)
    assert files_in(tmp_path / "s") == files_in(tmp_path / "one")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["photos", "a.bin", "raw", "a.tar"])
def test_work_that_is_sent_needs_neither_the_drivers_folder_nor_its_cache(
    kind, tmp_path, monkeypatch, tiny_pieces, cache
):
    monkeypatch.chdir(tmp_path)
    photos(tmp_path / "photos", {"cat": 4, "dog": 3})
    np.tile(np.array([1, 2, 3, 9], "<u2"), 5000).tofile("a.bin")
    ph.from_dict({"x": np.arange(5000)}).save("raw")
    with tarfile.open("a.tar", "w") as archive:
        archive.add("photos")
    options = {"a.bin": {"dtype": "uint16", "eos": 9}}.get(kind, {})
    ph.read(kind, **options).save("one")

    def elsewhere(job, missing):
        (tmp_path / "sent").write_bytes(cloudpickle.dumps((job, missing)))
        code = "import pickle, sys; job, some = pickle.load(open(sys.argv[1], 'rb')); [*map(job, some)]"
        hidden = cache.rename(cache.with_suffix(".hidden"))
        env = os.environ | {"PACKHORSE_CACHE": str(tmp_path / "other")}
        output_of(python(code, tmp_path / "sent"), cwd=tmp_path / "photos", env=env)
        hidden.rename(cache)
        yield from missing

    monkeypatch.setattr(coordinator, "build_locally", elsewhere)
    prepare(kind, "s", part="0/1", **options)
    assert files_in(tmp_path / "s") == files_in(tmp_path / "one")
