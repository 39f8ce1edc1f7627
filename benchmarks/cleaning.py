"""Dropping copies and test items from a corpus, beside datatrove; and how time and memory grow."""

import json
import multiprocessing
import os
import random
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import packhorse as ph
from benchmarks.harness import Contender, bar, in_a_process, race, when_told

CORES = os.cpu_count()
SMALL, LARGE, SHORT = 5_000, 50_000, 200_000
NEAR, NGRAM, ITEMS = 0.8, 13, 1_000
OPERATORS = {
    "Exact copies": lambda data, items: data.drop_duplicates("text"),
    "Near copies": lambda data, items: data.drop_duplicates("text", near=NEAR),
    "Test items": lambda data, items: data.decontaminate(items, ngram=NGRAM),
}


def write_corpus(folder, words, items, rows, length):
    """Rows of drawn words, in a file for each core. Of 20, one is a copy and one nearly; 1% leak."""
    generator, texts = random.Random(0), []
    drawn = np.random.default_rng(0).integers(0, len(words), (rows, length))
    for row in range(rows):
        if row % 20 in (7, 17):
            text = texts[row // 40 * 20] + f" Part {row}." * (row % 20 == 17)
        else:
            text = " ".join(words[drawn[row]])
        texts.append(f"{text} {generator.choice(items)}" if row % 100 == 99 else text)
    folder.mkdir()
    for part, some in enumerate(np.array_split(np.arange(rows), CORES)):
        lines = (json.dumps({"text": texts[row]}) + "\n" for row in some)
        (folder / f"{part}.jsonl").write_text("".join(lines))
    return sum(path.stat().st_size for path in folder.iterdir()) / 1e6


def peer_stages(name, corpus, work, items):
    """datatrove's stages for one job: the steps of each, and its number of tasks."""
    import xxhash
    from datatrove.pipeline import dedup
    from datatrove.pipeline.decont import n_grams
    from datatrove.pipeline.dedup import exact_dedup
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.utils import text
    from datatrove.utils.hashes import xxhash as hashing
    from datatrove.utils.word_tokenizers import WordTokenizer
    from loguru import logger

    class AtSpaces(WordTokenizer):
        """Faster than any of its own, which run spaCy or the like."""

        word_tokenize = sent_tokenize = span_tokenize = staticmethod(str.split)

    logger.remove()
    # It passes strings, which xxhash 4 refuses.
    hashing.xxhash64 = lambda value: xxhash.xxh64_intdigest(value.encode())
    read, spelling = JsonlReader(str(corpus)), text.TextNormConfig(norm_numbers=False)
    first, second, third = (f"{work}/{number}" for number in range(3))
    if name == "Exact copies":

        def content(document) -> str:
            return document.text

        config = exact_dedup.ExactDedupConfig(content)
        return [
            ([read, exact_dedup.ExactDedupSignature(first, config, CORES)], CORES),
            ([exact_dedup.ExactFindDedups(first, second, config, lines_to_buffer=4096)], CORES),
            ([read, exact_dedup.ExactDedupFilter(second, config)], CORES),
        ]
    if name == "Near copies":
        config = dedup.MinhashConfig(norm_config=spelling)
        buckets = dedup.MinhashDedupBuckets(first, second, config=config, lines_to_buffer=4096)
        return [
            ([read, dedup.MinhashDedupSignature(first, config, AtSpaces())], CORES),
            ([buckets], config.num_buckets),
            ([dedup.MinhashDedupCluster(second, third, config, lines_to_buffer=4096)], 1),
            ([read, dedup.MinhashDedupFilter(third)], CORES),
        ]

    def index(data, rank, tasks):  # Its own step for this needs lighteval.
        runs = (text.ngrams(text.simplify_text(item, spelling).split(), NGRAM) for item in items)
        keys = {hashing.xxhash64(" ".join(run)) for each in runs for run in each}
        Path(first).mkdir(parents=True)
        np.array(list(keys), np.uint64).tofile(f"{first}/test.index.hashes")

    config = n_grams.NGramsDecontConfig(NGRAM, norm_config=spelling)
    search = n_grams.NGramsDecontFilter(first, config, language=AtSpaces())
    return [([index], 1), ([read, search], CORES)]


def peer_task(job, stage, rank):
    (steps, tasks), data = peer_stages(*job)[stage], None
    for step in steps:
        data = step(data, rank, tasks)
    return sum(1 for _ in data or ())


def theirs(pool, job, rows, left):
    for stage, (_, tasks) in enumerate(peer_stages(*job)):
        left["datatrove"] = sum(pool.map(partial(peer_task, job, stage), range(tasks)))
    return rows


def ours(name, opened, items, rows, left):
    left["Packhorse"] = len(OPERATORS[name](opened(), items))
    return rows


def forget(work):
    for folder in (work, os.environ["PACKHORSE_CACHE"]):
        shutil.rmtree(folder, ignore_errors=True)


def run(options):
    words = np.array([word for path in options.texts for word in path.read_text().split()], object)
    words = words[[word.isalpha() for word in words]]
    generator = np.random.default_rng(1)
    items = [" ".join(each) + "?" for each in words[generator.integers(0, len(words), (ITEMS, 40))]]
    work = options.folder / "datatrove"
    clear, corpora = partial(forget, work), {}
    for rows, length in ((SMALL, 350), (LARGE, 350), (SHORT, 40)):
        folder = options.folder / f"corpus-{rows}"
        corpora[rows] = folder, write_corpus(folder, words, items, rows, length)

    races = [("Exact copies", SHORT), ("Exact copies", LARGE)]
    races += [("Near copies", SMALL), ("Test items", SMALL)]
    os.environ["TQDM_DISABLE"] = "1"
    with ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn")) as pool:
        for name, rows in races:
            (corpus, size), left = corpora[rows], {}
            job, opened = (name, corpus, work, items), partial(ph.read, corpus)
            contenders = [
                Contender("datatrove", partial(theirs, pool, job, rows, left), prepare=clear),
                Contender(
                    "Packhorse", partial(ours, name, opened, items, rows, left), prepare=clear
                ),
            ]
            title = f"{name}: {rows:,} rows, {size:,.0f} MB of JSON Lines"
            rates = race(title, "rows", contenders, options.rounds)
            print("  Rows dropped:", ", ".join(f"{who} {rows - n:,}" for who, n in left.items()))
            bar("Against datatrove", rates["Packhorse"] / rates["datatrove"], least=5)

    store = ph.read(corpora[LARGE][0]).save(options.folder / "documents")
    for name in OPERATORS:
        contenders = [
            Contender(
                f"{n:,} rows", partial(ours, name, partial(store.take, n), items, n, {}), "", clear
            )
            for n in (LARGE // 4, LARGE)
        ]
        few, many = race(f"{name}, in a store", "rows", contenders, options.rounds).values()
        bar("Time for four times the rows", 4 * few / many, most=5)

    print("\nShort rows in a store, of which a tenth are copies")
    for name, mapped, rows in (("Exact copies", 12, 8_000_000), ("Near copies", 132, 1_000_000)):
        for some in (rows // 4, rows):
            keys = np.arange(some, dtype=np.uint64) % np.uint64(some * 9 // 10)
            texts = pc.cast(pa.array(keys * np.uint64(0x9E3779B97F4A7C15)), pa.large_string())
            ph.from_dict(pa.table({"text": texts})).save(path := work / f"{name}-{some}")
            (_, seconds), private = in_a_process("benchmarks.cleaning", name, path)
            what = f"{name}, {some:,} rows in {seconds:.2f} s"
            most = 32 if (name, some) == ("Exact copies", rows) else None
            bar(what, private / some + mapped, most=most, form="{:.0f} B/row")
            clear()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["PACKHORSE_CACHE"]:
        operator, data = OPERATORS[sys.argv[1]], ph.read(sys.argv[2])
        operator(ph.from_dict({"text": ["One and the same.", "One and the same"]}), None)
        when_told(lambda: len(operator(data, None)))
