"""The Dataset: the chainable front of a pipeline. Each operator checks its place and arguments."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal

from packhorse import checks
from packhorse.arrays import TOKENS, Ints
from packhorse.collate.base import Collator
from packhorse.collate.packs import Packs, SinglePack
from packhorse.collate.rows import Custom, Stacked
from packhorse.collate.windows import Windowed
from packhorse.errors import PipelineError
from packhorse.messages import count, listing, show
from packhorse.pipeline import Pipeline
from packhorse.plan.batchers import OVERFLOWS, WINDOW, Packer
from packhorse.plan.order import Shuffle
from packhorse.plan.packers import METHODS
from packhorse.run import passes
from packhorse.run.workers.runner import Workers
from packhorse.sources.base import Call, Source, no_tokens
from packhorse.sources.code import name_of, outline
from packhorse.sources.documents import check_documents
from packhorse.sources.mapped import Mapped
from packhorse.sources.selected import Projected, Selected
from packhorse.sources.windows import Windows, WindowShape
from packhorse.view import View

_LONGEST = 2**31 - 1
"""Flash attention counts a batch's tokens in 32 bits."""


class Dataset(View):
    """Rows that can be read in any order. It never changes: each operator gives a new one.

    A pipeline is rows, order, shape, batches, in that sequence:

    >>> import packhorse as ph
    >>> docs = ph.from_tokens([[1, 2, 3], [4, 5], [6]])
    >>> len(docs.shuffle(seed=0).pack(3).batch(2))
    1
    """

    @property
    def num_tokens(self) -> int:
        """How many token ids the rows hold. Rows that your own code makes are made, to count them."""
        source = self._pipeline.source
        if (runs := source.runs()) is not None:
            return int(runs.offsets[-1] - runs.offsets[0])
        if source.user_code and not source.has_lengths:
            return int(passes.measure(source).sum())
        return sum(int(lengths.sum()) for _, lengths in source.scan_lengths())

    def map(
        self,
        function: Callable[..., Any],
        *,
        batched: bool = False,
        random: bool = False,
        remove_columns: str | Iterable[str] | None = None,
        version: str | int | None = None,
    ) -> "Dataset":
        """Run a function on each row whenever it is read. A dict that it returns updates the row.

        With ``batched``, it takes and returns a dict of columns. With ``random``, it also takes a NumPy
        generator that belongs to this visit of the row. What ``cache`` and ``tokenize`` make of its
        output is kept between runs only under a ``version``.

        >>> import packhorse as ph
        >>> ph.from_dict({"x": [1, 2]}).map(lambda row: {"y": 10 * row["x"]})[1]
        {'x': 2, 'y': 20}
        """
        self._check_place("map(function)", after_windows=True)
        removed = () if remove_columns is None else checks.names("remove_columns", remove_columns)
        key = None if version is None else f"{version}:{outline(function)}"
        call = Call(
            function, self._stage(function), bool(batched), bool(random), tuple(removed), key
        )
        return self._with(source=Mapped(self._pipeline.source, call))

    def filter(
        self, function: Callable[[Any], Any], *, batched: bool = False, workers: Workers = "auto"
    ) -> "Dataset":
        """The rows for which a function is true. It makes one pass now, and keeps an index.

        With ``batched``, it takes a dict of columns and returns one bool a row.

        >>> import packhorse as ph
        >>> len(ph.from_dict({"x": range(10)}).filter(lambda row: row["x"] % 2))
        5
        """
        self._check_place("filter(function)", after_windows=True)
        source, call = self._pipeline.source, Call(function, self._stage(function), bool(batched))
        return self._with(source=Selected(source, passes.kept_by(source, call, workers)))

    def cache(self, *, workers: Workers = "auto") -> "Dataset":
        """Run what is above once, in parallel where that is faster, and keep the rows in the cache."""
        from packhorse.sources.stored import cache

        self._check_place("cache()")
        return self._with(source=cache(passes.evaluated(self._pipeline.source, "cache", workers)))

    def _stage(self, function: object) -> str:
        """A name for a function that no map above has."""
        if not callable(function):
            raise PipelineError(f"Expected a function, found {show(function)}.")
        name = name_of(function)
        uses = sum(name_of(call.function) == name for call in self._pipeline.source.calls)
        return f"{name} ({uses + 1})" if uses else name

    def select(self, indices: Iterable[int]) -> "Dataset":
        """The rows with the given numbers, in that order. After a shuffle, of epoch 0."""
        self._check_place("select(indices)", after_windows=True)
        if isinstance(indices, range):
            self._positions([*indices[:1], *indices[-1:]])
            if not indices or min(indices[0], indices[-1]) >= 0:
                return self._subset(indices)
        return self._subset(self._positions(indices))

    def take(self, n: int) -> "Dataset":
        """The first ``n`` rows, or all if there are fewer. After a shuffle, of epoch 0."""
        self._check_place("take(n)", after_windows=True)
        return self._subset(range(len(self))[: checks.whole("n", n, least=0)])

    def skip(self, n: int) -> "Dataset":
        """All rows but the first ``n``: exactly those that ``take(n)`` leaves."""
        self._check_place("skip(n)", after_windows=True)
        return self._subset(range(len(self))[checks.whole("n", n, least=0) :])

    def _subset(self, index: range | Ints) -> "Dataset":
        order = self._pipeline.order
        if isinstance(order, Shuffle):
            order = replace(order, prearranged=True)
        return self._with(source=Selected(self._as_shown(), index), order=order)

    def _as_shown(self) -> Source:
        """The source with its rows in the order of epoch 0."""
        source, order = self._pipeline.source, self._pipeline.order
        if isinstance(order, Shuffle) and not order.prearranged:
            return Selected(source, order.permutation(len(source), 0))
        return source

    def select_columns(self, columns: str | Iterable[str]) -> "Dataset":
        """Only the given columns, in that order."""
        self._check_place("select_columns(columns)")
        return self._project({name: name for name in self._known(columns)})

    def remove_columns(self, columns: str | Iterable[str]) -> "Dataset":
        """All but the given columns."""
        self._check_place("remove_columns(columns)")
        gone = self._known(columns)
        return self._project({name: name for name in self.column_names if name not in gone})

    def rename_columns(self, names: Mapping[str, str]) -> "Dataset":
        """The same columns, with new names for some: ``{"old": "new"}``."""
        self._check_place("rename_columns(names)")
        if not isinstance(names, Mapping):
            raise PipelineError(f'names must be a dict, {{"old": "new"}}, found {show(names)}.')
        self._known(names)
        renamed = [names.get(name, name) for name in self.column_names]
        if len(checks.names("names", renamed)) < len(renamed):
            raise PipelineError(f"Column names must differ, and would be {listing(renamed)}.")
        return self._project(dict(zip(renamed, self.column_names, strict=True)))

    def _known(self, columns: str | Iterable[str]) -> list[str]:
        names = checks.names("columns", columns)
        for name in names:
            checks.has_column(name, self.column_names)
        return names

    def _project(self, names: dict[str, str]) -> "Dataset":
        if not names:
            raise PipelineError("That would leave no column. Keep at least one.")
        return self._with(source=Projected(self._pipeline.source, names))

    def tokenize(
        self,
        tokenizer: Any,
        *,
        column: str = "text",
        eos: bool | int | str | None = True,
        version: str | int | None = None,
        out: str | os.PathLike[str] | None = None,
        overwrite: bool = False,
    ) -> "Dataset":
        """Replace a column of text with ``input_ids``. The work is done now, and only once.

        ``tokenizer`` is a Hub name, a file or folder, a tokenizer object, anything with ``encode``,
        or ``"bytes"``. Each document ends with the tokenizer's end token, unless ``eos`` names
        another or is False. The ids from an ``encode`` of your own are kept between runs only under
        a ``version``. They go into the cache, or into the folder ``out``.

        >>> import packhorse as ph
        >>> ph.from_dict({"text": ["hi"]}).tokenize("bytes")[0]
        {'input_ids': array([104, 105, 256])}
        """
        from packhorse.text.resolve import resolve
        from packhorse.text.tokenize import tokenize

        self._check_place("tokenize(tokenizer)")
        source = passes.evaluated(self._pipeline.source, "tokenize", "auto")
        encoder = resolve(tokenizer, None if version is None else str(version))
        folder = None if out is None else checks.folder("out", out)
        return self._with(source=tokenize(source, encoder, column, eos, folder, overwrite))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> "Dataset":
        """Write the rows, as iterating gives them, to a store that ``ph.read(path)`` opens.

        A folder that holds just these rows is left as it is. Returns the saved data.
        """
        from packhorse.sources.stored import save

        self._check_place("save(path)")
        return Dataset(
            Pipeline(
                save(
                    passes.evaluated(self._as_shown(), "save", "auto"),
                    checks.folder("path", path),
                    overwrite,
                )
            )
        )

    def shuffle(self, seed: int = 0) -> "Dataset":
        """Every row once an epoch, in an order that depends only on the seed and the epoch."""
        self._check_place("shuffle(seed)", after_windows=True)
        order = self._pipeline.order
        if order.shuffled and not (isinstance(order, Shuffle) and order.prearranged):
            raise PipelineError("The data is shuffled already. Keep one .shuffle(seed).")
        return self._with(order=Shuffle(checks.whole("seed", seed, least=0, most=2**64 - 1)))

    def windows(
        self,
        length: int,
        *,
        stride: int | None = None,
        tail: Literal["drop", "pad"] = "drop",
        labels: bool = False,
        within_documents: bool = False,
        lengths: Iterable[int] | None = None,
    ) -> "Dataset":
        """Cut the documents, joined end to end, into rows of ``length`` tokens, ``stride`` apart.

        A row has ``input_ids`` and ``targets``, which are moved on by one; with ``labels=True`` it
        has unshifted ``labels`` instead, for Transformers.

        >>> import packhorse as ph
        >>> ph.from_tokens([10, 11, 12, 13, 14]).windows(2)[1]
        {'input_ids': array([12, 13]), 'targets': array([13, 14])}
        """
        self._check_place("windows(length)")
        length = checks.whole("length", length, most=_LONGEST)
        stride = length if stride is None else checks.whole("stride", stride, most=2**48)
        checks.one_of("tail", tail, ("drop", "pad"))
        checks.one_of("labels", labels, (False, True))
        shape = WindowShape(length, stride, tail == "pad", bool(labels), bool(within_documents))
        source, order = passes.planned(self._pipeline.source, lengths), self._pipeline.order
        check_documents(source)
        if isinstance(order, Shuffle):
            order = replace(order, prearranged=False)
        return self._with(source=Windows(source, shape), order=order, windows=shape)

    def pack(
        self,
        length: int,
        *,
        method: Literal["ffd", "greedy"] = "ffd",
        overflow: Literal["split", "truncate", "drop", "error"] = "split",
        window: int = WINDOW,
        layout: Literal["rows", "flat"] = "rows",
        lengths: Iterable[int] | None = None,
    ) -> "Dataset":
        """Fill rows of ``length`` tokens with documents that can't attend to each other.

        ``overflow`` says what becomes of a longer document. ``window`` documents are packed at a
        time. ``layout="flat"`` puts a batch's packs into a single row, with no padding.
        Documents that your own code makes are measured first, unless you give their ``lengths``.

        >>> import packhorse as ph
        >>> ph.from_tokens([[1, 2], [3, 4, 5]]).pack(6)[0]["position_ids"]
        array([0, 1, 2, 0, 1, 0])
        """
        self._check_place("pack(length)")
        length = checks.whole("length", length, most=_LONGEST)
        checks.one_of("method", method, METHODS)
        checks.one_of("overflow", overflow, OVERFLOWS)
        checks.one_of("layout", layout, ("rows", "flat"))
        window = checks.whole("window", window)
        source = passes.planned(self._pipeline.source, lengths)
        check_documents(source, length if overflow == "error" else None)
        return self._with(
            source=source,
            batcher=Packer(window=window, length=length, method=method, overflow=overflow),
            collator=SinglePack(length, layout == "flat", source.vocabulary.pad_id),
        )

    def batch(
        self,
        size: int,
        *,
        drop_last: bool = False,
        collate: Callable[[list[Any]], Any] | None = None,
        labels: bool | str | None = None,
    ) -> "Dataset":
        """Group rows, windows or packs into batches of ``size`` for each rank.

        For documents, ``labels=True`` adds ``labels`` for a language model, and ``labels="topic"``
        makes that column the ``labels``. ``collate`` takes a list of rows and makes the batch itself.
        """
        pipeline = self._pipeline
        if pipeline.size is not None:
            raise PipelineError("The data is batched already. Keep one .batch(size).")
        size = checks.whole("size", size, most=_LONGEST)
        collator = self._collator(size, collate, labels or False)
        return self._with(collator=collator, size=size, drop_last=bool(drop_last))

    def _collator(
        self, size: int, collate: Callable[[list[Any]], Any] | None, labels: bool | str
    ) -> Collator:
        pipeline, single = self._pipeline, self._pipeline.collator
        if collate is not None:
            if not callable(collate):
                raise PipelineError(f"collate must be a function, found {show(collate)}.")
            if pipeline.packed or labels:
                made = "Packs are collated by .pack()" if pipeline.packed else "labels= is given"
                raise PipelineError(
                    f"{made}, so leave out collate=. Change the batch in your loop."
                )
            return Custom(collate)
        if isinstance(single, SinglePack):
            if isinstance(labels, str):
                raise PipelineError("A pack's labels are its tokens, so leave out labels=.")
            checks.whole("size times the pack length", size * single.length, most=_LONGEST)
            return Packs(single.length, single.flat, single.pad_id)
        if pipeline.windows is not None:
            if labels:
                raise PipelineError("Ask for labels in .windows(length, labels=True) instead.")
            return Windowed(pipeline.windows, mapped=not pipeline.source.has_lengths)
        if isinstance(labels, str):
            checks.has_column(labels, self.column_names)
        elif labels:
            if TOKENS not in self.column_names:
                raise no_tokens(pipeline.source)
            if "labels" in self.column_names:
                raise PipelineError('There is a column "labels" already, so leave out labels=True.')
        return Stacked(labels if isinstance(labels, str) else bool(labels))

    def _check_place(self, call: str, *, after_windows: bool = False) -> None:
        """Refuse an operator that stands after a later stage, and show the sequence that works."""
        pipeline = self._pipeline
        later = [] if after_windows or pipeline.windows is None else ["windows(length)"]
        later += ["pack(length)"] * pipeline.packed + ["batch(size)"] * (pipeline.size is not None)
        if not later:
            return
        name, first = call.partition("(")[0], later[0].partition("(")[0]
        if {name, first} <= {"windows", "pack"}:
            raise PipelineError(
                f".{name}() can't follow .{first}(): a pipeline has one shape. Keep one of them."
            )
        steps = " For a number of steps, use loader.take(steps)." if name == "take" else ""
        raise PipelineError(
            f".{name}() can't follow .{first}(): a pipeline is rows, order, shape, batches. "
            f"Write data.{'.'.join([call, *later])}.{steps}"
        )

    def _with(self, **changes: Any) -> "Dataset":
        return Dataset(replace(self._pipeline, **changes))

    def __repr__(self) -> str:
        pipeline = self._pipeline
        facts = [count(len(pipeline.source), "row" if pipeline.windows is None else "window")]
        if not pipeline.source.user_code:  # Its columns are known only by running it.
            facts.append(f"columns {listing(pipeline.source.column_names)}")
        facts += [f"mapped by {call.stage}" for call in pipeline.source.calls]
        if pipeline.order.shuffled:
            facts.append(f"shuffled with seed {pipeline.order.seed}")
        if isinstance(pipeline.batcher, Packer):
            facts.append(f"packed into {pipeline.batcher.length:,} tokens")
        if pipeline.size is not None:
            facts.append(f"in batches of {pipeline.size:,}")
        return f"<Dataset: {'; '.join(facts)}>"
