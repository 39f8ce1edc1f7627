"""``packhorse inspect``: what was understood of some data."""

import json
import math
import warnings
from collections import Counter
from itertools import chain
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from pyarrow import types
from typer import Option

import packhorse as ph
from packhorse.cli.options import ChatOptions, Json, Read, parse_chat_options, with_read_options
from packhorse.cli.output import print_facts, print_problem
from packhorse.display.values import clip_text
from packhorse.errors import PackhorseWarning
from packhorse.fitted.numbering import unchecked_class_ids
from packhorse.formats.foreign.tokens import is_token_file
from packhorse.formats.tabular.cells import MARKERS
from packhorse.messages import count, listing, printable, redacted, show
from packhorse.passes.column_passes import read_columns
from packhorse.sources.base import Source
from packhorse.sources.columns import NonNumericValues, missing_in, plain_values, rows_of
from packhorse.sources.schema import LABELS, Role
from packhorse.sources.sequences import has_lengths, sequences_of
from packhorse.sources.visit import Visit
from packhorse.store.types import is_list
from packhorse.store.values import IMAGE, JSON
from packhorse.util import checks
from packhorse.util.arrays import IGNORE, TOKENS, Ints

_WIDTH = 60
_MOST_IDS = 1 << 16
_NAMED_BY_TYPE = (
    Role.PLAIN,
    Role.TOKENS,
    Role.LABELS,
    Role.ATTENTION,
    Role.LOSS_MASK,
    Role.ALIGNED,
    Role.SPELLING,
)
"""The roles that say no more than a column's name does."""


@with_read_options
def inspect(
    read: Read,
    head: Annotated[int, Option(help="How many rows to show.")] = 5,
    chat: Annotated[
        str | None, Option(metavar="MODEL", help="Show chats, with the learned tokens marked.")
    ] = None,
    chat_options: ChatOptions = None,
    as_json: Json = False,
) -> None:
    """Show how the data is read: format, dialect, columns, types, missing values, first rows."""
    checks.whole("--head", head, least=0)
    options = parse_chat_options(chat, chat_options)
    if chat is not None:
        return _print_chats(read(), chat, head, as_json, **options)
    with warnings.catch_warnings(record=True) as caught, unchecked_class_ids():
        warnings.simplefilter("always", PackhorseWarning)
        source = read()._pipeline.source
        facts = {
            **source.provenance.root.described(),
            "rows": len(source),
            **+source.provenance.counts,
        }
    notes = list(dict.fromkeys(str(each.message) for each in caught))
    for note in notes:
        print_problem("warning", note)
    rows = np.arange(min(head, len(source)))
    first = _first_rows(source, rows)
    columns = _describe_columns(source)
    if as_json:
        print(
            json.dumps(
                facts | {"columns": _for_json(columns), "head": _for_json(first), "warnings": notes}
            )
        )
        return
    dialect = facts.pop("dialect")
    print_facts(facts | {name: _dialect_value(value) for name, value in dialect.items()}, False)
    _print_columns(columns)
    for number, row in enumerate(first):
        print(f"\n{source.provenance.place(number)}")
        _print_table([["", name, _cell(value)] for name, value in row.items()])


def _first_rows(source: Source, rows: Ints) -> list[Any]:
    """Read the first rows as they are stored, with a very long row of token ids cut short."""
    visit = Visit(0, 0, rows, undecoded=True)
    if (
        not _is_id_file(source, TOKENS)
        or sequences_of(source).lengths(rows).max(initial=0) <= _MOST_IDS
    ):
        return rows_of(source.read(rows, None, visit))
    runs, index = sequences_of(source).locate(rows, visit)
    starts = runs.offsets[index]
    stops = np.minimum(runs.offsets[index + 1], starts + _MOST_IDS)
    others = source.read(rows, [name for name in source.schema.names if name != TOKENS], visit)
    ids = [runs.values[start:stop] for start, stop in zip(starts, stops, strict=True)]
    return rows_of({TOKENS: ids, **others})


def _is_id_file(source: Source, name: str) -> bool:
    """Return whether a column is a file of token ids. It has no gaps, and one row may be all of it."""
    return name == TOKENS and is_token_file(source) and has_lengths(source)


def _dialect_value(value: object) -> str:
    if value is None or isinstance(value, bool):
        return {None: "none", True: "yes", False: "no"}[value]
    return "'\"'" if value == '"' else show(value)


