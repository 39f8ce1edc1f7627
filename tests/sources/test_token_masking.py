import numpy as np
import pytest
import tokenizers
from helpers import hub, loader, same_batches, write_jsonl

import packhorse as ph

PAD, UNKNOWN, CLS, SEP, MASK = range(5)
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


@pytest.fixture(scope="module")
def tokenizer():
    words = [*SPECIALS, *(f"w{n}" for n in range(5, 300))]
    made = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]")
    )
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.add_special_tokens(SPECIALS)
    made.post_processor = tokenizers.processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    return made


def sentences(count, least=8, most=40):
    rng = np.random.default_rng(0)
    sizes = rng.integers(least, most, count)
    return [[CLS, *rng.integers(5, 300, size).tolist(), UNKNOWN, SEP] for size in sizes]


def unmasked(batch):
    ids = np.where(batch["labels"] == -100, batch["input_ids"], batch["labels"])
    return [row[seen > 0].tolist() for row, seen in zip(ids, batch["attention_mask"], strict=True)]


def shares(ids, masked, labels):
    chosen = labels != -100
    hidden, kept = (masked[chosen] == MASK).mean(), (masked == ids)[chosen].mean()
    return np.array([chosen.sum() / (ids > MASK).sum(), hidden, kept, 1 - hidden - kept])


def test_the_labels_are_the_hidden_tokens_and_never_special_ones(tokenizer):
    rows = sentences(3000)
    batch = loader(ph.from_tokens(rows).mask_tokens(tokenizer).batch(3000))[0]
    ids, labels = batch["input_ids"], batch["labels"]
    assert list(batch) == ["input_ids", "attention_mask", "labels"]
    assert unmasked(batch) == rows
    assert labels[labels != -100].min() > MASK
    assert ids[labels != -100].min() == MASK
    original = np.where(labels == -100, ids, labels)
    assert shares(original, ids, labels) == pytest.approx([0.15, 0.8, 0.1, 0.1], abs=0.012)
    assert (labels[:, 1:9] != -100).mean(0) == pytest.approx([0.15] * 8, abs=0.025)
    swapped = ids[(ids != original) & (ids != MASK)]
    assert swapped.min() < 8
    assert 296 < swapped.max() < 300


def test_masks_are_new_each_epoch_and_the_same_in_any_batch(tokenizer):
    data = ph.from_tokens(sentences(8, 30, 31)).mask_tokens(tokenizer)

    def labels(size, **options):
        return np.concatenate([batch["labels"] for batch in loader(data.batch(size), **options)])

    assert (labels(8) == labels(3)).all()
    assert (labels(8) != labels(8, epoch=1)).any(1).all()
    assert len({tuple(row != -100) for row in labels(8)}) == 8


SHAPES = {
    "batch": lambda docs, mask: mask(docs.shuffle(1)).batch(4, max_length=20, pad_to=8),
    "bucket": lambda docs, mask: mask(docs).shuffle(1).bucket(max_tokens=120),
    "mapped": lambda docs, mask: mask(docs.map(dict)).map(dict).bucket(4),
    "windows": lambda docs, mask: mask(docs.windows(16)).shuffle(1).batch(4),
    "stream": lambda docs, mask: mask(docs.stream(3)).shuffle(1).batch(4),
    "stream in buckets": lambda docs, mask: mask(docs.stream(3).shuffle(1)).bucket(4),
    "stream of windows": lambda docs, mask: mask(docs.stream().windows(16, labels=True)).batch(4),
    "mixture": lambda docs, mask: mask(ph.mix({"a": docs, "b": docs.stream()})).batch(4),
    "sources": lambda docs, mask: ph.mix({"a": mask(docs), "b": mask(docs.stream())}).bucket(4),
    "repeated": lambda docs, mask: mask(docs).repeat(2).bucket(4),
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES)
def test_masked_batches_keep_every_guarantee(shape, tokenizer):
    rows = sentences(18)
    batches = SHAPES[shape](ph.from_tokens(rows), lambda data: data.mask_tokens(tokenizer))
    ph.testing.check_pipeline(batches, world_sizes=[2], workers=2 * (shape == "bucket"))
    assert not same_batches(loader(batches), loader(batches, epoch=1))
    text = str([token for row in rows for token in row])
    for batch in loader(batches):
        assert list(batch) == ["input_ids", "attention_mask", "labels"]
        assert (batch["labels"] != -100).any()
        assert all(str(row[:-1])[1:-1] in text for row in unmasked(batch))
        assert "windows" in shape or all(row[-1] == SEP for row in unmasked(batch))


