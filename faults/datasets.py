"""Targets for the datasets that people lay out and edit themselves, and the operators over them."""

import contextlib
import itertools
import json
import sys

import numpy as np
import soundfile

import packhorse as ph
from faults.edits import edit_json, edited_bytes, edited_text
from faults.files import TESTS, damaging, damaging_cache, edited_file, loader_of

sys.path.append(str(TESTS))
import detection
import scan_files


def _load(*makers):
    """Load the first batches of each pipeline. One that is refused does not spare the others."""
    refusals = []
    for make in makers:
        try:
            list(itertools.islice(loader_of(make()), 8))
        except ph.PackhorseError as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]


def _write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def _edited_listing(choose, name, data):
    if name.endswith(".jsonl") and choose.ConsumeIntInRange(0, 7):
        with contextlib.suppress(ValueError):
            edit_json(choose, rows := list(map(json.loads, data.splitlines())))
            return "".join(json.dumps(row) + "\n" for row in rows).encode()
    if name.endswith((".txt", ".yaml", ".csv", ".conll", ".conllu")) and choose.ConsumeBool():
        return edited_text(choose, data)
    return edited_file(choose, name, data)


def decathlon(folder):
    case = {"image": "./imagesTr/c.nii", "label": "./labelsTr/c.nii"}
    tasks = {
        "c.nii": {"modality": {"0": "CT"}, "labels": {"0": "air", "1": "a"}, "training": [case]},
        "c_0000.nii": {
            "channel_names": {"0": "CT"},
            "labels": {"background": 0, "a": 1},
            "file_ending": ".nii",
            "numTraining": 1,
        },
    }
    for name, task in tasks.items():
        seed = _write(folder / name, {"dataset.json": json.dumps(task)})
        for path, top in ((f"imagesTr/{name}", 99), (case["label"], 2)):
            (seed / path).parent.mkdir()
            scan_files.nifti(seed / path, scan_files.voxels(shape=(4, 3, 2)) % top)

    def read(place):
        scans = ph.volumes(place / "dataset.json")
        _ = scans.classes, repr(scans)
        _load(lambda: scans.batch(1), lambda: scans.slices().batch(2))

    return damaging(folder, [folder / name for name in tasks], read)


def _edited_dicom(choose, name, data):
    """The preamble is unused. Many numbers are stored as text, so some edits are digits."""
    if choose.ConsumeBool() or not (
        digits := [n for n, c in enumerate(data) if c in b"0123456789"]
    ):
        return data[:128] + edited_bytes(choose, data[128:])
    at = choose.PickValueInList(digits)
    return data[:at] + bytes([choose.PickValueInList(list(b"019-.e \\"))]) + data[at + 1 :]


def dicom_tree(folder):
    tags = {"PatientID": "7", "StudyInstanceUID": "1.2", "StudyDate": "20210101", "Modality": "CT"}
    edit = scan_files.with_tags(**tags, SeriesNumber=2, ImageType=["ORIGINAL", "PRIMARY"])
    seed = scan_files.series(folder / "export", scan_files.voxels(shape=(2, 2, 3)), edit=edit)

    def read(place):
        series = ph.dicom_series(place, tags=["PatientID"])
        list(series)
        _load(lambda: ph.volumes(series.select_columns(["image", "series"]), ids="series").batch(1))

    return damaging(folder, [seed], read, _edited_dicom)


def dicom_image(folder):
    grey = np.arange(6, dtype=np.uint16).reshape(2, 3)
    tags = {"WindowCenter": 3, "WindowWidth": 4, "RescaleSlope": 2, "RescaleIntercept": -1}
    kinds = {
        "MONOCHROME1": (grey, 12, tags | {"PixelPaddingValue": 0}),
        "MONOCHROME2": (grey, 12, tags | {"VOILUTFunction": "SIGMOID"}),
        "RGB": (np.ones((2, 3, 3), np.uint8), 8, {}),
    }
    for kind, (pixels, bits, more) in kinds.items():
        scan_files.radiograph(folder / kind / "a.dcm", pixels, kind, bits, **more)

    def read(place):
        files = ph.from_dict({"image": [str(place / "a.dcm")]})
        with contextlib.suppress(ph.PackhorseError):
            _load(lambda: files.images("image", mode="F", window="file").batch(1))
        _load(lambda: files.images("image", size=4).batch(1))

    return damaging(folder, [folder / kind for kind in kinds], read, _edited_dicom)


