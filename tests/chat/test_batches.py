import json

import chats
import numpy as np
import pytest
import torch
import transformers
from chats import learned, records, tokenizer, turns
from helpers import documents, loader, rows_in, write_jsonl
from typer.testing import CliRunner

import packhorse as ph
from packhorse.cli.main import app

MODEL = tokenizer()
ROWS = [{"messages": turns("x" * (n * 7 % 13 + 1), "y" * (n * 5 % 9 + 1))} for n in range(23)]
STRATEGIES = {
    "longest": lambda data: data.batch(3),
    "fixed": lambda data: data.batch(3, max_length=24, pad_to="max_length", overflow="drop"),
    "bucketed": lambda data: data.bucket(max_tokens=70, side="left"),
    "greedy": lambda data: data.pack(64, method="greedy").batch(2),
    "aligned": lambda data: data.pack(64, align=8).batch(2),
    "balanced": lambda data: data.pack(64, method="balanced", layout="flat").batch(2),
}


def samples_in(batch):
    """Each sample's ids and labels."""
    real = batch["attention_mask"] > 0 if "attention_mask" in batch else batch.segment_ids() > 0
    ids, labels = batch["input_ids"][real], batch["labels"][real]
    assert (batch["labels"][~real] == -100).all()
    if "attention_mask" in batch:
        cuts = np.cumsum(real.sum(1))[:-1]
    else:
        cuts = np.flatnonzero(batch["position_ids"][real] == 0)[1:]
    pairs = zip(np.split(ids, cuts), np.split(labels, cuts), strict=True)
    return [{"input_ids": a.tolist(), "labels": b.tolist()} for a, b in pairs]


def plain(row):
    return {"input_ids": row["input_ids"].tolist(), "labels": row["labels"].tolist()}


def test_pairs_are_not_aligned_in_packs_but_padded():
    pairs = records({"prompt": "x", "chosen": "y", "rejected": "zz"}).chat(MODEL)
    for data in (pairs, pairs.stream()):
        with pytest.raises(ph.PipelineError, match=r"batch\(size, pad_to=n\)"):
            list(loader(data.pack(64, align=4).batch(1)))
        (batch,) = loader(data.batch(1, pad_to=4))
        learned = [(batch.shard(rank, 2)["labels"] != -100).sum() for rank in (0, 1)]
        assert sum(learned) == batch.step_targets


@pytest.mark.parametrize("name", STRATEGIES)
@pytest.mark.parametrize("opened", [ph.read, ph.stream])
def test_every_strategy_gives_every_chat_once_with_its_labels(tmp_path, name, opened):
    path = write_jsonl(tmp_path / "a.jsonl", ROWS)
    wanted = list(map(plain, ph.read(path).chat(MODEL)))
    batches = STRATEGIES[name](opened(path).chat(MODEL).shuffle(seed=1))
    found, given = {}, loader(batches)
    for batch in given:
        found |= dict(zip(batch.rows.tolist(), samples_in(batch), strict=True))
        assert batch.step_targets == (batch["labels"] != -100).sum()
        assert name != "fixed" or batch["labels"].shape[1] == 24
    kept = {n: row for n, row in enumerate(wanted) if name != "fixed" or len(row["labels"]) <= 24}
    assert found == kept
    assert given.stats().dropped_rows == len(wanted) - len(kept) == (0 if name != "fixed" else 11)
    if opened is ph.read or name == "balanced":
        ph.testing.check_pipeline(batches, world_sizes=[3])


@pytest.mark.parametrize(
    "shaped",
    [lambda d, **o: d.pack(30, **o).batch(9), lambda d, **o: d.batch(9, max_length=30, **o)],
)
def test_a_chat_that_is_too_long(shaped):
    texts = [("Q", "A"), ("x" * 40, "A"), ("Q", "y" * 40), ("Q", "A", "x" * 40, "B")]
    data = records(*({"messages": turns(*each)} for each in texts)).chat(MODEL)
    with pytest.warns(ph.PackhorseWarning, match="more than 30 tokens are dropped: 3 of 4") as said:
        assert rows_in(loader(shaped(data)).take(2)) == [[0], [0]]
    assert len(said) == 1
    (batch,) = cut = loader(shaped(data, overflow="truncate"))
    found = dict(zip(batch.rows.tolist(), samples_in(batch), strict=True))
    assert sorted(found) == [0, 2, 3]
    assert (len(found[2]["labels"]), learned(found[3], MODEL)) == (30, ["A<|im_end|>"])
    stats = cut.stats()
    assert (stats.dropped_rows, stats.truncated_rows) == (1, 2)
    assert stats.tokens + stats.dropped_tokens == data.num_tokens
    assert batch.step_targets == (batch["labels"] != -100).sum()
    with pytest.raises(ph.DataError, match="Row 1: a sample may have at most 30 tokens"):
        shaped(data, overflow="error")
    with pytest.raises(ph.PipelineError, match="never split"):
        data.pack(30, overflow="split")


