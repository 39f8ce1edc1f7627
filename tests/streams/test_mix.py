from collections import Counter

import numpy as np
import pytest
from helpers import documents, loader

import packhorse as ph


def source(first, size, streamed=False):
    data = ph.from_dict({"x": np.arange(first, first + size)})
    return data.stream(min(4, size)) if streamed else data


def drawn(mixture, count, **options):
    return next(iter(loader(mixture.batch(count), **options)))


def worst_share(costs, chosen, share):
    total, own = (np.cumsum(np.append(0, each)) for each in (costs, costs * chosen))
    return np.abs((own[10_000:] - own[:-10_000]) / (total[10_000:] - total[:-10_000]) - share).max()


@pytest.mark.parametrize("streamed", [False, True])
def test_shares_of_rows_hold_and_each_source_counts_its_own_epochs(streamed):
    sources = {
        "a": source(0, 9000, streamed),
        "b": source(10**6, 500, streamed),
        "c": source(-7, 7),
    }
    batch = drawn(ph.mix(sources, {"a": 0.7, "b": 0.29, "c": 0.01}, stop="never"), 30_000)
    names = np.array(batch.sources)
    for name, share in zip("abc", (0.7, 0.29, 0.01), strict=True):
        assert worst_share(np.ones(30_000), names == name, share) < 0.005
    first, second = batch["x"][names == "b"][:1000].reshape(2, 500)
    assert sorted(first) == sorted(second) == list(range(10**6, 10**6 + 500))
    assert first.tolist() not in (second.tolist(), sorted(first))


@pytest.mark.parametrize("streamed", [False, True])
def test_shares_of_tokens_hold(streamed):
    rng = np.random.default_rng(0)
    long, short = (documents(rng.lognormal(mu, 0.9, 3000).astype(int) + 1) for mu in (4, 2))
    sources = {"long": long.stream(3) if streamed else long, "short": short}
    batches = ph.mix(sources, {"long": 1, "short": 3}, by="tokens", stop="never").batch(500)
    given = list(loader(batches).take(50))
    names, lengths = (
        np.concatenate([getattr(b, k) for b in given]) for k in ("sources", "lengths")
    )
    assert worst_share(lengths, names == "long", 0.25) < 0.005


def test_the_end_is_stated_and_is_the_same_for_all_ranks():
    sources = {"big": source(0, 900), "tiny": source(-10, 10)}
    for stop, expected in (("first", {"big": 90, "tiny": 10}), ("all", {"big": 900, "tiny": 100})):
        batches = ph.mix(sources, {"big": 0.9, "tiny": 0.1}, stop=stop).batch(8)
        loaders = [loader(batches, rank=rank, world_size=4) for rank in range(4)]
        steps = len(loaders[0])
        dealt = [list(each) for each in loaders]
        assert [len(each) for each in dealt] == [steps] * 4
        counts = Counter(name for each in dealt for batch in each for name in batch.sources)
        assert all(
            0 <= counts[name] - size <= 5 * (name == "big") for name, size in expected.items()
        )


@pytest.mark.parametrize("streamed", [False, True])
def test_a_mixture_keeps_every_guarantee(streamed):
    a, b = documents([3, 9, 20, 1] * 12), documents([30, 2, 5] * 4)
    sources = {"a": a.stream(4).shuffle(buffer=9) if streamed else a, "b": b}
    mixture = ph.mix(sources, {"a": 2, "b": 1}, by="tokens", stop="all")
    ph.testing.check_pipeline(
        mixture.pack(16, overflow={"b": "truncate"}).batch(3), world_sizes=[2]
    )


def test_each_source_has_its_own_rule_for_overflow():
    sources = {"chat": documents([20, 4] * 5), "text": documents([20, 4] * 5)}
    packs = loader(ph.mix(sources).pack(8, overflow={"chat": "drop"}).batch(99))
    (batch,) = packs
    assert Counter(batch.sources) == {"chat": 5, "text": 20}
    assert int(batch.lengths.sum()) == 5 * 4 + 5 * 24
    assert (packs.stats().dropped_rows, packs.stats().dropped_tokens) == (5, 100)
    with pytest.raises(ph.DataError, match=r"chat: Row \d: a document may have at most 8"):
        list(loader(ph.mix(sources).pack(8, overflow={"chat": "error"}).batch(2)))


def test_weights_follow_a_schedule():
    sources = {"a": source(0, 50), "b": source(50, 50)}
    mixture = ph.mix(sources, {"a": 1, "b": 0}, schedule={1600: {"a": 1, "b": 3}}, stop="never")
    names = drawn(mixture, 3200).sources
    assert (Counter(names[:1600]), Counter(names[1600:])) == ({"a": 1600}, {"a": 400, "b": 1200})


@pytest.mark.parametrize("streamed", [False, True])
def test_weights_and_sources_change_on_resume_only_when_that_is_asked_for(streamed):
    sources = {name: source(n * 10**6, 20_000, streamed) for n, name in enumerate("abc")}

    def mixed(**weights):
        return loader(ph.mix({name: sources[name] for name in weights}, weights).batch(64))

    first = mixed(a=1, b=1)
    given, state = list(first.take(50)), first.state_dict()
    second = mixed(a=2, b=1)
    with pytest.raises(ph.StateError, match=r'allow=\["weights"\]'):
        second.load_state_dict(state)
    second.load_state_dict(state, remix=True)
    given += second.take(3)
    (again := mixed(a=2, b=1)).load_state_dict(second.state_dict())
    given += again.take(47)
    (third := mixed(a=2, b=1, c=1)).load_state_dict(again.state_dict(), remix=True)
    given += third.take(60)

    names, xs = np.concatenate([b.sources for b in given]), np.concatenate([b["x"] for b in given])
    assert (names[3200:6400] == "a").mean() == pytest.approx(2 / 3, abs=0.005)
    assert (names[6400:] == "c").mean() == pytest.approx(1 / 4, abs=0.005)
    for name, data in sources.items():
        alone = drawn(ph.mix({name: data}), 20_000)["x"]
        assert xs[names == name].tolist() == alone[: (names == name).sum()].tolist()
    with pytest.raises(ph.StateError, match="also drew from"):
        mixed(a=1).load_state_dict(state, remix=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda a: ph.mix({"a": a}, {"b": 1}), "must name each of"),
        (lambda a: ph.mix({"a": a}, {"a": 0}), "not all 0"),
        (lambda a: ph.mix({"a": a.batch(2)}), "Mix the rows"),
        (lambda a: ph.mix({"a": a}).shuffle(), "shuffled already"),
        (lambda a: ph.mix({"a": a.repeat()}), 'stop="never"'),
        (lambda a: list(ph.mix({"a": a, "b": a.take(0)})), '"b" has no rows'),
        (
            lambda a: ph.mix({"a": a.tokenize("bytes"), "b": a.tokenize(ph.Vocab(["x"]))}),
            "one tokenizer",
        ),
        (lambda a: list(ph.mix({"a": a, "b": a.rename_columns({"text": "t"})})), "its columns are"),
    ],
)
def test_a_mixture_that_makes_no_sense_is_refused(make, message):
    with pytest.raises(ph.PackhorseError, match=message):
        make(ph.from_dict({"text": ["x"] * 4}))
