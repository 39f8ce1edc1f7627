"""Features that were built apart, used together and compared with plain Python."""

import gzip
import json
from collections import Counter

import chats
import fsspec
import nibabel
import numpy as np
import pytest
import scan_files
import tokenizers
from helpers import documents, loader, numbers, same_batches
from servers import Handler, s3_server, serving

import packhorse as ph


def epoch(batches, world_size=3, **options):
    """All ranks' real batches, once the ranks are seen to be level and the last to resume."""
    ranks = [{"rank": rank, "world_size": world_size, **options} for rank in range(world_size)]
    shares = [list(loader(batches, **rank)) for rank in ranks]
    (steps,) = {len(share) for share in shares}
    whole = list(loader(batches, **ranks[-1]).take(steps + 2))
    for stop in (1, steps):
        resumed = after(batches, stop, **ranks[-1])
        assert same_batches(resumed.take(steps + 2 - stop), whole[stop:])
    return [batch for share in shares for batch in share if not batch.filler]


def after(batches, steps, **options):
    """A new loader, with the state of one that has taken so many steps."""
    first, second = loader(batches, **options), loader(batches, **options)
    list(first.take(steps))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    return second


def chats_and_texts(streamed=False):
    """A packed mixture, and the tokens and labels that each of its rows must have."""
    tokenizer, expected = chats.tokenizer(), {}
    talks = [chats.turns(f"What is {n}?", "The sum is" + " four" * (n % 4)) for n in range(12)]
    texts = [f"{n} and" + " two" * (n % 7) for n in range(12)]
    for n, (talk, text) in enumerate(zip(talks, texts, strict=True)):
        ids = tokenizer.apply_chat_template(talk, return_dict=False)
        asked = tokenizer.apply_chat_template(
            talk[:1], add_generation_prompt=True, return_dict=False
        )
        expected["chat", n] = ids, [-100] * len(asked) + ids[len(asked) : -1] + [-100]
        ids = [*tokenizer.encode(text), tokenizer.eos_token_id]
        expected["text", n] = ids, [-100, *ids[1:]]
    sources = ph.from_dict({"messages": talks}), ph.from_dict({"text": texts})
    talk, text = (source.stream(shards=1) if streamed else source for source in sources)
    mixture = ph.mix({"chat": talk.chat(tokenizer), "text": text.tokenize(tokenizer)})
    return mixture.pack(48).batch(2), expected


@pytest.mark.parametrize("streamed", [False, True])
def test_packs_of_chats_and_texts_learn_the_answers_and_all_text(streamed):
    batches, expected = chats_and_texts(streamed)
    found, shared = [], False
    for batch in epoch(batches):
        rows = zip(batch.sources, batch.rows.tolist(), strict=True)
        packs = zip(batch["input_ids"], batch["labels"], batch.segment_ids(), strict=True)
        for ids, labels, segments in packs:
            assert (labels[segments == 0] == -100).all()
            places = [segments == number for number in np.unique(segments[segments > 0])]
            pieces = [(next(rows), (ids[at].tolist(), labels[at].tolist())) for at in places]
            shared |= len({source for (source, _), _ in pieces}) == 2
            found += pieces
    assert shared
    assert sorted(found) == sorted(expected.items())


LENGTHS = [1 + 7 * n % 23 for n in range(41)]
WEIGHTS = [n % 3 for n in range(41)]


def draws_in(batches):
    return Counter(row for batch in batches for row in batch.rows.tolist())


