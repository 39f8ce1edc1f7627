"""``packhorse prepare``."""

import functools
import shutil
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Option

import packhorse as ph
from packhorse.cli.data import (
    Chat,
    ChatOptions,
    Column,
    Eos,
    SpecialTokens,
    Tokenizer,
    check_one_model,
    end_token,
    noted,
    options_of,
    tokenized,
)
from packhorse.cli.options import Json, Read, reads
from packhorse.cli.output import report
from packhorse.io.remote.client import is_url, public_name
from packhorse.store.cache_folder import cache_folder
from packhorse.store.lock import hidden_sibling
from packhorse.util import checks
from packhorse.util.arrays import TOKENS

_MEGATRON = "megatron"


@reads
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

    flags = cast("functools.partial[Any]", read)
    if out_format is None and flags.keywords["format"] == _MEGATRON:
        read, out_format = functools.partial(flags, format=None), _MEGATRON
    checks.one_of("--out-format", out_format or "store", ("store", _MEGATRON))
    check_one_model(tokenizer, chat)
    store = functools.partial(
        run_prepare,
        read,
        prepare_options=PrepareOptions(
            tokenizer,
            column,
            end_token(eos),
            chat=chat,
            chat_options=options_of(chat, chat_options),
            special_tokens=special_tokens,
        ),
        ray=ray,
        part=part,
    )
    if out is None:
        if ray is not None or part is not None or out_format == _MEGATRON:
            raise ph.PipelineError("--ray, --part and Megatron's format need --out.")
        _report(
            tokenized(read, tokenizer, chat, chat_options, column, eos, special_tokens),
            {"cache": str(cache_folder())},
            as_json,
        )
    elif out_format != _MEGATRON:
        if (made := store(out, overwrite=overwrite)) is None:
            report({"part": part, "finished": False if as_json else "no"}, as_json)
        else:
            finished = {} if part is None else {"finished": True if as_json else "yes"}
            _report(made, {"store": public_name(out), **finished}, as_json)
    else:
        from packhorse.formats.foreign.megatron_write import pair_paths, write_megatron

        prefix = _prefix(out, chat, part, overwrite)
        ids, index = pair_paths(prefix)
        between = hidden_sibling(ids, "store")  # The nodes share the folder, and not the cache.
        data = (
            tokenized(read, tokenizer, chat, chat_options, column, eos, special_tokens)
            if ray is None
            else store(between, overwrite=True)
        )
        assert data is not None
        write_megatron(data._pipeline.source, prefix, overwrite=overwrite)
        _report(data, {"bin": str(ids), "idx": str(index)}, as_json)
        shutil.rmtree(between, ignore_errors=True)


def _report(data: "ph.Dataset", where: dict[str, object], as_json: bool) -> None:
    facts: dict[str, object] = {"documents": len(data)}
    if TOKENS in data.column_names:
        facts["tokens"] = data.num_tokens
    report(facts | where | noted(data, {}, as_json), as_json)


def _prefix(out: str, chat: str | None, part: str | None, overwrite: bool) -> Path:
    """Megatron's prefix, checked before the tokenizing, which may take hours."""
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
