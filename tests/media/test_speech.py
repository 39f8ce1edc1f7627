import json
import pickle
import warnings

import numpy as np
import pytest
import soundfile
from helpers import hub, loader, rows_in, write_jsonl

import packhorse as ph

RATE = 16_000
TEXTS = ["HELLO THERE", "IT'S ALL  GOOD ", "A", " TO BE OR NOT", "SEE <unk> YOU"]
SECONDS = [1.31, 0.72, 0.33, 2.04, 0.95]


def noise(seconds, seed=0, rate=RATE):
    samples = np.random.default_rng(seed).normal(0.02, 0.1, round(seconds * rate))
    return (samples * np.linspace(0, 1, len(samples))).astype(np.float32)


def manifest(folder, seconds=SECONDS, texts=TEXTS, stated=None, **more):
    """Returns the decoded rows of a manifest, and the samples that its files were made of."""
    clips, rows = [noise(each, n) for n, each in enumerate(seconds)], []
    for n, clip in enumerate(clips):
        soundfile.write(folder / f"{n}.wav", clip, RATE, "FLOAT")
        row = {
            "audio": f"{n}.wav",
            "duration": (stated or seconds)[n],
            "text": texts[n % len(texts)],
        }
        rows.append(row | {name: values[n] for name, values in more.items()})
    return ph.read(write_jsonl(folder / "m.jsonl", rows)).audio(rate=RATE), clips


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def ctc(transformers, tmp_path):
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ"]
    (tmp_path / "vocab.json").write_text(json.dumps({t: n for n, t in enumerate(tokens)}))
    return transformers.Wav2Vec2Processor(
        transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True),
        transformers.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json"),
    )


@pytest.fixture(scope="module")
def whisper(transformers):
    return transformers.AutoProcessor.from_pretrained(hub("openai/whisper-tiny"))


def padded_labels(tokenizer, texts):
    found = tokenizer.pad([tokenizer(text) for text in texts], return_tensors="np")
    return np.where(found["attention_mask"], found["input_ids"], -100)


