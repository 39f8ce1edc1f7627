"""The functions that begin a pipeline: ``read``, ``stream`` and the ``from_`` family."""

import os
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from packhorse.api.dataset import Dataset, Stream
from packhorse.api.detection import DRAWN_ON
from packhorse.api.images import Fit, Mode, Size
from packhorse.errors import PipelineError
from packhorse.fitted.classes import Classes, with_ids
from packhorse.fitted.numbering import Numbering, ids_unchecked, unfitted
from packhorse.messages import show
from packhorse.pipeline import Pipeline
from packhorse.sources.base import Source
from packhorse.sources.boxes import ORIGINAL_SIZE
from packhorse.sources.schema import LABELS
from packhorse.util import checks

if TYPE_CHECKING:
    from packhorse.formats.options import FoundData

_SHARDS = 256
_SAME_CLASSES = "Read both with the same classes=, which is a list of names, or train.classes."

PathLike = str | os.PathLike[str]
Markers = str | float | Iterable[str | float]


def read(
    paths: PathLike | Iterable[PathLike] | Mapping[str, PathLike | Iterable[PathLike]],
    *,
    format: str | None = None,
    columns: str | Iterable[str] | None = None,
    rows: Literal["file", "line", "paragraph", "document", "sequence"] | None = None,
    separator: str | None = None,
    blank_lines: Literal["drop", "keep"] | None = None,
    encoding: str | None = None,
    line_ends: Literal["unify", "keep"] = "unify",
    max_row_bytes: int = 1_000_000_000,
    verify: bool = False,
    delimiter: str | None = None,
    quote: str | None = "auto",
    header: Literal["auto"] | bool | int | Iterable[int] | Iterable[str] | None = "auto",
    types: str | type | Mapping[str, str | type] | None = None,
    missing: Markers | Mapping[str, Markers] | None = None,
    decimal: Literal[".", ","] | None = None,
    extra_rows: Literal["drop", "keep"] | None = None,
    sheet: str | int | None = None,
    classes: Iterable[str] | None = None,
    size: Size | None = None,
    mode: Mode = "RGB",
    fit: Fit = "crop",
    page: int | None = None,
    labels: str | Iterable[str] | None = None,
    ignore: int | None = None,
    unpaired: Literal["error", "drop"] = "error",
    drawn_on: Literal["upright", "stored"] | None = None,
    root: PathLike | None = None,
    crowds: Literal["drop", "keep"] = "drop",
    long_lines: Literal["polygon", "pose"] | None = None,
    rate: int | None = None,
    mono: bool = True,
    offset: str | None = "auto",
    duration: str | None = "auto",
    end: str | None = None,
    dtype: Any = None,
    eos: int | None = None,
    eos_at: Literal["start", "end"] | None = None,
    cache: bool | None = None,
    max_block_bytes: int = 2_000_000_000,
    storage_options: Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None = None,
    retries: int = 6,
    timeout: float = 60.0,
    disk_cache: int = 0,
    split: str | None = None,
    config: str | None = None,
    revision: str | None = None,
    **format_options: Any,
) -> Dataset:
    """Open a file, a folder, a pattern or a list of them; or a store that was saved.

    The format comes from the files' names unless ``format`` gives it. Text has the column ``text``
    and one row a file, unless ``rows`` or ``separator`` cuts it finer. ``verify`` checks every byte
    of a store, however large.

    A table's dialect, header and types are found unless the options from ``delimiter`` to ``sheet``
    give them. Folders of images or sound have a ``label`` from each file's folder, numbered by
    ``classes``, and take the options of ``Dataset.images`` or ``Dataset.audio``. If they hold a
    ``metadata.jsonl``, ``.csv`` or ``.parquet``, that gives their rows and columns instead. With
    ``"file"`` among the ``columns``, each row has its file's name.

    A dict such as ``{"image": "images/", "mask": "masks/"}`` pairs files by their names. ``labels``
    are its columns of masks, whose padded borders get the id ``ignore``. A file with no partner is
    refused, unless ``unpaired="drop"``. Where EXIF turns an image, ``drawn_on`` says which form of it
    the mask or the boxes are for.

    ``format="coco"`` and ``"yolo"`` give each ``image`` with its ``boxes`` and their ``labels``. The
    images are found at ``root``, if not in the usual places. COCO's ``crowds`` are dropped unless they
    are kept, and ``long_lines`` says what YOLO's lines hold that have more than a box.

    The files of Megatron, nanoGPT, llm.c, ``save_to_disk``, MDS and WebDataset are read in place,
    unless ``cache=True``; with ``cache=False``, Parquet is too. A ``.bin`` with no header needs its
    ``dtype``. The token ``eos`` marks its documents, at their start or their end as ``eos_at`` says.

    The options from ``storage_options`` to ``disk_cache`` are for URLs, and the last two for datasets
    on the Hub. Data that holds several splits, such as ``train.csv`` and ``test.csv``, needs ``split``.
    """
    arguments = dict(locals())
    from packhorse.api.paired import read_paired
    from packhorse.formats.options import ReadOptions
    from packhorse.formats.resolve import find_paths

    del arguments["paths"], arguments["format_options"]
    # A format in the registry may declare options that are not spelled out above.
    for name in format_options:
        if name not in ReadOptions.names():
            raise TypeError(f"read() got an unexpected keyword argument {name!r}")
    options = ReadOptions.of(arguments | format_options)
    if isinstance(paths, Mapping):
        return read_paired(paths, options)
    return _dataset(find_paths(paths, options))


