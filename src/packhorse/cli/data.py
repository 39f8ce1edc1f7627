"""``packhorse load``, and what ``packhorse prepare`` shares with it."""

import time
from typing import Annotated, Any, cast

from typer import Option

import packhorse as ph
from packhorse import checks
from packhorse.arrays import TOKENS
from packhorse.cli.options import Json, Read, reads
from packhorse.cli.output import report
from packhorse.plan.batchers import OVERFLOWS

Tokenizer = Annotated[
    str | None, Option(help='A Hub name, a file or folder, a saved Vocab, or "bytes".')
]
Chat = Annotated[str | None, Option(metavar="MODEL", help="Read chats, for this model.")]
Column = Annotated[str, Option(help="The column that holds the text.")]
Eos = Annotated[str | None, Option(help='The end token, its id, or "none". [default: its own]')]


@reads
def load(
    read: Read,
    tokenizer: Tokenizer = None,
    chat: Chat = None,
    pack: Annotated[int, Option(help="Tokens in a pack.")] = 2048,
    batch: Annotated[int, Option(help="Packs in a batch.")] = 8,
    overflow: Annotated[
        str | None, Option(help="split, truncate, drop or error. [default: split; drop for chats]")
    ] = None,
    seed: Annotated[int, Option(help="The seed of the shuffle.")] = 0,
    column: Column = "text",
    eos: Eos = None,
    as_json: Json = False,
) -> None:
    """Tokenize, shuffle and pack the data, run through one epoch, and say what it held."""
    # Before the tokenizing, which may take hours.
    checks.whole("--pack", pack)
    checks.whole("--batch", batch)
    checks.whole("--seed", seed, least=0)
    checks.one_of("--overflow", overflow or "split", OVERFLOWS)
    began = time.perf_counter()
    docs = tokenized(read, tokenizer, chat, column, eos)
    if TOKENS not in docs.column_names:
        raise ph.PipelineError(
            "The data has no token ids. Pass --tokenizer, with a Hub name, a file or bytes."
        )
    batches = docs.shuffle(seed).pack(pack, overflow=cast(Any, overflow)).batch(batch)
    with ph.Loader(batches, rank=0, world_size=1, tensors="numpy") as loader:
        if len(loader):
            loader[0]  # The first batch loads the compiled kernels, which is part of starting.
        ready = time.perf_counter()
        for _ in loader:
            pass
    seconds, stats = time.perf_counter() - ready, loader.stats()
    lost = {name: n for name, n in stats.to_dict().items() if name.startswith(("dropped", "trunc"))}
    facts = {
        "documents": len(docs),
        "tokens": stats.tokens,
        "steps": stats.batches,
        "padding": stats.padding,
        "tokens_per_second": round(stats.tokens / seconds),
        "start_seconds": ready - began,
    }
    report(facts | noted(docs, lost, as_json), as_json)


def check_one_model(tokenizer: str | None, chat: str | None) -> None:
    """Refuse a tokenizer beside a model for chats."""
    if chat is not None and tokenizer is not None:
        raise ph.PipelineError("--chat uses the model's own tokenizer, so leave out --tokenizer.")


def tokenized(
    read: Read, tokenizer: str | None, chat: str | None, column: str, eos: str | None
) -> "ph.Dataset":
    """The data as the flags ask for it, in the cache."""
    check_one_model(tokenizer, chat)
    if tokenizer is not None:
        return read().tokenize(tokenizer, column=column, eos=end_token(eos))
    return read() if chat is None else read().chat(chat)


def end_token(eos: str | None) -> bool | int | str:
    """What ``--eos`` stands for."""
    if eos is None:
        return True
    return False if eos.lower() == "none" else int(eos) if eos.isdecimal() else eos


def noted(data: "ph.Dataset", more: dict[str, int], with_zeros: bool) -> dict[str, int]:
    """The counts that are worth printing."""
    counts = {"empty_documents": 0, "null_documents": 0} | data.counts | more
    return {name: number for name, number in counts.items() if number or with_zeros}
