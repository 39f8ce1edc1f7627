import dataclasses
import inspect
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from formats.foreign.writers import TOKEN_FORMATS, in_format
from helpers import documents, numbers, photos, write_jsonl
from scan_files import export, pairs

import packhorse as ph
from packhorse.collate import packs
from packhorse.plan import deal
from packhorse.sources.selected import Selected
from packhorse.streams.used import UsedRows
from packhorse.testing.operators import Case
from packhorse.testing.suite import OPERATORS
from packhorse.testing.whole_pipelines import check_whole

TEXTS = ["é" * (n * 7 % 11) + "x" * (n % 3) for n in range(1, 30)]
ROWS = [{"text": text, "n": n, "meta": {"k": [n]}} for n, text in enumerate(TEXTS)]


@dataclasses.dataclass
class Sample:
    x: np.ndarray
    y: int


def text_file(folder):
    (folder / "a.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    return ph.read(folder, rows="line")


def parquet_file(folder):
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "a.parquet", row_group_size=7)
    return ph.read(folder)


def tokens_in_place(folder):
    documents = [[n + 1] * ((9 - n) % 10 + 1) for n in range(30)]
    pq.write_table(pa.table({"input_ids": documents}), folder / "a.parquet", row_group_size=7)
    return ph.read(folder, cache=False)


def csv_file(folder):
    lines = [f"{n};{text};{n},5" for n, text in enumerate(TEXTS)]
    (folder / "a.csv").write_text("\n".join(["n;text;x", *lines]), encoding="utf-8")
    return ph.read(folder)


SOURCES = {
    "read text": text_file,
    "read jsonl": lambda folder: ph.read(write_jsonl(folder / "a.jsonl", ROWS)),
    "read parquet": parquet_file,
    "read csv": csv_file,
    "read images": lambda folder: ph.read(photos(folder, {"a": 4, "b": 5}), size=2).map(
        lambda row: {"image": np.array(row["image"])}
    ),
    "read store": lambda folder: documents([5, 1, 9, 2] * 5).save(folder / "s"),
    **{
        f"read {name}": lambda folder, name=name: in_format(name, folder, 24)[1]
        for name in TOKEN_FORMATS
    },
    "volumes": lambda folder: pairs(folder, (3, 5, 2, 4), (2, 3), columns={"age": range(4)})[0],
    "volumes cached": lambda folder: pairs(folder, (3, 5, 2), (2, 3), spacing=2)[0].cache(),
    "dicom_series": lambda folder: ph.dicom_series(export(folder)),
    "concat": lambda folder: ph.concat(
        [parquet_file(folder), ph.read(write_jsonl(folder / "a.jsonl", ROWS[:11]))]
    ),
    "concat scans": lambda folder: ph.concat(
        [
            pairs(folder, (3, 5, 2), (2, 3), ids=None, columns={"age": range(3)})[0].cache(),
            pairs(folder / "b", (4, 2), (2, 3), ids=None, columns={"age": range(2)})[0],
        ]
    ),
    "concat documents": lambda folder: ph.concat(
        [documents([3, 0, 17, 1]), documents([5, 1, 9, 2] * 3).save(folder / "s")]
    ),
    "from_tokens": lambda _: documents([3, 0, 17, 1, 1, 8, 2, 0, 30, 5, 5, 4]),
    "from_dataset dicts": lambda _: ph.from_dataset(
        [{"input_ids": [n] * (n % 7), "n": n} for n in range(15)]
    ),
    "from_dataset tuples": lambda _: ph.from_dataset(
        [(np.full(2, n), n, str(n)) for n in range(9)]
    ),
    "from_dataset dataclasses": lambda _: ph.from_dataset(
        [Sample(np.full(2, n), n) for n in range(9)]
    ),
    "from_dataset arrays": lambda _: ph.from_dataset(np.arange(18).reshape(9, 2)),
    "from_dict": lambda _: ph.from_dict(
        {
            "x": np.arange(38.0).reshape(19, 2),
            "y": [n / 7 for n in range(19)],
            "z": [[1] * n for n in range(19)],
        }
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * n.startswith("read")) for n in SOURCES]
)
def test_every_source_keeps_every_guarantee(tmp_path, name):
    ph.testing.check_source(SOURCES[name](tmp_path), examples=60 if name == "from_tokens" else 12)


