import gc
import os
import sys
from pathlib import Path

import pytest

from packhorse.util import libc_internals

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has files in memory")


def mappings():
    return Path("/proc/self/maps").read_text().count("memfd:packhorse")


def test_a_mapping_outlasts_its_descriptor_and_goes_with_its_last_view():
    gc.collect()  # The batches of earlier tests.
    descriptor, before = libc_internals.memory_file(), mappings()
    os.write(descriptor, b"abc")
    shared, private = (libc_internals.map_file(descriptor, 3, own)[1:] for own in (False, True))
    private[0], shared[1] = ord("x"), ord("y")
    assert os.pread(descriptor, 3, 0) == b"aby"
    os.close(descriptor)
    assert (bytes(shared), bytes(private), mappings()) == (b"by", b"xc", before + 2)
    del shared, private
    assert mappings() == before


def test_a_mapping_that_fails_raises():
    with pytest.raises(OSError, match="Bad file descriptor"):
        libc_internals.map_file(-1, 3, False)
