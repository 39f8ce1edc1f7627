"""Checking the arguments of ``mask_tokens`` against the data and the tokenizer."""

from numbers import Real
from typing import TYPE_CHECKING, Any

from packhorse.api.arguments import encoder_for
from packhorse.errors import PipelineError, TokenizerError
from packhorse.messages import show
from packhorse.pipeline import Pipeline
from packhorse.sources.schema import ATTENTION, LABEL_COLUMNS, masks_in
from packhorse.sources.sequences import no_tokens
from packhorse.sources.token_masking import SPECIAL_MASK, TokenMasking
from packhorse.util import checks
from packhorse.util.arrays import TOKENS

if TYPE_CHECKING:
    from packhorse.text.encoder import Encoder

_MASK_SPELLINGS = ("[MASK]", "<mask>")


def masking_step(
    pipeline: Pipeline, tokenizer: Any, probability: float, mask_token: str | int | None
) -> TokenMasking:
    """Return the step that masks a pipeline's tokens."""
    if not isinstance(probability, Real) or not 0 < float(probability) <= 1:
        raise PipelineError(
            f"probability must be above 0 and at most 1, found {show(probability)}."
        )
    source, used_up = pipeline.source, _used_up(pipeline)
    encoder, vocabulary = encoder_for(tokenizer, None), source.info.vocabulary
    if (size := encoder.size or vocabulary.size) is None:
        raise TokenizerError(
            f"Random tokens are drawn from the vocabulary, and {show(encoder.name)} does not say "
            "how large that is. Give it an attribute vocab_size."
        )
    if vocabulary.size not in (None, max(size, 1 + (vocabulary.eos_id or 0))) or (
        vocabulary.sample and encoder.sample and vocabulary.sample != encoder.sample
    ):
        raise TokenizerError(
            f"The token ids were made by {show(vocabulary.name)}, and {show(encoder.name)} has other "
            "tokens. Pass one tokenizer to both .tokenize() and .mask_tokens()."
        )
    mask_id = _mask_id(tokenizer, encoder, mask_token)
    named = mask_id, encoder.pad_id, encoder.likely_end_id(), vocabulary.eos_id
    special = {*encoder.specials, *encoder.prefix, *encoder.closing, *named}
    special.update(getattr(tokenizer, "all_special_ids", ()))
    names = source.schema.names
    return TokenMasking(
        (TOKENS, *used_up),
        (*masks_in(names), *[ATTENTION] * (ATTENTION in names)),
        float(probability),
        mask_id,
        size,
        tuple(sorted(int(id) for id in special if id is not None)),
        encoder.closing,
    )


def _used_up(pipeline: Pipeline) -> list[str]:
    """Return the columns that masking takes away, and refuse rows that it can't be given."""
    source, shape = pipeline.source, pipeline.windows
    if TOKENS not in source.schema:
        raise no_tokens(source)
    if source.info.about.never_masked:
        raise PipelineError("The tokens are masked already. Keep one .mask_tokens(tokenizer).")
    used_up = [SPECIAL_MASK] if shape is None else [SPECIAL_MASK, shape.second]
    for name in LABEL_COLUMNS:
        if name in source.schema and name not in used_up:
            raise PipelineError(
                f".mask_tokens() makes the labels, and there is a column {show(name)} already. "
                f"Put .remove_columns({show(name)}) before it."
            )
    if shape is not None and shape.pad:
        raise PipelineError(
            "Windows have no attention mask, so an encoder would see their padding. Leave out "
            'tail="pad".'
        )
    return [name for name in used_up if name in source.schema]


def _mask_id(tokenizer: Any, encoder: "Encoder", token: str | int | None) -> int:
    """Return the id of the token that was given, or else of the tokenizer's own mask token."""
    if token is None:
        token = getattr(tokenizer, "mask_token_id", None)
    if token is not None and not isinstance(token, str):
        return checks.whole("mask_token", token, least=0, most=2**32 - 1)
    spellings = _MASK_SPELLINGS if token is None else (token,)
    found = next((id for id in map(encoder.token_id, spellings) if id is not None), None)
    if found is None:
        raise TokenizerError(
            f"The tokenizer {show(encoder.name)} has no token {' or '.join(map(show, spellings))}. "
            "Pass mask_token= with the spelling or the id of the token that hides another."
        )
    return found
