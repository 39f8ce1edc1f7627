"""``packhorse load``, which runs one epoch of packs and says what it held and how fast it came."""

import time
from typing import Annotated, Any, cast

from typer import Option

import packhorse as ph
from packhorse.cli.options import (
    Chat,
    ChatOptions,
    Column,
    Eos,
    Json,
    Read,
    SpecialTokens,
    Tokenizer,
    read_tokenized,
    with_read_options,
)
from packhorse.cli.output import counts_to_print, print_facts
from packhorse.plan.overflow import OVERFLOWS
from packhorse.util import checks
from packhorse.util.arrays import TOKENS


@with_read_options
def load(
    read: Read,
    tokenizer: Tokenizer = None,
    chat: Chat = None,
    chat_options: ChatOptions = None,
    pack: Annotated[int, Option(help="Tokens in a pack.")] = 2048,
    batch: Annotated[int, Option(help="Packs in a batch.")] = 8,
    overflow: Annotated[
        str | None, Option(help="split, truncate, drop or error. [default: split; drop for chats]")
    ] = None,
    seed: Annotated[int, Option(help="The seed of the shuffle.")] = 0,
    column: Column = "text",
    eos: Eos = None,
    special_tokens: SpecialTokens = None,
    as_json: Json = False,
) -> None:
    """Tokenize, shuffle and pack the data, run through one epoch, and say what it held."""
    # Before the tokenizing, which may take hours.
    checks.whole("--pack", pack)
    checks.whole("--batch", batch)
    checks.whole("--seed", seed, least=0)
    checks.one_of("--overflow", overflow or "split", OVERFLOWS)
    began = time.perf_counter()
    docs = read_tokenized(read, tokenizer, chat, chat_options, column, eos, special_tokens)
    if TOKENS not in docs.column_names:
        raise ph.PipelineError(
            "The data has no token ids. Pass --tokenizer, with a Hub name, a file or bytes."
        )
    batches = docs.shuffle(seed).pack(pack, overflow=cast(Any, overflow)).batch(batch)
    with ph.Loader(batches, rank=0, world_size=1, epoch=0, tensors="numpy") as loader:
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
    print_facts(facts | counts_to_print(docs.counts | lost, as_json), as_json)
