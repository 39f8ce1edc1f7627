"""The report's section on how well the order mixes the rows, beside a full shuffle.

Batches of the real order are taken as row numbers. Their variety is the number of different classes,
files, blocks and tenths of the source that a batch holds.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from packhorse.auditing.splits import Split, evenly_spaced
from packhorse.display.markup import escape, table
from packhorse.loader.schedule import LoaderOptions
from packhorse.loader.streams.schedule import StreamSchedule
from packhorse.loader.tasks import RankPlace
from packhorse.messages import show
from packhorse.pipeline import Pipeline
from packhorse.plan.batchers import Batcher
from packhorse.plan.deal import Cursor
from packhorse.plan.order import Shuffle
from packhorse.reporting.elements import note, scrolling, sentence
from packhorse.reporting.parts import SplitPart
from packhorse.sources.base import Source, read_unplanned
from packhorse.sources.columns import plain_values
from packhorse.sources.operators import rebased
from packhorse.store.metadata import FILE
from packhorse.util.arrays import Array, Ints, offsets_of, runs

_DOTS = 2400
_TENTHS, _CLASSES = "tenths of the source", "classes"
_BATCHES, _ROWS, _WINDOWS = 300, 20_000, 6
_SECONDS = 5
_WIDTH, _HEIGHT = 600, 360
_POOR = 0.85
"""A batch with less than this share of a full shuffle's variety is remarked on."""


@dataclass(eq=False)
class _OrderSample:
    """Some batches of one order, and the dots of its picture.

    ``rows`` has the batches' rows end to end, and ``sizes`` how many each has. ``steps`` and
    ``places`` locate the dots, from 0 to 1. ``distinct`` has, for each kind of thing, how many of
    them a batch holds on average.
    """

    title: str
    rows: Ints
    sizes: Ints
    steps: Array
    places: Array
    distinct: dict[str, float] = field(default_factory=dict)

    def measure(self, name: str, values: Array) -> None:
        """Count the different values, of which each of the rows has one, in each batch."""
        codes = np.unique(values, return_inverse=True)[1]
        batches = np.repeat(np.arange(len(self.sizes)), self.sizes)
        self.distinct[name] = len(np.unique(batches * len(values) + codes)) / len(self.sizes)


def _sample_orders(
    part: SplitPart, label: str | None, batch_size: int
) -> tuple[list[_OrderSample], list[str]]:
    """Sample the pipeline's order in epoch 0, that of ``.shuffle()`` if it has none, and a full one.

    Notes on what the samples cover are returned with them.
    """
    pipeline = part.pipeline
    pipeline = pipeline if pipeline.size else replace(pipeline, size=batch_size)
    pipelines = {"As given": pipeline}
    if not pipeline.order.shuffled:
        pipelines = {"As given: not shuffled": pipeline}
        if part.streamed or pipeline.source.blocks.bounds is not None:
            pipelines["With .shuffle()"] = replace(pipeline, order=Shuffle())
    return (_of_stream if part.streamed else _of_dataset)(part, pipelines, label)


def _irregular_places(total: int, most: int) -> Ints:
    """Choose places at no fixed stride, which could fall in step with the blocks or the batches."""
    return np.sort(Shuffle(1).permutation(total, 0)(np.arange(min(total, most))))


def _sample_batches(title: str, rows: Ints, cuts: Ints, total: int, most: int) -> _OrderSample:
    """Take evenly spaced batches of those between the cuts, as many as have ``most`` rows."""
    sizes = np.diff(cuts)
    chosen = evenly_spaced(len(sizes), min(_BATCHES, max(3, int(most / sizes.mean()))))
    taken = np.concatenate([rows[cuts[at] : cuts[at + 1]] for at in chosen])
    dots = _irregular_places(len(rows), _DOTS)
    steps = (np.searchsorted(cuts, dots, "right") - 0.5) / len(sizes)
    return _OrderSample(title, taken, sizes[chosen], steps, (rows[dots] + 0.5) / total)


