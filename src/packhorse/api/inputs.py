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
    """Open files as a Dataset, whose rows can be read in any order.

    Most formats are converted into the cache once. Input of up to 32 MB is converted now. Larger
    input is converted when its rows are first needed, so an error in it comes then. Bad input is
    refused with its file and line.

    Args:
        paths: A file, a folder, a pattern, a list of those, a URL, or a saved store. A dict such as
            `{"image": "images/", "mask": "masks/"}` pairs media files by their names.
        format: The format, where the files' names don't tell it. In a folder, it also chooses among
            the files.
        columns: The columns to read, in that order. For folders of images or sound, `"file"` adds
            each file's path below the folder.
        rows: What a row is. For text: `"file"` (the default), `"line"`, or `"paragraph"`, which
            ends at a blank line. For Megatron: `"document"` (the default) or `"sequence"`.
        separator: For text, what stands between documents, such as `"<|endoftext|>"`. It is left
            out, and the spaces around it stay.
        blank_lines: With `rows="line"`, `"keep"` makes rows of blank lines, so that the lines of
            two files stay side by side. `"drop"` leaves them out.
        encoding: The encoding of text and CSV files that have no byte-order mark. The default is
            UTF-8.
        line_ends: `"unify"` turns CRLF and CR into LF. `"keep"` leaves them.
        max_row_bytes: The largest row of text, JSON, CSV or a tar that is accepted.
        verify: Check every byte of a store, however large it is.
        delimiter: The character between a table's values. By default it is found from the first
            rows.
        quote: The character around a table's values, or None if quotes are ordinary text.
            Tab-separated text is read without quoting if its first rows need that.
        header: How many lines are above a table's header, or `[0, 1]` for a header of two rows. For
            a file without one, pass False or None, or a list of names. A list also names the fields
            of a CoNLL file.
        types: `"int"`, `"float"`, `"bool"` or `"string"`, for all columns of a table or as
            `{column: type}`. A cell that does not fit is an error.
        missing: What marks a missing value, in columns of text too: a list, or `{column: list}`. It
            replaces the usual markers.
        decimal: A table's decimal mark, `"."` or `","`. The other one then marks thousands.
        extra_rows: `"drop"` leaves out a table's rows of totals, units and notes. `"keep"` takes
            them for data. By default they are refused.
        sheet: A sheet's name, or its number from 0. It is needed if several sheets hold tables.
        classes: The names of the classes of folders, COCO or YOLO, in the order of their ids. Pass
            `train.classes` to give another split the same ids.
        size: The size of images, as for `Dataset.images`.
        mode: The mode of images, as for `Dataset.images`. It leaves the masks of `labels` alone.
        fit: How images are brought to `size`, as for `Dataset.resize`.
        page: The page of a TIFF or the frame of an animation, as for `Dataset.images`.
        labels: For a dict of folders, the columns that hold masks of class ids.
        ignore: The id of the borders that `size` with `fit="pad"` adds to masks. The default is 0.
        unpaired: For a dict of folders, `"drop"` leaves out the files that have no partner, and
            counts them in `counts`.
        drawn_on: Whether masks and boxes were drawn on the `"upright"` image or on the `"stored"`
            one, where an EXIF tag makes those differ.
        root: The folder of COCO's images, or what replaces the `path` in YOLO's YAML file.
        crowds: `"keep"` keeps COCO's boxes of crowds, and adds the column `iscrowd`.
        long_lines: What YOLO's lines hold that have more than a box: `"polygon"` or `"pose"`.
        rate: The sample rate to which sound is resampled, as for `Dataset.audio`.
        mono: Whether the channels of sound are averaged.
        offset: The column with the start of each row's segment of sound, as for `Dataset.audio`.
        duration: The column with the length of each segment.
        end: The column with the end of each segment.
        dtype: The type of the ids in a `.bin` file that has no header, such as nanoGPT's.
        eos: The id that marks the documents in `.bin` files, and that pads batches. Without it a
            row is a whole file, which is all that `windows` needs.
        eos_at: Whether `eos` stands at the `"start"` or the `"end"` of a document. The default is
            the start for files that have a header or begin with that id, and else the end.
        cache: False reads Parquet in place. True copies the files of Megatron, nanoGPT, llm.c,
            `save_to_disk`, MDS and WebDataset into the cache, instead of reading them in place.
        max_block_bytes: The largest block that is accepted, once decoded: a row group of Parquet in
            place, a shard of MDS, or a block of a store at a URL.
        storage_options: fsspec's options for a URL, or a function that returns them. The function
            is called again when a request is refused, so it can renew a token.
        retries: How often a request is tried again if it stalls, is cut short or gets a server
            error. The wait doubles from a quarter of a second, and any `Retry-After` is added.
        timeout: The seconds after which a request that gets nothing has stalled. A slow, steady
            transfer is no stall, except on `gs://`, where this limits a whole request of up to 8
            MB.
        disk_cache: How many fetched bytes to keep in the cache folder, for all the processes of a
            machine. Only its own files are removed, the longest unused first.
        split: The split of a folder, a saved DatasetDict or a dataset on the Hub. Data with several
            splits needs it. `"all"` reads all the files of a folder as one dataset.
        config: The config of a dataset on the Hub.
        revision: The branch, tag or commit of a dataset on the Hub.
        **format_options: Further options of one format, such as `window` for DICOM images.

    Example:
        >>> orders = read("orders.csv", types={"zip": "string"})  # doctest: +SKIP
        >>> lines = read("corpus/**/*.txt", rows="line")  # doctest: +SKIP
    """
    arguments = dict(locals())
    from packhorse.formats.options import ReadOptions
    from packhorse.formats.resolve import find_paths

    del arguments["paths"], arguments["format_options"]
    # A format in the registry may declare options that are not spelled out above.
    for name in format_options:
        if name not in ReadOptions.names():
            raise TypeError(f"read() got an unexpected keyword argument {name!r}")
    options = ReadOptions.of(arguments | format_options)
    if isinstance(paths, Mapping):
        from packhorse.api.paired import read_paired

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
    """Make a Dataset of columns that are in memory.

    Arrays and tensors keep their type and are not copied. Nor are a table's columns that are in one
    piece. Do not change them while they are in use. Columns in many pieces are joined, in the cache
    if they have over 256 MB.

    Args:
        columns: A dict of arrays, tensors or lists; or a table of pandas, Polars, Arrow or
            `datasets`.

    Example:
        >>> from_dict({"x": [0.5, 1.5], "name": ["a", "b"]})[1]
        {'x': 1.5, 'name': 'b'}
    """
    from packhorse.sources.memory import from_columns

    return Dataset(Pipeline(from_columns(columns)))


def from_dataset(dataset: Any, *, fingerprint: str | int | None = None) -> Dataset:
    """Make a Dataset of anything with `__len__` and `__getitem__`, such as a torch Dataset.

    Rows may be dicts, tuples, dataclasses or arrays, nested in any way, and a batch has the same
    form. `__getitems__` is used where there is one.

    Args:
        dataset: Your dataset.
        fingerprint: A name for this version of the data. A loader state of another version is then
            refused, and what is cached from the data is kept between runs.

    Example:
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