@pytest.mark.parametrize("limit", [{"size": 4}, {"max_tokens": 40}])
@pytest.mark.parametrize("replace", [True, False])
def test_buckets_on_three_ranks_hold_the_weighted_draws(replace, limit):
    drawn = documents(LENGTHS).sample(weights=WEIGHTS, replace=replace, seed=1)
    batches = drawn.bucket(**limit, labels=True)
    found, starts = epoch(batches), np.cumsum([1, *LENGTHS])
    draws, possible = draws_in(found), [n for n, weight in enumerate(WEIGHTS) if weight]
    assert draws == draws_in(loader(drawn.batch(5)))
    assert draws.keys() <= set(possible)
    assert draws.total() == 41 if replace else draws == Counter(possible)
    for batch in found:
        assert len(batch.rows) <= limit.get("size", 41)
        assert batch["input_ids"].size <= limit.get("max_tokens", 4 * 23)
        for row, ids, labels in zip(batch.rows, batch["input_ids"], batch["labels"], strict=True):
            tokens, padding = list(range(starts[row], starts[row + 1])), len(ids) - LENGTHS[row]
            assert ids[: len(tokens)].tolist() == tokens
            assert labels[1:].tolist() == tokens[1:] + [-100] * padding

    ranks = [loader(batches, rank=rank, world_size=3) for rank in range(3)]
    seen = [batch for rank in ranks for batch in rank.take(1)]
    for rank in range(2):
        resumed = loader(batches, rank=rank, world_size=2)
        resumed.load_state_dict(ranks[0].state_dict())
        seen += resumed
    assert draws_in(seen) == draws


@pytest.fixture(params=["http", pytest.param("s3", marks=pytest.mark.slow)])
def remote_scans(request, tmp_path, tmp_path_factory):
    """The URLs of some scans, the options that open them, and their voxels."""
    _, arrays = scan_files.pairs(tmp_path)
    files = {path.name: path.read_bytes() for path in sorted(tmp_path.glob("ct_*"))}
    if request.param == "s3":
        with s3_server(tmp_path_factory.mktemp("s3")) as (options, system):
            system.pipe({f"data/{name}": body for name, body in files.items()})
            yield [f"s3://data/{name}" for name in files], options, arrays
    else:
        with serving(Handler) as server:
            server.files = files
            yield [f"{server.url}/{name}" for name in files], {}, arrays


def test_remote_scans_are_streamed_whole_and_as_slices_through_load(remote_scans):
    urls, options, arrays = remote_scans
    with pytest.raises(ph.DataError, match="load="):
        ph.volumes(urls)

    def load(url):
        system, path = fsspec.url_to_fs(url, **options)
        return np.asarray(nibabel.Nifti1Image.from_bytes(gzip.decompress(system.cat(path))).dataobj)

    volumes = ph.volumes(urls, load=load, shapes=[array.shape for array in arrays])
    whole = epoch(volumes.stream(shards=2).shuffle(seed=0).batch(1), world_size=1)
    found = [(batch["volume"].item(), batch["image"][0, 0].tolist()) for batch in whole]
    assert sorted(found) == [(n, array.tolist()) for n, array in enumerate(arrays)]

    planes = [(n, z, a[..., z].tolist()) for n, a in enumerate(arrays) for z in range(a.shape[2])]
    for slices in (volumes.slices(), volumes.slices().stream(shards=2)):
        found = [
            (volume, z, image[0].tolist())
            for batch in epoch(slices.shuffle(seed=0, open_blocks=2).batch(4), world_size=2)
            for volume, z, image in zip(
                batch["volume"], batch["slice"], batch["image"], strict=True
            )
        ]
        assert sorted(found) == planes


def noise(row, rng):
    return {"y": rng.random()}


def fragile_noise(row, rng):
    y = rng.random()
    if row["x"] % 7 == 3 or y < 0.1:
        raise ValueError("a bad row")
    return {"y": y}


def values_in(batches):
    return [pair for batch in batches for pair in zip(batch["x"], batch["y"], strict=True)]


@pytest.fixture(params=["dataset", "stream"])
def source(request):
    return numbers(40) if request.param == "dataset" else numbers(40).stream(shards=4)


@pytest.mark.parametrize("world_size", [1, 3])
def test_rows_that_fail_change_no_other_rows_draw(source, world_size):
    clean = values_in(epoch(source.map(noise, random=True).shuffle(seed=2).batch(4), world_size))
    assert sorted(x for x, _ in clean) == list(range(40))
    assert any(x % 7 != 3 and y < 0.1 for x, y in clean)
    batches = source.map(fragile_noise, random=True).shuffle(seed=2).batch(4)
    found = values_in(epoch(batches, world_size, on_error="skip"))
    assert sorted(found) == sorted((x, y) for x, y in clean if x % 7 != 3 and y >= 0.1)


