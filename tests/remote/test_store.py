import json
import pickle
from pathlib import Path

import fsspec
import numpy as np
import pytest
from helpers import described, documents, loader, same_batches, write_jsonl
from servers import Handler, s3_server, serving

import packhorse as ph
from packhorse.formats import remote_store
from packhorse.io.remote.client import Remote

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(remote_store, "BLOCK_BYTES", 8000)


@pytest.fixture
def fetched(monkeypatch):
    """The bytes of token ids in each request."""
    sizes, real = [], Remote._range

    def counted(self, url, size, version, start, stop):
        if url.endswith("input_ids.values.npy"):
            sizes.append(stop - start)
        return real(self, url, size, version, start, stop)

    monkeypatch.setattr(Remote, "_range", counted)
    return sizes


def uploaded(folder):
    url = f"memory://{folder.parent.name}/{folder.name}"
    for path in folder.iterdir():
        fsspec.filesystem("memory").pipe(f"{url}/{path.name}", path.read_bytes())
    return url


def corpus(folder):
    """Long documents and then short ones, so that equal numbers of rows are no equal shares."""
    rng = np.random.default_rng(0)
    lengths = [*rng.integers(0, 300, 1000), *rng.integers(1, 60, 5000)]
    return documents(lengths).save(folder / "store")


def tokens_in(batches):
    return np.concatenate([batch["input_ids"][batch["input_ids"] > 0] for batch in batches])


@pytest.mark.parametrize("world", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 4))])
def test_each_rank_fetches_about_its_share_of_packs(tmp_path, fetched, world):
    local, seen, steps = corpus(tmp_path), [], set()
    url = uploaded(tmp_path / "store")
    for rank in range(world):
        fetched.clear()
        batches = ph.read(url).shuffle(1).pack(16).batch(4)
        own = loader(batches, rank=rank, world_size=world, workers=0)
        steps.add(len(own))
        assert fetched == []
        batches = list(own)
        steps.add(len(batches))
        seen.append(tokens_in(batches))
        assert sum(fetched) < 1.25 * 4 * local.num_tokens / world
    assert len(steps) == 1
    assert np.array_equal(np.sort(np.concatenate(seen)), np.arange(1, local.num_tokens + 1))


@pytest.mark.parametrize(
    "shaped",
    [lambda docs: docs.shuffle(1).batch(32), lambda docs: docs.windows(50).shuffle(1).batch(32)],
    ids=["rows", "windows"],
)
def test_ranks_fetch_about_one_copy_between_them(tmp_path, fetched, shaped):
    local, seen = corpus(tmp_path), []
    url = uploaded(tmp_path / "store")
    for rank in range(4):
        seen.append(tokens_in(loader(shaped(ph.read(url)), rank=rank, world_size=4, workers=0)))
    assert sum(fetched) < 1.3 * 4 * local.num_tokens
    assert np.array_equal(np.sort(np.concatenate(seen)), np.sort(tokens_in(loader(shaped(local)))))


def test_packs_in_lanes_resume_on_other_ranks_to_the_same_batches(tmp_path):
    corpus(tmp_path)
    batches = ph.read(uploaded(tmp_path / "store")).shuffle(open_blocks=3).pack(256).batch(5)
    four = [loader(batches, rank=rank, world_size=4) for rank in range(4)]
    for each in four:
        list(each.take(31))
    state, ninth = four[0].state_dict(), four[1][39]
    assert all(each.state_dict() == state for each in four)
    rest = [batch for step in zip(*(each.take(20) for each in four), strict=True) for batch in step]
    assert ph.testing.same_batch(ninth, rest[33])
    for rank in range(2):
        (resumed := loader(batches, rank=rank, world_size=2, accumulate=2)).load_state_dict(state)
        got = [batch["input_ids"].tolist() for batch in resumed.take(40)]
        assert got == [batch["input_ids"].tolist() for batch in rest[rank::2]]


def test_a_batch_of_packs_draws_on_several_blocks_and_epochs_differ(tmp_path):
    corpus(tmp_path)
    docs = ph.read(uploaded(tmp_path / "store"))
    own, bounds = loader(docs.shuffle().pack(16).batch(16)), docs._pipeline.source.blocks.bounds
    first = own[0].rows
    own.set_epoch(1)
    assert len(set(np.searchsorted(bounds, first, "right"))) >= 5
    assert len(np.intersect1d(first, own[0].rows)) < len(first) / 2


@pytest.mark.parametrize(
    "name", ["store-v1", pytest.param("chats-v1", marks=pytest.mark.slow), "images-v1"]
)
def test_any_store_gives_the_batches_that_it_gives_on_a_disk(monkeypatch, name):
    monkeypatch.setattr(remote_store, "BLOCK_BYTES", 1)
    near, far = ph.read(GOLDEN / name), ph.read(uploaded(GOLDEN / name), verify=True)
    assert ph.testing.values.frozen(list(far)) == ph.testing.values.frozen(list(near))
    for size in (1, 3):
        both = (near, pickle.loads(pickle.dumps(far)))
        both = [data.fill_missing({"n": 0}) if name == "store-v1" else data for data in both]
        loaders = [loader(data.batch(size)) for data in both]
        assert described(loaders[0]) == described(loaders[1])
        assert same_batches(*loaders)
    assert (far.origin(1), far.counts, far.eos_id) == (near.origin(1), near.counts, near.eos_id)
    assert loader(far.cache()).state_dict() == loader(near).state_dict()


