"""COCO's and YOLO's files."""

import json
import shutil

import numpy as np
import pytest
from detection import (
    NAMES,
    SCENES,
    assert_on_their_objects,
    assert_scenes,
    coco,
    drawn,
    planes_of,
    yolo,
)
from PIL import Image

import packhorse as ph


def first(table, **values):
    return lambda tables: tables[table][0].update(values)


def test_coco_gives_a_row_for_each_image(tmp_path):
    data = ph.read(coco(tmp_path), format="coco")
    for each in (data, data.cache(), ph.stream(tmp_path, format="coco")):
        assert_scenes(each)
        assert (each.classes.names, each.category_ids) == (NAMES, [1, 3, 90])
    assert (data[3]["image_id"], data[3]["original_size"].tolist()) == (13, [40, 72])
    assert data.origin(1).endswith("1.png")


@pytest.mark.parametrize("place", ["annotations", "images", "images/train2017", "elsewhere"])
def test_the_images_of_coco_are_found(tmp_path, place):
    path = coco(tmp_path)
    shutil.copytree(tmp_path / "train2017", tmp_path / place, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "train2017")
    root = tmp_path / place if place == "elsewhere" else None
    if root:
        with pytest.raises(ph.DataError, match=r"usual folders.*root="):
            ph.read(path, format="coco")
    assert_scenes(ph.read(path, format="coco", root=root))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (first("annotations", image_id=7), r"annotations\[0\]: the image_id 7 is not"),
        (first("annotations", category_id=2), "the category_id 2 is not"),
        (first("annotations", bbox=[1, 1, 5, 5, 30]), r"annotations\[0\].bbox"),
        (first("annotations", bbox=[9, 9, -5, 5]), "negative"),
        (first("annotations", attributes={"rotation": 30}), "rotation"),
        (first("images", id=11), "several images have the id 11"),
        (first("images", width=32, height=24), "48 high and 64 wide.*24 by 32"),
        (first("images", width=48, height=64), "48 high and 64 wide.*64 by 48"),
        (first("categories", name="red"), "Several classes"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*the box has")
def test_what_coco_states_wrongly_is_refused(tmp_path, change, said):
    with pytest.raises(ph.DataError, match=said):
        ph.read(coco(tmp_path, change), format="coco")[0]


def test_crowds_and_empty_boxes_are_counted_and_left_out(tmp_path):
    def add(tables):
        boxes = [[1, 1, 9, 9], [5, 5, 0, 3], [99, 0, 5, 5], [30, 50, 20, 20]]
        tables["annotations"] += [
            {"image_id": 11, "category_id": 3, "bbox": box, "iscrowd": [1.0, "0", None, False][n]}
            for n, box in enumerate(boxes)
        ]

    with pytest.warns(match=r"annotations\[[79]\]: the box has"):
        data, kept = (
            ph.read(coco(tmp_path, add), format="coco", crowds=c) for c in ("drop", "keep")
        )
    assert data[1]["boxes"].tolist() == [[30, 50, 40, 56]]
    assert data.counts == {"dropped_crowd_boxes": 1, "dropped_empty_boxes": 2, "clipped_boxes": 1}
    assert kept[1]["iscrowd"].tolist() == [1, 0]
    assert kept.center_crop((44, 30))[1]["iscrowd"].tolist() == [1]


def test_splits_must_agree_on_their_classes(tmp_path):
    train = ph.read(coco(tmp_path), format="coco")
    swapped = [{"id": id, "name": name} for id, name in zip((90, 3, 1), NAMES, strict=True)]
    coco(tmp_path, lambda tables: tables.update(categories=swapped), "val2017")
    with pytest.raises(ph.DataError, match="same classes="):
        ph.read(tmp_path, format="coco", split="val")
    val = ph.read(tmp_path, format="coco", split="val", classes=train.classes)
    assert (val[0]["labels"].tolist(), val.category_ids) == ([2, 0], [90, 3, 1])
    with pytest.raises(ph.DataError, match="Add it to classes="):
        ph.read(tmp_path, format="coco", split="val", classes=NAMES[:2])


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize(
    "ending", ["jpg", *(pytest.param(each, marks=pytest.mark.slow) for each in ("png", "tif"))]
)
def test_boxes_follow_exif(tmp_path, orientation, ending):
    (size, objects), tags = SCENES[0], Image.Exif()
    tags[274] = orientation
    drawn(size, objects).save(tmp_path / f"a.{ending}", exif=tags, subsampling=0)

    def read(size, boxes, **options):
        tables = {
            "images": [{"id": 0, "file_name": f"a.{ending}", "width": size[0], "height": size[1]}],
            "categories": [{"id": id, "name": name} for id, name in enumerate(NAMES)],
            "annotations": [
                {"image_id": 0, "category_id": id, "bbox": [x0, y0, x1 - x0, y1 - y0]}
                for id, (x0, y0, x1, y1) in zip((0, 2), boxes, strict=True)
            ],
        }
        (tmp_path / "a.json").write_text(json.dumps(tables))
        row = ph.read(tmp_path / "a.json", format="coco", **options)[0]
        assert_on_their_objects(planes_of(row["image"]), row["boxes"], row["labels"], 0)
        assert row["original_size"].tolist() == list(row["image"].size[::-1])
        return row

    stored, sideways = [box for _, box in objects], orientation > 4
    if not sideways:
        with pytest.raises(ph.DataError, match="drawn_on="):
            read(size, stored)
    row = read(size, stored, drawn_on=None if sideways else "stored")
    read(row["image"].size, row["boxes"].tolist(), drawn_on=None if sideways else "upright")

    scale = np.array(row["image"].size * 2)
    for drawn_on, corners in (
        (None, row["boxes"] / scale),
        ("stored", stored / np.array(size * 2)),
    ):
        lines = np.hstack(
            [[[0], [2]], (corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]]
        )
        np.savetxt(tmp_path / "a.txt", lines)
        found = ph.read(tmp_path, format="yolo", drawn_on=drawn_on, classes=NAMES)[0]
        assert np.allclose(found["boxes"], row["boxes"], atol=1e-3)


@pytest.mark.parametrize(
    ("images", "labels", "file", "text", "path"),
    [
        ("images", "labels", "labels/classes.txt", "red\r\ngreen\r\nblue\r\n", ""),
        ("obj", "obj", "obj.names", "red\ngreen\nblue", ""),
        (
            "images/val",
            "labels/val",
            "a.yaml",
            "path: /gone\nval: images/val\nnames: {0: red, 2: blue, 1: green}",
            "a.yaml",
        ),
        ("valid/images", "valid/labels", "data.yaml", f"val: ../valid/images\nnames: {NAMES}", ""),
        (
            "valid/images",
            "valid/labels",
            "data.yaml",
            f"val: ../valid/images\nnames: {NAMES}",
            "valid",
        ),
        ("images", "labels", "data.yaml", f"val: list.txt\nnc: 3\nnames: {NAMES}", "data.yaml"),
    ],
)
def test_the_layouts_of_yolo(tmp_path, images, labels, file, text, path):
    (yolo(tmp_path, images, labels) / file).write_text(text)
    (tmp_path / "list.txt").write_text("".join(f"./images/{n}.png\n" for n in range(4)))
    assert_scenes(data := ph.read(tmp_path / path, format="yolo"))
    assert data.classes.names == NAMES
    assert ph.read(tmp_path / path, format="yolo", classes=NAMES[::-1])[0]["labels"].tolist() == [
        2,
        0,
    ]


def test_the_splits_of_yolo_are_not_mixed(tmp_path):
    for split in ("train", "val"):
        yolo(tmp_path, f"images/{split}", f"labels/{split}")
    for _ in range(2):
        with pytest.raises(ph.DataError, match="needs split="):
            ph.read(tmp_path, format="yolo")
        assert_scenes(data := ph.read(tmp_path, format="yolo", split="val"))
        assert "val" in data.origin(0).removeprefix(str(tmp_path))
        (tmp_path / "data.yaml").write_text("train: images/train\nval: images/val\ntest:\nnc: 3")


@pytest.mark.parametrize(
    ("line", "said", "long_lines"),
    [
        ("0 0.25 0.5 0.5 0.25 0.75 0.5 0.5 0.75", "long_lines=", "polygon"),
        ("0 0.5 0.5 0.5 0.5 0.1 0.1 0.9 0.9", "long_lines=", "pose"),
        ("0 0.5 0.5 0.5 0.5 0.9", "score", None),
        ("0 20 20 10 10", "pixels", None),
        ("3 0.5 0.5 0.5 0.5", "from 0 to 2", None),
        ("0 0,5 0,5 0,5 0,5", "expected numbers", None),
    ],
)
def test_a_line_of_yolo_that_is_no_box_is_refused(tmp_path, line, said, long_lines):
    (yolo(tmp_path) / "labels/1.txt").write_text(f"\n{line}")
    with pytest.raises(ph.DataError, match=rf"1\.txt, line 2: .*{said}"):
        ph.read(tmp_path, format="yolo", classes=NAMES)
    if long_lines:
        data = ph.read(tmp_path, format="yolo", long_lines=long_lines)
        assert data[1]["boxes"].tolist() == [[10, 14, 30, 42]]


def test_a_missing_label_file_is_counted_unless_it_may_be_misnamed(tmp_path):
    (yolo(tmp_path) / "labels/1.txt").rename(tmp_path / "labels/1.png.txt")
    with pytest.raises(ph.DataError, match="no image for 1 label file"):
        ph.read(tmp_path, format="yolo")
    (tmp_path / "labels/1.png.txt").unlink()
    with pytest.warns(match="no label file for 1 image"):
        assert_scenes(data := ph.read(tmp_path, format="yolo"))
    assert data.counts == {"missing_label_files": 1}


def test_files_with_the_same_classes_are_concatenated_whatever_their_ids(tmp_path):
    def renumber(tables):
        for each in tables["categories"]:
            each["id"] += 100
        for each in tables["annotations"]:
            each["category_id"] += 100

    first = ph.read(coco(tmp_path / "a"), format="coco")
    other_ids = ph.read(coco(tmp_path / "b", renumber), format="coco")
    no_ids = ph.read(yolo(tmp_path / "c"), format="yolo", classes=NAMES)
    for second, ids in ((other_ids, None), (no_ids, [1, 3, 90])):
        parts = [each.select_columns(["image", "boxes", "labels"]) for each in (second, first)]
        both = ph.concat(parts)
        assert (both.classes.names, both.category_ids) == (NAMES, ids)
        assert_scenes(both.take(4))
        assert_scenes(both.skip(4))
    with pytest.raises(ph.PipelineError, match="two classes"):
        ph.concat(
            [first, ph.read(tmp_path / "b", format="coco", split="train", classes=NAMES[::-1])]
        )
