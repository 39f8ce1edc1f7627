"""The scans behind ``ph.concat``: those of several datasets, as one source that can still be cut."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from packhorse.errors import PipelineError
from packhorse.messages import count, show
from packhorse.scans.base import ID, ScanSource
from packhorse.scans.geometry import Reorientation
from packhorse.scans.listing import ScanListing
from packhorse.scans.reader import ScanReader
from packhorse.sources.base import Source, SourceInfo
from packhorse.sources.columns import values_of
from packhorse.sources.concatenated import Concatenated
from packhorse.sources.operators import current_names, operators
from packhorse.sources.schema import Schema
from packhorse.sources.selected import Projected
from packhorse.sources.visit import Visit
from packhorse.sources.watch import Watch
from packhorse.store.metadata import DatasetMetadata
from packhorse.util.arrays import Array, Ints
from packhorse.util.hashing import digest


def join_scans(parts: Mapping[str, Source], about: DatasetMetadata) -> Source:
    """Put whole scans with the same columns end to end, and refuse those that don't go together."""
    readers = {name: ScanReader(part, "concat") for name, part in parts.items()}
    for name, reader in readers.items():
        _check_unchanged(name, reader)
    _check_alike({name: _settings(reader) for name, reader in readers.items()})
    scans, names = JoinedScans(readers, about), next(iter(parts.values())).schema.names
    return scans if scans.schema.names == names else Projected(scans, {n: n for n in names})


def _check_unchanged(name: str, reader: ScanReader) -> None:
    """Refuse scans that their files' grids and ids may no longer describe."""
    source, own = reader.source, (ID, *reader.scans.geometry)
    changed = {column for each in operators(source) for column in each.changed_columns}
    now = current_names(source, own)
    replaced = any(now.get(n) != n or n in changed for n in own if n in source.schema)
    has_paths = not reader.scans.listing.paths.keys().isdisjoint(reader.original_names.values())
    if reader.ever_mapped or source.info.random or replaced or not has_paths:
        raise PipelineError(
            f"The scans of {name} have been mapped or changed, so their files may no longer say "
            "where their voxels lie. Concatenate first, as in ph.concat([a, b]).map(function)."
        )


def _settings(reader: ScanReader) -> dict[str, Any]:
    """Return what must be the same in all parts, under the words that an error has for it."""
    scans, frame = reader.scans, reader.scans.options.orientation
    turned = None
    if frame is not None:
        axes = np.abs(frame[:3, :3]).argmax(axis=0)
        turned = "".join(("LR", "PA", "IS")[a][int(frame[a, n] > 0)] for n, a in enumerate(axes))
    return {
        "labels=": sorted(reader.masks),
        "fourth=": scans.options.fourth,
        "orientation=": turned,
        "spacing=": scans.spacing,
        "crop=": "nonzero" if scans.cropped else None,
        "channels=": {n: scans.channel_count(old) for n, old in reader.original_names.items()},
    }


def _check_alike(settings: dict[str, dict[str, Any]]) -> None:
    (first_name, first), *others = settings.items()
    for name, own in others:
        for key in (key for key in first if own[key] != first[key]):
            remedy = f"Give ph.volumes() the same {key} for all."
            if key == "spacing=":
                remedy += ' Each "median" is that of its own scans, so give numbers.'
            elif key == "channels=":
                remedy = "Give every scan the same modalities."
            raise PipelineError(
                f"The scans must be opened alike, and {first_name} has {key}{show(first[key])} where "
                f"{name} has {key}{show(own[key])}. {remedy}"
            )


def _joined_ids(readers: Mapping[str, ScanReader]) -> list[Any] | None:
    """Return the ids of all scans, or None if no part has any, so that they are numbered anew."""
    if all(each.scans.listing.ids is None for each in readers.values()):
        return None
    ids = [
        each.scans.listing.ids and each.scans.listing.ids[number]
        for each in readers.values()
        for number in each.numbers.tolist()
    ]
    value, times = Counter(ids).most_common(1)[0]
    if len(set(map(type, ids))) > 1:
        problem = "some have none, or text stands beside numbers"
    elif times > 1:
        problem = f"{show(value)} is there {times:,} times"
    else:
        return ids
    raise PipelineError(
        f"The scans' ids must be of one kind and differ, and {problem}. Give each ph.volumes() ids= "
        "of its own, or leave out ids= in all, so that the scans are numbered."
    )


