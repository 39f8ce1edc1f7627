"""Each operator on rows, applied with drawn arguments to a dataset and to a plain list."""

import functools
import importlib.util
import struct
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress, product
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from packhorse.api.concat import concat
from packhorse.api.dataset import Dataset
from packhorse.errors import require
from packhorse.fitted.classes import Classes
from packhorse.loader.loader import Loader
from packhorse.plan.blocks import BlockShuffle
from packhorse.scans.pieces import axes_of_space
from packhorse.testing import reference
from packhorse.testing.values import expect
from packhorse.util.arrays import IGNORE, TOKENS
from packhorse.util.compare import frozen


@dataclass
class Case:
    """A pipeline as it is being drawn, beside the rows that it must show."""

    data: Dataset
    rows: list[Any]
    unshuffled: list[Any]
    """The rows as they lie beneath a shuffle."""
    source: Any
    """What numbers are drawn from, which is Hypothesis's ``data``."""
    folder: Path
    options: dict[str, Any]
    steps: list[str] = field(default_factory=list)

    def number(self, least: int, most: int) -> int:
        """Draw a whole number from ``least`` to ``most``, both included."""
        return int(self.source.draw(require("hypothesis.strategies", "").integers(least, most)))

    def choose(self, *choices: Any) -> Any:
        """Draw one of some choices."""
        return choices[self.number(0, len(choices) - 1)]

    def has(self, column: str) -> bool:
        """Return whether the rows have a column."""
        return bool(self.rows) and isinstance(self.rows[0], dict) and column in self.rows[0]

    @property
    def documents(self) -> bool:
        """Whether the rows are token ids that have not been made into windows or packs."""
        return self.has(TOKENS) and not {"windows", "pack"} & set(self.steps)

    def change_rows(self, data: Dataset, change: Callable[[Any], Any]) -> None:
        """Go on with a dataset in which each row must have undergone ``change``."""
        self.data, self.rows, self.unshuffled = (
            data,
            list(map(change, self.rows)),
            list(map(change, self.unshuffled)),
        )

    @property
    def in_blocks(self) -> bool:
        """Whether its rows are shuffled by blocks, in which a subset then stays."""
        return isinstance(self.data._pipeline.ordering, BlockShuffle)

    def keep_rows(self, data: Dataset, rows: list[Any]) -> None:
        """Go on with a dataset that must have just these rows, in this order unless it is in blocks."""
        self.data = data
        if self.in_blocks:
            shown = list(data)
            expect(count_rows(shown) == count_rows(rows), "A subset has other rows than it must.")
            rows = shown
        self.rows = self.unshuffled = rows


def _select(case: Case) -> None:
    if case.choose(False, True):
        return _select_by_mask(case)
    indices = [case.number(0, len(case.rows) - 1) for _ in range(case.number(1, 12))]
    case.keep_rows(case.data.select(indices), [case.rows[index] for index in indices])


def _take(case: Case) -> None:
    n = case.number(1, len(case.rows) + 1)
    case.keep_rows(case.data.take(n), case.rows[:n])


def _skip(case: Case) -> None:
    n = case.number(0, len(case.rows) - 1)
    case.keep_rows(case.data.skip(n), case.rows[n:])


def _select_by_mask(case: Case) -> None:
    mask = [case.choose(False, True) for _ in case.rows[:-1]] + [True]
    case.keep_rows(case.data.select(mask), list(compress(case.rows, mask)))


def _with_numbers(case: Case) -> str | None:
    """Add a column with a number for each row as it is shown, and give its name."""
    if not isinstance(case.rows[0], dict) or "sample" in case.steps:
        return None
    name, numbers = f"number_{len(case.steps)}", [case.number(0, 3) for _ in case.rows]
    beneath = np.argsort(case.data._rows_at(np.arange(len(numbers))))
    case.data = case.data.add_column(name, numbers)
    case.rows = [row | {name: number} for row, number in zip(case.rows, numbers, strict=True)]
    case.unshuffled = [case.rows[at] for at in beneath]
    return name


def _add_column(case: Case) -> None:
    _with_numbers(case)


def _join(case: Case) -> None:
    if name := _with_numbers(case):
        table = {name: ["3", "1", "0", "2"], f"{name}_twice": [6, 2, 0, 4]}
        data = case.data.join(table, on=name)
        case.change_rows(data, lambda row: row | {f"{name}_twice": 2 * row[name]})


def _sort(case: Case) -> None:
    if not case.data._pipeline.order.shuffled and (name := _with_numbers(case)):
        falls = case.choose(False, True)
        rows = sorted(case.rows, key=lambda row: row[name], reverse=falls)
        case.keep_rows(case.data.sort(name, descending=falls), rows)


