"""Chats that are filled into the frame of an earlier one come out as each does by itself."""

import random
import warnings

import chats
import pytest
from chats import learned, records, tokenizer, turns

import packhorse as ph
from packhorse.chat import encode, frames

USUAL = ["What is the sum of two and two?", "The sum is four.", "a", "user", "é ক {0} }", "4 < 5"]
ODD = ["", " ", " a", "a\n", "<think>a</think> b", "b</think>", "a<|im_end|>", "a</s>", "<image>"]
ODD += ["\ufdd30\ufdd4", "/short"]
LOOKING = chats.CHATML.replace("{{ m.role }}", "{{ 'brief' if '/short' in m.content else m.role }}")
ONCE = (  # What it sets must not be there for the next chat.
    "{% if seen is defined %}again{% endif %}{% set seen = true %}"
    "{% set messages = messages[1:] if messages[0].role == 'system' else messages %}" + chats.CHATML
)
TEMPLATES = [chats.HEADERS, chats.INSTRUCT, chats.THINKING, chats.PLAIN, LOOKING, ONCE]
TEMPLATES += [chats.with_images("<image>")]


def pair(text):
    question = text()
    return {"chosen": turns(question, text()), "rejected": turns(question, text())}


FORMS = {
    "messages": lambda text: {"messages": turns(text(), text(), text(), text())},
    "sharegpt": lambda text: {
        "conversations": [{"from": who, "value": text()} for who in ("system", "human", "gpt")]
    },
    "completion": lambda text: {"prompt": text(), "completion": text()},
    "alpaca": lambda text: {"instruction": text(), "input": text(), "output": text()},
    "pair": lambda text: {"prompt": text(), "chosen": text(), "rejected": text()},
    "whole pair": pair,
}


def made(rows, model, options):
    data = records(*rows)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ph.PackhorseWarning)
        try:
            done = data.stream().chat(model, on_error="skip", **options)
            return [
                {k: str(list(v) if hasattr(v, "__len__") else v) for k, v in r.items()}
                for r in done
            ]
        except ph.DataError as error:
            return str(error)


def expect_same_rows(monkeypatch, form, source, **options):
    """Return how many records were filled into a frame."""
    rng, filled, render = random.Random(0), [], frames.Frames.render

    def text():
        return rng.choice(ODD) if rng.random() < 0.1 else rng.choice(USUAL) + rng.choice("xyz.")

    def counted(self, some):
        filled.extend(results := render(self, some))
        return results

    rows, model = [FORMS[form](text) for _ in range(120)], tokenizer(source)
    with monkeypatch.context() as patch:
        patch.setattr(frames, "_MOST_SHAPES", 0)
        patch.setattr(encode, "_AT_ONCE", 1)  # Alone, a chat is rendered by Transformers.
        expected = made(rows, model, options)
    with monkeypatch.context() as patch:
        patch.setattr(encode, "_AT_ONCE", 8)
        patch.setattr(frames.Frames, "render", counted)
        assert made(rows, model, options) == expected
    return sum(map(bool, filled))


@pytest.mark.parametrize(
    "form", [pytest.param(f, marks=() if f == "messages" else pytest.mark.slow) for f in FORMS]
)
def test_each_form_of_record_is_framed(monkeypatch, form):
    assert expect_same_rows(monkeypatch, form, chats.CHATML) > 30


@pytest.mark.slow
@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
@pytest.mark.parametrize("form", ["messages", "pair"])
def test_a_template_may_look_into_the_texts(monkeypatch, form, template):
    filled = expect_same_rows(monkeypatch, form, template)
    assert (filled > 30) == (template != chats.PLAIN)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("messages", {"learn": "last"}),
        ("messages", {"learn": "all"}),
        ("messages", {"weights": True}),
        ("completion", {"system": "a."}),
        ("completion", {"special_tokens": True}),
        ("completion", {"template": "plain"}),
    ],
)
def test_the_options_hold_in_a_frame(monkeypatch, form, options):
    assert expect_same_rows(monkeypatch, form, chats.CHATML, **options) > 30


def test_late_chats_learn_their_own_answers():
    model, answers = tokenizer(), [f"It is {'é' * (n % 7)}{n}." for n in range(300)]
    rows = [
        {"prompt": "How much? " * (n % 3) + "Say.", "completion": a} for n, a in enumerate(answers)
    ]
    found = [learned(row, model) for row in records(*rows).chat(model)]
    assert found == [[answer + "<|im_end|>"] for answer in answers]
