import wave

import numpy as np
import pytest
import soundfile
from helpers import loader, real

import packhorse as ph
from packhorse.media.audio import AudioDecoder


def tone(path, frames, rate=8000, channels=1):
    path.parent.mkdir(exist_ok=True)
    samples = 0.5 * np.sin(2 * np.pi * 440 * np.arange(frames) / rate)
    soundfile.write(path, np.outer(samples, [1, 0][:channels]), rate)
    return samples


def test_sound_is_float32_and_padded_with_a_mask(tmp_path):
    samples = tone(tmp_path / "hum/a.wav", 300)
    tone(tmp_path / "ring/b.FLAC", 200, channels=2)
    data = ph.read(tmp_path)
    batch = loader(data.batch(2))[0]
    assert (data.rate, batch["audio"].dtype, batch["label"].tolist()) == (8000, np.float32, [0, 1])
    assert batch["audio_mask"].sum(1).tolist() == [300, 200]
    np.testing.assert_allclose(batch["audio"][0], samples, atol=1e-4)
    np.testing.assert_allclose(batch["audio"][1, :200], samples[:200] / 2, atol=1e-4)
    assert ph.read(tmp_path, mono=False)[1]["audio"].shape == (200, 2)
    louder = data.map(lambda row: {"audio": row["audio"] * 2})
    assert all("audio_mask" in loader(each.batch(1))[0] for each in (data, louder))


def test_rates_are_checked_or_resampled(tmp_path):
    tone(tmp_path / "a.wav", 800)
    tone(tmp_path / "b.wav", 4411, rate=44100)
    with pytest.raises(ph.DataError, match=r"b\.wav: its rate is 44,100 Hz.*rate=8000"):
        ph.read(tmp_path)
    expected = 0.5 * np.sin(2 * np.pi * 440 * np.arange(1600) / 16000)
    for row in ph.read(tmp_path, rate=16000):
        assert len(row["audio"]) == 1600
        np.testing.assert_allclose(row["audio"][200:-200], expected[200:-200], atol=2e-3)


def test_buckets_are_planned_from_the_headers(tmp_path, monkeypatch):
    for number, frames in enumerate([900, 100, 500, 300]):
        tone(tmp_path / f"{number}.wav", frames)
    (tmp_path / "t.csv").write_text("path,text\n" + "".join(f"{n}.wav,word\n" for n in range(4)))
    data = ph.read(tmp_path / "t.csv").audio("path", rate=12000)
    with monkeypatch.context() as patch:
        patch.setattr(AudioDecoder, "decode", None)
        batches = data.bucket(max_tokens=1500)
        assert len(batches) == 3
    assert [batch.lengths.tolist() for batch in loader(batches)] == [[150, 450], [750], [1350]]
    both = ph.read(tmp_path / "t.csv").tokenize("bytes").audio("path")
    batch = loader(both.bucket(2, lengths="path", max_length=200))[0]
    assert (batch["path_mask"].sum(1).tolist(), batch["input_ids"].shape) == ([100, 200], (2, 5))


def test_a_broken_file_is_named_or_skipped(tmp_path):
    for name in "abc":
        tone(tmp_path / f"{name}.wav", 800)
    (tmp_path / "a.wav").write_bytes(b"no sound")
    (tmp_path / "b.wav").write_bytes((tmp_path / "b.wav").read_bytes()[:500])
    data = ph.read(tmp_path)
    for row, cause in enumerate([r"a\.wav: the sound can't be read", r"b\.wav: .*shorter than"]):
        with pytest.raises(ph.DataError, match=cause):
            data[row]
    assert [batch.rows.tolist() for batch in loader(data.bucket(3), on_error="skip")] == [[2]]


def test_real_digits_equal_what_the_standard_library_reads():
    data = ph.read(real("audio/digits"))
    for batch in loader(data.shuffle().bucket(8)):
        for row, samples, length in zip(batch.rows, batch["audio"], batch.lengths, strict=True):
            with wave.open(data.origin(row)) as file:
                expected = np.frombuffer(file.readframes(10**6), "<i2") / 32768
            np.testing.assert_array_equal(samples[:length], expected)
