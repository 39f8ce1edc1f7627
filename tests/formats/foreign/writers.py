"""Small files in other tools' formats, written from their layouts with nothing of Packhorse's."""

import io
import itertools
import json
import struct
import tarfile

import numpy as np
import pyarrow as pa

import packhorse as ph

CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "float32": 7, "uint16": 8}
EOS = 50256


def some_documents(count, seed=0, longest=40):
    """No token occurs twice, and none is 0."""
    lengths = np.random.default_rng(seed).integers(1, longest, count)
    return [
        part.tolist() for part in np.split(np.arange(1, lengths.sum() + 1), lengths.cumsum()[:-1])
    ]


def megatron(prefix, documents, dtype="uint16", modes=None):
    """A document is a list of sequences, or of ids, which then go into sequences of seven."""
    documents = [
        [each[n : n + 7] for n in range(0, len(each), 7)] if each and type(each[0]) is int else each
        for each in documents
    ]
    sequences = list(itertools.chain(*documents))
    lengths = np.array(list(map(len, sequences)), "<i4")
    ids = np.array(list(itertools.chain(*sequences)), dtype)
    pointers = (np.cumsum(lengths) - lengths).astype("<i8") * ids.itemsize
    firsts = np.cumsum([0, *map(len, documents)]).astype("<i8")
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, CODES[dtype], len(lengths), len(firsts))
    prefix.parent.mkdir(exist_ok=True)
    prefix.with_name(prefix.name + ".bin").write_bytes(ids.tobytes())
    prefix.with_name(prefix.name + ".idx").write_bytes(
        b"".join(
            [head, lengths.tobytes(), pointers.tobytes(), firsts.tobytes(), bytes(modes or [])]
        )
    )
    return prefix


def llm_c(path, ids, dtype="uint16"):
    header = np.zeros(256, "<i4")
    header[:3] = *{"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype], len(ids)
    path.write_bytes(header.tobytes() + np.array(ids, dtype).tobytes())
    return path


def llm_c_shards(folder, documents, size):
    """As modded-nanogpt has them: the token before each document, and shards of one size."""
    ids = [id for each in documents for id in (EOS, *each)]
    for number, start in enumerate(range(0, len(ids), size)):
        llm_c(folder / f"train_{number:06}.bin", ids[start : start + size])
    return folder


def _flat_array(ids):
    wide = len(ids) > 255
    return struct.pack(f"<B{'BH'[wide]}", 4 + wide, len(ids)) + np.array(ids, "<i4").tobytes()


_ENCODE = {
    "int": lambda value: struct.pack("<q", value),
    "str": str.encode,
    "json": lambda value: json.dumps(value).encode(),
    "ndarray:int32": _flat_array,
    "ndarray:uint16:4": lambda ids: np.array(ids, "<u2").tobytes(),
}
_SIZES = {"int": 8, "ndarray:uint16:4": 8}


def mds(folder, encodings, rows, each=5, zstd=False):
    """A value that is bytes is written as it is, whatever its encoding."""
    names = sorted(encodings)
    layout = {
        "column_names": names,
        "column_encodings": [encodings[name] for name in names],
        "column_sizes": [_SIZES.get(encodings[name]) for name in names],
        "compression": "zstd:3" if zstd else None,
        "format": "mds",
        "version": 2,
    }

    def sample(row):
        cells = {
            n: row[n] if type(row[n]) is bytes else _ENCODE[encodings[n]](row[n]) for n in names
        }
        sizes = [len(cells[name]) for name in names if encodings[name] not in _SIZES]
        return np.array(sizes, "<u4").tobytes() + b"".join(cells.values())

    folder.mkdir(exist_ok=True)
    shards, config = [], json.dumps(layout).encode()
    for number, start in enumerate(range(0, len(rows), each)):
        samples = list(map(sample, rows[start : start + each]))
        offsets = np.cumsum([8 + 4 * len(samples) + len(config), *map(len, samples)])
        data = np.array([len(samples), *offsets], "<u4").tobytes() + config + b"".join(samples)
        name, packed = f"shard.{number:05}.mds", None
        raw = {"basename": name, "bytes": len(data), "hashes": {}}
        if zstd:
            name, data = name + ".zstd", pa.compress(data, "zstd", asbytes=True)
            packed = {"basename": name, "bytes": len(data), "hashes": {}}
        (folder / name).write_bytes(data)
        shards.append(layout | {"samples": len(samples), "raw_data": raw, "zip_data": packed})
    (folder / "index.json").write_text(json.dumps({"shards": shards, "version": 2}))
    return folder


def saved(folder, table, files=2, batch=4, features=None):
    """As ``save_to_disk`` lays it out. The files' names sort the other way round."""
    folder.mkdir(exist_ok=True)
    names = [f"data-{files - number}.arrow" for number in range(files)]
    for name, rows in zip(names, np.array_split(np.arange(len(table)), files), strict=True):
        with pa.ipc.new_stream(folder / name, table.schema) as writer:
            writer.write_table(table.take(rows), batch)
    state = {"_data_files": [{"filename": name} for name in names]}
    (folder / "state.json").write_text(json.dumps(state))
    features = {name: {} for name in table.column_names} | (features or {})
    (folder / "dataset_info.json").write_text(json.dumps({"features": features}))
    return folder


def tar(path, rows, first=0):
    """A value that is not bytes is written as its field's name suggests."""

    def encoded(name, value):
        if isinstance(value, np.ndarray):
            np.save(stream := io.BytesIO(), value)
            return stream.getvalue()
        text = json.dumps(value) if name.endswith("json") and type(value) is not bytes else value
        return value if type(value) is bytes else str(text).encode()

    with tarfile.open(path, "w") as archive:
        for number, row in enumerate(rows, first):
            for name, value in row.items():
                member, data = tarfile.TarInfo(f"{number:04}.{name}"), encoded(name, value)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return path


def _megatron_shards(folder, documents):
    for number, start in enumerate(range(0, len(documents), 9)):
        megatron(folder / f"part{number:03}", documents[start : start + 9])
    return ph.read(folder)


def _mds_of(folder, documents, **options):
    rows = [{"input_ids": ids} for ids in documents]
    return ph.read(mds(folder, {"input_ids": "ndarray:int32"}, rows, **options))


def _tar_of(folder, documents):
    tar(folder / "a.tar", [{"ids.npy": np.array(ids, np.int32)} for ids in documents])
    return ph.read(folder, columns="ids.npy").rename_columns({"ids.npy": "input_ids"})


def _bare(folder, documents):
    np.array(list(itertools.chain(*documents)), "<u2").tofile(folder / "train.bin")
    return ph.read(folder, dtype="uint16", eos=EOS)


TOKEN_FORMATS = {
    "megatron": lambda folder, docs: ph.read(megatron(folder / "a", docs)),
    "megatron shards": _megatron_shards,
    "nanogpt": _bare,
    "llm.c shards": lambda folder, docs: ph.read(
        llm_c_shards(folder, [each[1:] for each in docs], 101), eos=EOS
    ),
    "datasets": lambda folder, docs: ph.read(
        saved(folder, pa.table({"input_ids": pa.array(docs, pa.list_(pa.int32()))}))
    ),
    "mds": _mds_of,
    "mds zstd": lambda folder, docs: _mds_of(folder, docs, zstd=True),
    "tar": _tar_of,
}
"""Each writes some documents, and reads them. They must begin with EOS."""


def in_format(name, folder, count=40):
    """Some documents, and the same as they are read from a format."""
    documents = [[EOS, *each] for each in some_documents(count)]
    return documents, TOKEN_FORMATS[name](folder, documents)
