import collections
import dataclasses

import numpy as np
import pytest
from helpers import loader
from PIL import Image

import packhorse as ph

Pair = collections.namedtuple("Pair", "values name")


@dataclasses.dataclass(slots=True)
class Record:
    values: list


class Plain:
    def __init__(self, values):
        self.values = values


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("batched", [False, True])
def test_a_map_that_edits_an_image_leaves_the_source_as_it_was(tmp_path, opened, batched):
    image = Image.new("L", (8, 8), 100)
    image.save(tmp_path / "a.png")
    image = Image.open(tmp_path / "a.png") if opened else image

    def darken(row):
        for each in row["image"] if batched else [row["image"]]:
            each.putpixel((0, 0), value := each.getpixel((0, 0)) - 1)
        return {"y": [value] if batched else value}

    for data in (ph.from_dict({"image": [image]}), ph.from_dataset([{"image": image}])):
        source = loader(data.map(darken, batched=batched, remove_columns="image").batch(1))
        assert [batch["y"].item() for batch in source.take(3)] == [99] * 3


def test_a_map_still_sees_every_frame(tmp_path):
    frames = [Image.new("L", (2, 2), shade) for shade in (0, 99, 200)]
    frames[0].save(tmp_path / "a.gif", save_all=True, append_images=frames[1:])
    with Image.open(tmp_path / "a.gif") as image:
        image.load()
        assert ph.from_dataset([image]).map(lambda image: image.n_frames)[0] == 3


@pytest.mark.parametrize(
    "row",
    [
        Pair(np.zeros(1), "a"),
        Record([0]),
        Plain([0]),
        collections.OrderedDict(values=[0]),
        collections.UserDict(values=[0]),
        {"values": [0, [0]]},
        {"values": bytearray(1)},
    ],
    ids=lambda row: type(row).__name__,
)
def test_a_map_that_edits_any_kind_of_row_leaves_the_source_as_it_was(row):
    def raised(row):
        values = row["values"] if hasattr(row, "keys") else row.values
        values = values[-1] if isinstance(values[-1], list) else values
        values[0] += 1
        return int(values[0])

    data = ph.from_dataset([row]).map(raised)
    assert [data[0], data[0]] == [1, 1]