def test_a_random_map_draws_anew_for_the_rows_that_skip_leaves(source):
    shuffled = source.map(noise, random=True).shuffle(seed=2)
    order = [x for x, _ in values_in(loader(shuffled.batch(4)))]
    batches = shuffled.skip(6).batch(4)
    first, second = (values_in(loader(batches, epoch=number)) for number in (0, 1))
    assert [x for x, _ in first] == order[6:]
    assert sorted(x for x, _ in second) == sorted(order[6:])
    assert len({y for _, y in first + second}) == 2 * 34
    assert sorted(values_in(epoch(batches))) == sorted(first)


def test_skipped_steps_change_no_other_steps_draws(source):
    batches = source.map(fragile_noise, random=True).shuffle(seed=2).batch(4)
    whole = list(loader(batches, on_error="skip").take(14))
    first, resumed = loader(batches, on_error="skip"), loader(batches, on_error="skip")
    first.skip(2, 5)
    assert same_batches(first.take(1), whole[:1])
    resumed.load_state_dict(first.state_dict())
    for each in (first, resumed):
        assert same_batches(each.take(10), whole[1:2] + whole[5:])


@pytest.mark.slow
@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_workers_change_none_of_these_batches(executor):
    def fragile(row, rng):  # Sent by value, so workers import neither this file nor Transformers.
        if row["x"] % 7 == 3:
            raise ValueError("a bad row")
        return {"y": rng.random()}

    for batches in (
        chats_and_texts()[0],
        documents(LENGTHS).sample(weights=WEIGHTS).bucket(max_tokens=40),
        numbers(40).map(fragile, random=True).shuffle(seed=2).batch(4),
    ):
        options = {"rank": 1, "world_size": 3, "on_error": "skip"}
        with loader(batches, workers=2, executor=executor, **options) as parallel:
            assert same_batches(parallel.take(8), loader(batches, workers=0, **options).take(8))


def unless_even(row):
    if row["x"] % 2 == 0:
        raise ValueError("a bad row")
    return {}


@pytest.mark.slow
@pytest.mark.parametrize("mixed", [False, True])
def test_a_streams_batch_that_loses_every_row_is_the_same_filler_in_a_process(mixed):
    rows = ph.mix({"a": numbers(6)}) if mixed else numbers(6).stream()
    batches = rows.map(unless_even).batch(1)
    inline = list(loader(batches, on_error="skip", workers=0))
    with loader(batches, on_error="skip", workers=1, executor="processes") as apart:
        assert same_batches(apart, inline)
        assert apart.stats().skipped_rows == sum(batch.filler for batch in inline) == 3


@pytest.mark.parametrize("kind", ["text", "chats"])
@pytest.mark.parametrize("shape", ["pack", "bucket", "batch"])
def test_a_map_that_fails_on_the_first_row_is_skipped_there_too(kind, shape):
    rows = [{"messages": chats.turns("Why?", "So."), "x": x} for x in range(6)]
    texts = ph.from_dict({"text": ["abc"] * 6, "x": range(6)})
    data = (
        texts.tokenize("bytes") if kind == "text" else chats.records(*rows).chat(chats.tokenizer())
    )
    data = data.map(unless_even)
    batches = data.pack(64).batch(2) if shape == "pack" else getattr(data, shape)(2)
    assert sorted(row for b in loader(batches, on_error="skip") for row in b.rows) == [1, 3, 5]
    with pytest.raises(ValueError, match="a bad row"):
        list(loader(batches))


def test_a_random_map_before_windows_is_refused_and_its_advice_keeps_every_token():
    def scrambled(row, rng):
        return {"input_ids": rng.permutation(row["input_ids"])}

    with pytest.raises(ph.PipelineError, match="draws anew for each window"):
        documents([41]).map(scrambled, random=True).windows(8)
    windows = documents([41]).stream().map(scrambled, random=True).windows(8)
    assert len({token for row in windows for token in row["input_ids"].tolist()}) == 40


def talks_and_texts(**columns):
    tokenizer = chats.tokenizer()
    talks = [chats.turns(f"What is {n}?", "The sum is" + " four" * (n % 4)) for n in range(12)]
    talk = ph.from_dict({"messages": talks, "n": range(12), **columns}).chat(tokenizer)
    text = ph.from_dict({"text": ["two and" + " two" * n for n in range(12)], "n": range(100, 112)})
    return ph.mix({"chat": talk, "text": text.tokenize(tokenizer)})


