import gzip
import io
import itertools
import json
import logging
import time
import traceback
import zipfile
from email.utils import formatdate
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import loader, same_batches
from servers import Handler, serving

import packhorse as ph
from packhorse.formats import jsonl
from packhorse.io.remote import client, reader

ROWS = [{"x": n, "text": str(n**9)} for n in range(400)]
LINES = "\n".join(map(json.dumps, ROWS)).encode()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(client, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(reader, "BLOCK_BYTES", 3000)
    monkeypatch.setattr(jsonl, "SHARD_BYTES", 6000)
    pq.write_table(pa.Table.from_pylist(ROWS), table := io.BytesIO(), row_group_size=100)
    with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr("in/a.jsonl", LINES)
    with serving(Handler) as server:
        server.files = {"a.jsonl": LINES, "a.jsonl.gz": gzip.compress(LINES)}
        server.files |= {"a.parquet": table.getvalue(), "a.zip": archive.getvalue()}
        yield server


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet", "a.zip"])
def test_a_url_is_streamed_with_nothing_on_the_disk_or_read(server, cache, name, ranges):
    server.ranges = ranges
    assert list(ph.stream(f"{server.url}/{name}")) == ROWS
    assert not list(cache.iterdir())
    assert list(ph.read(f"{server.url}/{name}")) == ROWS


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_passing_fault_changes_nothing(server, name):
    def batches():
        stream = ph.stream(f"{server.url}/{name}", timeout=0.3, retries=20)
        return list(loader(stream.shuffle(buffer=50).batch(16), on_error="skip"))

    calm = batches()
    server.faults = iter(["stall", "busy", "cut", None, "short", "busy", None, "cut", "busy"])
    assert same_batches(batches(), calm)
    assert next(server.faults, "all met") == "all met"


def test_a_lasting_fault_is_never_skipped(server):
    batches = ph.stream(f"{server.url}/a.jsonl", retries=2).select_columns("x").batch(16)
    server.faults = itertools.repeat("busy")
    with pytest.raises(ph.RemoteError, match=r"a\.jsonl can't be read: status 503, in each of 3"):
        list(loader(batches, on_error="skip"))
    with pytest.raises(ph.RemoteError, match="does not exist"):
        ph.stream(f"{server.url}/b.jsonl")


@pytest.mark.parametrize(
    "change", [LINES.replace(b"399", b"993"), LINES[:100]], ids=["same size", "shorter"]
)
def test_an_object_that_changes_is_noticed(server, change):
    source = loader(ph.stream(f"{server.url}/a.jsonl").batch(16), on_error="skip")
    list(source)
    server.files["a.jsonl"] = change
    with pytest.raises(ph.RemoteError, match="has changed during the run"):
        list(source)


def test_a_token_that_expires_is_asked_for_again(server):
    server.token = "first-dummy"

    def options():
        return {"headers": {"Authorization": f"Bearer {server.token}"}}

    stream = ph.stream(f"{server.url}/a.jsonl", storage_options=options)
    server.token = "second-dummy"
    assert list(stream) == ROWS


def test_credentials_reach_no_state_manifest_log_or_error(server, cache, caplog):
    caplog.set_level(logging.DEBUG, "packhorse")
    url = f"{server.url.replace('//', '//me:hush1@')}/a.jsonl?name=a b&signature=hush2"
    options = {"storage_options": {"headers": {"X-Key": "hush3"}}, "retries": 1}
    server.faults = iter(["busy"])
    source = loader(ph.stream(url, **options).batch(4))
    data = ph.read(url, **options)
    said = [str(list(source.take(2))), str(source.state_dict()), data.origin(0), repr(data)]
    said += [path.read_bytes().decode("latin-1") for path in cache.rglob("*") if path.is_file()]
    for fault in ("busy", "cut", "absent"):
        server.faults = itertools.repeat(fault)
        with pytest.raises(ph.RemoteError) as caught:
            list(ph.stream(url.replace("a.j", "b.j") if fault == "absent" else url, **options))
        said += traceback.format_exception(caught.value)
    assert "trying again" in caplog.text
    assert "hush" not in "".join([*said, caplog.text])


def test_the_disk_cache_is_shared_is_bounded_and_removes_only_its_own(server, cache):
    url, folder = f"{server.url}/a.jsonl.gz", cache / "remote"
    assert list(ph.stream(url, disk_cache=10**6)) == ROWS
    server.requests.clear()
    assert list(ph.stream(url, disk_cache=10**6)) == ROWS
    assert server.requests == []
    for path in folder.glob("*.fetched"):
        path.write_bytes(path.read_bytes()[:-1])
    assert list(ph.stream(url, disk_cache=10**6)) == ROWS

    (folder / "mine.fetched").write_bytes(bytes(50_000))
    assert list(ph.stream(f"{server.url}/a.jsonl", disk_cache=7000)) == ROWS
    assert 50_000 < sum(path.stat().st_size for path in folder.glob("*.fetched")) <= 57_000


@pytest.mark.slow
def test_a_slow_and_steady_answer_is_no_stall(server):
    server.faults = iter(["slow"])  # It takes twice the timeout.
    assert list(ph.stream(f"{server.url}/a.jsonl.gz", timeout=0.3, retries=0)) == ROWS
    server.faults = iter(["stall"])
    with pytest.raises(ph.RemoteError, match="Timeout.*timeout="):
        list(ph.stream(f"{server.url}/a.jsonl.gz", timeout=0.1, retries=0))


@pytest.mark.parametrize("answered", [0, 1], ids=["asking for the size", "fetching"])
@pytest.mark.parametrize(
    ("status", "headers"),
    [
        (429, {"Retry-After": "20"}),
        (403, {"Retry-After": "20"}),
        (429, {"RateLimit": '"resolvers";r=0;t=20'}),
        (503, {"Retry-After": None}),
    ],
)
def test_a_wait_that_the_server_asks_for_is_kept(server, monkeypatch, answered, status, headers):
    waits = []
    monkeypatch.setattr(client, "time", SimpleNamespace(sleep=waits.append))
    headers = {k: v or formatdate(time.time() + 21, usegmt=True) for k, v in headers.items()}
    server.refusals = iter([None] * answered + [(status, headers)])
    assert list(ph.stream(f"{server.url}/a.jsonl", retries=1)) == ROWS
    assert waits == [pytest.approx(20, abs=1.1)]
    server.refusals = iter([(429, {"Retry-After": "86400"})])
    with pytest.raises(ph.RemoteError, match="86,400 seconds.*PACKHORSE_MAX_RETRY_SECONDS"):
        ph.stream(f"{server.url}/a.jsonl")


def test_no_encoding_is_asked_for(server):
    options = {"headers": {"accept-encoding": "gzip"}}
    assert list(ph.stream(f"{server.url}/a.jsonl", storage_options=options)) == ROWS
    assert server.encodings == {(False, "identity"), (True, "identity")}


@pytest.mark.parametrize("fault", ["shifted", "other version", "not ready", "capped"])
def test_other_bytes_than_those_asked_for_are_not_taken_for_them(server, fault):
    server.faults = iter([None, fault])
    assert list(ph.read(f"{server.url}/a.jsonl", retries=int(fault != "capped"))) == ROWS


def test_a_url_that_allows_only_get_is_read(server):
    server.refusals = iter([(403, {})])
    assert list(ph.stream(f"{server.url}/a.jsonl", retries=0)) == ROWS


TABLE = "city,people\nKöln,1\nMalmö,2\n"


@pytest.mark.parametrize(
    ("name", "body", "headers"),
    [
        ("a.csv", TABLE.encode("cp1252"), {"Content-Type": "text/csv; charset=windows-1252"}),
        ("a.csv", TABLE.encode(), {"Content-Type": "text/csv; charset=ISO-8859-1"}),
        ("a.csv", gzip.compress(TABLE.encode()), {"Content-Encoding": "gzip"}),
        ("a.csv.gz", gzip.compress(TABLE.encode()), {"Content-Encoding": "gzip"}),
        ("export", TABLE.encode(), {"Content-Type": "text/csv; header=present"}),
        (
            "get.php",
            gzip.compress(TABLE.encode()),
            {"Content-Type": "text/html", "Content-Disposition": 'attachment; filename="a.csv.gz"'},
        ),
    ],
    ids=["charset", "default charset", "coding", "coding of .gz", "type", "name"],
)
@pytest.mark.parametrize("ranges", [True, False])
def test_what_the_headers_state_is_applied(server, name, body, headers, ranges):
    server.files, server.headers, server.ranges = {name: body}, headers, ranges
    for way in (ph.read, ph.stream):
        rows = [{"city": "Köln", "people": 1}, {"city": "Malmö", "people": 2}]
        assert list(way(f"{server.url}/{name}")) == rows


def test_an_argument_comes_before_a_header_and_what_is_no_data_is_refused(server):
    server.files["a.csv"], url = TABLE.encode(), f"{server.url}/a.csv"
    server.headers = {"Content-Type": "text/csv; charset=koi8-r"}
    assert ph.read(url, encoding="utf-8")[0]["city"] == "Köln"
    server.headers = {"Content-Type": "text/html"}
    with pytest.raises(ph.DataError, match="a web page.*format="):
        ph.read(url)
    assert len(ph.read(url, format="csv")) == 2
    server.headers = {"Content-Encoding": "br"}
    with pytest.raises(ph.DataError, match='Content-Encoding "br"'):
        ph.read(url)


def test_braces_in_a_url_are_expanded_but_not_in_its_query(server):
    server.files = {f"{n:02}.jsonl": json.dumps({"x": n}).encode() for n in range(12)}
    rows = ph.stream(f"{server.url}/{{08..11}}.jsonl?fields={{a,b}}")
    assert [row["x"] for row in rows] == [8, 9, 10, 11]
    with pytest.raises(ph.RemoteError, match=r"12\.jsonl does not exist"):
        ph.stream(f"{server.url}/{{08..12}}.jsonl")
