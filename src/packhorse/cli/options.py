"""The options that commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

from typer import Argument, Option

import packhorse as ph
from packhorse.formats.registry import FORMATS

Json = Annotated[bool, Option("--json", help="Print JSON.")]
Read: TypeAlias = "Callable[[], ph.Dataset]"
_Several = list[str] | None
_FORMAT_NAMES = " or ".join(", ".join(FORMATS).rsplit(", ", 1))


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
    return ph.read(**options)


def reads(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of ``ph.read``. Its first argument then reads the data."""
    paths, *shared = inspect.signature(_read).parameters.values()
    _, *own = inspect.signature(command).parameters.values()
    ends_texts = any(each.name == "eos" for each in own)
    shared = [each for each in shared if not (ends_texts and each.name == "eos")]

    @functools.wraps(command)
    def run(**options: Any) -> None:
        reading = {each.name: options.pop(each.name) for each in (paths, *shared)}
        # With nothing to tokenize, the command's own --eos is the one that is in the files.
        if ends_texts and options.get("tokenizer") is None and options.get("chat") is None:
            reading["eos"] = options["eos"] if (options["eos"] or "").isdecimal() else None
        command(functools.partial(_read, **reading), **options)

    run.__signature__ = inspect.Signature([paths, *own, *shared])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in (paths, *own, *shared)}
    return run
