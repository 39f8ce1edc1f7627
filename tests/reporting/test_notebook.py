"""What a notebook shows, through IPython's own formatter."""

import base64
import io
import re
import warnings
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from helpers import documents, loader, numbers, output_of, photos, python, write_jsonl
from IPython.core.formatters import DisplayFormatter
from PIL import Image

import packhorse as ph
from packhorse.api import notebook
from packhorse.display import markup
from packhorse.formats import files
from packhorse.reporting.padding import padding

NASTY = '<script>alert("x")</script></td><img src=x onerror=a>&amp;\x1b[2J\u202e'
SPELLED = '<script>alert("x")</script></td><img src=x onerror=a>&amp;\\x1b[2J\\u202e'


class Page(HTMLParser):
    """The text of each table row's cells, and the pictures, as a browser would read them."""

    def __init__(self, thing):
        super().__init__()
        self.rows, self.pictures, self.boxes, self.text, self._in = [], [], {}, "", None
        self.bundle = DisplayFormatter().format(thing)[0]
        self.html = self.bundle["text/html"]
        self.feed(self.html)
        assert not {"\x1b", "\u202e"} & set(self.html)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        assert tag != "script"
        assert not [name for name in attributes if name.startswith("on")]
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
            self._in = tag
        elif tag == "img":
            data = base64.b64decode(attributes["src"].partition(";base64,")[2])
            self.pictures.append(np.asarray(Image.open(io.BytesIO(data))).astype(int))
        elif tag == "path":
            found = re.findall(r"M(\d+) (\S+?)h(\d+)", attributes["d"])
            self.boxes[attributes["data-kind"]] = [(float(y), int(x), int(w)) for x, y, w in found]

    def handle_endtag(self, tag):
        self._in = None if tag == self._in else self._in

    def handle_data(self, data):
        self.text += data
        if self._in:
            self.rows[-1][-1] += data


def test_markup_keeps_lines_and_spells_out_codes():
    assert markup.escape("a\r\nb\tc\rd\u2066'\ud800") == "a\nb\tc\\rd\\u2066&#x27;\\ud800"
    assert markup.escape("می\u200cروم") == "می\u200cروم"
    assert "<b>" not in markup.table([], [[markup.isolate("a") + "<b>"]])


def test_a_dataset_shows_its_first_rows_in_their_own_direction():
    data = ph.from_dict({"text": ["سلام دنیا!", "আমি", *"abcdefg"], "n": range(9)})
    page = Page(data)
    assert page.rows[:3] == [["text", "n"], ["سلام دنیا!", "0"], ["আমি", "1"]]
    assert len(page.rows) == 6
    assert '<bdi dir="auto">سلام دنیا!</bdi>' in page.html
    assert "9 rows" in page.text
    shuffled = data.shuffle(seed=3)
    assert [row[1] for row in Page(shuffled.batch(2)).rows[1:]] == list(map(str, shuffled[:5]["n"]))


def test_users_text_stays_text(tmp_path):
    rows = [{NASTY: NASTY, "list": [NASTY], "label": "a"}] * 4
    path = write_jsonl(tmp_path / "<img onerror=a>.jsonl", rows)
    data = ph.read(path)
    for thing in (data, ph.stream(path)):
        assert [row[0] for row in Page(thing).rows[:2]] == [SPELLED] * 2
    assert Page(loader(data.select_columns([NASTY]).batch(1))[0]).rows[1][::3] == [SPELLED] * 2
    assert SPELLED in Page(ph.audit({NASTY: data, "test": data})).text

    def function(row):
        return row

    function.__name__ = function.__qualname__ = NASTY
    each = loader(data.map(function).batch(2), workers=0)
    list(each)
    assert "alert" in Page(each.stats()).text
    assert "alert" in Page(data.map(function)).text


def test_large_values_make_a_small_page():
    columns = {f"c{n}": ["word\n" * 100_000] for n in range(200)}
    page = Page(ph.from_dict({"list": [list(range(100_000))], **columns}))
    assert len(page.html) < 20_000
    assert "177 more columns" in page.text
    assert "100000 int64" in Page(documents([100_000])).text


def test_images_are_thumbnails(tmp_path):
    data = ph.read(photos(tmp_path, {"cat": 9}))
    pictures = Page(data).pictures
    assert len(pictures) == 5
    assert np.abs(pictures[4].mean(axis=(0, 1)) - (40, 0, 255)).max() < 5
    pixels = np.zeros((7, 3, 20, 40), np.float32)
    pixels[:, 1, :, 20:] = 2.5
    for layout in (pixels, np.moveaxis(pixels, 1, 3)):
        page = Page(loader(ph.from_dict({"x": layout}).batch(7), tensors="torch")[0])
        assert page.pictures[0].shape == (48, 96, 3)
        assert np.abs(page.pictures[0][9, [9, 80]] - [(0, 0, 0), (0, 255, 0)]).max() < 5


@pytest.mark.slow
def test_slices_are_thumbnails_of_one_scan(tmp_path, monkeypatch):
    from scan_files import pairs

    scans, _ = pairs(tmp_path, (12, 12, 12), (20, 16))
    page = Page(scans.slices().shuffle(seed=0))
    assert len(page.pictures) == 10
    assert {row[page.rows[0].index("volume")] for row in page.rows[1:]} == {"P0"}
    assert len(Page(scans).pictures) == 6
    monkeypatch.setattr(notebook, "_MOST_BYTES", 100)
    assert Page(scans).pictures == []
    assert "P2" in Page(scans).text
    assert "Too much" in Page(scans.slices()).text


