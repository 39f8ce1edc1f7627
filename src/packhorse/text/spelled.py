"""Text that spells special tokens, which it may mention or mean.

A page about HTML mentions ``</s>``, and that is ordinary text. A rendered chat, or a file with the end
token between its documents, means them. Only their number tells the two apart, so where there are
many the user must say which it is.
"""

from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from packhorse.errors import PipelineError
from packhorse.messages import count, show

_FEW = 10
_ONE_IN = 20
"""There are many if there are at least ``_FEW``, and one for every so many documents."""


def counts_of(texts: pa.Array, specials: dict[int, str], end_id: int | None) -> Counter[str]:
    """How many documents spell a special token, how many the end token, and how often in all."""
    if not specials:
        return Counter()
    pattern = "|".join("".join(f"\\x{{{ord(c):x}}}" for c in text) for text in specials.values())
    spelling = texts.filter(pc.match_substring_regex(texts, pattern))
    if not len(spelling):
        return Counter()
    end = specials.get(-1 if end_id is None else end_id)
    return Counter(
        special_token_text=len(spelling),
        end_token_text=0 if end is None else pc.match_substring(spelling, end).true_count,
        special_token_spellings=pc.sum(pc.count_substring_regex(spelling, pattern)).as_py(),
    )


def described(counts: Counter[str], end_token: str | None) -> tuple[str, str]:
    """What was found, and the advice for a file that may have the end token between documents."""
    if not counts["end_token_text"]:
        return (
            f"a special token is spelled in {count(counts['special_token_text'], 'document')}",
            "",
        )
    return (
        f"the end token, {show(end_token)}, is spelled in "
        f"{count(counts['end_token_text'], 'document')}",
        f" If it separates documents in text files, read them with separator={show(end_token)}.",
    )


def refuse_many(label: str, rows: int, counts: Counter[str], end_token: str | None) -> None:
    """Refuse text that spells special tokens too often to be only mentioning them."""
    documents = counts["special_token_text"]
    # A store may have counted only the documents.
    spellings = counts["special_token_spellings"] or (documents and max(documents, _FEW))
    if spellings >= max(_FEW, rows / _ONE_IN):
        found, advice = described(counts, end_token)
        raise PipelineError(
            f"{label}: {found} of {rows:,}, which is too often to be taken for ordinary text.{advice} "
            "Pass special_tokens=True to give such spellings the tokens' ids, as rendered chats need, "
            "or special_tokens=False if they are ordinary text."
        )


def refuse_common(label: str, rows: int, counts: Counter[str], end_token: str | None) -> None:
    """The same for a few rows of a stream, where one odd document must not end a run."""
    if counts["special_token_text"] >= rows / _ONE_IN:
        refuse_many(label, rows, counts, end_token)
