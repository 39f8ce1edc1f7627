"""No message or report shows the name of a DICOM file, or of a file that is paired with one."""

import base64
import traceback

import numpy as np
import pytest
from PIL import Image
from scan_files import export, radiograph

import packhorse as ph

PIXELS = np.arange(12, dtype="u2").reshape(3, 4)


def told(work, match):
    with pytest.raises(ph.PackhorseError, match=match) as error:
        work()
    return "".join(traceback.format_exception_only(error.value)).lower()


@pytest.mark.parametrize("order", [("x", "mask"), ("mask", "x")])
def test_unpaired_files_and_bad_masks_go_by_number(tmp_path, order):
    folders = {name: tmp_path / name for name in order}
    folders["mask"].mkdir()
    for name in ("doe_a", "doe_b", "doe_c"):
        radiograph(folders["x"] / f"{name}.dcm", PIXELS)
    (folders["mask"] / "doe_a.png").write_text("damaged")
    for name in ("doe_b", "doe_d"):
        Image.new("L", (9, 9)).save(folders["mask"] / f"{name}.png")
    assert "doe" not in told(lambda: ph.read(folders, labels=["mask"]), r"file 3 \(.dcm\) of 3")
    rows = ph.read(folders, labels=["mask"], unpaired="drop")
    assert "doe" not in told(lambda: rows[0], 'Row 0, column "mask"')
    assert "doe" not in told(lambda: rows[1], "Row 1.*its mask is 9 by 9")


@pytest.mark.slow
def test_stray_files_go_by_number(tmp_path):
    for name in ("ill/doe_a", "ill/doe_b", *(f"well/doe_{n}" for n in range(20))):
        radiograph(tmp_path / "x" / f"{name}.dcm", PIXELS)
    (tmp_path / "x" / "ill" / "doe_a.xml").write_text("<a/>")
    with pytest.warns(ph.PackhorseWarning, match=r"file 2 \(.xml\) of 23") as warned:
        rows = ph.read(tmp_path / "x")
    assert "doe" not in str(warned[0].message)
    (tmp_path / "x" / "ill" / "doe_a.xml").unlink()
    ph.report(rows, tmp_path / "report.html")
    assert "doe_" not in (tmp_path / "report.html").read_text() + rows._repr_html_()
    radiograph(tmp_path / "x" / "doe_d.dcm", PIXELS)
    assert "doe" not in told(lambda: ph.read(tmp_path / "x"), "folder of a class")


@pytest.mark.slow
def test_the_path_of_an_export_is_not_shown_in_any_spelling(tmp_path):
    table = ph.dicom_series(export(tmp_path / "x"))
    start = base64.urlsafe_b64encode(bytes(tmp_path)).decode()[:8]
    assert start in table[0]["image"]
    ph.report(table, tmp_path / "report.html")
    shown = [repr(table), table._repr_html_(), (tmp_path / "report.html").read_text()]
    shown.append(str(ph.audit(table)))
    shown.append(told(lambda: table.images("image")[0], "can't be read"))
    shown.append(told(lambda: table.join({"image": ["a"], "y": [1]}, on="image"), "Row 0"))
    assert [start.lower() in each.lower() for each in shown] == [False] * 6
