"""A split by time puts every row of one part before every row of the next."""

from itertools import pairwise

import numpy as np
import pytest

import packhorse as ph

pd = pytest.importorskip("pandas")
HALVES = {"train": 0.5, "val": 0.5}


def halves(times, **options):
    data = ph.from_dict({"t": times, "n": range(len(times))})
    return [list(part["n"]) for part in data.split(HALVES, order="t", **options).values()]


@pytest.mark.parametrize(
    "spelling",
    [None, "%Y-%m-%d", "%Y/%m/%d %H:%M", "%d.%m.%Y", "%m/%d/%Y %H:%M:%S", "%Y-%m-%dT%H:%M:%S.%fZ"],
)
def test_parts_follow_each_other_as_the_times_of_pandas_do(spelling):
    days = np.random.default_rng(0).integers(0, 60, 300) * 9
    times = pd.Series(pd.Timestamp("2019-11-03") + pd.to_timedelta(days, "D"))
    frame = pd.DataFrame({"t": times.dt.strftime(spelling) if spelling else times, "n": range(300)})
    data = ph.from_dict(frame)
    parts = data.split({"train": 0.7, "val": 0.15, "test": 0.15}, order="t")
    rows = [list(part["n"]) for part in parts.values()]
    assert sorted(n for part in rows for n in part) == list(range(300))
    assert all(times[a].max() < times[b].min() for a, b in pairwise(rows))
    assert abs(len(rows[0]) - 210) <= times.value_counts().max() / 2
    assert list(data.sort("t")["n"]) == list(times.sort_values(kind="stable").index)


def test_day_and_month_are_never_guessed():
    times = ["2/1/2020", "1/2/2020"]
    with pytest.raises(ph.DataError, match='Pass format="%d/%m/%Y" or format="%m/%d/%Y"'):
        halves(times)
    assert halves(times, format="%d/%m/%Y") == [[0], [1]]
    assert halves(times, format="%m/%d/%Y") == [[1], [0]]
    assert halves([1022020, 31012020], format="%d%m%Y") == [[1], [0]]
    assert halves(["5 Jan 2021", "6 Feb 2020"], format="%d %b %Y") == [[1], [0]]


def test_zones_and_unpadded_numbers_are_understood():
    assert halves(["2020-01-01T01:00+02:00", "2019-12-31 23:30Z"]) == [[0], [1]]
    assert halves(["2020-10-1", "2020-9-1"]) == halves(["2020-10", "2020-9"]) == [[1], [0]]
    assert halves([20200201, 20191120]) == [[1], [0]]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["2020-01-01", None], "Row 1.*missing value"),
        (["2020-01-01", ""], "Row 1.*missing value"),
        ([1.0, float("nan")], "Row 1.*missing value"),
        (["2020-01-01", "2020-02-30"], "Row 1.*no such time"),
        (["2020-01-01", "soon"], "Row 1.*format="),
        (["1/2/20", "3/2/21"], "Row 0.*format="),
        ([1022020, 31012020], "format="),
        (["13/1/2020", "1/13/2020"], "in one way"),
        (["2020-01-01 10:00", "2020-01-01 11:00Z"], "time zone"),
        ([5, 5], "only 1 distinct time"),
    ],
)
def test_what_has_no_certain_order_is_refused(times, message):
    with pytest.raises(ph.DataError, match=message):
        halves(times)


def test_equal_times_and_groups_stay_on_one_side():
    assert halves([1, 1, 1, 1, 1, 2]) == [[0, 1, 2, 3, 4], [5]]
    assert halves([1, 2, 2, 2, 2, 2]) == [[0], [1, 2, 3, 4, 5]]
    assert halves([1, 2, 3, 4], group=list("aabb")) == [[0, 1], [2, 3]]
    with pytest.raises(ph.DataError, match='its group "a"'):
        halves([1, 2, 3, 4], group=list("abab"))
    dates = np.array(["2021-01-01", "2020-01-01"], "datetime64[ns]")
    assert ph.from_dict({"n": [0, 1]}).split(HALVES, order=dates)["train"][0] == {"n": 1}
