"""Which options of TRL's configs bear on the data, and whether a pipeline meets each of them."""

from typing import Any

from packhorse.collate.packs import PackCollator
from packhorse.integrations.trainer_arguments import Unmet
from packhorse.messages import show
from packhorse.pipeline import Pipeline
from packhorse.plan.batchers import Packer


def length_limit(pipeline: Pipeline) -> int | None:
    """Return the most tokens that a document in a batch can have, if there is a limit."""
    if isinstance(pipeline.collator, PackCollator):
        return pipeline.collator.length
    if pipeline.windows is not None:
        return pipeline.windows.length
    padding = pipeline.collator.padding
    return pipeline.batcher.limit if padding is None else padding.limit


def is_set(args: Any, name: str) -> bool:
    """Return whether a config has an option, with another value than its default."""
    return getattr(args, name, None) != getattr(type(args), name, None)


def unmet_shapes(args: Any, pipeline: Pipeline, tokenizer: Any) -> Unmet:
    """Check the options that say how rows are rendered, cut and padded. A config may lack any."""
    most, multiple = getattr(args, "max_length", None), getattr(args, "pad_to_multiple_of", None)
    limit, padding = length_limit(pipeline), pipeline.collator.padding
    if padding is not None:
        widths = [padding.multiple, padding.limit or 0]
    elif pipeline.collator.function is not None:
        widths = [getattr(pipeline.collator.function, "pad_to_multiple_of", None) or 1]
    else:
        widths = [(pipeline.collator.align or 1) if pipeline.collator.flat else limit or 1]
    pad, eos = getattr(args, "pad_token", None), getattr(args, "eos_token", None)
    is_chat = pipeline.source.info.about.chat is not None
    return {
        f"max_length={most}": (
            is_set(args, "max_length") and most and (limit is None or limit > most),
            f"give it .pack({most})"
            if pipeline.packed
            else f"pass max_length={most} to its .batch() or .bucket()",
        ),
        'truncation_mode="keep_end"': (
            is_set(args, "truncation_mode"),
            "cut the beginnings off with .map() and .cache()",
        ),
        f"pad_to_multiple_of={multiple}": (
            isinstance(multiple, int) and any(width % multiple for width in widths),
            f"give it packs in rows whose length is a multiple of {multiple}"
            if pipeline.isolated
            else f"pass pad_to={multiple} to its .batch() or .bucket(), and a multiple of that as "
            "any max_length=",
        ),
        f"pad_token={show(pad)}": (
            pad and pipeline.pads and pipeline.pad_id != tokenizer.pad_token_id,
            f"pass pad_id={tokenizer.pad_token_id} to its .batch() or .bucket()",
        ),
        # A chat ends as its template says, in TRL too.
        f"eos_token={show(eos)}": (
            eos
            and not is_chat
            and pipeline.source.info.vocabulary.eos_id != tokenizer.eos_token_id,
            "set the tokenizer's eos_token before .tokenize()",
        ),
        "chat_template_path": (
            is_set(args, "chat_template_path"),
            "set the tokenizer's chat_template, and pass that tokenizer both to .chat() and as "
            "processing_class",
        ),
    }


def unmet_packing(args: Any, pipeline: Pipeline, training: bool) -> Unmet:
    """Check the options of an SFTConfig that say how documents are joined and ordered."""
    packing = args.packing if training else args.eval_packing
    name, length = "packing" if training else "eval_packing", args.max_length or "length"
    packer = pipeline.batcher if isinstance(pipeline.batcher, Packer) else None
    strategy = args.packing_strategy if packing else "bfd"
    samples = pipeline.limits is not None and not pipeline.limits.chats
    splits = packer is not None and packer.overflow == "split" and not samples
    return {
        'packing_strategy="wrapped"': (
            strategy == "wrapped" and pipeline.windows is None,
            f"give documents .windows({length}, labels=True); chats are never split",
        ),
        f"{name}=True": (
            packing and strategy != "wrapped" and packer is None,
            f"give it .pack({length}) before .batch()",
        ),
        'packing_strategy="bfd_split"': (
            strategy == "bfd_split" and not splits,
            'pass overflow="split" to the .pack() of documents; chats are never split',
        ),
        "eval_packing=False": (
            not training and packing is False and packer is not None,
            "give the evaluation no .pack()",
        ),
        "padding_free=True": (
            training and args.padding_free and not pipeline.collator.flat,
            f'give it .pack({length}, layout="flat")',
        ),
        "shuffle_dataset=True": (
            training and args.shuffle_dataset and not pipeline.order.shuffled,
            f"give it .shuffle(seed={args.seed})",
        ),
    }
