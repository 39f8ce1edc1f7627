"""Checking the arguments of the operators that a Dataset and a Stream share."""

from typing import TYPE_CHECKING, Any

from packhorse.api.chain import LONGEST
from packhorse.errors import PipelineError
from packhorse.plan.batchers import Packer
from packhorse.plan.order import Shuffle
from packhorse.plan.overflow import OVERFLOWS
from packhorse.plan.packers import method_for
from packhorse.sources.windows import WindowShape
from packhorse.util import checks
from packhorse.util.collector import no_collections

if TYPE_CHECKING:
    from packhorse.text.encoder import Encoder


def seed_of(seed: int) -> int:
    """Check a ``seed``, which must fit 64 bits, and return it."""
    return checks.whole("seed", seed, least=0, most=2**64 - 1)


def shuffle_of(
    seed: int, buffer: int | None, open_blocks: int | None, lanes: int | None
) -> Shuffle:
    """Check the arguments of ``shuffle``, and return its order."""
    return Shuffle(
        seed_of(seed),
        buffer=None if buffer is None else checks.whole("buffer", buffer, most=2**23),
        open_blocks=None
        if open_blocks is None
        else checks.whole("open_blocks", open_blocks, most=4096),
        lanes=None if lanes is None else checks.whole("lanes", lanes, most=2**14),
    )


def shape_of(
    length: int,
    stride: int | None,
    tail: str,
    labels: bool | None,
    within: bool,
    isolate: bool = False,
    layout: str | None = None,
) -> WindowShape:
    """Check the arguments of ``windows``, and return its shape."""
    length = checks.whole("length", length, most=LONGEST)
    stride = length if stride is None else checks.whole("stride", stride, most=2**48)
    checks.one_of("tail", tail, ("drop", "pad"))
    checks.one_of("isolate", isolate, (False, True))
    advice = "A window learns its own tokens, and has no other column."
    checks.one_of("labels", labels := isolate if labels is None else labels, (False, True), advice)
    checks.one_of("layout", "rows" if layout is None else layout, ("rows", "flat"))
    if isolate and not labels:
        raise PipelineError(
            "Isolated windows have the unshifted labels of a pack, and no targets. Leave out labels=."
        )
    if (flat := layout == "flat") and not isolate:
        raise PipelineError(
            'layout="flat" puts all windows in one row, where only the keys of a pack keep them '
            "apart. Pass isolate=True too, or leave out layout=."
        )
    pad = tail == "pad"
    return WindowShape(length, stride, pad, bool(labels), bool(within), bool(isolate), flat)


def packer_of(
    length: int,
    method: str | None,
    overflow: Any,
    window: int,
    layout: str | None,
    images: int | None,
    align: int | None = None,
) -> Packer:
    """Check the arguments of ``pack``, and return its batcher. ``images`` is its ``max_images``."""
    length = checks.whole("length", length, most=LONGEST)
    most = None if images is None else checks.whole("max_images", images, least=0, most=LONGEST)
    method, overflow = (
        method_for(method, most is not None),
        "split" if overflow is None else overflow,
    )
    checks.one_of("overflow", overflow, OVERFLOWS)
    checks.one_of("layout", "rows" if layout is None else layout, ("rows", "flat"))
    window = checks.whole("window", window)
    align = None if align is None else checks.whole("align", align, most=LONGEST)
    if align and length % align:
        raise PipelineError(
            f"A pack's length must be a multiple of align={align}, found {length:,}. Use "
            f".pack({max(align, length - length % align)}, align={align})."
        )
    return Packer(
        window=window, length=length, method=method, overflow=overflow, max_images=most, align=align
    )


@no_collections()
def encoder_for(tokenizer: Any, version: str | int | None) -> "Encoder":
    """Return the encoder for any tokenizer that ``tokenize`` takes."""
    from packhorse.fitted.vocab import Vocab
    from packhorse.text.resolve import resolve

    if Vocab.is_saved_at(tokenizer):
        tokenizer = Vocab.load(tokenizer)
    if isinstance(tokenizer, Vocab):
        return tokenizer._encoder()
    return resolve(tokenizer, None if version is None else str(version))


def in_place_error(operator: str) -> PipelineError:
    """Return the error for an operator that can't follow data that is read by blocks."""
    return PipelineError(
        f".{operator}() jumps between rows, so it would decode a block for each. Put .cache() "
        "before it, or for Parquet leave out cache=False."
    )
