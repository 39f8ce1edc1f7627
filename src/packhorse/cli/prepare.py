"""``packhorse prepare``, which writes a store, or Megatron's files, ahead of training."""

import functools
import shutil
from pathlib import Path
from typing import Annotated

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
    check_one_model,
    parse_chat_options,
    parse_eos,
    read_tokenized,
    with_read_options,
)
from packhorse.cli.output import counts_to_print, print_facts
from packhorse.io.remote.client import is_url, public_name
from packhorse.store.cache_folder import cache_folder
from packhorse.store.lock import hidden_sibling
from packhorse.util import checks
from packhorse.util.arrays import TOKENS

_MEGATRON = "megatron"


@with_read_options
def prepare(
    read: Read,
    out: Annotated[
        str | None,
        Option(help="A folder or a URL for the store, or Megatron's prefix. [default: the cache]"),
    ] = None,
    tokenizer: Tokenizer = None,
    chat: Chat = None,
    chat_options: ChatOptions = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace another store in --out.")
    ] = False,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help='Work on this Ray cluster, or on "auto".')
    ] = None,
    part: Annotated[
        str | None,
        Option(
            metavar="I/N", help="Do share I of N, counted from 0. The last to finish joins them."
        ),
    ] = None,
    out_format: Annotated[
        str | None,
        Option(
            help="store or megatron. Without it, --format megatron names the output; with it, "
            "--format always names the input. [default: store]"
        ),
    ] = None,
    column: Column = "text",
    eos: Eos = None,
    special_tokens: SpecialTokens = None,
    as_json: Json = False,
) -> None:
    """Read and tokenize the data ahead of training. If it is stopped, run it again to go on."""
    from packhorse.preparing.api import run_prepare
    from packhorse.preparing.preparers import PrepareOptions

    if out_format is None and read.keywords["format"] == _MEGATRON:
        read, out_format = functools.partial(read, format=None), _MEGATRON
    checks.one_of("--out-format", out_format or "store", ("store", _MEGATRON))
    check_one_model(tokenizer, chat)
    store = functools.partial(
        run_prepare,
        read,
        prepare_options=PrepareOptions(
            tokenizer,
            column,
            parse_eos(eos),
            chat=chat,
            chat_options=parse_chat_options(chat, chat_options),
            special_tokens=special_tokens,
        ),
        ray=ray,
        part=part,
    )
    in_cache = functools.partial(
        read_tokenized, read, tokenizer, chat, chat_options, column, eos, special_tokens
    )
    if out is None:
        if ray is not None or part is not None or out_format == _MEGATRON:
            raise ph.PipelineError("--ray, --part and Megatron's format need --out.")
        _print_result(in_cache(), {"cache": str(cache_folder())}, as_json)
    elif out_format != _MEGATRON:
        if (made := store(out, overwrite=overwrite)) is None:
            print_facts({"part": part, "finished": False if as_json else "no"}, as_json)
        else:
            finished = {} if part is None else {"finished": True if as_json else "yes"}
            _print_result(made, {"store": public_name(out), **finished}, as_json)
    else:
        from packhorse.formats.foreign.megatron_write import pair_paths, write_megatron

        prefix = _prefix(out, chat, part, overwrite)
        ids, index = pair_paths(prefix)
        between = hidden_sibling(ids, "store")  # The nodes share the folder, and not the cache.
        data = in_cache() if ray is None else store(between, overwrite=True)
        assert data is not None
        write_megatron(data._pipeline.source, prefix, overwrite=overwrite)
        _print_result(data, {"bin": str(ids), "idx": str(index)}, as_json)
        shutil.rmtree(between, ignore_errors=True)


def _print_result(data: "ph.Dataset", where: dict[str, object], as_json: bool) -> None:
    facts: dict[str, object] = {"documents": len(data)}
    if TOKENS in data.column_names:
        facts["tokens"] = data.num_tokens
    print_facts(facts | where | counts_to_print(data.counts, as_json), as_json)


def _prefix(out: str, chat: str | None, part: str | None, overwrite: bool) -> Path:
    """Return Megatron's prefix, checked before the tokenizing, which may take hours."""
    from packhorse.formats.foreign.megatron_write import pair_paths

    if chat is not None:
        raise ph.PipelineError(
            "Megatron's files hold token ids alone, and would lose the chats' labels. Make a store."
        )
    if part is not None or is_url(out):
        raise ph.PipelineError(
            "Megatron's files are written by one process, to a disk. Prepare a store first, then run "
            "`packhorse prepare STORE --format megatron --out PREFIX`."
        )
    prefix = checks.folder("--out", out)
    for path in pair_paths(prefix):
        if path.exists() and not overwrite:
            raise ph.StoreError(f"{path} exists. Choose another prefix, or pass --overwrite.")
    return prefix
