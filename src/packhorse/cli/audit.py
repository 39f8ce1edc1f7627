"""``packhorse audit``."""

import json
from typing import Annotated

import typer
from typer import Option

import packhorse as ph
from packhorse.cli.data import Chat, ChatOptions, Tokenizer, check_one_model, options_of
from packhorse.cli.options import Json, Read, reads
from packhorse.cli.splits import splits_read

Columns = Annotated[
    list[str] | None, Option(help="The column by which rows are compared; repeat for more.")
]
Label = Annotated[str | None, Option(help="The column of classes. [default: by the names]")]
Group = Annotated[str | None, Option(help="A column, such as a patient's, that must not be split.")]
MaxLength = Annotated[int | None, Option(help="The most tokens that a row may have.")]
Sample = Annotated[int, Option(help="The most rows for the checks that sample.")]
SERIOUS = 3
"""The exit status for a serious finding. 1 is an error, and 2 a wrong flag."""


@reads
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
        splits_read(read, chat, **options_of(chat, chat_options)),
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
