"""What is known of a dataset beside its rows, such as its tokenizer and its classes.

A store's manifest keeps these values, so the names of their fields are stored format.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from packhorse.errors import DataError

ORIGIN = FILE, LINE = "packhorse.file", "packhorse.line"
"""Two hidden columns that say where each row came from. They are no part of the fingerprint."""


@dataclass(frozen=True)
class Vocabulary:
    """What is known of the tokenizer behind a column of token ids."""

    size: int | None = None
    eos_id: int | None = None
    pad_id: int = 0
    """The padding token, else the end token, whether or not documents end with it, else 0."""
    name: str | None = None
    sample: str | None = None
    """A digest of some of its tokens, which tells two of one size apart."""
    splitting: str | None = None
    """A digest of the ids of some fixed texts, which tells two with the same tokens apart."""
    closing: tuple[int, ...] = ()
    """The ids that the tokenizer itself ends each document with, such as BERT's ``[SEP]``."""
    model: dict[str, Any] = field(default_factory=dict, hash=False)
    """What the ``config.json`` beside the tokenizer says of the architecture, under its own keys."""

    @property
    def identity(self) -> dict[str, Any]:
        """The facts that go into cache keys. The others are taken afresh from the tokenizer."""
        return {"size": self.size, "eos_id": self.eos_id, "pad_id": self.pad_id, "name": self.name}


class Vision(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a family of models takes images, which stand in its text as ``token``.

    ``tokens`` is their number for an image or a tile, or for LLaVA those beside its patches. ``patch``
    is the side of what makes one token. ``settings`` is the JSON of the image ``processor``.
    """

    family: str
    token: int
    tokens: int
    patch: int = 1
    processor: str = ""
    settings: str = ""
    size: tuple[int, int] | None = None

    @property
    def key(self) -> str:
        """The text that stands for it in cache keys. It is stored format."""
        return (
            f"Vision(family={self.family!r}, token={self.token!r}, tokens={self.tokens!r}, "
            f"patch={self.patch!r}, processor={self.processor!r}, settings={self.settings!r}, "
            f"size={self.size!r})"
        )


class Chat(msgspec.Struct, frozen=True, omit_defaults=True):
    """The rows are chats."""

    vision: Vision | None = None

    @property
    def key(self) -> str:
        """The text that stands for it in cache keys. It is stored format."""
        return f"Chat(vision={None if self.vision is None else self.vision.key})"


class DatasetMetadata(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a store says of its rows, beside the rows themselves."""

    source: str
    vocabulary: Vocabulary = Vocabulary()
    origin_unit: Literal["file", "line", "row"] = "file"
    base: str = ""
    """The folder that the names of the rows' files are relative to."""
    notes: tuple[str, ...] = ()
    """What the reader of the files has warned of."""
    classes: dict[str, list[str | int | float | bool]] = {}
    """For each column of class ids, the names."""
    rates: dict[str, int] = {}
    """For each column of sound, the samples in a second."""
    images: bool = False
    """Whether a column was decoded into images."""
    chat: Chat | None = None
    group: str | None = None
    """The column by which a split keeps rows together, unless it is told otherwise."""
    respelled: dict[str, tuple[str, bool]] = {}
    """For each column of text that was taken for numbers, a place where that lost a spelling, and
    whether it made one number of two."""

    def check_as_written(self, column: str, *, shown: bool = True) -> None:
        """Refuse such a column as names. Unless they are ``shown``, only merging them matters."""
        place, merges = self.respelled.get(column, ("", False))
        if place and (shown or merges):
            raise DataError(
                f"{place}, which is read as a number and so loses its spelling. As a name, it "
                "could change or merge with another. Read that column with types= as "
                '"string" to keep it as written, or as "int" or "float" if it holds numbers.'
            )

    def changed(self, **changes: Any) -> "DatasetMetadata":
        """A copy with other values."""
        return msgspec.structs.replace(self, **changes)

    def renamed(self, names: dict[str, str]) -> "DatasetMetadata":
        """The same of the columns that are the values of ``names``, under its keys."""
        return self.changed(
            group=next((new for new, old in names.items() if old == self.group), None),
            classes={new: self.classes[old] for new, old in names.items() if old in self.classes},
            rates={new: self.rates[old] for new, old in names.items() if old in self.rates},
            respelled={n: self.respelled[old] for n, old in names.items() if old in self.respelled},
        )
