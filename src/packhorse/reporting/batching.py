"""The padding picture of a report's training split."""

from dataclasses import replace
from typing import Any

from packhorse.api.dataset import Dataset
from packhorse.errors import DataError
from packhorse.messages import show
from packhorse.plan.order import Shuffle
from packhorse.reporting.lengths import Lengths
from packhorse.reporting.padding import Padding, padding
from packhorse.reporting.wording import note
from packhorse.sources.sequences import has_lengths
from packhorse.util.arrays import TOKENS


def section(
    lengths: Lengths | None, label: str | None, limit: int | None, **options: Any
) -> tuple[Padding | None, str]:
    """The comparison and its HTML, or None and the reason."""
    if lengths is None:
        return None, note("The rows have no tokens or text, so there is no padding to compare.")
    part, data = lengths.part, lengths.data
    if lengths.unit == "second":
        return None, note("Sound is padded to the longest in its batch. .bucket() wastes less.")
    if part.pipeline.windows is not None:
        return None, note("Windows have one length, so they need no padding.")
    notes, given = [f"This is of {show(part.name)}."], part.pipeline
    if lengths.column == TOKENS and not part.streamed and has_lengths(given.source):
        data = Dataset(given)  # Planning reads no rows, so it has time for more of them.
    else:
        notes += [f"Its steps and counts are of {part.sampled}."] * bool(part.sampled)
        order = Shuffle(given.order.seed) if given.order.shuffled else given.order
        data = Dataset(replace(given, source=data._pipeline.source, order=order))
    if lengths.unit == "byte":
        notes.append(
            "No tokenizer was given, so each byte counts as a token. For the lengths and the code that "
            "suit your model, pass tokenizer= or --tokenizer."
        )
    if lengths.column != TOKENS:
        notes.append(f"In the code, data is the split after .tokenize() of {show(lengths.column)}.")
    if options["labels"] is None and not given.packed and given.source.info.about.chat is None:
        options["labels"] = given.collator.labels or label
    try:
        found = padding(data, limit, **options)
    except DataError as error:
        return None, note(f"There is no picture. {error}")
    return found, note(" ".join(notes)) + found.html()
