"""On a real cluster of two nodes, on loopback. It and each driver are processes of their own."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
from cleaning.planted import Writer
from helpers import eventually, ids_in, output_of, python, write_jsonl
from preparing import corpora
from preparing.corpora import files_in, in_one_process, made, warned
from servers import SECRET, quiet_ray

import packhorse as ph

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]

CLUSTER = """
    import sys
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(True, head_node_args=node | {"include_dashboard": False})
    other = cluster.add_node(**node)
    print("ready", cluster.address, other.node_id, flush=True)
    for _ in sys.stdin:
        cluster.remove_node(other, allow_graceful=False)
        other = cluster.add_node(**node)
        print("ready", cluster.address, other.node_id, flush=True)
    cluster.shutdown()
"""

# Its tokenizer notes who begins each piece, and waits in a piece for as long as a file says so.
DRIVER = """
    import json, os, sys, time
    from pathlib import Path
    from packhorse.preparing import cuts, prepare
    from packhorse.formats import files, jsonl

    cuts.LEAST_BYTES, jsonl.SHARD_BYTES, files._SMALL_BYTES = 10_000, 1000, 0
    address, folder = sys.argv[1], Path(sys.argv[2])

    class Watched:
        def encode(self, text):
            import ray

            if int(text[:4]) % 167 == 80:
                number, node = int(text[:4]) // 167, ray.get_runtime_context().get_node_id()
                with open(folder / "log", "a") as log:
                    print(json.dumps([number, os.getpid(), node]), file=log)
                while (folder / f"hold-{number}").exists():
                    time.sleep(0.05)
            return list(text.encode())

    prepare(folder / "a.jsonl", folder / "s", tokenizer=Watched(), version=1, ray=address)
