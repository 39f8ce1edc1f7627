"""A run goes on under another length, other weights or more files, and loses and repeats nothing."""

import json
import random

import fsspec
import numpy as np
import pytest
from helpers import ROOT, same_batches, write_jsonl
from loader.changes import (
    PER_FILE,
    SHAPES,
    documents_of,
    learned_pairs,
    opened,
    ranks,
    run,
    tokens_in,
    tokens_of,
    write_files,
)

import packhorse as ph
from packhorse.util.hashing import digest

KINDS = ["in order", "shuffled", "in place", "at a URL", "repeated", "stream", "stream in order"]
OTHERS = [6, 7, 8, 9]
LAST_TOKENS = {each[-1] for number in range(10) for each in documents_of(number)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_files(made := tmp_path_factory.mktemp("files"), 10)
    ph.read([made / f"{number}.jsonl" for number in range(3)]).save(made / "store")
    for path in (made / "store").iterdir():
        fsspec.filesystem("memory").pipe(f"/changes/{path.name}", path.read_bytes())
    return made


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("packhorse.formats.remote_store.BLOCK_BYTES", 600)


class DrawnRun:
    """A run whose data, shape, ranks and changes are drawn at random."""

    def __init__(self, folder, seed):
        self.folder, self.rng = folder, (rng := random.Random(seed))
        self.kind = rng.choice(KINDS)
        self.shape = rng.choice(["packs", "rows"] if self.kind == "in place" else list(SHAPES))
        self.weights = rng.choice([None, None, {"a": 1, "b": 1}])
        self.may_mix = self.shape in ("packs", "rows") and self.kind != "stream in order"
        self.files, self.length, self.size, self.schedule = [0, 1, 2], 16, 2, None

    def batches(self):
        data = opened(self.folder, self.kind, self.files)
        if self.weights:
            sources = {"a": data, "b": opened(self.folder, "shuffled", OTHERS)}
            data = ph.mix(sources, self.weights, by="tokens")
        return SHAPES[self.shape](data, self.length).batch(self.size, schedule=self.schedule)

    def change(self, last):
        """Change the pipeline, and return the names that allow it."""
        rng, allow = self.rng, []
        if rng.random() < 0.6:
            allow.append("length")
            self.length, self.size = rng.choice([8, 16, 20, 64]), rng.randint(1, 3)
            stage = {} if self.shape == "rows" else {"length": rng.choice([8, 24, 64])}
            count = rng.randint(1, 60) * (1 if self.shape == "rows" else 16)
            self.schedule = rng.choice([None, {count: stage | {"size": rng.randint(1, 3)}}])
        if rng.random() < 0.5 and self.kind != "at a URL":
            allow.append("appended")
            self.files = [*self.files, len(self.files)]
        if (self.weights and last) or (rng.random() < 0.4 and (self.weights or self.may_mix)):
            allow.append("weights")
            self.weights = {"a": rng.randint(1, 3), "b": int(not last)}
        # A stream can't be mixed among the rows that an earlier change has carried over.
        self.may_mix &= self.kind not in ("stream", "repeated")
        return allow


def check_run(folder, seed):
    drawn, given, state, allow = DrawnRun(folder, seed), [], None, []
    rng, changes = drawn.rng, drawn.rng.randint(1, 3)
    for number in range(changes):
        loaders = ranks(
            drawn.batches(), rng.randint(1, 3), state, allow, accumulate=rng.randint(1, 2)
        )
        given += run(loaders, rng.randint(0, 4))
        if loaders[0].epoch:
            return
        state = rng.choice(loaders).state_dict()
        allow = [*allow, *drawn.change(last=number + 1 == changes)]

    world_size, batches, options = (
        rng.randint(1, 3),
        drawn.batches(),
        {"accumulate": rng.randint(1, 2)},
    )
    loaders = ranks(batches, world_size, state, allow, **options)
    first = loaders[0].step
    steps = len(loaders[0]) if isinstance(batches, ph.Dataset) else None
    rest = run(loaders)
    assert [batch.step for batch in rest[::world_size]] == [
        *range(first, first + len(rest) // world_size)
    ]
    assert steps in (None, first + len(rest) // world_size)

    tokens = tokens_in(given + rest)
    assert np.diff(tokens).all()
    # A lane's last token is in no window if it would be alone there, with no label.
    alone = 0 if drawn.shape in ("packs", "rows") else 3 * (changes + 1)
    assert len(np.setdiff1d(tokens_of(drawn.files), tokens)) <= alone
    joins = LAST_TOKENS if drawn.shape in ("windows", "labels") else ()
    assert all(
        after == before + 1 or before in joins for before, after in learned_pairs(given + rest)
    )

    if (done := rng.randint(0, 3)) * world_size < len(rest):
        run(loaders := ranks(batches, world_size, state, allow, **options), done)
        resumed = ranks(batches, world_size, rng.choice(loaders).state_dict(), **options)
        assert same_batches(run(resumed), rest[done * world_size :])


@pytest.mark.parametrize("seed", range(12))
def test_any_changes_keep_each_token_once_and_resume_exactly(folder, seed):
    check_run(folder, seed)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 400, 100))
def test_many_more_changes_do_too(folder, first):
    for seed in range(first, first + 100):
        check_run(folder, seed)


@pytest.mark.parametrize("kind", ["shuffled", "at a URL", "stream"])
@pytest.mark.parametrize("shape", ["packs", "windows"])
def test_an_optimiser_step_that_is_begun_ends_at_the_old_length(folder, kind, shape):
    def batches(length, size):
        return SHAPES[shape](opened(folder, kind, [0, 1, 2]), length).batch(size)

    run(before := ranks(batches(16, 4), 2, accumulate=3), 4)
    after = ranks(batches(64, 1), 2, before[0].state_dict(), "length", accumulate=3)
    assert same_batches(run(after, 2), run(before, 2))
    assert {batch["input_ids"].shape for batch in run(after, 3)} == {(1, 64)}


def test_windows_in_order_go_on_as_if_they_had_begun_there():
    data = ph.from_tokens(np.arange(1, 200))
    run(loaders := ranks(data.windows(8).batch(2), 1), 3)
    rest = run(ranks(data.windows(20).batch(1), 1, loaders[0].state_dict(), "length"))
    assert same_batches(
        rest, run(ranks(ph.from_tokens(np.arange(49, 200)).windows(20).batch(1), 1))
    )


def test_each_input_of_shuffled_windows_keeps_its_target_and_the_next_epoch_is_whole():
    data = ph.from_tokens(np.arange(1, 1602)).shuffle(seed=0)
    given = run(loaders := ranks(data.windows(8).batch(2), 2), 10)
    longer = data.windows(32).batch(1)
    given += run(loaders := ranks(longer, 1, loaders[0].state_dict(), "length"))
    assert sorted(learned_pairs(given)) == [(token, token + 1) for token in range(1, 1601)]
    assert same_batches(run(loaders), run(ranks(longer, 1, epoch=1)))
    assert "run" not in json.loads(loaders[0].state_dict()["packhorse"])


def test_added_rows_are_spread_over_the_rest_of_a_shuffled_epoch(folder):
    run(loaders := ranks(opened(folder, "shuffled", [0, 1, 2]).batch(9), 1), 5)
    grown = opened(folder, "shuffled", [0, 1, 2, 3]).batch(9)
    rest = run(ranks(grown, 1, loaders[0].state_dict(), "appended"))
    assert [(batch["input_ids"][:, 0] > 3 * PER_FILE).sum() for batch in rest] == [3] * 15


def test_rows_of_a_table_can_be_added_too(tmp_path):
    for name, start in {"a": 0, "b": 10}.items():
        write_jsonl(tmp_path / f"{name}.jsonl", [{"x": x} for x in range(start, start + 10)])
    given = run(loaders := ranks(ph.read(tmp_path / "a.jsonl").shuffle(seed=0).batch(4), 1), 1)
    given += run(
        ranks(ph.read(tmp_path).shuffle(seed=0).batch(4), 2, loaders[0].state_dict(), "appended")
    )
    assert sorted(x for batch in given for x in batch["x"].tolist()) == list(range(20))


def test_a_document_that_was_too_long_comes_once_there_is_room():
    data = ph.from_tokens([[1] * 3, [2] * 3, [3] * 9, [4] * 3]).shuffle(seed=0)
    given = run(loaders := ranks(data.pack(4, overflow="drop").batch(1), 1), 1)
    given += run(
        ranks(data.pack(16, overflow="drop").batch(1), 1, loaders[0].state_dict(), "length")
    )
    assert np.bincount(tokens_in(given)).tolist() == [0, 3, 3, 9, 3]


def rotated(row):
    ids = np.asarray(row["input_ids"])
    return {"input_ids": np.roll(ids, random.randrange(len(ids)))}


def test_the_rest_of_a_begun_document_comes_from_the_draw_that_began_it(folder):
    data = opened(folder, "shuffled", [0]).map(rotated)
    given = run(loaders := ranks(data.pack(8).batch(4), 1), 12)
    given += run(ranks(data.pack(64).batch(1), 1, loaders[0].state_dict(), "length"))
    assert tokens_in(given).tolist() == tokens_of([0]).tolist()


@pytest.mark.parametrize("kind", ["shuffled", "stream"])
def test_a_stage_begins_with_the_optimiser_step_after_its_count(folder, kind):
    schedule = {200: 3, 500: {"length": 32, "size": 1}}
    batches = opened(folder, kind, [0, 1, 2]).pack(8).batch(2, schedule=schedule)
    given = run(loaders := ranks(batches, 2, accumulate=2))
    shapes = [batch["input_ids"].shape for batch in given[::2]]
    # Optimiser steps have 64 tokens up to 256, and then 96 up to 544.
    assert shapes[:16] == [(2, 8)] * 8 + [(3, 8)] * 6 + [(1, 32)] * 2
    assert tokens_in(given).tolist() == tokens_of([0, 1, 2]).tolist()
    resumed = ranks(batches, 2, loaders[0].state_dict(), accumulate=2)
    assert [run(each, 1)[0]["input_ids"].shape for each in (loaders, resumed)] == [(1, 32)] * 2


def test_a_schedule_counts_over_epochs_and_its_steps_can_be_looked_at():
    batches = ph.from_dict({"x": range(10)}).batch(1, schedule={4: 2, 14: 3})
    (loader,) = ranks(batches, 1)
    assert (len(loader), loader[5]["x"].tolist(), loader.origins(6)) == (
        7,
        [6, 7],
        ["Row 8", "Row 9"],
    )
    sizes = [[len(batch["x"]) for batch in loader] for _ in range(2)]
    assert sizes == [[1, 1, 1, 1, 2, 2, 2], [2, 2, 3, 3]]
    assert [len(batch["x"]) for batch in ranks(batches, 1, epoch=1)[0]] == sizes[1]


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["threads", "processes"])
@pytest.mark.parametrize(("kind", "shape"), [("shuffled", "windows"), ("stream", "packs")])
def test_workers_give_the_same_batches_through_the_stages(folder, kind, shape, executor):
    data = SHAPES[shape](opened(folder, kind, [0, 1]).map(dict), 8)
    batches = data.batch(2, schedule={200: {"length": 32}, 900: {"length": 16, "size": 3}})
    with ranks(batches, 1, workers=2, executor=executor)[0] as loader:
        assert same_batches(list(loader.take(70)), run(ranks(batches, 1), 70))


