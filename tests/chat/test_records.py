"""No input of a record is lost, and an argument beats what the columns suggest."""

import json

import chats
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chats import learned, records, tokenizer, turns
from helpers import write_jsonl

import packhorse as ph

END = "<|im_end|>"


def rendered(record, model=None, **options):
    """A row's text, and what is learned in it."""
    model = model or tokenizer()
    (row,) = records(record).chat(model, **options)
    return model.decode(row["input_ids"]), learned(row, model)


def chatml(messages):
    return "".join(f"<|im_start|>{each['role']}\n{each['content']}{END}\n" for each in messages)


@pytest.mark.parametrize(
    ("field", "question", "columns"),
    [
        ("audios", {"content": "Say <audio> again"}, {"audios": ["a.wav"]}),
        ("audios", {"content": "Q"}, {"audio": {"path": "a.wav"}}),
        ("videos", {"content": "Q"}, {"video": "a.mp4"}),
        ("videos", {"content": "Who is in <video> here?"}, {"videos": []}),
        ("videos", {"content": "Q", "videos": ["a.mp4"]}, {}),
        ("audios", {"content": "<audio>What is said?"}, {"clip": "a.wav"}),
        ("videos", {"content": "What is shown?\n<video>"}, {}),
        ("audios", {"content": [{"type": "text", "text": "What is said? <audio>"}]}, {}),
        ("audios", {"content": "Audio 1: <audio>a.wav</audio> What is it?"}, {}),
        ("images", {"content": "<img>a.png</img> What is it?"}, {}),
    ],
)
def test_a_chat_is_not_learned_without_its_media(field, question, columns):
    record = {"messages": [{"role": "user", **question}, *turns("", "A")[1:]], **columns}
    with pytest.raises(ph.DataError, match=f'Row 0: .*without the .*{{"{field}": None}}'):
        rendered(record)
    assert rendered(record, fields={field: None})[1] == ["A" + END]


def test_html_and_empty_columns_are_no_media():
    for text in ("How is the <video> tag used?", "Mend this:\n<audio>\n<source>\n</audio>"):
        assert rendered({"messages": turns(text, "A")})[0] == chatml(turns(text, "A"))
    assert rendered({"messages": turns("Q", "A"), "audios": [], "video": None})[1] == ["A" + END]


def test_images_under_another_name_are_asked_for():
    model, picture = tokenizer(), chats.picture(0)
    data = records({"messages": turns("<image>\nQ", "A"), "photo": picture})
    with pytest.raises(ph.DataError, match='without the image.*fields={"images": "photo"}'):
        data.chat(model, image_tokens=2)
    assert len(data.chat(model, image_tokens=2, fields={"images": "photo"})[0]["images"]) == 1
    messages = [{"role": "user", "content": "Q", "image": picture}, *turns("", "A")[1:]]
    (row,) = ph.from_dataset([{"messages": messages}]).chat(model, image_tokens=2)
    assert len(row["images"]) == 1


def test_a_size_that_the_processor_would_overrule_is_refused():
    model = chats.processor("llava")
    data = records({"messages": turns("Q", "A"), "images": [chats.picture(0)]})
    with pytest.raises(ph.PipelineError, match="image_size= .* pass image_tokens="):
        data.chat(model, image_size=8)
    batch = ph.Loader(data.chat(model, image_size=8, image_tokens=2).batch(1), tensors="numpy")[0]
    assert batch["images"].shape == (1, 3, 8, 8)


PREFERENCE = {
    "prompt": "P",
    "messages": turns("Q", "M"),
    "chosen": turns("P", "good"),
    "rejected": turns("P", "bad"),
    "other": "O",
}


@pytest.mark.parametrize(
    ("fields", "messages"),
    [
        ({"messages": "messages"}, turns("Q", "M")),
        ({"messages": "chosen"}, turns("P", "good")),
        ({"completion": "other"}, turns("Q", "O")),
        ({"prompt": "prompt", "completion": "other"}, turns("P", "O")),
        ({"completion": "chosen", "rejected": None}, turns("P", "good")),
    ],
)
def test_a_named_column_beats_the_usual_ones(fields, messages):
    assert rendered(PREFERENCE, fields=fields) == (chatml(messages), [messages[1]["content"] + END])


def test_a_named_prompt_key_or_role_beats_the_usual_one():
    record = {"messages": turns("Q", "M"), "q": "P", "answer": "A"}
    assert rendered(record, fields={"prompt": "q"})[0] == chatml(turns("P", "A"))
    messages = [each | {"text": each["content"] + "!"} for each in turns("Q", "A")]
    assert rendered({"messages": messages}, fields={"content": "text"})[1] == ["A!" + END]
    messages = [{"role": "observation", "content": "4"}, *turns("Q", "A")]
    text, _ = rendered({"messages": messages}, roles={"observation": "observation"})
    assert text == chatml(messages)


