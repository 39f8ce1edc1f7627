"""The formats that ``ph.read``, ``ph.stream`` and the command line know, with one entry for each.

An entry names its functions as ``"module:function"``, and they are imported at their first use. So
this module imports nothing, and a format's libraries are loaded only for files of that format.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Media:
    """The way that a folder becomes rows if each of its files is one value, such as an image."""

    column: str
    """The column that holds the files."""
    operator: str
    """The method of ``Dataset`` that decodes it, given the column, ``root`` and the options.

    The option ``classes`` is not passed on, as it names the classes of the folders.
    """
    stay_paths: str | None = None
    """A pattern for the names of the columns in a metadata file that are not to be decoded."""


@dataclass(frozen=True)
class FormatSpec:
    """One format's entry: how to recognise its files, which options they take, and what reads them.

    An entry has a ``reader``, ``in_place`` or both; or else ``media`` or ``boxes``.
    """

    name: str
    """The value of ``format=``."""
    title: str
    """What messages call it, as in "sheet= does not apply to JSON Lines"."""
    endings: str = ""
    """The endings of its files' names, in lower case with spaces between. Compression is not listed."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The options that only some formats take, with their defaults."""
    aliases: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Other values of ``format=``, each with the defaults that it changes."""
    hints: Mapping[str, str] = field(default_factory=dict)
    """For some options that it does not take, what to tell the user who passes them."""
    reader: str | None = None
    """The function that makes the ``Format`` which parses its files, for the cache and for streams.

    It takes a ``Decoding``, which has the ``encoding``, and the other options by name.
    """
    in_place: str | None = None
    """The function that opens its files where they are, given a ``FoundData`` and the options.

    If there is a ``reader`` too, it may return None to leave the files to that.
    """
    media: Media | None = None
    boxes: str | None = None
    """The function that reads annotations of boxes, given a ``FoundData`` and its own options."""
    partitioned: bool = False
    """Whether folders such as ``label=a/`` above its files are columns."""
    untyped: bool = False
    """Whether its values are written as plain text, so that a text may come back as a number."""
    needs_disk: bool = False
    """Whether URLs are refused."""


_CELLS = {"header": "auto", "types": None, "missing": None, "decimal": None, "extra_rows": None}
_BOXES = {
    "root": None,
    "classes": None,
    "size": None,
    "mode": "RGB",
    "fit": "crop",
}
_ENTRIES = (
    FormatSpec(
        "text",  # It has no endings, as whatever is not known to be otherwise is text.
        "text",
        options={"rows": None, "separator": None, "blank_lines": None, "encoding": None},
        hints={
            "dtype": 'If the file holds token ids, pass format="bin" too.',
            "delimiter": 'To read a table, pass format="csv" too.',
        },
        reader="packhorse.formats.text:make_reader",
        untyped=True,
    ),
    FormatSpec(
        "jsonl",
        "JSON Lines",
        ".jsonl .ndjson .jsonlines .json",
        options={"encoding": None},
        aliases={"json": {}},
        reader="packhorse.formats.jsonl:JsonLines",
        partitioned=True,
    ),
    FormatSpec(
        "csv",
        "CSV",
        ".csv .tsv .tab .psv",
        options={"encoding": None, "delimiter": None, "quote": "auto", **_CELLS},
        aliases={"tsv": {"delimiter": "\t"}},
        hints={"separator": "What stands between its values is delimiter=."},
        reader="packhorse.formats.tabular.readers:make_csv_reader",
        partitioned=True,
        untyped=True,
    ),
    FormatSpec(
        "conll",
        "CoNLL",
        ".conll .conllu .iob .iob2",
        options={"encoding": None, "header": "auto"},
        aliases={"conllu": {}},
        reader="packhorse.formats.conll:make_reader",
    ),
    FormatSpec(
        "xlsx",
        "a spreadsheet",
        ".xlsx .xlsm .xlsb .xls .ods",
        options={**_CELLS, "sheet": None},
        reader="packhorse.formats.tabular.readers:make_sheet_reader",
        untyped=True,
    ),
    FormatSpec(
        "parquet",
        "Parquet",
        ".parquet .parq .pq",
        reader="packhorse.formats.parquet:make_reader",
        in_place="packhorse.formats.parquet_in_place:open_parquet",
        partitioned=True,
    ),
    FormatSpec(
        "arrow",
        "Arrow",
        ".arrow .arrows .feather .ipc",
        reader="packhorse.formats.arrow:make_reader",
        partitioned=True,
    ),
    FormatSpec(
        "npy",
        "NumPy files",
        ".npy .npz",
        aliases={"npz": {}},
        reader="packhorse.formats.npy:make_reader",
    ),
    FormatSpec(
        "tar",
        "WebDataset tars",
        ".tar .tgz",
        aliases={"webdataset": {}},
        reader="packhorse.formats.tar:make_reader",
        in_place="packhorse.formats.foreign.tars:open_tars",
    ),
    FormatSpec(
        "bin",
        "the files of nanoGPT and llm.c",
        ".bin .idx",
        options={"dtype": None, "eos": None, "eos_at": None},
        aliases={"nanogpt": {}, "llm.c": {}},
        hints={"rows": "The token that marks their documents is eos=."},
        in_place="packhorse.formats.foreign.flat:open_flat",
        needs_disk=True,
    ),
    FormatSpec(
        "images",
        "images",
        ".jpg .jpeg .jfif .png .gif .webp .avif .bmp .tif .tiff .pbm .pgm .ppm .dcm .dicom",
        options={
            "classes": None,
            "size": None,
            "mode": "RGB",
            "fit": "crop",
            "page": None,
            "window": None,
        },
        # The folder's ``mode`` would make colours of the class ids in a mask.
        media=Media("image", "images", stay_paths="(?i)mask|label|seg|annotation|trimap"),
    ),
    FormatSpec(
        "audio",
        "audio",
        ".wav .flac .ogg .oga .opus .mp3 .aif .aiff .au",
        options={
            "classes": None,
            "rate": None,
            "mono": True,
            "offset": "auto",
            "duration": "auto",
            "end": None,
        },
        media=Media("audio", "audio"),
    ),
    FormatSpec(
        "coco",
        "COCO's annotations",
        options={**_BOXES, "crowds": "drop"},
        boxes="packhorse.formats.detection.coco:open_coco",
    ),
    FormatSpec(
        "yolo",
        "YOLO's annotations",
        options={**_BOXES, "long_lines": None},
        boxes="packhorse.formats.detection.yolo:open_yolo",
    ),
    # These are recognised by how their files lie together, in ``foreign.layouts``.
    FormatSpec(
        "megatron",
        "Megatron's files",
        options={"rows": None},
        hints=dict.fromkeys(("dtype", "eos", "eos_at"), "Its .idx says that."),
        in_place="packhorse.formats.foreign.megatron:open_megatron",
        needs_disk=True,
    ),
    FormatSpec("mds", "MDS", in_place="packhorse.formats.foreign.mds:open_mds"),
    FormatSpec(
        "datasets",
        "a folder of datasets",
        in_place="packhorse.formats.foreign.saved:open_saved",
        needs_disk=True,
    ),
)

STORE = FormatSpec("store", "a store")
"""Packhorse's own format. It is recognised by its manifest, and is no value of ``format=``."""

FORMATS = {spec.name: spec for spec in _ENTRIES}
ALIASES = {alias: spec.name for spec in _ENTRIES for alias in spec.aliases}
MEDIA = tuple(spec.name for spec in _ENTRIES if spec.media)
DEFAULTS = {name: value for spec in _ENTRIES for name, value in spec.options.items()}
"""Every format's options. Formats that share an option share its default."""