def mixture(folder, weights, **options):
    sources = {name: opened(folder, "shuffled", [int(name)]) for name in weights}
    return ph.mix(sources, weights, by="tokens", **options).pack(16).batch(2)


def test_a_source_is_dropped_by_way_of_the_weight_zero(folder):
    given = run(loaders := ranks(mixture(folder, {"0": 1, "1": 1}), 1), 3)
    with pytest.raises(ph.StateError, match='also drew from "1".*with the weight 0'):
        ranks(mixture(folder, {"0": 1}), 1, loaders[0].state_dict(), "weights")
    retired = mixture(folder, {"0": 1, "1": 0})
    given += run(loaders := ranks(retired, 1, loaders[0].state_dict(), "weights"), 1)
    given += run(ranks(mixture(folder, {"0": 1}), 1, loaders[0].state_dict(), "weights"))
    tokens = tokens_in(given)
    assert tokens[tokens < PER_FILE].tolist() == tokens_of([0]).tolist()


@pytest.mark.parametrize("budget", [300, 1200])
def test_a_budget_can_be_changed_before_its_end(folder, budget):
    both = {"0": 1, "1": 1}
    given = run(loaders := ranks(mixture(folder, both, stop=600), 1), 5)
    given += run(
        after := ranks(mixture(folder, both, stop=budget), 2, loaders[0].state_dict(), "weights")
    )
    tokens = tokens_in(given)
    assert np.diff(tokens).all()
    assert budget <= len(tokens) < budget + 40
    assert sum(each.tokens for each in after[0].stats().sources.values()) == len(tokens)
    run(loaders)
    with pytest.raises(ph.StateError, match="after the last batch of a budget of 600"):
        ranks(mixture(folder, both, stop=budget), 1, loaders[0].state_dict(), "weights")


