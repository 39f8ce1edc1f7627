import json

import pytest
from helpers import write_jsonl
from preparing.corpora import files_in, in_parts, warned

import packhorse as ph
from packhorse.preparing import prepare

pytestmark = pytest.mark.slow


def arrays_in(folder):
    return {name: data for name, data in files_in(folder).items() if name != "manifest.json"}


def check_same(path, tmp_path, model, **options):
    saved, expected = warned(lambda: ph.read(path).chat(model, **options).save(tmp_path / "saved"))
    alone, _ = warned(prepare, path, tmp_path / "alone", chat=model, chat_options=options)
    found = in_parts(path, tmp_path / "parts", chat=model, chat_options=options)
    assert (
        arrays_in(tmp_path / "parts")
        == arrays_in(tmp_path / "alone")
        == arrays_in(tmp_path / "saved")
    )
    first, second = (
        json.loads((tmp_path / n / "manifest.json").read_text()) for n in ("alone", "parts")
    )
    assert first["counts"] == second["counts"]
    assert first["about"] == {k: v for k, v in second["about"].items() if k != "notes"}
    assert len(
        warned(prepare, path, tmp_path / "parts", chat=model, chat_options=options)[0]
    ) == len(saved)
    return alone, expected, found


def test_chats_with_faults_and_with_pieces_that_have_nothing_to_learn(tmp_path, tiny_pieces):
    from chats import tokenizer, turns

    rows = [
        {"messages": turns(f"What is {n}?", *["four"] * (not 100 < n < 450))}
        | ({"score": n / 2, "system": "Be brief."} if n > 550 else {})
        | {"id": n if n < 500 else str(n)}
        for n in range(600)
    ]
    rows[520]["messages"] = [{"role": "nobody", "content": "?"}]
    path, model = write_jsonl(tmp_path / "a.jsonl", rows), tokenizer()
    with pytest.raises(ph.DataError, match="a.jsonl, line 521: "):
        prepare(path, tmp_path / "failed", chat=model, part="0/1")
    data, expected, found = check_same(path, tmp_path, model, on_error="skip")
    assert found == expected
    assert "a.jsonl, line 521: " in found[0]
    assert (len(data), data.counts["nothing_to_learn"]) == (250, 349)


def test_chats_with_images(tmp_path, tiny_pieces):
    from chats import picture, processor, turns

    picture(0).save(tmp_path / "p.png")
    rows = [
        {"messages": turns("<image>" * (n > 250) + f"What is {n}?", *["four"] * (n > 150))}
        | ({"images": ["p.png"]} if n > 250 else {})
        for n in range(400)
    ]
    check_same(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path, processor("llava"))


def test_forms_that_one_process_would_not_read_together_are_refused(tmp_path, tiny_pieces):
    from chats import tokenizer, turns

    plain = [{"prompt": f"What is {n}?" * 9, "completion": "four"} for n in range(200)]
    path = write_jsonl(tmp_path / "a.jsonl", [*plain, {"messages": turns("a", "b")}])
    with pytest.raises(ph.DataError, match="Prepare the two forms apart|line 201"):
        prepare(path, tmp_path / "s", chat=tokenizer(), part="0/1")
    assert not (tmp_path / "s").exists()
