"""``packhorse inspect --chat``: samples, with what is learned in them marked."""

import json
from typing import Any

import packhorse as ph
from packhorse.chat.template import load_processor
from packhorse.cli.output import report
from packhorse.messages import count, printable
from packhorse.reporting.decoding import Decode, decoder_of, folded, runs_of
from packhorse.util.arrays import IGNORE, TOKENS


def show_chats(data: ph.Dataset, model: str, head: int, as_json: bool, /, **options: Any) -> None:
    """Print the first chats, and the counts of all."""
    loaded = load_processor(model)
    chats, decode = data.chat(loaded, **options), decoder_of(loaded)
    assert decode is not None
    samples = [_sample(chats, number, decode) for number in range(min(head, len(chats)))]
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
        for line in folded(text).removesuffix("\n").split("\n"):
            print(f"  {printable(line)}")


def _sample(chats: ph.Dataset, number: int, decode: Decode) -> dict[str, Any]:
    row = chats[number]
    runs = runs_of(row[TOKENS], row["labels"], decode)
    return {
        "origin": chats.origin(number) or f"Row {number:,}",
        "tokens": len(row[TOKENS]),
        "learned": len(row[TOKENS]) - row["labels"].count(IGNORE),
        "runs": [run._asdict() for run in runs],
    }
