"""Operators on columns."""

import os
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, Self

import numpy as np

from packhorse.api.chain import Chain
from packhorse.api.masking import masking_step
from packhorse.errors import PipelineError
from packhorse.fitted.base import Fitted, not_applicable
from packhorse.fitted.classes import Classes
from packhorse.messages import listing, show
from packhorse.sources.class_steps import StackIds
from packhorse.sources.schema import Role
from packhorse.sources.selected import Projected
from packhorse.sources.steps import Derived, Step
from packhorse.sources.table_steps import Fill, Stack
from packhorse.util import checks
from packhorse.util.arrays import TOKENS

_STATISTICS = (
    "mean",
    "average",
    "median",
    "mode",
    "most_frequent",
    "ffill",
    "bfill",
    "interpolate",
)


class ColumnOperators(Chain):
    """The operators that select, rename, combine or decode columns. They are lazy."""

    _keeping_projection: type[Projected] = Projected
    """The projection that keeps whatever columns it is not told of."""

    @property
    def classes(self) -> Classes | None:
        """The classes behind the column of class ids, or the latest such column."""
        about = self._pipeline.source.info.about
        tags = {name: list(each.classes) for name, each in about.tokenized.items() if each.classes}
        known = about.classes | tags
        return next((Classes(names, column) for column, names in reversed(known.items())), None)

    @property
    def category_ids(self) -> list[int | str | None] | None:
        """For each of the ``classes`` of a COCO file, its ``category_id``, or None if it has none."""
        return list(self._pipeline.source.info.about.category_ids) or None

    @property
    def rate(self) -> int | None:
        """The samples in a second of the column of sound."""
        return next(reversed(self._pipeline.source.info.about.rates.values()), None)

    def select_columns(self, columns: str | Iterable[str]) -> Self:
        """Keep only some columns.

        Args:
            columns: Their names, in the order that they will have.

        Example:
            >>> import packhorse as ph
            >>> ph.from_dict({"x": [1], "y": [2]}).select_columns("y")[0]
            {'y': 2}
        """
        self._check_place("select_columns(columns)")
        return self._project({name: name for name in self._check_columns(columns)}, Projected)

    def remove_columns(self, columns: str | Iterable[str]) -> Self:
        """Leave out some columns.

        Args:
            columns: Their names. At least one column must be left.
        """
        self._check_place("remove_columns(columns)")
        gone = self._check_columns(columns)
        return self._project(
            {name: name for name in self.column_names if name not in gone}, self._keeping_projection
        )

    def rename_columns(self, names: Mapping[str, str]) -> Self:
        """Give some columns new names.

        Args:
            names: A dict of the form `{"old": "new"}`.
        """
        self._check_place("rename_columns(names)")
        if not isinstance(names, Mapping):
            raise PipelineError(f'names must be a dict, {{"old": "new"}}, found {show(names)}.')
        self._check_columns(names)
        renamed = [names.get(name, name) for name in self.column_names]
        if len(checks.names("names", renamed)) < len(renamed):
            raise PipelineError(f"Column names must differ, and would be {listing(renamed)}.")
        return self._project(
            dict(zip(renamed, self.column_names, strict=True)), self._keeping_projection
        )

    def _check_columns(self, columns: str | Iterable[str]) -> list[str]:
        names = checks.names("columns", columns)
        for name in names:
            checks.has_column(name, self.column_names)
        return names

    def _project(self, names: dict[str, str], kind: type[Projected]) -> Self:
        if not names:
            raise PipelineError("That would leave no column. Keep at least one.")
        return self._with(source=kind(self._pipeline.source, names))

    def stack(self, columns: str | Iterable[str], into: str = "features") -> Self:
        """Replace columns of numbers, or of vectors, with one float32 vector for each row.

        If all the columns hold the ids of `ph.Classes`, the vector is int64, as an embedding takes
        it. Beside floats, ids become floats. A whole number above 16,777,216 that float32 would
        round is refused, so standardize such a column first.

        It is lazy. A `cache` after it keeps the matrix in one piece, which shuffles several times
        faster.

        Args:
            columns: The columns, in the order of the vector.
            into: The name of the new column.

        Example:
            >>> import packhorse as ph
            >>> ph.from_dict({"a": [1], "b": [2.5], "y": [0]}).stack(["a", "b"])[0]
            {'features': array([1. , 2.5], dtype=float32), 'y': 0}
        """
        self._check_place("stack(columns)")
        names, (into,) = self._check_columns(columns), checks.names("into", [into])
        if into in self.column_names and into not in names:
            raise PipelineError(f"There is a column {show(into)} already. Name another with into=.")
        fields = [self._pipeline.source.schema[name] for name in names]
        ids = all(
            each.role is Role.CLASS and each.is_scalar and np.issubdtype(each.dtype, np.integer)
            for each in fields
        )
        return self._derive((StackIds if ids else Stack)(tuple(names), into))

    def fill_missing(self, value: float | str | Mapping[str, float | str]) -> Self:
        """Put a value wherever one is missing. Empty text counts as missing.

        A word such as `"mean"`, `"median"` or `"mode"` is refused. Each split would get a value of
        its own, or one that has seen the validation rows. For the training split's means, pass
        `ph.Standardizer.fit(train, columns).mean`.

        Args:
            value: `{column: value}`, or one value for all columns. A single number fills only the
                columns of numbers, and a single text only the others.

        Example:
            >>> import packhorse as ph
            >>> ph.from_dict({"x": [1.5, None]}).fill_missing(0)["x"].tolist()
            [1.5, 0.0]
        """
        self._check_place("fill_missing(value)")
        if isinstance(value, Mapping):
            values: dict[str, Any] = dict(value)
        else:
            values = {name: value for name in self.column_names if name != TOKENS}
        for name in self._check_columns(values):
            each = values[name]
            each = (
                each.item() if isinstance(each, np.generic | np.ndarray) and not each.ndim else each
            )
            if isinstance(each, str) and each.lower() in _STATISTICS:
                raise PipelineError(
                    f"fill_missing({show(each)}) would write that word. What is computed must come "
                    "from the training split alone, and be the same for every split: pass "
                    "ph.Standardizer.fit(train, columns).mean, or your own {column: value}. For the "
                    f"word itself, write .map(lambda text: text or {show(each)}, column=name)."
                )
            if not isinstance(each, Real | str):
                raise PipelineError(f"A gap is filled with a number or a text, found {show(each)}.")
            values[name] = each
        return self._derive(Fill(tuple(values), tuple(values.values()), isinstance(value, Mapping)))

    def apply(self, *fitted: Fitted) -> Self:
        """Apply what was fitted on the training split.

        Args:
            *fitted: One or more of `ph.Classes`, `ph.Standardizer` and `ph.Intensity`, in the order
                in which they apply.

        Example:
            >>> import packhorse as ph
            >>> ph.from_dict({"label": ["dog"]}).apply(ph.Classes(["cat", "dog"]))["label"].tolist()
            [1]
        """
        self._check_place("apply(fitted)")
        source = self._pipeline.source
        for each in fitted or [None]:
            if not isinstance(each, Fitted):
                raise not_applicable(each)
            source = each._applied(source)
        return self._with(source=source)

    def mask_tokens(
        self, tokenizer: Any, *, probability: float = 0.15, mask_token: str | int | None = None
    ) -> Self:
        """Hide some of each row's tokens, and make them the `labels` of a masked language model.

        Of the chosen tokens, 80% become the mask token, 10% become a random token that is not
        special, and 10% stay. `labels` has them as they were, in their own places, and -100
        elsewhere. The first token may be one. The masks are new in each epoch, and the same on any
        workers and after a resume.

        Special tokens, the end token and padding are never chosen. Nor is a token with 0 in
        `attention_mask` or in a mask of what is learned, or with 1 in `special_tokens_mask`. That
        last column is then left out of the rows.

        Args:
            tokenizer: The tokenizer that made the ids.
            probability: The share of a row's ordinary tokens that is chosen. The number is rounded
                up or down at random, and is at least one. Transformers draws for each token by
                itself, which gives the same share but can leave a batch without labels.
            mask_token: A spelling or an id. The default is the tokenizer's own, or else `[MASK]` or
                `<mask>`. For an id beyond the vocabulary, `vocab_size` grows.

        Example:
            >>> import packhorse as ph
            >>> row = ph.from_tokens([[7] * 20]).mask_tokens("bytes", mask_token=257)[0]
            >>> int((row["labels"] == 7).sum())
            3
        """
        self._check_place("mask_tokens(tokenizer)", after_windows=True)
        return self._derive(masking_step(self._pipeline, tokenizer, probability, mask_token))

    def audio(
        self,
        column: str = "audio",
        *,
        rate: int | None = None,
        mono: bool = True,
        offset: str | None = "auto",
        duration: str | None = "auto",
        end: str | None = None,
        root: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Decode a column of sound into float32 samples, whenever a row is read.

        A batch is padded with zeros, and has a mask such as `audio_mask`. It needs the `audio`
        extra.

        Args:
            column: A column of paths, of files' bytes, or in the form that `datasets` saves.
            rate: The sample rate to resample to. Without it all files must have one rate. About a
                thousand of them are checked now, and each is checked as it is read.
            mono: True averages the channels. False keeps them, as samples by channels.
            offset: The column with the start of each row's segment, in seconds. By default it is
                the column "offset", if there is one. None reads whole files.
            duration: The column with each segment's length, in seconds. By default it is the column
                "duration". With None, lengths come from the files' headers.
            end: The column with each segment's end, in place of `duration`.
            root: The folder where relative paths begin. By default they begin beside the table.

        Example:
            >>> clips = ph.read("train.csv").audio("path", rate=16_000)  # doctest: +SKIP
        """
        from packhorse.media.audio import AudioDecoder, audio_step
        from packhorse.media.segments import find_segment_columns

        self._check_place("audio(column)")
        rate = None if rate is None else checks.whole("rate", rate, most=2**22)
        source, (column,) = self._pipeline.source, self._check_columns([column])
        if column in source.info.about.rates:
            raise PipelineError(
                f"Column {show(column)} is decoded already. Pass rate= where it is read."
            )
        segments = find_segment_columns(source, column, offset, duration, end)
        probe = AudioDecoder(
            (column,),
            root_folder(root),
            1,
            True,
            bool(mono),
            remote=self._remote,
            segments=segments,
        )
        return self._derive(audio_step(source, probe, rate))

    @property
    def _remote(self) -> Any:
        """What fetches the files of remote folders of media."""
        return self._pipeline.source.provenance.root.remote

    def _derive(self, step: Step) -> Self:
        return self._with(source=Derived(self._pipeline.source, step))


def root_folder(root: str | os.PathLike[str] | None) -> str | None:
    """Return a ``root=`` as a full path or a URL."""
    if root is None or (isinstance(root, str) and "://" in root):
        return root
    return os.path.abspath(checks.folder("root", root))
