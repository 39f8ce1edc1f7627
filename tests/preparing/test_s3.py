import os
import shutil
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import ids_in, output_of, write_jsonl
from preparing import corpora
from preparing.corpora import files_in, in_one_process, in_parts, made, warned
from servers import KEY, SECRET

import packhorse as ph
from packhorse.preparing import cuts, join, prepare
from packhorse.store import parts

pytestmark = pytest.mark.slow


def objects_in(system, prefix):
    system.invalidate_cache()
    return {name[len(prefix) + 1 :]: system.cat_file(name) for name in system.find(prefix)}


def under_s(folder):
    return {f"s/{name}": data for name, data in files_in(folder).items()}


@pytest.mark.parametrize("corpus", [corpora.lines, corpora.parquet, corpora.misfit])
def test_parts_from_s3_to_s3_make_the_store_of_one_process(corpus, s3, tmp_path, tiny_pieces):
    (options, system), (folder, _), name = s3, made(corpus, tmp_path), f"data/{corpus.__name__}"
    system.put(f"{folder}/", f"{name}-in/", recursive=True)
    shared = {"tokenizer": "bytes", "storage_options": options}
    local, expected = warned(in_one_process, f"s3://{name}-in", tmp_path / "one", **shared)
    assert in_parts(f"s3://{name}-in", f"s3://{name}/s", **shared) == expected
    assert objects_in(system, name) == under_s(tmp_path / "one")
    assert ids_in(ph.read(f"s3://{name}/s", storage_options=options, verify=True)) == ids_in(local)
    manifest = (tmp_path / "one/manifest.json").read_text()
    assert SECRET not in manifest
    assert KEY not in manifest


def test_the_command_with_keys_from_the_environment_alone_and_in_parts(s3, simple, tmp_path):
    options, system = s3
    keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    env = os.environ | keys | {"AWS_ENDPOINT_URL": options["endpoint_url"]}

    def run(*flags):
        return output_of(corpora.command(simple, "--tokenizer", "bytes", *flags), env=env)

    assert "s3://data/plain/s" in run("--out", "s3://data/plain/s")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n: run("--out", "s3://data/array/s", "--part", f"{n}/3"), range(3)))
    in_one_process(simple, tmp_path / "one", "bytes")
    for name in ("data/plain", "data/array"):
        assert objects_in(system, name) == under_s(tmp_path / "one")


def test_the_join_holds_one_piece_on_disk_and_a_few_blocks_in_memory(s3, tmp_path, monkeypatch):
    options, system = s3
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": f"{n:05}" * 1000} for n in range(12_000)])
    monkeypatch.setattr(cuts, "LEAST_BYTES", 4 << 20)
    monkeypatch.setattr(parts, "PART_BYTES", 4 << 20)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    into, placed, disk, memory = join.Join.into, join.Join._renumber_origins, [], []

    def weighing(*arguments):
        disk.append(sum(file.stat().st_size for file in scratch.rglob("*")))
        return placed(*arguments)

    def tracing(*arguments):
        tracemalloc.start()
        try:
            into(*arguments)
            memory.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(join.Join, "_renumber_origins", weighing)
    monkeypatch.setattr(join.Join, "into", tracing)
    prepare(path, "s3://data/large/s", tokenizer="bytes", storage_options=options)
    assert 4e6 < max(disk) < 10e6  # The store has 120 MB.
    assert memory[0] < (70e6 if shutil.which("weed") else 700e6)  # moto is in this process.
    in_one_process(path, tmp_path / "one", "bytes")
    assert objects_in(system, "data/large") == under_s(tmp_path / "one")


def test_a_stopped_join_leaves_no_store_and_no_open_upload(s3, simple, monkeypatch):
    (options, system), finish = s3, join.UrlWriter.finish

    def stopping(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("packhorse.preparing.upload._BLOCK_BYTES", 5 << 20)
    simple.write_text('{"text": "' + "a" * (6 << 20) + '"}\n')
    monkeypatch.setattr(cuts, "LEAST_BYTES", 8 << 20)
    monkeypatch.setattr(join.UrlWriter, "finish", stopping)
    with pytest.raises(KeyboardInterrupt):
        prepare(simple, "s3://data/stopped/s", storage_options=options)
    assert not system.call_s3("list_multipart_uploads", Bucket="data").get("Uploads")
    with pytest.raises(ph.StoreError, match="manifest.json is missing"):
        ph.read("s3://data/stopped/s", storage_options=options)
    monkeypatch.setattr(join.UrlWriter, "finish", finish)
    assert len(prepare(simple, "s3://data/stopped/s", out_options=options)[0]["text"]) == 6 << 20


def test_a_refusal_does_not_show_the_secret(s3, simple):
    if not shutil.which("weed"):
        pytest.skip("moto takes any key")
    with pytest.raises(ph.RemoteError, match="refused") as caught:
        prepare(simple, "s3://data/no/s", storage_options=s3[0] | {"secret": SECRET * 2})
    assert SECRET not in str(caught.value)
