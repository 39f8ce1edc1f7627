"""Boxes against torchvision's own transforms and detectors."""

import pytest
import torch
from detection import assert_on_their_objects, coco, planes_of

import packhorse as ph

torchvision = pytest.importorskip("torchvision")
v2 = pytest.importorskip("torchvision.transforms.v2")


@pytest.fixture
def data(tmp_path):
    return ph.read(coco(tmp_path), format="coco")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda data: data.resize((30, 44), fit="stretch"), v2.Resize((30, 44))),
        (lambda data: data.center_crop((30, 22)), v2.CenterCrop((30, 22))),
        (lambda data: data.center_crop(80), v2.CenterCrop(80)),
    ],
)
def test_boxes_move_as_in_torchvision(data, ours, theirs):
    theirs = v2.Compose([theirs, v2.ClampBoundingBoxes(), v2.SanitizeBoundingBoxes()])
    for row, moved, mapped in zip(data, ours(data), data.map(theirs), strict=True):
        boxes = torchvision.tv_tensors.BoundingBoxes(
            row["boxes"], format="XYXY", canvas_size=row["image"].size[::-1]
        )
        expected = theirs(row | {"boxes": boxes, "labels": torch.tensor(row["labels"])})
        for found in (moved, mapped):
            torch.testing.assert_close(torch.tensor(found["boxes"]), expected["boxes"].data)
            assert found["labels"].tolist() == expected["labels"].tolist()


def test_a_transform_moves_boxes_or_is_refused(data):
    flip = v2.Compose([v2.RandomHorizontalFlip(1), v2.RandomVerticalFlip()])
    augment = v2.Compose([flip, v2.RandomZoomOut(), v2.RandomIoUCrop(), v2.ToImage()])
    for batch in ph.Loader(data.map(augment).batch(4, detector="torchvision")).take(3):
        for image, target in zip(*batch.values(), strict=True):
            kept = (target["labels"] - 1).tolist()  # It drops an object whose centre is cut off.
            assert_on_their_objects(image[kept], target["boxes"], range(len(kept)), 0)
    row = data.map(flip)[0]
    assert_on_their_objects(planes_of(row["image"]), row["boxes"], row["labels"], 0)
    for function in (lambda row: {"image": flip(row["image"])}, lambda row: flip(row)):
        with pytest.raises(ph.PipelineError, match="leaves the boxes"):
            data.map(function)[0]
    with pytest.raises(ph.PipelineError, match="no longer line up"):
        data.map(flip, column="image")
    jitter = v2.ColorJitter(0.5)
    assert len(data.map(lambda row: {"image": jitter(row["image"])})[0]["boxes"]) == 2


def test_a_detector_learns_from_images_of_any_size(data):
    detection, backbone = torchvision.models.detection, torch.nn.Conv2d(3, 8, 8, 8)
    backbone.out_channels = 8
    model = detection.FasterRCNN(
        backbone,
        len(data.classes) + 1,
        min_size=48,
        rpn_anchor_generator=detection.rpn.AnchorGenerator([(16,)], [(1.0,)]),
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 2, 2),
    )
    for size in (4, 1):  # A batch may have no box at all.
        for batch in ph.Loader(data.batch(size, detector="torchvision")):
            loss = sum(model(**batch).values())
            loss.backward()
            assert loss.isfinite()
