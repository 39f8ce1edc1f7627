"""Real ranks under torchrun. Each launch does several jobs, since starting one takes the longest."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, loader, output_of, python, rows_in
from servers import free_ports

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("torchrun")]
JOB = Path(__file__).with_name("torchrun_job.py")


def torchrun(ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += [
        "--master-addr=127.0.0.1",
        f"--master-port={free_ports(1)[0]}",
        *map(str, arguments),
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)


@pytest.fixture(scope="module")
def job():
    spec = importlib.util.spec_from_file_location("torchrun_job", JOB)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture(scope="module")
def saw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    died = torchrun(4, JOB, folder, "unkilled", "evaluated", "meshed", "killed")
    assert "SIGKILL" in died.stderr, died.stderr
    for ranks, *parts in [
        (2, "straight", "early", "disagreeing", "tokenized"),
        (2, "from_dcp", "from_one_file", "halved"),
        (3, "evaluated"),
    ]:
        done = torchrun(ranks, JOB, folder, *parts)
        assert done.returncode == 0, done.stderr
    return lambda part, ranks: [
        json.loads((folder / f"{part}-{rank}-of-{ranks}.json").read_text()) for rank in range(ranks)
    ]


def test_each_epoch_holds_every_token_once(saw, job):
    for epoch in (0, 1):
        batches = [batch for rank in saw("straight", 2) for batch in rank["seen"]]
        tokens = [token for at, ids, _ in batches if at == epoch for token in ids]
        assert sorted(tokens) == list(range(1, job.TOKENS + 1))


@pytest.mark.parametrize("part", ["from_dcp", "from_one_file"])
def test_a_resumed_run_has_the_same_batches_and_losses(saw, part):
    for straight, resumed in zip(saw("straight", 2), saw(part, 2), strict=True):
        assert resumed["seen"] == straight["seen"][7:]
        assert resumed["weights"] == straight["weights"]


def test_half_the_ranks_with_twice_the_accumulation_reach_the_same_weights(saw, job):
    wanted, halved = saw("unkilled", 4)[0], saw("halved", 2)[0]
    assert len(halved["seen"]) == 2 * (len(wanted["seen"]) - 3)
    assert np.allclose(halved["weights"], wanted["weights"], atol=1e-5)
    assert not np.allclose(
        job.new_model()[1].weight.flatten().tolist(), wanted["weights"], atol=0.05
    )


def test_a_metric_is_the_same_on_1_3_and_4_ranks(saw, job):
    alone = job.evaluated()
    assert alone[0][1] == job.TOKENS - len(job.LENGTHS)
    for totals in (*saw("evaluated", 3), *saw("evaluated", 4)):
        assert np.allclose(totals, alone, rtol=1e-6)


def test_the_rank_comes_from_a_group_that_is_started_later(saw, job):
    assert saw("early", 2) == [rows_in(loader(job.packed(), rank=n, world_size=2)) for n in (0, 1)]


def test_tensor_parallel_peers_get_the_same_batches(saw, job):
    found = saw("meshed", 4)
    for rank, own in enumerate(found):
        half = rows_in(loader(job.packed(), rank=rank // 2, world_size=2))
        assert own["mesh"] == own["axis"] == own["group"] == half
        assert own["hybrid"] == rows_in(loader(job.packed(), rank=rank, world_size=4))
        assert own["peers"] == rows_in(loader(job.packed()))
        assert own["stream"] == found[rank ^ 1]["stream"] != found[rank ^ 2]["stream"]
        assert own["state"] == found[0]["state"]
        assert 'group=mesh["dp"]' in own["unnamed"]


def test_ranks_that_differ_are_all_told_at_the_start(saw):
    for told in saw("disagreeing", 2):
        assert told["same"] is told["previewed"] is told["own"] is told["unchecked"] is None
        assert "seed is 0 on rank 0 and 1 on rank 1" in told["seed"]
        assert "seed is 0 on rank 0 and 1 on rank 1" in told["stream"]
        assert "step is 0 on rank 0 and 3 on rank 1" in told["step"]
        assert told["data"].startswith(
            "Ranks 0 and 1 do not have the same loader: the data differs"
        )


def test_all_ranks_tokenize_at_once_and_none_waits_in_a_collective(saw):
    assert saw("tokenized", 2) == [[[12, 1], [12, 2]]] * 2


def test_the_example_resumes_on_other_ranks(tmp_path):
    example = ROOT / "examples/torchrun.py", tmp_path, "--accumulate"
    first, second = torchrun(2, *example, 1, "--steps", 10), torchrun(1, *example, 2, "--steps", 40)
    assert first.returncode == second.returncode == 0, first.stderr + second.stderr
    losses = dict(re.findall(r"step (\d+): loss (\S+)", first.stdout + second.stdout))
    assert list(losses) == ["10", "20", "30", "40"]
    assert float(losses["40"]) < 0.8 * float(losses["10"])


def test_a_jax_loop_needs_no_torch():
    code = """
        import runpy, sys
        sys.modules["torch"] = None  # Importing it now fails, as where it is not installed.
        runpy.run_path(sys.argv.pop(), run_name="__main__")
    """
    out = output_of(python(code, ROOT / "examples/jax_loop.py"))
    first, last = map(float, re.search(r"from (\S+) to (\S+) ", out).groups())
    assert last < 0.7 * first