class JoinedScans(ScanSource):
    """The whole scans of some named sources. Each is decoded by its own, and keeps its grid."""

    def __init__(self, readers: Mapping[str, ScanReader], about: DatasetMetadata) -> None:
        each = list(readers.values())
        first, self._parts, self._about = each[0], [reader.source for reader in each], about
        self._homes = [(r.scans, number) for r in each for number in r.numbers.tolist()]
        self._rows = [(part, row) for part in self._parts for row in range(len(part))]
        self.geometry, own = first.scans.geometry, (ID, *first.scans.geometry)
        names = [name for name in first.source.schema.names if name not in own]
        cheap = {name: name for name in names if all(name in r.cheap_columns for r in each)}
        self._decoded = [name for name in names if name not in cheap]
        tables = {name: Projected(reader.source, cheap) for name, reader in readers.items()}
        paths = {
            name: [
                r.scans.listing.paths[r.original_names[name]][n] for r in each for n in r.numbers
            ]
            for name, old in first.original_names.items()
            if old in first.scans.listing.paths
        }
        others = (Concatenated(tables, about),) if cheap else ()
        options = replace(first.scans.options, masks=tuple(first.masks))
        super().__init__(ScanListing(paths, _joined_ids(readers), others), options, None)
        self.shapes = np.concatenate([r.shapes for r in each])
        self.times = np.concatenate([r.scans.times[r.numbers] for r in each])
        self.affines = np.concatenate([r.scans.affines[r.numbers] for r in each])
        self.weights = np.concatenate([r.weights(False) for r in each])
        self.spacing, self.cropped = first.scans.spacing, first.scans.cropped
        self.spacing_given = all(r.scans.spacing_given for r in each)
        self._channels = {n: first.scans.channel_count(o) for n, o in first.original_names.items()}
        if first.scans.resamplings is not None:
            self.resamplings = [(scans.resamplings or [])[n] for scans, n in self._homes]

    @cached_property
    def info(self) -> SourceInfo:
        label, code = count(len(self), "scan"), any(part.info.user_code for part in self._parts)
        return SourceInfo(label, self._about.changed(source=label), user_code=code, max_read_rows=1)

    @cached_property
    def schema(self) -> Schema:
        return self._schema_with(self._parts[0].schema[name] for name in self._decoded)

    def decode(self, row: int, columns: Sequence[str] | None, visit: Visit) -> dict[str, Any]:
        (part, own), names = self._rows[row], self._decoded if columns is None else columns
        found = part.read(np.array([own]), names, replace(visit, stored_voxels=True))
        return {name: values_of(name, column)[0] for name, column in found.items()}

    def unique_name(self, number: int) -> str:
        scans, own = self._homes[number]
        return scans.unique_name(own)

    def is_oriented(self, number: int) -> bool:
        scans, own = self._homes[number]
        return scans.is_oriented(own)

    def reorientation(self, number: int) -> Reorientation:
        scans, own = self._homes[number]
        return scans.reorientation(own)

    def file_affine(self, number: int) -> Array:
        scans, own = self._homes[number]
        return scans.file_affine(own)

    def user_affine(self, number: int) -> Any:
        scans, own = self._homes[number]
        return scans.user_affine(own)

    def channel_count(self, column: str) -> int | None:
        return self._channels.get(column)

    def decoded_weights(self, numbers: Ints, shapes: Ints) -> Ints:
        homes = zip(map(self._homes.__getitem__, numbers), shapes, strict=True)
        each = [scans.decoded_weights(np.array([n]), shape[None])[0] for (scans, n), shape in homes]
        return np.array(each, np.int64)

    def add_files(self, watch: Watch) -> None:
        for part in self._parts:
            watch.add_source(part)

    @cached_property
    def fingerprint(self) -> str:
        return digest("joined scans", [part.fingerprint for part in self._parts])

    @property
    def cache_key(self) -> str | None:
        keys = [part.cache_key for part in self._parts]
        return None if None in keys else digest("joined scans", keys)
