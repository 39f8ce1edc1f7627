"""Boxes through crops, maps and batches. The pixels of the objects show where the boxes must be."""

import runpy
import sys

import numpy as np
import pytest
from detection import NAMES, SCENES, assert_on_their_objects, assert_scenes, coco, planes_of, yolo
from helpers import ROOT, output_of, write_jsonl
from PIL import ImageOps

import packhorse as ph


@pytest.fixture
def data(tmp_path):
    return ph.read(coco(tmp_path), format="coco")


def batches(data, **options):
    return list(ph.Loader(data, tensors="numpy", **options))


def table(tmp_path, convert=lambda box, size: box):
    rows = [
        {
            "file": f"train2017/{n}.png",
            "bbox": [list(convert(box, size)) for _, box in objects],
            "category": [label for label, _ in objects],
            "name": [NAMES[label] for label, _ in objects],
        }
        for n, (size, objects) in enumerate(SCENES)
    ]
    coco(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", rows)
    return tmp_path / "a.jsonl"


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.random_crop((40, 32), flip=True),
        lambda data: data.cache().random_crop(32, flip=True, columns="image"),
        lambda data: data.map(lambda row: row).resize(36, fit="keep").center_crop((44, 20)),
        lambda data: data.resize((30, 44), fit="pad"),
        lambda data: data.images(size=(30, 44), fit="stretch"),
        lambda data: ph.mix({"a": data, "b": data.cache()}).resize((44, 20)),
    ],
)
@pytest.mark.slow
def test_boxes_stay_on_their_objects(data, change):
    seen = 0
    for batch in ph.Loader(change(data).batch(3), tensors="numpy").take(12):
        for each in zip(batch["image"], batch["boxes"], batch["labels"], strict=True):
            assert_on_their_objects(*each, slack=1.6)
            assert (each[1].dtype, each[1].shape[1:], each[2].dtype) == ("float32", (4,), "int64")
            assert (each[1][:, 2:] > each[1][:, :2]).all()
            seen += len(each[1])
    assert seen > 5


def test_a_size_at_reading_moves_boxes_and_they_survive_renaming_and_saving(tmp_path):
    data = ph.read(yolo(tmp_path / "a"), format="yolo", size=(24, 32), fit="stretch")
    assert np.allclose(data[0]["boxes"], np.array([box for _, box in SCENES[0][1]]) / 2)
    data.rename_columns({"image": "i", "boxes": "b", "labels": "c"}).save(tmp_path / "saved")
    row = ph.read(tmp_path / "saved").center_crop((24, 12))[0]
    assert (row["b"].tolist(), row["c"].tolist()) == ([[10, 5, 12, 20]], [2])


@pytest.mark.parametrize("opened", [ph.read, ph.stream])
def test_a_table_declares_its_boxes(tmp_path, opened):
    def centred(box, size):
        low, high = np.reshape(box, (2, 2)) / size
        return [*(low + high) / 2, *high - low]

    rows = opened(table(tmp_path, centred))
    with pytest.raises(ph.PipelineError, match="box_format="):
        rows.images("file", boxes="bbox")
    for wrong in ("xyxy", "xywh"):
        with pytest.raises(ph.DataError, match=r"line 1.*another box_format="):
            next(iter(rows.images("file", boxes="bbox", box_format=wrong)))
    data = rows.images(
        "file", boxes="bbox", box_format="relative_cxcywh", per_box=["category", "name"]
    )
    cut = data.center_crop((48, 22))
    assert [row["name"] for row in cut] == [["blue"], [], ["green"], ["green"]]
    made = batches(cut.batch(1, detector="torchvision", labels="category"))
    assert [b["targets"][0]["labels"].tolist() for b in made] == [[3], [], [2], [2]]
    assert made[1]["targets"][0]["labels"].dtype == np.int64
    with pytest.raises(ph.DataError, match="class id"):
        batches(cut.batch(2, detector="torchvision", labels="name"))


def test_a_crop_is_refused_beside_geometry_that_is_not_declared(tmp_path):
    data = ph.read(table(tmp_path)).images("file")
    for crop in (data.random_crop, data.resize, data.center_crop):
        with pytest.raises(ph.PipelineError, match=r'leave "bbox" as it is.*columns='):
            crop(8)
        assert crop(8, columns="file")[0]["bbox"] == data[0]["bbox"]
    with pytest.raises(ph.PipelineError, match="resized already"):
        data.resize(8, columns="file").images("file", boxes="bbox", box_format="xyxy")


def test_a_map_may_not_leave_boxes_behind(data):
    for function in (
        lambda row: {"image": row["image"].resize((8, 8))},
        lambda row: row | {"image": ImageOps.mirror(row["image"])},
    ):
        with pytest.raises(ph.PipelineError, match="leaves the boxes"):
            data.map(function)[0]
    with pytest.raises(ph.PipelineError, match="leaves the boxes"):
        data.map(lambda b: {"image": [i.reduce(2) for i in b["image"]]}, batched=True)[0]
    with pytest.raises(ph.DataError, match="a value for each of the 1 boxes, found 2"):
        batches(data.map(lambda row: {"boxes": row["boxes"][:1]}).batch(1))

    def mirror(row):
        row["boxes"][:, [0, 2]] = row["image"].width - row["boxes"][:, [2, 0]]
        return {"image": ImageOps.mirror(row["image"]), "boxes": row["boxes"]}

    for row in data.map(mirror):
        assert_on_their_objects(planes_of(row["image"]), row["boxes"], row["labels"], 0)
    assert_scenes(data.map(lambda row: {"image": ImageOps.invert(row["image"])}))


