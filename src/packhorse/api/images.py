"""The operators that decode, crop, resize and normalise images."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from packhorse.api.columns import ColumnOperators, root_folder
from packhorse.api.detection import boxes_on, check_no_geometry, check_not_moved, declared_boxes
from packhorse.collate.rows import RowCollator
from packhorse.errors import PipelineError
from packhorse.media.levels import DTYPES, Levels
from packhorse.messages import listing, show
from packhorse.pipeline import Pipeline
from packhorse.sources.boxes import BoxColumns, box_columns
from packhorse.sources.schema import OBJECT, Role
from packhorse.util import checks
from packhorse.util.arrays import PLAIN_MODES

if TYPE_CHECKING:
    from packhorse.store.jpeg import JpegEncoder

Size = int | tuple[int, int]
Mode = Literal["RGB", "L", "RGBA", "F", "P"]
Fit = Literal["crop", "pad", "stretch", "keep"]
Names = str | Iterable[str] | None
FITS = ("crop", "pad", "stretch", "keep")
_FIT_ADVICE = (
    'An image is always scaled. "crop" then cuts off what is over, "pad" adds borders, "stretch" '
    'changes its shape as "resize" does for slices, and "keep" keeps all of it and its shape.'
)


class ImageOperators(ColumnOperators):
    """The operators on images. They are lazy, and a batch does the work of them all in one go."""

    def images(
        self,
        column: str = "image",
        *,
        size: Size | None = None,
        mode: Mode = "RGB",
        fit: Fit = "crop",
        page: int | None = None,
        window: Literal["file"] | tuple[float, float] | None = None,
        root: str | os.PathLike[str] | None = None,
        boxes: str | None = None,
        box_format: str | None = None,
        per_box: Names = None,
        drawn_on: Literal["upright", "stored"] | None = None,
    ) -> Self:
        """Decode a column of images into Pillow images, whenever a row is read.

        Each is turned upright by its EXIF tag. A batch holds float32 from 0 to 1, B x C x H x W.

        Args:
            column: A column of paths, of files' bytes, or in the form that `datasets` saves.
            size: A side, or `(height, width)`. A JPEG is then decoded at a half, a quarter or an
                eighth of its size where that is enough.
            mode: `"RGB"`, `"L"`, `"RGBA"`, or `"F"` for grey as floats, which keeps a depth of 16
                bits. `"P"` reads masks of class ids, which a batch holds as int64, B x H x W.
            fit: How an image is brought to `size`, as for `resize`. The default cuts out the
                centre.
            page: The page of a TIFF or the frame of an animation, from 0. Without it an animation
                gives its first frame, and a TIFF of several pages is refused. A TIFF's previews are
                not pages.
            window: The values of a DICOM file that are black and white, in real units, such as
                `(-160, 240)`. `"file"` takes the file's own window. By default they are the image's
                least and greatest value.
            root: The folder where relative paths begin. By default they begin beside the table.
            boxes: A column with a list of boxes for each image. They then follow its crops and
                resizes.
            box_format: `"xyxy"`, `"xywh"` or `"cxcywh"` for pixels. With `"relative_"` before it,
                the numbers are shares of the sides.
            per_box: The columns that have a value for each box, such as its class.
            drawn_on: Whether the boxes were drawn on the `"upright"` image or on the `"stored"`
                one, where an EXIF tag makes those differ.

        Example:
            >>> ph.read("labels.csv").images("file", size=(64, 48), mode="L")  # doctest: +SKIP
        """
        from packhorse.media.images import ImageDecoder

        self._check_place("images(column)")
        checks.one_of("mode", mode, (*PLAIN_MODES, "P"))
        checks.one_of("fit", fit, FITS, _FIT_ADVICE)
        window = _grey_window(window, mode)
        if mode == "P":
            check_not_moved(self._pipeline.source, column)
        if boxes is not None:
            decoder = ImageDecoder(
                (column,),
                root_folder(root),
                mode,
                None,
                fit,
                remote=self._remote,
                page=page,
                window=window,
            )
            source = self._pipeline.source
            placed = self._derive(
                declared_boxes(source, decoder, boxes, per_box, box_format, drawn_on)
            )
            return placed.images(
                column, size=size, mode=mode, fit=fit, page=page, window=window, root=root
            )
        if box_format or per_box or drawn_on:
            raise PipelineError(
                "box_format=, per_box= and drawn_on= go with boxes=. Name that column."
            )
        has_boxes = size is not None and boxes_on(self._pipeline.source, (column,))
        if size is not None and (fit == "keep" or has_boxes):
            whole = self.images(column, mode=mode, page=page, window=window, root=root)
            if has_boxes:
                check_no_geometry(whole._pipeline.source, "size=")
            return whole.resize(size, fit=fit, columns=column)
        shape = None if size is None else _shape(size)
        page = None if page is None else checks.whole("page", page, least=0)
        return self._derive(
            ImageDecoder(
                (column,),
                root_folder(root),
                mode,
                shape,
                fit,
                remote=self._remote,
                private=self._pipeline.source.info.about.private_files,
                page=page,
                window=window,
            )
        )

    def random_crop(
        self,
        size: Size,
        *,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        flip: bool = False,
        columns: Names = None,
    ) -> Self:
        """Take a random part of each image, anew each time that it is read, and resize that part.

        Parts are drawn as by torchvision's `RandomResizedCrop`. They are the same on any number of
        workers, and after a resume. All of a row's images and masks get the same crop, so they must
        have one size. Boxes follow their image, and one that is cut away is dropped with its
        values.

        The crop is drawn from the file's header. A JPEG is then decoded at a half, a quarter or an
        eighth of its size where that is enough. It is cropped, resized, flipped and converted
        straight into the batch, on the worker threads.

        Args:
            size: The size of the result: a side, or `(height, width)`.
            scale: The least and the greatest share of the image's area that the part has.
            ratio: The least and the greatest ratio of the part's width to its height.
            flip: Mirror half of the images.
            columns: The columns to crop, if not all images and masks.

        Example:
            >>> ph.read("photos/").random_crop(224, flip=True)  # doctest: +SKIP
        """
        from packhorse.media.image_steps import RandomCrop

        names, boxes = self._framed_columns("random_crop(size)", columns)
        ranges = _range("scale", scale, 1), _range("ratio", ratio, math.inf)
        return self._derive(RandomCrop(names, _shape(size), *ranges, bool(flip), boxes=boxes))

    def resize(
        self, size: Size, *, fit: Fit = "crop", ignore: int = 0, columns: Names = None
    ) -> Self:
        """Bring each image to one size, with its masks and boxes.

        Images are resized bilinearly, with antialiasing, and masks by nearest neighbour. Each byte
        is within 1 of what Pillow's `resize` gives for the same box. Where a JPEG is decoded at a
        smaller scale, sharp edges differ by more: over a photo, the mean difference is mostly below
        2 of 255, and up to 4.

        Args:
            size: A side, or `(height, width)`.
            fit: `"crop"` takes the centre, `"pad"` adds black borders, and `"stretch"` changes the
                shape. `"keep"` keeps the whole image and its shape, so that the shorter side is
                `size`.
            ignore: The class id that the borders of a mask get.
            columns: The columns to resize, if not all images and masks.

        Example:
            >>> ph.read("photos/").resize(256, fit="keep").center_crop(224)  # doctest: +SKIP
        """
        from packhorse.media.image_steps import Resize

        names, boxes = self._framed_columns("resize(size)", columns)
        checks.one_of("fit", fit, FITS, _FIT_ADVICE)
        return self._derive(Resize(names, _shape(size), fit, border=_class_id(ignore), boxes=boxes))

    def center_crop(self, size: Size, *, ignore: int = 0, columns: Names = None) -> Self:
        """Cut out the centre of each image, with its masks and boxes. Nothing is resized.

        Args:
            size: A side, or `(height, width)`. An image that is smaller gets black borders.
            ignore: The class id that the borders of a mask get.
            columns: The columns to crop, if not all images and masks.
        """
        from packhorse.media.image_steps import CenterCrop

        names, boxes = self._framed_columns("center_crop(size)", columns)
        return self._derive(CenterCrop(names, _shape(size), border=_class_id(ignore), boxes=boxes))

    def normalize(
        self, mean: float | Sequence[float], std: float | Sequence[float], *, columns: Names = None
    ) -> Self:
        """Scale images from 0 to 1, subtract a mean, and divide by a standard deviation.

        A row then holds float32, C x H x W, so any crop or resize must come first. Transforms of
        tensors, such as torchvision's `RandomErasing`, may follow. Masks stay as they are.

        Args:
            mean: One number for all channels or one for each, on the scale from 0 to 1.
            std: The standard deviation, in the same form.
            columns: The columns to normalize, if not all images.

        Example:
            >>> ph.read("photos/", size=224).normalize(0.5, 0.25)  # doctest: +SKIP
        """
        from packhorse.media.image_steps import Normalize

        names = self._image_columns("normalize(mean, std)", columns, Role.IMAGE)
        means, spreads = _numbers("mean", mean), _numbers("std", std)
        if len({len(means), len(spreads)} - {1}) > 1 or min(spreads) <= 0:
            raise PipelineError(
                "normalize takes a mean and a std above 0, for all channels or for each; found "
                f"{show(mean)} and {show(std)}."
            )
        if max(means) > 1 < max(spreads):
            raise PipelineError(
                f"Pixels go from 0 to 1 when they are normalized, and the mean is {show(mean)}. Divide "
                "mean and std by 255."
            )
        both = np.broadcast_arrays(means, spreads)
        return self._derive(Normalize(names, Levels(*(tuple(each.tolist()) for each in both))))  # type: ignore[arg-type]

    def _jpeg_encoder(
        self, images: str | None, quality: int | None, format: str = "store"
    ) -> "JpegEncoder | None":
        """Check the options with which ``cache`` and ``save`` keep images as JPEG."""
        checks.one_of("images", images, (None, "jpeg"))
        if images is None:
            if quality is not None:
                raise PipelineError('quality= is for JPEG. Pass images="jpeg" with it.')
            return None
        from packhorse.store.jpeg import JpegEncoder

        if format != "store":
            raise PipelineError(
                f'images="jpeg" is for a store, and not for {format}. Leave it out.'
            )
        quality = 90 if quality is None else checks.whole("quality", quality, most=100)
        schema = self._pipeline.source.schema
        columns = tuple(
            each.name
            for each in schema
            if (each.role, each.dtype) == (Role.IMAGE, OBJECT) and "mask" not in each.name.lower()
        )
        if not columns:
            raise PipelineError(
                f'images="jpeg" needs a column of Pillow images that are no masks, and there is none '
                f"among {listing(schema.names)}. Decode with .images(column) first, and put "
                ".normalize() and any map that makes tensors afterwards."
            )
        return JpegEncoder(columns, quality)

    def _framed_columns(self, call: str, columns: Names) -> tuple[tuple[str, ...], BoxColumns]:
        """Return all the columns that a crop or a resize changes, and the boxes among them."""
        source = self._pipeline.source
        if columns is not None:  # Boxes follow their image, whether or not they are named.
            columns = [
                name for name in self._check_columns(columns) if name not in box_columns(source)
            ]
        images = self._image_columns(call, columns, Role.IMAGE, Role.MASK)
        if columns is None:
            check_no_geometry(source, f".{call.partition('(')[0]}()")
        boxes = boxes_on(source, images)
        return (*images, *(name for key, each in boxes.items() for name in (key, *each))), boxes

    def _image_columns(self, call: str, columns: Names, *roles: Role) -> tuple[str, ...]:
        """Return the columns that a call is for: those that are named, or all that have some roles."""
        self._check_place(call)
        schema, name = self._pipeline.source.schema, call.partition("(")[0]
        names = schema.having(*roles) if columns is None else self._check_columns(columns)
        if not names or (columns is None and not schema.having(Role.IMAGE)):
            raise PipelineError(
                f".{name}() needs a column of images, and there is none among {listing(schema.names)}. "
                "Decode paths or bytes with .images(column) first."
            )
        for each in map(schema.__getitem__, names):
            if each.ndim is not None and (each.dtype, each.ndim) != (OBJECT, 2):
                raise PipelineError(
                    f".{name}() takes Pillow images, and {show(each.name)} holds none. Decode with "
                    ".images(), then crop or resize, then normalize, before any map that makes tensors."
                )
        return tuple(names)


def with_image_type(pipeline: Pipeline, dtype: Any) -> Pipeline:
    """Return a batched pipeline whose images get a type, which is a name or one of torch or NumPy."""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    checks.one_of("dtype", name, DTYPES)
    schema, collator = pipeline.source.schema, pipeline.collator
    typed = tuple(schema.having(Role.IMAGE))
    if not typed or not isinstance(collator, RowCollator):
        raise PipelineError(
            "dtype= is for a column of images that .batch() stacks itself, and there is none. Leave it "
            "out, and convert the batch in your loop."
        )
    if name == "uint8" and any(schema[each].dtype == np.float32 for each in typed):
        raise PipelineError(
            'Normalized images don\'t fit dtype="uint8", so leave it out. With device= on the Loader, '
            "they still reach the device as bytes."
        )
    return replace(pipeline, collator=replace(collator, images=True, dtype=name, typed=typed))


def _shape(size: Size) -> tuple[int, int]:
    height, width = checks.sides("size", size, 2, 2**14)
    return height, width


def _grey_window(window: Any, mode: str) -> Literal["file"] | tuple[float, float] | None:
    if window is None:
        return None
    if mode == "P":
        raise PipelineError('mode="P" keeps the numbers of a mask, so it has no window=.')
    if isinstance(window, str):
        checks.one_of("window", window, ("file",))
        return "file"
    if len(ends := _numbers("window", window)) != 2 or ends[0] >= ends[1]:
        raise PipelineError(
            f"window must be a least and a greatest value, such as (-160, 240); found {show(window)}."
        )
    return ends[0], ends[1]


def _class_id(ignore: int) -> int:
    return checks.whole("ignore", ignore, least=-(2**31), most=2**31 - 1)


def _numbers(name: str, given: Any) -> list[float]:
    """Return one finite number, or several, as a list."""
    try:
        numbers = np.asarray(given, np.float64).reshape(-1)
    except (TypeError, ValueError):
        numbers = np.empty(0)
    if not len(numbers) or not np.isfinite(numbers).all():
        raise PipelineError(f"{name} must be numbers, found {show(given)}.")
    return list(numbers.tolist())


def _range(name: str, given: Any, most: float) -> tuple[float, float]:
    ends = _numbers(name, given)
    if len(ends) != 2 or not 0 < ends[0] <= ends[1] <= most:
        upper = "" if most == math.inf else f" and at most {most}"
        raise PipelineError(
            f"{name} must be a least and a most, both above 0{upper}; found {show(given)}."
        )
    return ends[0], ends[1]
