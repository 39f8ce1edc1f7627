"""Decoding images: upright, in one mode, and of one size if that is asked for."""

import io
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import IO, TYPE_CHECKING, Any

from PIL import Image, UnidentifiedImageError

from packhorse import limits
from packhorse.errors import DataError
from packhorse.formats.dicom import HEAD, is_dicom
from packhorse.media.decoder import Decoder
from packhorse.media.dicom_images import GreyWindow, dicom_size, open_dicom
from packhorse.media.picture import Decoded, Picture, decode_jpeg, row_value
from packhorse.media.pixels import PixelFormat, convert_mode, to_class_ids
from packhorse.messages import count
from packhorse.sources.columns import Columns
from packhorse.sources.schema import OBJECT, Field, Role
from packhorse.sources.steps import StepRows
from packhorse.sources.visit import spread

if TYPE_CHECKING:
    from packhorse.store.metadata import DatasetMetadata

# Pillow would also hand a file to Ghostscript, if its first bytes asked for that.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF")
_SUBFILE, _DESCRIPTION, _ORIENTATION, _SUB_IMAGES = 254, 270, 274, 330
_PREVIEW_OR_MASK = 0b101
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_QUICK_MODES = (("RGB", "RGB"), ("RGB", "L"), ("L", "L"))
"""The modes, as asked for and as stored, in which libjpeg-turbo alone gives what Pillow does."""
_HELD_BYTES = 1 << 20
"""A larger file is read again when it is decoded, so that a batch never holds many."""
_TAG_CHUNKS = (b"eXIf", b"Raw profile type", b"XML:com")
"""How a PNG's chunks begin that may turn it. They may follow its pixels."""


