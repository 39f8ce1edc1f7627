"""Masks and boxes are drawn on their images, and images are shown in their own colours."""

import base64
import io
import re

import numpy as np
import pytest
from detection import NAMES, SCENES, coco
from PIL import Image

import packhorse as ph

COLOUR = (200, 120, 40)
MEAN, STD = (0.1, 0.5, 0.9), (0.2, 0.9, 0.1)


def pictures(html):
    found = re.findall(r'<img [^>]*src="data:image/\w+;base64,([^"]+)"', html)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(each))), int) for each in found]


def pairs(folder, stripes, read=ph.read):
    paths = {name: folder / name for name in ("image", "mask")}
    mask = Image.fromarray(np.tile(np.uint8(stripes).repeat(40 // len(stripes)), (40, 1)))
    for path, image in zip(paths.values(), (Image.new("RGB", (40, 40), COLOUR), mask), strict=True):
        path.mkdir()
        for number in range(3):
            image.save(path / f"{number}.png")
    return read(paths, labels="mask")


@pytest.mark.parametrize(
    ("stripes", "clear"), [([0, 1, 9, 255], [False, False, False, True]), ([0, 255], [False] * 2)]
)
def test_each_class_has_a_colour_and_the_ignore_id_has_none(tmp_path, stripes, clear):
    _, drawn, *_ = pictures(pairs(tmp_path, stripes)._repr_html_())
    width = len(drawn) // len(stripes)
    colours = list(map(tuple, drawn[0, width // 2 :: width].tolist()))
    assert [each == COLOUR for each in colours] == clear
    assert len(set(colours)) == len(stripes)


@pytest.mark.slow
@pytest.mark.parametrize("read", [ph.read, ph.stream])
def test_a_report_shows_cropped_and_normalized_pairs(tmp_path, read):
    data = pairs(tmp_path, [0, 1, 2, 255], read).random_crop(16, scale=(1, 1), ratio=(1, 1))
    batches = data.normalize(MEAN, STD).shuffle(0).batch(2, dtype="bfloat16")
    image, drawn, *_ = pictures(ph.report(batches, loader_seconds=0.01).html)
    assert np.abs(image - COLOUR).max() <= 2
    assert tuple(drawn[0, -1]) == COLOUR != tuple(drawn[0, 0])
    assert not ph.audit(batches).unreadable


@pytest.mark.slow
def test_a_leak_is_found_though_the_splits_are_cropped_differently(tmp_path):
    data = pairs(tmp_path, [0, 1])
    train = data.take(1).random_crop(16).normalize(MEAN, STD)
    val = data.resize(20).center_crop(16).normalize(MEAN, STD).skip(1)
    assert "leaks" in {each.check for each in ph.audit({"train": train, "val": val})}


@pytest.mark.slow
def test_boxes_are_drawn_where_they_are_with_their_names(tmp_path):
    data = ph.read(coco(tmp_path), format="coco").resize(32, fit="stretch").normalize(MEAN, STD)
    data[0]  # A report shows fewer rows if the first takes seconds, as compiling does.
    html = ph.report(data.batch(2), loader_seconds=0.01).html
    drawn = re.findall(r'<svg class="boxes".*?</svg>', html)
    for svg, (size, objects) in zip(drawn, SCENES, strict=True):
        corners = np.float32(re.findall(r'd="M(\S+) (\S+)H(\S+)V(\S+)H', svg)).reshape(-1, 4)
        wanted = np.reshape([box for _, box in objects], (-1, 4)) * 320 / np.tile(size, 2)
        np.testing.assert_allclose(corners, wanted, atol=0.1)
        assert re.findall(r">(\w+)</text>", svg) == [NAMES[label] for label, _ in objects]
