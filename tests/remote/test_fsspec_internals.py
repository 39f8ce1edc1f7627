"""Requests in fsspec's session are tested against a server, in test_http.py."""

import pytest

from packhorse.io.remote.fsspec_internals import glob_pattern, try_once


def test_one_star_stays_within_a_folder_and_two_do_not():
    names = ["a.csv", "b/a.csv", "a.csv.gz"]
    assert list(filter(glob_pattern("*.csv").match, names)) == names[:1]
    assert list(filter(glob_pattern("**/*.csv").match, names)) == names[:2]


@pytest.mark.slow
def test_the_tries_of_s3fs_are_lowered():
    import s3fs

    system = s3fs.S3FileSystem(anon=True, skip_instance_cache=True)
    assert system.retries > 1
    try_once(system)
    assert system.retries == 1
