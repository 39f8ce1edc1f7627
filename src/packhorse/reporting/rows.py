"""Some rows of each split, as the model is fed them."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from packhorse.auditing.findings import Summary
from packhorse.display import thumbnails
from packhorse.display.markup import Html, escape, isolate, table
from packhorse.display.values import clip_text, on_host
from packhorse.errors import PackhorseError
from packhorse.media.images import ImageDecoder
from packhorse.messages import count, redacted
from packhorse.reporting.decoding import Decode, TextRun, folded, runs_of
from packhorse.reporting.parts import SplitPart
from packhorse.reporting.wording import note, passage, place, scrolling
from packhorse.scans.base import ID
from packhorse.scans.pieces import axes_of_space
from packhorse.sources.base import Source
from packhorse.sources.columns import rows_of
from packhorse.sources.randomness import seeded
from packhorse.sources.sequences import has_lengths, sequences_of
from packhorse.sources.visit import Visit
from packhorse.store.metadata import DatasetMetadata
from packhorse.util.arrays import IGNORE, TOKENS, Array, is_array

_SECONDS = 5
_COLUMNS, _TOKENS, _CHARACTERS, _CELL, _RUNS, _ITEMS = 40, 8192, 600, 60, 12, 8


@dataclass(frozen=True)
class _ShownValue:
    """``kind`` is "picture", "long" or "short"."""

    name: str
    kind: str
    html: str


def html(part: SplitPart, summary: Summary, decode: Decode | None, tokens: Source | None) -> str:
    """Evenly spaced rows. ``tokens`` has the same rows as ids, if they are text."""
    split = part.split
    if not len(split):
        return note("It has no rows.")
    # A Split lies beneath the random maps, but a model sees what they make.
    source = split.source if part.streamed else split.pipeline.source
    pictured = (
        source.info.about.images
        or source.info.about.rates
        or source.info.about.group == ID
        or axes_of_space(source)
    )
    wanted = min(len(split), (10 if pictured else 6) // (1 + split.evaluated))
    shown, deadline = [], time.monotonic() + _SECONDS
    for row in ((2 * np.arange(wanted) + 1) * len(split) // (2 * wanted)).tolist():
        values = _read(source, row, list(summary.columns))
        fields = list(_fields(values, source, summary.texts, decode))
        if tokens is not None:
            fields += _as_tokens(_read(tokens, row)[TOKENS], values, decode)
        shown.append((source.provenance.origin(row) or f"row {split.numbers(row):,}", fields))
        if time.monotonic() > deadline:
            break
    kinds = {field.kind for _, fields in shown for field in fields}
    notes = [f"Only the first {_COLUMNS} columns are shown."] * (len(values) > _COLUMNS)
    if decode is None and any(field.name == TOKENS for field in fields):
        notes += [
            "The tokenizer is not at hand. To see the ids as text, pass tokenizer= or --tokenizer."
        ]
    if split.random:
        notes += [f"These rows are {'before' if part.streamed else 'one draw of'} {split.random}."]
    names = [[field.name for field in fields] for _, fields in shown]
    if kinds == {"short"} and all(each == names[0] for each in names):
        lines = [
            [*(Html(field.html) for field in fields), Html(place(origin))]
            for origin, fields in shown
        ]
        body = scrolling(table([*names[0], "from"], lines), "cells")
    else:
        cards = "".join(_card(origin, fields) for origin, fields in shown)
        body = f'<div class="cards{" pictured" * ("long" not in kinds)}">{cards}</div>'
    return body + "".join(map(note, notes))


def _read(source: Source, row: int, names: Sequence[str] = ()) -> dict[Any, Any]:
    """A row as a dict. The parts of a tuple get the ``names`` that the audit has given them."""
    rows = np.array([row])
    visit = Visit(0, 0, rows)
    if (
        has_lengths(source)
        and not source.info.user_code
        and sequences_of(source).lengths(rows)[0] > 1 << 20
    ):
        runs, index = sequences_of(source).locate(
            rows, visit
        )  # One row may be a whole file of ids.
        return {TOKENS: runs.values[runs.offsets[index[0]] : runs.offsets[index[0] + 1]]}
    found = rows_of(seeded(row, partial(source.fetch, rows, visit)))[0]
    if isinstance(found, Mapping):
        return dict(found)
    if isinstance(found, tuple | list):
        return dict(
            zip(names if len(names) == len(found) else range(len(found)), found, strict=True)
        )
    return dict(vars(found)) if hasattr(found, "__dataclass_fields__") else {"x": found}


def _card(origin: str, fields: list[_ShownValue]) -> str:
    pictures = "".join(field.html for field in fields if field.kind == "picture")
    long = "".join(
        f'<div class="field"><span class="name">{isolate(field.name)}</span>{field.html}</div>'
        for field in fields
        if field.kind == "long"
    )
    short = "".join(
        f'<span><span class="name">{isolate(field.name)}</span> {field.html}</span>'
        for field in fields
        if field.kind == "short"
    )
    return (
        f'<figure class="card">{pictures}{long}<div class="facts">{short}</div>'
        f"<figcaption>{place(origin)}</figcaption></figure>"
    )


def _fields(
    row: dict[Any, Any], source: Source, texts: list[str], decode: Decode | None
) -> Iterator[_ShownValue]:
    about = source.info.about
    row = {str(name): _plain(value) for name, value in list(row.items())[:_COLUMNS]}
    if axes_of_space(source) or about.group == ID:
        yield from _of_scan(row, axes_of_space(source) == 3)
    if (ids := _ids(row.get(TOKENS))) is not None:
        labels = _ids(row.get("labels"))
        labels = labels if labels is not None and len(labels) == len(ids) else None
        for name in (TOKENS, "image_spans", *["labels"] * (labels is not None)):
            row.pop(name, None)
        yield from _of_tokens(ids, labels, decode)
    for name, value in row.items():
        yield from _of_value(name, value, about, name in texts)


def _plain(value: Any) -> Any:
    """A tensor as an array, and a single number as Python's."""
    if is_array(value):
        value = on_host(value)
        if not value.ndim:  # By its shortest spelling, a float32 gains no digits.
            return float(str(value)) if value.dtype.kind == "f" else value.item()
    return value


