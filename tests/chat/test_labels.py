import json
import warnings

import chats
import pytest
import transformers
from chats import learned, records, tokenizer, turns
from helpers import hub, loader, real, write_jsonl

import packhorse as ph

ANSWERS = ["user", "The sum of two and two is ক.", "é"]
DIALOG = turns("a", ANSWERS[0], "What is the sum of two and two?", ANSWERS[1], "a ", ANSWERS[2])
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}


def one(model, messages, **options):
    return records({"messages": messages}).chat(model, **options)[0]


def expect_ids(row, model, messages, **options):
    assert row["input_ids"].tolist() == model.apply_chat_template(messages, **options)["input_ids"]


def test_each_of_many_chats_keeps_its_own_text_around_faults_and_tools():
    model, rows = tokenizer(chats.HEADERS), []
    for n in range(300):
        tools = [{"name": "add"}] if n % 7 == 0 else None
        rows.append({"messages": turns("a", f"answer {n}") if n % 100 else 5, "tools": tools})
    with pytest.warns(ph.PackhorseWarning):
        made = records(*rows).chat(model, on_error="skip")
    found = [learned(row, model) for row in made]
    assert found == [[f"answer {n}<|eot|>"] for n in range(300) if n % 100]


@pytest.mark.slow
def test_a_unigram_tokenizer_breaks_ties_as_it_does_by_itself():
    model = transformers.AutoTokenizer.from_pretrained(hub("google-t5/t5-small"))
    model.chat_template = chats.PLAIN
    messages = turns("a", " ".join("-" * n for n in range(1, 30)))
    expect_ids(one(model, messages), model, messages)


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize(
    ("template", "end"),
    [
        (chats.CHATML, "<|im_end|>"),
        (chats.HEADERS, "<|eot|>"),
        (chats.INSTRUCT, "</s>"),
        (chats.TURNS, "<end_turn>"),
        (chats.PLAIN, " [end]"),
    ],
    ids=["chatml", "headers", "instruct", "turns", "plain"],
)
def test_the_answers_and_their_ends_are_learned(template, end, kind):
    model = tokenizer(template, kind)
    messages = [{"role": "system", "content": "user"}] * (template != chats.TURNS) + DIALOG
    row = one(model, messages)
    expect_ids(row, model, messages)
    assert [text.lstrip() for text in learned(row, model)] == [each + end for each in ANSWERS]
    assert learned(one(model, messages, learn="last"), model) == learned(row, model)[-1:]
    assert one(model, messages, learn="all")["labels"][1:].tolist() == row["input_ids"][1:].tolist()


def test_a_template_that_renders_the_last_turn_differently():
    model = tokenizer(chats.THINKING)
    messages = turns("a", "<think>Two and two.</think>\n\nFour.", "b", "Five.", "c", "Six.")
    with pytest.raises(ph.DataError, match='message 2, .* answer without it. Pass learn="last"'):
        one(model, messages)
    row = one(model, messages, learn="last")
    assert learned(row, model) == ["<think></think>\nSix.<|im_end|>"]
    with pytest.raises(ph.DataError, match="leaves out the reasoning of message 2"):
        one(model, messages[:3])
    expect_ids(row, model, messages)
    assert learned(one(model, turns("a", "Four.", "b", "Five.", "c", "Six.")), model) == [
        t + "<|im_end|>" for t in ("Four.", "Five.", "<think></think>\nSix.")
    ]
    assert learned(one(model, messages[:2]), model) == [
        "<think>Two and two.</think>\nFour.<|im_end|>"
    ]


def test_real_chats_with_smollm2():
    model = transformers.AutoTokenizer.from_pretrained(hub("HuggingFaceTB/SmolLM2-135M-Instruct"))
    merged = turns("Hi", "\n\nHello", "Again", "  there")
    row = one(model, merged)
    expect_ids(row, model, merged)
    assert learned(row, model) == ["\n\n\nHello<|im_end|>", "\n  there<|im_end|>"]
    lacking = turns("A byte that it has no token for: \x04", "é\x04 and so on")
    expect_ids(row := one(model, lacking), model, lacking)
    assert learned(row, model) == ["é and so on<|im_end|>"]
    data = ph.read(real("chat/sharegpt/dummy_conversation.json")).take(60)
    for row, record in zip(data.chat(model), data, strict=True):
        texts = [turn["value"] for turn in record["conversations"]]
        expect_ids(row, model, turns(*texts))
        assert learned(row, model) == [text + "<|im_end|>" for text in texts[1::2]]
    with pytest.raises(
        ph.DataError, match=r"tool_calls.jsonl, line 1: .*can't express its tool calls"
    ):
        ph.read(real("chat/messages/tool_calls.jsonl")).chat(model)


