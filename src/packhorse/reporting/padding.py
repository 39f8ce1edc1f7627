"""Five ways of batching the same rows under the same limit, and which of them to use."""

from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from packhorse.api.chain import LONGEST
from packhorse.api.dataset import Dataset, Stream
from packhorse.auditing.audited_columns import choose_columns
from packhorse.auditing.splits import Split, first_rows
from packhorse.collate.limits import image_counts
from packhorse.errors import DataError, PipelineError
from packhorse.loader.view import Loadable
from packhorse.messages import count, show
from packhorse.passes import row_passes
from packhorse.pipeline import Pipeline
from packhorse.plan.batchers import WINDOW, Packer
from packhorse.reporting import padding_drawing
from packhorse.reporting.padding_plans import Strategy, measure
from packhorse.sources.base import Source
from packhorse.sources.sampling import is_samples
from packhorse.sources.schema import ATTENTION, IMAGES, LABELS
from packhorse.sources.selected import Selected
from packhorse.sources.sequences import has_lengths, no_tokens, sequences_of
from packhorse.util import checks
from packhorse.util.arrays import TOKENS

_MOST_ROWS, _MOST_MADE = 16 * WINDOW, WINDOW
"""How many rows are planned: where their lengths are known, and where rows must be made for that."""
_LONGEST_DEFAULT = 8192
_LEAST_GAIN = 0.02
"""A strategy must win by so much of the ranks' time to be chosen over a simpler one."""
_SIMPLEST_FIRST = ("longest", "fixed", "buckets", "best", "greedy")
_PACKS = ("greedy", "best")

_Call: TypeAlias = tuple[str, int, dict[str, Any]]


