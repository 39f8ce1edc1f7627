"""The report's sample of each split: some rows, as the model is fed them."""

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
from packhorse.media.drawings import Drawing, decoded, drawn_rows
from packhorse.media.images import ImageDecoder
from packhorse.messages import count, redacted
from packhorse.reporting.decoding import Decode, TextRun, fold_repeats, runs_of
from packhorse.reporting.elements import note, passage, place, scrolling
from packhorse.reporting.parts import SplitPart
from packhorse.scans.base import ID
from packhorse.scans.pieces import axes_of_space
from packhorse.sources.base import Source
from packhorse.sources.columns import rows_of
from packhorse.sources.randomness import seeded
from packhorse.sources.schema import IMAGES, LABELS
from packhorse.sources.sequences import has_lengths, sequences_of
from packhorse.sources.visit import Visit
from packhorse.store.metadata import DatasetMetadata
from packhorse.util.arrays import IGNORE, TOKENS, Array, is_array

_SECONDS = 5
_COLUMNS, _TOKENS, _CHARACTERS, _CELL, _RUNS, _ITEMS = 40, 8192, 600, 60, 12, 8


@dataclass(frozen=True)
class _ShownValue:
    """One value of a row as HTML. ``kind`` is "picture", "long" or "short", and decides its place."""

    name: str
    kind: str
    html: str