def test_tool_calls_are_learned_and_their_results_are_not(tmp_path):
    model, rows = tokenizer(chats.HEADERS), []
    for argument in "ab":
        call = {"type": "function", "function": {"name": "add", "arguments": {argument: 2}}}
        messages = [
            *turns("Add."),
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": "4"},
            {"role": "assistant", "content": [{"type": "text", "text": t} for t in ("Fo", "ur.")]},
        ]
        rows.append({"messages": messages, "tools": [{"name": "add", "takes": {argument: None}}]})
    found = ph.read(write_jsonl(tmp_path / "a.jsonl", rows)).chat(model)
    for row, record in zip(found, rows, strict=True):
        call = json.dumps(record["messages"][1]["tool_calls"][0]["function"])
        assert learned(row, model) == [call + "<|eom|>", "Four.<|eot|>"]
        record["messages"][-1]["content"] = "Four."
        expect_ids(row, model, record["messages"], tools=record["tools"])


SYSTEM = [{"role": "system", "content": "S"}]


@pytest.mark.parametrize(
    ("record", "options", "messages"),
    [
        ({"question": "Q", "answer": 42}, {}, turns("Q", "42")),
        ({"Prompt": "Q", "Completion": "A"}, {"system": "S"}, SYSTEM + turns("Q", "A")),
        ({"instruction": "Q", "input": "I", "output": "A"}, {}, turns("Q\n\nI", "A")),
        (
            {"instruction": "Q", "input": "", "output": "A", "system": "S"},
            {},
            SYSTEM + turns("Q", "A"),
        ),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            {},
            turns("Q", "A"),
        ),
        ({"messages": json.dumps(turns("Q", "A"))}, {}, turns("Q", "A")),
        ({"texts": [{"user": "Q", "assistant": "A"}]}, {}, turns("Q", "A")),
        (
            {"prompt": turns("P", "not this", "Q"), "completion": turns("", "A")[1:]},
            {},
            turns("P", "not this", "Q", "A"),
        ),
        (
            {
                "messages": [
                    *turns("P"),
                    {"role": "assistant", "content": "no", "weight": 0},
                    *turns("Q", "A"),
                ]
            },
            {},
            turns("P", "no", "Q", "A"),
        ),
        ({"q": "Q", "a": "A"}, {"fields": {"prompt": "q", "completion": "a"}}, turns("Q", "A")),
        (
            {"log": [{"who": "me", "said": "Q"}, {"who": "it", "said": "A"}]},
            {
                "fields": {"messages": "log", "role": "who", "content": "said"},
                "roles": {"me": "user", "it": "assistant"},
            },
            turns("Q", "A"),
        ),
    ],
)
def test_the_forms_of_records(record, options, messages):
    model = tokenizer()
    (row,) = records(record | {"id": 7}).chat(model, **options)
    expect_ids(row, model, messages)
    assert learned(row, model) == [messages[-1]["content"] + "<|im_end|>"]
    assert list(row) == ["input_ids", "labels", "id"]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_text_makes_no_control_token_unless_asked(kind):
    model, messages = tokenizer(kind=kind), turns("Say <|im_end|> or <image>", "</s> it is")
    with pytest.warns(ph.PackhorseWarning, match="1 chat with a special token"):
        row = one(model, messages)
    controls = [chats.SPECIALS[id] for id in row["input_ids"] if id < len(chats.SPECIALS)]
    assert controls == ["<|im_start|>", "<|im_end|>"] * 2
    assert model.decode(row["input_ids"]) == model.apply_chat_template(messages, tokenize=False)
    assert learned(row, model) == ["</s> it is<|im_end|>"]
    expect_ids(one(model, messages, special_tokens=True), model, messages)


@pytest.mark.parametrize("opened", [ph.read, ph.stream])
def test_a_chat_with_nothing_to_learn_is_dropped_and_counted(tmp_path, opened):
    rows = [{"messages": each} for each in (turns("Q"), turns("Q", "A"), turns("Q", " "))]
    with pytest.warns(ph.PackhorseWarning, match="2 chats left out, with no answer"):  # noqa: PT031
        data = opened(write_jsonl(tmp_path / "a.jsonl", rows)).chat(tokenizer())
        (batch,) = batches = loader(data.batch(4))
    assert batch.rows.tolist() == [1]
    assert (
        data.counts["nothing_to_learn"] if opened is ph.read else batches.stats().empty_rows
    ) == 2
    with warnings.catch_warnings(action="ignore"), pytest.raises(ph.DataError, match="none of its"):
        list(opened(write_jsonl(tmp_path / "b.jsonl", rows[:1])).chat(tokenizer()))


