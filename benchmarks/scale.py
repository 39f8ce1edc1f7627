"""Every source and batcher at one size and at ten times it: the time of an epoch, and its memory.

Each is a new process with an empty cache, which has run the same on a little data, and has loaded
the kernel that shuffles large data. The time is the least of three runs. Needs Linux.
``python -m benchmarks.scale scans chats`` runs only the cases whose names have one of those words.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import soundfile
from PIL import Image

import packhorse as ph
from benchmarks.harness import bar, in_a_process, when_told
from tests import scan_files
from tests.formats.foreign import writers

ROWS, SLOW_ROWS, FILES = 500_000, 20_000, 1000
SCANS = 100
WARM = 0.01
RUNS = 3


def tokens(rows):
    """Documents of about 60 ids, each of which ends in 0."""
    generator = np.random.default_rng(0)
    offsets = np.cumsum(np.append(0, generator.integers(10, 110, rows)))
    ids = np.resize(generator.integers(1, 50_000, 10**6 + 3, dtype=np.uint16), offsets[-1])
    ids[offsets[1:] - 1] = 0
    return ids, offsets


def store(path, rows):
    ph.from_tokens(*tokens(rows)).save(path)


def table(rows):
    numbers = pa.array(np.arange(rows))
    texts = pa.compute.binary_join_element_wise("A line of text. " * 8, numbers.cast("string"), "")
    return pa.table({"n": numbers, "x": np.arange(rows) / 7, "text": texts})


def in_folder(name, write):
    def made(path, rows):
        path.mkdir()
        write(path / name, rows)

    return made


def lines(form):
    def write(path, rows):
        with open(path, "w") as file:
            file.writelines(form % (f"{'A line of text. ' * 8}{n}") for n in range(rows))

    return write


def listed(rows):
    ids, offsets = tokens(rows)
    return pa.table({"input_ids": pa.ListArray.from_arrays(offsets.astype(np.int32), ids)})


def mds(path, rows):
    documents = [{"text": f"Text {n}", "n": n} for n in range(rows)]
    writers.mds(path, {"text": "str", "n": "int"}, documents, each=2000, zstd=True)


def photos(path, rows):
    for n in range(rows):
        (folder := path / str(n % 10)).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (n % 256, 0, 0)).save(folder / f"{n}.jpg")


def copies(ending, write):
    """A folder of like files, and a table that names them."""

    def made(path, rows):
        (path / "files").mkdir(parents=True)
        names = [f"files/{n}.{ending}" for n in range(rows)]
        write(path / names[0])
        for name in names[1:]:
            shutil.copyfile(path / names[0], path / name)
        pq.write_table(pa.table({"path": names}), path / "a.parquet")

    return made


def scan(path):
    voxels = np.random.default_rng(0).integers(0, 100, (48, 48, 32), np.int16)
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), path)


def scans(path):
    return ph.volumes(path / "files")


def task(path, rows):
    """Scans with masks, and the Decathlon's list of them."""
    copies("nii.gz", scan)(path, rows)
    mask = (scan_files.voxels(shape=(48, 48, 32)) % 2).astype("u1")
    scan_files.nifti(path / "mask.nii.gz", mask, np.eye(4))
    cases = [{"image": f"files/{n}.nii.gz", "label": f"masks/{n}.nii.gz"} for n in range(rows)]
    (path / "masks").mkdir()
    for case in cases:
        shutil.copyfile(path / "mask.nii.gz", path / case["label"])
    listed = {"modality": {"0": "CT"}, "labels": {"0": "air", "1": "organ"}, "training": cases}
    (path / "dataset.json").write_text(json.dumps(listed))


def scaled_patches(path, rows):
    data = ph.volumes(path / "dataset.json")
    return (
        data.apply(ph.Intensity.fit(data)).cache(workers=0).patches(24, count=8).shuffle().batch(8)
    )


def export(path, rows):
    path.mkdir()
    for n in range(rows):
        scan_files.series(path / str(n), scan_files.voxels(shape=(16, 16, 8)), uid=f"1.2.{n}")


def series(path, rows):
    listed = ph.dicom_series(path).select_columns(["image", "series"])
    return ph.volumes(listed, ids="series").shuffle().batch(2)


def manifest(path, rows):
    copies("wav", lambda file: soundfile.write(file, np.zeros(2000), 8000))(path, rows)
    clips = ({"audio": f"files/{n}.wav", "duration": 0.25} for n in range(rows))
    (path / "a.jsonl").write_text("".join(json.dumps(clip) + "\n" for clip in clips))


