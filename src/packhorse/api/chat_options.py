"""Checking the arguments of ``chat``, and making the encoder that they describe."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from packhorse.errors import PipelineError
from packhorse.messages import listing, show
from packhorse.util import checks

if TYPE_CHECKING:
    from packhorse.chat.encode import ChatEncoder

Learn: TypeAlias = Literal["assistant", "last", "all"]


def encoder_of(
    model: Any,
    *,
    learn: Learn = "assistant",
    generation: bool = False,
    fields: Mapping[str, str | None] | None = None,
    roles: Mapping[str, str] | None = None,
    system: str | None = None,
    template: str | None = None,
    template_options: Mapping[str, Any] | None = None,
    special_tokens: bool = False,
    parse_arguments: bool = False,
    weights: bool = False,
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
    """Check the arguments of ``chat``, and return the encoder that they describe."""
    from packhorse.chat.encode import ChatEncoder, ChatOptions
    from packhorse.chat.records import RecordReader
    from packhorse.chat.template import load_processor

    if unknown:
        raise TypeError(
            f"chat() has no option {listing(unknown)}. To change a processor's settings, load it "
            "with them, and pass it in place of its name."
        )
    checks.one_of("learn", learn, ("assistant", "last", "all"))
    checks.one_of("generation", generation, (False, True))
    checks.one_of("weights", weights, (False, True))
    if generation and (weights or learn != "assistant"):
        option = "weights=" if weights else "learn="
        raise PipelineError(
            f"generation=True makes prompts, which have no labels. Leave out {option}."
        )
    if weights and drop_weights:
        raise PipelineError(
            "weights=True keeps the weights that drop_weights=True drops. Pass one."
        )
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
        generation=bool(generation),
        weights=bool(weights),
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
