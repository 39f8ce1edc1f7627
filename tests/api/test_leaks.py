"""Subsets that divide overlapping windows, or the pieces of scans, share nothing or are refused."""

import numpy as np
import pytest
from scan_files import made

import packhorse as ph

DOCUMENTS = np.arange(400).reshape(4, 100).tolist()


def windows(stride=2, **options):
    return ph.from_tokens(DOCUMENTS).windows(8, stride=stride, **options)


def targets(data):
    return {int(id) for row in data for id in row["targets"]}


def scans(data):
    return {int(row["volume"]) for row in data}


def first(row):
    return int(row["input_ids"][0] if "input_ids" in row else np.sum(row["image"].flat[0]))


CUTS = {
    "windows": (windows, targets),
    "windows within documents": (lambda: windows(within_documents=True), targets),
    "slices": (lambda: made([6] * 8)[0].slices(), scans),
    "cached slices": (lambda: made([6] * 8)[0].slices().cache(), scans),
    "patches": (lambda: made([6] * 8)[0].patches((3, 2, 1)), scans),
}
WAYS = {
    "take and skip": [lambda d: d.take(9), lambda d: d.skip(9)],
    "skip and take": [lambda d: d.skip(9), lambda d: d.map(dict).take(9)],
    "select": [lambda d: d.select(range(0, len(d), 2)), lambda d: d.select(range(1, len(d), 2))],
    "three selections": [
        lambda d: d.select([0, 1]),
        lambda d: d.select([2, 3]),
        lambda d: d.select(range(4, len(d))),
    ],
    "filter": [
        lambda d: d.filter(lambda r: first(r) % 4),
        lambda d: d.filter(lambda r: not first(r) % 4),
    ],
}


@pytest.mark.parametrize("cut", CUTS)
def test_skip_after_a_shuffle_is_refused_and_a_split_shares_nothing(cut):
    make, seen = CUTS[cut]
    data = make().shuffle(0)
    with pytest.raises(ph.PipelineError, match=r"this \.skip\(\) share.*Use \.split\(\)"):
        data.skip(9)
    with pytest.raises(ph.PipelineError, match=r"this \.select\(\) share"):
        data.select(range(9, 30))
    for parts in (data.split({"train": 0.75, "val": 0.25}), *data.folds(3)):
        assert seen(parts["val"])
        assert not seen(parts["train"]) & seen(parts["val"])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("cut", CUTS)
def test_the_subset_that_completes_a_leaking_split_is_refused(cut, way):
    (make, seen), (*earlier, last) = CUTS[cut], WAYS[way]
    data = make()
    parts = [each(data) for each in earlier]
    with pytest.raises(ph.PipelineError, match="tested on what it has learned"):
        last(data)
    again = last(make())
    assert seen(again) & seen(parts[-1])
    assert sum(map(len, [*parts, again])) == len(data)


def test_subsets_that_share_nothing_are_not_refused():
    for data, n, seen in [
        (windows(stride=8).shuffle(0), 9, targets),
        (windows(within_documents=True), 46, targets),
        (made([6] * 8)[0].slices(), 12, scans),
    ]:
        assert not seen(data.take(n)) & seen(data.skip(n))
    assert len(windows(stride=7, labels=True).shuffle(0).skip(9)) == 56 - 9
    data = windows().shuffle(0)
    assert [len(each) for each in (data.take(98), data.take(98), data.skip(0))] == [98, 98, 196]
    assert [len(data.select([n])) for n in range(9)] == [1] * 9


def test_a_billion_windows_are_not_listed():
    data = ph.from_tokens(np.zeros(2**30, np.uint8)).windows(1024, stride=1).shuffle(0)
    with pytest.raises(ph.PipelineError, match="share tokens"):
        data.skip(1000)


def test_streams():
    documents = ph.from_tokens(DOCUMENTS).stream()
    for rows in (documents.windows(8, stride=2), made([6] * 8)[0].slices().stream()):
        with pytest.raises(ph.PipelineError, match=r"this \.skip\(\) share.*Choose the"):
            rows.shuffle(0).skip(9)
    rows = documents.windows(8, stride=2)
    rows.take(9)
    with pytest.raises(ph.PipelineError, match="share tokens"):
        rows.skip(9)
    val, train = (each.windows(8, stride=2) for each in (documents.take(1), documents.skip(1)))
    assert max(targets(val)) < min(targets(train))
