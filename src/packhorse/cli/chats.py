"""``packhorse inspect --chat``: samples, with what is learned in them marked."""

import json
import re
from itertools import groupby
from typing import Any

import packhorse as ph
from packhorse.arrays import IGNORE, TOKENS
from packhorse.chat.template import load
from packhorse.cli.output import report
from packhorse.messages import count, printable

_REPEATED = re.compile(r"(<[^<>\s]{1,40}>)\1{3,}")


def show_chats(data: ph.Dataset, model: str, head: int, as_json: bool) -> None:
    """Print the first chats, and the counts of all."""
    loaded = load(model)
    chats, tokenizer = data.chat(loaded), getattr(loaded, "tokenizer", loaded)
    samples = [_sample(chats, number, tokenizer) for number in range(min(head, len(chats)))]
    facts = {"chats": len(chats), "tokens": chats.num_tokens, **chats.counts}
    if as_json:
        print(json.dumps(facts | {"head": samples}))
        return
    report(facts, False)
    print("\nWhat is learned is [[between these marks]].")
    for sample in samples:
        print(
            f"\n{sample['origin']}: {count(sample['tokens'], 'token')}, {sample['learned']:,} learned"
        )
        text = "".join(
            f"[[{run['text']}]]" if run["learned"] else run["text"] for run in sample["runs"]
        )
        text = _REPEATED.sub(lambda run: f"{run[1]} x {len(run[0]) // len(run[1])}", text)
        for line in text.removesuffix("\n").split("\n"):
            print(f"  {printable(line)}")


def _sample(chats: ph.Dataset, number: int, tokenizer: Any) -> dict[str, Any]:
    row = chats[number]
    pairs = zip(row[TOKENS].tolist(), row["labels"], strict=True)
    runs = [
        {
            "learned": learned,
            "text": tokenizer.decode([id for id, _ in run], clean_up_tokenization_spaces=False),
        }
        for learned, run in groupby(pairs, lambda pair: pair[1] != IGNORE)
    ]
    return {
        "origin": chats.origin(number) or f"Row {number:,}",
        "tokens": len(row[TOKENS]),
        "learned": len(row[TOKENS]) - row["labels"].count(IGNORE),
        "runs": runs,
    }