@pytest.mark.slow
class TestWav2Vec2:
    @pytest.mark.parametrize(("mask", "normalize"), [(True, True), (False, True), (True, False)])
    @pytest.mark.parametrize("multiple", [None, 320])
    def test_batches_equal_the_processors(self, tmp_path, ctc, mask, normalize, multiple):
        extractor = ctc.feature_extractor
        extractor.return_attention_mask, extractor.do_normalize = mask, normalize
        data, clips = manifest(tmp_path)
        batch = loader(data.speech(ctc).batch(5, pad_to=multiple))[0]
        each = [{"input_values": ctc(c, sampling_rate=RATE).input_values[0]} for c in clips]
        expected = dict(extractor.pad(each, pad_to_multiple_of=multiple, return_tensors="np"))
        expected["labels"] = padded_labels(ctc.tokenizer, TEXTS)
        assert batch.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(batch[name], values, atol=1e-5)

    def test_any_spacing_is_spelled_as_the_tokenizer_does(self, tmp_path, ctc):
        rng = np.random.default_rng(0)
        texts = ["A" + "".join(rng.choice([*"AB  |'", "<unk>"], 6)) for _ in range(60)]
        texts += [" A", "  A", "A  ", "|A|"]
        data, _ = manifest(tmp_path, [0.51] * len(texts), texts)
        found = [row["labels"].tolist() for row in data.speech(ctc)]
        assert found == ctc.tokenizer(texts).input_ids

    def test_a_model_takes_the_batches(self, tmp_path, ctc, transformers):
        pytest.importorskip("torch")
        config = transformers.Wav2Vec2Config(
            hidden_size=16,
            num_hidden_layers=1,
            num_attention_heads=1,
            intermediate_size=8,
            conv_dim=[4] * 7,
        )
        model = transformers.Wav2Vec2ForCTC(config).eval()
        batches = manifest(tmp_path)[0].speech(ctc).shuffle(seed=0).bucket(max_seconds=3)
        losses = [model(**batch).loss.item() for batch in ph.Loader(batches)]
        assert len(losses) > 1
        assert np.isfinite(losses).all()

    def test_letters_outside_the_vocabulary_are_refused_or_counted(self, tmp_path, ctc):
        data, _ = manifest(tmp_path, [1.01] * 3, ["one", "café, too", "six"])
        with pytest.raises(ph.DataError, match='line 1: .*lacks "o".*case="upper"'):
            data.speech(ctc)
        with pytest.raises(ph.DataError, match='line 2: .*lacks "É", ",".*unknown="remove"'):
            data.speech(ctc, case="upper")
        for unknown, middle in [("remove", ["CAF TOO"]), ("unk", ["CAFÉ, TOO"]), ("drop", [])]:
            with pytest.warns(ph.PackhorseWarning, match='of 3 rows, 1 .*"É" 1, "," 1'):
                made = data.speech(ctc, case="upper", unknown=unknown)
            expected = ctc.tokenizer(["ONE", *middle, "SIX"]).input_ids
            assert [row["labels"].tolist() for row in made] == expected

    def test_a_stream_and_a_map_are_checked_as_they_are_read(self, tmp_path, ctc):
        data, _ = manifest(tmp_path, [1.01] * 2, ["ONE", "2"])
        stream = ph.stream(tmp_path / "m.jsonl").audio(rate=RATE)
        for rows in (stream, data.map(dict)):
            with pytest.raises(ph.DataError, match='line 2: .*lacks "2"'):
                list(loader(rows.speech(ctc).batch(2)))

    def test_a_transcript_is_refused_just_where_ctc_has_no_path(self, tmp_path, ctc):
        torch = pytest.importorskip("torch")
        texts = ["ABCDE", "ABCDEF", "ABBD", "ABBDE", "AAA", "AAAA"]
        data, _ = manifest(tmp_path, [0.105] * 6, texts)  # Five frames.
        scores = torch.zeros(5, 32).log_softmax(1)
        labels = [torch.tensor(ids) for ids in ctc.tokenizer(texts).input_ids]
        losses = [torch.nn.functional.ctc_loss(scores, x, (5,), (len(x),)) for x in labels]
        with pytest.raises(ph.DataError, match='line 2: .*5 frames.*needs 6.*overflow="drop"'):
            data.speech(ctc)
        with pytest.warns(ph.PackhorseWarning, match="3 don't fit"):
            kept = data.speech(ctc, overflow="drop")
        assert list(kept["text"]) == [t for t, x in zip(texts, losses, strict=True) if x.isfinite()]

    def test_batches_are_the_same_by_every_route(self, tmp_path, ctc):
        data, _ = manifest(tmp_path)
        made = data.speech(ctc)
        ctc.save_pretrained(tmp_path / "model")
        made.save(tmp_path / "store")
        expected = loader(made.bucket(max_seconds=11))[0]
        for other in (
            data.speech(tmp_path / "model"),
            data.cache().speech(ctc),
            made.cache(),
            made.map(dict),
            ph.read(tmp_path / "store"),
            pickle.loads(pickle.dumps(made)),
            ph.stream(tmp_path / "m.jsonl").audio(rate=RATE).speech(ctc),
        ):
            (batch,) = loader(other.bucket(max_seconds=11))
            assert batch.keys() == expected.keys()
            assert all(np.array_equal(batch[name], expected[name]) for name in batch)

    def test_a_mixture_gives_the_models_batches(self, tmp_path, ctc):
        data, _ = manifest(tmp_path)
        mixture = ph.mix({"a": data.speech(ctc), "b": data.take(2).speech(ctc)}, {"a": 1, "b": 1})
        batch = next(iter(loader(mixture.bucket(max_seconds=5))))
        assert list(batch) == ["input_values", "attention_mask", "labels"]
        with pytest.raises(ph.PipelineError, match="for one model"):
            ph.mix({"a": data.speech(ctc), "b": data}, {"a": 1, "b": 1})

    def test_an_audit_and_a_report_go_by_the_sound(self, tmp_path, ctc):
        made = manifest(tmp_path, texts=["YES"])[0].speech(ctc)
        splits = {"train": made.select([0, 1, 2]), "test": made.select([2, 3, 4])}
        assert len(ph.audit(splits).leaks) == 1
        ph.report(made, tmp_path / "report.html")
        assert "YES" in (tmp_path / "report.html").read_text()

    def test_a_short_file_is_refused_behind_the_model_too(self, tmp_path, ctc):
        data, _ = manifest(tmp_path, [0.51] * 40, ["A"], stated=[0.51, 0.93] + [0.51] * 38)
        with pytest.raises(ph.DataError, match="line 2: .*about 0.9 seconds"):
            list(loader(data.speech(ctc).bucket(max_seconds=5)))

    def test_what_would_spoil_the_inputs_is_refused(self, tmp_path, ctc):
        data, _ = manifest(tmp_path)
        table = ph.read(tmp_path / "m.jsonl")
        for attempt, message in [
            (lambda: data.speech(ctc).batch(2, max_length=8000), "not its transcript"),
            (lambda: table.audio(rate=8000).speech(ctc), "Pass rate=16000"),
            (lambda: table.speech(ctc), r"\.audio\(column\)"),
            (lambda: data.speech(ctc, text="sentence"), "text=None"),
            (lambda: data.speech(ctc, language="en"), "for Whisper's labels"),
            (lambda: data.audio_windows(1, keep="text").speech(ctc), "not that of a part"),
            (lambda: table.audio(mono=False).speech(ctc)[0], "one channel"),
        ]:
            with pytest.raises(ph.PackhorseError, match=message):
                attempt()

    def test_a_transcript_that_is_missing_or_empty_is_told(self, tmp_path, ctc):
        data, _ = manifest(tmp_path, [0.51] * 3, ["A", None, ""])
        with pytest.raises(ph.DataError, match=r'line 2, .*\.drop_missing\("text"\)'):
            data.speech(ctc)
        assert len(data.drop_missing("text").speech(ctc)) == 1
        with pytest.warns(ph.PackhorseWarning, match="1 have an empty transcript"):
            assert len(data.select([0, 2]).speech(ctc)) == 2


