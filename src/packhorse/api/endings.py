"""The ends of pipelines that Datasets and streams share: packs, and padded chats.

A Dataset's rows are checked here, before the first step. A stream's are checked as they come.
"""

from dataclasses import replace

from packhorse.collate.chats import ChatCollator
from packhorse.collate.limits import SampleLimits, check_rule
from packhorse.collate.packs import PackCollator
from packhorse.collate.padding import PaddingRule
from packhorse.collate.shapes import ShapeProbe
from packhorse.collate.vision import LLAVA, OWN, QWEN
from packhorse.errors import PipelineError
from packhorse.pipeline import Pipeline
from packhorse.plan.batchers import Packer
from packhorse.sources.documents import check_documents
from packhorse.sources.loss_masks import has_masks
from packhorse.sources.sampling import is_prompts
from packhorse.sources.schema import CHOSEN, DOCUMENT_COLUMNS, IMAGES, SAMPLE_COLUMNS
from packhorse.store.metadata import Vision
from packhorse.util.arrays import TOKENS


def pack_documents(pipeline: Pipeline, packer: Packer, layout: str | None) -> Pipeline:
    """Return the pipeline that packs documents, which are token ids and any masks of them."""
    source = pipeline.source
    # Which masks a stream's rows have is not known beforehand.
    columns = DOCUMENT_COLUMNS if source.info.streamed or has_masks(source) else (TOKENS,)
    if not source.info.streamed:
        check_documents(source, packer.length if packer.overflow == "error" else None, columns)
    collator = PackCollator(
        length=packer.length,
        flat=layout == "flat",
        packed_columns=columns,
        pad_id=source.info.vocabulary.pad_id,
    )
    return replace(pipeline, batcher=packer, collator=collator)


def pack_samples(
    pipeline: Pipeline,
    packer: Packer,
    overflow: str | None,
    layout: str | None,
    dummy_image: bool,
    chats: tuple[str, ...] = (),
) -> Pipeline:
    """Return the pipeline that packs samples. In a mixture, ``chats`` names the sources of chats."""
    source = pipeline.source
    if not source.info.streamed:
        check_documents(source, columns=SAMPLE_COLUMNS)
    vision = vision_of(pipeline, dummy_image)
    limits = SampleLimits(
        packer.length, packer.max_images, overflow, True, pipeline.overflows, chats
    )
    if vision is None:
        flat, own_model = False, source.info.about.chat is None and IMAGES in source.schema
    else:
        flat, own_model = vision.family in (LLAVA, QWEN), vision.family == OWN
    collator = PackCollator(
        length=packer.length,
        flat=flat if layout is None else layout == "flat",
        packed_columns=SAMPLE_COLUMNS,
        pad_id=source.info.vocabulary.pad_id,
        limits=limits,
        vision=vision,
        dummy_image=bool(dummy_image),
        own_model=own_model,
    )
    # A long row that the limits let through whole is a document, which is to be split.
    packer = replace(packer, overflow="split")
    return _with_limits(replace(pipeline, batcher=packer, collator=collator), limits)


def pad_chats(
    pipeline: Pipeline,
    padding: PaddingRule,
    overflow: str | None,
    dummy_image: bool,
    pad_id: int | None,
    probe: ShapeProbe,
) -> Pipeline:
    """Return the pipeline that pads each chat in a row of its own."""
    vision = vision_of(pipeline, dummy_image)
    limits = SampleLimits(padding.limit, None, overflow, False, prompts=is_prompts(pipeline.source))
    collator = ChatCollator(
        padding=padding,
        probe=probe,
        pad_id=pipeline.pad_id if pad_id is None else pad_id,
        limits=limits,
        vision=vision,
        dummy_image=bool(dummy_image),
        own_model=vision is not None and vision.family == OWN,
    )
    batcher = replace(pipeline.batcher, limit=padding.limit)
    return _with_limits(replace(pipeline, batcher=batcher, collator=collator), limits)


def vision_of(pipeline: Pipeline, dummy_image: bool) -> Vision | None:
    """Return how the rows' model takes images. Refuse ``dummy_image`` if that is not known."""
    chat = pipeline.source.info.about.chat
    vision = None if chat is None else chat.vision
    if dummy_image and vision is None:
        raise PipelineError(
            "dummy_image= needs to know the model's images. Make the rows with .chat(processor), or "
            "with .chat(tokenizer, image_tokens=)."
        )
    return vision


def _with_limits(pipeline: Pipeline, limits: SampleLimits) -> Pipeline:
    source = pipeline.source
    if not source.info.streamed:
        check_rule(limits.overflow, CHOSEN in source.schema)
        limits.check(source)
    return replace(pipeline, limits=limits)
