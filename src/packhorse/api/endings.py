"""The ends of pipelines that Datasets and streams share: packs, padded chats, and groups of rows.

A Dataset's rows are checked here, before the first step. A stream's are checked as they come.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from packhorse.collate.chats import ChatCollator
from packhorse.collate.kept import kept_columns
from packhorse.collate.limits import SampleLimits, check_rule
from packhorse.collate.packs import (
    ALIGNED_BOUNDS,
    BOUNDS,
    PACK_COLUMNS,
    PackCollator,
    aligned_pairs_error,
)
from packhorse.collate.padding import PaddingRule
from packhorse.collate.shapes import ShapeProbe
from packhorse.collate.vision import LLAVA, OWN, QWEN
from packhorse.errors import PipelineError
from packhorse.messages import count, show
from packhorse.passes.column_passes import column_keys
from packhorse.pipeline import Pipeline
from packhorse.plan.batchers import Packer
from packhorse.plan.groups import Repeater, UniqueBatcher
from packhorse.sources.documents import check_documents
from packhorse.sources.loss_masks import has_masks
from packhorse.sources.planned import SplitDocuments
from packhorse.sources.sampling import is_prompts
from packhorse.sources.schema import (
    ATTENTION,
    CHOSEN,
    DOCUMENT_COLUMNS,
    IMAGES,
    SAMPLE_COLUMNS,
    SPANS,
)
from packhorse.store.metadata import Vision
from packhorse.util import checks
from packhorse.util.arrays import TOKENS
from packhorse.util.hashing import digest_bytes

_PACK_KEYS = (*PACK_COLUMNS, *BOUNDS, ATTENTION, IMAGES, SPANS, "use_cache", "segment_ids")


def _reserved_keys(packer: Packer) -> tuple[str, ...]:
    return _PACK_KEYS + ALIGNED_BOUNDS if packer.align else _PACK_KEYS


def pack_documents(pipeline: Pipeline, packer: Packer, layout: str | None, keep: Any) -> Pipeline:
    """Return the pipeline that packs documents, which are token ids and any masks of them."""
    source = pipeline.source
    # Which masks a stream's rows have is not known beforehand.
    columns = DOCUMENT_COLUMNS if source.info.streamed or has_masks(source) else (TOKENS,)
    kept = kept_columns(source, keep, _reserved_keys(packer))
    if not source.info.streamed:
        limit = packer.length if packer.overflow == "error" else None
        check_documents(source, limit, (*columns, *(each.name for each in kept)))
    collator = PackCollator(
        length=packer.length,
        flat=layout == "flat",
        align=packer.align,
        packed_columns=columns,
        kept_columns=kept,
        pad_id=source.info.vocabulary.pad_id,
    )
    return _with_one_draw(replace(pipeline, batcher=packer, collator=collator), packer)


def pack_samples(
    pipeline: Pipeline,
    packer: Packer,
    overflow: str | None,
    layout: str | None,
    dummy_image: bool,
    keep: Any,
    chats: tuple[str, ...] = (),
) -> Pipeline:
    """Return the pipeline that packs samples. In a mixture, ``chats`` names the sources of chats."""
    source = pipeline.source
    kept = kept_columns(source, keep, _reserved_keys(packer))
    if not source.info.streamed:
        if packer.align and CHOSEN in source.schema:
            raise aligned_pairs_error()
        check_documents(source, columns=(*SAMPLE_COLUMNS, *(each.name for each in kept)))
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
        align=packer.align,
        packed_columns=SAMPLE_COLUMNS,
        kept_columns=kept,
        pad_id=source.info.vocabulary.pad_id,
        limits=limits,
        vision=vision,
        dummy_image=bool(dummy_image),
        own_model=own_model,
    )
    # A long row that the limits let through whole is a document, which is to be split.
    packer = replace(packer, overflow="split")
    pipeline = _with_one_draw(replace(pipeline, batcher=packer, collator=collator), packer)
    return _with_limits(pipeline, limits)


def _with_one_draw(pipeline: Pipeline, packer: Packer) -> Pipeline:
    """Have all pieces of a document come from one draw. A stream's maps run once, before the plan."""
    source = pipeline.source
    if packer.overflow != "split" or source.info.streamed or not source.info.user_code:
        return pipeline
    return replace(pipeline, source=SplitDocuments(source, packer.length))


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


def with_copies(pipeline: Pipeline) -> Pipeline:
    """Return a batched pipeline whose units are as many copies of a row as lie in one batch."""
    copies, size = pipeline.copies, pipeline.size or 1
    if size % copies == 0:
        return replace(pipeline, size=size // copies, unit_copies=copies)
    if copies % size or pipeline.source.info.streamed:
        other = "" if pipeline.source.info.streamed else ", or divide it"
        raise PipelineError(
            f"Batches of {size:,} would part the {copies:,} copies of a row. Their size must be a "
            f"multiple of {copies:,}{other}."
        )
    repeater = Repeater(limit=pipeline.batcher.limit, times=copies // size)
    return replace(pipeline, batcher=repeater, size=1, unit_copies=size)


def with_unique_keys(pipeline: Pipeline, columns: tuple[str, ...]) -> Pipeline:
    """Return a batched pipeline in which no two rows of a batch share a value in some columns."""
    source, size = pipeline.source, pipeline.size or 1
    if pipeline.packed or pipeline.windows is not None or pipeline.unit_copies < pipeline.copies:
        raise PipelineError(
            "unique= is for batches of rows, and not for packs, windows or copies that fill several "
            "batches. Leave it out."
        )
    for name in columns:
        checks.has_column(name, source.schema.names)
    if TOKENS in columns and source.info.about.never_masked:
        raise _drawn_keys(TOKENS)
    batcher = UniqueBatcher(
        limit=pipeline.batcher.limit,
        size=size,
        max_tokens=None,
        jitter=0.0,
        drop_last=pipeline.drop_last,
        columns=columns,
    )
    if not source.info.streamed:
        keys = column_keys(source, columns)
        if source.info.random and (drawn := keys != column_keys(source, columns, 1)).any():
            raise _drawn_keys(columns[drawn.any(axis=0).argmax()])
        for name, column in zip(columns, keys.T, strict=True):
            if column.all() and (distinct := len(np.unique(column))) < min(size, len(source)):
                raise PipelineError(
                    f"Column {show(name)} has {count(distinct, 'distinct value')}, too few for batches "
                    f"of {size:,} with unique=. Use .batch({distinct}), or name another column."
                )
        batcher = replace(batcher, keys=keys, digest=digest_bytes(keys)[:16])
    return replace(pipeline, batcher=batcher, size=1)


def _drawn_keys(column: str) -> PipelineError:
    return PipelineError(
        f"Column {show(column)} is drawn anew at each visit, so unique= can't keep its copies apart. "
        "Name a column that stays as it is, such as the text or an id."
    )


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
