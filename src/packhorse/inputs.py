"""The ways to begin a pipeline."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from packhorse.dataset import Dataset
from packhorse.errors import PipelineError
from packhorse.fitted.classes import Classes, with_ids
from packhorse.front.columns import Fit, Mode, Size
from packhorse.pipeline import Pipeline
from packhorse.sources.base import Source

PathLike = str | os.PathLike[str]
Format = Literal[
    "text",
    "jsonl",
    "json",
    "csv",
    "tsv",
    "xlsx",
    "parquet",
    "arrow",
    "npy",
    "npz",
    "images",
    "audio",
]
Markers = str | float | Iterable[str | float]


def read(
    paths: PathLike | Iterable[PathLike],
    *,
    format: Format | None = None,
    columns: str | Iterable[str] | None = None,
    rows: Literal["file", "line", "paragraph"] | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    line_ends: Literal["unify", "keep"] = "unify",
    max_row_bytes: int = 1_000_000_000,
    verify: bool = False,
    delimiter: str | None = None,
    quote: str | None = "auto",
    header: Literal["auto"] | bool | int | Iterable[str] | None = "auto",
    types: str | type | Mapping[str, str | type] | None = None,
    missing: Markers | Mapping[str, Markers] | None = None,
    decimal: Literal[".", ","] | None = None,
    sheet: str | int | None = None,
    classes: Iterable[str] | None = None,
    size: Size | None = None,
    mode: Mode = "RGB",
    fit: Fit = "crop",
    rate: int | None = None,
    mono: bool = True,
) -> Dataset:
    """Open a file, a folder, a pattern or a list of them; or a store that was saved.

    The format comes from the files' names unless ``format`` gives it. Text has the column ``text``
    and one row a file, unless ``rows`` or ``separator`` cuts it finer. ``verify`` checks every byte
    of a store, however large.

    A table's dialect, header and types are found unless the options from ``delimiter`` to ``sheet``
    give them. Folders of images or sound have a ``label`` from each file's folder, numbered by
    ``classes``, and take the options of ``Dataset.images`` or ``Dataset.audio``.
    """
    options = dict(locals())
    from packhorse.sources.open import Asked, open_paths

    asked = Asked(**{name: value for name, value in options.items() if name != "paths"})
    source, found = open_paths(paths, asked)
    if found not in ("images", "audio"):
        return Dataset(Pipeline(source))
    data, root = Dataset(Pipeline(_labelled(source, classes))), source.root.folder  # type: ignore[attr-defined]
    if found == "images" and "image" in data.column_names:
        return data.images(size=size, mode=mode, fit=fit, root=root)
    return data.audio(rate=rate, mono=mono, root=root) if "audio" in data.column_names else data


def _labelled(source: Source, classes: Any) -> Source:
    """Folders with ids for the names of their classes."""
    if "label" not in source.column_names:
        if classes is not None:
            raise PipelineError(
                f"{source.label} has no folders of classes, so leave out classes=, or read the "
                "folder above it."
            )
        return source
    if classes is not None:
        return Classes(classes)._applied(source)
    return with_ids(source, source, "label", "Read the one with classes=other.classes.")


def from_dict(columns: Any) -> Dataset:
    """A dict of arrays, tensors or lists; or a table of pandas, Polars, Arrow or ``datasets``.

    Arrays and tensors are not copied, and keep their type.

    >>> from_dict({"x": [0.5, 1.5], "name": ["a", "b"]})[1]
    {'x': 1.5, 'name': 'b'}
    """
    from packhorse.sources.memory import from_columns

    return Dataset(Pipeline(from_columns(columns)))


def from_dataset(dataset: Any, *, fingerprint: str | int | None = None) -> Dataset:
    """A dataset of anything with ``__len__`` and ``__getitem__``, such as a torch Dataset.

    Rows may be dicts, tuples, dataclasses or arrays. ``fingerprint`` names this version of the data:
    a state of another is refused, and what is cached from it is kept between runs.

    >>> from_dataset([(1, "a"), (2, "b")])[1]
    (2, 'b')
    """
    from packhorse.sources.user import UserRows

    if isinstance(dataset, Dataset):
        return dataset
    return Dataset(Pipeline(UserRows(dataset, None if fingerprint is None else str(fingerprint))))


def from_tokens(ids: Any, offsets: Any = None, *, pad_id: int = 0) -> Dataset:
    """A dataset of token ids: one document, a list of documents, or flat ids and ``offsets``.

    Document ``i`` is ``ids[offsets[i]:offsets[i + 1]]``. An array of ids is not copied.

    >>> from_tokens([5, 6, 7], offsets=[0, 2, 3])[0]
    {'input_ids': array([5, 6])}
    """
    from packhorse.sources.memory import from_ids

    return Dataset(Pipeline(from_ids(ids, offsets, pad_id)))
