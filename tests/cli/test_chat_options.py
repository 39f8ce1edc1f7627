import json

import pytest
from chats import learned, tokenizer, turns
from helpers import write_jsonl

import packhorse as ph


@pytest.mark.parametrize("name", ["inspect", "load", "audit", "prepare"])
def test_a_command_refuses_as_chat_does_and_takes_the_way_out(command, tmp_path, name):
    messages = turns("Q1", "A1", "Q2", "A2")
    messages[1]["loss_mask"], messages[3]["weight"] = 0, 0.25
    (model := tokenizer()).save_pretrained(tmp_path / "model")
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}])
    out = ("--out", tmp_path / "store") * (name == "prepare")
    arguments = name, path, "--chat", tmp_path / "model", *out
    code, _, said = command(*arguments)
    assert code
    assert "drop_weights=True" in said
    code, shown, _ = command(*arguments, "--chat-options", json.dumps({"drop_weights": True}))
    assert code == 0
    if name == "inspect":
        assert (shown.count("[[A"), shown.count("[[A2<|im_end|>]]")) == (1, 1)
    if name == "prepare":
        assert learned(ph.read(tmp_path / "store")[0], model) == ["A2<|im_end|>"]


@pytest.mark.parametrize("options", ["learn=last", "[]", '{"lern": "last"}'])
def test_options_that_chat_does_not_have_are_refused(command, options):
    code, _, said = command("load", "a.jsonl", "--chat", "m", "--chat-options", options)
    assert code
    assert '--chat-options must be a JSON object with some of "learn"' in said
