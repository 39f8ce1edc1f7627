"""The options for tokenizing, which several commands have."""

from typing import Annotated

from typer import Option

import packhorse as ph
from packhorse.cli.options import Read

Tokenizer = Annotated[
    str | None, Option(help='A Hub name, a file or folder, a saved Vocab, or "bytes".')
]
Chat = Annotated[str | None, Option(metavar="MODEL", help="Read chats, for this model.")]
Column = Annotated[str, Option(help="The column that holds the text.")]
Eos = Annotated[str | None, Option(help='The end token, its id, or "none". [default: its own]')]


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