@pytest.mark.slow
class TestWhisper:
    @pytest.mark.parametrize("mels", [80, 128])
    def test_features_equal_the_extractors(self, tmp_path, transformers, mels):
        extractor = transformers.WhisperFeatureExtractor(mels, return_attention_mask=True)
        data, clips = manifest(tmp_path, [0.001, 1.31, 29.99, 30.0])
        clips.append(np.zeros(900, np.float32))
        soundfile.write(tmp_path / "silence.wav", clips[-1], RATE)
        data = ph.from_dict({"audio": sorted(map(str, tmp_path.glob("*.wav")))}).audio()
        batch = loader(data.speech(extractor, text=None).batch(5))[0]
        expected = extractor(clips, sampling_rate=RATE, return_attention_mask=True)
        assert batch.keys() == expected.keys()
        assert batch["input_features"].dtype == np.float32
        np.testing.assert_allclose(batch["input_features"], expected.input_features, atol=1e-4)
        assert np.array_equal(batch["attention_mask"], expected.attention_mask)

    def test_labels_are_the_tokenizers_after_the_start_token(self, tmp_path, whisper, transformers):
        texts = ["Hello, there.", " Ça va ?", "你好", "a  b\n"]
        data, _ = manifest(tmp_path, [0.51] * 4, texts, language=["en", "French", "zh", "en"])
        own = transformers.AutoTokenizer.from_pretrained("openai/whisper-tiny")
        own.set_prefix_tokens("fr", "translate")
        batch = loader(data.speech(whisper, language="fr", task="translate").batch(4))[0]
        assert list(batch) == ["input_features", "labels"]
        assert np.array_equal(batch["labels"], padded_labels(own, texts)[:, 1:])
        for row in data.speech("openai/whisper-tiny", language_column="language"):
            own.set_prefix_tokens(row["language"], "transcribe")
            assert row["labels"].tolist() == own(row["text"]).input_ids[1:]
        assert whisper.tokenizer.language is None

    def test_a_model_takes_the_batches(self, tmp_path, whisper, transformers):
        pytest.importorskip("torch")
        sizes = {
            f"{side}_{name}": 1
            for side in ("encoder", "decoder")
            for name in ("layers", "attention_heads", "ffn_dim")
        }
        model = transformers.WhisperForConditionalGeneration(
            transformers.WhisperConfig(d_model=4, **sizes)
        )
        data, _ = manifest(tmp_path, texts=["Yes.", "Not at all."])
        batches = list(ph.Loader(data.speech(whisper, language="en").bucket(max_seconds=95)))
        assert sorted(len(batch["labels"]) for batch in batches) == [2, 3]
        assert all(model(**batch).loss.isfinite() for batch in batches)

    @pytest.mark.parametrize("stated", [30.01, 30.0, 29.95])
    def test_sound_past_thirty_seconds_is_never_cut(self, tmp_path, whisper, stated):
        data, _ = manifest(tmp_path, [1.01, 30.01], stated=[1.01, stated])
        with pytest.raises(ph.DataError, match="line 2: it lasts 30.01 seconds"):
            data.speech(whisper, language="en")
        with pytest.raises(ph.DataError, match="line 2: it lasts 30.01 seconds"):
            data.map(dict).speech(whisper, language="en")[1]
        with pytest.warns(ph.PackhorseWarning, match="1 don't fit .*line 2"):
            assert len(data.speech(whisper, language="en", overflow="drop")) == 1
        assert len(data.audio_windows(30).speech(whisper, text=None)) == 3

    def test_labels_that_would_be_wrong_are_refused(self, tmp_path, whisper):
        texts = [" a" * 444, " a" * 445, "<|en|>Hi"]
        data, _ = manifest(tmp_path, [0.51] * 3, texts)
        assert len(data.take(1).speech(whisper, language="en")[0]["labels"]) == 448
        for rows, options, message in [
            ([1], {"language": "en"}, "449 labels"),
            ([2], {"language": "en"}, "special tokens"),
            ([0], {}, 'language="en"'),
            ([0], {"language": "elvish"}, 'no language "elvish"'),
        ]:
            with pytest.raises(ph.PackhorseError, match=message):
                data.select(rows).speech(whisper, **options)