def _dataset(found: "FoundData") -> Dataset:
    """Open the data that was found. Media are labelled, and decoded by their format's operator."""
    from packhorse.formats.resolve import open_media, source_of

    if found.format.boxes is not None:
        return _with_boxes(found, found.format.boxes)
    if (media := found.format.media) is None:
        return Dataset(Pipeline(source_of(found)))
    source, encoded, folder = open_media(found, media)
    options = found.options.for_format(found.format)
    classes = options.pop("classes", None)
    if folder is not None:
        source = _with_class_ids(source, found.classes)
    elif classes is not None:
        source = Classes(classes)._applied(source)
    data = Dataset(Pipeline(source))
    for name in encoded:
        if name in (found.columns or encoded):
            data = getattr(data, media.operator)(name, root=folder, **options)
    # The columns of a metadata file are chosen last, since decoding may need the others.
    return (
        data.select_columns(found.columns) if folder is None and found.columns is not None else data
    )


def _with_boxes(found: "FoundData", reader: str) -> Dataset:
    """Open annotations of boxes, and decode their images."""
    from packhorse.media.box_steps import PlaceBoxes
    from packhorse.media.images import ImageDecoder

    options = found.options.for_format(found.format)
    looks = {name: options.pop(name) for name in ("size", "mode", "fit")}
    checks.one_of("drawn_on", drawn_on := found.options.drawn_on, DRAWN_ON)
    chosen = None if found.classes is None else Classes(found.classes).names
    root = None if options["root"] is None else os.fspath(checks.folder("root", options["root"]))
    source = pkgutil.resolve_name(reader)(found, **options | {"classes": chosen, "root": root})
    names = source.info.about.classes[LABELS]
    numbering = replace(Numbering.of(source, LABELS, names, False), family=None)
    if chosen is not None:
        unfitted.choose(numbering)
    elif not ids_unchecked.get():
        unfitted.admit(numbering, source, _SAME_CLASSES)
    decoder = ImageDecoder(("image",), source.folder, "RGB", None, "crop")
    values = tuple(name for name in (LABELS, "iscrowd") if name in source.schema)
    if ORIGINAL_SIZE in source.schema:
        step = PlaceBoxes(decoder, "boxes", values, "xyxy", drawn_on, ORIGINAL_SIZE, cleaned=True)
    else:  # YOLO's files state no size, and Ultralytics turns images upright.
        drawn_on = drawn_on or "upright"
        step = PlaceBoxes(decoder, "boxes", values, "relative_xyxy", drawn_on, cleaned=True)
    data = Dataset(Pipeline(source))._derive(step).images(root=source.folder, **looks)
    return data if found.columns is None else data.select_columns(found.columns)


