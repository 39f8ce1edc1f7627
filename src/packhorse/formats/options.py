"""The options of ``ph.read``, and which formats take them."""

from dataclasses import dataclass, fields
from typing import Any

from packhorse.errors import PipelineError

_CELLS = ("header", "types", "missing", "decimal", "extra_rows")
_TAKES = {
    "text": ("text", "rows", "separator", "blank_lines", "encoding"),
    "jsonl": ("JSON Lines", "encoding"),
    "csv": ("CSV", "encoding", "delimiter", "quote", *_CELLS),
    "xlsx": ("a spreadsheet", "sheet", *_CELLS),
    "parquet": ("Parquet", "cache"),
    "tar": ("WebDataset tars", "cache"),
    "megatron": ("Megatron's files", "rows", "cache"),
    "bin": ("the files of nanoGPT and llm.c", "dtype", "eos", "eos_at", "cache"),
    "mds": ("MDS", "cache"),
    "datasets": ("a folder of datasets", "cache"),
    "arrow": ("Arrow",),
    "npy": ("NumPy files",),
    "images": ("images", "classes", "size", "mode", "fit", "page"),
    "audio": ("audio", "classes", "rate", "mono", "offset", "duration", "end"),
    "store": ("a store",),
}
"""For each format, its name in messages and the options that only some formats take."""
_IN_PLACE = "Only Parquet and other training tools' files are read in place; use ph.stream()."
_HINTS = {
    **{(format, "cache"): _IN_PLACE for format in _TAKES},
    **{("megatron", name): "Its .idx says that." for name in ("dtype", "eos", "eos_at")},
    ("text", "dtype"): 'If the file holds token ids, pass format="bin" too.',
    ("bin", "rows"): "The token that marks their documents is eos=.",
    ("csv", "separator"): "What stands between its values is delimiter=.",
    ("text", "delimiter"): 'To read a table, pass format="csv" too.',
}


@dataclass(frozen=True)
class Asked:
    """The options of ``ph.read``."""

    format: str | None = None
    columns: Any = None
    line_ends: str = "unify"
    max_row_bytes: int = 1_000_000_000
    verify: bool = False
    rows: str | None = None
    separator: str | None = None
    blank_lines: Any = None
    encoding: str | None = None
    delimiter: str | None = None
    quote: str | None = "auto"
    header: Any = "auto"
    types: Any = None
    missing: Any = None
    decimal: Any = None
    extra_rows: Any = None
    sheet: str | int | None = None
    classes: Any = None
    size: Any = None
    mode: Any = "RGB"
    fit: Any = "crop"
    page: int | None = None
    rate: int | None = None
    mono: bool = True
    offset: str | None = "auto"
    duration: str | None = "auto"
    end: str | None = None
    dtype: Any = None
    eos: int | None = None
    eos_at: str | None = None
    cache: bool | None = None
    max_block_bytes: int = 2_000_000_000
    storage_options: Any = None
    retries: int = 6
    timeout: float = 60.0
    disk_cache: int = 0
    split: str | None = None
    config: str | None = None
    revision: str | None = None

    @staticmethod
    def takes(format: str, option: str) -> bool:
        """Whether an option says how to read a format."""
        return option == "columns" or option in _TAKES[format][1:]

    def is_given(self, option: str) -> bool:
        """Whether an option has another value than its default."""
        value, default = getattr(self, option), getattr(Asked, option)
        return value is not default and not (isinstance(value, str) and value == default)

    def check_for(self, format: str, metadata: str | None = None) -> None:
        """Refuse an option that a format does not take, nor that of its ``metadata``."""
        what, *taken = _TAKES[format]
        taken += _TAKES[metadata][1:] if metadata else ()
        for field in fields(self):
            special = any(field.name in options[1:] for options in _TAKES.values())
            cached = field.name == "cache" and self.cache  # Anything can be cached.
            given = self.is_given(field.name) and not cached
            if special and given and field.name not in taken:
                hint = _HINTS.get((format, field.name), "Leave it out.")
                raise PipelineError(f"{field.name}= does not apply to {what}. {hint}")
