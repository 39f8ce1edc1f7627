"""What is known of a dataset beside its rows, such as its tokenizer and its classes.

A store's manifest keeps these values, so the names of their fields are stored format.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from packhorse.errors import DataError
from packhorse.util.arrays import TOKENS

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


class TokenColumn(msgspec.Struct, frozen=True, omit_defaults=True):
    """What ``tokenize`` has put into a column, other than single texts into ``input_ids``."""

    kind: Literal["text", "pair", "target", "tags"]
    vocabulary: Vocabulary
    max_length: int | None = None
    classes: tuple[str | int | float | bool, ...] = ()
    """The names of the tags, in the order of their ids."""

    @property
    def identity(self) -> list[Any]:
        """The facts that go into cache keys."""
        return [self.kind, self.vocabulary.identity, self.max_length, self.classes]


class Vision(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a family of models takes images, each of which stands in the text as the id ``token``.

    ``tokens`` is the number of those for an image or a tile, or for LLaVA the number beside its
    patches. ``patch`` is the side of the square that makes one token. ``settings`` is the JSON of the
    image ``processor``.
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
        """The settings as text for cache keys. It is stored format."""
        return (
            f"Vision(family={self.family!r}, token={self.token!r}, tokens={self.tokens!r}, "
            f"patch={self.patch!r}, processor={self.processor!r}, settings={self.settings!r}, "
            f"size={self.size!r})"
        )


class Chat(msgspec.Struct, frozen=True, omit_defaults=True):
    """The mark of a dataset whose rows are chats, with how their model takes images if it does."""

    vision: Vision | None = None
    generation: bool = False
    """Whether the rows are prompts, which a model is to answer."""
    weights: bool = False
    """Whether their column ``weights`` has a value for each token."""

    @property
    def key(self) -> str:
        """The settings as text for cache keys. It is stored format."""
        more = ", generation=True" * self.generation + ", weights=True" * self.weights
        return f"Chat(vision={None if self.vision is None else self.vision.key}{more})"


class Speech(msgspec.Struct, frozen=True, omit_defaults=True):
    """The mark of a dataset whose ``column`` is the input of a speech model, for sound at ``rate``."""

    column: str
    rate: int
    mask: bool = False
    """Whether the model takes an ``attention_mask``."""
    fill: float = 0.0
    """The value that pads samples."""
    width: int = 0
    """How many samples every clip is padded to, or 0 if to the longest of its batch."""


class DatasetMetadata(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a store says of its rows, beside the rows themselves."""

    source: str
    """The name of the data in messages and progress lines."""
    vocabulary: Vocabulary = Vocabulary()
    origin_unit: Literal["file", "line", "row"] = "file"
    base: str = ""
    """The folder that the names of the rows' files are relative to."""
    notes: tuple[str, ...] = ()
    """The warnings that were given when the files were read."""
    classes: dict[str, list[str | int | float | bool]] = {}
    """The names of the classes, for each column of class ids."""
    rates: dict[str, int] = {}
    """The samples in a second, for each column of sound."""
    images: bool = False
    """Whether a column was decoded into images."""
    chat: Chat | None = None
    tokenized: dict[str, TokenColumn] = {}
    group: str | None = None
    """The column by which a split keeps rows together, unless it is told otherwise."""
    respelled: dict[str, tuple[str, bool]] = {}
    """The columns of text that were read as numbers and so lost a spelling, such as "007".

    Each has a place where that happened, and whether two spellings became one number.
    """
    never_masked: tuple[int, ...] = ()
    """If the labels are those of a masked language model, the special ids, which are never labels."""
    boxes: dict[str, tuple[str, ...]] = {}
    """For each column of boxes, the columns that have one value for each box, such as its class."""
    boxes_on: dict[str, str] = {}
    """For each column of boxes, the column of the images that they lie on."""
    category_ids: tuple[int | str | None, ...] = ()
    """For each class of a COCO file, the id that the file has for it."""
    normalized: tuple[str, ...] = ()
    """The columns of images that ``normalize`` has made arrays of, channels by height by width."""
    speech: Speech | None = None
    origin_units: tuple[tuple[int, str], ...] = ()
    """If ``origin_unit`` is not that of all files, the first file of each run with its unit."""
    folders: dict[str, str | None] = {}
    """For each joined column of text, the folder where its paths begin, or None if rows differ."""
    private_files: bool = False
    """Whether the rows' files lie beside DICOM files, and so may be named after patients."""

    def check_as_written(self, column: str, *, shown: bool = True) -> None:
        """Refuse to use a column's values as names if reading them as numbers lost a spelling.

        Unless the names are ``shown`` to the user, it matters only that two became one.
        """
        place, merges = self.respelled.get(column, ("", False))
        if place and (shown or merges):
            raise DataError(
                f"{place}, which is read as a number and so loses its spelling. As a name, it "
                "could change or merge with another. Read that column with types= as "
                '"string" to keep it as written, or as "int" or "float" if it holds numbers.'
            )

    def changed(self, **changes: Any) -> "DatasetMetadata":
        """Return a copy with other values for some fields."""
        return msgspec.structs.replace(self, **changes)

    def renamed(self, names: dict[str, str]) -> "DatasetMetadata":
        """Return the metadata after columns are chosen and renamed. ``names`` maps new to old."""
        made = {new: self.tokenized[old] for new, old in names.items() if old in self.tokenized}
        return self.changed(
            vocabulary=made[TOKENS].vocabulary if TOKENS in made else self.vocabulary,
            tokenized=made,
            never_masked=self.never_masked if "labels" in names.values() else (),
            group=next((new for new, old in names.items() if old == self.group), None),
            classes={new: self.classes[old] for new, old in names.items() if old in self.classes},
            rates={new: self.rates[old] for new, old in names.items() if old in self.rates},
            folders={new: self.folders[old] for new, old in names.items() if old in self.folders},
            respelled={n: self.respelled[old] for n, old in names.items() if old in self.respelled},
            normalized=tuple(new for new, old in names.items() if old in self.normalized),
            boxes={
                new: tuple(each for each, was in names.items() if was in self.boxes[old])
                for new, old in names.items()
                if old in self.boxes
            },
            boxes_on={
                new: next((each for each, was in names.items() if was == self.boxes_on[old]), "")
                for new, old in names.items()
                if old in self.boxes_on
            },
        )