def stream(paths: Any, *, fingerprint: str | int | None = None, **options: Any) -> Stream:
    """Return a Stream, which reads its data as it goes and writes nothing to disk.

    Args:
        paths: Files, folders, patterns or URLs, as for `ph.read`. It may also be anything that can
            be iterated, such as a torch `IterableDataset`.
        fingerprint: A name for this version of an iterable's data. A state of another is refused.
        **options: The options of `ph.read`.

    Example:
        >>> list(stream([{"x": 1}, {"x": 2}]).take(1))
        [{'x': 1}]
    """
    from packhorse.formats.foreign.mds import mds_in_blocks
    from packhorse.formats.options import ReadOptions
    from packhorse.formats.resolve import find_paths
    from packhorse.streams.files import FileShards
    from packhorse.streams.mds import MdsShards
    from packhorse.streams.shards import iterable_shards

    if isinstance(paths, Stream | Dataset):
        return paths if isinstance(paths, Stream) else paths.stream()
    several = paths if isinstance(paths, list | tuple | set | frozenset) else [paths]
    paired = isinstance(paths, Mapping)
    if not paired and not all(isinstance(path, str | os.PathLike) for path in several):
        if options:
            raise PipelineError(f"{next(iter(options))}= is for files. Leave it out.")
        return Stream._of(iterable_shards(paths, None if fingerprint is None else str(fingerprint)))
    known = [name for name in ReadOptions.names() if name != "cache"]
    for name in options:
        checks.one_of("An option of ph.stream()", name, known)
    if paired:
        data = read(paths, **options)
        return data.stream(min(len(data), _SHARDS))
    found = find_paths(paths, ReadOptions.of(options))
    if found.reader is None:  # Its rows can be read in any order, and are copied nowhere.
        data = _dataset(found)
        source = data._pipeline.source
        if (mds := mds_in_blocks(source)) is not None and len(mds):
            return Stream._of(MdsShards(mds))
        return data.stream(max(1, min(len(data), _SHARDS)))
    return Stream._of(FileShards(found.label, found.files, found.reader, found.columns))


def from_generator(
    function: Callable[..., Iterable[Any]],
    shards: int | Iterable[Any] | None = None,
    *,
    fingerprint: str | int | None = None,
) -> Stream:
    """Return a Stream of the rows that a function yields.

    The function must yield the same rows each time and on every rank, since the Loader gives each
    rank its share. The global random generators are seeded for it. Ranks of a process group whose
    generators begin with different rows are refused. A resume checks the list of shards, and a
    digest of the open ones' rows.

    The function runs in the trainer's process, so put heavy work in a `map`.

    Args:
        function: It is called as `function(shard)` for each shard, or without shards as
            `function()`.
        shards: A list of values, such as file names. A number stands for `range(shards)`.
        fingerprint: A name for this version of the data. A state of another is refused.

    Example:
        >>> list(from_generator(lambda shard: [{"x": shard}], shards=["a", "b"]))
        [{'x': 'a'}, {'x': 'b'}]
    """
    from packhorse.streams.shards import GeneratorShards

    if not callable(function):
        raise PipelineError(
            f"from_generator takes a function, found {show(function)}. Pass it without calling it."
        )
    if shards is not None:
        listed = isinstance(shards, Iterable) and not isinstance(shards, str | set | frozenset)
        shards = list(shards) if listed else range(checks.whole("shards, if not a list,", shards))  # type: ignore[arg-type]
        checks.whole("The number of shards", len(shards))
    return Stream._of(
        GeneratorShards(function, shards, None if fingerprint is None else str(fingerprint))
    )


def _with_class_ids(source: Source, classes: Any) -> Source:
    """Replace the names of the folders in the column ``label`` by class ids."""
    if "label" not in source.schema:
        if classes is not None:
            raise PipelineError(
                f"{source.info.label} has no folders of classes, so leave out classes=, or read the "
                "folder above it."
            )
        return source
    if classes is not None:
        return Classes(classes)._applied(source)
    return with_ids(source, source, "label", _SAME_CLASSES)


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
    """Return a Dataset of token ids that are in memory, in the column `input_ids`.

    Args:
        ids: One document, a list of documents, or the ids of all documents end to end. An array is
            not copied.
        offsets: Where the documents begin and end. Document `i` is
            `ids[offsets[i]:offsets[i + 1]]`.
        pad_id: The id that pads the batches.

    Example:
        >>> from_tokens([5, 6, 7], offsets=[0, 2, 3])[0]
        {'input_ids': array([5, 6])}
    """
    from packhorse.sources.memory import from_ids

    return Dataset(Pipeline(from_ids(ids, offsets, pad_id)))