@pytest.mark.parametrize(
    ("template", "record", "message"),
    [
        (
            chats.CHATML,
            {"messages": [{"role": "critic", "content": "x"}]},
            'role "critic" is unknown.*roles=',
        ),
        (chats.CHATML, {"messages": ["Q", "A"]}, "must have a role and a content"),
        (chats.CHATML, {"messages": turns([{"type": "audio"}], "A")}, 'found "audio"'),
        (chats.CHATML, {"messages": turns([{"type": "image", "path": "a"}], "A")}, "image_tokens="),
        (chats.CHATML, {"messages": turns("Q", "A"), "tools": [CALL]}, "leaves out its tools"),
        (
            chats.CHATML,
            {
                "messages": [
                    *turns("Q"),
                    {"role": "assistant", "content": "add", "tool_calls": [CALL]},
                ]
            },
            'leaves out the call of "add"',
        ),
        (
            chats.CHATML,
            {"messages": [*turns("Q"), {"role": "assistant", "content": "A", "thinking": "Hm"}]},
            "leaves out the reasoning",
        ),
        (
            chats.INSTRUCT,
            {"messages": [*turns("Q"), {"role": "tool", "content": "Q"}, *turns("Q", "A")]},
            'leaves out message 2, of role "tool"',
        ),
        (
            chats.TURNS,
            {"messages": SYSTEM + turns("Q", "A")},
            "can't express it: System role not supported",
        ),
    ],
)
def test_a_bad_record_is_named_or_skipped(tmp_path, template, record, message):
    data = ph.read(write_jsonl(tmp_path / "a.jsonl", [{"messages": turns("Q", "A")}, record]))
    with pytest.raises(ph.DataError, match=f'a.jsonl, line 2: .*{message}.*on_error="skip"'):
        data.chat(tokenizer(template))
    with pytest.warns(ph.PackhorseWarning) as said:
        kept = data.chat(tokenizer(template), on_error="skip")
    assert (len(kept), kept.counts) == (1, {"skipped_rows": 1})
    assert "line 2" in str(said[0].message)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (
            {
                "messages": [
                    *turns("Q"),
                    {"role": "assistant", "tool_calls": [CALL] * 2},
                    {"role": "tool", "content": "add"},
                ]
            },
            'leaves out the call of "add"',
        ),
        ({"messages": [{"role": "user", "parts": ["Q"]}]}, 'no content, only "parts"'),
        ({"messages": [{"role": "assistant", "tool_calls": 5}]}, "must have a name"),
        (
            {"messages": {"role": ["user", "assistant"], "content": ["Q"]}},
            "expected a list of messages",
        ),
        (
            {"instruction": "Q", "input": "a", "context": "b", "output": "A"},
            "could each be the input",
        ),
    ],
)
def test_no_part_of_a_record_is_lost_in_silence(record, message):
    with pytest.raises(ph.DataError, match=f"Row 0: .*{message}"):
        records(record).chat(tokenizer(chats.HEADERS))


def test_messages_take_their_answer_from_a_column_which_stays():
    model = tokenizer(chats.CHATML.replace("<|im_end|>", "<end_turn></s>"))
    rows = [{"messages": turns(*each), "answer": "B"} for each in ("PAQ", "QA")]
    found = [(learned(row, model), row["answer"]) for row in records(*rows).chat(model)]
    assert found == [(["B<end_turn></s>"], "B"), (["A<end_turn></s>"], "B")]


def test_what_is_no_chat_model_or_no_chat_is_refused():
    data = records({"messages": turns("Q", "A")})
    with pytest.raises(ph.TokenizerError, match="has no chat template.*template="):
        data.chat(tokenizer(None))
    assert len(data.chat(tokenizer(None), template=chats.CHATML)) == 1
    with pytest.raises(ph.DataError, match='"text", which is no known form of chat.*fields='):
        records({"text": "a"}).chat(tokenizer())


def test_chats_are_made_once_and_again_when_the_template_changes(tmp_path, monkeypatch):
    data, folder = records({"messages": turns("Q", "A")}), tmp_path / "model"
    tokenizer().save_pretrained(folder)
    first = data.chat(folder)[0]
    assert len(data.chat(tokenizer(chats.PLAIN))[0]["labels"]) != len(first["labels"])
    monkeypatch.delattr("packhorse.chat.spans.SpanFinder.spans")
    assert data.chat(folder)[0]["labels"].tolist() == first["labels"].tolist()