@pytest.mark.slow
def test_it_keeps_every_guarantee(tmp_path, monkeypatch):
    monkeypatch.setattr(remote_store, "BLOCK_BYTES", 30)
    documents([5, 1, 9, 0, 2, 30] * 6).save(tmp_path / "store")
    ph.testing.check_source(ph.read(uploaded(tmp_path / "store")), examples=40, shrink=False)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("manifest.json", None, "still be being written"),
        ("input_ids.values.npy", None, "is missing"),
        ("input_ids.values.npy", lambda data: data[:-4], "bytes instead of"),
        ("input_ids.offsets.npy", lambda data: data[:-9] + b"\1" + data[-8:], "checksum"),
        ("manifest.json", lambda data: data[:50], "is broken"),
    ],
)
def test_a_damaged_store_is_refused(tmp_path, name, change, message):
    corpus(tmp_path)
    path = tmp_path / "store" / name
    path.unlink() if change is None else path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ph.StoreError, match=message):
        list(loader(ph.read(uploaded(tmp_path / "store")).pack(64).batch(9)))


def test_a_web_server_serves_a_store_whose_url_ends_in_a_slash(tmp_path):
    rows = [{"text": "a" * n, "n": n} for n in range(1, 50)]
    near = ph.read(write_jsonl(tmp_path / "a.jsonl", rows)).tokenize("bytes", out=tmp_path / "s")
    with serving(Handler) as server:
        server.files = {f"s/{path.name}": path.read_bytes() for path in (tmp_path / "s").iterdir()}
        far = ph.read(f"{server.url}/s/")
        assert same_batches(loader(far.pack(32).batch(3)), loader(near.pack(32).batch(3)))
        assert far.origin(48) == f"{tmp_path / 'a.jsonl'}, line 49"


def test_a_web_server_is_asked_for_the_manifest_once(tmp_path, monkeypatch):
    documents([3, 4]).save(tmp_path / "s")
    asked, real = [], Remote._range
    monkeypatch.setattr(Remote, "_range", lambda *args: asked.append(args[1]) or real(*args))
    with serving(Handler) as server:
        server.files = {f"s/{path.name}": path.read_bytes() for path in (tmp_path / "s").iterdir()}
        assert len(pickle.loads(pickle.dumps(ph.read(f"{server.url}/s/")))) == 2
    assert asked.count(f"{server.url}/s/manifest.json") == 1


def test_windows_and_packs_in_order_are_those_on_a_disk_and_hold_no_table(tmp_path):
    near = documents([0, 0, *range(300), 0, 9000, 0, 0]).save(tmp_path / "store")
    far = ph.read(uploaded(tmp_path / "store"))
    for shaped in (lambda d: d.windows(700, tail="pad"), lambda d: d.pack(500, method="greedy")):
        assert same_batches(loader(shaped(far).batch(3)), loader(shaped(near).batch(3)))
    sent = pickle.dumps(far.windows(700))
    assert len(sent) < len(pickle.dumps(far)) + 8 * len(far) / 2


def test_streams_and_mixtures_take_it(tmp_path):
    local = documents(range(1, 200)).save(tmp_path / "store")
    url = uploaded(tmp_path / "store")
    for data in (ph.stream(url).shuffle(), ph.read(url).shuffle().repeat(1)):
        assert len(np.unique(tokens_in(loader(data.pack(64).batch(8))))) == local.num_tokens
    mixed = ph.mix({"far": ph.read(url), "near": local}).pack(64).batch(8)
    assert {name for batch in loader(mixed).take(20) for name in batch.sources} == {"far", "near"}


def test_the_plans_of_version_1_stay(monkeypatch, tmp_path):
    monkeypatch.setattr(remote_store, "BLOCK_BYTES", 100)
    golden = json.loads((GOLDEN / "far-plans-v1.json").read_text())
    documents([n * n % 23 for n in range(200)]).save(tmp_path / "store")
    docs = ph.read(uploaded(tmp_path / "store"))
    own = loader(docs.shuffle(3, open_blocks=2).pack(16).batch(2), rank=1, world_size=2)
    assert [batch["input_ids"].sum(1).tolist() for batch in own.take(12)] == golden["sums"]
    own.load_state_dict(golden["state"])
    assert [batch["input_ids"].sum(1).tolist() for batch in own.take(9)] == golden["sums"][3:]


@pytest.mark.slow
def test_s3_gives_each_rank_its_share(tmp_path, tmp_path_factory, fetched):
    local, seen = corpus(tmp_path), []
    with s3_server(tmp_path_factory.mktemp("s3")) as (options, system):
        system.put(f"{tmp_path}/store/", "data/store/", recursive=True)
        for rank, executor in enumerate(["threads", "processes"]):
            docs = ph.read("s3://data/store", storage_options=options)
            batches = docs.shuffle().pack(16).batch(64)
            with loader(batches, rank=rank, world_size=2, workers=2, executor=executor) as own:
                seen.append(tokens_in(own))
    assert 0.45 < sum(fetched) / (4 * local.num_tokens) < 0.62  # Only the threads' are seen here.
    assert np.array_equal(np.sort(np.concatenate(seen)), np.arange(1, local.num_tokens + 1))
