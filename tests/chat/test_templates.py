"""What a template is given for each row, and the tokens at which its model stops."""

import json

import chats
import pytest
import transformers
from chats import learned, records, tokenizer, turns
from helpers import write_jsonl

import packhorse as ph

END = "<|im_end|>"
MODES = (  # Without thinking, the empty thoughts are part of the prompt.
    "{{ note }}{% for d in documents or [] %}{{ d.text }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ '(hm)' if m.role == 'assistant' }}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '(hm)' if enable_thinking is false }}{% endif %}"
)
OPEN = (  # As in GLM, no token closes a turn. The model stops at that of the next role.
    "{% for m in messages %}<|{{ 'observation' if m.role == 'tool' else m.role }}|>\n{{ m.content }}"
    "{% for c in m.tool_calls or [] %}[{{ c.function.name }}]{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def calling(arguments, *after):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    rest = [
        {"role": role, "content": t} for role, t in zip(("tool", "assistant"), after, strict=False)
    ]
    return [*turns("Add."), {"role": "assistant", "content": "", "tool_calls": [call]}, *rest]


@pytest.mark.parametrize("opened", [ph.read, ph.stream])
def test_each_row_gives_the_template_its_own_variables(tmp_path, opened):
    model, messages = tokenizer(MODES), turns("Q", "A")
    cases = [
        ({}, {}),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
        ({"chat_template_kwargs": {"enable_thinking": None, "note": "N", "x": 1}}, {"note": "N"}),
        ({"chat_template_kwargs": '{"note": "J"}'}, {"note": "J"}),
        ({"enable_thinking": False}, {"enable_thinking": False}),
        ({"documents": [{"text": "D"}]}, {"documents": [{"text": "D"}]}),
    ]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages, **own} for own, _ in cases])
    for row, (_, variables) in zip(opened(path).chat(model), cases, strict=True):
        assert model.decode(row["input_ids"]) == model.apply_chat_template(
            messages, tokenize=False, **variables
        )
        assert learned(row, model) == ["(hm)" * variables.get("enable_thinking", True) + "A" + END]
    for row in opened(path).chat(model, template_options={"note": "Z"}):
        assert model.decode(row["input_ids"]).startswith("Z")


def test_a_rows_variables_make_no_control_token_and_bring_no_template():
    model, record = tokenizer(MODES), {"messages": turns("Q", "A")}
    with pytest.warns(ph.PackhorseWarning, match="special token"):
        (row,) = records(record | {"chat_template_kwargs": {"note": "</s>"}}).chat(model)
    assert model.eos_token_id not in row["input_ids"]
    data = records(record | {"chat_template_kwargs": {"chat_template": chats.PLAIN}})
    with pytest.raises(ph.DataError, match='"chat_template".*fields={"template_options": None}'):
        data.chat(model)
    assert len(data.chat(model, fields={"template_options": None})) == 1
    record |= {"images": [chats.picture(0)], "chat_template_kwargs": {"max_pixels": 64}}
    with pytest.raises(ph.DataError, match='"max_pixels"'):
        records(record).chat(model, image_tokens=2)


@pytest.mark.parametrize(
    ("messages", "expected", "added"),
    [
        (turns("Q", "A", "R", "B"), ["A<|user|>", "B<|user|>"], "<|user|>"),
        (calling({}, "4", "B"), ["[add]<|observation|>", "B<|user|>"], "<|user|>"),
        (calling({}), ["[add]<|observation|>"], "<|observation|>"),
        (calling({}, "") + turns("R"), ["[add]<|observation|>"], ""),
    ],
)
def test_a_stop_token_that_opens_the_next_turn_is_learned(messages, expected, added):
    model = tokenizer(OPEN)
    model.add_tokens(["<|user|>", "<|assistant|>", "<|observation|>"], special_tokens=True)
    (row,) = records({"messages": messages}).chat(model)
    assert learned(row, model) == expected
    text = model.apply_chat_template(messages, tokenize=False)
    assert model.decode(row["input_ids"]) == text + added


def test_a_call_ends_with_its_own_token_though_its_result_is_empty():
    model = tokenizer(chats.HEADERS)
    (row,) = records({"messages": calling({}, "", "B")}).chat(model)
    assert learned(row, model) == ['{"name": "add", "arguments": {}}<|eom|>', "B<|eot|>"]


def test_a_template_that_ends_no_answer_is_refused():
    template = "{% for m in messages %} {{ m.role }}: {{ m.content }}END{% endfor %}"
    data, model = records({"messages": turns("Q", "A")}), tokenizer(template.replace("END", ""))
    with pytest.raises(ph.DataError, match="would not learn to stop.*{{ eos_token }}"):
        data.chat(model)
    (row,) = data.chat(model, template=template.replace("END", "{{ eos_token }}"))
    assert learned(row, model) == ["A</s>"]


@pytest.mark.parametrize("shown", ["| tojson", ""])
@pytest.mark.parametrize("arguments", [{"a": True}, '{"a": true}'])
def test_arguments_reach_the_template_in_the_form_that_it_takes(shown, arguments):
    call = "{{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments SHOWN }}"
    template = chats.HEADERS.replace("{{ m.tool_calls[0].function | tojson }}", call)
    model = tokenizer(template.replace("SHOWN", shown))
    (row,) = records({"messages": calling(arguments)}).chat(model)
    assert learned(row, model) == ['add{"a": true}<|eom|>']


def test_arguments_are_not_quoted_twice_by_a_template_that_can_not_be_probed():
    needs_tools = "{{ raise_exception('no tools') if 'tool_calls' in messages[-1] and not tools }}"
    model = tokenizer(needs_tools + chats.HEADERS)
    data = records({"messages": calling('{"a": 2}'), "tools": [{"name": "add"}]})
    with pytest.raises(ph.DataError, match="quotes once more. Pass parse_arguments=True"):
        data.chat(model)
    expected = json.dumps({"name": "add", "arguments": {"a": 2}}) + "<|eom|>"
    assert learned(data.chat(model, parse_arguments=True)[0], model) == [expected]


def test_chats_that_are_rendered_together_have_the_ids_of_each_alone():
    class Shouting(transformers.PreTrainedTokenizerFast):
        def apply_chat_template(self, *args, **options):
            texts = super().apply_chat_template(*args, **options)
            return [t.replace("two", "TWO") for t in texts] if type(texts) is list else texts

    model = tokenizer("{{ mood }}" + chats.HEADERS)
    rows = [turns("a", "b"), turns("two", "c"), turns("d", "e")]
    rows[2][0]["name"] = "Ada"
    data = records(*({"messages": messages} for messages in rows))
    found = data.chat(model, template_options={"mood": "glad"})["input_ids"]
    expected = model.apply_chat_template(rows, mood="glad")["input_ids"]
    assert [ids.tolist() for ids in found] == expected
    model.__class__ = Shouting  # A method of the tokenizer's own is never passed over.
    assert "TWO" in model.decode(data.chat(model)[1]["input_ids"])