def test_no_code_of_the_users_is_run():
    calls = []

    class Own:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            calls.append(index)

    def rows():
        calls.append("begun")
        yield {"x": 1}

    assert Page(numbers(9).skip(2).map(calls.append)).rows[1] == ["2"]
    assert Page(numbers(9).stream().filter(calls.append)).rows[1] == ["0"]
    assert Page(numbers(9).map(calls.append).repeat()).rows[1] == ["0"]
    for thing in (ph.from_dataset(Own()), ph.from_generator(rows), ph.stream(once := rows())):
        assert "your own code" in Page(thing).text
    assert calls == []
    assert list(once) == [{"x": 1}]


def test_large_files_are_not_converted(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_SMALL_BYTES", 0)
    monkeypatch.setenv("PACKHORSE_CACHE", str(tmp_path / "cache"))
    data = ph.read(write_jsonl(tmp_path / "a.jsonl", [{"x": n} for n in range(99)]))
    for thing in (data, data.shuffle(seed=0).map(dict)):
        page = Page(thing)
        assert page.rows[:3] == [["x"], ["0"], ["1"]]
        assert "not read yet" in page.bundle["text/plain"]
    assert not list(tmp_path.glob("cache/**/*.json"))
    assert len(data) == 99
    assert list(tmp_path.glob("cache/**/*.json"))
    assert "99 rows" in Page(data).text


def test_showing_changes_nothing_that_a_loader_gives():
    data = documents([3, 5, 2, 7] * 5).shuffle(seed=0).pack(8).batch(2)
    each, seen = loader(data), []
    for batch in each:
        state = each.state_dict()
        for thing in (data, batch, each.stats()):
            Page(thing)
        assert each.state_dict() == state
        seen.append(batch)
    assert all(map(ph.testing.same_batch, seen, loader(data)))


@pytest.mark.parametrize("tensors", ["numpy", "torch"])
def test_a_packed_batch_is_drawn(tensors):
    packs = documents([3, 4, 2, 5]).pack(8, method="greedy").batch(2)
    page = Page(loader(packs, tensors=tensors)[0])
    kind = "torch.int64" if tensors == "torch" else "int64"
    assert page.rows[1] == ["input_ids", "2 × 8", kind, "1, 2, 3, 4, 5, 6, 7, 0, …"]
    assert page.boxes == {
        "document": [(0, 0, 3), (1, 0, 2)],
        "next": [(0, 3, 4), (1, 2, 5)],
        "padding": [(0, 7, 1), (1, 7, 1)],
    }
    assert "14 tokens, and 12.5% padding" in page.text


def test_a_padded_batch_is_drawn_with_its_padding_on_its_side():
    assert Page(loader(documents([2, 5]).batch(2))[0]).boxes["padding"] == [(0, 2, 3)]
    assert Page(loader(documents([2, 5]).batch(2, side="left"))[0]).boxes["padding"] == [(0, 0, 3)]


def test_an_array_begins_with_its_first_values():
    batch = loader(ph.from_dict({"x": np.arange(24).reshape(2, 3, 4)}).batch(2))[0]
    assert Page(batch).rows[1][3] == "0, 1, 2, 3, …"


def test_batches_of_other_forms():
    rows = [(torch.ones(2, dtype=torch.bfloat16), n) for n in range(3)]
    page = Page(loader(ph.from_dataset(rows).batch(3), tensors="torch")[0])
    assert [row[:2] for row in page.rows[1:]] == [["0", "3 × 2"], ["1", "3"]]
    assert "a filler" in Page(loader(documents([2]).pack(4).batch(1), rank=1, world_size=2)[0]).text
    batch = loader(documents([2, 3]).pack(8).batch(1))[0]
    del batch["position_ids"]
    assert Page(batch).boxes == {}


def test_stats_an_audit_and_the_padding_picture():
    data = documents([2, 6])
    list(each := loader(data.batch(2)))
    assert ["tokens", "8 (33.33% padding)"] in Page(each.stats()).rows
    found = ph.audit({"train": data, "test": data})
    assert found.findings[0].remedy in Page(found).text
    assert "Best packing" in Page(padding(data)).text


def test_an_error_in_showing_falls_back_to_the_repr(tmp_path, capsys):
    data = ph.read(photos(tmp_path, {"cat": 2}))
    (tmp_path / "cat/0.png").write_bytes(b"damaged")
    batch = loader(numbers(4).batch(2), tensors="torch")[0].to("meta")
    for thing in (data, batch):
        with warnings.catch_warnings(action="error"):
            assert list(DisplayFormatter().format(thing)[0]) == ["text/plain"]
    assert "Traceback" not in "".join(capsys.readouterr())


@pytest.mark.slow
def test_nothing_of_it_is_imported_until_it_is_used():
    code = """
        import sys
        import packhorse as ph
        list(ph.Loader(ph.from_dict({"x": [1]}).batch(1), tensors="numpy"))
        print([name for name in sys.modules if "horse.display" in name or ".showing" in name])
    """
    assert output_of(python(code)) == "[]\n"