class TestSeconds:
    def test_batches_fit_and_few_files_are_opened_to_plan_them(self, tmp_path, monkeypatch):
        seconds = (np.random.default_rng(0).integers(800, 8000, 100) / RATE).tolist()
        data, clips = manifest(tmp_path, seconds, stated=[round(each, 2) for each in seconds])
        opened, start = [], soundfile.SoundFile.__init__
        monkeypatch.setattr(
            soundfile.SoundFile, "__init__", lambda *given: opened.append(1) or start(*given)
        )
        planned = loader(data.shuffle(seed=0).bucket(max_seconds=3))
        assert len(planned) > 9
        assert 0 < len(opened) <= 32
        batches = list(planned)
        assert sorted(np.concatenate(rows_in(batches))) == list(range(100))
        assert 0.9 * 3 * RATE < max(batch["audio"].size for batch in batches) <= 3 * RATE
        for batch in batches:
            for row, found, mask in zip(
                batch.rows, batch["audio"], batch["audio_mask"], strict=True
            ):
                assert np.array_equal(found[mask.astype(bool)], clips[row])

    @pytest.mark.parametrize("unit", [1000, 1000.5, RATE])
    def test_a_smaller_unit_is_told_and_the_headers_are_used(self, tmp_path, unit):
        data, _ = manifest(tmp_path, stated=[round(each * unit, 1) for each in SECONDS])
        with pytest.warns(ph.PackhorseWarning, match="line 1: .*lasts 1.31"):
            batches = data.bucket(max_seconds=3)
        assert rows_in(loader(batches)) == [[2, 1, 4], [0], [3]]
        unstated = ph.read(tmp_path / "m.jsonl").audio(duration=None).bucket(max_seconds=3)
        assert rows_in(loader(unstated)) == [[2, 1, 4], [0], [3]]

    def test_a_larger_unit_is_refused(self, tmp_path):
        data, _ = manifest(tmp_path, stated=[each / 60 for each in SECONDS])
        with pytest.raises(ph.DataError, match='"duration" is 0.0.*its file lasts'):
            list(loader(data.bucket(max_seconds=3)))

    @pytest.mark.parametrize("wrong", [0.21, 0.93])
    def test_one_wrong_duration_is_refused_when_its_row_is_read(self, tmp_path, wrong):
        data, _ = manifest(tmp_path, [0.51] * 40, stated=[0.51, wrong] + [0.51] * 38)
        batches = data.bucket(max_seconds=5)
        with pytest.raises(ph.DataError, match="line 2.* lasts 0.51"):
            list(loader(batches))
        with warnings.catch_warnings(action="ignore"):
            assert sum(len(batch["audio"]) for batch in loader(batches, on_error="skip")) == 39

    def test_what_can_not_be_counted_is_refused(self, tmp_path):
        data, _ = manifest(tmp_path)
        for attempt, message in [
            (lambda: data.bucket(max_seconds=2), "line 4: .*2.04 seconds"),
            (lambda: data.bucket(max_seconds=0), "above 0"),
            (lambda: data.bucket(max_seconds=9, max_tokens=9), "leave out max_tokens="),
            (lambda: ph.read(tmp_path / "m.jsonl").bucket(max_seconds=9), "column of sound"),
        ]:
            with pytest.raises(ph.PackhorseError, match=message):
                attempt()


