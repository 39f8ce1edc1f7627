import collections
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from helpers import ids_in, loader, rows_in

import packhorse as ph

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Sample:
    x: np.ndarray
    step: int


def first_batch(rows, size=2, **options):
    return ph.Loader(ph.from_dataset(rows).batch(size), **options)[0]


def test_a_torch_dataset_gives_tuples_that_unpack():
    data = torch.utils.data.TensorDataset(torch.ones(5, 3, dtype=torch.bfloat16), torch.arange(5))
    batches = list(ph.Loader(ph.from_dataset(data).batch(2)))
    assert [(x.shape[0], x.dtype, y.tolist()) for x, y in batches][1:] == [
        (2, torch.bfloat16, [2, 3]),
        (1, torch.bfloat16, [4]),
    ]
    assert (batches[2].rows.tolist(), batches[2].to("meta")[0].device.type) == ([4], "meta")


def test_a_batch_has_the_form_of_its_rows():
    named = first_batch([Pair(np.ones(2), 0.5)] * 2)
    assert (type(named.x), named.y.dtype, named.step) == (torch.Tensor, torch.float32, 0)
    assert type(pickle.loads(pickle.dumps(named))) is Pair

    sample = first_batch([Sample(np.ones(2, np.int8), 7)] * 2)
    assert (type(sample), sample.x.dtype, sample.step.tolist()) == (Sample, torch.int8, [7, 7])
    assert sample.rows.tolist() == [0, 1]

    bare = first_batch(np.arange(6).reshape(3, 2))
    assert (type(bare), bare.tolist(), bare.epoch) == (torch.Tensor, [[0, 1], [2, 3]], 0)

    image, target = first_batch([[torch.ones(3), {"boxes": torch.ones(n, 4)}] for n in (1, 2)])
    assert (image.shape, target["boxes"].shape, target["boxes_mask"].sum()) == (
        (2, 3),
        (2, 2, 4),
        3,
    )


def test_getitems_is_used_where_there_is_one():
    class Bulk(list):
        def __getitems__(self, indices):
            return [{"x": index, "together": len(indices)} for index in indices]

    assert first_batch(Bulk(range(9)), size=4)["together"].tolist() == [4] * 4


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"a": 1}, {"b": 1}], 'Row 1: its keys are "b", and another row\'s are "a"'),
        ([(1, 2), (1,)], "Row 1: expected the same parts"),
        ([(np.ones(2), 0), (np.ones(3), 0)], "Row 1, part 0: its length is 3.*Pass ragged=0"),
        (
            [{"x": np.ones((3, 2))}, {"x": np.ones((2, 3))}],
            r'Row 1, column "x": its shape is \(2, 3\)',
        ),
        ({"x": [1]}, r"ph\.from_dict"),
        (iter([1]), "__len__ and __getitem__"),
    ],
)
def test_rows_that_make_no_batch_are_named(rows, message):
    with pytest.raises(ph.DataError, match=message):
        first_batch(rows)


def test_a_filler_has_the_form_of_a_batch_and_no_rows():
    x, y = filler = first_batch([(np.ones(3), "a")], rank=1, world_size=2)
    assert (x.shape, y, filler.filler) == ((0, 3), [], True)


def test_the_users_own_objects_are_never_written_to():
    rows = [{"x": np.zeros(2)}]

    def change(row):
        row["y"] = 1
        row["x"] += 1
        return row

    ph.Loader(ph.from_dataset(rows).map(change))[0]["x"][0] = 5
    assert (list(rows[0]), rows[0]["x"][0]) == (["x"], 0)


class Counting:
    def __init__(self, lengths):
        self.lengths, self.reads = lengths, 0

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        self.reads += 1
        return {"input_ids": torch.full((self.lengths[index],), index + 1)}


def test_documents_are_measured_once_unless_their_lengths_are_given():
    measured, given = Counting([3, 1, 2] * 10), Counting([3, 1, 2] * 10)
    first = loader(ph.from_dataset(measured).shuffle().pack(4).batch(2), workers=0)
    second = loader(
        ph.from_dataset(given).shuffle().pack(4, lengths=given.lengths).batch(2), workers=0
    )
    for _ in range(2):
        assert rows_in(first) == rows_in(second)
    assert (measured.reads - given.reads, given.reads) == (30, 61)
    assert ids_in(ph.from_dataset(Counting([2, 2])).windows(3)) == [[1, 1, 2]]
    assert ph.from_dataset(given).num_tokens == 60


def test_wrong_lengths_are_found():
    data = ph.from_dataset(Counting([3, 1]))
    with pytest.raises(ph.DataError, match="Row 1: it was planned with 2 tokens, and has 1"):
        loader(data.pack(8, lengths=[3, 2]).batch(1))[0]
    with pytest.raises(ph.PipelineError, match="for each of the 2 rows; found 1"):
        data.pack(8, lengths=[3])


def test_a_fingerprint_tells_states_apart():
    state = loader(ph.from_dataset([1, 2], fingerprint="v1")).state_dict()
    with pytest.raises(ph.StateError, match="the data differs"):
        loader(ph.from_dataset([1, 2], fingerprint="v2")).load_state_dict(state)
