"""What the page says, read as a browser would parse it. test_page.py has it in a real browser."""

import base64
import html
import io
import itertools
import re
import time
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scan_files
from helpers import documents, hub, loader, numbers, photos, real, write_jsonl
from PIL import Image

import packhorse as ph
from packhorse.reporting import parts
from packhorse.reporting.report import report as full_report

SECTIONS = ["data", "lengths", "classes", "padding", "order", "audit", "time", "datasheet"]


def report(data, *arguments, **options):
    return full_report(data, *arguments, **{"loader_seconds": 0, **options})


def section(made, id):
    return re.search(f'<section id="{id}">(.*?)</section>(\n<section id|</main>)', made.html, re.S)[
        1
    ]


def words(markup):
    return html.unescape(re.sub("<[^>]*>", "", markup))


def said(made, id):
    return words(section(made, id))


def cells(markup):
    rows = re.findall("<tr>(.*?)</tr>", markup, re.S)
    lines = [list(map(words, re.findall("<t[dh]>(.*?)</t[dh]>", row, re.S))) for row in rows]
    return {line[0]: line[1:] for line in lines}


def pictures(made):
    found = re.findall(r'src="data:image/\w+;base64,([^"]*)"', made.html)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(each))), int) for each in found]


def marked(made):
    return list(map(words, re.findall("<mark>(.*?)</mark>", section(made, "data"))))[1:]


