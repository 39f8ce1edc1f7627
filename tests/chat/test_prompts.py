"""Prompts for generation, against ``apply_chat_template`` and ``generate``."""

import json

import chats
import numpy as np
import pytest
import transformers
from chats import records, turns

import packhorse as ph

QUESTIONS = ["What is two and two?", "Sum?", "What is the sum of two and two and four?"]


def ids_of(model, messages, **options):
    return model.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]


def first_batch(data):
    return next(iter(ph.Loader(data, tensors="numpy", workers=0)))


@pytest.fixture(scope="module")
def model():
    return chats.tokenizer(chats.HEADERS)


@pytest.fixture
def path(tmp_path):
    rows = ({"problem": q, "answer": "4", "solution": "2+2", "label": 0} for q in QUESTIONS)
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "sums.jsonl"


@pytest.mark.parametrize("read", [ph.read, ph.stream])
def test_prompts_are_padded_on_the_left_and_keep_their_answers(read, path, model):
    prompts = read(path).chat(model, generation=True)
    batch = first_batch(prompts.batch(3))
    ids = [ids_of(model, turns(question)) for question in QUESTIONS]
    expected = model.pad({"input_ids": ids}, padding_side="left")
    assert {name: np.asarray(column, object).tolist() for name, column in batch.items()} == {
        **expected,
        "prompt": [turns(question) for question in QUESTIONS],
        "answer": ["4"] * 3,
        "solution": ["2+2"] * 3,
        "label": [0] * 3,
    }
    assert first_batch(prompts.bucket(3))["attention_mask"][:, -1].all()
    assert first_batch(prompts.batch(3, side="right"))["attention_mask"][:, 0].all()


@pytest.mark.parametrize(
    "record",
    [
        {"messages": turns("a", "b", "c")},
        {"messages": turns("a", "b", "c", "secret")},
        {"prompt": turns("a", "b", "c", "secret")},
        {"prompt": "c", "history": [["a", "b"]], "completion": "secret"},
        {"chosen": turns("a", "b", "c", "secret"), "rejected": turns("a", "b", "c", "other")},
        {"prompt": turns("a", "b", "c"), "chosen": "secret", "rejected": "secret"},
    ],
)
def test_no_answer_leaks_into_a_prompt(record, model):
    (row,) = records(record).chat(model, generation=True, system="Be brief.")
    messages = [{"role": "system", "content": "Be brief."}, *turns("a", "b", "c")]
    assert row["prompt"] == messages
    assert row["input_ids"].tolist() == ids_of(model, messages)
    kept = {name: record[name] for name in record.keys() - {"prompt", "history"}}
    assert row.keys() == {"input_ids", "prompt", *kept}
    assert kept.items() <= row.items()


def test_the_column_of_messages_has_them_as_they_were_written(model):
    with pytest.warns(match="special token"):
        (row,) = records({"prompt": "Say <|eot|>"}).chat(model, generation=True)
    assert row["prompt"] == turns("Say <|eot|>")
    assert row["input_ids"].tolist().count(chats.SPECIALS.index("<|eot|>")) == 1


def test_a_prompt_is_never_cut_or_joined(path, model):
    prompts, limit = ph.read(path).chat(model, generation=True), len(ids_of(model, turns("Sum?")))
    with pytest.warns(match='dropped: 2 of 3. Raise the limit, or pass overflow="drop"'):
        assert first_batch(prompts.batch(3, max_length=limit))["prompt"] == [turns("Sum?")]
    for data in (prompts, ph.stream(path).chat(model, generation=True)):
        with pytest.raises(ph.PipelineError, match="never truncated"):
            data.batch(3, max_length=limit, overflow="truncate")
        for shape in (data.pack, data.windows):
            with pytest.raises(ph.PipelineError, match="its own row"):
                shape(8)
        with pytest.raises(ph.PipelineError, match="no answer to learn"):
            data.batch(3, labels=True)
    with pytest.raises(ph.PipelineError, match="only with others"):
        ph.mix({"a": prompts, "b": records({"messages": turns("a", "b")}).chat(model)})


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"q": "a"}, {}, "none is known to hold a prompt"),
        ({"prompt": "a", "labels": 1}, {}, "given_labels"),
        ({"prompt": "a", "q": "b"}, {"fields": {"prompt": "q"}}, "given_prompt"),
        ({"messages": turns("a", "b")[1:]}, {}, "no question"),
        ({"prompt": "a", "tools": [{"name": "f"}]}, {"template": chats.CHATML}, "its tools"),
        ({"prompt": "a"}, {"learn": "all"}, "Leave out learn="),
        ({"prompt": "a"}, {"generation": False}, "pass generation=True"),
    ],
)
def test_what_would_be_lost_is_refused(record, options, message, model):
    with pytest.raises((ph.DataError, ph.PipelineError), match=message):
        records(record).chat(model, **{"generation": True} | options)


@pytest.mark.parametrize("read", [ph.read, ph.stream])
def test_a_rank_without_prompts_gets_the_same_keys(read, path, model):
    batches = read(path).chat(model, generation=True).take(1).batch(1)
    real, filler = (
        next(iter(ph.Loader(batches, tensors="numpy", rank=rank, world_size=2))) for rank in (0, 1)
    )
    assert filler.keys() == real.keys()
    assert filler["answer"] == []
    assert not filler["attention_mask"].any()


@pytest.mark.slow
def test_a_batch_generates_what_each_prompt_does_alone(path, model):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.5}
    net = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=420, **sizes)).eval()
    options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 1}
    batch = ph.Loader(ph.read(path).chat(model, generation=True).batch(3))[0]
    found = net.generate(batch["input_ids"], attention_mask=batch["attention_mask"], **options)
    for question, row in zip(QUESTIONS, found, strict=True):
        alone = net.generate(torch.tensor([ids_of(model, turns(question))]), **options)
        assert row[-6:].tolist() == alone[0, -6:].tolist()


@pytest.mark.slow
def test_prompts_have_their_images_as_the_processor_gives_them():
    processor, rows = chats.processor("llava"), chats.pictured([1, 2])
    batch = first_batch(records(*rows).chat(processor, generation=True).batch(2))
    texts = processor.apply_chat_template(batch["prompt"], add_generation_prompt=True)
    images = [row["images"] for row in rows]
    expected = processor(text=texts, images=images, padding=True, padding_side="left")
    for name, column in expected.items():
        np.testing.assert_allclose(batch[name], column, atol=1e-6)
