"""``packhorse audit``, which prints the findings of ``ph.audit`` and fails on serious ones."""

import json
from typing import Annotated

import typer
from typer import Option

import packhorse as ph
from packhorse.cli.options import (
    Chat,
    ChatOptions,
    Columns,
    Group,
    Json,
    Label,
    MaxLength,
    Read,
    Sample,
    Tokenizer,
    check_one_model,
    parse_chat_options,
    with_read_options,
)
from packhorse.cli.splits import read_splits

SERIOUS = 3
"""The exit status for a serious finding. 1 is an error, and 2 a wrong flag."""


@with_read_options
def audit(
    read: Read,
    column: Columns = None,
    label: Label = None,
    group: Group = None,
    tokenizer: Tokenizer = None,
    chat: Chat = None,
    chat_options: ChatOptions = None,
    max_length: MaxLength = None,
    near: Annotated[
        float, Option(help="How alike near-duplicates are; 0 for no such check.")
    ] = 0.7,
    sample: Sample = 200_000,
    allow: Annotated[
        list[str] | None,
        Option(metavar="CHECK", help="A check that does not fail; repeat for more."),
    ] = None,
    strict: Annotated[bool, Option("--strict", help="Fail on a warning too.")] = False,
    as_json: Json = False,
) -> None:
    """Find leaks and other faults. Give splits as train=PATH test=PATH. Exits with 3 if serious."""
    check_one_model(tokenizer, chat)
    found = ph.audit(
        read_splits(read, chat, **parse_chat_options(chat, chat_options)),
        column=column or None,
        label=label,
        group=group,
        tokenizer=tokenizer,
        max_length=max_length,
        near=near or None,
        sample=sample,
    )
    print(json.dumps(found.to_dict()) if as_json else found)
    failing = ("serious", "warning") if strict else ("serious",)
    if any(each.severity in failing and each.check not in (allow or ()) for each in found):
        raise typer.Exit(SERIOUS)