def _ids(value: Any) -> Array | None:
    if isinstance(value, list) and all(isinstance(id, int) for id in value[:_TOKENS]):
        value = np.array(value, np.int64)
    whole = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"
    return value if whole else None


def _spelled(ids: list[int]) -> str:
    return "".join(f"{id} " for id in ids)


def _decoded(ids: Array, labels: Array | None, decode: Decode | None) -> list[TextRun]:
    first = ids[:_TOKENS].tolist()
    marks = [IGNORE] * len(first) if labels is None else labels[:_TOKENS].tolist()
    try:
        runs = runs_of(first, marks, decode or _spelled)
    except Exception:  # An id that the tokenizer lacks, for which each library has its own error.
        runs = runs_of(first, marks, _spelled)
    return runs or [TextRun(False, "")]


def _of_tokens(ids: Array, labels: Array | None, decode: Decode | None) -> Iterator[_ShownValue]:
    runs = _decoded(ids, labels, decode)
    room = _CHARACTERS * 2 // max(2, min(len(runs), 4)) // (1 if decode else 3)
    shown = [TextRun(learned, _shortened(folded(each), room)) for learned, each in runs[:_RUNS]]
    shown += [TextRun(False, " [...]")] * (len(runs) > _RUNS or len(ids) > _TOKENS)
    yield _ShownValue(TOKENS, "long", passage(shown))
    yield _ShownValue("tokens", "short", f"{len(ids):,}")
    if labels is not None:
        yield _ShownValue("learned", "short", f"{np.count_nonzero(labels != IGNORE):,}")


def _shortened(run: str, room: int) -> str:
    """Both ends of a run, which is where a template or an end token would be wrong."""
    run = redacted(run)
    start, end = clip_text(run, room), "\n".join(run[-60:].split("\n")[-3:])
    return run if len(start) + len(end) >= len(run) else f"{start.removesuffix('...')} [...] {end}"


def opening(source: Source, row: int, decode: Decode | None) -> str | None:
    """How a row of token ids begins, if they can be decoded."""
    ids = _ids(_plain(_read(source, row).get(TOKENS)))
    if ids is None or decode is None:
        return None
    return (
        clip_text(folded(_decoded(ids[:_CHARACTERS], None, decode)[0].text), 160)
        if len(ids)
        else ""
    )


def _as_tokens(ids: Array, row: dict[Any, Any], decode: Decode | None) -> list[_ShownValue]:
    """The number of a text's tokens, and what they spell if that is not the text."""
    decoded, size = _of_tokens(ids, None, decode)
    spelled = _decoded(ids, None, decode)[0].text
    texts = (each[:_CHARACTERS].strip() for each in row.values() if isinstance(each, str))
    same = max(texts, key=len, default="") in spelled
    return [size] if decode is None or same else [decoded, size]


