"""The operators for speech: a model's inputs, windows of long recordings, and lengths to plan by."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from packhorse.api.columns import ColumnOperators
from packhorse.errors import DataError, PipelineError, warn
from packhorse.messages import count, listing, show
from packhorse.passes import column_passes
from packhorse.sources.base import Source, read_unplanned
from packhorse.sources.columns import values_of
from packhorse.sources.provenance import places
from packhorse.sources.sampling import sound_columns
from packhorse.sources.steps import Derived, step_behind
from packhorse.store.metadata import Speech
from packhorse.util import checks
from packhorse.util.arrays import Array, Ints

if TYPE_CHECKING:
    from packhorse.api.speech_inputs import SpeechInputs


class SpeechOperators(ColumnOperators):
    """The operators on decoded sound."""

    def speech(
        self,
        model: Any,
        *,
        text: str | None = "text",
        column: str | None = None,
        language: str | None = None,
        language_column: str | None = None,
        task: Literal["transcribe", "translate"] | None = None,
        case: Literal["upper", "lower"] | None = None,
        unknown: Literal["error", "remove", "unk", "drop"] = "error",
        overflow: Literal["error", "drop"] = "error",
    ) -> Self:
        """Replace decoded sound with what Whisper or wav2vec2 takes, and add its `labels`.

        The values are those of the model's processor on each clip, followed by its `pad`. Rows keep
        their other columns, and batches leave them out, so `model(**batch)` works. Nothing is ever
        truncated.

        Args:
            model: A Hub name, a folder, or a processor of Transformers. Its feature extractor must
                be Whisper's or wav2vec2's, which HuBERT, WavLM and MMS share.
            text: The column of transcripts, or None for batches without labels.
            column: The column of sound, if there are several.
            language: Whisper's language for all rows. A multilingual Whisper needs this or
                `language_column`.
            language_column: The column that has each row's language.
            task: Whisper's task: `"transcribe"` (the default) or `"translate"`.
            case: `"upper"` or `"lower"` brings transcripts to the case of a CTC vocabulary.
            unknown: What becomes of characters that a CTC vocabulary lacks. `"remove"` takes them
                out, `"unk"` learns them as the unknown token, and `"drop"` leaves out their rows. A
                warning counts them, except in a stream.
            overflow: What becomes of a row with more sound or more labels than Whisper has room
                for, or more labels than CTC has frames. `"drop"` leaves it out, and a warning
                counts such rows.

        Example:
            >>> clips = ph.read("train.jsonl").audio("audio_filepath", rate=16_000)  # doctest: +SKIP
            >>> clips.speech("openai/whisper-tiny", language="en").batch(8)  # doctest: +SKIP
        """
        from packhorse.api import speech_models
        from packhorse.api.speech_inputs import SpeechInputs

        self._check_place("speech(model)")
        checks.one_of("task", task, (None, "transcribe", "translate"))
        checks.one_of("case", case, (None, "upper", "lower"))
        checks.one_of("unknown", unknown, ("error", "remove", "unk", "drop"))
        checks.one_of("overflow", overflow, ("error", "drop"))
        if not isinstance(language, str | None) or (language and language_column):
            raise PipelineError('Pass one language, as in language="en", or else language_column=.')
        source = self._pipeline.source
        column = _sound_column(source, column, "speech")
        if text is not None:
            _check_transcripts(source, text)
        extractor, tokenizer, config = speech_models.processor_parts(model, text is not None)
        features = speech_models.features_for(extractor, config)
        if (rate := source.info.about.rates[column]) != features.speech.rate:
            raise PipelineError(
                f"The model takes sound at {features.speech.rate:,} Hz, and {show(column)} is at "
                f"{rate:,}. Pass rate={features.speech.rate} where it is decoded, as in .audio()."
            )
        step, whisper = SpeechInputs((column,), features), features.speech.width > 0
        if (language or language_column or task) and not (whisper and text):
            raise PipelineError("language= and task= are for Whisper's labels. Leave them out.")
        if (case or unknown != "error") and (whisper or text is None):
            raise PipelineError("case= and unknown= are for the labels of CTC. Leave them out.")
        if text is not None:
            labeller = (
                speech_models.whisper_labels(tokenizer, language, task, bool(language_column))
                if whisper
                else speech_models.letter_labels(tokenizer, case, unknown)
            )
            step = replace(step, text=text, labeller=labeller, language_column=language_column)
        for name in step.consulted:
            checks.has_column(name, source.schema.names)
        _check_free(
            step.outputs, [name for name in source.schema.names if name != column], "speech"
        )
        kept = self._fitting(step, unknown, overflow)
        if unknown == "drop" and text is not None:  # A random map may yet bring other characters.
            step = replace(step, labeller=speech_models.letter_labels(tokenizer, case, "error"))
        return kept._derive(step)

    def _fitting(self, step: "SpeechInputs", unknown: str, overflow: str) -> Self:
        """Check all rows now where that decodes no sound, and leave out those that the user drops."""
        source = self._pipeline.source
        drops = "drop" in (unknown, overflow)
        if source.info.streamed and drops:
            raise PipelineError(
                "A stream's rows can't be dropped beforehand. Leave out \"drop\", and pass "
                'on_error="skip" to the Loader, which counts the rows that it skips.'
            )
        if source.info.streamed or not len(source):
            return self
        mapped = step_behind(source, step.inputs[0]).mapped
        if mapped and not drops and unknown == "error":
            return self
        kept = _checked_rows(source, step, unknown, overflow, mapped)
        return self if len(kept) == len(source) else self._keep(kept)

    def audio_windows(
        self,
        seconds: float,
        *,
        overlap: float = 0,
        tail: Literal["keep", "shift", "drop"] = "keep",
        keep: str | Iterable[str] = (),
        column: str | None = None,
    ) -> Self:
        """Cut each recording into rows of equal length, each of which is decoded alone.

        A row has the sound, the name of its `recording`, and its `start` there in seconds. Splits
        keep a recording's windows together. It must come straight after the decoding, before any
        `map` or `cache`. Streams don't have it.

        Args:
            seconds: The length of a window.
            overlap: The seconds that a window shares with the one before.
            tail: With `"keep"`, a recording's last window may be short. `"shift"` moves it back
                until it is full, and `"drop"` leaves it out.
            keep: Other columns to copy to each window, such as a speaker or a class. The rest are
                left out, since a recording's transcript is not that of a window.
            column: The column of sound, if there are several.

        Example:
            >>> talks = ph.read("talks/", rate=16_000)  # doctest: +SKIP
            >>> talks.audio_windows(30, overlap=5)[1]["start"]  # doctest: +SKIP
            25.0
        """
        from packhorse.media import sound_windows
        from packhorse.media.audio import AudioDecoder

        self._check_place("audio_windows(seconds)", after_sample=False)
        checks.one_of("tail", tail, ("keep", "shift", "drop"))
        source = self._pipeline.source
        column = _sound_column(source, column, "audio_windows")
        kept = self._check_columns(keep) if keep else []
        kept = [name for name in kept if name != column]
        _check_free(
            (sound_windows.RECORDING, sound_windows.START), [column, *kept], "audio_windows"
        )
        decoder, beneath, mapped = step_behind(source, column)
        if source.info.streamed or mapped or not isinstance(decoder, AudioDecoder):
            raise PipelineError(
                "Each window is decoded from its file, so .audio_windows() must come straight after "
                "the decoding, before any .map(), .cache() or .stream(). Write "
                "ph.read(path).audio(column).audio_windows(seconds)."
            )
        length = samples_in("seconds", seconds, decoder.rate)
        hop = length - (0 if overlap == 0 else samples_in("overlap", overlap, decoder.rate))
        if hop < 1:
            raise PipelineError(f"overlap must be less than {seconds} seconds, found {overlap}.")
        samples = decoder.whole_lengths(beneath, np.arange(len(source)))
        for row in np.flatnonzero(samples == 0).tolist():  # Decoding says what is wrong.
            try:
                read_unplanned(source, np.array([row]), [column])
            except DataError as error:
                fault = str(error).partition(" Mend or remove it")[0]
                raise DataError(f"{fault} Its windows can't be planned without it.") from None
        cuts = sound_windows.plan_cuts(samples, length, hop, tail)
        if lost := len(source) - len(np.unique(cuts.rows)):
            warn(f"{source.info.label}: {count(lost, 'recording')} too short for any window.")
        recordings = sound_windows.Recordings.of(decoder, beneath)
        order = self._pipeline.order
        if getattr(order, "prearranged", False):
            order = replace(order, prearranged=False)  # type: ignore[call-arg]
        windows = sound_windows.SoundWindows(source, column, kept, recordings, cuts)
        return self._with(source=windows, order=order)


def _sound_column(source: Source, column: str | None, call: str) -> str:
    sounds = sound_columns(source)
    if column in sounds or (column is None and len(sounds) == 1):
        return column or sounds[0]
    remedy = "Name one with column=." if sounds else "Decode paths or bytes with .audio(column)."
    raise PipelineError(f".{call}() needs one column of sound, found {listing(sounds)}. {remedy}")


def _check_free(made: Iterable[str], names: list[str], call: str) -> None:
    for name in (name for name in made if name in names):
        raise PipelineError(
            f"There is a column {show(name)} already, which .{call}() would overwrite. Give it "
            "another name with .rename_columns()."
        )


def _check_transcripts(source: Source, text: str) -> None:
    from packhorse.media.sound_windows import copied_columns

    copied = copied_columns(source)
    if copied is not None and (text in copied or text not in source.schema):
        raise PipelineError(
            f"The rows are windows, and have no {show(text)} of their own: a recording's transcript "
            "is not that of a part of it. Pass text=None, or train on a manifest that has an "
            "offset, a duration and a transcript for each segment."
        )
    remedy = "Name the transcripts with text=, or pass text=None for batches without labels."
    checks.has_column(text, source.schema.names, remedy)


def _checked_rows(
    source: Source, step: "SpeechInputs", unknown: str, overflow: str, mapped: bool
) -> Ints:
    """Return the rows to keep. Refuse one that does not fit, and tell what is dropped or changed."""
    needed, unspellable = np.zeros(len(source), np.int64), np.zeros(len(source), bool)
    lacking, empty, said = Counter[str](), 0, []
    if step.text is not None:
        for rows, found in column_passes.read_columns(source, step.consulted, "Checking"):
            labels = step.labels(found, places(source, rows))
            needed[rows], unspellable[rows] = labels.needed, labels.unspellable
            empty += list(map(str.strip, values_of("", found[step.text]))).count("")
            lacking += labels.lacking
    dropped = unspellable & (unknown == "drop")
    if lacking:
        done = {"drop": "are dropped", "remove": "lose them", "unk": "get the unknown token"}[
            unknown
        ]
        common = ", ".join(f"{show(each)} {n:,}" for each, n in lacking.most_common(10))
        said.append(
            f"{unspellable.sum():,} have characters that the vocabulary lacks, and {done} ({common})"
        )
    if overflow == "drop" or not mapped:
        lengths = _lengths_now(source, step, needed, mapped)
        # A file that can't be read has no length. Its batch will raise that, or skip the row.
        misfits = step.misfits(lengths, lengths, needed) & (lengths > 0) & ~dropped
        for row in np.flatnonzero(misfits)[: overflow == "error"].tolist():
            raise step.refusal(source.provenance.place(row), int(lengths[row]), int(needed[row]))
        if misfits.any():
            first = source.provenance.place(int(misfits.argmax()))
            said.append(f"{misfits.sum():,} don't fit the model, and are dropped (first {first})")
        dropped |= misfits
    said += [f"{empty:,} have an empty transcript, and teach the model to write nothing"] * (
        empty > 0
    )
    if said:
        warn(f"{source.info.label}: of {count(len(source), 'row')}, {'; '.join(said)}.")
    return np.flatnonzero(~dropped)


def _lengths_now(source: Source, step: "SpeechInputs", needed: Ints, mapped: bool) -> Ints:
    """Return the samples of each row as the step will get them, exactly where that decides its fit."""
    (column,) = step.inputs
    if not mapped:
        return sound_lengths(source, column, partial(step.misfits, needed=needed))
    runs = column_passes.read_columns(source, [column], "Measuring")
    return np.array([len(clip) for _, found in runs for clip in values_of("", found[column])])


def sound_lengths(source: Source, column: str, matters: Callable[[Ints, Ints], Array]) -> Ints:
    """Return the samples behind each row of a column of sound, or of what ``speech`` made of one.

    ``matters`` is as for ``planned_lengths``.
    """
    from packhorse.api.speech_inputs import SpeechInputs
    from packhorse.media.audio import AudioDecoder
    from packhorse.media.durations import planned_lengths

    step, beneath, _ = step_behind(source, column)
    if isinstance(step, SpeechInputs):
        return sound_lengths(beneath, step.inputs[0], matters)
    if isinstance(step, AudioDecoder):
        return planned_lengths(step, beneath, np.arange(len(source)), matters)
    if (speech := speech_in(source)) is not None and speech.width:
        return np.full(len(source), speech.width)
    return column_passes.lengths_of(source, column)


def with_checked_durations(source: Source, column: str, planned: Ints, rate: int) -> Source:
    """Return the source that holds each row to the duration in its table, if it was planned by that."""
    from packhorse.api.speech_inputs import SpeechInputs
    from packhorse.media.audio import AudioDecoder
    from packhorse.media.durations import AsPlanned

    step, beneath, mapped = step_behind(source, column)
    if isinstance(step, SpeechInputs) and not step.features.speech.width and not mapped:
        step, _, mapped = step_behind(beneath, step.inputs[0])
    if mapped or not isinstance(step, AudioDecoder) or step.segments is None:
        return source
    return Derived(source, AsPlanned((column,), planned, rate))


def speech_in(source: Source) -> Speech | None:
    """Return how the rows' model takes sound, if they still have what ``speech`` has made."""
    speech = source.info.about.speech
    return speech if speech is not None and speech.column in source.schema else None


def timed_column(source: Source) -> tuple[str, int]:
    """Return the column whose seconds a batch counts, and its samples in a second."""
    if (speech := speech_in(source)) is not None:
        return speech.column, speech.rate
    if not (sounds := sound_columns(source)):
        raise PipelineError(
            f"max_seconds= needs a column of sound, and there is none among "
            f"{listing(source.schema.names)}. Decode with .audio(column) first, and keep that column. "
            "For features alone, count their frames with max_tokens=."
        )
    return sounds[0], source.info.about.rates[sounds[0]]


def samples_in(name: str, seconds: Any, rate: int) -> int:
    """Check an argument that is in seconds, and return its samples."""
    number = float(seconds) if isinstance(seconds, Real) and seconds is not True else math.nan
    if not 1 <= number * rate <= 2**40:
        raise PipelineError(f"{name} must be a number of seconds above 0, found {show(seconds)}.")
    return round(number * rate)
