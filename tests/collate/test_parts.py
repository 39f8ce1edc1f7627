from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest
from helpers import loader

import packhorse as ph

ROWS = [([5, 6, 7], 1), ([8], 0), ([1, 2], 1), ([3, 4], 0), ([], 1), ([], 0), ([9], 1)]


class Named(NamedTuple):
    ids: Any
    label: Any


@dataclass
class Record:
    ids: Any
    label: Any


def check(batches, rows=ROWS, split=tuple):
    found = []
    for batch in batches:
        (ids, mask), labels = split(batch)
        assert (ids.dtype, mask.dtype, ids.shape) == (np.int64, bool, mask.shape)
        assert not ids[~mask].any()
        found += [(i[m].tolist(), y) for i, m, y in zip(ids, mask, labels.tolist(), strict=True)]
    assert found == rows


@pytest.mark.parametrize("kind", [list, lambda ids: np.array(ids, np.int64)])
def test_every_batch_has_the_pair_whatever_its_lengths(kind):
    data = ph.from_dataset([(kind(ids), label) for ids, label in ROWS])
    check(loader(data.batch(2)))
    check(loader(data.stream().batch(2)))
    check(loader(ph.from_generator(lambda: iter(data)).batch(2)))


def test_named_tuples_dataclasses_and_bare_lists_keep_their_form():
    for kind in (Named, Record):
        batches = loader(ph.from_dataset([kind(*row) for row in ROWS]).batch(2))
        check(batches, split=lambda batch: (batch.ids, batch.label))
    ids, mask = loader(ph.from_dataset([[1, 2], [3]]).batch(2))[0]
    assert (ids.tolist(), mask.sum()) == ([[1, 2], [3, 0]], 3)


def test_a_filler_has_the_pair():
    (ids, mask), labels = batch = loader(ph.from_dataset(ROWS).batch(9), rank=7, world_size=8)[0]
    assert (batch.filler, len(ids), mask.shape, len(labels)) == (True, 0, ids.shape, 0)


def test_tuples_that_need_no_padding_get_no_mask():
    ids, _ = loader(ph.from_dataset(ROWS[2:4]).batch(2))[0]
    assert ids.tolist() == [[1, 2], [3, 4]]
    assert loader(ph.from_dataset(ROWS).batch(1))[0][0].tolist() == [[5, 6, 7]]
    check(loader(ph.from_dataset(ROWS).batch(1, ragged=0)))


def test_a_part_that_the_sample_misses_is_refused_until_it_is_named():
    rows = [([1, 2, 3] if n == 1 else [1, 2], n) for n in range(200)]
    with pytest.raises(ph.DataError, match="Row 1, part 0: its length is 3.*Pass ragged=0"):
        list(loader(ph.from_dataset(rows).batch(50)))
    check(loader(ph.from_dataset(rows).batch(50, ragged=0)), rows)
    sound = ph.from_dataset([Named(np.ones((n, 2), np.float32), 0) for n in (1, 3)])
    values, mask = loader(sound.batch(2, ragged="ids"))[0].ids
    assert (values.shape, mask.sum(1).tolist()) == ((2, 3, 2), [1, 3])


def test_the_padding_follows_its_options():
    data = ph.from_dataset([([5, 6], [1, 1]), ([7], [2])])
    (ids, mask), (tags, _) = loader(data.batch(2, side="left", pad_id=9))[0]
    assert (ids[1].tolist(), mask[1].tolist(), tags[1].tolist()) == ([9, 7], [False, True], [0, 2])


@pytest.mark.slow
def test_tensors_are_padded_as_torch_pads_them():
    torch = pytest.importorskip("torch")
    rows = [(torch.tensor(ids, dtype=torch.int64), label) for ids, label in ROWS]
    (ids, mask), _ = ph.Loader(ph.from_dataset(rows).batch(7))[0]
    wanted = torch.nn.utils.rnn.pad_sequence([ids for ids, _ in rows], batch_first=True)
    assert torch.equal(ids, wanted)
    assert torch.equal(mask, wanted > 0)
    ph.testing.check_pipeline(ph.from_dataset(rows).shuffle(0).batch(2), workers=2)
