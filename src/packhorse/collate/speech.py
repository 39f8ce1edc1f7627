"""Rows of ``speech`` as batches that hold just what their model takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from packhorse.collate.base import Collated, Collator
from packhorse.collate.fillers import empty_batch
from packhorse.collate.padding import PaddingRule
from packhorse.collate.stack import numbers_of
from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.plan.plan import Plan
from packhorse.sources.base import Source
from packhorse.sources.columns import values_of
from packhorse.sources.provenance import places
from packhorse.sources.schema import ATTENTION, LABELS
from packhorse.sources.visit import Visit
from packhorse.store.metadata import Speech
from packhorse.util.arrays import IGNORE, Ragged, as_numpy

_INPUTS = (ATTENTION, LABELS, "decoder_input_ids", "decoder_attention_mask")


@dataclass(frozen=True, kw_only=True)
class SpeechCollator(Collator):
    """Pads samples as the processor does, to a ``multiple``, and labels with -100."""

    speech: Speech
    multiple: int = 1
    labels: bool | str = False

    def __call__(self, source: Source, plan: Plan, visit: Visit) -> Collated:
        speech, place = self.speech, places(source, plan.rows)
        names = {name: name for name in _INPUTS if name in source.schema}
        if isinstance(self.labels, str):
            names[LABELS] = self.labels
        columns = source.read(plan.rows, [speech.column, *names.values()], visit)
        if speech.width:
            batch = Collated({})
            names = {speech.column: speech.column} | names
        else:
            batch = self._pad_samples(values_of("", columns[speech.column]))
        for key, name in names.items():
            values = numbers_of(name, columns[name], place)
            if isinstance(values, Ragged) and key == LABELS:
                values = PaddingRule().pad(values, IGNORE)[0].astype(np.int64, copy=False)
            elif isinstance(values, Ragged | list):
                raise DataError(
                    f"{place(0)}, column {show(name)}: the model takes numbers of one shape here. "
                    "Give the rows that, or pass collate= to .batch()."
                )
            batch.values[key] = values
        return batch

    def _pad_samples(self, clips: list[Any]) -> Collated:
        lengths = np.fromiter(map(len, clips), np.int64, len(clips))
        width = PaddingRule(multiple=self.multiple).width(int(lengths.max()))
        out = np.empty((len(clips), width), np.float32)
        for row, clip in zip(out, clips, strict=True):
            row[: len(clip)], row[len(clip) :] = as_numpy(clip), self.speech.fill
        values: dict[str, Any] = {self.speech.column: out}
        if self.speech.mask:
            values[ATTENTION] = (np.arange(width) < lengths[:, None]).astype(np.int64)
        return Collated(values, lengths, int(lengths.sum()), out.size)

    def filler(self, source: Source, visit: Visit) -> Collated:
        return Collated(empty_batch(self(source, Plan(visit.draws, visit.draws), visit).values))