def test_the_first_token_may_be_a_label_and_the_plan_does_not_count_them():
    data = ph.from_tokens([[9]]).mask_tokens("bytes", mask_token=257)
    batch = loader(data.batch(1))[0]
    assert (batch["labels"].tolist(), data.vocab_size) == ([[9]], 258)
    with pytest.raises(ph.PipelineError, match="does not know how many labels"):
        _ = batch.step_targets


def test_a_batch_has_a_label_though_its_rows_are_cut(tokenizer):
    data = ph.from_tokens(sentences(20)).mask_tokens(tokenizer)
    for batch in loader(data.batch(1, max_length=3)):
        assert (batch["labels"] != -100).tolist() == [[False, True, False]]
    empty = ph.from_tokens([[CLS, SEP]]).mask_tokens(tokenizer).batch(1)
    for rank in (0, 1):
        batch = loader(empty, rank=rank, world_size=2)[0]
        assert (batch["labels"].max(), batch["num_items_in_batch"]) == (-100, 1)


def test_the_masks_of_a_row_are_heeded(tokenizer):
    row = {
        "input_ids": [10, 11, 12, 13, 14],
        "special_tokens_mask": [1, 0, 0, 0, 0],
        "completion_mask": [1, 0, 1, 1, 1],
        "attention_mask": [1, 1, 1, 1, 0],
    }
    data = ph.from_dict({name: [value] for name, value in row.items()})
    batch = loader(data.mask_tokens(tokenizer, probability=1).batch(1))[0]
    assert batch["labels"].tolist() == [[-100, -100, 12, 13, -100]]
    assert batch["input_ids"][0, [0, 1, 4]].tolist() == [10, 11, 14]
    assert "special_tokens_mask" not in batch
    windows = data.select_columns(["input_ids", "completion_mask"]).windows(4)
    with pytest.raises(ph.DataError, match="windows don't hand that on"):
        windows.mask_tokens(tokenizer)[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda docs, t: docs.mask_tokens(t).pack(8), "predicts the next token"),
        (lambda docs, t: docs.pack(8).mask_tokens(t), "predicts the next token"),
        (lambda docs, t: docs.mask_tokens(t).map(dict).windows(2), "predicts the next token"),
        (lambda docs, t: docs.stream().mask_tokens(t).pack(8, labels=True), "next token"),
        (lambda docs, t: ph.mix({"a": docs.mask_tokens(t)}).pack(8, labels=True), "next token"),
        (lambda docs, t: docs.stream().mask_tokens(t).cache().pack(8), "next token"),
        (lambda docs, t: docs.mask_tokens(t).batch(2, labels=True), "leave out labels=True"),
        (lambda docs, t: docs.mask_tokens(t).cache(), "masking of tokens is random"),
        (lambda docs, t: docs.mask_tokens(t).mask_tokens(t), "masked already"),
        (lambda docs, t: docs.windows(2, tail="pad").mask_tokens(t), "see their padding"),
        (lambda docs, t: docs.map(lambda _: {"labels": 1}).mask_tokens(t), "remove_columns"),
        (lambda docs, t: docs.mask_tokens(t, probability=15), "at most 1, found 15"),
        (lambda docs, t: docs.mask_tokens(t, mask_token="<m>"), 'no token "<m>"'),
        (lambda docs, t: docs.mask_tokens("bytes"), "Pass mask_token="),
        (lambda _, t: ph.from_dict({"text": ["a"]}).mask_tokens(t), r"\.tokenize"),
        (lambda _, t: ph.from_dict({"text": ["a"]}).tokenize("bytes").mask_tokens(t), "one tok"),
    ],
)
def test_what_makes_no_masked_model_is_refused(make, message, tokenizer):
    with pytest.raises(ph.PackhorseError, match=message):
        make(ph.from_tokens([[CLS, 7, 8, SEP]]), tokenizer)


