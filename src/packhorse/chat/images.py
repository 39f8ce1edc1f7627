"""Expanding the placeholder of a chat's image to all its tokens, from the image's header alone."""

import io
import os
from typing import Any

from PIL import Image

from packhorse.collate.vision import FAMILIES, LLAVA, OWN, QWEN, TILES
from packhorse.errors import DataError, Fault, TokenizerError
from packhorse.media.decoder import path_in
from packhorse.media.images import ImageDecoder, upright_size
from packhorse.messages import described, printable, show
from packhorse.store.metadata import Vision

_PLACEHOLDERS = ("<image>", "<|image|>", "<|image_pad|>")


class ImageExpander:
    """Gives the text that an image becomes for one model. ``token`` is the template's placeholder."""

    def __init__(self, model: Any, vision: Vision, token: str) -> None:
        self._model, self.vision, self.token = model, vision, token
        self._by_tiling: dict[Any, str] = {}
        self._by_size: dict[tuple[int, int], str] = {}
        self._decoder = ImageDecoder(("images",), None, "RGB", None, "stretch")

    def expand(self, image: Any, folder: str, root: str) -> tuple[dict[str, Any], str]:
        """Return an image as a store keeps it, with a relative path from ``root``, and its text."""
        if isinstance(image, Image.Image):
            # It is kept upright and as RGB, which is what is made of a file in any case.
            upright: Any = self._decoder.convert_decoded(image)
            upright.save(stream := io.BytesIO(), "PNG", compress_level=1)
            image = stream.getvalue()
        item = image if isinstance(image, bytes) else path_in(folder, image)
        try:
            with self._decoder.open_item(item) as opened:
                size = upright_size(opened)
        except MemoryError:
            raise
        except Exception as error:  # Decoders raise every kind for a damaged file.
            cause = printable(getattr(error, "strerror", None) or error).rstrip(".")
            remedy = "Mend it."
            if isinstance(error, FileNotFoundError):
                remedy = "If the paths are relative to another folder, name it with root=."
            what = "an image's bytes" if isinstance(item, bytes) else f"the image {show(item)}"
            raise Fault(f"{what} can't be read: {cause}. {remedy}") from None
        if isinstance(item, bytes):
            return {"bytes": item, "path": None}, self._expansion(size)
        path = item if os.path.isabs(image) else os.path.relpath(item, root).replace(os.sep, "/")
        return {"bytes": None, "path": path}, self._expansion(size)

    def _expansion(self, size: tuple[int, int]) -> str:
        if self.vision.family == OWN:
            return self.token * self.vision.tokens
        if size not in self._by_size:
            try:
                self._by_size[size] = self._ask_processor(*size)
            except ValueError as error:
                raise Fault(
                    f"the processor refuses an image {size[0]:,} high and {size[1]:,} wide "
                    f"({described(error)}). Resize it."
                ) from None
        return self._by_size[size]

    def _ask_processor(self, height: int, width: int) -> str:
        """Find the text for an image of some size. The processor runs on one blank image a tiling."""
        model, family = self._model, self.vision.family
        tiling: Any = None
        if family != LLAVA:
            tiling = model.image_processor.get_number_of_image_patches(height, width, {})
        elif not getattr(model.image_processor, "do_center_crop", True):
            tiling = height, width
        if family == QWEN:
            return self.token * (int(tiling or 0) // self.vision.patch**2)
        if tiling not in self._by_tiling:
            blank = Image.new("RGB", (width, height))
            inputs = model(text=[self.token], images=[[blank]], add_special_tokens=False)
            ids = inputs["input_ids"][0]
            spellings = model.tokenizer.convert_ids_to_tokens(list(map(int, ids)))
            self._by_tiling[tiling] = model.tokenizer.convert_tokens_to_string(spellings)
        return self._by_tiling[tiling]


def image_expander_for(
    model: Any, tokens: int | None, token: str | None, size: Any
) -> ImageExpander | None:
    """Return the expander for a processor, or for so many ``tokens`` an image; or None for neither."""
    tokenizer = getattr(model, "tokenizer", model)
    family = next(
        (FAMILIES[k.__name__] for k in type(model).__mro__ if k.__name__ in FAMILIES), None
    )
    if tokens is None and family is None:
        return None
    added = tokenizer.get_added_vocab()
    model_token = getattr(model, "image_token", None)
    token = token or (
        str(model_token)
        if model_token
        else next((t for t in _PLACEHOLDERS if t in added), "<image>")
    )
    if token not in added:
        raise TokenizerError(
            f"The tokenizer has no token {show(token)} to stand for images. Name one with "
            f"image_token=, or add it: tokenizer.add_tokens([{show(token)}], special_tokens=True)."
        )
    if tokens is not None:
        return ImageExpander(model, Vision(OWN, added[token], tokens, size=size), token)
    processor, patch = model.image_processor, 1
    if family == TILES:
        tokens = model.image_seq_len
    elif family == QWEN:
        tokens, patch = 0, processor.merge_size
    elif (patch := model.patch_size) is None:
        raise DataError(
            "The processor has no patch_size. Set it to that of the model's vision tower."
        )
    else:
        drops_first = model.vision_feature_select_strategy == "default"
        tokens = model.num_additional_image_tokens - drops_first
    kind = type(processor)
    if not kind.__module__.startswith("transformers."):
        raise TokenizerError(
            f"{type(processor).__name__} is not one of Transformers' image processors. For a model of "
            "your own, pass image_tokens=."
        )
    settings = processor.to_json_string()
    return ImageExpander(
        model, Vision(str(family), added[token], tokens, patch, kind.__name__, settings), token
    )
