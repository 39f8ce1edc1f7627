"""What all saved states share: one JSON string under one key, and the checks made on loading it.

Every checkpoint format keeps such a string whole. A Loader of a dataset, a Loader of a stream, Rounds
and a DataLoader each have a layout of their own within it, which derives from ``SavedState``.
"""

from collections.abc import Mapping
from typing import Self

import msgspec

from packhorse import limits
from packhorse.errors import StateError
from packhorse.messages import printable, show
from packhorse.util.hashing import digest

KEY = "packhorse"
LARGEST = 2**62
"""No number in a state is larger, so that sums of two stay within 64 bits."""


class SavedState(msgspec.Struct):
    """The base of a state's layout. The names and the order of its fields are stored format."""

    @classmethod
    def check_header(cls, text: str) -> None:
        """Refuse JSON in another layout or a later version, before its fields are decoded."""
        raise NotImplementedError

    def check_fields(self) -> None:
        """Refuse decoded fields that are not as they were saved, or that nothing would save."""

    def encode(self) -> str:
        """Return the state as JSON."""
        return msgspec.json.encode(self).decode()

    def dump(self, key: str = KEY) -> dict[str, str]:
        """Return the state in the form that ``state_dict()`` gives."""
        return {key: self.encode()}

    @classmethod
    def parse(cls, saved: object) -> Self:
        """Decode and check what ``load_state_dict()`` was given, or raise a StateError."""
        text = text_of(saved)
        try:
            cls.check_header(text)
            state = msgspec.json.decode(text, type=cls)
        except (ValueError, KeyError, TypeError, RecursionError, msgspec.MsgspecError) as error:
            raise damaged_state(error) from None
        state.check_fields()
        return state


def text_of(saved: object) -> str:
    """Return the JSON in what ``load_state_dict()`` was given, or raise a StateError."""
    text = saved.get(KEY) if isinstance(saved, Mapping) else None
    if not isinstance(text, str):
        raise StateError(
            f'This is not a Packhorse loader state: expected {{"{KEY}": "..."}}, found '
            f"{show(saved)}. Pass what loader.state_dict() returned."
        )
    if len(text) > (limit := limits.STATE_BYTES).value:
        raise StateError(f"A loader state may have at most {limit}. {limit.remedy}")
    return text


def checksum_of(fields: object) -> str:
    """Return the checksum that is saved beside a state's other fields."""
    return digest(fields)[:8]


def check_unchanged(saved: object, computed: str) -> None:
    """Refuse a state whose fields no longer give the checksum that was saved with them."""
    if saved != computed:
        raise damaged_state("it does not match its checksum")


def check_range(name: str, value: int, least: int = 0, most: int = LARGEST) -> None:
    """Refuse a state with a number that nothing would save."""
    if not least <= value <= most:
        raise damaged_state(f"its {name} must be from {least:,} to {most:,}, found {show(value)}")


def damaged_state(how: object) -> StateError:
    """Return the error for a state that is not whole."""
    return StateError(f"The state is damaged: {printable(how)}. Load an earlier checkpoint.")


def newer_state(versions: str = "", upgrade: str = "Packhorse") -> StateError:
    """Return the error for a state that a later release has saved."""
    detail = versions and f" ({versions})"
    return StateError(f"The state is from a newer Packhorse{detail}. Upgrade {upgrade}.")