def _describe_columns(source: Source) -> list[dict[str, Any]]:
    """Give each column's type, and count its missing values and classes in one pass."""
    about, names = source.info.about, source.schema.names
    missing, marked = Counter[str](), Counter[str]()
    classes = {name: Counter[Any]() for name in about.classes if name in names}
    counted = [name for name in names if not _is_id_file(source, name)]
    for _, found in read_columns(source, counted, "Counting", raw=True) if counted else ():
        for name, cells in found.items():
            missing[name] += int(missing_in(cells).sum())
            if source.schema[name].is_multi_hot:
                classes[name].update(np.nonzero(plain_values(cells))[1].tolist())
            elif name in classes:
                ids = plain_values(cells)
                per_box = any(name in each for each in about.boxes.values())
                classes[name].update(chain.from_iterable(ids) if per_box else ids)
            elif isinstance(cells, NonNumericValues):
                marked[name] += sum(map(cells.count, ("", *MARKERS)))
    columns = []
    for name in names:
        column: dict[str, Any] = {
            "name": name,
            "type": _type_of(source, name),
            "missing": missing[name],
        }
        if marked[name]:
            column["like_missing"] = marked[name]
        if name in classes:
            # A column has names or ids. A name that is a number is another class's id.
            sizes = classes[name]
            column["classes"] = {
                str(known): sizes[id] + (sizes[known] if isinstance(known, str) else 0)
                for id, known in enumerate(about.classes[name])
            }
        columns.append(column)
    return columns


def _type_of(source: Source, name: str) -> str:
    """Name a column by its role, such as "class" or "image", or else by its type."""
    field = source.schema[name]
    role = field.role
    if role is Role.SOUND:
        return f"audio at {source.info.about.rates[name]} Hz"
    if role not in _NAMED_BY_TYPE:
        return role.name.lower()
    none, root = np.empty(0, np.int64), source.provenance.root
    opened = root.schema[name]
    if field.dtype is not None and (field.dtype, field.ndim) != (opened.dtype, opened.ndim):
        return "list of " * (field.ndim or 0) + field.dtype.name
    return _arrow_type_name(root.arrow.table(none, Visit(0, 0, none)).field(name).type)


def _arrow_type_name(kind: pa.DataType) -> str:
    if is_list(kind):
        size = f"{kind.list_size} " if types.is_fixed_size_list(kind) else ""
        return f"list of {size}{_arrow_type_name(kind.value_type)}"
    if types.is_integer(kind) or types.is_floating(kind):
        return "int" if types.is_integer(kind) else "float"
    names = {JSON: "json", IMAGE: "image", pa.null(): "empty", pa.large_binary(): "bytes"}
    return next((v for k, v in names.items() if k == kind), str(kind).replace("large_", ""))


def _print_columns(columns: list[dict[str, Any]]) -> None:
    lines = [["column", "type", "missing", ""]]
    for column in columns:
        remark = ""
        if "like_missing" in column:
            remark = f"{count(column['like_missing'], 'text')} such as NA or empty; see --missing"
        if "classes" in column:
            remark = listing((f"{name}: {n:,}" for name, n in column["classes"].items()), 10)
        lines.append([column["name"], column["type"], f"{column['missing']:,}", remark])
    print()
    _print_table(lines)


def _print_table(lines: list[list[str]]) -> None:
    lines = [list(map(printable, line)) for line in lines]
    widths = [min(_WIDTH, max(map(len, cells))) for cells in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _cell(value: Any) -> str:
    return clip_text(show(_for_json(value)), 2 * _WIDTH)


def _for_json(value: Any) -> Any:
    """Turn a value into what strict JSON can hold."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {redacted(str(key)): _for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_for_json, value))
    if isinstance(value, str):
        return redacted(value)
    if isinstance(value, bytes):
        return f"<{count(len(value), 'byte')}>"
    if hasattr(value, "getbands"):
        return f"<{value.mode} image, {value.height} by {value.width}>"
    finite = not isinstance(value, float) or math.isfinite(value)
    return value if isinstance(value, int | float | None) and finite else str(value)


def _print_chats(
    data: "ph.Dataset", model: str, head: int, as_json: bool, /, **options: Any
) -> None:
    """Print the first chats with what is learned in them marked, and the counts of all."""
    from packhorse.chat.template import load_processor
    from packhorse.reporting.decoding import decoder_of, fold_repeats, runs_of

    loaded = load_processor(model)
    chats, decode = data.chat(loaded, **options), decoder_of(loaded)
    assert decode is not None
    samples: list[dict[str, Any]] = []
    for number in range(min(head, len(chats))):
        row = chats[number]
        labels = row.get(LABELS, np.full(len(row[TOKENS]), IGNORE))  # A prompt has none.
        samples.append(
            {
                "origin": chats.origin(number) or f"Row {number:,}",
                "tokens": len(row[TOKENS]),
                "learned": int(np.count_nonzero(labels != IGNORE)),
                "runs": [run._asdict() for run in runs_of(row[TOKENS], labels, decode)],
            }
        )
    facts = {"chats": len(chats), "tokens": chats.num_tokens, **chats.counts}
    if as_json:
        print(json.dumps(facts | {"head": samples}))
        return
    print_facts(facts, False)
    print("\nWhat is learned is [[between these marks]].")
    for sample in samples:
        print(
            f"\n{sample['origin']}: {count(sample['tokens'], 'token')}, {sample['learned']:,} learned"
        )
        text = "".join(
            f"[[{run['text']}]]" if run["learned"] else run["text"] for run in sample["runs"]
        )
        for line in fold_repeats(text).removesuffix("\n").split("\n"):
            print(f"  {printable(line)}")
