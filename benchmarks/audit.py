"""The audit of a million texts, beside only reading and hashing them."""

import sys
import unicodedata
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

import packhorse as ph
from benchmarks.corpora import paragraphs
from benchmarks.harness import Contender, bar, race, watched

ROWS = 1_000_000
EXACT = {"near": None, "sample": 10}
"""The checks that look at every row."""
BANGLA = str.maketrans(
    "abcdefghijklmnopqrstuvwxyz", "া" + "বচদেফগহিজকলমনোপয়রসতুভষক্ষ"[:25], "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
)


def by_hand(path):
    """Each text to a hash in a set, which finds exact copies and no more."""
    seen = set()
    for batch in pq.ParquetFile(path).iter_batches(1 << 14):
        seen.update(map(xxhash.xxh3_64_intdigest, batch["text"].cast(pa.binary()).to_pylist()))
    return ROWS


def from_the_store(data):
    for start in range(0, ROWS, 1 << 14):
        list(
            map(xxhash.xxh3_64_intdigest, map(str.encode, data[start : start + (1 << 14)]["text"]))
        )
    return ROWS


def ours(data, **options):
    found = ph.audit(
        {"train": data.take(ROWS * 9 // 10), "test": data.skip(ROWS * 9 // 10)}, **options
    )
    assert len(found.leaks) == 100
    return ROWS


def run(options):
    base = [row["text"] for row in paragraphs(options, ROWS // 10)]
    for script, texts in (
        ("Latin", base),
        ("Bangla", [unicodedata.normalize("NFC", text.translate(BANGLA)) for text in base]),
    ):
        made = [f"{texts[n % len(texts)]} {n}" for n in range(ROWS)]
        made[-100:], path = made[:100], options.folder / f"{script}.parquet"
        pq.write_table(table := pa.table({"text": made}), path)
        del made
        data = ph.read(path).save(store := options.folder / script)
        contenders = [
            Contender("Parquet, read and hashed", partial(by_hand, path)),
            Contender("The store, read and hashed", partial(from_the_store, data)),
            Contender("Exact checks", partial(ours, data, **EXACT)),
        ]
        title = f"{ROWS:,} texts in {script} letters, {table.nbytes / 1e6:,.0f} MB"
        rates = race(title, "texts", contenders, options.rounds)
        exact = rates.pop("Exact checks")
        bar("Time against the faster of the two", max(rates.values()) / exact, most=3)
        (everything := Contender("", partial(ours, data))).measure()
        bar("All checks", everything.seconds[0], form="{:.1f} s")
        for name in ("exact", "all"):
            peak = watched([sys.executable, "-m", "benchmarks.audit", store, name])
            bar(f"Private memory of the process, {name} checks", peak / 1e6, form="{:.0f} MB")


if __name__ == "__main__":
    ours(ph.read(sys.argv[1]), **(EXACT if sys.argv[2] == "exact" else {}))
