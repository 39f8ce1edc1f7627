"""Inputs that are hard to cut, and what it means for two stores to be the same."""

import json
import random
import warnings

import pyarrow as pa
import pyarrow.parquet as pq
from helpers import python, write_jsonl

import packhorse as ph
from packhorse.preparing import prepare


def lines(folder):
    """One large file, with blank lines and all line ends, and columns that come late or widen."""
    text = ""
    for n in range(900):
        row = {"text": "word " * (n % 17), "id": n if n < 700 else f"n{n}", "x": n % 5 or None}
        row |= {"Late One": [n]} if 500 < n < 520 else {}
        text += json.dumps(row) + ["\n", "\r\n", "\n\n \n", "\r"][n % 7 % 4]
        text += "\n" * 25_000 * (n == 300) + f'{{"text": "{"long" * 6000}"}}\n' * (n == 400)
    (folder / "b.jsonl").write_bytes(text.encode())
    (folder / "a.jsonl").write_text('{"id": -1, "text": null}\n')
    (folder / "c.jsonl").touch()
    write_jsonl(folder / "d.jsonl", [{"x": 0.5, "text": "end"}])
    return {}


def array(folder):
    """It is named as lines, and can't be cut."""
    rows = [{"text": f"row {n}"} for n in range(2000)]
    (folder / "a.jsonl").write_text(json.dumps(rows, indent=1))
    (folder / "b.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-16")
    return {}


def parquet(folder):
    for name, kind, group in (
        ("a", pa.int8(), 70),
        ("b", pa.int32(), 10**6),
        ("c", pa.int16(), 900),
    ):
        table = pa.table(
            {
                "n": pa.array(
                    [n % 100 if n % 50 or name != "b" else None for n in range(2000)], kind
                ),
                "text": [f"{name} {n * 7919}" for n in range(2000)],
                "Nested": [{"a": [n], "b": str(n)} for n in range(2000)],
            }
        )
        pq.write_table(table, folder / f"{name}.parquet", group)
    pq.write_table(table[:0].append_column("only", pa.array([], "f4")), folder / "d.parquet")
    return {}


def table(folder, total=3):
    for n in range(6):
        rows = "".join(f"t {n} {i},{i},{i}.5\n" for i in range(400))
        (folder / f"{n}.csv").write_text(f"text,code,price\n{rows}" + "Total,0,0\n" * (n == total))
    return {"columns": ["text", "price", "code"], "extra_rows": "drop"}


def misfit(folder):
    """Only the last but one file shows that the codes are text and that the prices have a word."""
    table(folder, total=None)
    with open(folder / "4.csv", "a") as file:
        file.write("late,007,free\n")
    return {}


def texts(folder):
    for n in range(9):
        (folder / f"{n}.txt").write_text(f"first {n}\n\n" + "more\n" * n)
    return {"rows": "line"}


CORPORA = [lines, array, parquet, table, misfit, texts]


def made(corpus, tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    return folder, corpus(folder)


def warned(function, *arguments, **options):
    """What a call returns, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = function(*arguments, **options)
    return result, [str(w.message) for w in caught if w.category is ph.PackhorseWarning]


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def in_one_process(paths, out, tokenizer=None, **options):
    """The store as the operators make it."""
    data = ph.read(paths, **options)
    return data.save(out) if tokenizer is None else data.tokenize(tokenizer, out=out)


def in_parts(paths, out, parts=3, **options):
    """The warnings of the last part to run, which must give the store as the first must not."""
    order = random.Random(parts).sample(range(parts), parts)
    results = [warned(prepare, paths, out, part=(n, parts), **options) for n in order]
    assert results[0][0] is None
    assert results[-1][0] is not None
    return results[-1][1]


def command(*arguments):
    """The command line in a process of its own, with small pieces."""
    code = """
        from packhorse.cli.main import main
        from packhorse.preparing import cuts
        from packhorse.formats import files, jsonl
        cuts.LEAST_BYTES, jsonl.SHARD_BYTES, files._SMALL_BYTES = 10_000, 1000, 0
        main()
    """
    return python(code, "prepare", *arguments)
