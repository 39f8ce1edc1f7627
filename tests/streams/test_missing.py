import pandas as pd
import pytest
from helpers import loader

import packhorse as ph


@pytest.fixture
def table(tmp_path):
    rows = (f"{n},{n / 2 if n % 3 else ''},{'' if n % 5 == 0 else 7}" for n in range(60))
    (path := tmp_path / "a.csv").write_text("\n".join(["id,mass,age", *rows]))
    return path


@pytest.mark.parametrize("columns", [None, ["mass", "age"]])
def test_a_stream_drops_the_rows_that_pandas_does(table, columns):
    batches = loader(ph.stream(table).drop_missing(columns).batch(7))
    found = [n for batch in batches for n in batch["id"].tolist()]
    assert found == pd.read_csv(table).dropna()["id"].tolist()


def test_only_the_named_columns_count(table):
    stream = ph.stream(table)
    assert len(list(stream.drop_missing("mass"))) == 40
    with pytest.raises(ph.DataError, match='There is no column "weight"'):
        list(stream.drop_missing("weight"))


def test_a_stream_is_scaled_by_what_was_fitted_on_a_part_of_it(table):
    stream = ph.stream(table).drop_missing()
    with pytest.raises(ph.PipelineError, match="Fit on a part of it"):
        ph.Standardizer.fit(stream, ["mass"])
    scaler = ph.Standardizer.fit(stream.take(100_000).cache(), ["mass"])
    (batch,) = loader(stream.apply(scaler).batch(60))
    assert batch["mass"].mean() == pytest.approx(0, abs=1e-5)