@dataclass(frozen=True, repr=False)
class Padding:
    """A comparison of five ways of batching. `padding["buckets"]` is one of its `strategies`.

    Each strategy has these figures, for epoch 0 on all ranks together:

    - `waste` is the share of the room for tokens that is padding.
    - `steps` is `len(loader)`.
    - `balance` is the mean rank's tokens and padding over the busiest rank's, each summed over the
      steps. Ranks wait for the busiest. `image_balance` is the same for images, or None.
    - `useful` is `(1 - waste) * balance`, the share of the ranks' time that goes to real tokens.
    - `tokens`, `dropped_rows`, `truncated_rows` and `dropped_tokens` say what is kept and lost.
    - `code` is the line that makes its batches.

    Attributes:
        strategies: Those named `"longest"`, `"fixed"`, `"buckets"`, `"greedy"` and `"best"`.
        length: The most tokens in a row or a pack.
        batch_size: The rows or packs in a batch.
        world_size: The number of ranks.
        max_images: The most images in a pack, if the rows have images.
        rows: The rows in an epoch, or of a stream those that were read.
        sampled: What the figures are from, or None if that is every row.
    """

    strategies: tuple[Strategy, ...]
    length: int
    batch_size: int
    world_size: int
    max_images: int | None
    rows: int
    sampled: str | None

    @property
    def recommended(self) -> Strategy:
        """The strategy to use. Its ``reason`` says why."""
        return next(each for each in self.strategies if each.reason)

    @property
    def reason(self) -> str:
        """Why the recommended strategy is the one to use."""
        return self.recommended.reason or ""

    @property
    def code(self) -> str:
        """The line of code that makes the recommended batches of ``data``."""
        return self.recommended.code

    def __getitem__(self, name: str) -> Strategy:
        named = {each.name: each for each in self.strategies}
        checks.one_of("The strategy", name, named)
        return named[name]

    def html(self) -> str:
        """Return the picture as a fragment of HTML for a page of your own.

        It needs no script or network, fits a phone, and takes the page's text colour.
        """
        return padding_drawing.render_html(self)

    def figure(self) -> Any:
        """Return the picture as a Matplotlib `Figure`, which pyplot knows nothing of.

        It needs the extra `plot`, but no display.
        """
        return padding_drawing.draw_figure(self)

    def __str__(self) -> str:
        return padding_drawing.render_text(self)

    def __repr__(self) -> str:
        return f"<Padding: {self.recommended.title.lower()} is recommended>"

    def _repr_html_(self) -> str:
        return self.html()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def padding(
    data: Loadable,
    length: int | None = None,
    batch_size: int = 8,
    *,
    world_size: int = 8,
    seed: int = 0,
    labels: bool | str | None = None,
    packing: bool = True,
    overflow: Literal["truncate", "drop"] | None = None,
    max_images: int | None = None,
) -> Padding:
    """Compare padding to the longest, a fixed length, buckets, greedy packing and best packing.

    It runs the Loader's planner and reads no tokens, so the figures are those of the first epoch.

    Up to 1,048,576 rows are all planned. Past that, so many are drawn at random and the counts are
    scaled up. The limit is 65,536 for rows that have images, or whose lengths are known only by
    making them. Of a Stream, the first 65,536 rows are read and planned as a Dataset. The result's
    `sampled` and every picture say so.

    Args:
        data: Rows with `input_ids`. An order of their own is kept. Packs and batches are ignored,
            and the result's `code` is for the rows before them. A mixture of chats and plain
            documents is refused; compare its sources one at a time.
        length: The most tokens in a row or a pack. The default is the length of the data's packs,
            or else the power of two that holds the longest row, up to 8,192.
        batch_size: The rows or packs in a batch.
        world_size: The number of ranks.
        seed: The seed of the shuffle.
        labels: A column of classes, True for a language model, or False. By default it is guessed,
            from names such as `label` and `topic`. A column of classes rules packing out.
        packing: False for a model that lets a pack's documents see each other.
        overflow: One rule for longer rows in all five ways. By default padding cuts a document,
            packing splits it, and all drop a chat.
        max_images: The most images in a pack of chats. The default is one and a half times a pack's
            share, and enough for any one chat.

    Example:
        >>> import packhorse as ph
        >>> found = padding(ph.from_tokens([[7] * n for n in (1, 7, 2, 6)] * 8), 8, 2, world_size=2)
        >>> found["fixed"].waste, found["best"].waste, found.code
        (0.5, 0.0, 'data.shuffle(seed=0).pack(8).batch(2)')
    """
    if not isinstance(data, Loadable):
        raise PipelineError(
            f"Expected a Packhorse dataset, found {show(data)}. Begin with ph.read(), and "
            ".tokenize(tokenizer) or .chat(model)."
        )
    size = checks.whole("batch_size", batch_size, most=LONGEST)
    world_size = checks.whole("world_size", world_size, most=2**20)
    seed = checks.whole("seed", seed, least=0, most=2**64 - 1)
    checks.one_of("overflow", overflow, (None, "truncate", "drop"))
    given = data._pipeline
    rows, total, sampled = _rows_of(data, seed)
    source = rows._pipeline.source
    samples = is_samples(source)
    label = None if samples and not isinstance(labels, str) else _class_column(rows, given, labels)

    lengths = sequences_of(source).lengths(np.arange(len(source)))
    most = max_images
    if isinstance(given.batcher, Packer):
        length = given.batcher.length if length is None else length
        most = given.batcher.max_images if most is None else most
    if length is None:
        length = min(_LONGEST_DEFAULT, 1 << max(0, int(lengths.max()) - 1).bit_length())
    length = checks.whole("length", length, most=LONGEST)
    over = bool(sampled) or lengths.max() > length
    if samples and IMAGES in source.schema:
        images = image_counts(source, np.arange(len(source)))
        if most is None and images.any():
            # No sample is lost to it, and a pack has room for half as many again as its share.
            most = int(max(images.max(), np.ceil(1.5 * length * images.sum() / lengths.sum())))
        over = over or (most is not None and images.max() > checks.whole("max_images", most, 0))
    elif most is not None:
        raise PipelineError("max_images= is for chats with images, and these rows have none.")

    rule = overflow or ("drop" if samples else None)
    limit = {"overflow": rule} if rule and over else {}
    learn = {"labels": label or True} if label or not (samples or labels is False) else {}
    order = "" if given.order.shuffled else f".shuffle(seed={seed})"
    if label is not None and isinstance(data, Stream):
        # A stream must be told its classes. One that the sample lacks is refused when it comes.
        names = sorted({name for name in rows[label] if isinstance(name, str)})
        order = f".apply(ph.Classes({names!r}, {label!r}))" * bool(names) + order
    strategies = []
    for name, (title, calls) in _strategy_calls(length, size, limit, learn, most).items():
        batches = rows
        for operator, number, options in calls:  # Labels change no plan, and classes cost a pass.
            batches = getattr(batches, operator)(
                number, **{key: value for key, value in options.items() if key != "labels"}
            )
        code = "data" + order + "".join(map(_as_code, calls))
        found = measure(name, title, code, batches._pipeline, world_size)
        strategies.append(_scale_counts(found, total / len(rows)))
    if not any(each.tokens for each in strategies):
        raise DataError(
            f"No row has tokens that fit into {length:,}: the shortest has {lengths.min():,}, and "
            f"the longest {lengths.max():,}. Raise length=."
        )
    best = _recommend(strategies, label, bool(packing))
    chosen = tuple(best if each.name == best.name else each for each in strategies)
    return Padding(chosen, length, size, world_size, most, total, sampled)


def _rows_of(data: Loadable, seed: int) -> tuple[Dataset, int, str | None]:
    """Return the shuffled rows beneath any packs and batches, how many they stand for, and a caveat."""
    given, sampled = data._pipeline, None
    if given.windows is not None:
        raise PipelineError("Windows have no padding. Pass the data as it is before .windows().")
    if isinstance(data, Stream):
        rows = Dataset(Pipeline(first_rows(data, _MOST_MADE)))
        first = "the first" if len(rows) == _MOST_MADE else "all"
        sampled = f"{first} {count(len(rows), 'row')} of the stream, planned as a Dataset's epoch"
    else:
        rows = Dataset(Pipeline(given.source, given.order))
    source, total = rows._pipeline.source, len(rows)
    if not total:
        raise DataError("The data has no rows, so there is nothing to compare.")
    if TOKENS not in source.schema:
        raise no_tokens(source)
    rows = rows if rows._pipeline.order.shuffled else rows.shuffle(seed)
    most = _MOST_ROWS if has_lengths(source) and IMAGES not in source.schema else _MOST_MADE
    if total > most:
        drawn = np.sort(rows._rows_at(np.arange(most)))
        rows = Dataset(Pipeline(Selected(source, drawn))).shuffle(seed)
        sampled = f"{most:,} random rows of {total:,}, with the counts scaled up to all"
    source = row_passes.with_lengths_and_images(rows._pipeline.source, None, None)
    _check_unpadded(source)
    return rows._with(source=source), total, sampled