def _concat(case: Case) -> None:
    """Follow the rows with a mapped copy of some. Scans are concatenated only as they are."""
    if not case.data._pipeline.order.shuffled:
        n, scans = case.number(1, len(case.rows)), axes_of_space(case.data._pipeline.source)
        again = case.data.take(n) if scans else case.data.take(n).map(lambda row: row)
        case.keep_rows(concat([case.data, again]), case.rows + case.rows[:n])


def _select_columns(case: Case) -> None:
    if isinstance(case.rows[0], dict):
        names = list(case.rows[0])[case.number(0, len(case.rows[0]) - 1) :]
        case.change_rows(case.data.select_columns(names), lambda row: {n: row[n] for n in names})


def _remove_columns(case: Case) -> None:
    if isinstance(case.rows[0], dict) and len(case.rows[0]) > 1:
        name = case.choose(*case.rows[0])
        case.change_rows(case.data.remove_columns(name), lambda row: _without(row, name))


def _rename_columns(case: Case) -> None:
    if isinstance(case.rows[0], dict) and (old := case.choose(*case.rows[0])) != TOKENS:
        new = f"{old}_{len(case.steps)}"
        data = case.data.rename_columns({old: new})
        case.change_rows(data, lambda row: _without(row, old) | {new: row[old]})


def _without(row: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in row.items() if key != name}


def _tokenize(case: Case) -> None:
    def change(row: dict[str, Any]) -> dict[str, Any]:
        return _without(row, "text") | {TOKENS: [*row["text"].encode(), 256] if row["text"] else []}

    if case.has("text"):
        case.change_rows(
            case.data.tokenize("bytes", out=case.folder / f"{len(case.steps)}"), change
        )


def _chat(case: Case) -> None:
    if not case.has("text") or not importlib.util.find_spec("transformers") or case.has("labels"):
        return

    def change(row: dict[str, Any]) -> dict[str, Any]:
        answer = [0] * (1 + len(row["text"]) % 5) + [1]
        return {TOKENS: [0, 1, *answer], "labels": [IGNORE] * 2 + answer}

    def record(row: dict[str, Any]) -> dict[str, Any]:
        return {"question": "a", "answer": " ".join("a" * (1 + len(row["text"]) % 5))}

    if "sample" in case.steps:
        return
    records = case.data.map(record).select_columns(["question", "answer"])
    case.change_rows(records.chat(_chat_model()), change)


