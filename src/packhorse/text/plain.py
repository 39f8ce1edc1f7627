"""A ``tokenizer.json`` rewritten so that the same text always gives the same, ordinary ids."""

from typing import Any


def make_plain(spec: dict[str, Any], specials: dict[int, str], salt: str) -> None:
    """Take away truncation, padding and dropout, and every way for text to spell a special token.

    Not matching the added tokens is not enough, since a Unigram or word-level model also has them
    in its own vocabulary. Removing them would renumber the tokens that follow. So they keep their
    ids and get spellings that no text has.
    """
    spec["truncation"] = spec["padding"] = None
    model = spec["model"]
    vocabulary = model["vocab"]
    bpe = "merges" in model
    if bpe:
        model["dropout"] = None
    unspoken = {text: f"<{salt}{id}>" for id, text in specials.items()}

    # BPE reaches its vocabulary only through merges, and those must keep their spellings.
    kept = {text for text in unspoken if bpe and text in vocabulary}
    spec["added_tokens"] = [
        token | {"content": unspoken.get(token["content"], token["content"])}
        for token in spec.get("added_tokens") or ()
        if token["content"] not in kept
    ]
    if isinstance(vocabulary, list):
        model["vocab"] = [[unspoken.get(piece, piece), score] for piece, score in vocabulary]
    elif not bpe:
        model["vocab"] = {unspoken.get(piece, piece): id for piece, id in vocabulary.items()}
        if "unk_token" in model:
            model["unk_token"] = unspoken.get(model["unk_token"], model["unk_token"])
