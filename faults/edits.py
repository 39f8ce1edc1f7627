"""A fuzzer's bytes as a few edits to something valid, so that most inputs get past the first check."""

import json
import random
import re

NUMBERS = [-1, 0, 1, 2, 3, 7, 255, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**62, 2**63 - 1]
NUMBERS += [2**63, 2**64, 10**30, -(2**31), -(2**63)]
_OTHERS = [
    "null",
    "true",
    "0.5",
    "1e999",
    '""',
    '"a"',
    '"\\u0000"',
    '"\\ud800"',
    '"../a"',
    "[]",
    "{}",
    "[0]",
    "[[]]",
    "[0,0]",
    '{"0":0}',
]


class Chance(random.Random):
    """Makes the choices that atheris would, at random."""

    ConsumeIntInRange = random.Random.randint
    PickValueInList = random.Random.choice
    ConsumeBytes = random.Random.randbytes

    def ConsumeBool(self):
        return self.random() < 0.5


class Untouched(Chance):
    """Chooses an input, and no edit to it."""


def edits(choose):
    """One turn for each edit that an input gets."""
    return range(0 if isinstance(choose, Untouched) else choose.ConsumeIntInRange(1, 3))


def edited_bytes(choose, data):
    """With one word, byte or stretch changed."""
    at, how = choose.ConsumeIntInRange(0, len(data)), choose.ConsumeIntInRange(0, 9)
    if how < 4:
        width = choose.PickValueInList([1, 4, 8])
        word = (choose.PickValueInList(NUMBERS) % 256**width).to_bytes(width, "little")
        return (data[:at] + word + data[at + width :])[: len(data)]
    if how < 8:
        new = choose.ConsumeBytes(choose.ConsumeIntInRange(1, 4))
        return (data[:at] + new + data[at + len(new) :])[: len(data)]
    return data[:at] if how == 8 else data[:at] + choose.ConsumeBytes(8) + data[at:]


def edited_text(choose, data):
    """With one word or number replaced."""
    if not (words := list(re.finditer(rb"[^\s,]+", data))):
        return data
    word = choose.PickValueInList(words)
    new = choose.PickValueInList([*map(str, NUMBERS), *_OTHERS, "nan", "", "\n", "1 1"])
    return data[: word.start()] + new.encode() + data[word.end() :]


def edit_json(choose, document):
    """Change, remove or repeat one value, at any depth."""
    if not (places := list(_places(document))):
        return
    holder, key = choose.PickValueInList(places)
    old, how = holder[key], choose.ConsumeIntInRange(0, 9)
    if how < 3:
        holder[key] = choose.PickValueInList(NUMBERS)
    elif how < 5 and type(old) is int:
        holder[key] = old + choose.ConsumeIntInRange(-9, 9)
    elif how < 5 and type(old) is str:
        holder[key] = edited_bytes(choose, json.dumps(old)[1:-1].encode()).decode("latin-1")
    elif how < 7:
        holder[key] = json.loads(choose.PickValueInList(_OTHERS))
    elif how == 7:
        other, name = choose.PickValueInList(places)
        holder[key] = json.loads(json.dumps(other[name]))
    elif how == 8 and isinstance(holder, list):
        holder.append(json.loads(json.dumps(old)))
    else:
        del holder[key]


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])
