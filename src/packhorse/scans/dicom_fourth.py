"""Putting in order the times or echoes of a DICOM series that has several slices in each place."""

from collections.abc import Sequence
from typing import Any

from packhorse.formats.dicom import DicomFault, frame_tag
from packhorse.messages import count

_ORDERS: dict[str, list[tuple[str, str]]] = {
    "echo": [("EchoTime", ""), ("EffectiveEchoTime", "MREchoSequence")],
    "echo number": [("EchoNumbers", "")],
    "time point": [
        ("TemporalPositionIdentifier", ""),
        ("TemporalPositionIndex", "FrameContentSequence"),
    ],
    "b-value": [("DiffusionBValue", "MRDiffusionSequence")],
    "inversion time": [("InversionTime", "")],
    "trigger": [
        ("TriggerTime", ""),
        ("NominalCardiacTriggerDelayTime", "CardiacSynchronizationSequence"),
    ],
    "frame time": [("FrameReferenceTime", "")],
    "acquisition": [("AcquisitionNumber", "")],
}
"""What may order the slices in one place, the surest first, with the tags and groups that hold it."""
_NAMES = [*_ORDERS, "clock"]
_SAME_EVERYWHERE = _NAMES[:5]
"""These have the same values in every place. The others only put each place's slices in order."""
_CLOCKS = [("FrameAcquisitionDateTime", "FrameContentSequence"), ("AcquisitionDateTime", "")]
ORDER_TAGS = [name for tags in _ORDERS.values() for name, _ in tags]
ORDER_TAGS += ["AcquisitionDateTime", "AcquisitionDate", "AcquisitionTime"]

Moment = tuple[Any, ...]
"""A frame's value or None for each way to order, and last its kind, such as magnitude or phase."""


def moment_of(tags: Any, frame: int) -> Moment:
    """Read what tells a frame from the others in its place."""

    def first(places: list[tuple[str, str]]) -> Any:
        found = (frame_tag(tags, frame, *place) for place in places)
        return next((each for each in found if each is not None), None)

    def number(places: list[tuple[str, str]]) -> float | None:
        try:
            return float(first(places))
        except (TypeError, ValueError):  # Most series need no order, so a bad tag is no fault.
            return None

    day, time = tags.get("AcquisitionDate") or "", tags.get("AcquisitionTime")
    clock = first(_CLOCKS) or (time and f"{day}{time}")
    kind = frame_tag(tags, frame, "FrameType", "MRImageFrameTypeSequence") or tags.get("ImageType")
    part = frame_tag(tags, frame, "ComplexImageComponent", "MRImageFrameTypeSequence")
    return *map(number, _ORDERS.values()), str(clock) if clock else None, f"{kind}{part or ''}"


def fourth_order(places: Sequence[Sequence[Moment]]) -> list[list[int]]:
    """Return the order of the frames in each place, or refuse frames that form no fourth axis."""
    for at in range(len(_NAMES)):
        values = [[moment[at] for moment in place] for place in places]
        if all(None not in each and len(set(each)) == len(each) for each in values):
            break
    else:
        at = -1
    if at < 0 and any(len(set(place)) < len(place) for place in places):
        raise DicomFault(
            "duplicates",
            f"it has {count(sum(len(p) - len(set(p)) for p in places), 'slice')} at the position of "
            "another, with no tag of time or echo that tells them apart. Remove the copies.",
        )
    # Echoes that repeat in time, or magnitudes and phases, would be a fifth axis.
    others = (-1,) if 0 <= at < 2 else (0, 1, -1)
    if at < 0 or any(len({each[n] for each in place}) > 1 for place in places for n in others):
        raise DicomFault(
            "mixed",
            "its slices in one place differ in more than a time or an echo, as magnitudes and phases "
            "do. Convert the series with dcm2niix, which gives each kind a file.",
        )
    fewest, most = min(map(len, places)), max(map(len, places))
    if fewest < most or (_NAMES[at] in _SAME_EVERYWHERE and len(set(map(frozenset, values))) > 1):
        raise DicomFault(
            "gaps",
            f"it has up to {most:,} times or echoes in a place, and not the same ones in every place. "
            "Restore the missing files.",
        )
    return [sorted(range(most), key=each.__getitem__) for each in values]
