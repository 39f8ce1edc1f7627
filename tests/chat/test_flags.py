"""What a record, a message or a part of one says of being learned is applied or refused."""

import chats
import numpy as np
import pytest
from chats import learned, records, tokenizer, turns
from helpers import write_jsonl

import packhorse as ph

END = "<|im_end|>"


def dialog(number, **keys):
    messages = turns("Q1", "A1", "Q2", "A2")
    messages[number] |= keys
    return messages


def texts(messages, model=None, **options):
    model = model or tokenizer()
    return learned(records({"messages": messages}).chat(model, **options)[0], model)


def part(text, **keys):
    return {"type": "text", "text": text, **keys}


@pytest.mark.parametrize("opened", [ph.read, ph.stream])
def test_each_tools_flag_switches_an_answer_off_and_on(tmp_path, opened):
    keys = ["weight", "train", "training", "loss", "loss_scale", "loss_mask", "step_loss_mask"]
    off = [{key: value} for key in keys for value in (0, 0.0, False, "false", "0")]
    off += [
        {"masked": True},
        {"label": False},
        {"loss": False, "loss_scale": 2.0},
        {"weight": 0.5, "train": False},
    ]
    on = [{key: value} for key in keys for value in (1, 1.0, True, None)] + [{"masked": False}]
    rows = [{"messages": dialog(1, **flags)} for flags in off + on]
    model = tokenizer()
    found = list(opened(write_jsonl(tmp_path / "a.jsonl", rows)).chat(model))
    expected = [["A2" + END]] * len(off) + [["A1" + END, "A2" + END]] * len(on)
    assert [learned(row, model) for row in found] == expected
    ids = model.apply_chat_template(dialog(1))["input_ids"]
    assert all(row["input_ids"].tolist() == ids for row in found)


def test_flags_of_numpy_and_of_an_exchange():
    messages = dialog(1, loss_mask=np.array([0]))
    (row,) = ph.from_dataset([{"messages": messages}]).chat(model := tokenizer())
    assert learned(row, model) == ["A2" + END]
    exchanges = [{"user": "Q1", "assistant": "A1", "weight": 0}, {"user": "Q2", "assistant": "A2"}]
    assert texts(exchanges) == ["A2" + END]


def test_a_flag_has_a_question_learned_where_its_own_tool_would():
    answers = ["A1" + END, "A2" + END]
    for key in ("train", "loss_mask"):
        assert texts(dialog(2, **{key: 1})) == [answers[0], "Q2" + END, answers[1]]
    assert texts(dialog(2, loss=True, loss_scale=2.0)) == answers
    assert texts(dialog(2, train=True), learn="last") == answers[1:]


def test_a_flag_holds_where_all_else_is_learned():
    model = tokenizer()
    whole = model.apply_chat_template(dialog(1), tokenize=False).removeprefix("<|im_start|>")
    assert texts(dialog(1, weight=0), learn="all") == whole.split("A1" + END)
    assert texts(dialog(2, loss_mask=0), learn="all") == whole.split("Q2" + END)
    assert texts(dialog(1, weight=0), learn="all", fields={"weight": None}) == [whole]


@pytest.mark.parametrize("key", ["weight", "loss_scale"])
def test_a_fraction_is_refused_unless_weights_are_dropped(key):
    messages = dialog(3, **{key: 0.25})
    messages[1][key] = 0
    with pytest.raises(ph.DataError, match=f'Row 0: .*"{key}" .*0.25.*drop_weights=True'):
        texts(messages)
    assert texts(messages, drop_weights=True) == ["A2" + END]
    assert texts(messages, fields={"weight": None}) == ["A1" + END, "A2" + END]


@pytest.mark.parametrize("value", [-1, "no", [0, 1, 1], {}])
def test_what_is_no_weight_is_refused(value):
    with pytest.raises(ph.DataError, match='"loss_mask" must be 0 or 1.*Mend it'):
        texts(dialog(1, loss_mask=value), drop_weights=True)


def test_a_flag_is_named_if_it_is_unusual_or_unclear():
    with pytest.raises(ph.DataError, match='fields={"weight": "mask"}'):
        texts(dialog(1, mask=0))
    assert texts(dialog(1, mask=0), fields={"weight": "mask"}) == ["A2" + END]
    messages = dialog(1, good=False)
    messages[3]["loss"] = 0.73
    assert texts(messages, fields={"weight": "good"}) == ["A2" + END]


