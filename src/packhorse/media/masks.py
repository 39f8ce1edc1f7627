"""Decoding the masks of paired folders so that they line up with their images."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from packhorse.errors import DataError
from packhorse.formats.dicom import may_name_patient
from packhorse.formats.paired_folders import NO_IDS
from packhorse.media.decoder import path_in
from packhorse.media.images import ImageDecoder, read_header, turn_upright
from packhorse.media.picture import Picture, Size
from packhorse.messages import printable, show
from packhorse.sources.columns import Columns, values_of
from packhorse.sources.steps import StepRows


@dataclass(frozen=True)
class MaskDecoder(ImageDecoder):
    """Decode masks, and hold each against the headers of its row's images, which are still paths.

    ``images`` has the name and the folder of each column of those. ``drawn_on`` says whether a mask
    with no EXIF tag is of the "upright" image or of the "stored" one. Otherwise the sizes must show it.
    """

    images: tuple[tuple[str, str], ...] = field(kw_only=True)
    drawn_on: str | None = field(kw_only=True)

    @property
    def consulted(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.images)

    def options(self) -> dict[str, Any]:
        return {**super().options(), "images": self.images, "drawn_on": self.drawn_on}

    def __call__(self, columns: Columns, rows: StepRows) -> Columns:
        ((name, masks),) = super().__call__(columns, rows).items()
        values, located = values_of(name, masks), self.locate(columns, rows.source, rows.numbers)

        def aligned(at: int) -> Any:
            mask, (path, row) = values[at], located[at]
            for column, folder in self.images:
                mask = self._aligned(
                    mask, path, path_in(folder, row[column]), partial(rows.place, at)
                )
            return mask

        return {name: self._read_headers(aligned, len(located), rows)}

    def _aligned(self, mask: Any, path: str, image: str, place: Callable[[], str]) -> Any:
        """Return a mask as it lies on the upright image, or refuse it."""
        size, orientation = self._header(image, place)
        if (
            orientation != 1
            and mask.size in (size, size[::-1])
            and self._header(path, place)[1] == 1
        ):
            stored = size[::-1] if orientation > 4 else size
            if self.drawn_on is None and mask.size == stored == size:
                where = place() if self.private else printable(image)
                raise DataError(
                    f"{where}: its EXIF tag turns or mirrors it, and its mask has no tag "
                    "and fits either way. Pass "
                    'drawn_on="upright" if the masks are of the images as viewers show them, or '
                    'drawn_on="stored" if they are of the pixels in the files. ph.report shows which.'
                )
            if mask.size == stored and self.drawn_on != "upright":
                return _turned(mask, size, orientation)
        if mask.size != size:
            hidden = self.private or may_name_patient(image)
            where, which = (place(), "") if hidden else (printable(image), f" {show(path)}")
            raise DataError(
                f"{where}: the image is {size[1]} high and {size[0]} wide, but its mask"
                f"{which} is {mask.size[1]} by {mask.size[0]}, so they would not line up. Mend "
                'the files, or pass on_error="skip" to the Loader.'
            )
        return mask

    def _header(self, path: str, place: Callable[[], str]) -> tuple[Size, int]:
        def read() -> tuple[Size, int]:
            with self.open_item(path) as stream:
                return read_header(stream, self.page)

        return self.guarded(path, place, read)

    def _error_for(self, place: str, item: Any, error: Exception) -> DataError:
        problem, other_mode, _ = str(error).partition(
            "Pass mode="
        )  # That would be the images' too.
        error = DataError(problem + NO_IDS) if other_mode else error
        hidden = self.private or may_name_patient(item)
        return super()._error_for(place if hidden else printable(item), item, error)


def _turned(mask: Any, size: Size, orientation: int) -> Any:
    if type(mask) is not Picture:
        return turn_upright(mask, orientation)
    return Picture(mask.mode, size, partial(_loaded_upright, mask, orientation))


def _loaded_upright(mask: Picture, orientation: int) -> Any:
    return turn_upright(mask.load(), orientation)