def _of_scan(row: dict[str, Any], solid: bool) -> Iterator[_ShownValue]:
    """Pictures of the columns of voxels, which are taken out of the row."""
    row.pop("affine", None)
    voxels = {n: v for n, v in row.items() if isinstance(v, np.ndarray) and v.ndim > 1 and v.size}
    masks = {name: each for name, each in voxels.items() if each.dtype.kind in "iub"}
    images = {name: each for name, each in voxels.items() if name not in masks} or masks
    for name, image in images.items():
        fitting = {
            other: each
            for other, each in masks.items()
            if other != name and each.shape[-2:] == image.shape[-2:]
        }
        # After .cache() only the number of axes tells a patch from a slice.
        axes = min(image.ndim, 3 if solid or (image.ndim > 3 and "slice" not in row) else 2)
        values, said = _middle(image, axes), [f"{name}: {_described(image)}"]
        overlays = [_middle(each, axes) for each in fitting.values() if each.ndim >= axes]
        overlays = [each for each in overlays if each.shape == values.shape]
        mask = np.max(overlays, axis=0).astype(np.int64) if overlays else None
        spacing, aspect = row.get("spacing"), 1.0
        if axes == 3:
            at = thumbnails.plane_of(values.shape, mask)
            values, mask = values[..., at], None if mask is None else mask[..., at]
            said.append(f"Slice {at} of the last axis")
            if isinstance(spacing, np.ndarray) and spacing.shape == (3,) and spacing.min() > 0:
                aspect = float(spacing[1] / spacing[0])
        if mask is not None:
            labels = count(len(np.unique(mask[mask > 0])), "label")
            said.append(f"{', '.join(fitting)}: {labels} here, in colour")
        yield _picture(name, thumbnails.of_slice(values, mask, aspect, name), *said)
        for each in (name, *(fitting if mask is not None else ())):
            row.pop(each, None)


def _middle(array: Array, axes: int) -> Array:
    """The middle channel, which with ``context=`` is the slice itself."""
    return np.asarray(array[tuple(size // 2 for size in array.shape[:-axes])])


def _picture(name: str, tag: str, *said: str) -> _ShownValue:
    lines = "".join(f'<span class="name">{isolate(line)}</span>' for line in said)
    return _ShownValue(name, "picture", f'<div class="picture">{tag}{lines}</div>')


def _described(array: Array) -> str:
    shape = f"{' × '.join(map(str, array.shape))}, {array.dtype}"
    if not array.size or array.dtype.kind not in "iuf":
        return shape
    return f"{shape}, from {array.min():.6g} to {array.max():.6g}"


def _of_value(name: str, value: Any, about: DatasetMetadata, prose: bool) -> Iterator[_ShownValue]:
    classes = about.classes.get(name, [])
    if type(value) is int and 0 <= value < len(classes):
        value = f"{classes[value]} ({value})"
    value = _if_image(value)
    if name == "images" and about.chat is not None and about.chat.vision is not None:
        for each in value[:4]:
            yield from _of_value(name, _opened(each), DatasetMetadata(""), False)
    elif isinstance(value, Image.Image):
        said = f"{name}: {value.height} × {value.width}, {value.mode}"
        yield _picture(name, thumbnails.of_image(value, name), said)
    elif name in about.rates and value is not None and len(samples := np.asarray(value)):
        rate, channels = about.rates[name], count(samples[0].size, "channel")
        said = f"{name}: {len(samples) / rate:.2f} s at {rate:,} Hz"
        yield _picture(
            name,
            thumbnails.of_sound(samples),
            said,
            f"{channels}, peak {np.abs(samples).max():.2f}",
        )
    elif isinstance(value, np.ndarray) and value.ndim > 1:
        tag = thumbnails.of_array(value, name)
        said = _described(value)
        yield (
            _picture(name, tag, f"{name}: {said}")
            if tag
            else _ShownValue(name, "short", escape(said))
        )
    else:
        written = _written(value)
        if prose or len(written) > _CELL or "\n" in written:
            yield _ShownValue(name, "long", passage(clip_text(written, _CHARACTERS)))
        else:
            absent = "missing" if value is None else "" if written else "empty"
            yield _ShownValue(name, "short", f"<em>{absent}</em>" if absent else isolate(written))


def _opened(item: Any) -> Any:
    try:
        return ImageDecoder(("images",), None, "RGB", None, "crop").decode_item(
            item, lambda: "An image"
        )
    except PackhorseError as error:
        return str(error)


def _if_image(value: Any) -> Any:
    """The image in a file's bytes, as tar shards and ``datasets`` keep them; else the value."""
    content = value.get("bytes") if isinstance(value, Mapping) else value
    image = _opened(content) if isinstance(content, bytes) else None
    return image if isinstance(image, Image.Image) else value


def _written(value: Any) -> str:
    if isinstance(value, bytes):
        return f"<{count(len(value), 'byte')}>"
    if isinstance(value, list | tuple | np.ndarray):
        items = list(map(_plain, value[:_ITEMS]))
        more = [f"... {len(value):,} in all"] * (len(value) > _ITEMS)
        if items and all(isinstance(item, Mapping) for item in items):  # Such as a chat's turns.
            turns = (", ".join(f"{k}: {_written(v)}" for k, v in each.items()) for each in items)
            return "\n".join([*(clip_text(turn, _CHARACTERS // 3, 3) for turn in turns), *more])
        return f"[{', '.join([*(clip_text(_written(item), _CELL, 1) for item in items), *more])}]"
    if isinstance(value, Mapping):
        plain = {str(key): item for key, item in value.items()}
        return json.dumps(plain, ensure_ascii=False, skipkeys=True, default=_written)
    return str(value)
