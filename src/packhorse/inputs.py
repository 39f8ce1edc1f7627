"""The ways to begin a pipeline."""

import os
from collections.abc import Iterable
from typing import Any, Literal

from packhorse.dataset import Dataset
from packhorse.pipeline import Pipeline

PathLike = str | os.PathLike[str]


def read(
    paths: PathLike | Iterable[PathLike],
    *,
    format: Literal["text", "jsonl", "parquet"] | None = None,
    columns: str | Iterable[str] | None = None,
    rows: Literal["file", "line", "paragraph"] | None = None,
    separator: str | None = None,
    encoding: str | None = None,
    line_ends: Literal["unify", "keep"] = "unify",
    max_row_bytes: int = 1_000_000_000,
    verify: bool = False,
) -> Dataset:
    """Open a file, a folder, a pattern or a list of them; or a store that was saved.

    The format comes from the files' names unless ``format`` gives it. Text has the column ``text``
    and one row a file, unless ``rows`` or ``separator`` cuts it finer. ``verify`` checks every byte
    of a store, however large.
    """
    from packhorse.sources.open import open_paths

    source = open_paths(
        paths,
        format=format,
        columns=columns,
        rows=rows,
        separator=separator,
        encoding=encoding,
        line_ends=line_ends,
        max_row_bytes=max_row_bytes,
        verify=verify,
    )
    return Dataset(Pipeline(source))


def from_dict(columns: Any) -> Dataset:
    """A dataset of a dict of arrays, tensors or lists; or of a pandas, Polars or Arrow table.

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