@pytest.mark.parametrize("name", ["trian", "Train", "trains"])
def test_a_misspelled_flag_is_refused(name):
    with pytest.raises(ph.DataError, match=f'names "{name}", and the data has "train"'):
        texts(dialog(1, train=False), fields={"weight": name})


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_only_the_parts_and_ranges_that_say_so_are_learned(kind):
    model = tokenizer(kind=kind)
    parts = [part("Né?", train=False), part(" four"), part("\n\n", weight=0), part("X", train=True)]
    assert texts(turns("Q", parts), model) == [" four", "X" + END]
    ranges = [
        {"begin_offset": 3, "end_offset": 7, "train": True},
        {"begin_offset": 0, "end_offset": 2, "train": False},
    ]
    messages = turns("Q", "Né? four\n\nX")
    row = records({"messages": [messages[0], messages[1] | {"train_detail": ranges}]}).chat(model)[
        0
    ]
    assert learned(row, model) == [" four", END]
    assert row["input_ids"].tolist() == model.apply_chat_template(messages)["input_ids"]
    assert texts(turns([part("Q"), part("Z", train=True)], "A"), model) == ["Z" + END, "A" + END]
    assert texts(dialog(1, content=[part("A1", train=False)]), model) == ["A2" + END]
    with pytest.raises(ph.DataError, match='"train_detail" must list ranges'):
        texts(dialog(1, train_detail=[{"begin_offset": 5, "end_offset": 6, "train": True}]))


def test_parts_keep_their_places_beside_special_tokens_images_and_thoughts():
    with pytest.warns(ph.PackhorseWarning, match="special token"):
        found = texts(turns("Q", [part("</s>X", train=False), part("Y</s>")]))
    assert found == ["Y</s>" + END]
    parts = [part("<think>X</think>\n\n", train=False), part("Y")]
    assert texts(turns("Q", parts), tokenizer(chats.THINKING)) == ["Y" + END]
    parts = [part("<think>X", train=False), part("Y</think>\n\n"), part("Z")]
    with pytest.raises(ph.DataError, match="can't be followed"):
        texts(turns("Q", parts), tokenizer(chats.THINKING))
    model = tokenizer(chats.CHATML.replace("{{ m.content", "{{ m.reasoning_content }}{{ m.content"))
    thoughts = [part("X", train=False), part("Y")]
    assert texts(dialog(3, reasoning_content=thoughts), model) == ["A1" + END, "YA2" + END]
    messages = turns("<image>Q", [part("X", train=False), part("Y")])
    (row,) = records({"messages": messages, "images": [chats.picture(0)]}).chat(
        model, image_tokens=9
    )
    assert learned(row, model) == ["Y" + END]


@pytest.mark.parametrize("opened", [ph.read, ph.stream])
@pytest.mark.parametrize(
    ("name", "good", "bad"), [("label", True, False), ("label", 1, 0), ("kto_tag", "true", "false")]
)
def test_a_bad_answer_is_refused(tmp_path, opened, name, good, bad):
    rows = [{"prompt": "Q", "completion": text, name: x} for text, x in (("A", good), ("B", bad))]
    data, model = opened(write_jsonl(tmp_path / "a.jsonl", rows)), tokenizer()
    with pytest.raises(ph.DataError, match=f'line 2: its "{name}" .*bad answer.*filter'):
        list(data.chat(model))
    kept = data.filter(lambda row: row[name] != bad).chat(model)
    assert [learned(row, model) for row in kept] == [["A" + END]]
    assert [row[name] for row in data.chat(model, fields={"label": None})] == [good, bad]


def test_a_label_under_another_name_and_those_of_steps():
    model, record = tokenizer(), {"prompt": "Q", "completion": "A"}
    with pytest.raises(ph.DataError, match='"liked" is False'):
        records(record | {"liked": False}).chat(model, fields={"label": "liked"})
    with pytest.raises(ph.DataError, match=r'all\(row\["labels"\]\)'):
        records(record | {"labels": [True, False]}).chat(model)
    (row,) = records({"prompt": "Q", "label": 0}).chat(model, fields={"completion": "label"})
    assert learned(row, model) == ["0" + END]


def test_the_weight_of_a_record():
    model = tokenizer()
    data = records(*({"prompt": "Q", "completion": "A", "weight": each} for each in (1, 0, 0.5)))
    with pytest.raises(ph.DataError, match='Row 2: .*0.5.*fields={"sample_weight": None}'):
        data.chat(model)
    with pytest.warns(ph.PackhorseWarning, match="1 chat left out, with no answer"):
        assert [row["weight"] for row in data.chat(model, drop_weights=True)] == [1, 0.5]
    assert len(data.chat(model, fields={"sample_weight": None})) == 3
