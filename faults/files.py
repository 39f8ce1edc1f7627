"""The files that are fuzzed. A target writes some, and gives a function that damages and reads them."""

import contextlib
import itertools
import json
import shutil
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
import pyarrow as pa

import packhorse as ph
from faults.edits import edit_json, edited_bytes, edits
from packhorse.formats import jsonl
from packhorse.formats.foreign import indexes
from packhorse.preparing import cuts
from packhorse.preparing.join import Join
from packhorse.store import manifest as mf
from packhorse.util.hashing import digest_bytes, digest_sample

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS / "formats" / "foreign"))
import writers  # noqa: E402

DOCUMENTS = [[writers.EOS, *each] for each in writers.some_documents(6, longest=9)]


def loader_of(batches, **options):
    return ph.Loader(batches, tensors="numpy", workers=0, epoch=0, **options)


def _read(data):
    """In batches, in packs and by rows, which each reach the bytes in their own way."""
    for batches in (lambda: data.shuffle(seed=0).batch(3), lambda: data.pack(16).batch(2)):
        with contextlib.suppress(ph.PackhorseError):
            list(itertools.islice(loader_of(batches()), 20))
    list(itertools.islice(data, 20))


def _files_in(folder):
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def damaging(folder, seeds, read, edit=None, mend=None, into="damaged"):
    """``seeds`` are folders of valid files. ``mend`` puts checksums and sizes right again."""
    seeds = list(map(_files_in, seeds))

    def run(choose):
        files = dict(seed := choose.PickValueInList(seeds))
        for _ in edits(choose):
            names = [name for name in files if _is_json(name)]
            name = choose.PickValueInList(names if names and choose.ConsumeBool() else list(files))
            files[name] = (edit or edited_file)(choose, name, files[name])
        changed = [name for name in files if files[name] != seed[name]]
        if mend is not None and choose.ConsumeIntInRange(0, 7):
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                mend(files)
        shutil.rmtree(place := folder / into, ignore_errors=True)
        shutil.rmtree(folder / "cache", ignore_errors=True)
        for name, data in files.items():
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            (place / name).write_bytes(data)
        yield f"with edits to {changed}"
        read(place)

    return run


def _is_json(name):
    return name.endswith(".json") or "/done/" in name


def edited_file(choose, name, data):
    if _is_json(name) and choose.ConsumeIntInRange(0, 7):
        with contextlib.suppress(ValueError):
            edit_json(choose, document := json.loads(data))
            return json.dumps(document).encode()
    kept = mf.HEADER_BYTES if name.endswith(".npy") else 0
    return data[:kept] + edited_bytes(choose, data[kept:])


def _sign_stores(files):
    """Give the stores among some files the headers and the checksums that fit what they hold."""
    for within in [name.removesuffix(mf.NAME) for name in files if name.endswith(mf.NAME)]:
        manifest = json.loads(files[within + mf.NAME])
        for stem, file in manifest["files"].items():
            body = np.frombuffer(files[f"{within}{stem}.npy"], np.uint8)[mf.HEADER_BYTES :]
            file["length"] = len(body) // max(1, int(file["dtype"][2:]))
            file["checksum"], file["sample"] = digest_bytes(body), digest_sample(body)
            files[f"{within}{stem}.npy"] = mf.header(mf.ManifestFile(**file)) + body.tobytes()
        typed = msgspec.convert(manifest, mf.Manifest)
        manifest["fingerprint"] = mf.fingerprint_of(typed.rows, typed.columns, typed.files)
        files[within + mf.NAME] = json.dumps(manifest).encode()


def store(folder):
    nested = {"a": [[[1], []], [[2, 3]], None], "b": [True, False, True], "c": np.eye(3)}
    ph.from_dict(nested).save(folder / "nested")
    seeds = [TESTS / "golden" / "store-v1", folder / "nested"]
    return damaging(folder, seeds, lambda place: _read(ph.read(place)), mend=_sign_stores)


