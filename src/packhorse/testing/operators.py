"""Each operator on rows, applied with drawn arguments to a dataset and to a plain list."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from packhorse.arrays import TOKENS
from packhorse.compare import frozen
from packhorse.dataset import Dataset
from packhorse.errors import require
from packhorse.testing import reference
from packhorse.testing.values import expect


@dataclass
class Case:
    """A pipeline as it is being drawn, beside the rows that it must show."""

    data: Dataset
    rows: list[Any]
    lying: list[Any]
    """The rows as they lie beneath a shuffle."""
    source: Any
    folder: Path
    options: dict[str, Any]
    steps: list[str] = field(default_factory=list)

    def number(self, least: int, most: int) -> int:
        return int(self.source.draw(require("hypothesis.strategies", "").integers(least, most)))

    def choose(self, *choices: Any) -> Any:
        return choices[self.number(0, len(choices) - 1)]

    def has(self, column: str) -> bool:
        return bool(self.rows) and isinstance(self.rows[0], dict) and column in self.rows[0]

    @property
    def documents(self) -> bool:
        return self.has(TOKENS) and not {"windows", "pack"} & set(self.steps)

    def becomes(self, data: Dataset, change: Callable[[Any], Any]) -> None:
        self.data, self.rows, self.lying = (
            data,
            list(map(change, self.rows)),
            list(map(change, self.lying)),
        )

    def narrows(self, data: Dataset, rows: list[Any]) -> None:
        self.data, self.rows, self.lying = data, rows, rows


def _select(case: Case) -> None:
    indices = [case.number(0, len(case.rows) - 1) for _ in range(case.number(1, 12))]
    case.narrows(case.data.select(indices), [case.rows[index] for index in indices])


def _take(case: Case) -> None:
    n = case.number(1, len(case.rows) + 1)
    case.narrows(case.data.take(n), case.rows[:n])


def _skip(case: Case) -> None:
    n = case.number(0, len(case.rows) - 1)
    case.narrows(case.data.skip(n), case.rows[n:])


def _select_columns(case: Case) -> None:
    if isinstance(case.rows[0], dict):
        names = list(case.rows[0])[case.number(0, len(case.rows[0]) - 1) :]
        case.becomes(case.data.select_columns(names), lambda row: {n: row[n] for n in names})


def _remove_columns(case: Case) -> None:
    if isinstance(case.rows[0], dict) and len(case.rows[0]) > 1:
        name = case.choose(*case.rows[0])
        case.becomes(case.data.remove_columns(name), lambda row: _without(row, name))


def _rename_columns(case: Case) -> None:
    if isinstance(case.rows[0], dict) and (old := case.choose(*case.rows[0])) != TOKENS:
        new = f"{old}_{len(case.steps)}"
        data = case.data.rename_columns({old: new})
        case.becomes(data, lambda row: _without(row, old) | {new: row[old]})


def _without(row: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in row.items() if key != name}


def _tokenize(case: Case) -> None:
    def change(row: dict[str, Any]) -> dict[str, Any]:
        return _without(row, "text") | {TOKENS: [*row["text"].encode(), 256] if row["text"] else []}

    if case.has("text"):
        case.becomes(case.data.tokenize("bytes", out=case.folder / f"{len(case.steps)}"), change)


def _map(case: Case) -> None:
    if isinstance(case.rows[0], dict):
        name, batched = f"mark_{len(case.steps)}", case.choose(False, True)

        def add(row: dict[str, Any]) -> dict[str, Any]:
            return {name: [7] * len(next(iter(row.values()))) if batched else 7}

        case.becomes(case.data.map(add, batched=batched), lambda row: row | {name: 7})
    else:
        case.becomes(case.data.map(lambda row: row), lambda row: row)


def _filter(case: Case) -> None:
    unwanted = frozen(case.choose(*case.rows), exact=False)

    def wanted(row: Any) -> bool:
        return bool(frozen(row, exact=False) != unwanted)

    if any(map(wanted, case.rows)):
        case.data, case.lying = case.data.filter(wanted), list(filter(wanted, case.lying))
        shown, kept = list(case.data), list(filter(wanted, case.rows))
        expect(counted(shown) == counted(kept), "filter() kept other rows than it must.")
        case.rows = shown if "shuffle" in case.steps else kept


def _cache(case: Case) -> None:
    if isinstance(case.rows[0], dict):
        # Under a map with no version, so that nothing stays in the user's cache.
        case.data = case.data.map(dict).cache()


def _save(case: Case) -> None:
    if isinstance(case.rows[0], dict):
        case.narrows(case.data.save(case.folder / f"{len(case.steps)}"), case.rows)
        case.steps[:] = ["saved" if step == "shuffle" else step for step in case.steps]


def _shuffle(case: Case) -> None:
    if "shuffle" not in case.steps:
        case.data = case.data.shuffle(seed=case.number(0, 2**64 - 1))
        shown = list(case.data)
        expect(counted(shown) == counted(case.rows), "shuffle() must show every row once.")
        case.rows = shown


def windows(case: Case) -> None:
    """Cut the documents into windows, if they are long enough for one."""
    documents = [[int(token) for token in row[TOKENS]] for row in case.lying]
    scale = max(1, sum(map(len, documents)) // 200)
    length, stride = case.number(1, 12) * scale, case.number(4, 14) * scale
    tail, labels, within = (
        case.choose("drop", "pad"),
        case.choose(False, True),
        case.choose(False, True),
    )
    runs = documents if within else [list(chain.from_iterable(documents))]
    rows = reference.windows(
        runs, length, stride, case.data.pad_id if tail == "pad" else None, labels
    )
    if rows:
        data = case.data.windows(
            length, stride=stride, tail=tail, labels=labels, within_documents=within
        )
        expect(counted(list(data)) == counted(rows), "windows() gave other windows than it must.")
        case.narrows(data, list(data) if "shuffle" in case.steps else rows)
        case.steps.append("windows")


def counted(rows: list[Any]) -> Counter[Any]:
    """The rows, whatever their order."""
    return Counter(frozen(row, exact=False) for row in rows)


ROW_OPERATORS: dict[str, Callable[[Case], None]] = {
    "select": _select,
    "take": _take,
    "skip": _skip,
    "shuffle": _shuffle,
    "select_columns": _select_columns,
    "remove_columns": _remove_columns,
    "rename_columns": _rename_columns,
    "tokenize": _tokenize,
    "map": _map,
    "filter": _filter,
    "cache": _cache,
    "save": _save,
}