class TestWindows:
    @pytest.mark.parametrize(
        ("name", "rate"),
        [("a.wav", 16000), ("a.flac", 44100), ("a.wav", 8000), ("a.mp3", 22050), ("a.ogg", 48000)],
    )
    def test_a_window_equals_that_part_of_the_whole(self, tmp_path, name, rate):
        soundfile.write(tmp_path / name, noise(3.3, rate=rate), rate)
        data = ph.read(tmp_path, rate=RATE)
        whole, windows = data[0]["audio"], list(data.audio_windows(1, overlap=0.25))
        assert [row["start"] for row in windows] == [0, 0.75, 1.5, 2.25, 3]
        for row in windows:
            expected = whole[round(row["start"] * RATE) :][:RATE]
            np.testing.assert_allclose(row["audio"], expected, atol=1e-5)

    def test_only_the_window_is_decoded(self, tmp_path, monkeypatch):
        data, _ = manifest(tmp_path, [9.5])
        sizes, read = [], soundfile.SoundFile.read
        monkeypatch.setattr(
            soundfile.SoundFile, "read", lambda self, n, **k: sizes.append(n) or read(self, n, **k)
        )
        monkeypatch.setenv("PACKHORSE_MAX_AUDIO_SAMPLES", "20000")  # Less than the recording.
        batches = loader(data.audio_windows(1).bucket(max_seconds=2))
        assert (len(batches), sizes) == (5, [])
        list(batches)
        assert set(sizes) == {8000, 16000}

    def test_the_tail_is_kept_shifted_or_dropped(self, tmp_path):
        data, _ = manifest(tmp_path, [2.5, 0.5])

        def cut(tail):
            rows = data.audio_windows(1, tail=tail)
            return [(row["recording"][0], row["start"], len(row["audio"]) / RATE) for row in rows]

        assert cut("keep") == [("0", 0, 1), ("0", 1, 1), ("0", 2, 0.5), ("1", 0, 0.5)]
        assert cut("shift") == [("0", 0, 1), ("0", 1, 1), ("0", 1.5, 1), ("1", 0, 0.5)]
        with pytest.warns(ph.PackhorseWarning, match="1 recording too short"):
            assert cut("drop") == [("0", 0, 1), ("0", 1, 1)]

    def test_a_segments_windows_start_where_they_do_in_the_file(self, tmp_path):
        data, (clip,) = manifest(tmp_path, [4], stated=[1.5], offset=[2], speaker=["a"])
        first, last = data.audio_windows(1, keep="speaker")
        assert list(last) == ["audio", "recording", "start", "speaker"]
        assert (first["start"], last["start"], last["speaker"]) == (2, 3, "a")
        assert np.array_equal(last["audio"], clip[48000:56000])

    def test_splits_keep_a_recording_together(self, tmp_path):
        windows = manifest(tmp_path, [0.5] * 8)[0].audio_windows(0.1)
        train, test = windows.split({"train": 0.5, "test": 0.5}).values()
        assert len(train) + len(test) == 40
        assert len(test) > 0
        assert not set(train["recording"]) & set(test["recording"])
        windows.take(12)
        with pytest.raises(ph.PipelineError, match="share recordings"):
            windows.skip(12)

    def test_a_shuffled_run_resumes_and_a_cache_has_the_same_rows(self, tmp_path):
        data = manifest(tmp_path)[0]
        batches = data.audio_windows(0.5).shuffle(seed=0).batch(2)
        first, second = loader(batches), loader(batches)
        list(first.take(2))
        second.load_state_dict(first.state_dict())
        assert rows_in(second) == rows_in(loader(batches))[2:]
        for seconds in (0.5, 0.4):
            windows = data.audio_windows(seconds)
            for ours, cached in zip(windows, windows.cache(), strict=True):
                assert np.array_equal(ours["audio"], cached["audio"])

    def test_what_can_not_be_cut_is_refused(self, tmp_path):
        data, _ = manifest(tmp_path)
        with pytest.raises(ph.PipelineError, match="straight after"):
            data.map(dict).audio_windows(1)
        with pytest.raises(ph.PipelineError, match="overlap must be less"):
            data.audio_windows(1, overlap=1)
        (tmp_path / "1.wav").write_bytes(b"no sound")
        with pytest.raises(ph.DataError, match="line 2.*can't be planned"):
            data.audio_windows(1)