@dataclass(frozen=True)
class ImageDecoder(Decoder):
    """Decode image files to upright Pillow images of one mode. ``shape`` is a height and a width."""

    mode: str
    shape: tuple[int, int] | None
    fit: str
    page: int | None = field(default=None, kw_only=True)
    window: GreyWindow = field(default=None, kw_only=True)

    noun = "image"

    @property
    def role(self) -> Role:
        """Whether the pixels are colours or class ids, which must never be blended."""
        return Role.MASK if self.mode == "P" else Role.IMAGE

    def output(self, given: Field) -> Field:
        return Field(given.name, self.role, OBJECT, 2)

    def options(self) -> dict[str, Any]:
        page = {} if self.page is None else {"page": self.page}
        window = {} if self.window is None else {"window": self.window}
        return {"mode": self.mode, "shape": self.shape, "fit": self.fit, **page, **window}

    def describe(self) -> str:
        size = "" if self.shape is None else f", {self.shape[0]} by {self.shape[1]} ({self.fit})"
        return f"decoded as images in {self.mode}{size}"

    def __call__(self, columns: Columns, rows: StepRows) -> Columns:
        if self.shape is not None or not rows.visit.deferred:
            return super().__call__(columns, rows)
        items = [item for item, _ in self.locate(columns, rows.source, rows.numbers)]

        def put_off(at: int) -> Any:
            place = partial(rows.place, at)
            return self.guarded(items[at], place, self._picture, items[at], place)

        return {self.inputs[0]: self._read_headers(put_off, len(items), rows)}

    def _read_headers(self, read: Callable[[int], Any], total: int, rows: StepRows) -> list[Any]:
        """Call a function that reads a header for each row.

        Headers are read under the GIL, so more threads help only while they wait for a server.
        """
        every = range(total)
        return spread(rows.visit, read, every) if self.remote else list(map(read, every))

    def _picture(self, item: Any, place: Callable[[], str]) -> Any:
        """Read a file's header, and return the picture that decodes the rest when it is needed."""
        if not isinstance(item, str | bytes):
            return self._decode_or_convert(item, {})
        with self.open_item(item) as stream:
            data = stream.read()
        image = self._open(io.BytesIO(data))
        if image.format not in ("JPEG", "MPO") and (image.format != "PNG" or _may_turn(data)):
            return self._prepare(image)
        size, orientation = _upright(image, Image.Image.getexif(image))
        held = item if len(data) > _HELD_BYTES and self.remote is None else data
        load = partial(self.guarded, item, place, self._decode_or_convert, held, {})
        quick = None
        if image.format != "PNG" and not self.page and (self.mode, image.mode) in _QUICK_MODES:
            quick = partial(self._decode_jpeg, held, image.size, orientation)
        return Picture(self.mode, size, load, quick)

    def _decode_jpeg(
        self, item: str | bytes, size: tuple[int, int], orientation: int, spare: float
    ) -> Decoded | None:
        """Decode a file by ``decode_jpeg``. One that can't be read is left to Pillow too."""
        try:
            with self.open_item(item) as stream:
                return decode_jpeg(stream.read(), self.mode, size, orientation, spare)
        except (ValueError, OSError):
            return None

    def decode(self, stream: IO[bytes], row: Mapping[str, Any]) -> Image.Image:
        return self._prepare(self._open(stream))

    def _open(self, stream: IO[bytes]) -> Image.Image:
        if _holds_dicom(stream):
            return open_dicom(stream, self.page, self.window, self.mode == "P")
        if self.window is not None:
            raise DataError("window= is for DICOM files, and this is none. Leave it out.")
        return _open_image(stream, self.page)

    def convert_decoded(self, value: Any) -> Image.Image | None:
        value = row_value(value)
        return self._prepare(value, draft=False).copy() if isinstance(value, Image.Image) else None

    def _prepare(self, image: Image.Image, draft: bool = True) -> Image.Image:
        """Bring an opened image to the mode and the size that are asked for, and turn it upright."""
        stored = PixelFormat.of(image)
        if image.format == "TIFF":  # Pillow turns these itself, as it loads them.
            image.load()
        orientation = image.getexif().get(_ORIENTATION, 1)
        size = None
        if self.shape is not None:
            size = self.shape if orientation in _SIDEWAYS else self.shape[::-1]
            if draft:  # A JPEG is decoded at a half, a quarter or an eighth, if that is enough.
                image.draft(None, self._scaled_size(image.size, size))
        image.load()
        if self.mode == "P":
            image = to_class_ids(image, stored)
        else:
            image = convert_mode(image, self.mode, stored)
        if size is not None:
            image = self._resize(image, size)
        image = turn_upright(image, orientation)
        if self.shape is not None and image.size != self.shape[::-1]:
            height, width = self.shape
            left, top = (width - image.width) // 2, (height - image.height) // 2
            image = image.crop((-left, -top, width - left, height - top))  # What lies outside is 0.
        # A plain image, with no file behind it and no tag that would have it turned again.
        plain = image.copy() if type(image) is not Image.Image else image
        plain.info = {}
        return plain

    def _scaled_size(self, current: tuple[int, int], size: tuple[int, int]) -> tuple[int, int]:
        """Return the size of the whole image once it is scaled to fit."""
        if self.fit == "stretch":
            return size
        scale = (max if self.fit == "crop" else min)(size[0] / current[0], size[1] / current[1])
        return max(1, round(current[0] * scale)), max(1, round(current[1] * scale))

    def _resize(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        smooth = Image.Resampling.NEAREST if self.role is Role.MASK else Image.Resampling.BILINEAR
        if self.fit == "crop":
            scale = min(image.width / size[0], image.height / size[1])
            left = max(0.0, (image.width - size[0] * scale) / 2)
            top = max(0.0, (image.height - size[1] * scale) / 2)
            return image.resize(size, smooth, (left, top, image.width - left, image.height - top))
        return image.resize(self._scaled_size(image.size, size), smooth)

    def about(self, about: "DatasetMetadata") -> "DatasetMetadata":
        return about.changed(images=True)

    def size(self) -> int:
        return 4 << 20 if self.shape is None else 4 * self.shape[0] * self.shape[1]


def _holds_dicom(stream: IO[bytes]) -> bool:
    head = stream.read(HEAD)
    stream.seek(0)
    return is_dicom(head)


def _open_image(stream: IO[bytes], page: int | None = None) -> Image.Image:
    """Open an image at the right page, without decoding its pixels."""
    limit = limits.IMAGE_PIXELS
    if limit.variable in os.environ:  # Unlike a script's setting, the variable reaches workers.
        Image.MAX_IMAGE_PIXELS = limit.value / 2  # type: ignore[assignment]  # It refuses at twice.
    try:
        image = Image.open(stream, formats=_FORMATS)
    except Image.DecompressionBombError as error:
        raise ValueError(f"{error} {limit.remedy}") from None
    except UnidentifiedImageError:
        raise ValueError(f"it is none of {', '.join(_FORMATS)}") from None
    if image.format == "TIFF" or page:
        _seek_page(image, page)
    return image


def _seek_page(image: Any, page: int | None) -> None:
    """Go to a page of a file, or to its only one. A TIFF's smaller copies are not pages."""
    pages = list(range(getattr(image, "n_frames", 1)))
    if image.format == "TIFF":
        tags = image.tag_v2
        pages = [n for n in pages if image.seek(n) or not tags.get(_SUBFILE, 0) & _PREVIEW_OR_MASK]
        image.seek(0)
        if not pages and _SUB_IMAGES in tags:
            raise ValueError("all but a preview is in a camera's raw format")
        pages = pages or [0]
        # ImageJ lists only the first page of a very large stack.
        stack = re.match(r"ImageJ=.*\nimages=(\d+)", str(tags.get(_DESCRIPTION)))
        if page is None and (total := max(len(pages), int(stack[1]) if stack else 0)) > 1:
            raise DataError(
                f"the TIFF has {total:,} pages, and a row holds one image. Choose one, as with "
                "page=0, or read the stack with ph.volumes(paths, load=your_function)."
            )
    if (page or 0) >= len(pages):
        raise DataError(f"page={page} counts from 0, and the file has {count(len(pages), 'page')}.")
    image.seek(pages[page or 0])


def turn_upright(image: Image.Image, orientation: int) -> Image.Image:
    """Turn or mirror an image as an EXIF orientation asks."""
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def read_header(stream: IO[bytes], page: int | None) -> tuple[tuple[int, int], int]:
    """Return the width and the height that a file's image will have, and its EXIF orientation."""
    if _holds_dicom(stream):
        return dicom_size(stream), 1
    image, late = _open_image(stream, page), False
    if image.format == "PNG":  # Its own method decodes it, which only a tag is worth.
        stream.seek(0)
        late = _may_turn(stream.read())
    return _upright(image, image.getexif() if late else Image.Image.getexif(image))


def upright_size(stream: IO[bytes]) -> tuple[int, int]:
    """Return the height and the width that a file's image will have, without decoding most files."""
    (width, height), _ = read_header(stream, None)
    return height, width


def _may_turn(png: bytes) -> bool:
    """Return whether a PNG may have a chunk that turns it."""
    return any(chunk in png for chunk in _TAG_CHUNKS)


def _upright(image: Image.Image, tags: Image.Exif) -> tuple[tuple[int, int], int]:
    """Return an opened image's width and height once it is upright, and its orientation, 1 to 8."""
    orientation = tags.get(_ORIENTATION)
    # A TIFF's size is turned already.
    sideways = image.format != "TIFF" and orientation in _SIDEWAYS
    return image.size[::-1] if sideways else image.size, orientation if orientation in _TURNS else 1
