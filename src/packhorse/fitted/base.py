"""The base class of fitted things, with their versioned JSON file and checks of their input."""

import contextlib
import json
import os
import uuid
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar, Self

import msgspec

from packhorse import limits
from packhorse.errors import DataError, PackhorseError, PipelineError
from packhorse.loader.view import Loadable, View
from packhorse.messages import printable, show
from packhorse.sources.base import Source

PathLike = str | os.PathLike[str]


class Fitted(ABC):
    """Something that is fitted on data, and can be saved, loaded and compared.

    Its file is one JSON object: ``format``, ``version``, and the fields of the Struct ``saved``.
    """

    format: ClassVar[str]
    saved: ClassVar[type[msgspec.Struct]]
    newest: ClassVar[int] = 1
    """The latest version of its file."""

    @property
    def _version(self) -> int:
        """The earliest version that holds it, so that a release which would misread it refuses it."""
        return 1

    @abstractmethod
    def _fields(self) -> dict[str, Any]:
        """Return the fields that are saved, as plain values."""

    @classmethod
    @abstractmethod
    def _from_fields(cls, fields: Any) -> Self:
        """Make the object from a ``saved`` that was read from a file."""

    def _applied(self, source: Source) -> Source:
        """Return the rows after ``.apply()``."""
        raise not_applicable(self)

    def save(self, path: PathLike) -> None:
        """Write a JSON file, whole or not at all. Keep it with the model.

        Args:
            path: The file to write.
        """
        contents = {"format": self.format, "version": self._version, **self._fields()}
        target = Path(path).expanduser()
        unfinished = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            text = json.dumps(contents, ensure_ascii=False, indent=1) + "\n"
            # A name from a file system may hold half a surrogate pair. Escaped, that is JSON too.
            unfinished.write_text(text, "utf-8", "backslashreplace", newline="\n")
            os.replace(unfinished, target)
        except OSError as error:
            unfinished.unlink(missing_ok=True)
            raise DataError(f"Can't write {printable(target)}: {error.strerror}.") from None

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read what `save` wrote.

        Args:
            path: The saved file.
        """
        name = printable(os.fspath(path))
        try:
            with open(Path(path).expanduser(), "rb") as file:
                size, limit = os.fstat(file.fileno()).st_size, limits.INDEX_BYTES
                if size > limit.value:
                    raise ValueError(f"it may have at most {limit} (see {limit.variable})")
                contents = json.loads(file.read(size or limit.default))  # A pipe has no size.
            if not isinstance(contents, dict) or contents.get("format") != cls.format:
                raise ValueError(f"it is not what {cls.__name__}.save() writes")
            if not isinstance(contents.get("version"), int) or contents["version"] > cls.newest:
                raise ValueError(
                    f"it has format version {show(contents.get('version'))}, and this release "
                    f"reads up to {cls.newest}. Upgrade Packhorse"
                )
            return cls._from_fields(msgspec.convert(contents, cls.saved))
        except (OSError, ValueError, RecursionError, msgspec.MsgspecError, PackhorseError) as error:
            cause = printable(getattr(error, "strerror", None) or error).rstrip(".")
            raise DataError(f"{name} can't be read: {cause}.") from None

    @classmethod
    def is_saved_at(cls, path: object) -> bool:
        """Return whether something is the path of a file that ``save`` wrote."""
        if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
            return False
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return cls.format.encode() in file.read(100)
        return False

    def _contents(self) -> object:
        """Return what stands for it in the cache key of a user's function that refers to it."""
        return self.format, json.dumps(self._fields())

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._fields() == self._fields()

    def __hash__(self) -> int:
        return hash(json.dumps(self._fields()))


def not_applicable(found: object) -> PipelineError:
    """Return the error for something that ``.apply()`` does not take."""
    return PipelineError(
        f"apply takes ph.Classes, a ph.Standardizer or a ph.Intensity, found {show(found)}. A Vocab "
        "goes into .tokenize(), and a function into .map()."
    )


def rows_to_read(data: View, call: str) -> Source:
    """Return the rows of a dataset, which must not be packed or batched yet. ``call`` is for errors."""
    if not isinstance(data, View):
        raise PipelineError(
            f"{call} takes a Packhorse dataset, found {show(data)}. Begin with ph.read() or "
            "ph.from_dict()."
        )
    pipeline = data._pipeline
    if pipeline.packed or pipeline.size is not None:
        raise PipelineError(f"{call} takes rows. Pass the data as it was before its batches.")
    return pipeline.source


def rows_to_fit(data: View, call: str, *, held_out: bool = False) -> Source:
    """Return the rows to fit on. Refuse none, and a held-out split unless ``held_out`` allows it."""
    if isinstance(data, Loadable) and data._pipeline.source.info.streamed:
        raise PipelineError(
            f"{call} can't read a stream. Fit on a part of it, as in stream.take(100_000).cache(), "
            "and .apply() the result to the stream."
        )
    source = rows_to_read(data, call)
    if not len(source):
        raise DataError(f"{call} needs at least one row, found none.")
    if data._pipeline.held_out and not held_out:
        raise PipelineError(
            f"{call} is given the split {show(data._pipeline.split)}, which would then no longer "
            "test the model on data that it has not seen. Fit on the training split; if this part "
            "is for training, give it another name in .split()."
        )
    return source
