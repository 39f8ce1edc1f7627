import shutil
from types import SimpleNamespace

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import loader, photos, same_batches, write_jsonl
from servers import KEY, SECRET, Handler, s3_server, serving

import packhorse as ph
from packhorse.io.remote import client


@pytest.mark.slow
def test_s3_gives_what_the_disk_gives(tmp_path, tmp_path_factory):
    (tables := tmp_path / "tables").mkdir()
    for n in range(3):
        pq.write_table(pa.table({"x": range(n * 99, n * 99 + 99)}), tables / f"{n}.parquet", 40)
    (tables / "_SUCCESS").touch()
    photos(tmp_path / "photos", {"cat": 2, "dog": 1})
    write_jsonl(tmp_path / "a.jsonl", [{"x": n} for n in range(50)])

    with s3_server(tmp_path_factory.mktemp("s3")) as (options, system):
        system.put(f"{tmp_path}/", "data/set/", recursive=True)
        for way, path, more in [
            (ph.stream, "tables", {}),
            (ph.stream, "tables/[01].parquet", {}),
            (ph.stream, "a.jsonl", {}),
            (ph.stream, "photos", {"size": 4}),
            (ph.read, "tables/*.parquet", {}),
            (ph.read, "tables/", {"cache": False}),
        ]:
            far = way(f"s3://data/set/{path}", storage_options=options, **more)
            loaders = [
                loader(data.shuffle().batch(16)) for data in (far, way(tmp_path / path, **more))
            ]
            assert loaders[0].state_dict() == loaders[1].state_dict()
            assert same_batches(*loaders)

        stream = ph.stream("s3://data/set/a.jsonl", storage_options=options)
        system.pipe("data/set/a.jsonl", (tmp_path / "a.jsonl").read_bytes().replace(b"7", b"8"))
        with pytest.raises(ph.RemoteError, match="has changed"):
            list(stream)
        with pytest.raises(ph.RemoteError, match="does not exist"):
            ph.stream("s3://data/none.jsonl", storage_options=options)
        if shutil.which("weed"):  # moto takes any key.
            with pytest.raises(ph.RemoteError, match="refused") as caught:
                ph.stream("s3://data/set/a.jsonl", storage_options=options | {"secret": SECRET * 2})
            assert SECRET not in str(caught.value)


def test_any_file_system_of_fsspec(tmp_path):
    fsspec.filesystem("memory").pipe(f"/{tmp_path.name}/a.csv", b"a;b\n1,5;x\n")
    assert list(ph.stream(f"memory://{tmp_path.name}")) == [{"a": 1.5, "b": "x"}]
    assert list(ph.stream(write_jsonl(tmp_path / "a b.jsonl", [{"a": 1}]).as_uri())) == [{"a": 1}]


@pytest.mark.slow
def test_s3_is_limited_in_its_stalls_and_waits_as_it_is_asked(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(client, "time", SimpleNamespace(sleep=(waits := []).append))
    with serving(Handler) as server:
        server.files = {"data/a.jsonl": b'{"x": 1}\n' * 9}
        options = {"endpoint_url": server.url, "key": KEY, "secret": SECRET}

        def rows(retries):
            url = "s3://data/a.jsonl"
            return list(ph.stream(url, storage_options=options, timeout=0.4, retries=retries))

        server.faults = iter(["slow"])
        assert len(rows(0)) == 9
        server.faults = iter(["stall"])
        with pytest.raises(ph.RemoteError, match="Timeout"):
            rows(0)
        server.refusals = iter([(503, {"Retry-After": "20"})])
        assert len(rows(1)) == 9
        assert waits == [pytest.approx(20, abs=1)]
