"""The states that are fuzzed. A target saves some, and gives a function that damages and loads one."""

import contextlib
import itertools
import json

import msgspec
import numpy as np

import packhorse as ph
from faults.edits import edit_json, edited_bytes, edits
from faults.files import loader_of, writers
from packhorse.integrations import rounds as round_states
from packhorse.loader.envelope import KEY
from packhorse.loader.state import DatasetState
from packhorse.streams.mixture import WINDOW
from packhorse.util.hashing import digest


def _signed(fields):
    if "stream" in fields:
        fields.pop("check", None)
        return json.dumps(fields | {"check": digest(fields)[:8]})
    with contextlib.suppress(msgspec.MsgspecError):
        fields["check"] = msgspec.json.decode(json.dumps(fields), type=DatasetState).checksum()
    return json.dumps(fields)


def _resuming(pipelines):
    seeds = []
    for batches, world_size in itertools.product(pipelines, (1, 2)):
        loader = loader_of(batches, rank=0, world_size=world_size)
        if world_size == 2:
            loader.skip(4, 6)
        list(loader.take(3))
        seeds.append((batches, loader.state_dict()[KEY]))

    def run(choose):
        batches, text = choose.PickValueInList(seeds)
        loader = loader_of(batches, rank=0, world_size=choose.ConsumeIntInRange(1, 2))
        if choose.ConsumeIntInRange(0, 15) == 15 and edits(choose):
            fields = None
            text = edited_bytes(choose, text.encode()).decode("latin-1")
        else:
            fields = json.loads(text)
            # Most edits spare the description, since any change to it is refused at once.
            spared = {"pipeline": fields.pop("pipeline")} if choose.ConsumeIntInRange(0, 7) else {}
            for _ in edits(choose):
                edit_json(choose, fields)
            text = _signed(fields | spared)
        yield json.dumps(fields) if fields else text
        loader.load_state_dict({KEY: text})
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


def rounds(folder):
    rows = ph.from_dict({"x": range(50)})
    seeds = []
    for data, taken in itertools.product((rows, rows.stream(shards=2)), (0, 3, 6)):
        saved = round_states.Rounds(loader_of(batches := data.shuffle(seed=0).batch(3)), steps=6)
        list(itertools.islice(saved, taken))
        seeds.append((batches, saved.state_dict()[round_states.KEY]))

    def run(choose):
        batches, text = choose.PickValueInList(seeds)
        world_size, accumulate = choose.ConsumeIntInRange(1, 2), choose.ConsumeIntInRange(1, 2)
        loader = loader_of(batches, rank=0, world_size=world_size, accumulate=accumulate)
        served = round_states.Rounds(loader, steps=choose.PickValueInList([6, 4]))
        fields = json.loads(text)
        for _ in edits(choose):
            edit_json(choose, fields)
        with contextlib.suppress(msgspec.MsgspecError, UnicodeError):
            fields["check"] = msgspec.convert(fields, round_states.RoundsState).checksum()
        yield json.dumps(fields)
        served.load_state_dict({round_states.KEY: json.dumps(fields)})
        assert [*served, *served], "the rounds never end"
        _ = served.round, served.step, served.state_dict()

    return run


def dataloader(folder):
    import torch

    from packhorse.integrations.torch_state import decode, encode

    class Counting(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(9))

    class Drawn:
        def __iter__(self):
            return iter(np.random.permutation(9).tolist())

    makers = [
        lambda: ph.DataLoader(range(9), 2, shuffle=True),
        lambda: ph.DataLoader(range(9), 2, shuffle=True, generator=torch.Generator()),
        lambda: ph.DataLoader(Counting(), 2),
        lambda: ph.DataLoader(range(9), 2, sampler=Drawn()),
    ]
    seeds = []
    for make, taken in itertools.product(makers, (0, 2, 9)):
        list(itertools.islice(saved := make(), taken))
        seeds.append((make, saved.state_dict()[KEY]))

    def edited(choose, data):  # All between a generator's two ends is words, and any will do.
        if choose.ConsumeBool():
            return edited_bytes(choose, data[:40]) + data[40:]
        return data[:-50] + edited_bytes(choose, data[-50:])

    def run(choose):
        make, text = choose.PickValueInList(seeds)
        fields, outer = json.loads(text), 0
        for _ in edits(choose):
            if (packed := fields[choose.PickValueInList(["generators", "shared"])]) and not outer:
                at = choose.ConsumeIntInRange(0, len(packed) - 1)
                packed[at] = encode(edited(choose, decode(packed[at])))
            else:
                outer += 1
        for _ in range(outer):
            edit_json(choose, fields)
        yield {name: repr(value)[:60] for name, value in fields.items()}
        (loader := make()).load_state_dict({KEY: json.dumps(fields)})
        _ = loader.state_dict(), list(loader), loader.state_dict()

    return run