def clips(path):
    return ph.read(path / "a.jsonl").audio("audio", rate=16_000)


def boxes(path, rows):
    """Photos with seven boxes each, in COCO's file and in YOLO's."""
    copies("jpg", lambda file: Image.new("RGB", (64, 48)).save(file))(path, rows)
    images = [{"id": n, "file_name": f"{n}.jpg", "width": 64, "height": 48} for n in range(rows)]
    box = {"category_id": 1, "bbox": [16, 12, 32, 24]}
    found = [box | {"id": n, "image_id": n // 7} for n in range(7 * rows)]
    tables = {"images": images, "annotations": found, "categories": [{"id": 1, "name": "a"}]}
    (path / "a.json").write_text(json.dumps(tables))
    for n in range(rows):
        (path / f"files/{n}.txt").write_text("0 0.5 0.5 0.5 0.5\n" * 7)


def sentences(path, rows):
    path.write_text("".join(f"Ada B-PER\npaid O\n{n} O\n\n" for n in range(rows)))


def prose(path, rows):
    """Texts of 30 random words. Each tenth repeats the one before it."""
    words = np.random.default_rng(0).integers(0, 50_000, (rows, 30))
    words[9::10] = words[8:-1:10]
    pq.write_table(pa.table({"text": [" ".join(map(str, row)) for row in words.tolist()]}), path)


def joined(path, rows):
    keys = np.random.default_rng(0).permutation(rows)
    return rows_of(ph.read(path, columns=["n", "x"]).join({"n": keys, "y": keys / 3}, on="n"))


def sheet(path, rows):
    book = openpyxl.Workbook(write_only=True)
    cells = book.create_sheet()
    cells.append(["n", "x", "text"])
    for n in range(rows):
        cells.append([n, n / 7, f"Text {n}"])
    book.save(path)


def talks(path, rows):
    """Chats, and a small tokenizer with a template beside them."""
    from tests import chats

    path.mkdir()
    chats.tokenizer().save_pretrained(path / "model")
    with open(path / "a.jsonl", "w") as file:
        for n in range(rows):
            turns = chats.turns(f"What is the sum of {n} and two?", "The sum is. " * (1 + n % 9))
            print(json.dumps({"messages": turns}), file=file)


def chatted(path):
    return ph.read(path / "a.jsonl").chat(str(path / "model"))


class Own:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        return {"x": row}


WRITERS = {
    "store": (ROWS, store),
    "jsonl": (ROWS, in_folder("a.jsonl", lines('{"text": "%s"}\n'))),
    "text": (ROWS, in_folder("a.txt", lines("%s\n"))),
    "csv": (ROWS, in_folder("a.csv", lambda path, rows: pa.csv.write_csv(table(rows), path))),
    "parquet": (ROWS, in_folder("a.parquet", lambda p, n: pq.write_table(table(n), p, 10_000))),
    "npy": (ROWS, in_folder("a.npy", lambda p, n: np.save(p, np.ones((n, 32), np.float32)))),
    "bin": (ROWS, in_folder("a.bin", lambda path, rows: tokens(rows)[0].tofile(path))),
    "megatron": (
        ROWS,
        in_folder("a", lambda p, n: ph.from_tokens(*tokens(n)).save(p, format="megatron")),
    ),
    "datasets": (ROWS, lambda path, rows: writers.saved(path, listed(rows), batch=1000)),
    "mds": (SLOW_ROWS, mds),
    "tar": (
        SLOW_ROWS,
        in_folder("a.tar", lambda path, rows: writers.tar(path, [{"txt": b"Text"}] * rows)),
    ),
    "images": (FILES, photos),
    "photos": (FILES // 2, copies("jpg", lambda path: Image.new("RGB", (64, 48)).save(path))),
    "sounds": (FILES // 2, copies("wav", lambda p: soundfile.write(p, np.zeros(2000), 8000))),
    "scans": (SCANS, copies("nii.gz", scan)),
    "task": (SCANS, task),
    "export": (SCANS, export),
    "xrays": (
        FILES // 2,
        copies("dcm", lambda p: scan_files.radiograph(p, np.eye(64, dtype="u2"))),
    ),
    "manifest": (FILES // 2, manifest),
    "boxes": (FILES, boxes),
    "conll": (SLOW_ROWS, in_folder("a.conll", sentences)),
    "prose": (SLOW_ROWS, in_folder("a.parquet", prose)),
    "xlsx": (SLOW_ROWS // 2, in_folder("a.xlsx", sheet)),
    "chats": (SLOW_ROWS // 4, talks),
    "arrow": (ROWS, in_folder("a.arrow", lambda p, n: pa.feather.write_feather(table(n), p))),
    "nothing": (ROWS, lambda path, rows: path.mkdir()),
}


def packed(data, **options):
    return data.shuffle().pack(2048, **options).batch(8)


def rows_of(data):
    return data.shuffle().batch(256)


CASES = {
    "A store, in rows": ("store", lambda p, n: rows_of(ph.read(p))),
    "A store, in buckets": ("store", lambda p, n: ph.read(p).shuffle().bucket(256)),
    "A store, packed": ("store", lambda p, n: packed(ph.read(p))),
    "A store, packed greedily": ("store", lambda p, n: packed(ph.read(p), method="greedy")),
    "A store, in balanced packs": ("store", lambda p, n: packed(ph.read(p), method="balanced")),
    "A store, in windows": ("store", lambda p, n: ph.read(p).windows(2048).shuffle().batch(8)),
    "A store, sampled": ("store", lambda p, n: ph.read(p).sample(weights=np.ones(n)).batch(256)),
    "A store, split": ("store", lambda p, n: packed(ph.read(p).split({"a": 0.9, "b": 0.1})["a"])),
    "A store at a URL, packed": ("store", lambda p, n: packed(ph.read(f"local://{p}"))),
    "A mixture, packed": (
        "store",
        lambda p, n: ph.mix({"a": ph.read(p), "b": ph.read(p)}, stop="all").pack(2048).batch(8),
    ),
    "JSON Lines, tokenized": ("jsonl", lambda p, n: packed(ph.read(p).tokenize("bytes"))),
    "JSON Lines, streamed": ("jsonl", lambda p, n: packed(ph.stream(p).tokenize("bytes"))),
    "Lines of text": ("text", lambda p, n: rows_of(ph.read(p, rows="line"))),
    "CSV": ("csv", lambda p, n: rows_of(ph.read(p))),
    "Parquet": ("parquet", lambda p, n: rows_of(ph.read(p))),
    "Parquet, in place": ("parquet", lambda p, n: rows_of(ph.read(p, cache=False))),
    "Parquet, streamed": ("parquet", lambda p, n: rows_of(ph.stream(p))),
    "NumPy": ("npy", lambda p, n: rows_of(ph.read(p))),
    "nanoGPT": ("bin", lambda p, n: packed(ph.read(p, dtype="uint16", eos=0))),
    "Megatron": ("megatron", lambda p, n: packed(ph.read(p))),
    "save_to_disk": ("datasets", lambda p, n: packed(ph.read(p))),
    "MDS, compressed": ("mds", lambda p, n: rows_of(ph.read(p))),
    "WebDataset": ("tar", lambda p, n: rows_of(ph.read(p))),
    "Class folders": ("images", lambda p, n: rows_of(ph.read(p))),
    "Images in a table": (
        "photos",
        lambda p, n: rows_of(ph.read(p / "a.parquet").images("path", size=32)),
    ),
    "Audio in a folder": ("sounds", lambda p, n: rows_of(ph.read(p / "files"))),
    "Audio in buckets": (
        "sounds",
        lambda p, n: (
            ph.read(p / "a.parquet").audio("path", rate=16_000).shuffle().bucket(32, lengths="path")
        ),
    ),
    "Scans, whole": ("scans", lambda p, n: scans(p).shuffle().batch(2)),
    "Scans, in slices": ("scans", lambda p, n: scans(p).slices().shuffle().batch(8)),
    "Scans, a batch from one": ("scans", lambda p, n: scans(p).slices().batch(8, whole_scans=True)),
    "Scans, in a grid of patches": ("scans", lambda p, n: scans(p).patches(24).shuffle().batch(8)),
    "Scans, in random patches": (
        "scans",
        lambda p, n: scans(p).patches(24, count=8).shuffle().batch(8),
    ),
    "Decathlon's list": ("task", lambda p, n: ph.volumes(p / "dataset.json").shuffle().batch(2)),
    "Scans, scaled and cached": ("task", scaled_patches),
    "DICOM series": ("export", series),
    "DICOM radiographs": (
        "xrays",
        lambda p, n: rows_of(ph.read(p / "a.parquet").images("path", size=32)),
    ),
    "Speech, under a budget": ("manifest", lambda p, n: clips(p).shuffle().bucket(max_seconds=8)),
    "Speech, in windows": ("manifest", lambda p, n: rows_of(clips(p).audio_windows(0.1))),
    "COCO": ("boxes", lambda p, n: rows_of(ph.read(p / "a.json", format="coco", root=p / "files"))),
    "YOLO": ("boxes", lambda p, n: rows_of(ph.read(p / "files", format="yolo"))),
    "CoNLL": ("conll", lambda p, n: rows_of(ph.read(p))),
    "Tables, joined": ("parquet", joined),
    "Tables, concatenated": ("parquet", lambda p, n: rows_of(ph.concat([ph.read(p)] * 2))),
    "Tables, sorted": ("parquet", lambda p, n: ph.read(p).sort("text").batch(256)),
    "Tables, in light batches": (
        "parquet",
        lambda p, n: ph.read(p, columns=["n", "x"]).shuffle().batch(16),
    ),
    "Cleaning, of copies": ("prose", lambda p, n: rows_of(ph.read(p).drop_duplicates())),
    "Cleaning, of near copies": (
        "prose",
        lambda p, n: rows_of(ph.read(p).drop_duplicates(near=0.8)),
    ),
    "Cleaning, of test items": (
        "prose",
        lambda p, n: rows_of(ph.read(p).decontaminate(ph.read(p).take(n // 100))),
    ),
    "A spreadsheet": ("xlsx", lambda p, n: rows_of(ph.read(p))),
    "Chats, packed": ("chats", lambda p, n: packed(chatted(p))),
    "Chats, under a budget": ("chats", lambda p, n: chatted(p).shuffle().bucket(max_tokens=8192)),
    "Arrow": ("arrow", lambda p, n: rows_of(ph.read(p))),
    "Columns in memory": ("nothing", lambda p, n: rows_of(ph.from_dict({"x": np.arange(n)}))),
    "A dataset of your own": ("nothing", lambda p, n: rows_of(ph.from_dataset(Own(n)))),
    "A generator": (
        "nothing",
        lambda p, n: rows_of(ph.from_generator(lambda: ({"x": x} for x in range(n // 5)))),
    ),
}


def epoch(name, folder, times):
    kind, build = CASES[name]
    batches = build(Path(folder) / f"{kind}-{times}", int(WRITERS[kind][0] * times))
    with ph.Loader(batches, tensors="numpy", workers=0) as loader:
        return sum(len(batch.rows) for batch in loader)


def once(root, name, times):
    (rows, seconds), added = in_a_process(
        "benchmarks.scale", "--epoch", name, root / "scale", times
    )
    shutil.rmtree(root / "cache", ignore_errors=True)
    return seconds, added, rows


def measure(root, names):
    print("\nAn epoch at one size and at ten times it: seconds, and private memory added")
    (folder := root / "scale").mkdir()
    for kind in dict.fromkeys(CASES[name][0] for name in names):
        rows, write = WRITERS[kind]
        for times in (WARM, 1, 10):
            write(folder / f"{kind}-{times}", int(rows * times))
        for name in (name for name in names if CASES[name][0] == kind):
            runs = [[once(root, name, times) for times in (1, 10)] for _ in range(RUNS)]
            (short, low, few), (long, high, many) = map(min, zip(*runs, strict=True))
            assert 9.9 < many / few < 10.1
            sizes = f"{short:.2f} → {long:.2f} s, {low / 1e6:.0f} → {high / 1e6:.0f} MB"
            bar(f"{name}: {sizes}".ljust(66), long / short, most=10, form="{:.1f}×")
        for path in folder.iterdir():
            shutil.rmtree(path)


def run(options):
    measure(options.folder, CASES)


def chosen(words):
    names = [name for name in CASES if any(word.lower() in name.lower() for word in words)]
    if not names:
        sys.exit(f"Name some of these cases: {'; '.join(CASES)}")
    with tempfile.TemporaryDirectory() as root:
        os.environ |= {"PACKHORSE_CACHE": f"{root}/cache", "PACKHORSE_PROGRESS": "0"}
        measure(Path(root), names)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--epoch"]:
        epoch(*sys.argv[2:4], WARM)
        ph.from_dict({"x": np.arange(ROWS)}).shuffle()[0]
        when_told(lambda: epoch(*sys.argv[2:4], int(sys.argv[4])))
    else:
        chosen(sys.argv[1:])
