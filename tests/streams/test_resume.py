import json
import os
import socket
import subprocess

import numpy as np
import pytest
from helpers import loader, python, same_batches, write_jsonl

import packhorse as ph
from packhorse.testing.guarantees import make_loaders, run_epoch

SIZES = [10, 13, 90, 4, 41, 70]


def texts(shard):
    return ({"id": 100 * shard + n, "text": "a" * (n * 7 % 19)} for n in range(SIZES[shard]))


def kept(row):
    return row["id"] % 5 > 0


IDS = sorted(row["id"] for shard in range(6) for row in texts(shard) if kept(row))


def stream(**options):
    return ph.from_generator(texts, 6).filter(kept).shuffle(3, buffer=30, open_blocks=3, **options)


def ids(batches):
    return [id for batch in batches for id in batch["id"].tolist()]


@pytest.mark.parametrize(
    "batches",
    [
        lambda: stream().batch(7),
        lambda: stream().tokenize("bytes").pack(24).batch(3),
        lambda: stream().tokenize("bytes").bucket(max_tokens=90),
        lambda: stream().tokenize("bytes").windows(30, stride=20, tail="pad").batch(4),
        lambda: stream().skip(20).take(90).repeat(2).batch(9, drop_last=True),
        lambda: ph.from_generator(texts, 6).batch(8),
    ],
    ids=["rows", "packs", "buckets", "windows", "subset", "in order"],
)
@pytest.mark.slow
def test_a_stream_keeps_every_guarantee(batches):
    ph.testing.check_pipeline(batches(), world_sizes=[2, 4], accumulate=2)


def test_the_state_has_no_rows_and_loads_under_another_batch_size():
    source = loader(stream().batch(7))
    given = ids(source.take(9))
    state = source.state_dict()
    assert "aaa" not in state["packhorse"]
    assert len(state["packhorse"]) < 800
    (resumed := loader(stream().batch(4))).load_state_dict(state)
    assert given + ids(resumed) == [row["id"] for row in stream()]
    other = ph.from_generator(texts, 6).filter(kept).shuffle(3, buffer=31, open_blocks=3)
    with pytest.raises(ph.StateError, match="buffer was 30 and is now 31"):
        loader(other.batch(7)).load_state_dict(state)


@pytest.mark.parametrize("world_size", [1, 2, 3, 4, 8])
def test_any_world_size_gets_the_batches_of_the_same_lanes(world_size):
    batches = stream(lanes=4).batch(5)
    expected = [batch for batch in run_epoch(make_loaders(batches, 4)) if not batch.filler]
    dealt = run_epoch(make_loaders(batches, world_size))
    assert same_batches([batch for batch in dealt if not batch.filler], expected)
    assert sorted(ids(expected)) == IDS
    assert world_size > 1 or not any(batch.filler for batch in dealt)


def test_ranks_read_their_own_shards():
    opened = []

    def logged(shard):
        opened.append(shard)
        return ({"id": 1000 * shard + n} for n in range(500))

    batches, seen = ph.from_generator(logged, 8).shuffle(buffer=100, open_blocks=2).batch(10), []
    for rank in make_loaders(batches, 4):
        list(rank.take(90))
        seen.append(set(opened))
        opened.clear()
    assert sorted(shard for shards in seen for shard in shards) == list(range(8))


