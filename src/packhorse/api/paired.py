"""``ph.read`` of a dict, which pairs folders of media and decodes each column by its kind."""

from collections.abc import Mapping
from typing import Any

from packhorse.api.dataset import Dataset
from packhorse.errors import PipelineError
from packhorse.formats.folders import with_file_column
from packhorse.formats.options import ReadOptions
from packhorse.formats.paired_folders import PairedFolders, find_columns, mask_columns
from packhorse.pipeline import Pipeline


def read_paired(paths: Mapping[Any, Any], options: ReadOptions) -> Dataset:
    """Open a dict of folders, patterns or lists of files, with one row for each name."""
    found = find_columns(paths, options)
    masks, first = mask_columns(found, options.labels), next(iter(found.values()))
    assert first.format.media is not None
    given = options.for_format(first.format)
    del given["classes"]
    size, fit = given.pop("size", None), given.get("fit")
    if options.ignore is not None and not (masks and size is not None and fit == "pad"):
        raise PipelineError(
            'ignore= is the id of the borders that size= and fit="pad" add to masks. Leave it out, as '
            "a mask keeps all its ids; or give it to the .resize() or .center_crop() that adds borders."
        )
    if options.drawn_on is not None and not masks:
        raise PipelineError("drawn_on= is for the masks that labels= names. Leave it out.")
    folders = PairedFolders(found, options.unpaired == "drop")
    data = Dataset(Pipeline(with_file_column(folders, next(iter(found)), first.columns)))
    others = tuple((name, root) for name, root in folders.roots.items() if name not in masks)
    for name in masks:
        from packhorse.media.masks import MaskDecoder

        decoder = MaskDecoder(
            (name,),
            folders.roots[name],
            "P",
            None,
            "crop",
            remote=folders.remote,
            private=folders.info.about.private_files,
            page=given["page"],
            images=others,
            drawn_on=options.drawn_on,
        )
        data = data._derive(decoder)
    for name, root in others:
        data = getattr(data, first.format.media.operator)(name, root=root, **given)
    if first.columns is not None:
        data = data.select_columns(first.columns)
    if size is None or not (sized := [name for name in found if name in data.column_names]):
        return data
    return data.resize(size, fit=given["fit"], ignore=options.ignore or 0, columns=sized)
