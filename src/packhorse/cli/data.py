"""``packhorse load`` and ``packhorse prepare``."""

import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import packhorse as ph
from packhorse import checks
from packhorse.arrays import TOKENS
from packhorse.cli.output import report
from packhorse.plan.batchers import OVERFLOWS
from packhorse.store.cache import cache_folder

Paths = Annotated[list[str], Argument(help="Files, folders or patterns; or a store.")]
Tokenizer = Annotated[str | None, Option(help='A Hub name, a file or folder, or "bytes".')]
Column = Annotated[str, Option(help="The column that holds the text.")]
Columns = Annotated[
    list[str] | None, Option(help="A column to read; repeat for more. [default: all]")
]
Eos = Annotated[str | None, Option(help='The end token, its id, or "none". [default: its own]')]
Format = Annotated[str | None, Option(help="text, jsonl or parquet. [default: by the names]")]
Rows = Annotated[str | None, Option(help="What a row of text is: file, line or paragraph.")]
Separator = Annotated[str | None, Option(help="The text that stands between documents.")]
Encoding = Annotated[str | None, Option(help="The files' encoding. [default: UTF-8, or as marked]")]
LineEnds = Annotated[str, Option(help="unify or keep.")]
MaxRowBytes = Annotated[int, Option(help="The size of the largest row.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

_READING = (
    "paths",
    "format",
    "columns",
    "rows",
    "separator",
    "encoding",
    "line_ends",
    "max_row_bytes",
)


def load(
    paths: Paths,
    tokenizer: Tokenizer = None,
    pack: Annotated[int, Option(help="Tokens in a pack.")] = 2048,
    batch: Annotated[int, Option(help="Packs in a batch.")] = 8,
    overflow: Annotated[str, Option(help="split, truncate, drop or error.")] = "split",
    seed: Annotated[int, Option(help="The seed of the shuffle.")] = 0,
    column: Column = "text",
    eos: Eos = None,
    format: Format = None,
    columns: Columns = None,
    rows: Rows = None,
    separator: Separator = None,
    encoding: Encoding = None,
    line_ends: LineEnds = "unify",
    max_row_bytes: MaxRowBytes = 1_000_000_000,
    as_json: Json = False,
) -> None:
    """Tokenize, shuffle and pack the data, run through one epoch, and say what it held."""
    options = locals()
    # Before the tokenizing, which may take hours.
    checks.whole("--pack", pack)
    checks.whole("--batch", batch)
    checks.whole("--seed", seed, least=0)
    checks.one_of("--overflow", overflow, OVERFLOWS)
    began = time.perf_counter()
    docs = ph.read(**{name: options[name] for name in _READING})
    if tokenizer is not None:
        docs = docs.tokenize(tokenizer, column=column, eos=_end_token(eos))
    elif TOKENS not in docs.column_names:
        raise ph.PipelineError(
            "The data has no token ids. Pass --tokenizer, with a Hub name, a file or bytes."
        )
    batches = docs.shuffle(seed).pack(pack, overflow=options["overflow"]).batch(batch)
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
    report(facts | _noted(docs, lost, as_json), as_json)


def prepare(
    paths: Paths,
    out: Annotated[
        Path | None, Option(help="The folder for the store. [default: the cache]")
    ] = None,
    tokenizer: Tokenizer = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace another store in --out.")
    ] = False,
    column: Column = "text",
    eos: Eos = None,
    format: Format = None,
    columns: Columns = None,
    rows: Rows = None,
    separator: Separator = None,
    encoding: Encoding = None,
    line_ends: LineEnds = "unify",
    max_row_bytes: MaxRowBytes = 1_000_000_000,
    as_json: Json = False,
) -> None:
    """Read and tokenize the data ahead of training. If it is stopped, run it again to go on."""
    options = locals()
    data = ph.read(**{name: options[name] for name in _READING})
    if tokenizer is not None:
        data = data.tokenize(
            tokenizer, column=column, eos=_end_token(eos), out=out, overwrite=overwrite
        )
    elif out is not None:
        data = data.save(out, overwrite=overwrite)
    facts: dict[str, object] = {"documents": len(data)}
    if TOKENS in data.column_names:
        facts["tokens"] = data.num_tokens
    facts["store" if out else "cache"] = str(out or cache_folder())
    report(facts | _noted(data, {}, as_json), as_json)


def _end_token(eos: str | None) -> bool | int | str:
    if eos is None:
        return True
    return False if eos.lower() == "none" else int(eos) if eos.isdecimal() else eos


def _noted(data: "ph.Dataset", more: dict[str, int], with_zeros: bool) -> dict[str, int]:
    counts = {"empty_documents": 0, "null_documents": 0} | data.counts | more
    return {name: number for name, number in counts.items() if number or with_zeros}
