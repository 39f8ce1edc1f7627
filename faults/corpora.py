"""The files that each pipeline of the soak reads."""

import json
import sys
from pathlib import Path

import numpy as np
import soundfile

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import detection
import scan_files


def _write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def texts(folder, chance):
    for number in range(4):
        made = ("".join(chance.choices("abc é", k=chance.randrange(1, 400))) for _ in range(400))
        _write_lines(folder / f"{number}.jsonl", ({"text": text} for text in made))


def tables(folder, chance):
    files = {"a": ("x", range(1500)), "b": ("x", range(1500, 3000)), "labels": ("y", range(3000))}
    for name, (column, ids) in files.items():
        lines = (f"{id},{chance.random()}\n" for id in ids)
        (folder / f"{name}.csv").write_text(f"id,{column}\n" + "".join(lines))


def scans(folder, chance):
    scan_files.export(folder / "export")
    scan_files.pairs(folder, [chance.randrange(6, 20) for _ in range(12)], (24, 24))
    cases = [{"image": f"ct_{n}.nii.gz", "label": f"seg_{n}.nii"} for n in range(12)]
    (folder / "dataset.json").write_text(json.dumps({"training": cases}))


def boxes(folder, chance):
    detection.coco(folder)
    detection.yolo(folder / "yolo")


def speech(folder, chance):
    rows = [{"audio": f"{n}.flac", "duration": chance.randrange(2, 20) / 8} for n in range(40)]
    for row in rows:
        samples = np.frombuffer(chance.randbytes(int(row["duration"] * 16_000)), np.int16)
        soundfile.write(folder / row["audio"], samples, 8000)
    _write_lines(folder / "manifest.jsonl", rows)


WRITERS = dict.fromkeys(("stored", "streamed", "cleaned"), texts)
WRITERS |= {write.__name__: write for write in (tables, scans, boxes, speech)}