def test_windows_never_learn_the_prompts_of_a_mixture():
    with pytest.raises(ph.DataError, match='ignore the column "labels"'):
        list(loader(talks_and_texts().windows(8).batch(2)))


def test_packs_of_a_mixture_never_lose_one_sources_own_labels():
    own = ph.from_dict({"input_ids": [[1, 2, 3]] * 4, "labels": [[-100, -100, 3]] * 4})
    mixture = ph.mix({"own": own, "plain": documents([3] * 4)})
    with pytest.raises(ph.DataError, match="labels=True"):
        list(loader(mixture.pack(6).batch(1)))
    labels = np.concatenate([b["labels"] for b in loader(mixture.pack(3, labels=True).batch(1))])
    assert labels.tolist().count([-100, -100, 3]) == 4


def test_a_map_after_mixing_chats_and_text_is_told_to_go_before_it():
    with pytest.raises(ph.DataError, match="map, filter or cache each source before ph.mix"):
        list(loader(talks_and_texts().map(lambda row: {}).pack(48).batch(2)))


@pytest.mark.parametrize("size", [1, 5])
def test_every_batch_of_a_mixture_has_the_columns_that_its_sources_share(size):
    for batch in loader(talks_and_texts(grade=range(12)).bucket(size)):
        assert set(batch) == {"input_ids", "attention_mask", "labels", "n"}
        firsts = np.array([100 * (source == "text") for source in batch.sources])
        assert batch["n"].tolist() == (firsts + batch.rows).tolist()


def test_pairs_are_not_mixed_with_plain_chats_but_their_chosen_answers_are():
    tokenizer = chats.tokenizer()
    pairs = ph.from_dict({"prompt": ["Why?"] * 4, "chosen": ["So."] * 4, "rejected": ["No."] * 4})
    plain = ph.from_dict({"messages": [chats.turns("Why?", "So.")] * 4}).chat(tokenizer)
    with pytest.raises(ph.PipelineError, match='"pairs" has pairs .* and "plain" does not'):
        list(loader(ph.mix({"pairs": pairs.chat(tokenizer), "plain": plain}).batch(2)))
    chosen = pairs.chat(tokenizer, fields={"completion": "chosen", "rejected": None})
    (batch,) = loader(ph.mix({"pairs": chosen, "plain": plain}).batch(8))
    assert batch["input_ids"].tolist() == [plain[0]["input_ids"].tolist()] * 8


def word_level(words):
    model = tokenizers.models.WordLevel(dict(zip(words, range(4), strict=True)), unk_token="a")
    return tokenizers.Tokenizer(model)


@pytest.mark.parametrize("make", [ph.Vocab, word_level])
def test_two_vocabularies_of_one_size_are_not_mixed(make, tmp_path):
    texts = ph.from_dict({"text": ["b", "c"]})
    first, again, other = (texts.tokenize(make(list(words))) for words in ("abcd", "abcd", "acbd"))
    first.save(tmp_path / "store")
    assert len(list(ph.mix({"a": ph.read(tmp_path / "store"), "b": again}))) == 4
    with pytest.raises(ph.PipelineError, match="the same ids to different tokens"):
        ph.mix({"a": ph.read(tmp_path / "store"), "b": other})


def test_scans_that_come_the_wrong_way_are_shown_the_right_one(tmp_path):
    scan_files.pairs(tmp_path)
    for opening in (ph.read, ph.stream):
        with pytest.raises(ph.DataError, match=r"is a scan. Open scans with ph.volumes"):
            opening(tmp_path / "ct_*")
    stream = ph.volumes(tmp_path / "ct_*").stream()
    for cutting in (stream.slices, stream.patches):
        with pytest.raises(ph.PipelineError, match="put .stream.. after that"):
            cutting(2)


def test_a_dict_of_splits_is_not_taken_for_its_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train").write_text("the wrong file")
    with pytest.raises(ph.DataError, match="Read each split by itself"):
        ph.read({"train": "a.txt"})