def test_a_change_that_is_not_named_or_not_possible_is_refused_with_a_way_out(folder):
    def packs(files, length=16, kind="shuffled"):
        return opened(folder, kind, files).pack(length).batch(2)

    for kind in ("shuffled", "stream"):
        run(loaders := ranks(packs([0, 1], kind=kind), 1), 3)
        state = loaders[0].state_dict()
        with pytest.raises(
            ph.StateError, match=r'was 16 and is now 8.*allow=\["appended", "length"\]'
        ):
            ranks(packs([0, 1, 2], 8, kind), 1, state, "length")
        for files in ([2, 0, 1], [0, 2, 1], [0], [1, 2]):
            with pytest.raises(ph.StateError, match="Name the earlier files first"):
                ranks(packs(files, kind=kind), 1, state, "appended")
    with pytest.raises(ph.PipelineError, match='allow must be .*"length"'):
        ranks(packs([0, 1]), 1, state, ["lenght"])

    data = opened(folder, "shuffled", [0])
    run(loaders := ranks(data.windows(8, stride=4).batch(2), 1), 3)
    with pytest.raises(ph.StateError, match="no stride="):
        ranks(data.windows(16, stride=4).batch(2), 1, loaders[0].state_dict(), "length")


def test_a_store_at_a_url_that_has_grown_is_refused_as_its_blocks_are_others(folder):
    grown = ph.read([folder / f"{number}.jsonl" for number in range(4)]).save(folder / "grown")
    for path in (folder / "grown").iterdir():
        fsspec.filesystem("memory").pipe(f"/grown/{path.name}", path.read_bytes())
    run(loaders := ranks(opened(folder, "at a URL", []).batch(2), 1), 3)
    larger = ph.read("memory://grown").shuffle(seed=1, open_blocks=2)
    assert len(larger) == len(grown)
    with pytest.raises(ph.StateError, match="A store at a URL can't grow"):
        ranks(larger.batch(2), 1, loaders[0].state_dict(), "appended")


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (lambda data: data.batch(2, schedule={5: {"length": 8}}), "needs .pack"),
        (lambda data: data.pack(8).batch(2, schedule={5: {"lenght": 8}}), "Each key of a stage"),
        (lambda data: data.pack(8, align=4).batch(2, schedule={5: {"length": 6}}), "align=4"),
        (
            lambda data: data.pack(8, overflow="error").batch(2, schedule={5: {"length": 2}}),
            "Row 0",
        ),
        (lambda data: data.repeat_each(2).batch(2, schedule={5: 4}), "not for unique="),
        (lambda data: len(data.batch(2, schedule={5: 4})), r"len\(ph.Loader"),
    ],
)
def test_a_schedule_that_cannot_be_kept_is_refused(ending, message):
    with pytest.raises(ph.PackhorseError, match=message):
        ending(ph.from_tokens([[1, 2, 3], [4, 5]]))