def test_a_resume_reads_no_finished_shard_again():
    opened = []

    def logged(shard):
        opened.append(shard)
        return ({"id": 1000 * shard + n} for n in range(50))

    batches = ph.from_generator(logged, 40).shuffle(buffer=40, open_blocks=2).batch(10)
    counts = np.bincount(np.array(ids((source := loader(batches)).take(150))) // 1000)
    (resumed := loader(batches)).load_state_dict(source.state_dict())
    opened.clear()
    assert len(ids(resumed)) == 500
    assert len(set(opened) & set(np.flatnonzero(counts == 50).tolist())) <= 2


@pytest.mark.parametrize(("steps", "changed"), [(15, 20), (2, 5)])
def test_a_generator_that_replays_other_rows_is_caught(steps, changed):
    other = {}

    def rows():
        return ({"x": other.get(n, n)} for n in range(400))

    batches = ph.from_generator(rows).batch(10)
    list((source := loader(batches)).take(steps))
    other[changed] = -1
    (resumed := loader(batches)).load_state_dict(source.state_dict())
    with pytest.raises(
        ph.StateError, match=r"rows(, row 1|: its first 128 rows).*same rows each time"
    ):
        next(iter(resumed))


TRAIN = """
    import json, sys, torch, torch.distributed as dist, packhorse as ph
    from packhorse.loader.streams.lane_counts import LaneCounts
    dist.init_process_group("gloo")
    LaneCounts._read = None  # No lane may be read just to be counted.
    batches = ph.stream(sys.argv[1]).filter(lambda row: row["id"] % 5)
    batches = batches.shuffle(buffer=20, open_blocks=2).batch(4)

    def train(loader, stop=None):
        given = []
        for batch in loader:
            dist.all_reduce(torch.tensor([len(batch.rows)]))
            given.append(batch["id"].tolist())
            if len(given) == stop:
                break
        return given

    if dist.get_rank() == 0:
        next(iter(ph.Loader(batches)))
    loader = ph.Loader(batches, accumulate=2)
    epochs = [train(loader), train(loader)]
    first = ph.Loader(batches, accumulate=2, epoch=0)
    begun = train(first, 11)
    states = [first.state_dict(gather=True), first.state_dict()]
    (resumed := ph.Loader(batches, accumulate=2)).load_state_dict(states[0])
    print(json.dumps([epochs, begun + train(resumed), states]))
    dist.barrier()
"""


@pytest.mark.slow
def test_real_ranks_end_level_and_gather_one_state(tmp_path):
    for shard in range(6):
        write_jsonl(tmp_path / f"{shard}.jsonl", texts(shard))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "3"}
    started = [
        subprocess.Popen(
            python(TRAIN, tmp_path),
            env=os.environ | group | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
        )
        for rank in range(3)
    ]
    try:
        results = [json.loads(process.communicate(timeout=120)[0]) for process in started]
    finally:
        for process in started:
            process.kill()
    for epoch in (0, 1):
        given = [epochs[epoch] for epochs, _, _ in results]
        assert len({len(steps) for steps in given}) == 1
        assert len(given[0]) % 2 == 0
        assert sorted(id for steps in given for batch in steps for id in batch) == IDS
    assert all(resumed == epochs[0] for epochs, resumed, _ in results)

    gathered, own = zip(*(states for _, _, states in results), strict=True)
    assert gathered == gathered[:1] * 3
    assert len(json.loads(gathered[0]["packhorse"])["spread"]["marks"]) == 3
    batches = ph.stream(tmp_path).filter(kept).shuffle(buffer=20, open_blocks=2).batch(4)
    rest = sorted(id for epochs, _, _ in results for batch in epochs[0][11:] for id in batch)
    for state in (gathered[0], own[1]):
        assert sorted(ids(run_epoch(make_loaders(batches, 2, state)))) == rest


def test_shards_that_have_changed_places_are_refused(tmp_path):
    state = loader(ph.from_generator(texts, [0, 1, 2])).state_dict()
    with pytest.raises(ph.StateError, match="the data differs"):
        loader(ph.from_generator(texts, [0, 2, 1])).load_state_dict(state)
    for name, value in zip("abc", (1, 2, 3), strict=True):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"x": value}])
    state = loader(ph.stream(tmp_path)).state_dict()
    (tmp_path / "b.jsonl").rename(tmp_path / "d.jsonl")
    with pytest.raises(ph.StateError, match="the data differs"):
        loader(ph.stream(tmp_path)).load_state_dict(state)
