"""The arguments of ``chat``, and the ends of pipelines whose rows have labels or images."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from packhorse.collate.chats import ChatCollator, SamplePacks, SingleSamplePack
from packhorse.collate.form import ShapeProbe
from packhorse.collate.limits import SampleLimits, check_rule
from packhorse.collate.padding import PaddingRule
from packhorse.collate.vision import LLAVA, OWN, QWEN
from packhorse.errors import PipelineError
from packhorse.messages import listing, show
from packhorse.pipeline import Pipeline
from packhorse.plan.batchers import Packer
from packhorse.sources.schema import CHOSEN, IMAGES
from packhorse.store.metadata import Vision
from packhorse.util import checks

if TYPE_CHECKING:
    from packhorse.chat.encode import ChatEncoder

Learn: TypeAlias = Literal["assistant", "last", "all"]


def encoder_of(
    model: Any,
    *,
    learn: Learn = "assistant",
    fields: Mapping[str, str | None] | None = None,
    roles: Mapping[str, str] | None = None,
    system: str | None = None,
    template: str | None = None,
    template_options: Mapping[str, Any] | None = None,
    special_tokens: bool = False,
    parse_arguments: bool = False,
    drop_weights: bool = False,
    nulls: Literal["drop", "keep"] | None = None,
    image_tag: str | None = "<image>",
    image_tokens: int | None = None,
    image_token: str | None = None,
    image_size: int | tuple[int, int] = 224,
    root: str | os.PathLike[str] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    **unknown: Any,
) -> "ChatEncoder":
    """The arguments of ``chat``, checked."""
    from packhorse.chat.encode import ChatEncoder, ChatOptions
    from packhorse.chat.records import RecordReader
    from packhorse.chat.template import load_processor

    if unknown:
        raise TypeError(
            f"chat() has no option {listing(unknown)}. To change a processor's settings, load it "
            "with them, and pass it in place of its name."
        )
    checks.one_of("learn", learn, ("assistant", "last", "all"))
    checks.one_of("on_error", on_error, ("raise", "skip"))
    checks.one_of("nulls", nulls or "keep", ("drop", "keep"))
    for name, value in {
        "fields": fields,
        "roles": roles,
        "template_options": template_options,
    }.items():
        if not isinstance(value, Mapping | None):
            raise PipelineError(f"{name} must be a dict, found {show(value)}.")
    texts = {
        "system": system,
        "template": template,
        "image_tag": image_tag,
        "image_token": image_token,
    }
    for name, text in texts.items():
        if not isinstance(text, str | None):
            raise PipelineError(f"{name} must be a text, found {show(text)}.")
    height, width = checks.sides("image_size", image_size, 2, 2**14)
    reader = RecordReader(
        dict(fields or {}),
        dict(roles or {}),
        system,
        image_tag,
        learn == "last",
        bool(parse_arguments),
        drop_weights=bool(drop_weights),
        nulls=nulls,
    )
    options = ChatOptions(
        everything=learn == "all",
        template=template,
        template_options=dict(template_options or {}),
        special_tokens=bool(special_tokens),
        image_tokens=None
        if image_tokens is None
        else checks.whole("image_tokens", image_tokens, most=2**20),
        image_token=image_token,
        image_size=(height, width),
        root=None if root is None else os.path.abspath(checks.folder("root", root)),
        skip=on_error == "skip",
    )
    return ChatEncoder(load_processor(model), reader, options)


def vision_of(pipeline: Pipeline, dummy_image: bool) -> Vision | None:
    """How the rows' model takes images, which ``dummy_image`` needs to know."""
    chat = pipeline.source.info.about.chat
    vision = None if chat is None else chat.vision
    if dummy_image and vision is None:
        raise PipelineError(
            "dummy_image= needs to know the model's images. Make the rows with .chat(processor), or "
            "with .chat(tokenizer, image_tokens=)."
        )
    return vision


def _checked(pipeline: Pipeline, limits: SampleLimits) -> Pipeline:
    """A stream's rows are checked as they come."""
    source = pipeline.source
    if not source.info.streamed:
        check_rule(limits.overflow, CHOSEN in source.schema.names)
        limits.check(source)
    return replace(pipeline, limits=limits)


def in_packs(
    pipeline: Pipeline,
    packer: Packer,
    overflow: str | None,
    layout: str | None,
    dummy_image: bool,
    chats: tuple[str, ...] = (),
) -> Pipeline:
    """The pipeline that packs samples. What its limits let through whole is a document, to be split."""
    source, vision = pipeline.source, vision_of(pipeline, dummy_image)
    limits = SampleLimits(
        packer.length, packer.max_images, overflow, True, pipeline.overflows, chats
    )
    flat = layout == "flat" or (
        layout is None and vision is not None and vision.family in (LLAVA, QWEN)
    )
    own = (
        vision.family == OWN
        if vision
        else source.info.about.chat is None and IMAGES in source.schema.names
    )
    collator = SingleSamplePack(
        limits=limits,
        pad_id=source.info.vocabulary.pad_id,
        vision=vision,
        dummy_image=bool(dummy_image),
        own=own,
        length=packer.length,
        flat=flat,
    )
    packer = replace(packer, overflow="split")
    return _checked(replace(pipeline, batcher=packer, collator=collator), limits)


def in_batches(single: SingleSamplePack, dummy_image: bool) -> SamplePacks:
    """The collator for several packs."""
    fields: dict[str, Any] = vars(single) | {"dummy_image": single.dummy_image or bool(dummy_image)}
    return SamplePacks(**fields)


def in_rows(
    pipeline: Pipeline,
    padding: PaddingRule,
    overflow: str | None,
    dummy_image: bool,
    pad_id: int | None,
    probe: ShapeProbe,
) -> Pipeline:
    """The pipeline that pads chats."""
    vision, limits = (
        vision_of(pipeline, dummy_image),
        SampleLimits(padding.limit, None, overflow, False),
    )
    own = vision is not None and vision.family == OWN
    pad_id = pipeline.pad_id if pad_id is None else pad_id
    collator = ChatCollator(
        limits=limits,
        pad_id=pad_id,
        vision=vision,
        dummy_image=bool(dummy_image),
        own=own,
        padding=padding,
        probe=probe,
    )
    batcher = replace(pipeline.batcher, limit=padding.limit)
    return _checked(replace(pipeline, batcher=batcher, collator=collator), limits)