@pytest.mark.parametrize("kind", ["shuffled", "stream"])
@pytest.mark.parametrize("steps", [4, 40])
def test_files_are_added_to_a_source_that_repeats_within_a_planning_window(folder, kind, steps):
    def batches(files, weights=None, stop="never"):
        sources = {"a": opened(folder, kind, files), "b": opened(folder, "shuffled", OTHERS)}
        return ph.mix(sources, weights, by="tokens", stop=stop).pack(16, window=500).batch(2)

    given = run(loaders := ranks(batches([0]), 1), steps)
    for files in ([0, 1], [0, 1, 2]):
        given += run(loaders := ranks(batches(files), 1, loaders[0].state_dict(), "appended"), 1)
    ending = batches(files, {"a": 1, "b": 0}, "all")
    rest = run(ranks(ending, 1, loaders[0].state_dict(), "weights"))
    assert np.isin(tokens_of([0, 1, 2]), tokens_in(given + rest)).all()
    # The two steps between the changes may have had rows of a later pass.
    added = (tokens := tokens_in(rest))[(tokens > PER_FILE) & (tokens < 3 * PER_FILE)]
    assert np.diff(added).all()


def test_the_rows_that_a_later_pass_had_used_before_files_were_added_do_not_come_again(folder):
    def batches(files, stop):
        source = {"a": opened(folder, "shuffled", files)}
        return ph.mix(source, by="tokens", stop=stop).pack(16, window=500).batch(2)

    given = run(loaders := ranks(batches([0], 3 * len(tokens_of([0]))), 1), 20)
    assert not np.diff(tokens_in(given)).all()
    longer = batches([0, 1], 3 * len(tokens_of([0, 1])))
    given += run(ranks(longer, 1, loaders[0].state_dict(), ["appended", "weights"]))
    assert tokens_in(given).tolist() == tokens_of([0, 1]).repeat(3).tolist()