def speech(folder):
    whole = {"audio_filepath": "a.wav", "duration": 0.25, "text": "A"}
    manifests = {"whole": [whole] * 2, "segments": [whole | {"offset": 0.1, "duration": 0.1}] * 2}
    for name, rows in manifests.items():
        _write(folder / name, {"a.jsonl": "".join(json.dumps(row) + "\n" for row in rows)})
        soundfile.write(folder / name / "a.wav", np.sin(np.arange(2000)) / 2, 8000)

    def edit(choose, name, data):  # Any samples will do, so only a sound's header is edited.
        if name.endswith(".wav"):
            return edited_bytes(choose, data[:44]) + data[44:]
        return _edited_listing(choose, name, data)

    def read(place):
        clips = ph.read(place / "a.jsonl").audio("audio_filepath", rate=16_000)
        _load(
            lambda: clips.shuffle(seed=0).bucket(max_seconds=1),
            lambda: clips.audio_windows(0.08, overlap=0.02).batch(2),
        )

    return damaging(folder, [folder / name for name in manifests], read, edit)


def _load_boxes(data):
    _load(
        lambda: data.batch(1),
        lambda: data.random_crop(16, flip=True).batch(2, detector="transformers"),
    )


def coco(folder):
    path = detection.coco(seed := folder / "coco").relative_to(seed)
    return damaging(folder, [seed], lambda at: _load_boxes(ph.read(at / path, format="coco")))


def yolo(folder):
    seed = detection.yolo(folder / "yolo")
    _write(seed, {"data.yaml": "train: images\nnc: 3\nnames: [red, green, blue]\n"})

    def read(place):
        _load_boxes(ph.read(place / "data.yaml", format="yolo", split="train"))

    return damaging(folder, [seed], read, _edited_listing)


def conll(folder):
    universal = "# text = del\n1-2|del|_|_|_|_|_|_|_|_\n1|de|de|ADP|_|_|2|case|_|_\n"
    universal += "2|el|el|DET|_|_|0|root|_|_\n\n1|é|é|X|_|_|0|root|_|_\n"
    texts = {
        "a.conll": "-DOCSTART- -X- -X- O\n\nAda NNP B-NP B-PER\n# # B-NP O\n\né NNP B-NP B-LOC\n",
        "a.conllu": universal.replace("|", "\t"),
    }

    def read(place):
        (path,) = place.iterdir()
        with contextlib.suppress(ph.PackhorseError):
            list(ph.stream(path))
        list(ph.read(path))

    seeds = [_write(folder / name, {name: text}) for name, text in texts.items()]
    return damaging(folder, seeds, read, _edited_listing)


def intensity(folder):
    scans, _ = scan_files.pairs(folder, (3, 4))
    made = [ph.Intensity.fit(scans), ph.Intensity.window(-160, 240), ph.Intensity.per_scan()]
    for number, each in enumerate(made):
        each.save(folder / str(number) / "a.json")

    def read(place):
        loaded = ph.Intensity.load(place / "a.json")
        _ = repr(loaded), hash(loaded), loaded.save(place / "a.json")
        assert np.isfinite(scans.apply(loaded)[0]["image"]).all()

    return damaging(folder, [folder / str(number) for number in range(len(made))], read)


def cached_scans(folder):
    scans, _ = scan_files.pairs(folder, (3, 4))

    def use(cached):
        _load(
            lambda: cached.batch(1),
            lambda: cached.slices(context=1).shuffle(seed=0).batch(2),
            lambda: cached.patches(2, count=2, foreground=0.5).batch(2),
        )

    return damaging_cache(folder, [lambda: scans.cache(workers=0)], use)


def joined(folder):
    rows = [{"id": n, "x": n / 2, "day": f"2021-03-0{n}"} for n in (3, 1, 2)]
    text = "".join(json.dumps(row) + "\n" for row in rows)
    seed = _write(folder / "tables", {"a.jsonl": text, "b.csv": "id,y\n1,é\n2,b\n3,c\n"})
    clean = ph.from_dict({name: [row[name] for row in rows] for name in rows[0]})

    def read(place):
        data = ph.read(place / "a.jsonl")
        _load(
            lambda: data.join(place / "b.csv", on="id").batch(2),
            lambda: data.join(place / "b.csv", on="id", missing="drop", repeated="last").batch(2),
            lambda: data.sort(["day", "x"], descending=[True, False]).batch(2),
            lambda: ph.concat([clean, data]).sort("id").batch(2),
        )

    return damaging(folder, [seed], read, _edited_listing)


def cleaned(folder):
    texts = ["One two three four five six é.", "One two three four five six é!", "Other.", "Other."]
    lines = [json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts]
    seed = _write(folder / "texts", {"a.jsonl": "".join(lines), "quiz.jsonl": lines[0]})

    def read(place):
        data = ph.read(place / "a.jsonl")
        for kept in (
            data.drop_duplicates("text"),
            data.drop_duplicates("text", near=0.8),
            data.decontaminate(place / "quiz.jsonl", ngram=5),
        ):
            assert len(list(kept)) + len(kept.dropped.to_pylist()) == len(data)

    return damaging(folder, [seed], read, _edited_listing)