@pytest.mark.parametrize(
    ("fields", "message"), [({"system": "sytem"}, '"sytem"'), ({"chosen": "other"}, "one side")]
)
def test_a_name_that_would_do_nothing_is_refused(fields, message):
    with pytest.raises(ph.DataError, match=f"fields names {message}"):
        rendered({"messages": turns("Q", "A"), "other": "O"}, fields=fields)


def test_a_stream_refuses_a_misspelled_column_and_takes_one_that_is_absent(tmp_path):
    path = tmp_path / "chats.jsonl"
    write_jsonl(path, [{"messages": turns("Q", "A"), "persona": "S"}])
    stream, model = ph.stream(path), tokenizer()
    with pytest.raises(ph.DataError, match='names "persnoa", and the data has "persona"'):
        list(stream.chat(model, fields={"system": "persnoa"}))
    (row,) = stream.chat(model, fields={"system": "rules"})
    assert model.decode(row["input_ids"]) == chatml(turns("Q", "A"))


def test_a_pair_has_its_prompt_once():
    sides = {side: turns("", side, "Q", "A")[1:] for side in ("chosen", "rejected")}
    expected = "".join(chatml(turns("P", side, "Q", "A")) for side in sides)
    assert rendered({"prompt": "P", **sides})[0] == expected
    record = {"messages": turns("P", "good"), "chosen": "good", "rejected": "bad"}
    assert rendered(record)[0] == chatml(turns("P", "good") + turns("P", "bad"))
    with pytest.raises(ph.DataError, match='"rejected_images" differ'):
        rendered(record | {"rejected_images": ["b.png"]})


def calling(arguments):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    return [*turns("Add."), {"role": "assistant", "tool_calls": [call]}]


def test_old_names_of_tools_and_of_a_refusal():
    function, model = {"name": "add", "parameters": {}}, tokenizer(chats.HEADERS)
    text, _ = rendered({"messages": turns("Q", "A"), "functions": [function]}, model)
    assert json.dumps([{"type": "function", "function": function}]) in text
    refusal = {"role": "assistant", "content": None, "refusal": "No."}
    assert rendered({"messages": [*turns("Q"), refusal]})[1] == ["No." + END]


@pytest.mark.parametrize("opened", [ph.read, ph.stream])
def test_the_nulls_that_a_table_fills_in_are_not_learned_unasked(tmp_path, opened):
    model, given = tokenizer(chats.HEADERS), [{"a": 1}, {"b": 2}]
    rows = [{"messages": calling(arguments)} for arguments in given]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet")

    def arguments(path, **options):
        found = [learned(row, model)[0] for row in opened(path).chat(model, **options)]
        return [json.loads(text.removesuffix("<|eom|>"))["arguments"] for text in found]

    with pytest.raises(ph.DataError, match='a.parquet.* null for "b".*nulls="drop"'):
        arguments(path)
    assert arguments(path, nulls="drop") == given
    assert arguments(path, nulls="keep") == [{"a": 1, "b": None}, {"a": None, "b": 2}]
    meant = write_jsonl(tmp_path / "a.jsonl", [{"messages": calling({"a": None})}])
    assert arguments(meant) == [{"a": None}]


@pytest.mark.parametrize("way", [ph.read, ph.stream])
def test_an_answer_that_is_a_number_is_learned_as_it_is_written(tmp_path, way):
    answers, model = [3, 0.31, 2.0, True, "four"], tokenizer()
    for number, answer in enumerate(answers):
        write_jsonl(tmp_path / f"{number}.jsonl", [{"question": "Q", "answer": answer}])
    table = pa.table({"question": ["Q"], "answer": pa.array([0.31], pa.float32())})
    pq.write_table(table, tmp_path / "a.parquet")
    for pattern, texts in (
        ("*.jsonl", ["3", "0.31", "2.0", "true", "four"]),
        ("*.parquet", ["0.31"]),
    ):
        expected = [rendered({"question": "Q", "answer": text})[1] for text in texts]
        assert [learned(row, model) for row in way(tmp_path / pattern).chat(model)] == expected


def test_a_tables_number_may_have_lost_its_spelling(tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nQ,3\nR,0.5\n")
    with pytest.raises(ph.DataError, match='types={"answer": "string"}'):
        ph.read(tmp_path).chat(model := tokenizer())
    row = ph.read(tmp_path, types={"answer": "string"}).chat(model)[0]
    assert learned(row, model) == rendered({"question": "Q", "answer": "3"})[1]


@pytest.mark.parametrize(
    "part", [{"value": "A"}, {"content": "A", "text": None}, {"text": {"value": "A"}}]
)
def test_a_part_may_have_its_text_under_another_key(part):
    def record(part):
        answer = {"role": "assistant", "content": [{"type": "text", **part}]}
        return {"messages": [turns("Q")[0], answer]}

    assert rendered(record(part)) == rendered({"messages": turns("Q", "A")})
    with pytest.raises(ph.DataError, match="must have one of"):
        rendered(record({"text": "A", "value": "B"}))
