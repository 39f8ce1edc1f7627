"""The step behind ``mask_tokens``, which hides some tokens at each visit for a masked language model.

A token's random numbers are a hash of the visit and of its place in the row, so a batch takes no
generator for each row, and a row's masks don't depend on its neighbours.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from packhorse.errors import DataError
from packhorse.plan.keys import derive, words_at
from packhorse.sources.base import Source
from packhorse.sources.columns import Columns
from packhorse.sources.loss_masks import flags_in, learned_tokens, not_per_token
from packhorse.sources.schema import ATTENTION, LABEL_COLUMNS, LABELS, Field
from packhorse.sources.sequences import token_runs
from packhorse.sources.steps import Step, StepRows
from packhorse.store.metadata import DatasetMetadata
from packhorse.util.arrays import IGNORE, TOKENS, Array, Ints, Ragged, offsets_of, runs

SPECIAL_MASK = "special_tokens_mask"
_MASKED, _RANDOM = 0.8, 0.1
"""The shares of the chosen tokens that become the mask token, and a random one. The rest stay."""
_ROW_SHIFT = 40


@dataclass(frozen=True)
class TokenMasking(Step):
    """Chooses a share of each row's ordinary tokens as its ``labels``, and hides most of them.

    The share is rounded up or down at random, but never to none, since a loss over no label is NaN.
    """

    inputs: tuple[str, ...]
    """The token ids, and the columns that are used up: a mask of special tokens, a window's targets."""
    masks: tuple[str, ...]
    """The columns that have 0 on tokens that must not be chosen."""
    probability: float
    mask_id: int
    vocab_size: int
    special_ids: tuple[int, ...]
    """The ids that are neither chosen nor put in at random, in rising order."""
    closing: tuple[int, ...]
    """The ids that the tokenizer ends a row with, which truncation is to keep."""
    keeps_lengths: ClassVar[bool] = True

    @property
    def outputs(self) -> tuple[str, ...]:
        return TOKENS, LABELS

    @property
    def consulted(self) -> tuple[str, ...]:
        return self.masks

    @property
    def random(self) -> str:
        return "masking of tokens"

    def __call__(self, columns: Columns, rows: StepRows) -> Columns:
        given = token_runs(rows.source, columns[TOKENS], rows.numbers)
        places = np.flatnonzero(self._candidates(given, columns, rows))
        chosen, words = self._choose(np.diff(places.searchsorted(given.offsets)), rows)
        places, ids = places[chosen], given.values.copy()
        labels = np.full(len(ids), IGNORE, np.int64)
        labels[places] = ids[places]
        fates = _fractions(words_at(derive(0, "fate"), words))
        ids[places[fates < _MASKED]] = self.mask_id
        swapped = fates >= 1 - _RANDOM
        ids[places[swapped]] = self._ordinary_ids(words_at(derive(0, "token"), words[swapped]))
        return {TOKENS: Ragged(ids, given.offsets), LABELS: Ragged(labels, given.offsets)}

    def _candidates(self, ids: Ragged, columns: Columns, rows: StepRows) -> Array:
        """Return which tokens may be chosen, end to end."""
        whole = ids.lengths()
        allowed = learned_tokens(columns, whole, rows.place)
        allowed &= np.isin(ids.values, self.special_ids, invert=True)
        for name in columns.keys() & {ATTENTION, SPECIAL_MASK}:
            flags = flags_in(name, columns[name], rows.place)
            if (odd := flags.lengths() != whole).any():
                at = int(odd.argmax())
                raise not_per_token(rows.place(at), name, int(whole[at]), int(flags.lengths()[at]))
            allowed &= (flags.values != 0) == (name == ATTENTION)
        for name in columns.keys() & LABEL_COLUMNS:
            _check_all_learned(name, flags_in(name, columns[name], rows.place), rows)
        return allowed

    def _choose(self, counts: Ints, rows: StepRows) -> tuple[Ints, Ints]:
        """Choose among so many candidates of each row. Return their numbers, and a word for each."""
        seeds = words_at(rows.key, rows.visit.draws)
        wanted = (counts * self.probability + _fractions(seeds)).astype(np.int64)
        wanted = np.minimum(np.maximum(wanted, 1), counts)
        words = words_at(rows.key, runs((seeds >> 2).view(np.int64), counts))
        # One sort ranks the candidates of all rows, as a row's number is above its random bits.
        ranks = np.repeat(np.arange(len(counts)) << _ROW_SHIFT, counts)
        ranks |= (words >> (64 - _ROW_SHIFT)).view(np.int64)
        some = counts > 0
        highest = np.sort(ranks)[(offsets_of(counts)[:-1] + wanted - 1)[some]]
        chosen = np.flatnonzero(ranks <= np.repeat(highest, counts[some]))
        return chosen, words[chosen].view(np.int64)

    def _ordinary_ids(self, words: Array) -> Ints:
        """Turn random words into ids, evenly over those that are not special."""
        special = np.array([id for id in self.special_ids if id < self.vocab_size], np.int64)
        numbers = (words % (self.vocab_size - len(special))).astype(np.int64)
        return numbers + (special - np.arange(len(special))).searchsorted(numbers, "right")

    def output(self, given: Field) -> Field:
        return replace(given, dtype=np.dtype(np.int64), ndim=1)

    def key(self, source: Source) -> None:
        return None

    def describe(self) -> str:
        return f"masked at random, {100 * self.probability:g}% of the tokens"

    def about(self, about: DatasetMetadata) -> DatasetMetadata:
        size = max(about.vocabulary.size or self.vocab_size, self.mask_id + 1)
        closing = about.vocabulary.closing or self.closing
        vocabulary = replace(about.vocabulary, size=size, closing=closing)
        return about.changed(vocabulary=vocabulary, never_masked=self.special_ids)


def _check_all_learned(name: str, targets: Ragged, rows: StepRows) -> None:
    """Refuse windows whose documents had a mask, since their targets don't show all of it."""
    unlearned = targets.values.reshape(len(targets), -1)[:, name == LABELS :] == IGNORE
    if unlearned.any():
        raise DataError(
            f"{rows.place(int(unlearned.any(1).argmax()))}: a mask says which of its tokens are "
            "learned, and windows don't hand that on to .mask_tokens(). Leave out .windows(), or "
            "put .remove_columns() before it."
        )


def _fractions(words: Array) -> Array:
    """Turn random words into numbers from 0 to below 1."""
    return np.asarray((words >> 11) * 2.0**-53)
