"""``packhorse report``, which writes the page of ``ph.report``."""

from typing import Annotated

from typer import Option

import packhorse as ph
from packhorse.cli.options import (
    Chat,
    ChatOptions,
    Columns,
    Group,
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
from packhorse.messages import printable


@with_read_options
def report(
    read: Read,
    out: Annotated[str, Option("--out", "-o", help="The page to write.")] = "report.html",
    datasheet: Annotated[
        str | None, Option(metavar="FILE", help="Write the datasheet too, as Markdown.")
    ] = None,
    title: Annotated[
        str | None, Option(help="The page's title. [default: the data's name]")
    ] = None,
    column: Columns = None,
    label: Label = None,
    group: Group = None,
    tokenizer: Tokenizer = None,
    chat: Chat = None,
    chat_options: ChatOptions = None,
    max_length: MaxLength = None,
    batch_size: Annotated[int, Option(help="Rows or packs in a batch.")] = 8,
    world_size: Annotated[int, Option(help="The ranks in the padding picture.")] = 8,
    labels: Annotated[
        bool, Option("--labels", help="Plan for a language model, though there are classes.")
    ] = False,
    packing: Annotated[bool, Option(help="Whether the model can take packs.")] = True,
    loader_seconds: Annotated[float, Option(help="How long a loader is timed.")] = 2.0,
    audit_seconds: Annotated[
        float, Option(help="Data that takes longer to audit is sampled; 0 for no limit.")
    ] = 60.0,
    sample: Sample = 200_000,
) -> None:
    """Write one page on what a model would be fed. Give splits as train=PATH test=PATH."""
    from packhorse.chat.template import load_processor
    from packhorse.reporting.lineage import lineage_of
    from packhorse.reporting.report import report
    from packhorse.reporting.saving import destination

    check_one_model(tokenizer, chat)
    paths = read.keywords["paths"]
    splits = read_splits(read, chat, **parse_chat_options(chat, chat_options))
    inputs = [*paths, *(p for data in splits.values() for p in lineage_of(data._pipeline).paths)]
    targets = [destination(each, inputs) for each in (out, datasheet) if each is not None]
    if len(set(targets)) < len(targets):
        raise ph.PipelineError("--out and --datasheet are the same file. Give each its own.")
    made = report(
        splits,
        out,
        tokenizer=tokenizer if chat is None else load_processor(chat),
        column=column or None,
        label=label,
        group=group,
        max_length=max_length,
        batch_size=batch_size,
        world_size=world_size,
        labels=labels or None,
        packing=packing,
        title=title,
        loader_seconds=loader_seconds,
        audit_seconds=audit_seconds or None,
        sample=sample,
    )
    if datasheet is not None:
        made.save_datasheet(datasheet)
    print(f"Audit: {made.audit.verdict}")
    print(printable(f"Wrote {' and '.join(filter(None, [out, datasheet]))}."))