def test_in_a_mixture_documents_are_split_and_chats_are_not():
    talk = records(*({"messages": turns("Q", "y" * n)} for n in (1, 75))).chat(MODEL)
    mixed = ph.mix({"chats": talk, "docs": documents([75, 4])}, stop="all")
    with pytest.warns(ph.PackhorseWarning, match="dropped: 1 so far"):
        (batch,) = given = loader(mixed.pack(30).batch(9))
    pairs = list(zip(batch.sources, samples_in(batch), strict=True))
    assert [sample for name, sample in pairs if name == "chats"] == [plain(talk[0])]
    pieces = [sample for name, sample in pairs if name == "docs"]
    assert sorted(len(each["labels"]) for each in pieces) == [4, 15, 30, 30]
    assert all(each["labels"][1:] == each["input_ids"][1:] for each in pieces)
    assert given.stats().tokens + given.stats().dropped_tokens == talk.num_tokens + 79
    assert batch.step_targets == (batch["labels"] != -100).sum()
    (batch,) = loader(mixed.pack(30, overflow={"chats": "truncate", "docs": "drop"}).batch(9))
    assert sorted(batch.sources) == ["chats", "chats", "docs"]


@pytest.mark.parametrize("whole", [False, True])
def test_the_sides_of_a_pair_stay_together(whole):
    def pair(n):
        prompt = turns("P", "not learned", f"Q{n}")
        if whole:
            return {side: prompt + turns("", f"{side}{n}")[1:] for side in ("chosen", "rejected")}
        return {"prompt": prompt, "chosen": f"chosen{n}", "rejected": f"rejected{n}"}

    data = records(*map(pair, range(7))).chat(MODEL).shuffle()
    for packed in (False, True):
        batches = data.pack(230).batch(2) if packed else data.batch(3, max_length=60)
        given = [b for rank in range(2) for b in loader(batches, rank=rank, world_size=2)]
        assert sorted(row for rows in rows_in(given) for row in rows) == list(range(7))
        for batch in given:
            sides = [
                [f"{side}{n}<|im_end|>"] for side in ("chosen", "rejected") for n in batch.rows
            ]
            if packed:
                sides.sort(key=lambda side: batch.rows.tolist().index(int(side[0][-11])))
            assert [learned(each, MODEL) for each in samples_in(batch)] == sides


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_gradients_agree_however_the_chats_are_batched(attention):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**chats._TEXT)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    data = records(*ROWS[:5]).chat(MODEL)

    def gradient(batches, world=1, accumulate=1):
        model.zero_grad()
        for rank in range(world):
            for batch in ph.Loader(batches, rank=rank, world_size=world, accumulate=accumulate):
                model(**batch | {"num_items_in_batch": batch.step_targets}).loss.backward()
        return model.lm_head.weight.grad.clone()

    wanted = gradient(data.batch(5))
    for found in (gradient(data.pack(128).batch(9)), gradient(data.batch(1), 3, 2)):
        assert torch.allclose(found, wanted, atol=1e-5)


def test_rows_of_your_own_keep_their_labels_in_packs():
    rows = [{"input_ids": [n + 1] * 4, "labels": [-100, -100, n + 1, n + 1]} for n in range(3)]
    for data, options in [
        (ph.from_dataset(rows), {}),
        (ph.from_generator(rows.__iter__), {"labels": True}),
    ]:
        (batch,) = loader(data.pack(12, **options).batch(1))
        assert samples_in(batch) == rows


def test_a_saved_store_is_still_chats(tmp_path):
    records(*ROWS).chat(MODEL).save(tmp_path / "store")
    with pytest.warns(ph.PackhorseWarning, match="are dropped: 11 of 23"):
        ph.read(tmp_path / "store").pack(24)


def test_inspect_marks_what_is_learned(tmp_path):
    MODEL.save_pretrained(tmp_path / "model")
    path = write_jsonl(tmp_path / "a.jsonl", [{"question": "Q\x1b[2J", "answer": "A"}])
    command = [str(path), "--chat", str(tmp_path / "model")]
    out = CliRunner().invoke(app, ["inspect", *command]).output
    assert "  Q\\x1b[2J<|im_end|>\n  <|im_start|>assistant\n  [[A<|im_end|>]]\n" in out
    assert "a.jsonl, line 1: " in out
    loaded = json.loads(CliRunner().invoke(app, ["load", *command, "--json"]).output)
    assert (loaded["documents"], loaded["steps"]) == (1, 1)


def test_an_option_that_could_not_be_honoured_is_refused():
    with pytest.raises(ph.PipelineError, match="never split"):
        list(loader(records(*ROWS).stream(2).chat(MODEL).pack(12, overflow="split").batch(2)))
    pair = {"prompt": "Q", "chosen": "y" * 40, "rejected": "n"}
    with pytest.raises(ph.PipelineError, match="never truncated"):
        list(loader(records(pair).stream(1).chat(MODEL).pack(30, overflow="truncate").batch(2)))
    for data, options in [(documents([3]).pack(4), {}), (documents([3]), {"collate": list})]:
        with pytest.raises(ph.PipelineError, match="dummy_image= needs"):
            data.batch(1, dummy_image=True, **options)