"""


class Nodes:
    def __init__(self, process, env):
        self.process, self.env = process, env
        self.listen()

    def listen(self):
        said = next(line for line in self.process.stdout if line.startswith("ready "))
        _, self.address, self.other = said.split()

    def replace_other(self):
        print(file=self.process.stdin, flush=True)
        self.listen()


@pytest.fixture(scope="module")
def nodes():
    with tempfile.TemporaryDirectory(prefix="r", ignore_cleanup_errors=True) as home:
        own = {
            "RAY_TMPDIR": home,  # Short, as it holds sockets.
            "PACKHORSE_CACHE": f"{home}/cache",
            "PACKHORSE_PROGRESS": "0",
            "RAY_AUTH_MODE": "token",
        }
        env = os.environ | quiet_ray(Path(home)) | own
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(python(CLUSTER), env=env, cwd=home, **pipes) as process:
            try:
                yield Nodes(process, env)
            finally:
                started = psutil.Process(process.pid).children(recursive=True)
                process.stdin.close()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(20)
                process.kill()
                for each in started:
                    with contextlib.suppress(psutil.Error):
                        each.kill()


@pytest.fixture
def driver(nodes, simple, tmp_path):
    started = []

    def start():
        started.append(subprocess.Popen(python(DRIVER, nodes.address, tmp_path), env=nodes.env))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def begun(folder):
    log = folder / "log"
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def check_store(folder):
    data = ph.read(folder / "s", verify=True)
    assert [bytes(row["input_ids"].tolist()) for row in data] == [
        b"%04d " % n * 9 for n in range(1000)
    ]
    assert not (folder / ".s.pieces").exists()


@pytest.mark.parametrize("corpus", [corpora.lines, corpora.misfit])
def test_the_command_makes_the_store_of_one_process(
    corpus, nodes, tmp_path, tiny_pieces, monkeypatch
):
    from chats import tokenizer

    made(corpus, tmp_path)
    monkeypatch.chdir(tmp_path)  # The workers are elsewhere.
    tokenizer().save_pretrained("model")
    _, expected = warned(in_one_process, "corpus", "one", "model")
    command = corpora.command(
        "corpus", "--tokenizer", "model", "--out", "s", "--ray", nodes.address
    )
    done = subprocess.run(command, env=nodes.env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("\n") == done.stderr.count("packhorse: warning: ") == len(expected)
    assert files_in(tmp_path / "s") == files_in(tmp_path / "one")


def test_a_lost_worker_and_a_lost_node_cost_a_piece_each(nodes, driver, tmp_path):
    holds = [tmp_path / f"hold-{number}" for number in range(6)]
    for hold in holds:
        hold.touch()
    process = driver()
    eventually(lambda: len(begun(tmp_path)) == 2, 120)
    here, there = sorted(begun(tmp_path), key=lambda entry: entry[2] == nodes.other)
    assert here[2] != there[2] == nodes.other
    psutil.Process(here[1]).kill()
    nodes.replace_other()
    for hold in holds:
        hold.unlink()
    assert process.wait(180) == 0
    assert sorted(entry[0] for entry in begun(tmp_path)) == sorted([*range(6), here[0], there[0]])
    check_store(tmp_path)


def test_a_killed_driver_goes_on_from_the_finished_pieces(driver, tmp_path):
    (tmp_path / "hold-5").touch()
    process = driver()
    eventually(lambda: len(list(tmp_path.glob(".s.pieces/*/*/done/[0-9]"))) == 5, 120)
    eventually(lambda: len(begun(tmp_path)) == 6, 120)
    process.kill()
    held = next(pid for number, pid, _ in begun(tmp_path) if number == 5)
    eventually(lambda: not psutil.pid_exists(held), 120)
    (tmp_path / "hold-5").unlink()
    assert driver().wait(180) == 0
    assert sorted(entry[0] for entry in begun(tmp_path)) == [0, 1, 2, 3, 4, 5, 5]
    check_store(tmp_path)


def test_an_error_in_a_row_is_one_line_with_its_place(nodes, simple, tmp_path):
    simple.write_text(simple.read_text().replace('{"text": "0900', '{"text: "0900'))
    command = corpora.command(simple, "--out", tmp_path / "s", "--ray", nodes.address)
    done = subprocess.run(command, env=nodes.env, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert done.stderr.startswith(f"packhorse: error: {simple}, line 901: expected one JSON object")


def test_from_s3_to_s3_in_a_program_that_has_connected(nodes, s3, simple, tmp_path):
    options, system = s3
    system.put_file(str(simple), "data/ray/a.jsonl")
    code = """
        import json, sys, ray
        from packhorse.preparing import cuts, prepare
        from packhorse.formats import jsonl

        cuts.LEAST_BYTES, jsonl.SHARD_BYTES = 10_000, 1000
        ray.init(sys.argv[1])
        options = {"tokenizer": "bytes", "storage_options": json.loads(sys.argv[2]), "ray": True}
        data = prepare("s3://data/ray/a.jsonl", "s3://data/ray/s", **options)
        print(len(data), ray.is_initialized())
    """
    out = output_of(python(code, nodes.address, json.dumps(options)), env=nodes.env)
    assert out.split()[-2:] == ["1000", "True"]
    in_one_process("s3://data/ray/a.jsonl", tmp_path / "one", "bytes", storage_options=options)
    system.invalidate_cache()
    for name, data in files_in(tmp_path / "one").items():
        assert system.cat_file(f"data/ray/s/{name}") == data
    assert not system.du("data/ray/.s.pieces")  # SeaweedFS keeps empty folders for a while.
    logs = Path(nodes.env["RAY_TMPDIR"], "ray/session_latest/logs").glob("worker-*")
    assert not any(SECRET in log.read_text(errors="replace") for log in logs)


def test_megatron_through_a_cluster(nodes, simple, tmp_path):
    flags = (simple, "--tokenizer", "bytes", "--format", "megatron", "--out")
    output_of(corpora.command(*flags, tmp_path / "far/p", "--ray", nodes.address), env=nodes.env)
    output_of(corpora.command(*flags, tmp_path / "near/p"))
    assert files_in(tmp_path / "far") == files_in(tmp_path / "near")


def test_an_address_where_nothing_listens_is_one_line_and_no_long_wait(nodes, simple, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        command = corpora.command(simple, "--out", tmp_path / "s", "--ray", address)
        done = subprocess.run(command, env=nodes.env, capture_output=True, text=True, timeout=90)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert f'"{address}" can\'t be reached' in done.stderr


def test_storage_that_the_nodes_do_not_share_is_named(nodes, simple):
    command = corpora.command(simple, "--out", "memory://mine/s", "--ray", nodes.address)
    done = subprocess.run(command, env=nodes.env, capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "not in storage that all nodes share" in done.stderr


def test_a_cluster_cleans_a_corpus_as_one_process_does(nodes, tmp_path):
    writer = Writer()
    own, items = [writer.text(60) for _ in range(400)], [writer.text(20) for _ in range(10)]
    own[100:110] = map(" ".join, zip(own[100:110], items, strict=True))
    own += own[:50] + [writer.near_copy(text, 0.9) for text in own[200:300]]
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in own])
    code = """
        import json, os, sys, ray
        import packhorse as ph
        from packhorse.cleaning import column_pass, duplicates, minhash, ngrams
        from packhorse.preparing import cuts

        column_pass.PIECE_BYTES = cuts.LEAST_BYTES = 20_000
        # Only the workers can look at a row.
        duplicates.hashes = minhash.similarities = ngrams.NgramIndex.search = None
        address, path, folder, items = *sys.argv[1:4], json.loads(sys.argv[4])
        data = ph.prepare(path, folder + "/rows")
        clean = data.drop_duplicates("text", near=0.8, ray=address)
        ray.init(address)
        clean = clean.decontaminate(items, ray=True)
        mapped = data.map(lambda row: {"text": row["text"][:200]}).drop_duplicates(ray=True)
        ph.prepare(clean, folder + "/ids", tokenizer="bytes", ray=True)
        os.rename(folder + "/rows", folder + "/elsewhere")
        try:
            data.drop_duplicates(ray=True)
        except ph.StoreError as error:
            print(json.dumps([clean.dropped.to_pylist(), mapped.dropped.to_pylist(), str(error)]))
    """
    out = output_of(python(code, nodes.address, path, tmp_path, json.dumps(items)), env=nodes.env)
    dropped, mapped, error = json.loads(out.splitlines()[-1])
    clean = ph.read(path).drop_duplicates("text", near=0.8).decontaminate(items)
    assert [row["row"] for row in dropped] == [*range(400, 550), *range(100, 110)]
    assert dropped == clean.dropped.to_pylist()
    cut = [text[:200] for text in own]
    assert [row["row"] for row in mapped] == [n for n, text in enumerate(cut) if text in cut[:n]]
    assert ids_in(ph.read(tmp_path / "ids")) == [[*text.encode(), 256] for text in clean["text"]]
    assert "storage that all nodes share" in error
