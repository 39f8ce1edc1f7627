"""Completions for base models, rendered chats as text, and mixtures of documents with chats."""

import chats
import numpy as np
import pytest
from chats import learned, records, turns

import packhorse as ph

ROWS = [
    {"prompt": "What is the sum of two and two?", "completion": " The sum is four."},
    {"prompt": "The sum is", "completion": " four \n"},
    {"prompt": "sum", "completion": " sum</s>"},
]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_completion_follows_its_prompt_and_ends_with_the_end_token(kind):
    model = chats.tokenizer(None, kind)
    with pytest.raises(ph.TokenizerError, match='template="plain"'):
        records(*ROWS).chat(model)
    prompts = records(*ROWS).stream().chat(model, template="plain", generation=True)
    rows = records(*ROWS).chat(model, template="plain")
    for given, row, open_row in zip(ROWS, rows, prompts, strict=True):
        prompt = model.encode(given["prompt"])
        ids = model.encode(given["prompt"] + given["completion"].removesuffix("</s>") + "</s>")
        assert row["input_ids"].tolist() == ids
        assert row["labels"].tolist() == [-100] * len(prompt) + ids[len(prompt) :]
        assert open_row | {"input_ids": open_row["input_ids"].tolist()} == given | {
            "input_ids": prompt
        }


def test_plain_pairs_and_tokens_that_lie_partly_in_a_completion():
    model = chats.tokenizer(None)
    pair = {"prompt": "The sum is ", "chosen": "four", "rejected": "\n\ntwo"}
    (row,) = records(pair).chat(model, template="plain")
    sides = [model.encode(f"The sum is {pair[side]}</s>") for side in ("chosen", "rejected")]
    assert (row["input_ids"].tolist(), row["chosen_length"]) == (sides[0] + sides[1], len(sides[0]))
    assert [text.strip(" ") for text in learned(row, model)] == ["four</s>", "\n\ntwo</s>"]
    spelled = records({"prompt": "<s>The", "completion": " sum"})
    (row,) = spelled.chat(model, template="plain", special_tokens=True)
    assert row["input_ids"].tolist() == model.encode("The sum</s>")


@pytest.mark.parametrize("record", [{"messages": turns(*"abcd")}, ROWS[0] | {"system": "Be brief"}])
def test_turns_are_not_run_together(record):
    with pytest.raises(ph.DataError, match="one prompt and one completion"):
        records(record).chat(chats.tokenizer(None), template="plain")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_plain_rows_are_those_of_trl(kind, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    import transformers

    model = chats.tokenizer(None, kind)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=420, num_hidden_layers=1, **sizes)
    trainer = trl.SFTTrainer(
        transformers.LlamaForCausalLM(config),
        trl.SFTConfig(tmp_path, use_cpu=True, bf16=False, report_to=[]),
        train_dataset=datasets.Dataset.from_list(ROWS),
        processing_class=model,
    )
    expected = trainer.data_collator(list(trainer.train_dataset))
    batch = ph.Loader(records(*ROWS).chat(model, template="plain").batch(3))[0]
    for name in ("input_ids", "labels", "attention_mask"):
        assert batch[name].tolist() == expected[name].tolist()


@pytest.mark.parametrize(
    "template",
    [
        chats.HEADERS,
        chats.INSTRUCT,
        "{{ bos_token }}" + chats.CHATML,
        "{{ bos_token }}" + chats.CHATML.replace("<|im_end|>", "</s>"),
    ],
)
def test_rendered_chats_are_tokenized_as_the_template_does(template):
    model, messages = chats.tokenizer(template), turns("What is the sum?", "Four.")
    texts = [model.apply_chat_template(messages, tokenize=False), "The sum<|vision_end|>\n"]
    expected = [model.apply_chat_template(messages)["input_ids"], [*model.encode(texts[1]), 1]]
    for data in (ph.from_dict({"text": texts}), ph.from_dict({"text": texts}).stream()):
        found = [row["input_ids"].tolist() for row in data.tokenize(model, special_tokens=True)]
        assert found == expected


def test_documents_and_chats_are_mixed_though_their_end_tokens_differ():
    base, tuned = chats.tokenizer(None), chats.tokenizer()
    tuned.eos_token = "<|im_end|>"
    text, messages = ph.from_dict({"text": ["The sum is four."]}), turns("Sum?", "Four.")
    sources = {"chat": records({"messages": messages}).chat(tuned), "text": text.tokenize(base)}
    mixed = ph.mix(sources, stop="all")
    batch = next(iter(ph.Loader(mixed.pack(128).batch(1), tensors="numpy")))
    ids, segments = batch["input_ids"][0], np.asarray(batch.segment_ids())[0]
    assert {tuple(ids[segments == number]) for number in (1, 2)} == {
        (*base.encode("The sum is four."), base.eos_token_id),
        tuple(tuned.apply_chat_template(messages)["input_ids"]),
    }
    assert mixed.eos_id == base.eos_token_id
    with pytest.raises(ph.PipelineError, match="one tokenizer and end token"):
        ph.mix(sources | {"other": text.tokenize(tuned)})