def _sample_plan(title: str, pipeline: Pipeline, most: int) -> _OrderSample | None:
    """Sample the batches of a Dataset from its plan, or return None if it has none."""
    epoch, size, total = pipeline.epoch(0), pipeline.size or 1, len(pipeline.source)
    draws = pipeline.ordering.length(total)
    if pipeline.batcher == Batcher():  # Any batch can be had without planning those before it.
        steps = -(-draws // size)
        starts = size * evenly_spaced(steps, min(_BATCHES, max(3, most // size)))
        sizes = np.minimum(size, draws - starts)
        positions = runs(starts, sizes)
        dots = _irregular_places(draws, _DOTS)
        places = (epoch.rows_at(dots) + 0.5) / total
        return _OrderSample(
            title, epoch.rows_at(positions), sizes, (dots // size + 0.5) / steps, places
        )
    rows, sizes_of = [], []
    for window in evenly_spaced(epoch.windows, _WINDOWS).tolist():
        plan = epoch.plan(window)[0]
        cuts = plan.spans_before(np.append(np.arange(0, len(plan), size), len(plan)))
        rows.append(plan.rows[: cuts[-1]])
        sizes_of.append(np.diff(cuts))
    sizes = np.concatenate(sizes_of)
    if not sizes.any():
        return None
    sample = _sample_batches(title, np.concatenate(rows), offsets_of(sizes[sizes > 0]), total, most)
    if epoch.windows > _WINDOWS:  # A window is then too narrow for its inner order to show.
        dots = _irregular_places(draws, _DOTS)
        sample.steps, sample.places = (dots + 0.5) / draws, (epoch.rows_at(dots) + 0.5) / total
    return sample


def _fully_shuffled(like: _OrderSample, total: int, given: bool) -> _OrderSample:
    """Return fully shuffled batches of the same sizes as another sample's.

    With no order ``given``, they are those that ``.shuffle()`` gives.
    """
    at = Shuffle(2 if given else 0).permutation(total, 0)
    dots, rows = _irregular_places(total, _DOTS), at(np.arange(len(like.rows)) % total)
    steps = like.steps if len(like.steps) == len(dots) else (dots + 0.5) / total
    return _OrderSample("A full shuffle", rows, like.sizes, steps, (at(dots) + 0.5) / total)


def _of_dataset(
    part: SplitPart, pipelines: dict[str, Pipeline], label: str | None
) -> tuple[list[_OrderSample], list[str]]:
    source = part.pipeline.source
    total, most = len(source), _ROWS
    if source.info.user_code and label is not None:  # Reading its class then makes the whole row.
        most = min(most, int(part.rate * _SECONDS / 4))
    planned = (_sample_plan(title, pipeline, most) for title, pipeline in pipelines.items())
    orders = [each for each in planned if each is not None]
    if not orders:
        return [], ["The epoch has no batches."]
    orders.append(_fully_shuffled(orders[0], total, part.pipeline.order.shuffled))
    rows, back = np.unique(np.concatenate([each.rows for each in orders]), return_inverse=True)
    kinds: dict[str, Array | None] = {_TENTHS: rows * 10 // total}
    if label is not None:
        # Of a dataset of tuples, only the Split has named the parts.
        named = part.split.source if part.split.chosen is None else Split("", part.data, 1).source
        kinds[_CLASSES] = _read_in_time(partial(_labels, named, label), rows)
    if len(source.provenance.file_names) > 1 and source.info.about.origin_unit != "file":
        kinds["files"] = _read_in_time(partial(_files, source), rows)
    if (opener := source.blocks.opener) is not None:
        kinds["scans"] = opener.blocks_of(source.provenance.numbers(rows))
    elif source.blocks.bounds is not None and len(source.blocks.bounds) > 2:
        kinds["blocks"] = np.searchsorted(source.blocks.bounds, rows, "right")
    ends = offsets_of(np.array([len(each.rows) for each in orders]))
    notes = [f"The numbers are means over {len(orders[0].sizes):,} batches, from all of the epoch."]
    for name, values in kinds.items():
        notes += [f"The rows' {name} took too long to read."] * (values is None)
        for at, each in enumerate(orders if values is not None else ()):
            each.measure(name, np.asarray(values)[back[ends[at] : ends[at + 1]]])
    return orders, notes


def _labels(source: Source, label: str, rows: Ints) -> Array:
    found = read_unplanned(source, rows, [label])
    return np.array(list(map(str, plain_values(found[label]))), object)


def _files(source: Source, rows: Ints) -> Array:
    origins = source.provenance.origins(rows)
    return np.zeros(len(rows)) if origins is None else np.asarray(origins[FILE].fill_null(-1))


def _read_in_time(read: Callable[[Ints], Array], rows: Ints) -> Array | None:
    """Read a value for each row, or return None if that takes too long."""
    deadline, found = time.monotonic() + _SECONDS, []
    for start in range(0, len(rows), 64):
        if time.monotonic() > deadline:
            return None
        found.append(read(rows[start : start + 64]))
    return np.concatenate(found)


def _stream_batches(pipeline: Pipeline, label: str | None, most: int) -> Iterator[dict[str, Array]]:
    """Yield what is known of the rows of each batch of a stream, such as their files."""
    schedule = StreamSchedule.of(pipeline, LoaderOptions(), RankPlace(), lanes=1)
    deadline, seen, root, known = 0.0, 0, None, dict[str, Array]()
    with closing(schedule.tasks(Cursor(0))) as tasks:
        for task in tasks:
            deadline = deadline or time.monotonic() + _SECONDS
            assert task.window_rows is not None
            if task.window_rows is not root:
                root, trail = task.window_rows, task.window_rows.row_origins
                known = {
                    "numbers": trail.numbers,
                    "files": np.array(trail.names, object)[trail.files],
                }
                known |= {} if trail.sources is None else {"sources": trail.sources}
            rows = task.plan.rows
            if len(rows):
                batch = {name: values[rows] for name, values in known.items()}
                if label is not None:
                    batch[_CLASSES] = _labels(rebased(pipeline.source, root), label, rows)
                yield batch
            seen += len(rows)
            if seen >= most or time.monotonic() > deadline:
                return


def _of_stream(
    part: SplitPart, pipelines: dict[str, Pipeline], label: str | None
) -> tuple[list[_OrderSample], list[str]]:
    most = len(part.split) if part.sampled else 2**62
    orders, counts = list[_OrderSample](), []
    for title, pipeline in pipelines.items():
        if not (batches := list(_stream_batches(pipeline, label, most))):
            return [], ["The epoch has no batches."]
        known = {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}
        cuts = offsets_of(np.array([len(each["numbers"]) for each in batches]))
        sources = np.unique(known.get("sources", np.zeros(cuts[-1])), return_inverse=True)[1]
        keys = np.stack([sources, known.pop("numbers")], axis=1)
        _, firsts, rows = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        known = {name: values[firsts] for name, values in known.items()}
        known = {_TENTHS: np.arange(len(firsts)) * 10 // len(firsts)} | {
            name: values for name, values in known.items() if 1 < len(set(values)) < len(values)
        }
        fresh = [_sample_batches(title, rows.ravel(), cuts, len(firsts), _ROWS)]
        if len(orders) + 1 == len(pipelines):
            fresh.append(_fully_shuffled(fresh[0], len(firsts), True))
        for each in fresh:
            for name, values in known.items():
                each.measure(name, values[each.rows])
        orders += fresh
        counts.append(int(cuts[-1]))
    if not part.sampled and min(counts) >= len(part.split):
        return orders, [f"The numbers are means over {len(orders[0].sizes):,} batches."]
    return orders, [
        f"Only the first {min(counts):,} rows of the stream were read. Places and tenths are among "
        "those, and the full shuffle is of those alone, so a whole epoch may mix less than this shows."
    ]


def render_order(part: SplitPart, label: str | None, batch_size: int) -> str:
    """Render a picture of each order, and a table of how varied its batches are."""
    if not len(part.split):
        return note(f"{show(part.name)} has no rows.")
    try:
        orders, notes = _sample_orders(part, label, batch_size)
    except Exception:
        if not part.split.unreadable:
            raise
        return note("The order is not drawn, as some rows can't be read. See the audit.")
    if not orders:
        return "".join(map(note, notes))
    names = dict.fromkeys(name for each in orders for name in each.distinct)
    lines = [[name, *(f"{each.distinct.get(name, 1):.1f}" for each in orders)] for name in names]
    lines.append(["rows", *(f"{each.sizes.mean():,.1f}" for each in orders)])
    numbers = table(["In a batch", *(each.title for each in orders)], lines)
    caption = (
        f"Each dot is a row of {show(part.name)} in epoch 0 on one rank: across, the step in which it "
        "comes; upwards, its place in the source. An even cloud is well mixed."
    )
    return (
        f"<p>{sentence(_verdict(part, orders))}</p>{note(caption)}"
        f'<div class="panels">{"".join(map(_scatter_plot, orders))}</div>'
        f"{scrolling(numbers, 'numbers')}{''.join(map(note, notes))}"
    )


def _verdict(part: SplitPart, orders: list[_OrderSample]) -> str:
    """Say how the given order compares with a full shuffle, and what would mix it more."""
    given, full = orders[0].distinct, orders[-1].distinct
    poor = [name for name in full if given.get(name, 1) < _POOR * full[name]]
    name = _CLASSES if _CLASSES in poor else poor[-1] if poor else None
    things = "of the source's ten equal parts" if name == _TENTHS else name
    gap = name and (
        f"On average a batch has rows from {given.get(name, 1):.1f} {things}, where a full shuffle "
        f"gives {full[name]:.1f}."
    )
    if not part.pipeline.order.shuffled:
        gives = "the second picture" if len(orders) > 2 else "a full shuffle"
        advice = f"To train on it, add .shuffle(seed), which gives {gives}."
        advice = "That is right for evaluation." if part.split.evaluated else advice
        return " ".join(filter(None, ["The data is not shuffled.", gap, advice]))
    if not gap:
        return "The batches are about as varied as those of a full shuffle."
    if part.streamed:
        return f"{gap} To mix more, raise buffer= and open_blocks= in .shuffle()."
    if part.pipeline.source.blocks.bounds is not None:
        return f"{gap} To mix more, raise open_blocks= in .shuffle(), which takes memory."
    return f"{gap} That comes of how its rows are drawn, or are grouped by length."


def _scatter_plot(order: _OrderSample) -> str:
    across, down = np.rint(order.steps * _WIDTH), np.rint((1 - order.places) * _HEIGHT)
    dots = "".join(f"M{x:.0f} {y:.0f}h0" for x, y in zip(across, down, strict=True))
    return (
        f'<figure><h3>{escape(order.title)}</h3><svg class="cloud" role="img" aria-label="The place '
        f'of each row in the source against its step" viewBox="-6 -6 {_WIDTH + 12} {_HEIGHT + 12}">'
        f'<path stroke-width="{4 if len(across) > 1000 else 6}" d="{dots}"/></svg>'
        '<div class="axis"><span>first step</span><span>last step</span></div></figure>'
    )