@pytest.mark.slow
def test_the_shares_are_those_of_transformers(tokenizer):
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    roles = ["pad_token", "unk_token", "cls_token", "sep_token", "mask_token"]
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, **dict(zip(roles, SPECIALS, strict=True))
    )
    rows = sentences(3000)
    ids = np.array(theirs.pad({"input_ids": rows})["input_ids"])
    collate = transformers.DataCollatorForLanguageModeling(theirs, mlm_probability=0.3, seed=1)
    wanted = {name: v.numpy() for name, v in collate([{"input_ids": r} for r in rows]).items()}
    found = loader(ph.from_tokens(rows).mask_tokens(theirs, probability=0.3).batch(3000))[0]
    assert (found["attention_mask"] == wanted["attention_mask"]).all()
    ours, reference = (shares(ids, b["input_ids"], b["labels"]) for b in (found, wanted))
    assert ours == pytest.approx(reference, abs=0.012)


@pytest.mark.slow
def test_a_tiny_bert_learns_and_a_filler_adds_no_gradient(tokenizer, tmp_path):
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    texts = [{"text": f"w{5 + n % 4} " * (6 + n % 5)} for n in range(320)]
    data = ph.read(write_jsonl(tmp_path / "a.jsonl", texts)).tokenize(tokenizer)
    data = data.mask_tokens(tokenizer)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=data.vocab_size, num_hidden_layers=1, **sizes)
    model = transformers.BertForMaskedLM(config)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for batch in ph.Loader(data.shuffle(0).bucket(16)).take(80):
        (loss := model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[0] > 5
    assert np.mean(losses[-10:]) < 0.7  # Without context, it would be 1.39.
    model(**ph.Loader(data.take(1).batch(1), rank=1, world_size=2)[0]).loss.backward()
    assert not any(each.grad.any() for each in model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_a_name_gives_its_mask_token_and_special_tokens(name):
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(hub(name))
    text = "The ferry leaves at noon, and it is back before the evening bell has rung."
    data = ph.from_dict({"text": [text]}).tokenize(name).mask_tokens(name, probability=1)
    batch, ids = loader(data.batch(1))[0], theirs(text)["input_ids"]
    assert batch["labels"].tolist() == [[-100, *ids[1:-1], -100]]
    assert np.bincount(batch["input_ids"][0]).argmax() == theirs.mask_token_id


def test_keys_that_are_drawn_at_each_visit_cannot_be_kept_unique(tokenizer):
    rows = sentences(4) * 2
    data = ph.from_dict({"input_ids": rows, "id": [0, 1, 2, 3] * 2})
    for masked in data.mask_tokens(tokenizer), data.stream().mask_tokens(tokenizer):
        with pytest.raises(ph.PipelineError, match=r'"input_ids" is drawn anew.*an id'):
            masked.batch(2, unique="input_ids")
        assert all(len(set(batch["id"])) == 4 for batch in loader(masked.batch(4, unique="id")))
    drawn = data.map(lambda row, rng: {"pick": rng.integers(100)}, random=True)
    with pytest.raises(ph.PipelineError, match='"pick" is drawn anew'):
        drawn.batch(2, unique=["id", "pick"])
    assert len(loader(drawn.batch(4, unique="id"))) == 2
    with pytest.raises(ph.PipelineError, match=r"Use \.batch\(size, unique=\)"):
        data.bucket(2, unique="id")