@pytest.mark.parametrize("mixed", [False, True])
def test_documents_that_fit_a_later_stage_come_and_are_not_counted_as_dropped(mixed):
    data = ph.from_tokens([[n] * (10 if n % 2 else 40) for n in range(1, 101)]).shuffle(seed=0)
    data = ph.mix({"only": data}, by="tokens") if mixed else data
    batches = data.pack(20, overflow="drop").batch(2, schedule={200: {"length": 80}})
    given = run(loaders := ranks(batches, 1))
    assert np.bincount(tokens_in(given)).tolist() == [0, *[10, 40] * 50]
    assert loaders[0].stats().dropped_rows == loaders[0].stats().dropped_tokens == 0
    if mixed:
        with pytest.raises(ph.PipelineError, match="Call it on the .pack"):
            batches.plan()


def test_max_epochs_counts_what_a_source_gave_alone_and_holds_beyond_the_budget():
    a, b = (ph.from_tokens([[n] * 10] * size).shuffle(seed=0) for n, size in [(1, 200), (2, 900)])
    run(loaders := ranks(a.pack(20).batch(2), 1), 40)

    def resumed(stop):
        mixed = ph.mix({"a": a, "b": b}, by="tokens", stop=stop, max_epochs=1).pack(20).batch(2)
        return ranks(mixed, 1, loaders[0].state_dict(), "weights")

    with pytest.raises(ph.PipelineError, match="1.78 epochs.*stop=800 or less"):
        run(resumed(3900))
    assert np.bincount(tokens_in(run(resumed(800)))).tolist() == [0, 400, 400]
    with pytest.raises(ph.PipelineError, match="budget is spent"):
        run(resumed(800), 21)


def test_windows_of_one_source_go_on_in_a_mixture_of_windows(folder):
    a, b = (opened(folder, "shuffled", [number]) for number in (0, 1))
    given = run(loaders := ranks(a.windows(16).batch(2), 1), 5)
    with pytest.raises(ph.StateError, match="a mixture of windows"):
        ranks(ph.mix({"a": a, "b": b}).windows(16).batch(2), 1, loaders[0].state_dict(), "weights")
    mixed = ph.mix({"a": a.windows(16), "b": b.windows(16)}, {"a": 3, "b": 1}).batch(2)
    tokens = tokens_in(given + run(ranks(mixed, 2, loaders[0].state_dict(), "weights")))
    assert tokens[tokens < PER_FILE].tolist() == tokens_of([0])[: len(a.windows(16)) * 16].tolist()


GOLDEN = {
    f"{kind}, {shape}": (kind, shape)
    for kind in ("shuffled", "at a URL", "stream")
    for shape in ("packs", "windows")
}


def changed_batches(folder, kind, shape):
    """The state is from after 3 steps at the length 16 over three files, and 2 steps of these."""
    files = [0, 1, 2] if kind == "at a URL" else [0, 1, 2, 3]
    return SHAPES[shape](opened(folder, kind, files), 40).batch(1)


@pytest.mark.parametrize("name", GOLDEN)
def test_states_of_changed_runs_of_version_1_resume_to_the_same_batches(folder, name):
    golden = json.loads((ROOT / "tests/golden/run-states-v1.json").read_text())[name]
    given = run(ranks(changed_batches(folder, *GOLDEN[name]), 2, {"packhorse": golden["state"]}))
    assert digest([batch["input_ids"].tolist() for batch in given]) == golden["batches"]
