"""Small datasets for detection, in which each object is a rectangle of its class's colour."""

import json

import numpy as np
from PIL import Image

NAMES, CATEGORY_IDS = ["red", "green", "blue"], [1, 3, 90]
SCENES = [
    ((64, 48), [(0, [4, 6, 20, 30]), (2, [40, 10, 60, 40])]),
    ((40, 56), []),
    ((50, 50), [(1, [10, 20, 30, 44])]),
    ((72, 40), [(2, [0, 0, 12, 12]), (1, [30, 8, 44, 32]), (0, [56, 24, 72, 40])]),
]
"""Each image's width and height, and the class and the corners of its objects."""


def drawn(size, objects):
    image = Image.new("RGB", size)
    for label, box in objects:
        image.paste(tuple(255 * (np.arange(3) == label)), box)
    return image


def coco(folder, change=lambda tables: None, split="train2017"):
    """Write the scenes as COCO lays them out, and return the annotation file."""
    for name in (split, "annotations"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for n, (size, objects) in enumerate(SCENES):
        drawn(size, objects).save(folder / split / f"{n}.png")
        images.append({"id": 10 + n, "file_name": f"{n}.png", "width": size[0], "height": size[1]})
        for at, (label, (x0, y0, x1, y1)) in enumerate(objects):
            found = {"image_id": 10 + n, "category_id": CATEGORY_IDS[label], "iscrowd": 0}
            annotations.append(found | {"id": 10 * at + n, "bbox": [x0, y0, x1 - x0, y1 - y0]})
    categories = [{"id": id, "name": name} for id, name in zip(CATEGORY_IDS, NAMES, strict=True)]
    annotations.sort(key=lambda each: each["id"])
    tables = {"images": images, "annotations": annotations, "categories": categories[::-1]}
    change(tables)
    (path := folder / f"annotations/instances_{split}.json").write_text(json.dumps(tables))
    return path


def yolo(folder, images="images", labels="labels"):
    """Write the scenes as YOLO's images and label files."""
    for name in (images, labels):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for n, ((w, h), objects) in enumerate(SCENES):
        drawn((w, h), objects).save(folder / images / f"{n}.png")
        lines = (
            f"{label} {(x0 + x1) / 2 / w} {(y0 + y1) / 2 / h} {(x1 - x0) / w} {(y1 - y0) / h}\n"
            for label, (x0, y0, x1, y1) in objects
        )
        (folder / labels / f"{n}.txt").write_text("".join(lines))
    return folder


def assert_scenes(data):
    for row, (size, objects) in zip(data, SCENES, strict=True):
        assert (row["boxes"].dtype, row["labels"].dtype) == (np.float32, np.int64)
        assert (row["image"].size, row["boxes"].shape) == (size, (len(objects), 4))
        assert row["labels"].tolist() == [label for label, _ in objects]
        assert np.allclose(row["boxes"].ravel(), np.ravel([box for _, box in objects]), atol=1e-4)


def assert_on_their_objects(planes, boxes, labels, slack=1.01):
    """Hold boxes to the pixels of an image from 0 to 1, in which each class is there at most once."""
    found = dict(zip(np.asarray(labels).tolist(), np.asarray(boxes), strict=True))
    for label, plane in enumerate(np.asarray(planes)):
        ys, xs = np.nonzero(plane > 0.5)
        if len(xs) and label in found:
            seen = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
            assert np.abs(found[label] - seen).max() <= slack
        else:  # Only a sliver has too little colour to be seen.
            assert not len(xs)
            assert label not in found or (found[label][2:] - found[label][:2]).min() < 2 * slack


def planes_of(image):
    return np.asarray(image).transpose(2, 0, 1) / 255
