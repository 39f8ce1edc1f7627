"""Tiny inputs for the recorded cases. Their bytes are part of cache keys, so no library's version
may show in them: nothing is compressed, and the Parquet files, which name their writer, are kept.
"""

import functools
import gzip
import io
import json
import struct
import wave
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import servers
from formats.foreign import writers
from golden.recorder import IN, OUT, cleanup, dated

import packhorse as ph

WORDS = ["one", "two", "red", "sum", "is", "a", "café", "গান"]
LENGTHS = [(n * 7) % 13 + 1 for n in range(22)]
TEXTS = [" ".join(WORDS[(n + k * k) % 8] for k in range(n * 3 % 5 + 1)) for n in range(22)]
ROWS = [
    {"text": text, "n": n, "x": n % 7 / 4, "topic": "abc"[n * n % 5 % 3]}
    for n, text in enumerate(TEXTS)
]
DOCUMENTS = [list(range(20 * n + 1, 20 * n + 1 + length)) for n, length in enumerate(LENGTHS)]
EOS = writers.EOS


def write(name, data):
    (path := IN / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return dated(path)


def lines_of(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def jsonl(rows=ROWS, name="a.jsonl"):
    return write(name, lines_of(rows))


def shards(rows=ROWS, count=6):
    for number in range(count):
        jsonl(rows[number::count], f"shards/{number}.jsonl")
    return IN / "shards"


def table_of(rows=ROWS, delimiter=","):
    cells = [rows[0], *(row.values() for row in rows)]
    return "".join(delimiter.join(map(str, row)) + "\n" for row in cells)


def csv():
    """It has gaps in the column "x"."""
    return write("a.csv", table_of([row | {"x": ""} if row["n"] % 6 == 2 else row for row in ROWS]))


def gzipped(data):
    with gzip.GzipFile("", "wb", 0, stream := io.BytesIO(), mtime=0) as file:
        file.write(data)
    return stream.getvalue()


def zipped(members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            (member := zipfile.ZipInfo(name)).external_attr = 0o644 << 16
            archive.writestr(member, data)
    return stream.getvalue()


def workbook(**sheets):
    def cell(value):
        text = f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        return text if isinstance(value, str) else f"<c><v>{value}</v></c>"

    members, listed, links = {}, "", ""
    schemas = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    for number, (name, rows) in enumerate(sheets.items(), 1):
        cells = [rows[0], *(row.values() for row in rows)]
        body = "".join(f"<row>{''.join(map(cell, row))}</row>" for row in cells)
        path = f"worksheets/sheet{number}.xml"
        members[f"xl/{path}"] = f"<worksheet><sheetData>{body}</sheetData></worksheet>"
        listed += f'<sheet name="{name}" sheetId="{number}" r:id="r{number}"/>'
        links += f'<Relationship Id="r{number}" Type="{schemas}/worksheet" Target="{path}"/>'
    book = f'<Relationship Id="r" Type="{schemas}/officeDocument" Target="xl/workbook.xml"/>'
    members["_rels/.rels"] = f"<Relationships>{book}</Relationships>"
    members["xl/workbook.xml"] = (
        f'<workbook xmlns:r="{schemas}"><sheets>{listed}</sheets></workbook>'
    )
    members["xl/_rels/workbook.xml.rels"] = f"<Relationships>{links}</Relationships>"
    return write("a.xlsx", zipped(members))


def parquet(kept="rows", name="a.parquet"):
    """Groups of four rows: ``ROWS``; ``DOCUMENTS`` as "tokens"; or "typed", with declared types."""
    return write(name, (Path(__file__).parent / f"recorded-{kept}.parquet").read_bytes())


def partitions(ending):
    for part in ("year=2020", "year=2021"):
        name = f"parts/{part}/a.{ending}"
        parquet(name=name) if ending == "parquet" else jsonl(ROWS[:4], name)
    return IN / "parts"


def arrow(new=pa.ipc.new_file):
    table = pa.Table.from_pylist(ROWS)
    with new(stream := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 8)
    return write("a.arrow", stream.getvalue())


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def png(number, height=4, width=6):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    pixels = ((np.arange(height * width * 3) * 11 + number * 29) % 256).astype("u1")
    rows = b"".join(b"\0" + row.tobytes() for row in pixels.reshape(height, -1))
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows, 0), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def mask(number):
    return b"P5 6 4 255\n" + bytes((n + number) % 3 for n in range(24))


def wav(number, channels=1):
    pytest.importorskip("soundfile")
    with wave.open(stream := io.BytesIO(), "wb") as file:
        file.setparams((channels, 2, 8000, 0, "NONE", ""))
        samples = np.arange((16 + 8 * (number % 4)) * channels) * 256 + number
        file.writeframes(samples.astype("<i2").tobytes())
    return stream.getvalue()


def class_folders(make=png, ending="png"):
    for number in range(9):
        write(f"media/{('cat', 'dog')[number % 2]}/{number}.{ending}", make(number))
    return IN / "media"


def listed(make=png, ending="png", column="file"):
    """Rows that name some files, which lie in the folder "media"."""
    names = [write(f"media/{number}.{ending}", make(number)).name for number in range(7)]
    return [{column: name, "n": number} for number, name in enumerate(names)]


def manifest(make=png, ending="png", **more):
    return ph.read(jsonl([row | more for row in listed(make, ending)], "media/list.jsonl"))


def with_metadata(make=png, ending="png", table="jsonl"):
    rows = listed(make, ending, "file_name")
    return write(
        f"media/metadata.{table}", (lines_of if table == "jsonl" else table_of)(rows)
    ).parent


def parallel_text():
    write("text.de", "eins\nzwei\n\nvier\nfünf\n")
    return write("text.en", "one\n\nthree\nfour\nfive\n")


def tars():
    for start in range(0, 21, 7):
        rows = [
            {"txt": TEXTS[n], "cls": n % 3, "json": {"n": n}, "png": png(n)}
            | {"ids.npy": np.array(DOCUMENTS[n], np.int32)}
            for n in range(start, start + 7)
        ]
        writers.tar(IN / f"{start:02}.tar", rows, start)
    return dated(IN)


def tar_tokens():
    return ph.read(tars(), columns="ids.npy").rename_columns({"ids.npy": "input_ids"})


def flat():
    ids = np.array([token for each in DOCUMENTS for token in (*each, EOS)], "<u2")
    return write("a.bin", ids.tobytes())


def llm_c():
    return dated(writers.llm_c_shards(IN, DOCUMENTS, 61))


def megatron(**options):
    return dated(writers.megatron(IN / "a", DOCUMENTS, **options))


def megatron_shards():
    for number in range(3):
        writers.megatron(IN / f"part{number}", DOCUMENTS[number::3], "int32")
    return dated(IN)


def mds(zstd=False):
    encodings = {"input_ids": "ndarray:int32", "n": "int", "text": "str"}
    rows = [row | {"input_ids": ids} for row, ids in zip(ROWS, DOCUMENTS, strict=True)]
    return dated(writers.mds(IN / "mds", encodings, rows, 4, zstd))


def saved_to_disk():
    ids = pa.array(DOCUMENTS, pa.list_(pa.int32()))
    table = pa.table({"input_ids": ids, "label": [n % 2 for n in range(22)]})
    features = {"label": {"_type": "ClassLabel", "names": ["no", "yes"]}}
    return dated(writers.saved(IN / "saved", table, features=features))


def tokens():
    return ph.from_tokens(DOCUMENTS)


def token_rows(**columns):
    """The documents, with a column for each function of a token's place and its document's length."""
    rows = {"input_ids": DOCUMENTS}
    for name, value in columns.items():
        rows[name] = [[value(at, length) for at in range(length)] for length in LENGTHS]
    return ph.from_dict(rows)


def served(folder):
    """The URL of a folder, on a server that lasts as long as the case."""
    pytest.importorskip("aiohttp")
    server = cleanup.enter_context(servers.serving(servers.Handler))
    server.files.update({file.name: file.read_bytes() for file in folder.iterdir()})
    return f"{server.url}/"


def at_url(data):
    data.save(OUT / "served")
    return ph.read(served(OUT / "served"))


def many_tokens():
    """Enough documents for three blocks of a store at a URL."""
    offsets = np.cumsum(np.arange(33_001) % 3 + 1) - 1
    return ph.from_tokens(np.arange(offsets[-1]) % 251, offsets)


def voxels(number):
    shape = (5, 4, (4, 6, 3, 5)[number])
    return (np.arange(np.prod(shape)).reshape(shape) + 1000 * number).astype(np.int16)


def scans(**options):
    pytest.importorskip("nibabel")
    pytest.importorskip("pydicom")
    from scan_files import nifti

    paths = {"image": [], "mask": []}
    for number in range(4):
        plain = Path(nifti(IN / f"ct_{number}.nii", voxels(number)))
        paths["image"].append(str(write(f"{plain.name}.gz", gzipped(plain.read_bytes()))))
        labels = (voxels(number) % 23 == 0).astype("u1")
        paths["mask"].append(nifti(IN / f"seg_{number}.nii", labels))
    return ph.volumes(dated(paths), labels=["mask"], **options)


def npy_scans(**options):
    for number in range(4):
        write(f"scans/{number}.npy", npy(np.stack([voxels(number)] * 2, axis=-1)))
    return ph.volumes(IN / "scans", **options)


def loaded_scans(**options):
    return ph.volumes(range(4), load=voxels, **options)


SPECIALS = ["<unk>", "</s>", "<turn>", "<image>"]
TEMPLATE = (
    "{% for m in messages %}<turn> {{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<turn> assistant {% endif %}"
)


def tokenizer_file():
    words = [*SPECIALS, "system", "user", "assistant", *WORDS]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": n, "content": word, "special": True} | flags for n, word in enumerate(SPECIALS)]
    vocab = {word: n for n, word in enumerate(words)}
    spec = {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"},
    }
    return write("model/tokenizer.json", json.dumps(spec))


@functools.cache
def chat_model():
    """It has a name, since a store would otherwise hold the name of its class in Transformers."""
    return pytest.importorskip("transformers").PreTrainedTokenizerFast(
        tokenizer_file=str(tokenizer_file()),
        chat_template=TEMPLATE,
        eos_token="</s>",
        name_or_path=str(IN / "chat-model"),
    )


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


CHATS = [{"messages": turns(*TEXTS[n : n + (4 if n % 4 == 0 else 2)]), "n": n} for n in range(14)]
PAIRS = [{"prompt": TEXTS[n], "chosen": TEXTS[n + 1], "rejected": TEXTS[n + 2]} for n in range(11)]


def chats(rows=CHATS, opened=ph.read, **options):
    return opened(jsonl(rows, "chats.jsonl")).chat(chat_model(), **options)


def image_chat_rows():
    return [
        {
            "messages": turns("<image> " * count + TEXTS[n], TEXTS[n + 1]),
            "images": [write(f"{n}-{k}.png", png(n + k)).name for k in range(count)],
        }
        for n, count in enumerate([1, 0, 2, 0, 0, 0, 1, 3, 0, 1])
    ]


def image_chats(opened=ph.read):
    options = {"image_token": "<image>", "image_tokens": 2, "image_size": (4, 6)}
    return chats(image_chat_rows(), opened, **options)
