"""The options that commands share, for reading, tokenizing and auditing, and what they stand for."""

import functools
import inspect
import json
import re
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from typer import Argument, Option

import packhorse as ph
from packhorse.formats.registry import FORMATS
from packhorse.messages import listing, show

Json = Annotated[bool, Option("--json", help="Print JSON.")]
Read: TypeAlias = "functools.partial[ph.Dataset]"
"""The call that reads the data. Its ``keywords`` have the paths and the flags for reading."""
_Several = list[str] | None
_FORMAT_NAMES = " or ".join(", ".join(FORMATS).rsplit(", ", 1))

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

Columns = Annotated[
    list[str] | None, Option(help="The column by which rows are compared; repeat for more.")
]
Label = Annotated[str | None, Option(help="The column of classes. [default: by the names]")]
Group = Annotated[str | None, Option(help="A column, such as a patient's, that must not be split.")]
MaxLength = Annotated[int | None, Option(help="The most tokens that a row may have.")]
Sample = Annotated[int, Option(help="The most rows for the checks that sample.")]


def _read(
    paths: Annotated[list[str], Argument(help="Files, folders or patterns; or a store.")],
    format: Annotated[str | None, Option(help=f"{_FORMAT_NAMES}. [default: by the names]")] = None,
    columns: Annotated[_Several, Option(help="A column to read; repeat for more.")] = None,
    rows: Annotated[
        str | None,
        Option(help="A row of text: file, line or paragraph. Of Megatron: document or sequence."),
    ] = None,
    separator: Annotated[str | None, Option(help="The text that stands between documents.")] = None,
    blank_lines: Annotated[str | None, Option(help="drop or keep them, among lines.")] = None,
    encoding: Annotated[
        str | None, Option(help="The encoding. [default: UTF-8, or as marked]")
    ] = None,
    line_ends: Annotated[str, Option(help="unify or keep.")] = "unify",
    max_row_bytes: Annotated[int, Option(help="The size of the largest row.")] = 1_000_000_000,
    delimiter: Annotated[str | None, Option(help='What stands between values, or "tab".')] = None,
    quote: Annotated[str, Option(help='What stands around values, or "none".')] = "auto",
    header: Annotated[
        str, Option(help='Lines above the header, as in 2 or "[0, 1]"; "none"; or names: a,b,c.')
    ] = "auto",
    types: Annotated[
        _Several, Option(help="int, float, bool or string, or COLUMN=TYPE; repeat for more.")
    ] = None,
    missing: Annotated[
        _Several, Option(help="What marks a missing value; repeat for more.")
    ] = None,
    decimal: Annotated[str | None, Option(help="The decimal mark: . or ,")] = None,
    extra_rows: Annotated[
        str | None, Option(help="drop or keep a table's totals, units and notes.")
    ] = None,
    sheet: Annotated[str | None, Option(help="The name of the sheet.")] = None,
    classes: Annotated[
        _Several, Option(help="A folder's classes, in the order of their ids; repeat for more.")
    ] = None,
    masks: Annotated[
        str | None,
        Option(metavar="PATH", help="The masks of images or scans: a folder or pattern."),
    ] = None,
    unpaired: Annotated[str, Option(help="error, or drop the files with no partner.")] = "error",
    drawn_on: Annotated[
        str | None,
        Option(help="upright or stored: what masks or boxes are of, where EXIF turns images."),
    ] = None,
    root: Annotated[str | None, Option(help="The folder of COCO's or YOLO's images.")] = None,
    long_lines: Annotated[str | None, Option(help="YOLO's longer lines: polygon or pose.")] = None,
    rate: Annotated[int | None, Option(help="The rate to resample sound to.")] = None,
    split: Annotated[str | None, Option(help="The split to read, such as train; or all.")] = None,
    config: Annotated[str | None, Option(help="The config of a dataset on the Hub.")] = None,
    dtype: Annotated[str | None, Option(help="The type of a .bin with no header: uint16.")] = None,
    eos: Annotated[str | None, Option(help="The id that marks the documents of a .bin.")] = None,
    eos_at: Annotated[
        str | None,
        Option(help="Where it stands in a document: start or end. [default: by the file]"),
    ] = None,
    cache: Annotated[
        bool, Option("--cache", help="Copy into the cache what would be read in place.")
    ] = False,
) -> "ph.Dataset":
    """Call ``ph.read`` with what the flags stand for. This signature declares those flags."""
    options: dict[str, Any] = dict(locals())
    options["quote"] = None if quote.lower() == "none" else quote
    if header != "auto":
        listed: Any = False if header.lower() == "none" else header.split(",")
        lines = re.fullmatch(r"\[(\d+(?:, ?\d+)*)\]", header)
        listed = list(map(int, lines[1].split(","))) if lines else listed
        options["header"] = int(header) if header.isdecimal() else listed
    pairs = [each.rpartition("=") for each in types or ()]
    options["types"] = {name or None: kind for name, _, kind in pairs} or None
    options["missing"], options["classes"] = missing or None, classes or None
    options["eos"] = int(eos) if eos and eos.isdecimal() else eos
    options["cache"] = cache or None
    if options.pop("masks") is not None:
        options |= {"paths": {"image": paths, "mask": masks}, "labels": ["mask"]}
    return ph.read(**options)


def with_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of ``ph.read``. Its first argument then reads the data."""
    paths, *shared = inspect.signature(_read).parameters.values()
    _, *specific = inspect.signature(command).parameters.values()
    ends_texts = any(each.name == "eos" for each in specific)
    shared = [each for each in shared if not (ends_texts and each.name == "eos")]

    @functools.wraps(command)
    def run(**options: Any) -> None:
        reading = {each.name: options.pop(each.name) for each in (paths, *shared)}
        # With nothing to tokenize, the command's own --eos is the one that is in the files.
        if ends_texts and options.get("tokenizer") is None and options.get("chat") is None:
            reading["eos"] = options["eos"] if (options["eos"] or "").isdecimal() else None
        command(functools.partial(_read, **reading), **options)

    run.__signature__ = inspect.Signature([paths, *specific, *shared])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in (paths, *specific, *shared)}
    return run


def check_one_model(tokenizer: str | None, chat: str | None) -> None:
    """Refuse a tokenizer beside a model for chats."""
    if chat is not None and tokenizer is not None:
        raise ph.PipelineError("--chat uses the model's own tokenizer, so leave out --tokenizer.")


def parse_chat_options(chat: str | None, chat_options: str | None) -> dict[str, Any]:
    """Turn ``--chat-options`` into the options of ``.chat()``."""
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


def read_tokenized(
    read: Read,
    tokenizer: str | None,
    chat: str | None,
    chat_options: str | None,
    column: str,
    eos: str | None,
    special_tokens: bool | None,
) -> "ph.Dataset":
    """Read the data, and tokenize it or make chats of it in the cache, as the flags ask."""
    check_one_model(tokenizer, chat)
    options = parse_chat_options(chat, chat_options)
    if tokenizer is not None:
        return read().tokenize(
            tokenizer, column=column, eos=parse_eos(eos), special_tokens=special_tokens
        )
    if special_tokens is not None:
        raise ph.PipelineError(
            "--special-tokens goes with --tokenizer. For chats, use --chat-options."
        )
    return read() if chat is None else read().chat(chat, **options)


def parse_eos(eos: str | None) -> bool | int | str:
    """Turn ``--eos`` into the ``eos=`` of ``.tokenize()``."""
    if eos is None:
        return True
    return False if eos.lower() == "none" else int(eos) if eos.isdecimal() else eos
