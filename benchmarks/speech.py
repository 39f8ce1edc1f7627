"""A manifest of sound to batches for wav2vec2 and Whisper, against Lhotse."""

import json
import warnings
from functools import partial

import lhotse
import numpy as np
import soundfile
import torch
import transformers
from lhotse.dataset import DynamicBucketingSampler
from lhotse.dataset.collation import collate_vectors
from lhotse.features.whisper_fbank import log_mel_spectrogram

import packhorse as ph
from benchmarks.harness import Contender, bar, race

RATE, CLIPS, EPOCHS, SECONDS, WHISPER_ROWS = 16_000, 240, 2, 200, 16
SENTENCE = "THE FERRY LEFT AT NOON AND WE ALL WATCHED IT GO OUT PAST A GREY HARBOUR WALL"


def write_manifest(folder, ending):
    """Clips of 2 to 15 seconds with three words a second. Returns the manifest, and Lhotse's cuts."""
    rng, rows, cuts = np.random.default_rng(0), [], []
    time = np.arange(16 * RATE) / RATE
    sound = 0.2 * np.sin(900 * time) * np.sin(9 * time) + rng.normal(0, 0.01, len(time))
    for n, samples in enumerate(rng.integers(2 * RATE, 15 * RATE, CLIPS).tolist()):
        soundfile.write(path := folder / f"{n}.{ending}", sound[n : n + samples], RATE)
        text = " ".join(rng.choice(SENTENCE.split(), 3 * samples // RATE))
        rows.append({"audio": path.name, "duration": samples / RATE, "text": text})
        cuts.append(cut := lhotse.Recording.from_file(path).to_cut())
        cut.supervisions = [lhotse.SupervisionSegment(cut.id, str(n), 0, cut.duration, text=text)]
    (manifest := folder / f"{ending}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return manifest, lhotse.CutSet.from_cuts(cuts)


class Samples:
    """The least that a Lhotse dataset can do. It leaves the sound unscaled, and makes no labels."""

    def __getitem__(self, cuts):
        clips = [torch.from_numpy(cut.load_audio()[0]) for cut in cuts]
        return self.collate(clips), [cut.supervisions[0].text for cut in cuts]

    def collate(self, clips):
        return collate_vectors(clips, padding_value=0)


class LogMels(Samples):
    """Lhotse's features of each clip, padded afterwards, which is faster than padding the sound."""

    def __init__(self, extractor):
        self.filters = torch.from_numpy(extractor.mel_filters.T).float().contiguous()
        self.window = torch.hann_window(400)

    def collate(self, clips):
        batch = torch.zeros(len(clips), 80, 3000)
        for row, clip in zip(batch, clips, strict=True):
            mels = log_mel_spectrogram(clip, filters=self.filters, window=self.window)
            row[:, : len(mels)] = mels.T
        return batch


def theirs(cuts, dataset, limit, workers):
    sampler = DynamicBucketingSampler(cuts, shuffle=True, num_buckets=5, **limit)
    loader = torch.utils.data.DataLoader(
        dataset, None, sampler=sampler, num_workers=workers, persistent_workers=workers > 0
    )
    rows = 0
    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        rows += sum(len(inputs) for inputs, _ in loader)
    return rows


def ours(manifest, processor, limit, **options):
    clips = ph.read(manifest).audio(rate=RATE).speech(processor, **options)
    with ph.Loader(clips.shuffle(seed=0).bucket(**limit)) as loader:
        return sum(len(batch["labels"]) for _ in range(EPOCHS) for batch in loader)


def run(options):
    warnings.filterwarnings(
        "ignore", "You are using DynamicBucketingSampler"
    )  # Its cuts are in memory.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Lhotse's small transforms are slower on several.
    (folder := options.folder / "speech").mkdir()
    files = {ending: write_manifest(folder, ending) for ending in ("wav", "flac")}
    ctc, whisper = map(
        transformers.AutoProcessor.from_pretrained,
        ("facebook/wav2vec2-base-960h", "openai/whisper-tiny"),
    )
    for model, ending in (("wav2vec2", "wav"), ("wav2vec2", "flac"), ("Whisper", "flac")):
        manifest, cuts = files[ending]
        if model == "Whisper":
            own = partial(ours, manifest, whisper, {"size": WHISPER_ROWS}, language="en")
            dataset, limit = LogMels(whisper.feature_extractor), {"max_cuts": WHISPER_ROWS}
        else:
            own = partial(ours, manifest, ctc, {"max_seconds": SECONDS})
            dataset, limit = Samples(), {"max_duration": SECONDS}
        peers = [
            Contender("Lhotse", partial(theirs, cuts, dataset, limit, n), f"{n} workers")
            for n in (0, 2)
        ]
        contenders = [Contender("Packhorse", own), *peers]
        title = f"{model}: {EPOCHS} epochs of {CLIPS} clips in {ending.upper()}"
        rates = race(title, "clips", contenders, options.rounds)
        bar("against Lhotse", rates["Packhorse"] / rates["Lhotse"], least=1)
    torch.set_num_threads(threads)
