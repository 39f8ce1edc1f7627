"""The options for tokenizing, which several commands have."""

import json
from typing import Annotated, Any

from typer import Option

import packhorse as ph
from packhorse.cli.options import Read
from packhorse.messages import listing, show

Tokenizer = Annotated[
    str | None, Option(help='A Hub name, a file or folder, a saved Vocab, or "bytes".')
]
Chat = Annotated[str | None, Option(metavar="MODEL", help="Read chats, for this model.")]
ChatOptions = Annotated[
    str | None, Option(metavar="JSON", help='The options of .chat(), as in \'{"learn": "last"}\'.')
]
Column = Annotated[str, Option(help="The column that holds the text.")]
Eos = Annotated[str | None, Option(help='The end token, its id, or "none". [default: its own]')]
SpecialTokens = Annotated[
    bool | None, Option(help="Whether a text that spells a special token means that token.")
]


def check_one_model(tokenizer: str | None, chat: str | None) -> None:
    """Refuse a tokenizer beside a model for chats."""
    if chat is not None and tokenizer is not None:
        raise ph.PipelineError("--chat uses the model's own tokenizer, so leave out --tokenizer.")


def options_of(chat: str | None, chat_options: str | None) -> dict[str, Any]:
    """What ``--chat-options`` stands for."""
    from packhorse.api.chat_options import encoder_of

    if chat_options is None:
        return {}
    if chat is None:
        raise ph.PipelineError("--chat-options are for chats. Name the model with --chat.")
    try:
        options = json.loads(chat_options)
    except (ValueError, RecursionError):
        options = None
    known = encoder_of.__kwdefaults__ or {}
    if not isinstance(options, dict) or options.keys() - known:
        raise ph.PipelineError(
            f"--chat-options must be a JSON object with some of {listing(known)}, found "
            f"{show(chat_options)}."
        )
    return options


def tokenized(
    read: Read,
    tokenizer: str | None,
    chat: str | None,
    chat_options: str | None,
    column: str,
    eos: str | None,
    special_tokens: bool | None,
) -> "ph.Dataset":
    """The data as the flags ask for it, in the cache."""
    check_one_model(tokenizer, chat)
    options = options_of(chat, chat_options)
    if tokenizer is not None:
        return read().tokenize(
            tokenizer, column=column, eos=end_token(eos), special_tokens=special_tokens
        )
    if special_tokens is not None:
        raise ph.PipelineError(
            "--special-tokens goes with --tokenizer. For chats, use --chat-options."
        )
    return read() if chat is None else read().chat(chat, **options)


def end_token(eos: str | None) -> bool | int | str:
    """What ``--eos`` stands for."""
    if eos is None:
        return True
    return False if eos.lower() == "none" else int(eos) if eos.isdecimal() else eos


def noted(data: "ph.Dataset", more: dict[str, int], with_zeros: bool) -> dict[str, int]:
    """The counts that are worth printing."""
    counts = {"empty_documents": 0, "null_documents": 0} | data.counts | more
    return {name: number for name, number in counts.items() if number or with_zeros}
