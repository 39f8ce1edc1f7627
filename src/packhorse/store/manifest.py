"""The manifest: what a store holds, and how to tell that it is whole.

Beside ``format``, ``version``, ``rows``, ``fingerprint`` and ``counts``, it has these fields:

- ``about`` has the tokenizer's ids and a digest of some of its tokens, class names, sample rates, how
  chats take images, the column that splits group by, the reader's warnings, and the folder that the
  source files' names are relative to.
- ``recipe`` is the cache key.
- ``trials`` has digests of a few rows of the user's code.
- ``columns`` gives each column the ``stem`` of its files.
- ``files`` gives each file its type, its length and its XXH3-128 checksums.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, TypeAlias

import msgspec

from packhorse import limits
from packhorse.errors import StoreError
from packhorse.messages import printable
from packhorse.store.metadata import ORIGIN, DatasetMetadata
from packhorse.util.hashing import digest

NAME = "manifest.json"
FORMAT = "packhorse-store"
VERSION = 1

HEADER_BYTES = 128
"""The size of the header of every ``.npy`` file in a store."""

SCHEMA, FILE_NAMES = "packhorse.schema", "packhorse.files"

Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Stem: TypeAlias = Annotated[str, msgspec.Meta(pattern=r"\A[a-z0-9_][a-z0-9_.\-]*\Z")]


class ManifestColumn(msgspec.Struct, frozen=True):
    """A column's entry in a manifest. The schema holds its exact type; ``type`` is for people."""

    name: str
    stem: Stem
    type: str


class ManifestFile(msgspec.Struct, frozen=True):
    """A flat array's entry in a manifest. Both digests are of the bytes after the header."""

    dtype: Annotated[str, msgspec.Meta(pattern=r"\A(\|[biu]1|<[iuf][248])\Z")]
    length: Count
    checksum: str
    sample: str

    @property
    def nbytes(self) -> int:
        """The size of the array's file without its header."""
        return self.length * int(self.dtype[2:])


class Manifest(msgspec.Struct, frozen=True, omit_defaults=True):
    """The contents of ``manifest.json``."""

    format: str
    version: int
    rows: Count
    fingerprint: str
    about: DatasetMetadata
    counts: dict[str, Count]
    recipe: dict[str, str] | None
    columns: list[ManifestColumn]
    files: dict[Stem, ManifestFile]
    trials: list[dict[str, str]] = []
    """Digests of a few of the rows that the user's code gave, by column, when it was built."""


class _ManifestHeader(msgspec.Struct):
    """The fields that a manifest of any version has, which are checked before the others."""

    format: str
    version: int


def header(file: ManifestFile) -> bytes:
    """Return the ``.npy`` header of a flat array."""
    fields = f"{{'descr': '{file.dtype}', 'fortran_order': False, 'shape': ({file.length},), }}"
    size = HEADER_BYTES - 10
    return b"\x93NUMPY\x01\x00" + size.to_bytes(2, "little") + f"{fields:{size - 1}}\n".encode()


def fingerprint_of(rows: int, columns: list[ManifestColumn], files: dict[str, ManifestFile]) -> str:
    """Hash a store's values alone: not where they came from, or the parts that they came in."""
    names = {column.stem: column.name for column in columns if column.name not in ORIGIN}
    contents: dict[str, dict[str, tuple[str, str]]] = {name: {} for name in names.values()}
    for name, file in files.items():
        stem, _, ending = name.partition(".")
        if stem in names:
            contents[names[stem]][ending] = (file.dtype, file.checksum)
    return digest(rows, contents)


def is_store(folder: Path) -> bool:
    """Return whether a folder is meant to be a store, even if it is a damaged one."""
    if (folder / f"{SCHEMA}.npy").is_file():
        return True
    try:
        with open(folder / NAME, "rb") as file:
            return FORMAT.encode() in file.read(100)
    except OSError:
        return False


def is_array_file(name: str) -> bool:
    """Return whether a file has a name that stores give to their flat arrays."""
    return name.endswith(
        (".valid.npy", ".offsets.npy", ".values.npy", f"{SCHEMA}.npy", f"{FILE_NAMES}.npy")
    )


def damaged(folder: Path | str, how: object) -> StoreError:
    """Return the error for a store that is not whole."""
    return StoreError(
        f"The store in {printable(folder)} is damaged: {printable(how)}. "
        "Remove the folder, then build or copy it again."
    )


def check_size(folder: Path | str, name: str, file: ManifestFile, size: int | None) -> None:
    """Refuse a file that is absent, or that does not have the size of its array."""
    if size is None:
        raise damaged(folder, f"{name} is missing or can't be read")
    if size != HEADER_BYTES + file.nbytes:
        raise damaged(
            folder, f"{name} has {size:,} bytes instead of {HEADER_BYTES + file.nbytes:,}"
        )


def check_sizes(folder: Path | str, manifest: Manifest, sizes: Mapping[str, int]) -> None:
    """Refuse a store unless each of its files is among ``sizes``, with the size of its array."""
    for stem, file in manifest.files.items():
        check_size(folder, f"{stem}.npy", file, sizes.get(f"{stem}.npy"))


def check_length(folder: Path | str, size: int) -> None:
    """Refuse a manifest that is too large to parse."""
    if size > (limit := limits.INDEX_BYTES).value:
        raise StoreError(f"{printable(folder)}: {NAME} may have at most {limit}. {limit.remedy}")


def read_manifest(folder: Path) -> Manifest:
    """Read and check the manifest of the store in a folder."""
    try:
        check_length(folder, (folder / NAME).stat().st_size)
        return parse_manifest(folder, (folder / NAME).read_bytes())
    except OSError as error:
        raise damaged(folder, f"{NAME} can't be read ({error.strerror})") from None


def parse_manifest(folder: Path | str, text: bytes) -> Manifest:
    """Parse a manifest, and refuse one that is broken or too new. ``folder`` is for messages."""
    try:
        found = msgspec.json.decode(text, type=_ManifestHeader)
        if found.format != FORMAT or found.version < 1:
            raise damaged(folder, f"{NAME} is not a Packhorse manifest")
        if found.version > VERSION:
            raise StoreError(
                f"The store in {printable(folder)} has format version {found.version}, and this "
                f"release reads up to version {VERSION}. Upgrade Packhorse."
            )
        manifest = msgspec.json.decode(text, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise damaged(folder, f"{NAME} is broken ({error})") from None
    if manifest.fingerprint != fingerprint_of(manifest.rows, manifest.columns, manifest.files):
        raise damaged(folder, f"{NAME} does not match its fingerprint")
    return manifest
