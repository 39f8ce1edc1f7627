"""The step that makes a speech model's inputs and labels of decoded sound and its transcript."""

from dataclasses import dataclass

import numpy as np

from packhorse.errors import DataError
from packhorse.media.speech_features import LogMel, Waveform
from packhorse.messages import count, show
from packhorse.sources.base import Source
from packhorse.sources.columns import Columns, RaggedValues, has_missing, values_of
from packhorse.sources.schema import ATTENTION, LABELS, Field, Role
from packhorse.sources.steps import Place, Step, StepRows
from packhorse.sources.visit import spread
from packhorse.store.metadata import DatasetMetadata
from packhorse.text.transcripts import Labels, LetterLabels, WhisperLabels
from packhorse.util.arrays import Array, Ints, as_numpy

_DROP = 'pass overflow="drop" to .speech()'


@dataclass(frozen=True, eq=False)
class SpeechInputs(Step):
    """Replaces a column of sound with ``features`` of it, and adds ``labels`` if there is a ``text``.

    It refuses each row that the model would learn wrongly, whatever was checked beforehand.
    """

    inputs: tuple[str]
    features: Waveform | LogMel
    text: str | None = None
    labeller: LetterLabels | WhisperLabels | None = None
    language_column: str | None = None

    @property
    def outputs(self) -> tuple[str, ...]:
        speech = self.features.speech
        framed = speech.mask and speech.width > 0  # Else the mask is made with the padding.
        return speech.column, *[ATTENTION] * framed, *[LABELS] * (self.text is not None)

    @property
    def consulted(self) -> tuple[str, ...]:
        return tuple(name for name in (self.text, self.language_column) if name is not None)

    def __call__(self, columns: Columns, rows: StepRows) -> Columns:
        if rows.visit.undecoded:  # The reader wants what tells the rows apart.
            return dict.fromkeys(self.outputs, columns[self.inputs[0]])
        clips = [
            np.asarray(as_numpy(v), np.float32) for v in values_of("", columns[self.inputs[0]])
        ]
        for at in (at for at, clip in enumerate(clips) if clip.ndim != 1):
            raise DataError(
                f"{rows.place(at)}: the model takes one channel of samples, found the shape "
                f"{clips[at].shape}. Leave out mono=False, and any map that makes features."
            )
        lengths = np.fromiter(map(len, clips), np.int64, len(clips))
        made, needed, features = {}, np.zeros(len(clips), np.int64), self.features
        if self.text is not None:
            labels = self.labels(columns, rows.place)
            made[LABELS], needed = RaggedValues(labels.ids.split()), labels.needed
        for at in np.flatnonzero(self.misfits(lengths, lengths, needed))[:1].tolist():
            raise self.refusal(rows.place(at), int(lengths[at]), int(needed[at]))
        if isinstance(features, Waveform):
            return {
                features.speech.column: RaggedValues(spread(rows.visit, features, clips)),
                **made,
            }
        out = np.empty((len(clips), *features.shape), np.float32)
        spread(rows.visit, lambda at: features.fill(clips[at], out[at]), range(len(clips)))
        found: Columns = {features.speech.column: out, **made}
        if features.speech.mask:
            starts = np.arange(out.shape[2]) * features.hop
            found[ATTENTION] = (starts < lengths[:, None]).astype(np.int64)
        return found

    def labels(self, columns: Columns, place: Place) -> Labels:
        """Make the labels of some rows from the columns that are consulted."""
        assert self.text is not None
        assert self.labeller is not None
        texts = values_of(self.text, columns[self.text])
        if not set(map(type, texts)) <= {str}:
            for at in (at for at, text in enumerate(texts) if not isinstance(text, str)):
                remedy = f'Read it with types={{{show(self.text)}: "string"}}.'
                if has_missing(texts[at]):
                    remedy = f"Leave such rows out with .drop_missing({show(self.text)})."
                raise DataError(
                    f"{place(at)}, column {show(self.text)}: expected a transcript, found "
                    f"{show(texts[at])}. {remedy}"
                )
        name = self.language_column
        languages = [""] * len(texts) if name is None else values_of(name, columns[name])
        return self.labeller(texts, languages, place)

    def misfits(self, least: Ints, most: Ints, needed: Ints) -> Array:
        """Return which rows the model may not take, given bounds on their samples and their labels."""
        too_long = most > (self.features.speech.width or 2**62)
        return np.asarray(too_long | (np.maximum(needed, 1) > self.features.room(least)))

    def refusal(self, place: str, samples: int, needed: int) -> DataError:
        """Make the error for a row that does not fit the model."""
        speech, (room,) = self.features.speech, self.features.room(np.array([samples])).tolist()
        seconds = samples / speech.rate
        if 0 < speech.width < samples:
            most = speech.width / speech.rate
            return DataError(
                f"{place}: it lasts {seconds:.6g} seconds, and Whisper hears only {most:g}. Give the "
                f"manifest shorter segments, or {_DROP}. Without transcripts, cut it with "
                f".audio_windows({most:g})."
            )
        if speech.width:
            return DataError(
                f"{place}: it has {needed:,} labels, and the model takes at most {room:,}. Give the "
                f"manifest shorter segments, or {_DROP}."
            )
        return DataError(
            f"{place}: its {seconds:.6g} seconds make {count(room, 'frame')}, and CTC needs "
            f"{max(needed, 1):,} for its transcript. Mend the row, or {_DROP}."
        )

    def output(self, given: Field) -> Field:
        if given.name in (LABELS, ATTENTION):
            role = Role.LABELS if given.name == LABELS else Role.ATTENTION
            return Field(given.name, role, np.dtype(np.int64), 1)
        return Field(
            given.name, Role.PLAIN, np.dtype(np.float32), 1 + bool(self.features.speech.width)
        )

    def key(self, source: Source) -> object:
        labels = None if self.labeller is None else self.labeller.key
        return "speech", self.inputs, self.consulted, self.outputs, self.features.key, labels

    def describe(self) -> str:
        return f"made into {self.features.speech.column}"

    def about(self, about: DatasetMetadata) -> DatasetMetadata:
        rates = {name: rate for name, rate in about.rates.items() if name != self.inputs[0]}
        return about.changed(speech=self.features.speech, rates=rates)

    def size(self) -> int:
        return 1 << 20
