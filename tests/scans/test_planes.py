import numpy as np
import pytest

from packhorse.scans.planes import copy_planes, layout_of

FIRST, SECOND = np.arange(2 * 3 * 40 * 33, dtype=np.int16).reshape(2, 3, 40, 33).mT


def copied(*wanted):
    targets = np.empty((len(wanted), 33, 40), np.float32)
    pairs = [(layout_of(stack), number) for stack, number in wanted]
    copy_planes(FIRST[0], layout_of(FIRST), pairs, targets)
    return targets


def test_planes_of_separate_arrays_are_turned_and_converted():
    other = SECOND.copy("K")
    assert np.array_equal(copied((other, 2), (FIRST, 1)), [other[2], FIRST[1]])


@pytest.mark.parametrize("wanted", [(SECOND, 3), (SECOND, -1), (SECOND.astype(np.int8), 0)])
def test_a_plane_that_is_not_there_or_lies_otherwise_is_not_read(wanted):
    with pytest.raises(AssertionError, match="do not fit"):
        copied((FIRST, 0), wanted)
