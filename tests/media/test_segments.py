import io
import itertools
import json

import numpy as np
import pytest
import soundfile
from helpers import loader

import packhorse as ph

RATE = 16_000


def sweep(seconds, rate=RATE):
    """A rising tone with bursts of noise, so that no stretch is like another and bit rates vary."""
    time = np.arange(int(seconds * rate)) / rate
    noise = np.random.default_rng(0).normal(size=len(time)) * (time % 1 < 0.3)
    return 0.3 * np.sin(2 * np.pi * (200 * time + 20 * time**2)) + 0.15 * noise


def encoded(samples, format, rate=RATE, **options):
    soundfile.write(out := io.BytesIO(), samples, rate, format=format, **options)
    return out.getvalue()


def whole(contents):
    return soundfile.read(io.BytesIO(contents), dtype="float32")[0]


def decoded(contents):
    return ph.from_dict({"audio": [contents]}).audio()[0]["audio"]


def manifest(folder, rows, name="a.wav", contents=None, column="audio_filepath"):
    (folder / name).write_bytes(contents := contents or encoded(sweep(4), "WAV"))
    (folder / "m.jsonl").write_text("".join(json.dumps({column: name} | r) + "\n" for r in rows))
    return ph.read(folder / "m.jsonl"), whole(contents)


@pytest.mark.parametrize(
    ("format", "subtype"),
    [
        ("WAV", None),
        ("WAV", "GSM610"),
        ("FLAC", None),
        ("OGG", "VORBIS"),
        ("OGG", "OPUS"),
        ("MP3", None),
    ],
)
def test_a_segment_equals_that_part_of_the_whole_recording(tmp_path, format, subtype):
    starts = [0, 0.29, 3.5, 5.1, 6.25, 7.0, 7.7]
    rows = [{"offset": start, "duration": 0.25} for start in starts]
    contents = encoded(sweep(8), format, subtype=subtype)
    table, samples = manifest(tmp_path, rows, "a.snd", contents)
    for start, row in zip(starts, table.audio("audio_filepath"), strict=True):
        expected = samples[round(start * RATE) :][:4000]
        np.testing.assert_allclose(row["audio_filepath"], expected, atol=1e-5)


def test_only_the_segment_is_decoded_and_planned_for(tmp_path, monkeypatch):
    rows = [{"offset": 1, "duration": 0.5}, {"offset": 3.0}, {"duration": 0.25}]
    table, samples = manifest(tmp_path, rows)
    data, sizes, read = table.audio("audio_filepath"), [], soundfile.SoundFile.read
    monkeypatch.setattr(
        soundfile.SoundFile, "read", lambda self, n, **k: sizes.append(n) or read(self, n, **k)
    )
    assert (len(data["duration"]), sizes) == (3, [])
    batch = loader(data.select_columns("audio_filepath").bucket(3))[0]
    assert sorted(batch.lengths) == sorted(set(sizes)) == [4000, 8000, 16000]
    for each in (
        data,
        data.cache(),
        ph.stream(tmp_path / "m.jsonl").audio("audio_filepath", rate=RATE),
    ):
        assert np.array_equal(list(each)[1]["audio_filepath"], samples[48000:])
    assert len(table.audio("audio_filepath", rate=8000)[0]["audio_filepath"]) == 4000
    assert len(table.audio("audio_filepath", offset=None).cache()[0]["audio_filepath"]) == 64000


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"offset": 500, "duration": 250}, "from 500 to 750 seconds, and its file lasts 4"),
        ({"offset": 3.5, "duration": 0.75}, "from 3.5 to 4.25 seconds"),
        ({"offset": -1}, '"offset" must be some seconds, found -1'),
        ({"offset": "0:01"}, '"offset" must be some seconds'),
    ],
)
def test_times_that_are_no_seconds_of_the_file_are_refused(tmp_path, row, message):
    table, _ = manifest(tmp_path, [row])
    with pytest.raises(ph.DataError, match=f"line 1, .*{message}.*offset=None"):
        table.audio("audio_filepath")[0]
    assert len(table.audio("audio_filepath", offset=None)[0]["audio_filepath"]) == 64000


