"""Maps of one column, against the same map of the whole row."""

import random

import numpy as np
import pytest
from helpers import loader, photos, same_batches
from PIL import Image, ImageOps

import packhorse as ph
from packhorse.sources.schema import Field, Role, Schema


def table():
    return ph.from_dict({"x": np.arange(12.0), "y": np.arange(12.0)})


def with_masks():
    columns = {"image": [Image.new("RGB", (9, 6), 200)] * 3, "mask": [Image.new("L", (9, 6))] * 3}
    return ph.from_dict(columns).images().images("mask", mode="P")


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("streamed", [False, True])
def test_it_draws_and_gives_what_a_map_of_the_row_does(batched, streamed):
    def jitter(value, rng):
        return value + rng.normal()

    data, options = table().stream(2) if streamed else table(), {"batched": batched, "random": True}
    one = data.map(jitter, column="x", **options)
    whole = data.map(lambda row, rng: {"x": jitter(row["x"], rng)}, **options)
    found, expected = (list(loader(each.shuffle(3).batch(4))) for each in (one, whole))
    assert same_batches(found, expected)
    assert all((batch["x"] != batch["y"]).all() for batch in found)


@pytest.mark.slow
def test_global_generators_repeat_in_processes():
    batches = table().map(lambda x: x + random.random(), column="x").batch(3)
    with loader(batches, workers=2, executor="processes") as workers:
        assert same_batches(list(loader(batches, workers=0).take(8)), workers.take(8))


def test_a_dict_that_it_returns_is_the_value():
    assert table().map(lambda x: {"y": x}, column="x")[3] == {"x": {"y": 3}, "y": 3}


def test_the_cache_knows_the_column_and_the_code():
    def cached(column, n):
        return table().map(lambda value: value + n, column=column, version=1).cache()

    assert [cached(*each)[0] for each in [("x", 1), ("y", 1), ("y", 2)]] == [
        {"x": 1, "y": 0},
        {"x": 0, "y": 1},
        {"x": 0, "y": 2},
    ]
    keys = {table().map(abs, column=c, version=1)._pipeline.source.cache_key for c in "xy"}
    assert len(keys) == 2


def test_errors_name_the_row(tmp_path):
    data = ph.read(photos(tmp_path, {"cat": 3}))
    with pytest.raises(ZeroDivisionError) as caught:
        loader(data.map(lambda image: 1 / (image.width - 13), column="image").batch(3))[0]
    assert "1.png" in caught.value.__notes__[0]
    with pytest.raises(ph.DataError, match=r'2\.png: .* None\. Return the new value of "image"'):
        data.map(lambda image: image.thumbnail((4, 4)), column="image")[2]
    with pytest.raises(ph.PackhorseError, match='"photo"'):
        data.map(abs, column="photo")


def in_place(image):
    image.thumbnail((4, 4))
    return image


@pytest.mark.parametrize("column", ["image", "mask"])
@pytest.mark.parametrize("shrink", [in_place, lambda image: np.asarray(image)[:, :5]])
def test_an_image_may_not_change_its_size_away_from_its_mask(column, shrink):
    data = with_masks()
    for each in (data, data.stream()):
        with pytest.raises(ph.PipelineError, match=f'changes the size of "{column}"'):
            list(each.map(shrink, column=column))
    with pytest.raises(ph.PipelineError, match="would no longer line up"):
        data.map(lambda images: map(shrink, images), column=column, batched=True)[0]
    assert data.map(lambda row: {column: shrink(row[column])})[0]
    other = {"image": "mask", "mask": "image"}[column]
    assert list(data.map(shrink, column=column, remove_columns=other)[0]) == [column]


def test_an_image_may_not_change_its_size_away_from_its_boxes():
    columns = {"image": [Image.new("RGB", (9, 6))], "boxes": [[[1.0, 1.0, 4.0, 4.0]]]}
    data = ph.from_dict(columns).images()
    source = data._pipeline.source
    source.schema = Schema([source.schema["image"], Field("boxes", Role.BOXES)])
    with pytest.raises(ph.PipelineError, match='so "boxes" would no longer line up'):
        data.map(in_place, column="image")[0]


@pytest.mark.parametrize(
    "change", [ImageOps.grayscale, np.asarray, lambda image: np.asarray(image).transpose(2, 0, 1)]
)
def test_colours_and_layout_may_change_beside_a_mask(change):
    data = with_masks()
    assert np.array_equal(data.map(change, column="image")[0]["image"], change(data[0]["image"]))