def megatron(folder):
    writers.megatron(folder / "a" / "x", DOCUMENTS)
    writers.megatron(folder / "b" / "x", [[[1], [2, 3]], [], [[4]]], "int32", modes=[0, 1, 0])

    def read(place):
        for rows in ("sequence", "document"):
            _read(ph.read(place / "x", rows=rows))

    return damaging(folder, [folder / "a", folder / "b"], read)


def llmc(folder):
    seeds = [folder / "uint16", folder / "uint32"]
    for seed in seeds:
        seed.mkdir()
        for number in range(2):
            writers.llm_c(seed / f"{number}.bin", DOCUMENTS[number] * 2, seed.name)

    def edit(choose, name, data):  # All but 12 bytes of the header are unused.
        if choose.ConsumeBool():
            return edited_bytes(choose, data[:12]) + data[12:]
        return data[:1020] + edited_bytes(choose, data[1020:])

    def read(place):
        for options in ({}, {"eos": writers.EOS}):
            _read(ph.read(place, **options))

    return damaging(folder, seeds, read, edit)


def mds(folder):
    picture = np.array([1, 2, 1], "<u4").tobytes() + b"L\1\2"
    values = {
        "int": 3,
        "str": "é",
        "json": {"a": [1]},
        "ndarray:uint16:4": [1, 2, 3, 4],
        "ndarray": bytes([8, 8, 1, 2, 5, 6]),
        "pil": picture,
        "list[pil]": np.array([0, 1, len(picture)], "<u4").tobytes() + picture,
        "str_int": b"12",
        "str_decimal": b"1.5",
    }
    tokens = [{"input_ids": ids} for ids in DOCUMENTS]
    seeds = [
        writers.mds(folder / "raw", {"input_ids": "ndarray:int32"}, tokens, 3),
        writers.mds(folder / "zstd", {"input_ids": "ndarray:int32"}, tokens, 3, zstd=True),
        *(
            writers.mds(folder / str(number), {"x": kind}, [{"x": value}] * 4)
            for number, (kind, value) in enumerate(values.items())
        ),
    ]
    return damaging(folder, seeds, _read_and_stream)


def _read_and_stream(place):
    with contextlib.suppress(ph.PackhorseError):
        list(itertools.islice(ph.stream(place), 20))
    _read(ph.read(place))


def tar(folder):
    seeds = []
    for row in ({"txt": "é", "cls": 1}, {"json": {"a": [1]}, "npy": np.eye(2)}, {"é" * 60: b"1"}):
        seeds.append(folder / str(len(seeds)))
        seeds[-1].mkdir()
        writers.tar(seeds[-1] / "a.tar", [row] * 2)

    def edit(choose, name, data):  # Within the part of a block that is used.
        used = [at for at in range(0, len(data), 512) if any(data[at : at + 512])]
        at = choose.PickValueInList(used or [0])
        stop = at + len(data[at : at + 160].rstrip(b"\0"))
        return data[:at] + edited_bytes(choose, data[at:stop]) + data[stop:]

    def mend(files):
        data = bytearray(files["a.tar"])
        for at in range(0, len(data) - 511, 512):
            if data[at + 257 : at + 262] == b"ustar":
                data[at + 148 : at + 156] = b" " * 8
                data[at + 148 : at + 155] = b"%06o\0" % sum(data[at : at + 512])
        files["a.tar"] = bytes(data)

    return damaging(folder, seeds, _read_and_stream, edit, mend)


def saved(folder):
    tables = [
        {"input_ids": pa.array(DOCUMENTS, pa.list_(pa.int32()))},
        {"text": ["é", None, "abc"], "label": [0, 1, 1]},
        {"a": [[[1.5], []], None, [[2.0]]], "b": [{"c": "d"}, {"c": None}, None]},
        {"x": pa.array([[1, 2]] * 3, pa.list_(pa.int8(), 2)), "y": [True, False, None]},
    ]
    classes = {"label": {"_type": "ClassLabel", "names": ["no", "yes"]}}
    seeds = [
        writers.saved(folder / str(number), pa.table(t), 2, 2, classes if "label" in t else None)
        for number, t in enumerate(tables)
    ]
    (splits := folder / "splits").mkdir()
    (splits / "dataset_dict.json").write_text('{"splits": ["train"]}')
    shutil.copytree(seeds[0], splits / "train")
    return damaging(folder, [*seeds, splits], _read_and_stream)


