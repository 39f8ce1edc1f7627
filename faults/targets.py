"""What is fuzzed. A target makes valid input once, and gives a function that damages and reads it."""

import contextlib
import itertools
import json
import shutil
import sys
from pathlib import Path

import msgspec
import numpy as np

import packhorse as ph
from faults.edits import edit_json, edited_bytes
from packhorse.flows.mixed import WINDOW
from packhorse.hashing import digest, digest_bytes, digest_sample
from packhorse.run import state as states
from packhorse.store import manifest as mf

TESTS = Path(__file__).parents[1] / "tests"
sys.path.append(str(TESTS / "sources" / "foreign"))
import writers  # noqa: E402

DOCUMENTS = [[writers.EOS, *each] for each in writers.some_documents(6, longest=9)]


def _loader(batches, **options):
    return ph.Loader(batches, tensors="numpy", workers=0, epoch=0, **options)


def _edits(choose):
    return range(choose.ConsumeIntInRange(1, 3))


def _signed(fields):
    if "stream" in fields:
        fields.pop("check", None)
        return json.dumps(fields | {"check": digest(fields)[:8]})
    with contextlib.suppress(msgspec.MsgspecError):
        fields["check"] = msgspec.json.decode(json.dumps(fields), type=states._State).checksum()
    return json.dumps(fields)


def _resuming(pipelines):
    seeds = []
    for batches, world_size in itertools.product(pipelines, (1, 2)):
        loader = _loader(batches, rank=0, world_size=world_size)
        if world_size == 2:
            loader.skip(4, 6)
        list(loader.take(3))
        seeds.append((batches, loader.state_dict()[states.KEY]))

    def run(choose):
        batches, text = choose.PickValueInList(seeds)
        loader = _loader(batches, rank=0, world_size=choose.ConsumeIntInRange(1, 2))
        if choose.ConsumeIntInRange(0, 15) == 15:
            fields = None
            text = edited_bytes(choose, text.encode()).decode("latin-1")
        else:
            fields = json.loads(text)
            # Most edits spare the description, since any change to it is refused at once.
            spared = {"pipeline": fields.pop("pipeline")} if choose.ConsumeIntInRange(0, 7) else {}
            for _ in _edits(choose):
                edit_json(choose, fields)
            text = _signed(fields | spared)
        yield json.dumps(fields) if fields else text
        loader.load_state_dict({states.KEY: text})
        list(itertools.islice(loader, 4))
        _ = loader.step, loader.skipped, loader.state_dict()

    return run


def _documents():
    offsets = np.cumsum([0, *map(len, writers.some_documents(90))])
    return ph.from_tokens(np.arange(1, offsets[-1] + 1), offsets)


def state(folder):
    shuffled = _documents().shuffle(seed=0)
    rows = ph.from_dict({"x": range(50)}).shuffle(seed=0)
    shards = [{"x": number} for number in range(40)]
    blocks = ph.read(writers.mds(folder / "blocks", {"x": "int"}, shards, zstd=True))
    return _resuming(
        [
            rows.batch(3),
            blocks.shuffle(seed=0).batch(2),
            shuffled.pack(64, window=16).batch(2),
            shuffled.bucket(4, window=16),
        ]
    )