def test_the_form_of_torchvision(data):
    (batch,) = batches(data.batch(4, detector="torchvision"))
    assert list(batch) == ["images", "targets"]
    for n, (image, target) in enumerate(zip(*batch.values(), strict=True)):
        assert (image.shape, image.dtype) == ((3, *SCENES[n][0][::-1]), np.float32)
        assert_on_their_objects(image, target["boxes"], target["labels"] - 1, 0)
        assert target["image_id"] == 10 + n
    with pytest.raises(ph.PipelineError, match=r"leave out \.normalize"):
        data.normalize(0.5, 0.5).batch(4, detector="torchvision")


@pytest.mark.parametrize("detector", [None, "torchvision", "transformers"])
def test_broken_rows_are_skipped_and_ranks_stay_in_step(data, tmp_path, detector):
    (tmp_path / "train2017/0.png").write_bytes(b"broken")
    made = data.resize(16).batch(1, detector=detector)
    found = batches(made, on_error="skip", rank=0, world_size=3)
    found += batches(made, on_error="skip", rank=1, world_size=3)
    assert found[-1].filler
    assert list(found[-1]) == list(found[-2])
    assert {len(value) for value in found[-1].values()} == {0}
    assert [row for batch in found for row in batch.rows] == [3, 1]


@pytest.mark.slow
@pytest.mark.parametrize("detector", ["torchvision", "transformers"])
def test_workers_and_devices_give_the_same_batches(data, detector):
    torch = pytest.importorskip("torch")
    data = data.random_crop(16, flip=True).shuffle(seed=0)
    data = data.normalize(0.4, 0.2) if detector == "transformers" else data
    made = data.batch(3, detector=detector, dtype="bfloat16")
    inline = list(map(dict, ph.Loader(made, epoch=0, workers=0)))
    for executor in ("threads", "processes"):
        with ph.Loader(made, epoch=0, workers=1, executor=executor, device="cpu") as loader:
            torch.testing.assert_close(list(map(dict, loader)), inline, rtol=0, atol=0)
    for batch in ph.Loader(made, epoch=0, device="meta"):
        images, targets = batch[next(iter(batch))], batch[next(reversed(batch))]
        assert (images[0].dtype, images[0].is_meta, targets[0]["boxes"].is_meta) == (
            torch.bfloat16,
            True,
            True,
        )


@pytest.mark.slow
def test_the_form_of_transformers_is_that_of_its_processor(data):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    processor = transformers.DetrImageProcessorPil(do_resize=False)
    annotations = [
        {
            "image_id": 0,
            "annotations": [
                {"category_id": label, "bbox": [x0, y0, x1 - x0, y1 - y0], "area": 1}
                for label, (x0, y0, x1, y1) in objects
            ],
        }
        for _, objects in SCENES
    ]
    theirs = processor([row["image"] for row in data], annotations=annotations, return_tensors="pt")
    made = data.normalize(processor.image_mean, processor.image_std).batch(
        4, detector="transformers"
    )
    ours = ph.Loader(made)[0]
    for key in ("pixel_values", "pixel_mask"):
        torch.testing.assert_close(ours[key], theirs[key])
    for mine, other in zip(ours["labels"], theirs["labels"], strict=True):
        for key in ("boxes", "class_labels"):
            torch.testing.assert_close(mine[key], other[key])


@pytest.mark.slow
def test_the_example_takes_a_step(monkeypatch, capsys):
    list(map(pytest.importorskip, ("torch", "transformers")))
    monkeypatch.setattr(sys, "argv", ["detection"])
    runpy.run_path(f"{ROOT}/examples/detection.py", run_name="__main__")
    before, after = map(float, capsys.readouterr().out.split()[-3::2])
    assert after < before


@pytest.mark.slow
def test_the_audit_the_report_and_the_command_line_take_boxes(tmp_path):
    data = ph.read(yolo(tmp_path), format="yolo", classes=NAMES)
    assert "leaks" in str(ph.audit({"train": data, "val": data.take(2)}))
    assert "data:image" in ph.report(data.batch(2, detector="torchvision"))._repr_html_()
    command = [sys.executable, "-m", "packhorse", "inspect", coco(tmp_path), "--format", "coco"]
    assert "green: 2" in output_of(command)


@pytest.mark.parametrize("old", ["boxes", "labels"])
def test_a_crop_is_refused_after_a_map_has_renamed_what_must_follow_it(data, old):
    renamed = data.map(lambda row: {"other": row[old]}, remove_columns=old)
    with pytest.raises(ph.PipelineError, match='leave "other" as it is'):
        renamed.random_crop(8)


@pytest.mark.parametrize("then", [ph.Dataset.stream, ph.Dataset.cache, lambda d: ph.mix({"a": d})])
def test_images_are_known_as_normalized_wherever_they_go(data, then):
    with pytest.raises(ph.PipelineError, match="normalize their images themselves"):
        then(data.resize(8).normalize(0.5, 0.5)).batch(2, detector="torchvision")