def damaging_cache(folder, opens, use=_read):
    """The files stay whole, and what the cache keeps of them is damaged."""
    seeds, by_entry = [], {}
    for number, open_data in enumerate(opens):
        use(open_data())
        (entry,) = (folder / "cache").glob("store-*")
        by_entry[entry.name] = open_data
        seeds.append((folder / "cache").rename(folder / f"cache-{number}"))

    def read(place):
        use(by_entry[next(place.glob("store-*")).name]())

    return damaging(folder, seeds, read, mend=_sign_stores, into="cache")


def tar_index(folder):
    rows = [{"txt": "é", "npy": np.eye(2)}, {"json": [1], "npy": np.eye(3)}, {"cls": 1}]
    paths = [writers.tar(folder / f"{first}.tar", rows, first) for first in (0, 3)]
    return damaging_cache(folder, [partial(ph.read, paths)])


def offsets_index(folder):
    writers.llm_c(folder / "a.bin", [token for ids in DOCUMENTS for token in ids])
    writers.megatron(folder / "megatron" / "x", DOCUMENTS)
    writers.saved(folder / "saved", pa.table({"input_ids": DOCUMENTS}))

    def opened(path, **options):
        with mock.patch.object(indexes, "KEPT_FROM", 0):
            data = ph.read(path, **options)
            _ = data.num_tokens  # Some make their index only when it is first needed.
        return data

    opens = [partial(opened, folder / name) for name in ("megatron/x", "saved")]
    return damaging_cache(folder, [*opens, partial(opened, folder / "a.bin", eos=writers.EOS)])


def pieces(folder):
    corpus = folder / "corpus.jsonl"
    corpus.write_text('{"text": "ab", "n": 1}\n\n{"text": "c"}\n{"text": "d", "n": "x"}\n')

    def prepare(place):
        with mock.patch.object(cuts, "LEAST_BYTES", 30), mock.patch.object(jsonl, "SHARD_BYTES", 1):
            return ph.prepare(corpus, place / "store", tokenizer="bytes", part=(0, 1))

    # As a run leaves them that is stopped just before it joins them.
    with mock.patch.object(Join, "into", side_effect=EOFError), contextlib.suppress(EOFError):
        prepare(folder / "damaged")
    next(
        folder.rglob("joining")
    ).unlink()  # With other contents, it leaves the join to another part.

    def mend(files):
        _sign_stores(files)
        for name in [name for name in files if "/done/" in name]:
            manifest = json.loads(files[f"{name.replace('/done/', '/')}/{mf.NAME}"])
            receipt = json.loads(files[name]) | {"fingerprint": manifest["fingerprint"]}
            files[name] = json.dumps(receipt).encode()

    return damaging(folder, [folder / "damaged"], lambda place: _read(prepare(place)), mend=mend)


def fitted(folder):
    data = ph.from_dict(
        {"text": ["a b", "b é"], "label": ["no", "yes"], "x": [1.0, 2.0], "y": np.eye(2)}
    )
    made = {
        "Classes": ph.Classes.fit(data),
        "Standardizer": ph.Standardizer.fit(data, ["x", "y"]),
        "Vocab": ph.Vocab.fit(data, min_freq=1),
    }
    for name, each in made.items():
        each.save(folder / name / f"{name}.json")

    def read(place):
        (path,) = place.iterdir()
        loaded = getattr(ph, path.stem).load(path)
        _ = repr(loaded), hash(loaded), loaded.save(path)
        _read(data.tokenize(loaded) if path.stem == "Vocab" else data.apply(loaded))

    return damaging(folder, [folder / name for name in made], read)