def render_rows(
    part: SplitPart, summary: Summary, decode: Decode | None, tokens: Source | None
) -> str:
    """Render evenly spaced rows of a split. ``tokens`` has the same rows as ids, if they are text."""
    split = part.split
    if not len(split):
        return note("It has no rows.")
    # A Split lies beneath the random maps, but a model sees what they make.
    source = split.source if part.streamed else split.pipeline.source
    about = source.info.about
    pictured = about.images or about.rates or _are_scans(source)
    wanted = min(len(split), (10 if pictured else 6) // (1 + split.evaluated))
    shown, read, deadline = [], {}, time.monotonic() + _SECONDS
    for row in ((2 * np.arange(wanted) + 1) * len(split) // (2 * wanted)).tolist():
        read[row] = _read_row(source, row, list(summary.columns))
        if time.monotonic() > deadline:
            break
    drawn = drawn_rows(list(read.values()), source, thumbnails.SIDE)
    for row, values in zip(read, drawn, strict=True):
        fields = list(_fields(values, source, summary.texts, decode))
        if tokens is not None:
            fields += _as_tokens(_read_row(tokens, row)[TOKENS], values, decode)
        shown.append((source.provenance.shown_origin(row) or f"row {split.numbers(row):,}", fields))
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


def _are_scans(source: Source) -> bool:
    """Return whether the rows are scans or pieces of them, as they may be in a store too."""
    return bool(axes_of_space(source)) or source.info.about.group == ID


def _read_row(source: Source, row: int, names: Sequence[str] = ()) -> dict[Any, Any]:
    """Read a row as a dict. The parts of a tuple get the ``names`` that the audit has given them."""
    rows = np.array([row])
    visit = Visit(0, 0, rows, deferred=source.info.about.images)
    ids = sequences_of(source) if has_lengths(source) and not source.info.user_code else None
    if ids is not None and ids.lengths(rows)[0] > 1 << 20:  # One row may be a whole file of ids.
        runs, index = ids.locate(rows, visit)
        return {TOKENS: runs.values[runs.offsets[index[0]] : runs.offsets[index[0] + 1]]}
    found = rows_of(seeded(row, partial(source.fetch, rows, visit)))[0]
    if isinstance(found, Mapping):
        return decoded(found)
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
    """Yield a row's values as they are shown: scans first, then token ids, then the rest."""
    row = {str(name): _plain(value) for name, value in list(row.items())[:_COLUMNS]}
    if _are_scans(source):
        yield from _of_scan(row, axes_of_space(source) == 3)
    if (ids := _as_ids(row.get(TOKENS))) is not None:
        labels = _as_ids(row.get(LABELS))
        labels = labels if labels is not None and len(labels) == len(ids) else None
        for name in (TOKENS, "image_spans", *[LABELS] * (labels is not None)):
            row.pop(name, None)
        yield from _of_tokens(ids, labels, decode)
    for name, value in row.items():
        yield from _of_value(name, value, source.info.about, name in texts)


def _plain(value: Any) -> Any:
    """Turn a tensor into an array, and a single number into Python's."""
    if is_array(value):
        value = on_host(value)
        if not value.ndim:  # By its shortest spelling, a float32 gains no digits.
            return float(str(value)) if value.dtype.kind == "f" else value.item()
    return value


def _as_ids(value: Any) -> Array | None:
    if isinstance(value, list) and all(isinstance(id, int) for id in value[:_TOKENS]):
        value = np.array(value, np.int64)
    whole = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "iu"
    return value if whole else None


def _ids_as_text(ids: list[int]) -> str:
    return "".join(f"{id} " for id in ids)


def _decode_runs(ids: Array, labels: Array | None, decode: Decode | None) -> list[TextRun]:
    first = ids[:_TOKENS].tolist()
    marks = [IGNORE] * len(first) if labels is None else labels[:_TOKENS].tolist()
    try:
        runs = runs_of(first, marks, decode or _ids_as_text)
    except Exception:  # An id that the tokenizer lacks, for which each library has its own error.
        runs = runs_of(first, marks, _ids_as_text)
    return runs or [TextRun(False, "")]


def _of_tokens(ids: Array, labels: Array | None, decode: Decode | None) -> Iterator[_ShownValue]:
    runs = _decode_runs(ids, labels, decode)
    room = _CHARACTERS * 2 // max(2, min(len(runs), 4)) // (1 if decode else 3)
    shown = [
        TextRun(learned, _both_ends(fold_repeats(each), room)) for learned, each in runs[:_RUNS]
    ]
    shown += [TextRun(False, " [...]")] * (len(runs) > _RUNS or len(ids) > _TOKENS)
    yield _ShownValue(TOKENS, "long", passage(shown))
    yield _ShownValue("tokens", "short", f"{len(ids):,}")
    if labels is not None:
        yield _ShownValue("learned", "short", f"{np.count_nonzero(labels != IGNORE):,}")


def _both_ends(run: str, room: int) -> str:
    """Shorten a run to its two ends, which is where a template or an end token would be wrong."""
    run = redacted(run)
    start, end = clip_text(run, room), "\n".join(run[-60:].split("\n")[-3:])
    return run if len(start) + len(end) >= len(run) else f"{start.removesuffix('...')} [...] {end}"


def decode_start(source: Source, row: int, decode: Decode | None) -> str | None:
    """Return the text with which a row of token ids begins, or None if it can't be decoded."""
    ids = _as_ids(_plain(_read_row(source, row).get(TOKENS)))
    if ids is None or decode is None:
        return None
    return (
        clip_text(fold_repeats(_decode_runs(ids[:_CHARACTERS], None, decode)[0].text), 160)
        if len(ids)
        else ""
    )


def _as_tokens(ids: Array, row: dict[Any, Any], decode: Decode | None) -> list[_ShownValue]:
    """Show the number of a text's tokens, and what they spell if that is not the text."""
    text, size = _of_tokens(ids, None, decode)
    spelled = _decode_runs(ids, None, decode)[0].text
    texts = (each[:_CHARACTERS].strip() for each in row.values() if isinstance(each, str))
    same = max(texts, key=len, default="") in spelled
    return [size] if decode is None or same else [text, size]


def _of_scan(row: dict[str, Any], is_volume: bool) -> Iterator[_ShownValue]:
    """Yield pictures of the columns of voxels, and take those columns out of the row."""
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
        axes = min(image.ndim, 3 if is_volume or (image.ndim > 3 and "slice" not in row) else 2)
        values, caption = _middle(image, axes), [f"{name}: {_describe_array(image)}"]
        overlays = [_middle(each, axes) for each in fitting.values() if each.ndim >= axes]
        overlays = [each for each in overlays if each.shape == values.shape]
        mask = np.max(overlays, axis=0).astype(np.int64) if overlays else None
        spacing, aspect = row.get("spacing"), 1.0
        if axes == 3:
            at = thumbnails.plane_of(values.shape, mask)
            values, mask = values[..., at], None if mask is None else mask[..., at]
            caption.append(f"Slice {at} of the last axis")
            if isinstance(spacing, np.ndarray) and spacing.shape == (3,) and spacing.min() > 0:
                aspect = float(spacing[1] / spacing[0])
        if mask is not None:
            labels = count(len(np.unique(mask[mask > 0])), "label")
            caption.append(f"{', '.join(fitting)}: {labels} here, in colour")
        yield _picture(name, thumbnails.of_slice(values, mask, aspect, name), *caption)
        for each in (name, *(fitting if mask is not None else ())):
            row.pop(each, None)


def _middle(array: Array, axes: int) -> Array:
    """Return the middle channel, which with ``context=`` is the slice itself."""
    return np.asarray(array[tuple(size // 2 for size in array.shape[:-axes])])


def _picture(name: str, tag: str, *caption: str) -> _ShownValue:
    lines = "".join(f'<span class="name">{isolate(line)}</span>' for line in caption)
    return _ShownValue(name, "picture", f'<div class="picture">{tag}{lines}</div>')


def _describe_array(array: Array) -> str:
    shape = f"{' × '.join(map(str, array.shape))}, {array.dtype}"
    if not array.size or array.dtype.kind not in "iuf":
        return shape
    return f"{shape}, from {array.min():.6g} to {array.max():.6g}"


def _of_value(name: str, value: Any, about: DatasetMetadata, prose: bool) -> Iterator[_ShownValue]:
    classes = about.classes.get(name, [])
    if type(value) is int and 0 <= value < len(classes):
        value = f"{classes[value]} ({value})"
    value = _if_image(value)
    if name == IMAGES and about.chat is not None and about.chat.vision is not None:
        for each in value[:4]:
            yield from _of_value(name, _open_image(each), DatasetMetadata(""), False)
    elif isinstance(value, Drawing):
        yield _picture(name, value.tag, f"{name}: {value.caption[0]}", *value.caption[1:])
    elif isinstance(value, Image.Image):
        caption = f"{name}: {value.height} × {value.width}, {value.mode}"
        yield _picture(name, thumbnails.of_image(value, name), caption)
    elif name in about.rates and value is not None and len(samples := np.asarray(value)):
        rate, channels = about.rates[name], count(samples[0].size, "channel")
        caption = f"{name}: {len(samples) / rate:.2f} s at {rate:,} Hz"
        yield _picture(
            name,
            thumbnails.of_sound(samples),
            caption,
            f"{channels}, peak {np.abs(samples).max():.2f}",
        )
    elif isinstance(value, np.ndarray) and value.ndim > 1:
        tag = thumbnails.of_array(value, name)
        caption = _describe_array(value)
        yield (
            _picture(name, tag, f"{name}: {caption}")
            if tag
            else _ShownValue(name, "short", escape(caption))
        )
    else:
        written = _as_text(value)
        if prose or len(written) > _CELL or "\n" in written:
            yield _ShownValue(name, "long", passage(clip_text(written, _CHARACTERS)))
        else:
            absent = "missing" if value is None else "" if written else "empty"
            yield _ShownValue(name, "short", f"<em>{absent}</em>" if absent else isolate(written))


def _open_image(item: Any) -> Any:
    """Decode an image, or return the message that says why that fails."""
    try:
        return ImageDecoder(("images",), None, "RGB", None, "crop").decode_item(
            item, lambda: "An image"
        )
    except PackhorseError as error:
        return str(error)


def _if_image(value: Any) -> Any:
    """Return the image in a file's bytes, as tar shards and ``datasets`` keep them; else the value."""
    content = value.get("bytes") if isinstance(value, Mapping) else value
    image = _open_image(content) if isinstance(content, bytes) else None
    return image if isinstance(image, Image.Image) else value


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return f"<{count(len(value), 'byte')}>"
    if isinstance(value, list | tuple | np.ndarray):
        items = list(map(_plain, value[:_ITEMS]))
        more = [f"... {len(value):,} in all"] * (len(value) > _ITEMS)
        if items and all(isinstance(item, Mapping) for item in items):  # Such as a chat's turns.
            turns = (", ".join(f"{k}: {_as_text(v)}" for k, v in each.items()) for each in items)
            return "\n".join([*(clip_text(turn, _CHARACTERS // 3, 3) for turn in turns), *more])
        return f"[{', '.join([*(clip_text(_as_text(item), _CELL, 1) for item in items), *more])}]"
    if isinstance(value, Mapping):
        plain = {str(key): item for key, item in value.items()}
        return json.dumps(plain, ensure_ascii=False, skipkeys=True, default=_as_text)
    return str(value)