def stream(folder):
    for number in range(4):
        lines = (json.dumps({"text": "ab " * (1 + n % 7)}) + "\n" for n in range(number, 24))
        (folder / f"{number}.jsonl").write_text("".join(lines))
    text = ph.stream(folder).tokenize("bytes")
    shuffled = text.shuffle(seed=0, buffer=4, open_blocks=2)
    rows = ph.stream(folder).shuffle(seed=0, buffer=4, open_blocks=2)
    sources = {
        "a": ph.from_dict({"x": range(3000)}),
        "b": ph.from_dict({"x": range(9000)}).stream(shards=2),
    }
    long = ph.from_tokens(np.arange(40_000) % 99, np.arange(10_001) * 4).stream(shards=4)
    return _resuming(
        [
            shuffled.pack(32).batch(2),
            rows.batch(3),
            rows.repeat(3).batch(25),
            long.take(9000).batch(1400),
            long.windows(8).batch(700),
            ph.stream(folder).filter(lambda row: len(row["text"]) > 3).repeat(2).batch(20),
            ph.mix(sources, {"a": 1, "b": 3}).batch(WINDOW // 2),
        ]
    )


def _read(data):
    """By rows, in batches and in packs, which each reach the bytes in their own way."""
    ways = [data, _loader(data.shuffle(seed=0).batch(3))]
    with contextlib.suppress(ph.PackhorseError):
        ways.append(_loader(data.pack(16).batch(2)))
    for way in ways:
        with contextlib.suppress(ph.PackhorseError):
            list(itertools.islice(way, 20))


def _damaging(folder, seeds, read, edit=None, mend=None):
    """``seeds`` are folders of valid files. ``mend`` puts checksums and sizes right again."""
    seeds = [{path.name: path.read_bytes() for path in sorted(seed.iterdir())} for seed in seeds]

    def run(choose):
        files = dict(choose.PickValueInList(seeds))
        for _ in _edits(choose):
            names = [name for name in files if name.endswith(".json")]
            name = choose.PickValueInList(names if names and choose.ConsumeBool() else list(files))
            files[name] = (edit or _edited)(choose, name, files[name])
        if mend is not None and choose.ConsumeIntInRange(0, 7):
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
                mend(files)
        shutil.rmtree(place := folder / "damaged", ignore_errors=True)
        shutil.rmtree(folder / "cache", ignore_errors=True)
        place.mkdir()
        for name, data in files.items():
            (place / name).write_bytes(data)
        yield f"the files {list(files)}"
        read(place)

    return run


def _edited(choose, name, data):
    if name.endswith(".json") and choose.ConsumeIntInRange(0, 7):
        with contextlib.suppress(ValueError):
            edit_json(choose, document := json.loads(data))
            return json.dumps(document).encode()
    kept = mf.HEADER_BYTES if name.endswith(".npy") else 0
    return data[:kept] + edited_bytes(choose, data[kept:])


def sign_store(files):
    """Give a store's files, by name, the headers and the checksums that fit what they hold."""
    manifest = json.loads(files[mf.NAME])
    for stem, file in manifest["files"].items():
        body = np.frombuffer(files[f"{stem}.npy"], np.uint8)[mf.HEADER_BYTES :]
        file["length"] = len(body) // max(1, int(file["dtype"][2:]))
        file["checksum"], file["sample"] = digest_bytes(body), digest_sample(body)
        files[f"{stem}.npy"] = mf.header(mf.File(**file)) + body.tobytes()
    typed = msgspec.convert(manifest, mf.Manifest)
    manifest["fingerprint"] = mf.fingerprint_of(typed.rows, typed.columns, typed.files)
    files[mf.NAME] = json.dumps(manifest).encode()


def store(folder):
    nested = {"a": [[[1], []], [[2, 3]], None], "b": [True, False, True], "c": np.eye(3)}
    ph.from_dict(nested).save(folder / "nested")
    seeds = [TESTS / "golden" / "store-v1", folder / "nested"]
    return _damaging(folder, seeds, lambda place: _read(ph.read(place)), mend=sign_store)


def megatron(folder):
    writers.megatron(folder / "a" / "x", DOCUMENTS)
    writers.megatron(folder / "b" / "x", [[[1], [2, 3]], [], [[4]]], "int32", modes=[0, 1, 0])

    def read(place):
        for rows in ("sequence", "document"):
            _read(ph.read(place / "x", rows=rows))

    return _damaging(folder, [folder / "a", folder / "b"], read)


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

    return _damaging(folder, seeds, read, edit)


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
    return _damaging(folder, seeds, _read_and_stream)


def _read_and_stream(place):
    with contextlib.suppress(ph.PackhorseError):
        _read(ph.read(place))
    list(itertools.islice(ph.stream(place), 20))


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

    return _damaging(folder, seeds, _read_and_stream, edit, mend)
