"""``ph.concat``, which puts Datasets end to end."""

from collections.abc import Collection, Iterable, Mapping
from itertools import accumulate

from packhorse.api.dataset import Dataset
from packhorse.api.mix import merge_metadata
from packhorse.errors import PipelineError
from packhorse.messages import listing, printable, show
from packhorse.pipeline import Pipeline
from packhorse.scans.joined import join_scans
from packhorse.scans.pieces import axes_of_space
from packhorse.scans.reader import scan_source_of
from packhorse.sources.base import Source
from packhorse.sources.concatenated import Concatenated, as_one_selection, part_name
from packhorse.store.metadata import DatasetMetadata


def concat(datasets: Iterable[Dataset]) -> Dataset:
    """Put the rows of several Datasets one after another.

    Nothing is copied, and each row keeps its file and line. The result is not shuffled. The columns
    have the first dataset's order. Numbers get the wider type, so whole numbers beside floats
    become floats.

    The datasets are refused if they differ in their columns, classes, tokenizer, sample rate or
    mode of images. So are numbers beside text, and vectors of floats of different widths. Scaling
    is not compared, so normalize and standardize afterwards.

    Args:
        datasets: The datasets, in order.

    Example:
        >>> import packhorse as ph
        >>> concat([ph.from_dict({"x": [1, 2]}), ph.from_dict({"x": [2.5]})])["x"].tolist()
        [1.0, 2.0, 2.5]
    """
    listed = isinstance(datasets, Iterable) and not isinstance(datasets, Dataset | Mapping | str)
    given = list(datasets) if listed else []
    if not given or not all(isinstance(each, Dataset) for each in given):
        raise PipelineError(
            f"concat takes a list of Datasets, found {show(given or datasets)}. For files, pass a "
            "list to ph.read(); for streams, use ph.mix()."
        )
    for each in given:
        _check_rows_only(each)
    pipelines = [each._pipeline for each in given]
    first, sources = pipelines[0], [each._as_shown() for each in given]
    alike = all(p.split == first.split for p in pipelines) or all(p.held_out for p in pipelines)
    source = as_one_selection(sources)
    whole = first.whole if source is not None else None
    if source is None:
        source = _concatenated({part_name(at): each for at, each in enumerate(sources)})
    dropped = tuple(dict.fromkeys(table for each in pipelines for table in each.dropped))
    split = first.split if alike else None
    return Dataset(Pipeline(source, whole=whole, split=split, dropped=dropped))


def _check_rows_only(data: Dataset) -> None:
    pipeline = data._pipeline
    shaped = pipeline.windows is not None or pipeline.packed or pipeline.copies > 1
    # A subset of shuffled rows is fixed, and the shuffle has only chosen it.
    reordered = pipeline.order.shuffled and not getattr(pipeline.order, "prearranged", False)
    if shaped or reordered or pipeline.size is not None:
        raise PipelineError(
            "concat takes rows as they are before their order, shape and batches. Write "
            "ph.concat([a, b]).shuffle(seed).batch(size)."
        )


def _concatenated(parts: dict[str, Source]) -> Source:
    parts = {name: each for name, each in parts.items() if len(each)} or parts
    scans = [scan_source_of(each) is not None for each in parts.values()]
    if not all(scans) and any(axes_of_space(each) is not None for each in parts.values()):
        raise PipelineError(
            "Scans are concatenated with other whole scans, before they are cut. Write "
            "ph.concat([a, b]).slices(), or concatenate slices after their .cache()."
        )
    _check_columns(parts)
    if not all(scans):
        return Concatenated(parts, _metadata(parts))
    first = next(iter(parts.values()))
    return join_scans(parts, _metadata(parts)) if len(first) else first


def _check_columns(parts: dict[str, Source]) -> None:
    """Refuse other columns, and class ids that stand for other classes."""
    (first_name, first), *others = parts.items()
    for name, part in others:
        if odd := sorted(set(first.schema.names) ^ set(part.schema.names)):
            raise PipelineError(
                f"The datasets must have the same columns, and only one of {first_name} and {name} "
                f"has {listing(odd)}. Use .rename_columns(), .remove_columns() or .add_column()."
            )
        ours, theirs = first.info.about.classes, part.info.about.classes
        for column in first.schema.names:
            if ours.get(column) != theirs.get(column):
                kinds = [listing(each.get(column, ()), 10) or "no names" for each in (ours, theirs)]
                raise PipelineError(
                    f"Column {show(column)} has ids for {kinds[0]} in {first_name}, and for "
                    f"{kinds[1]} in {name}, so one id would stand for two classes. Read folders with "
                    "the same classes=, which lists all, or apply ph.Classes after ph.concat()."
                )


def _metadata(parts: dict[str, Source]) -> DatasetMetadata:
    abouts = {name: part.info.about for name, part in parts.items()}
    merged = merge_metadata(abouts, {name: [part] for name, part in parts.items()})
    each = list(abouts.values())
    for fact, what in (
        ("chat", "be chats of one kind, or none may be; ph.mix() takes chats beside documents"),
        ("never_masked", "have their tokens masked alike; put .mask_tokens() after ph.concat()"),
    ):
        if any(getattr(about, fact) != getattr(each[0], fact) for about in each):
            raise PipelineError(f"The datasets must all {what}.")
    labels = list(dict.fromkeys(about.source for about in each))
    # The classes are the same by now. Where files give them different ids, none is the right one.
    category_ids = {about.category_ids for about in each} - {()}
    bases = {about.base for about in each}
    units = [unit for unit in ("line", "row") if unit in {about.origin_unit for about in each}]
    return merged.changed(
        source=printable(" and ".join(labels[:2]) + " and more" * (len(labels) > 2)),
        base=bases.pop() if len(bases) == 1 else "",
        origin_unit=next(iter(units), "file"),
        origin_units=_units(parts.values()),
        group=next((about.group for about in each if about.group), None),
        respelled={name: fact for about in each for name, fact in about.respelled.items()},
        category_ids=category_ids.pop() if len(category_ids) == 1 else (),
    )


def _units(parts: Collection[Source]) -> tuple[tuple[int, str], ...]:
    """Say what a row is in each run of the parts' files, if that differs."""
    each = [part.info.about.origin_units or ((0, part.info.about.origin_unit),) for part in parts]
    if len({unit for runs in each for _, unit in runs}) == 1:
        return ()
    starts = accumulate((len(part.provenance.file_names) for part in parts), initial=0)
    return tuple(
        (start + file, unit)
        for start, runs in zip(starts, each, strict=False)
        for file, unit in runs
    )
