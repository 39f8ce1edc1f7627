"""The options that a server or a card states. An argument comes before them."""

import posixpath
from dataclasses import fields, replace

from packhorse.errors import DataError
from packhorse.formats.options import Asked
from packhorse.io.file import File
from packhorse.messages import printable, show


def with_stated(asked: Asked, files: list[File], format: str) -> Asked:
    """The options, with what is stated for all the files in place of each default."""
    if not any(file.stated for file in files):
        return asked
    options = {}
    for field in fields(asked):
        name, value = field.name, getattr(asked, field.name)
        if asked.is_given(name) or not Asked.takes(format, name):
            continue
        first, *others = (file.stated.get(name, value) for file in files)
        for file, other in zip(files[1:], others, strict=True):
            if other != first:
                raise DataError(
                    f"{printable(files[0].name)} and {printable(file.name)} are stated to differ in "
                    f"their {name}: {show(first)} and {show(other)}. Read them apart, or pass {name}=."
                )
        if first is not value:
            options[name] = first
    if asked.separator is not None:
        options.pop("rows", None)
    # A card's classes may be those of a file of metadata, and not of folders.
    folders = (posixpath.basename(posixpath.dirname(file.name)) for file in files)
    if not set(options.get("classes", ())).issuperset(folders):
        options.pop("classes", None)
    return replace(asked, **options)