@functools.cache
def _chat_model() -> Any:
    """Return a tokenizer for chats in which each word is 0, and 1 ends a turn."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "<end>": 1}, "a"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    return require("transformers", "").PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, eos_token="<end>"
    )


def _mask_tokens(case: Case) -> None:
    """Mask the tokens, and put back what the labels say was hidden."""

    def unmask(row: dict[str, Any]) -> dict[str, Any]:
        labels = np.asarray(row["labels"], np.int64)
        return {TOKENS: np.where(labels == IGNORE, row[TOKENS], labels)}

    plain = case.documents and not case.has("labels") and not case.has("targets")
    if plain and case.data.vocab_size in (None, 257):
        masked = case.data.mask_tokens("bytes", probability=0.5, mask_token=256)
        restored = list(masked.map(unmask, remove_columns="labels"))
        expect(count_rows(restored) == count_rows(case.rows), "mask_tokens() has lost a token.")


def _map(case: Case) -> None:
    if isinstance(case.rows[0], dict):
        name, batched = f"mark_{len(case.steps)}", case.choose(False, True)

        def add(row: dict[str, Any]) -> dict[str, Any]:
            return {name: [7] * len(next(iter(row.values()))) if batched else 7}

        case.change_rows(case.data.map(add, batched=batched), lambda row: row | {name: 7})
        case.change_rows(
            case.data.map(np.negative, column=name, batched=batched), lambda row: row | {name: -7}
        )
    else:
        case.change_rows(case.data.map(lambda row: row), lambda row: row)


def _filter(case: Case) -> None:
    unwanted = frozen(case.choose(*case.rows), exact=False)

    def wanted(row: Any) -> bool:
        return bool(frozen(row, exact=False) != unwanted)

    if any(map(wanted, case.rows)):
        _keep_beneath_order(case, case.data.filter(wanted), list(map(wanted, case.unshuffled)))


def _drop_duplicates(case: Case) -> None:
    if case.has("text"):
        texts = [row["text"].split() for row in case.unshuffled]
        kept = [not text or text not in texts[:at] for at, text in enumerate(texts)]
        # Under a map with no version, so that nothing stays in the user's cache.
        _keep_beneath_order(case, case.data.map(dict).drop_duplicates("text"), kept)


def _decontaminate(case: Case) -> None:
    if case.has("text"):
        item, name = "one two three four five", f"held_{len(case.steps)}"
        unwanted = case.choose(*case.rows)["text"]
        data = case.data.map(lambda row: {name: f"So: {item}!" * (row["text"] == unwanted)})
        kept = [row["text"] != unwanted for row in case.unshuffled]
        if any(kept):
            _keep_beneath_order(case, data.decontaminate([item], name).remove_columns(name), kept)


def _keep_beneath_order(case: Case, data: Dataset, kept: list[bool]) -> None:
    """Go on with a dataset that must have just the rows that a mask keeps beneath the shuffle."""
    case.data, case.unshuffled = data, list(compress(case.unshuffled, kept))
    shown = list(data)
    expect(count_rows(shown) == count_rows(case.unshuffled), "Other rows were kept than must be.")
    case.rows = shown if "shuffle" in case.steps else case.unshuffled


def _cache(case: Case) -> None:
    if isinstance(case.rows[0], dict):
        # Under a map with no version, so that nothing stays in the user's cache.
        in_blocks, case.data = case.in_blocks, case.data.map(dict).cache()
        if in_blocks:  # They now get a full shuffle.
            expect(
                count_rows(list(case.data)) == count_rows(case.rows), "cache() changed the rows."
            )
            case.rows = list(case.data)


def _save(case: Case) -> None:
    if isinstance(case.rows[0], dict):
        case.keep_rows(case.data.save(case.folder / f"{len(case.steps)}"), case.rows)
        case.steps[:] = ["saved" if step == "shuffle" else step for step in case.steps]


def _shuffle(case: Case) -> None:
    if "shuffle" not in case.steps:
        case.data = case.data.shuffle(seed=case.number(0, 2**64 - 1))
        shown = list(case.data)
        expect(count_rows(shown) == count_rows(case.rows), "shuffle() must show every row once.")
        case.rows = shown


def _sample(case: Case) -> None:
    if "shuffle" in case.steps or "sample" in case.steps:
        return
    if case.data._pipeline.source.provenance.root.blocks.bounds is not None:
        _cache(case)
    weights = [case.number(0, 3) for _ in case.rows[:-1]] + [1]
    _check_per_class(case, weights)
    kind, again = case.choose("weights", "balance"), case.choose(False, True)
    size = case.choose(None, case.number(1, 2 * len(weights) if again else sum(map(bool, weights))))
    options: dict[str, Any] = {kind: weights}
    case.data = case.data.sample(**options, size=size, replace=again, seed=case.number(0, 9))
    pairs = zip(case.rows, weights, strict=True)
    allowed = count_rows([row for row, weight in pairs if weight or kind == "balance"])
    case.rows = list(case.data)
    drawn = count_rows(case.rows)
    expect(size in (None, len(case.rows)), "sample() must draw as many rows as it is asked for.")
    expect(drawn.keys() <= allowed.keys() if again else drawn <= allowed, "sample() drew amiss.")


def _check_per_class(case: Case, classes: list[int]) -> None:
    """Draw batches by class beside the case, as no other ending may follow that order."""
    wanted, each = case.number(1, len(set(classes))), case.number(1, 3)
    data = case.data.sample(per_class=(wanted, each), balance=classes, size=4 * wanted * each)
    order, rows = data._pipeline.order, len(classes)
    drawn = order.epoch(rows, 0)(np.arange(order.length(rows)))
    expect(
        count_rows(list(data)) == count_rows([case.rows[at] for at in drawn]),
        "sample() drew amiss.",
    )
    for batch in np.array(classes)[drawn].reshape(4, -1).tolist():
        expect(list(Counter(batch).values()) == [each] * wanted, "per_class= must give P x K rows.")


def _split_options(case: Case) -> dict[str, Any]:
    """Draw options under which two parts can be made, or none if no two can."""
    if len(case.rows) < 4 or "windows" in case.steps:
        return {}
    keys = [number % 2 for number in range(len(case.rows))]
    source = case.data._pipeline.source
    # The rows may all be of one scan.
    if source.info.about.group or source.provenance.root.groups(False):
        return {"group": keys}
    return {"seed": case.number(0, 9), **case.choose({}, {"stratify": keys}, {"group": keys})}


def _partition(case: Case, parts: dict[str, Dataset]) -> None:
    rows = [row for part in parts.values() for row in part]
    expect(
        count_rows(rows) == count_rows(case.rows), "The parts of a split must hold every row once."
    )
    part = case.choose(*parts.values())
    case.keep_rows(part, list(part))


def _split(case: Case) -> None:
    if options := _split_options(case):
        _partition(case, case.data.split({"a": 0.6, "b": 0.4}, **options))


def _folds(case: Case) -> None:
    if options := _split_options(case):
        _partition(case, case.choose(*case.data.folds(2, **options)))


def _with_column(case: Case, value: Any) -> str | None:
    """Add a column that has one value in every row, and give its name."""
    if not isinstance(case.rows[0], dict):
        return None
    name = f"extra_{len(case.steps)}"
    case.data = case.data.map(lambda row: {name: value})
    return name


def _stack(case: Case) -> None:
    if name := _with_column(case, 2):
        case.change_rows(
            case.data.stack(name, into=f"{name}_x"), lambda row: row | {f"{name}_x": [2]}
        )


def _fill_missing(case: Case) -> None:
    if name := _with_column(case, None):
        case.change_rows(case.data.fill_missing({name: 4}), lambda row: row | {name: 4})


def _drop_missing(case: Case) -> None:
    if name := _with_column(case, 1):
        case.change_rows(case.data.drop_missing(name), lambda row: row | {name: 1})
        shown = list(case.data)
        expect(count_rows(shown) == count_rows(case.rows), "drop_missing() dropped a complete row.")
        case.rows = shown


def _apply(case: Case) -> None:
    if name := _with_column(case, "b"):
        case.change_rows(case.data.apply(Classes(["a", "b"], name)), lambda row: row | {name: 1})


def _images(case: Case) -> None:
    if name := _with_column(case, b"P5 2 1 255 \x00\xff"):
        data = case.data.images(name, mode="L").map(lambda row: {name: np.array(row[name])})
        case.change_rows(data, lambda row: row | {name: [[0, 255]]})


def _on_images(method: str, arguments: tuple[int, ...], pixels: list[Any], case: Case) -> None:
    """Call a method on a white image of two pixels, and expect some pixels of it."""
    if name := _with_column(case, b"P5 2 1 255 \xff\xff"):
        data = getattr(case.data.images(name, mode="L"), method)(*arguments, columns=name)
        data = data.map(lambda row: {name: np.array(row[name])})
        if not data._pipeline.source.info.random:
            case.change_rows(data, lambda row: row | {name: pixels})
        else:  # Later operators may cache the rows.
            expect(
                all(row[name].tolist() == pixels for row in data), "A crop has changed a colour."
            )
            case.data = case.data.remove_columns(name)


def _audio(case: Case) -> None:
    sound = struct.pack(">4s5I2h", b".snd", 24, 4, 3, 8000, 1, 2**14, -(2**13))
    if importlib.util.find_spec("soundfile") and (name := _with_column(case, sound)):
        case.change_rows(case.data.audio(name, rate=8000), lambda row: row | {name: [0.5, -0.25]})


def _audio_windows(case: Case) -> None:
    sound = struct.pack(">4s5I3h", b".snd", 24, 6, 3, 8000, 1, 2**14, -(2**13), 2**12)
    unsampled = "sample" not in case.steps and importlib.util.find_spec("soundfile")
    if unsampled and (name := _with_column(case, sound)):
        cut = case.data.audio(name, rate=8000).audio_windows(
            2 / 8000, overlap=1 / 8000, column=name
        )
        wanted = [[0.5, -0.25], [-0.25, 0.125]] * len(case.rows)
        found = [row[name] for row in cut]
        expect(count_rows(found) == count_rows(wanted), "audio_windows() gave other windows.")
        case.data = case.data.remove_columns(name)


def _speech(case: Case) -> None:
    """Make a model's input beside the case, as its batches would have none of the other columns."""
    sound = struct.pack(">4s5I", b".snd", 24, 800, 3, 8000, 1) + struct.pack(">2h", 2**14, 0) * 200
    has_extras = all(map(importlib.util.find_spec, ("soundfile", "transformers")))
    if has_extras and (name := _with_column(case, sound)):
        extractor = require("transformers", "").Wav2Vec2FeatureExtractor(sampling_rate=8000)
        made = case.data.audio(name, rate=8000).speech(extractor, text=None, column=name)
        scaled = [np.allclose(row["input_values"], [1, -1] * 200) for row in made]
        expect(scaled == [True] * len(case.rows), "speech() must scale each row's samples.")
        case.data = case.data.remove_columns(name)


