"""The manual's pages and their blocks, and the files that the blocks may take for granted."""

import json
import re
from dataclasses import dataclass, replace

import numpy as np
import soundfile
from detection import coco
from helpers import ROOT, photos, write_jsonl
from markdown_it import MarkdownIt
from PIL import Image
from scan_files import export, nifti, pairs, radiograph, voxels

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODELS = [
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
    "openai/whisper-tiny",
    *(f"HuggingFaceTB/Smol{n}-Instruct" for n in ("LM2-135M", "VLM-256M")),
]


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    line: int
    output: str = ""

    @property
    def script(self):
        """The file that a block of Python is saved as, if its first line names one."""
        named = re.match(r"# (\w+\.py)\n", self.code)
        return named and named[1]


def tokens_in(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks_in(page):
    """Every block, fenced or indented. One of text directly after another is that one's output."""
    blocks, previous = [], None
    for token in tokens_in(page):
        if token.info == "text" and previous.type == "fence" and previous.info != "text":
            blocks[-1] = replace(blocks[-1], output=token.content)
        elif token.type in ("fence", "code_block"):
            language = "windows" if "\\Scripts\\" in token.content else token.info
            blocks.append(Block(language, token.content, token.map[0] + 1))
        previous = token
    return blocks


def furnish(folder):
    """Write the data that the pages name."""
    for name in ("corpus", "crawl", "data", "clips", "scans"):
        (folder / name).mkdir()
    texts = [{"text": f"Text number {n}. " * (n % 5 + 1)} for n in range(100)]
    write_jsonl(folder / "corpus/a.jsonl", texts)
    question = "At what hour does the last ferry leave the island on a Sunday?"
    write_jsonl(folder / "quiz.jsonl", [{"question": question, "answer": "At nine."}])
    pages = [" ".join(f"{word} {n} is open." for n in range(20)) for word in ("Gate", "Harbour")]
    pages += [pages[0], f"{pages[1]} Share this!", f"Our quiz. {question} Write to us."]
    write_jsonl(folder / "crawl/a.jsonl", [{"text": page} for page in pages])
    (folder / "menu.txt").write_text("tea\nmilk\nwater\ncafé\n", encoding="cp1252")

    orders = (f"{n},{n % 7 or ''},{n}.5,{'ab'[n % 5 == 0]},c{n % 20},it is ok" for n in range(100))
    _table(folder / "orders.csv", "id,count,price,status,customer,note", orders)

    # The splits in data/ are sound. Those beside it have one leak.
    rows = [f"Row {n} of the splits.\t{'ab'[n % 2]}" for n in range(700)]
    train, test = rows[:500], rows[500:]
    _table(folder / "data/train.tsv", "text\ttopic", train)
    _table(folder / "data/test.tsv", "text\ttopic", test)
    train[400], test[16] = "The ferry leaves at noon.\ta", "The ferry leaves  at noon.\ta"
    _table(folder / "train.tsv", "text\ttopic", train)
    _table(folder / "test.tsv", "text\ttopic", test)

    claims = (f"It has {n} legs.,It has {n + n % 2}.,{['yes', 'no'][n % 2]}" for n in range(40))
    _table(folder / "pairs.csv", "premise,hypothesis,label", claims)
    (folder / "train.conll").write_text("Ada B-PER\nleft O\nOslo B-LOC\n\n" * 9)
    (folder / "test.conll").write_text("Akureyri B-LOC\nsleeps O\n")
    article = {"article": "The ferry left at noon, an hour late.", "summary": "A late ferry."}
    write_jsonl(folder / "articles.jsonl", [article] * 9)

    photos(folder / "photos", {"cat": 5, "dog": 5})
    for name, ending, mode in (("images", "jpg", "RGB"), ("masks", "png", "L")):
        (folder / name).mkdir(exist_ok=True)
        for n in range(1, 6):
            Image.new(mode, (12, 8), n).save(folder / name / f"{n}.{ending}")
    for split in ("train2017", "val2017"):
        coco(folder / "coco", split=split)
    _table(folder / "labels.csv", "file,age", ["photos/cat/0.png,3"])
    (folder / "lesions").mkdir()
    for n in range(20):
        Image.new("RGB", (12, 8), (n, 0, 0)).save(folder / "lesions" / f"img_{n:02}.png")
    visits = (
        f"img_{n:02},2024-03-{n // 2 + 1:02},{['arm', 'back'][n % 2]},{['mole', 'scar'][n % 3 == 0]}"
        for n in reversed(range(20))
    )
    _table(folder / "visits.csv", "id,date,site,diagnosis", visits)
    chat = {"question": "What is it?", "answer": "A cat."}
    write_jsonl(folder / "train.jsonl", [chat] * 9)
    pairs_of_answers = (
        {"prompt": f"Is {n} odd?", "chosen": "Yes.", "rejected": "No."} for n in range(1, 40, 2)
    )
    write_jsonl(folder / "pairs.jsonl", pairs_of_answers)
    write_jsonl(folder / "rated.jsonl", [chat | {"label": n % 2 == 0} for n in range(8)])
    write_jsonl(folder / "pictured.jsonl", [chat | {"image": "photos/cat/0.png"}])
    soundfile.write(folder / "clips/a.wav", np.zeros(800), 8000)
    for name in ("bark", "siren"):
        (folder / "sounds" / name).mkdir(parents=True)
        for n in range(5):
            soundfile.write(folder / "sounds" / name / f"{n}.wav", np.zeros(1200), 8000)
    spoken = {"audio_filepath": "clips/a.wav", "duration": 0.1, "text": "A"}
    write_jsonl(folder / "manifest.jsonl", [spoken] * 2)

    pairs(folder / "scans", [6] * 5, (8, 8))
    for name, count in (("imagesTr", 5), ("labelsTr", 5), ("imagesTs", 2)):
        (folder / name).mkdir(exist_ok=True)
        for n in range(count):
            array = voxels(0, (20, 18, 20 + n)) % (3 if "labels" in name else 2000)
            nifti(folder / name / f"liver_{n}.nii.gz", array, np.diag([1, 1, 2 + n / 8, 1]))
    cases = (f"scans/ct_{n}.nii.gz,scans/seg_{n}.nii,P{n},{n // 2}" for n in range(5))
    _table(folder / "scans.csv", "image,mask,case,patient", cases)
    export(folder / "export")
    for name in ("ill", "well"):
        greys = voxels(shape=(8, 8), dtype=np.uint16)
        radiograph(folder / "xrays" / name / "1.dcm", greys, WindowCenter=32, WindowWidth=64)
    (folder / "Task03_Liver").mkdir()
    case = {"image": "../scans/ct_0.nii.gz", "label": "../scans/seg_0.nii"}
    task = {"labels": {"0": "background", "1": "liver", "2": "tumour"}, "training": [case]}
    (folder / "Task03_Liver/dataset.json").write_text(json.dumps(task))


def _table(path, header, rows):
    path.write_text("\n".join([header, *rows, ""]))
