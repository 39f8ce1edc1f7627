"""Each column's type and role: from the files, through each operator, and after the user's code."""

import numpy as np
import pytest
import scan_files
import soundfile
from PIL import Image

import packhorse as ph
from packhorse.sources.schema import Role


def fields(data):
    schema = data._pipeline.source.schema
    return {f.name: (f.role, f.dtype if f.dtype is None else f.dtype.kind, f.ndim) for f in schema}


def roles(data):
    return {name: role for name, (role, _, _) in fields(data).items()}


@pytest.fixture
def media(tmp_path):
    Image.new("RGB", (4, 4), "red").save(tmp_path / "a.png")
    Image.new("L", (4, 4), 1).save(tmp_path / "m.png")
    soundfile.write(tmp_path / "a.wav", np.zeros(80), 8000)
    (tmp_path / "rows.csv").write_text("photo,outline,clip,kind\na.png,m.png,a.wav,cat\n")
    data = ph.read(tmp_path / "rows.csv").images("photo").images("outline", mode="P").audio("clip")
    return data.apply(ph.Classes(["cat"], "kind"))


def test_files_state_their_types_and_operators_their_outputs(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"text": "abc", "n": 1, "v": [0.5, 1.5]}\n')
    data = ph.read(tmp_path / "rows.jsonl")
    plain = {"n": (Role.PLAIN, "i", 0), "v": (Role.PLAIN, "f", 1)}
    assert fields(data) == {"text": (Role.PLAIN, "U", 0), **plain}
    assert fields(data.tokenize("bytes")) == {"input_ids": (Role.TOKENS, "u", 1), **plain}
    assert fields(data.stack(["n", "v"]))["features"] == (Role.PLAIN, "f", 1)
    assert roles(data.tokenize("bytes").windows(1)) == {
        "input_ids": Role.TOKENS,
        "targets": Role.TARGETS,
    }


def test_a_role_of_media_follows_its_column_through_renames_and_maps(media):
    wanted = {"photo": Role.IMAGE, "outline": Role.MASK, "clip": Role.SOUND, "kind": Role.CLASS}
    assert roles(media) == wanted
    renamed = media.rename_columns({name: name.upper() for name in wanted})
    assert roles(renamed) == {name.upper(): role for name, role in wanted.items()}
    arrays = media.map(
        lambda row: {"photo": np.asarray(row["photo"]), "outline": np.asarray(row["outline"])}
    )
    assert roles(arrays) == wanted
    assert roles(media.map(lambda row: {"photo": row["photo"].width}))["photo"] is Role.PLAIN


def test_a_role_that_comes_with_a_name_goes_with_it():
    data = ph.from_dict({"input_ids": [[1, 2]], "keep": [[0, 1]], "loss_mask": [[1, 1]]})
    assert roles(data.rename_columns({"keep": "completion_mask", "loss_mask": "other"})) == {
        "input_ids": Role.TOKENS,
        "completion_mask": Role.LOSS_MASK,
        "other": Role.PLAIN,
    }


def test_slices_know_voxels_from_labels_after_a_map_too(tmp_path):
    paths = {
        name: [scan_files.nifti(tmp_path / f"{name}.nii", np.ones((3, 4, 2), np.int16))]
        for name in ("ct", "organs")
    }
    scans = ph.volumes(paths, labels=["organs"])
    for data in (scans, scans.slices(), scans.map(lambda row: {"ct": row["ct"] * 2}).slices()):
        assert (roles(data)["ct"], roles(data)["organs"]) == (Role.VOLUME, Role.MASK)


def test_the_users_code_runs_once_to_show_its_columns():
    calls = []
    data = ph.from_dataset([{"x": 1}]).map(
        lambda row: calls.append(1) or {"y": np.ones((2, 3), np.float32)}
    )
    data = data.map(lambda row: {"name": "a"})
    assert fields(data) == {
        "x": (Role.PLAIN, "i", 0),
        "y": (Role.PLAIN, "f", 2),
        "name": (Role.PLAIN, "U", 0),
    }
    assert calls == [1]


@pytest.mark.usefixtures("tiny_parts")
def test_building_a_pipeline_converts_no_large_file(tmp_path):
    (tmp_path / "rows.csv").write_text("x\n" + "1\n" * 50)
    batches = ph.read(tmp_path / "rows.csv").map(lambda row: row).shuffle().batch(2)
    assert "not read yet" in repr(batches)