def topics(size=64):
    texts = [f"Text {n} is about {'this and that, ' * (1 + n % 4)}no more." for n in range(size)]
    return ph.from_dict({"text": texts, "label": ["abcd"[4 * n // size] for n in range(size)]})


class Pairs:
    def __init__(self, size=12, pause=0.0):
        self.size, self.pause, self.reads = size, pause, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        time.sleep(self.pause)
        self.reads += 1
        return np.random.default_rng(index).random((3, 9, 9), np.float32), index % 3


def test_the_page_has_every_section_and_counts_the_classes_of_each_split():
    made = report({"train": topics(), "test": topics().take(20)})
    assert re.findall(r'<section id="(\w+)"', made.html) == SECTIONS
    table = cells(section(made, "classes"))
    assert table["a"] == ["16 (25.0%)", "16 (80.0%)"]
    assert table["d"] == ["16 (25.0%)", "none"]
    assert [cells(section(made, "data"))[name][0] for name in ("train", "test")] == ["64", "20"]
    (leak,) = made.audit["leaks"]
    for each in (leak.message, leak.remedy, leak.examples[0].text):
        assert each in said(made, "audit")


def test_the_histogram_holds_every_row_in_its_own_bin():
    lengths = np.random.default_rng(0).lognormal(4, 1.2, 500).astype(int) + 1
    made = report(documents(lengths), max_length=256)
    bars = re.findall(r'title="([\d,]+) to ([\d,]+): ([\d,]+) row', section(made, "lengths"))
    bars = [[int(each.replace(",", "")) for each in bar] for bar in bars]
    assert sum(size for *_, size in bars) == 500
    assert all(((low <= lengths) & (lengths <= high)).sum() == size for low, high, size in bars)
    assert f"Over 256: {(lengths > 256).sum()} rows" in said(made, "lengths")
    assert "logarithmic" in said(made, "lengths")


def test_text_without_a_tokenizer_is_measured_in_bytes_and_says_so():
    data = ph.from_dict({"text": ["é" * 30, "a" * 10]})
    made = report(data)
    assert "From 10 to 60" in said(made, "lengths")
    assert "each byte counts as a token" in said(made, "padding")
    assert made.padding["longest"].tokens == 70
    assert "each byte counts" not in said(report(data, tokenizer="bytes"), "padding")


def test_the_padding_picture_takes_the_pipelines_own_length_and_size():
    made = report(documents([3, 5, 9, 2] * 9).shuffle(1).pack(16).batch(3), world_size=2)
    assert (made.padding.length, made.padding.batch_size, made.padding.world_size) == (16, 3, 2)
    assert made.padding.code in said(made, "padding")
    assert 'labels="label"' in report(topics()).padding.code


@pytest.mark.parametrize(
    "ending",
    [
        lambda data: data.batch(4),
        lambda data: data.shuffle(3).batch(4),
        lambda data: data.sample(balance="label").batch(4),
        lambda data: data.tokenize("bytes").shuffle(3).bucket(4),
        lambda data: data.tokenize("bytes").shuffle(3).pack(128).batch(2),
        lambda data: data.stream(8).shuffle(3, buffer=4, open_blocks=1).batch(4),
    ],
)
def test_the_mixing_is_that_of_the_batches_which_a_loader_gives(ending):
    batches = ending(topics())
    rows = [batch.rows for batch in loader(batches)]
    if isinstance(batches, ph.Stream):
        found = [len(set(batch["label"])) for batch in loader(batches)]
    else:
        found = [len(set(each // 16)) for each in rows]
    table = cells(section(report(batches), "order"))
    assert table["classes"][0] == f"{np.mean(found):.1f}"
    assert table["rows"][0] == f"{np.mean(list(map(len, rows))):.1f}"


def test_sorted_rows_are_drawn_as_a_line_beside_what_a_shuffle_gives():
    made = report(topics(), batch_size=4)
    given, shuffled = (
        np.array(re.findall(r"M(\d+) (\d+)", path), int).T
        for path in re.findall('<path [^>]*d="([^"]*)"', section(made, "order"))
    )
    assert np.corrcoef(*given)[0, 1] < -0.99  # Upwards is negative.
    assert abs(np.corrcoef(*shuffled)[0, 1]) < 0.4
    real_shuffle = [len(set(batch["label"])) for batch in loader(topics().shuffle(0).batch(4))]
    assert cells(section(made, "order"))["classes"] == ["1.0", f"{np.mean(real_shuffle):.1f}"]
    assert "add .shuffle(seed)" in said(made, "order")


def test_few_open_blocks_are_seen_to_mix_badly(tmp_path):
    for n in range(8):
        pq.write_table(pa.table({"x": np.arange(50) + 50 * n}), tmp_path / f"{n}.parquet")
    data = ph.read(tmp_path, cache=False)
    made = report(data.shuffle(0, open_blocks=1).batch(10))
    given, full = map(float, cells(section(made, "order"))["files"])
    assert given < 1.5
    assert full == pytest.approx(8 * (1 - (7 / 8) ** 10), abs=0.4)
    assert "raise open_blocks=" in said(made, "order")
    assert "With .shuffle()" in said(report(data), "order")


def test_a_random_map_is_shown_as_the_model_gets_it():
    data = ph.from_dict({"text": ["quiet"]})
    made = report(data.map(lambda row, rng: {"text": row["text"].upper()}, random=True))
    assert "QUIET" in said(made, "data")
    assert "one draw of the random map" in said(made, "data")


def test_photos_are_thumbnails_with_the_names_of_their_classes(tmp_path):
    made = report(ph.read(photos(tmp_path, {"cat": 2, "dog": 1})), loader_seconds=0.01)
    assert [each[0, 0].tolist() for each in pictures(made)] == [
        [0, 0, 255],
        [10, 0, 255],
        [0, 0, 255],
    ]
    assert "dog (1)" in said(made, "data")
    assert "a single row" in said(made, "time")  # They are of different widths.


def test_a_cell_has_its_value_as_written_and_a_files_bytes_are_a_picture():
    data = ph.from_dict({"id": [7], "a": [1234567.125], "b": np.float32([0.1]), "c": [None]})
    assert cells(section(report(data), "data"))["7"][:3] == ["1234567.125", "0.1", "missing"]
    Image.new("RGB", (8, 8), (1, 2, 3)).save(file := io.BytesIO(), "png")
    (picture,) = pictures(report(ph.from_dict({"png": [file.getvalue()], "other": [b"abc"]})))
    assert picture[0, 0].tolist() == [1, 2, 3]


def test_a_thumbnail_has_none_of_its_photos_tags(tmp_path):
    Image.new("RGB", (400, 300)).save(tmp_path / "a.jpg", comment="where I live")
    (thumbnail,) = re.findall('jpeg;base64,([^"]*)', report(ph.read(tmp_path)).html)
    assert b"where I live" not in base64.b64decode(thumbnail)


@pytest.mark.parametrize("cut", [lambda s: s, lambda s: s.slices(only_labelled=True)])
def test_a_mask_is_in_colour_where_it_lies_on_the_slice_that_has_it(cut):
    image, mask = scan_files.voxels(shape=(16, 16, 9)), np.zeros((16, 16, 9), np.uint8)
    mask[:4, :4, 1] = 1
    data = ph.volumes([0], load=lambda _: {"image": image, "mask": mask}, labels=["mask"])
    (picture,) = pictures(report(cut(data)))
    coloured = picture[..., 0] != picture[..., 2]
    assert coloured[240:, :80].all()
    assert coloured.sum() == 80 * 80


def test_scans_with_ids_keep_their_paths_to_themselves(tmp_path):
    path = scan_files.nifti(tmp_path / "jane-doe.nii", scan_files.voxels())
    assert "jane-doe" in report(ph.volumes([path])).datasheet
    assert "jane-doe" not in report(ph.volumes([path], ids=["P1"])).html


def test_sound_is_described_and_measured_in_seconds(tmp_path):
    import soundfile

    for n in (1, 2, 6):
        soundfile.write(tmp_path / f"{n}.wav", np.full(2000 * n, 0.5), 8000)
    made = report(ph.read(tmp_path))
    assert "1.50 s at 8,000 Hz" in said(made, "data")
    assert "From 0.25 to 1.50" in said(made, "lengths")


def test_learned_tokens_are_marked_and_ids_are_shown_without_a_tokenizer():
    ids = list("a কb".encode())
    data = ph.from_dict({"input_ids": [ids], "labels": [[-100] * 3 + ids[3:]]})
    assert marked(report(data, tokenizer="bytes")) == ["কb"]
    assert marked(report(data)) == ["166 149 98 "]
    assert "pass tokenizer=" in said(report(data), "data")


def test_examples_of_token_ids_are_decoded():
    made = report(topics().tokenize("bytes"), max_length=70)
    assert "over-limit" in made.audit
    assert topics()[made.audit["over-limit"][0].examples[0].row]["text"] in said(made, "audit")


def test_what_a_vocabulary_loses_is_shown_beside_the_text():
    data = ph.from_dict({"text": ["the cat", "the dog"]})
    assert "the <unk>" in said(report(data, tokenizer=ph.Vocab(["the", "cat"])), "data")


@pytest.mark.slow
def test_real_chats_are_decoded_by_the_tokenizer_that_they_name():
    chats = ph.read(real("chat/gsm8k/test.jsonl")).take(6)
    made = report(chats.chat(hub("HuggingFaceTB/SmolLM2-135M-Instruct")))
    answers = [line for row in chats for line in f"{row['answer']}<|im_end|>".split("\n")]
    assert marked(made)[:3] == answers[:3]
    assert sum(line.endswith("<|im_end|>") for line in marked(made)) == 6


@pytest.mark.slow
def test_a_chats_images_are_shown_and_their_placeholders_counted():
    import chats

    model = chats.processor("llava")
    data = chats.records({"question": "What?", "answer": "A cat.", "image": chats.picture(0)})
    made = report(data.chat(model), tokenizer=model)
    assert [each.shape for each in pictures(made)] == [(213, 320, 3)]
    assert "<image> x 16" in said(made, "data")
    assert marked(made) == ["A cat.<|im_end|>"]


def test_the_time_of_a_slow_map_is_found_within_the_limit():
    def dawdle(row):
        time.sleep(0.002)
        return row

    batches = numbers(8).map(dawdle).batch(4)
    stages = cells(section(report(batches, loader_seconds=0.05), "time"))
    assert int(re.search(r"(\d+)%", stages["dawdle"][0])[1]) > 50
    assert int(stages["batches"][0].split()[0]) < 50


@pytest.mark.parametrize("steps", [0, 3])
def test_a_users_loader_is_not_moved(steps):
    batches = numbers(40).shuffle(0).batch(4)
    own = ph.Loader(batches, tensors="numpy")
    list(own.take(steps))
    state, stats = own.state_dict(), own.stats()
    made = report(batches, loader=own, loader_seconds=0.01)
    assert (own.state_dict(), own.stats()) == (state, stats)
    assert ("This is your loader" if steps else "has not run yet") in said(made, "time")
    rest = [batch.step for batch in own.take(10 - steps)]  # A replay would be warned of.
    assert rest == list(range(steps, 10))


def test_large_data_is_sampled_says_so_and_keeps_its_row_numbers(monkeypatch):
    monkeypatch.setattr(parts, "_ROWS_A_SECOND", 1)
    rows = ph.from_dict({"text": [f"text {n // 128}" for n in range(1024)], "label": [0, 1] * 512})
    data = {"train": rows, "test": rows.skip(512)}
    made = report(data, audit_seconds=16)
    pairs = [(leak.row // 128, leak.earlier_row // 128) for leak in made.audit.leaks]
    assert pairs == [(n // 2, 4 + n // 2) for n in range(8)]
    example = made.audit["leaks"][0].examples[-1]
    earlier = int(re.fullmatch(r"\(see train row (\d+)\)", example.remark)[1])
    assert example.text == data["test"][example.row]["text"] == rows[earlier]["text"]
    copy = made.audit["duplicates"][0].examples[-1]
    assert copy.text == data["test"][int(re.findall(r"\d+", copy.remark)[0])]["text"]
    (long, _) = report(data, audit_seconds=16, tokenizer="bytes", max_length=2).audit["over-limit"]
    assert [each.row // 128 for each in long.examples] == [0, 1, 2]
    assert len(made.audit.splits["train"].classes) == 2
    for id in ("data", "lengths", "padding", "audit", "datasheet"):
        assert "8 of its 1,024 rows" in said(made, id)
    assert len(report(data, audit_seconds=None).audit.leaks) == 512


def test_a_slow_dataset_of_a_billion_rows_is_read_only_in_part(monkeypatch):
    from packhorse.reporting import orders

    monkeypatch.setattr(parts, "_PROBE_SECONDS", 0.02)
    monkeypatch.setattr(orders, "_SECONDS", 0.3)
    slow = Pairs(10**9, 0.0005)
    made = report(ph.from_dataset(slow).shuffle(0).batch(2), audit_seconds=0.1)
    assert slow.reads < 3000
    assert "of its 1,000,000,000 rows" in said(made, "data")


def test_a_row_that_is_a_whole_corpus_is_looked_at_in_windows(monkeypatch):
    monkeypatch.setattr(parts, "_LONGEST", 5000)
    made = report(documents([9000]))
    assert "4 of its 4 windows of 2,048 tokens" in said(made, "data")
    assert cells(section(made, "data"))["data"][0] == "1"


def test_an_endless_stream_is_cut_short_and_a_one_shot_one_is_left_whole():
    made = report(ph.from_generator(lambda: ({"x": n} for n in itertools.count())), sample=50)
    assert cells(section(made, "data"))["data"][0] == "50 or more"
    assert "Only the first" in said(made, "order")
    once = ph.stream({"x": n} for n in range(5))
    with pytest.raises(ph.PipelineError, match=r"would use it up.*stream\.take\(n\)\.cache\(\)"):
        report(once)
    assert report(once.take(5).cache()).audit.splits["data"].rows == 5


def files(folder):
    rows = [{"text": f"Line {n} of a file.", "label": n % 2} for n in range(40)]
    return [write_jsonl(folder / f"{n}.jsonl", rows[n::2]) for n in range(2)]


ANY = {
    "empty": lambda _: topics().take(0),
    "an empty split": lambda _: {"train": topics(), "test": topics().take(0)},
    "empty training": lambda _: {"train": topics().take(0), "test": topics()},
    "one row": lambda _: topics().take(1),
    "empty texts": lambda _: ph.from_dict({"text": ["", None]}),
    "odd values": lambda _: ph.from_dict(
        {"a": [None, 1.5], "b": [b"\xff", b""], "c": [{"k": [1]}, None], "d": [[], [[1], [2, 3]]]}
    ),
    "not finite": lambda _: ph.from_dict({"image": np.full((2, 8, 8), np.nan, np.float32)}),
    "wide": lambda _: ph.from_dict({f"c{n}": [n, 0] for n in range(120)}),
    "many classes": lambda _: ph.from_dict({"x": range(99), "label": list(map(str, range(99)))}),
    "records of chats": lambda _: ph.from_dict({"messages": [[{"role": "user", "content": "Hi"}]]}),
    "windows": lambda _: documents([30, 40]).windows(8).shuffle(0).batch(2),
    "packs": lambda _: documents([3, 40, 5]).pack(8),
    "nothing fits": lambda _: documents([30, 40]).pack(8, overflow="drop").batch(2),
    "nothing but the last": lambda _: numbers(3).batch(8, drop_last=True),
    "buckets": lambda _: documents([3, 4, 9, 1]).shuffle(0).bucket(max_tokens=16),
    "classified": lambda _: topics().tokenize("bytes").shuffle(0).batch(4, labels="label"),
    "sampled": lambda _: topics().sample(balance="label", size=10),
    "batched text": lambda _: topics().shuffle(0).batch(4),
    "own tuples": lambda _: ph.from_dataset(Pairs()).shuffle(0).batch(4),
    "own strings": lambda _: ph.from_dataset(["a b", "c"]),
    "own tokens": lambda _: ph.from_dataset([{"input_ids": [1, 2]}, {"input_ids": [3]}]).pack(4),
    "own collate": lambda _: numbers(9).batch(2, collate=len),
    "stream": lambda at: ph.stream(files(at)),
    "stream of packs": lambda at: (
        ph.stream(files(at)).tokenize("bytes").shuffle(0).pack(32).batch(2)
    ),
    "repeated": lambda _: topics().shuffle(0).repeat(),
    "mixture": lambda _: ph.mix({"a": topics(), "b": topics(8)}, weights={"a": 3, "b": 1}).batch(4),
    "store": lambda at: topics().save(at / "store"),
    "patches": lambda _: scan_files.made([4, 5])[0].patches(2, count=3).shuffle(0).batch(2),
    "whole scans": lambda _: scan_files.made([4, 5])[0].slices().batch(2, whole_scans=True),
    "cached slices": lambda _: scan_files.made([4, 5])[0].slices(context=1).cache(),
}


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [None, 0], ids=["whole", "sampled"])
@pytest.mark.parametrize("name", ANY)
def test_any_pipeline_gives_a_well_formed_page(name, seconds, tmp_path):
    opened = []

    class Nesting(HTMLParser):
        def handle_starttag(self, tag, attributes):
            opened.extend({tag} - {"meta", "link", "img"})

        def handle_endtag(self, tag):
            assert opened.pop() == tag

    made = report(ANY[name](tmp_path), loader_seconds=0.002, audit_seconds=seconds, sample=200)
    Nesting().feed(made.html)
    assert opened == []
    assert re.findall(r'<section id="(\w+)"', made.html) == SECTIONS
    batchless = name in ("empty", "empty training") or name.startswith("nothing")
    assert ("A loader stops with an error" in made.html) == batchless
    assert not re.search(r"\bnan\b", re.sub('base64,[^"]*', "", made.html)) or name == "not finite"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": [1, 2]}, "Begin with ph.read"),
        ({"data": {}}, "Begin with ph.read"),
        ({"data": {1: numbers(2), "1": numbers(2)}}, "a name of its own"),
        ({"data": documents([9]).stream().windows(2)}, "before .windows"),
        ({"data": ph.from_generator(lambda: iter([(1, 2)]))}, "Name the parts"),
        ({"label": "nope"}, "nope"),
        ({"batch_size": 0}, "batch_size"),
        ({"loader_seconds": float("nan")}, "number of seconds"),
        ({"loader": []}, "must be a ph.Loader"),
        ({"tokenizer": "bytes"}, "column of text"),
    ],
)
def test_mistakes_are_refused(options, message):
    with pytest.raises(ph.PackhorseError, match=message):
        report(**{"data": numbers(3), **options})


def test_the_datasheet_has_sources_steps_and_fingerprints_that_follow_the_data(tmp_path):
    def shout(row):
        return {"text": row["text"].upper()}

    def sheet(rows):
        data = ph.read(files(tmp_path)).take(rows).map(shout).shuffle(7).batch(4)
        return report({"train": data}).datasheet

    first = sheet(30)
    steps = re.findall(r"^  \d\. `(.*)`", first, re.M)
    assert steps == [
        *("30 of 40 rows chosen", "mapped by shout", "shuffled with seed 7", "in batches of 4")
    ]
    assert f"`{tmp_path / '1.jsonl'}`" in first
    prints = [re.search("`([0-9a-f]{32})`", each)[1] for each in (first, sheet(30), sheet(31))]
    assert prints[0] == prints[1] != prints[2]
    assert first.count("_Not answered._") == first.partition("for the owner")[2].count("###") > 5