def _check_unpadded(source: Source) -> None:
    if ATTENTION in source.schema:
        some = Dataset(Pipeline(source)).take(1000).select_columns([ATTENTION])[ATTENTION]
        if not all(map(np.all, some)):
            raise DataError(
                f'The rows are padded already: their "{ATTENTION}" has zeros. Tokenize them without '
                "padding."
            )


def _class_column(rows: Dataset, given: Pipeline, labels: bool | str | None) -> str | None:
    """Return the column of classes, if that is what is learned."""
    if labels is None:
        labels = True if given.packed else given.collator.labels or None
    if isinstance(labels, str):
        checks.has_column(labels, rows.column_names)
        return labels
    if labels is not None:
        checks.one_of("labels, if not a column,", labels, (True, False))
        return None
    if LABELS in rows.column_names:
        return LABELS
    return choose_columns(Split("data", rows, _MOST_MADE), None, None, None).label


def _strategy_calls(
    length: int, size: int, limit: dict[str, Any], learn: dict[str, Any], images: int | None
) -> dict[str, tuple[str, list[_Call]]]:
    """Return each strategy's title and calls. They are both run and printed, so the two agree."""
    padded = {"max_length": length, **limit, **learn}
    packed = limit if images is None else {"max_images": images, **limit}
    batch: _Call = ("batch", size, {})
    return {
        "longest": ("Padding to the longest", [("batch", size, padded)]),
        "fixed": ("A fixed length", [("batch", size, {"pad_to": "max_length", **padded})]),
        "buckets": ("Buckets", [("bucket", size, padded)]),
        "greedy": ("Greedy packing", [("pack", length, {"method": "greedy", **packed}), batch]),
        "best": ("Best packing", [("pack", length, packed), batch]),
    }


def _as_code(call: _Call) -> str:
    def literal(value: object) -> str:
        plain = isinstance(value, str) and not {"'", '"'} & set(value)
        return f'"{repr(value)[1:-1]}"' if plain else repr(value)

    operator, number, options = call
    arguments = [str(number), *(f"{key}={literal(value)}" for key, value in options.items())]
    return f".{operator}({', '.join(arguments)})"


def _scale_counts(found: Strategy, by: float) -> Strategy:
    names = ("steps", "tokens", "dropped_rows", "truncated_rows", "dropped_tokens")
    counts: dict[str, Any] = {name: round(getattr(found, name) * by) for name in names}
    return replace(found, **counts)


def _recommend(strategies: list[Strategy], label: str | None, packing: bool) -> Strategy:
    """Choose the strategy to use, and give it its ``reason``.

    Of those that suit the model and lose least, it is the simplest that is about as fast as any.
    """
    named = {each.name: each for each in strategies}
    suited = [named[n] for n in _SIMPLEST_FIRST if n not in _PACKS or (packing and label is None)]
    least = min(each.dropped_tokens for each in suited)
    whole = [each for each in suited if each.dropped_tokens == least]
    top = max(each.useful for each in whole)
    best, plain = next(each for each in whole if each.useful >= top - _LEAST_GAIN), named["longest"]

    sentences = [f"{best.useful:.0%} of the ranks' time goes to real tokens"]
    if best is plain:
        sentences[0] += ", and nothing that suits the data does much better."
    else:
        sentences[0] += f", against {plain.useful:.0%} with padding to the longest."
    if plain.dropped_tokens > least:
        sentences.append(
            f"It keeps {count(plain.dropped_tokens - least, 'token')} that padding loses."
        )
    if label is not None:
        sentences.append(
            f"Packing is ruled out: {show(label)} looks like the label, and a pack has no place for "
            "one class a document. For a language model, pass labels=True."
        )
    elif not packing:
        sentences.append("Packing is ruled out, as the model lets documents see each other.")
    elif best.name in _PACKS:
        sentences.append(
            "The model must keep a pack's documents apart, as Llama does and BLOOM, MPT and Mamba "
            "do not; for those, pass packing=False."
        )
    elif (more := named["best"].dropped_tokens - least) > 0:
        sentences.append(f"Packing is ruled out, as it loses {more:,} more of the tokens.")
    if least:
        sentences.append(
            f"It still loses {count(least, 'token')} to the limit; raise that to keep them."
        )
    return replace(best, reason=" ".join(sentences))