def _stream(case: Case) -> None:
    """Pass the rows through each operator of a Stream that keeps them as they are, and back."""
    if isinstance(case.rows[0], dict) and not case.data._pipeline.order.shuffled:
        stream = case.data.stream(case.number(1, len(case.rows))).map(dict).filter(bool)
        start, size = case.number(0, len(case.rows) - 1), case.number(1, len(case.rows))
        case.keep_rows(stream.skip(start).take(size).cache(), case.rows[start:][:size])


def _repeat(case: Case) -> None:
    twice = list(case.data.repeat(2))
    expect(count_rows(twice) == count_rows(case.rows * 2), "repeat(2) must give every row twice.")


def _repeat_each(case: Case) -> None:
    copies = case.data.repeat_each(2).batch(case.choose(2, 4, 6), collate=list)
    rows = [row for batch in Loader(copies, tensors="numpy", workers=0, epoch=0) for row in batch]
    expect(count_rows(rows[::2]) == count_rows(rows[1::2]), "The copies of a row must be alike.")
    expect(len(rows) == 2 * len(case.rows), "repeat_each(2) must give every row twice.")


def windows(case: Case) -> None:
    """Cut the documents into windows, if they are long enough for one."""
    documents = [[int(token) for token in row[TOKENS]] for row in case.unshuffled]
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
        expect(
            count_rows(list(data)) == count_rows(rows), "windows() gave other windows than it must."
        )
        case.keep_rows(data, list(data) if "shuffle" in case.steps else rows)
        case.steps.append("windows")


