import shutil

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import loader, photos, same_batches, write_jsonl
from servers import SECRET, s3_server

import packhorse as ph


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