@pytest.mark.parametrize("name", ["audio", "audio_filepath"])
def test_a_duration_alone_cuts_only_where_it_is_asked_to(tmp_path, name):
    rows = [{"duration": each} for each in (3.96, 4000, 1.5)]
    table, _ = manifest(tmp_path, rows, column=name)
    assert [len(table.audio(name)[n][name]) for n in (0, 1)] == [64000] * 2
    with pytest.raises(ph.DataError, match='line 3, .*lasts 4 seconds.*duration="duration"'):
        table.audio(name)[2]
    assert len(table.audio(name, duration="duration")[2][name]) == 24000


@pytest.mark.parametrize(
    ("start", "end"), [("start", "end"), ("begin_time", "endTime"), ("onset", "offset")]
)
def test_other_names_for_the_times_are_asked_about_if_rows_share_a_file(tmp_path, start, end):
    rows = [{start: 0, end: 1}, {start: 1.5, end: 2}]
    table, samples = manifest(tmp_path, rows, column="audio")
    assert len(table.take(1).audio()[0]["audio"]) == 64000
    with pytest.raises(ph.DataError, match=f'line 2: .*offset="{start}", end="{end}"'):
        table.audio()
    assert np.array_equal(table.audio(offset=start, end=end)[1]["audio"], samples[24000:32000])


def test_the_columns_of_times_are_found_in_any_case_of_letters(tmp_path):
    table, samples = manifest(tmp_path, [{"Offset": 1, "DURATION": 0.5}], column="audio")
    assert np.array_equal(table.audio()[0]["audio"], samples[16000:24000])


def without_xing(contents):
    second = next(at for at in itertools.count(100) if contents[at : at + 2] == contents[:2])
    assert b"Xing" in contents[:second]
    return contents[second:]


@pytest.mark.parametrize("rate", [8000, 22050, 44100])
@pytest.mark.parametrize("loud_first", [True, False])
@pytest.mark.parametrize("tagged", [False, True])
def test_an_mp3_of_variable_rate_with_no_xing_frame_is_read_whole(rate, loud_first, tagged):
    samples = sweep(3, rate) * ((np.arange(3 * rate) < rate // 4) == loud_first)
    contents = encoded(samples, "MP3", rate, bitrate_mode="VARIABLE", compression_level=0.2)
    bare = without_xing(contents)
    if tagged:
        bare = b"ID3\3\0\0\0\0\1\0" + bytes(128) + bare + b"TAG" + b"\xff\xfb\x90" + bytes(122)
    data = ph.from_dict({"audio": [bare]}).audio()
    found = data[0]["audio"]
    # The Xing frame is also what says that the first 1,105 samples are the codec's delay.
    np.testing.assert_allclose(found[1105:][: 3 * rate], whole(contents), atol=1e-5)
    assert loader(data.bucket(1))[0].lengths.tolist() == [len(found)]
    part = ph.from_dict({"audio": [bare], "offset": [2.5]}).audio()[0]["audio"]
    np.testing.assert_allclose(part, found[round(2.5 * rate) :], atol=1e-5)


def test_files_that_were_joined_are_read_whole_or_refused():
    mp3 = encoded(sweep(2), "MP3")
    assert 64000 <= len(decoded(mp3 + mp3)) < 70000
    with pytest.raises(ph.DataError, match="rate or its channels change"):
        decoded(mp3 + encoded(sweep(2), "MP3", 44100))
    with pytest.raises(ph.DataError, match="several Ogg streams"):
        decoded(encoded(sweep(0.1), "OGG") + encoded(sweep(0.1), "OGG"))


@pytest.mark.parametrize("format", ["WAV", "AIFF", "AU", "FLAC", "MP3"])
def test_a_file_that_is_cut_short_is_refused(format):
    contents = encoded(sweep(2), format)
    with pytest.raises(ph.DataError, match="the sound can't be read"):
        decoded(contents[: len(contents) // 2])


def test_a_manifest_whose_times_were_left_out_is_refused(tmp_path):
    data, samples = manifest(tmp_path, [{"offset": 1, "duration": 1}])
    name = "audio_filepath"
    for bare in (data.select_columns(name), ph.read(tmp_path / "m.jsonl", columns=name)):
        with pytest.raises(ph.PipelineError, match="have been left out.*offset=None"):
            bare.audio(name)
        assert len(bare.audio(name, offset=None)[0][name]) == len(samples)