def _cut(
    case: Case, data: Dataset, pieces: Callable[[Any], list[tuple[Any, dict[str, Any]]]]
) -> None:
    """Go on with pieces of scans. ``pieces`` gives each one's index and own columns, for a shape."""
    rows = []
    for scan in case.rows:
        voxels = {name: v for name, v in scan.items() if np.ndim(v) > 2}
        rest = {n: v for n, v in scan.items() if n not in (*voxels, "shape", "spacing", "affine")}
        for index, columns in pieces(scan["shape"]):
            rows.append({name: v[..., *index] for name, v in voxels.items()} | columns | rest)
    case.keep_rows(data, rows)


def _slices(case: Case) -> None:
    _cut(case, case.data.slices(), lambda shape: [((z,), {"slice": z}) for z in range(shape[2])])


def _patches(case: Case) -> None:
    size = np.min([row["shape"] for row in case.rows], axis=0)

    def grid(shape: Any) -> list[tuple[Any, dict[str, Any]]]:
        starts = [sorted({*range(0, n - k, k), n - k}) for n, k in zip(shape, size, strict=True)]
        corners = map(np.array, product(*starts))
        return [(tuple(map(slice, at, at + size)), {"corner": at}) for at in corners]

    _cut(case, case.data.patches(tuple(size)), grid)


def count_rows(rows: list[Any]) -> Counter[Any]:
    """Count each distinct row, so that rows can be compared whatever their order."""
    return Counter(frozen(row, exact=False) for row in rows)


ROW_OPERATORS: dict[str, Callable[[Case], None]] = {
    "select": _select,
    "add_column": _add_column,
    "join": _join,
    "sort": _sort,
    "concat": _concat,
    "take": _take,
    "skip": _skip,
    "shuffle": _shuffle,
    "select_columns": _select_columns,
    "remove_columns": _remove_columns,
    "rename_columns": _rename_columns,
    "tokenize": _tokenize,
    "mask_tokens": _mask_tokens,
    "map": _map,
    "filter": _filter,
    "cache": _cache,
    "save": _save,
    "split": _split,
    "folds": _folds,
    "stack": _stack,
    "fill_missing": _fill_missing,
    "drop_missing": _drop_missing,
    "drop_duplicates": _drop_duplicates,
    "decontaminate": _decontaminate,
    "apply": _apply,
    "images": _images,
    "random_crop": partial(_on_images, "random_crop", (1,), [[255]]),
    "resize": partial(_on_images, "resize", (1,), [[255]]),
    "center_crop": partial(_on_images, "center_crop", (1,), [[255]]),
    "normalize": partial(_on_images, "normalize", (0, 2), [[[0.5, 0.5]]]),
    "audio": _audio,
    "audio_windows": _audio_windows,
    "speech": _speech,
    "stream": _stream,
    "repeat": _repeat,
    "repeat_each": _repeat_each,
}
CUTS: dict[str, Callable[[Case], None]] = {"slices": _slices, "patches": _patches}
TOKENIZERS: dict[str, Callable[[Case], None]] = {"chat": _chat}
ORDERS: dict[str, Callable[[Case], None]] = {"shuffle": _shuffle, "sample": _sample}