@pytest.mark.slow
@pytest.mark.parametrize(("executor", "examples"), [("threads", 10), ("processes", 3)])
@pytest.mark.parametrize("name", ["read jsonl", "from_dataset dicts"])
def test_workers_equal_the_inline_reference(tmp_path, name, executor, examples):
    ph.testing.check_source(
        SOURCES[name](tmp_path), examples=examples, seed=1, workers=2, executor=executor
    )


class Seeded(Case):
    """Draws evenly, where Hypothesis would favour the simplest pipelines."""

    def number(self, least, most):
        return self.source.randint(least, most)


def check_whole_pipelines(folder, seeds, **options):
    lengths = [(9 - n * 7) % 13 + 1 for n in range(44)]
    labelled = {
        "input_ids": [[n] * (k + 1) for n, k in enumerate(lengths[:20])],
        "labels": [[-100] + [n] * k for n, k in enumerate(lengths[:20])],
    }
    sources = [documents(lengths), tokens_in_place(folder), ph.from_dict(labelled)]
    sources += [
        SOURCES[name](folder) for name in ("from_tokens", "from_dataset dicts", "from_dict")
    ]
    for seed in seeds:
        rows = list(data := sources[seed % len(sources)])
        (folder / str(seed)).mkdir()
        check_whole(Seeded(data, rows, rows, random.Random(seed), folder / str(seed), options))


@pytest.mark.filterwarnings("ignore::packhorse.PackhorseWarning")
@pytest.mark.parametrize("seeds", [range(30), pytest.param(range(30, 180), marks=pytest.mark.slow)])
def test_whole_pipelines_give_every_row_once_and_resume(tmp_path, seeds):
    check_whole_pipelines(tmp_path, seeds)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::packhorse.PackhorseWarning")
@pytest.mark.parametrize(("portable", "seeds"), [("", range(24)), ("1", range(4))])
def test_whole_pipelines_run_on_worker_processes(monkeypatch, tmp_path, portable, seeds):
    monkeypatch.setenv("PACKHORSE_PORTABLE_WORKERS", portable)
    check_whole_pipelines(tmp_path, seeds, workers=1, executor="processes")


@pytest.mark.filterwarnings("ignore::packhorse.PackhorseWarning")
def test_whole_pipelines_find_a_remix_that_repeats_rows(monkeypatch, tmp_path):
    monkeypatch.setattr(UsedRows, "is_gone", lambda self, tickets: np.zeros(len(tickets), bool))
    with pytest.raises(ph.ContractError, match="after a remix"):
        check_whole_pipelines(tmp_path, range(30))


def test_every_operator_and_source_is_in_the_suite():
    methods = {name for name, _ in inspect.getmembers(ph.Dataset, inspect.isfunction)}
    methods -= {"origin", "to_arrow", "to_datasets", "to_pandas"}  # These end the pipeline.
    assert {name for name in methods if not name.startswith("_")} | {"concat"} == set(OPERATORS)
    makers = [name for name in ph.__all__ if inspect.isfunction(getattr(ph, name))]
    makers = [name for name in makers if getattr(ph, name).__annotations__["return"] is ph.Dataset]
    assert set(makers) == {name.split()[0] for name in SOURCES}


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (deal, "level", lambda real: lambda sizes, group: sizes + [0] * (-len(sizes) % group)),
        (
            deal.Stretch,
            "cursor",
            lambda real: lambda self, n: real(self, n if n == len(self) else n - n % 2),
        ),
        (packs.PackCollator, "targets", lambda real: packs.PackCollator.tokens),
        (
            Selected,
            "fetch",
            lambda real: lambda self, rows, visit: real(self, rows[::-1].copy(), visit),
        ),
    ],
    ids=["needless fillers", "a resume that repeats", "wrong step_targets", "wrong rows"],
)
def test_the_suite_finds_a_planted_fault(monkeypatch, owner, name, fault):
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    with pytest.raises(ph.ContractError):
        ph.testing.check_source(documents([3, 9, 1, 4, 4, 2, 7]), examples=60, shrink=False)


def test_user_code_with_a_state_of_its_own_is_found():
    calls = iter(range(10**6))
    with pytest.raises(AssertionError, match="Same batches"):
        ph.testing.check_pipeline(numbers(6).batch(2, collate=lambda rows: {"n": next(calls)}))
