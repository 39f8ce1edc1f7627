"""Finding which columns of the data hold which field of a chat's record."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import lru_cache
from typing import TypeAlias

from packhorse.errors import DataError
from packhorse.messages import listing, show

FieldNames: TypeAlias = Mapping[str, str | None]
"""The argument ``fields=``. A field that it maps to None is not looked for."""
FieldColumns: TypeAlias = dict[str, list[str]]
"""For each field that the data has, its columns."""

NAMES = {
    "messages": ("messages", "conversations", "conversation", "texts"),
    "prompt": ("prompt", "instruction", "question", "query", "problem"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "answer", "solution"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools",),
    "functions": ("functions",),
    "images": ("images", "image"),
    "template_options": ("chat_template_kwargs",),
    "enable_thinking": ("enable_thinking",),
    "documents": ("documents",),
    "label": ("label", "labels", "kto_tag", "desirable", "is_desirable"),
    "sample_weight": ("sample_weight", "weight", "loss_weight", "loss_scale", "loss_mask"),
    "audios": ("audios", "audio", "audio_path", "audio_paths", "audio_url", "audio_file"),
    "videos": ("videos", "video", "video_path", "video_paths", "video_url", "video_file"),
    "rejected_inputs": ("rejected_images", "rejected_tools", "rejected_audios", "rejected_videos"),
}
"""Each field of a record, and the columns that it is looked for in."""
CHECKED = ("label", "sample_weight", "audios", "videos", "rejected_inputs")
"""Fields that are no part of the conversation, and decide whether it can be learned."""
VARIABLES = ("enable_thinking", "documents")
"""Fields that a template is given under their own names."""
OPTIONAL = {"system", "tools", "functions", "images", "input", "template_options"}
OPTIONAL |= {*VARIABLES, *CHECKED}
"""Fields that one part of the data may have, and another may lack."""
_PAIR = {"chosen", "rejected"}
PROMPT = "prompt"
"""The column in which a row for generation has its messages."""


def find_columns(fields: FieldNames, names: list[str], generation: bool) -> FieldColumns:
    """Return the columns that ``fields`` names, and those with usual names that do not rival them."""
    found, rivals = _candidates(fields, names), _rivals(fields)
    found = {field: columns for field, columns in found.items() if field not in rivals}
    if "input" in found and not found.keys() & {"prompt", "messages"}:
        found["prompt"] = found.pop("input")
    if generation:
        return _prompt_columns(found, names)
    if not any(form <= found.keys() for form in ({"messages"}, {"prompt", "completion"}, _PAIR)):
        prompts = " For prompts that have no answers, pass generation=True." * ("prompt" in found)
        raise DataError(
            f"The columns are {listing(names)}, which is no known form of chat. Name them, as in "
            'fields={"prompt": "q", "completion": "a"} or fields={"messages": "dialog"}.' + prompts
        )
    if any(map(fields.get, _PAIR)) and not found.keys() >= _PAIR:
        raise DataError(
            "fields names one side of a pair, and the data has no other. Name both, or learn that "
            'one alone, as in fields={"completion": "chosen"}.'
        )
    return found


def _prompt_columns(found: FieldColumns, names: list[str]) -> FieldColumns:
    """Return the columns that prompts are made from. An answer and its label are ordinary ones."""
    if not (found.keys() & {"messages", "prompt"} or found.keys() >= _PAIR):
        raise DataError(
            f"The columns are {listing(names)}, and none is known to hold a prompt. Name it, as in "
            'fields={"prompt": "q"} or fields={"messages": "dialog"}.'
        )
    replaced = PROMPT in names and PROMPT not in found.get("prompt", []) + found.get("messages", [])
    if replaced or "labels" in names:
        name, meaning = (PROMPT, "its messages") if replaced else ("labels", "what a model learns")
        raise DataError(
            f"In a row for generation, {show(name)} means {meaning}, and the data has such a column "
            f'of its own. Use .rename_columns({{{show(name)}: "given_{name}"}}) before .chat().'
        )
    return {field: each for field, each in found.items() if field not in ("completion", "label")}


def _rivals(fields: FieldNames) -> set[str]:
    """Return the fields whose usual columns would take the place of one that ``fields`` names."""
    named, rivals = {field for field, name in fields.items() if name}, set[str]()
    if named & {"messages", "completion"} and not named & _PAIR:
        rivals |= _PAIR
    if named & {"prompt", "input"}:
        rivals.add("messages")
    if "tools" in fields:
        rivals.add("functions")
    return rivals - named


def overrules(fields: FieldNames, names: list[str]) -> bool:
    """Return whether ``fields`` chooses a part of another form than the columns suggest."""
    lost = _rivals(fields) & _candidates(fields, names).keys()
    both = fields.get("prompt") and fields.get("completion")
    return not both and (lost >= _PAIR or "messages" in lost)


def _candidates(fields: FieldNames, names: list[str]) -> FieldColumns:
    """Return for each field the column that ``fields`` names, or else those with its usual names."""
    # A part of the data may lack an optional column, but a misspelled label would pass every answer.
    check_named(
        {f: n for f, n in fields.items() if f not in OPTIONAL - {"label", "sample_weight"}}, names
    )
    taken, found = set(fields.values()), {}
    for field, usual in NAMES.items():
        if field in fields:
            if (named := fields[field]) and named not in names:
                check_spelling(named, tuple(name for name in names if name not in taken))
            found[field] = [name for name in names if name == fields[field]]
        else:
            ranked = [n for each in usual for n in names if n.strip().lower() == each]
            found[field] = [name for name in ranked if name not in taken]
    return {field: columns for field, columns in found.items() if columns}


def check_named(fields: FieldNames, names: list[str]) -> None:
    """Refuse a column that ``fields`` names, and that is not among ``names``."""
    for field, name in fields.items():
        if field in NAMES and name is not None and name not in names:
            raise DataError(f"fields names {show(name)}. The columns are: {listing(names)}.")


@lru_cache(256)
def check_spelling(named: str, others: tuple[str, ...]) -> None:
    """Refuse a name that a record may lack, where the record has one that is nearly the same."""
    lowered = {str(name).lower(): name for name in others}
    if alike := get_close_matches(named.lower(), lowered, 1, 0.75):
        raise DataError(
            f"fields names {show(named)}, and the data has {show(lowered[alike[0]])} in its place. "
            "Correct the name. If they are two things, rename one with .map()."
        )


def consumed_columns(found: FieldColumns, generation: bool) -> set[str]:
    """Return the columns that the tokens replace.

    A column of answers stays beside one of messages, as it may say more. For ``generation``, so does
    every column that may hold an answer.
    """
    kept = {*CHECKED, *VARIABLES, "functions"}
    if generation:
        kept |= {"messages", *_PAIR}
    if "messages" in found:
        kept |= {"prompt", "input", "completion"}
    return {name for field, names in found.items() if field not in kept for name in names}
