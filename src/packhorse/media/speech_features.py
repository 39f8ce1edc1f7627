"""What speech models take in place of samples, and how many labels a clip can have in each."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from packhorse.store.metadata import Speech
from packhorse.util.arrays import Array, Ints
from packhorse.util.hashing import digest_bytes
from packhorse.util.jit import kernel


@dataclass(frozen=True)
class Waveform:
    """The input of wav2vec2 and its kin: the samples, scaled clip by clip if it is ``normalized``.

    ``layers`` has the kernel and the stride of each convolution that makes frames of them.
    """

    speech: Speech
    normalized: bool
    layers: tuple[tuple[int, int], ...]

    @property
    def key(self) -> object:
        """All that decides the values."""
        return "waveform", self.normalized

    def __call__(self, samples: Array) -> Array:
        if not self.normalized:
            return samples
        centred: Array = samples - samples.mean()
        # Sums of short blocks keep their precision in float32, and need no array of squares.
        blocks, rest = np.split(centred, [len(centred) // 1024 * 1024])
        blocks = blocks.reshape(-1, 1024)
        squares = np.einsum("ij,ij->i", blocks, blocks).sum() + np.square(rest).sum()
        centred *= 1 / np.sqrt(squares / len(centred) + 1e-7)
        return centred

    def room(self, samples: Ints) -> Ints:
        """Return how many frames the model makes of clips, which is the most labels that CTC takes."""
        for size, stride in self.layers:
            samples = (samples - size) // stride + 1
        return np.maximum(samples, 0)


@dataclass(frozen=True, eq=False)
class LogMel:
    """Whisper's input: the log-mel spectrogram of a clip that is padded to ``speech.width`` samples.

    The frames of the padding all have one value, so only those of the clip are worked out.
    ``filters`` is mels by frequencies.
    """

    speech: Speech
    filters: Array
    size: int
    hop: int
    positions: int
    """The most labels that the decoder takes."""

    @property
    def key(self) -> object:
        """All that decides the values."""
        return "log-mel", digest_bytes(self.filters), self.size, self.hop, self.speech.width

    @property
    def shape(self) -> tuple[int, int]:
        """The mels and the frames."""
        return len(self.filters), self.speech.width // self.hop

    @cached_property
    def _taper(self) -> Array:
        return np.hanning(self.size + 1)[:-1].astype(np.float32)

    def fill(self, samples: Array, out: Array) -> None:
        """Write the features of a clip into an array of their ``shape``."""
        padded = np.pad(samples, (0, min(self.size, self.speech.width - len(samples))))
        padded = np.pad(padded, self.size // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.size)[:: self.hop]
        # With a norm, NumPy keeps to float32 throughout, which is several times as fast.
        spectra = np.fft.rfft(frames[: out.shape[1]] * self._taper, norm="forward")
        mels = _mel_powers(spectra, self.filters, float(self.size) ** 2)
        np.log10(np.maximum(mels, 1e-10, out=mels), out=mels)
        floor = mels.max() - 8
        out[:, : len(spectra)] = (np.maximum(mels, floor, out=mels) + 4) / 4
        out[:, len(spectra) :] = (max(floor, -10) + 4) / 4

    def room(self, samples: Ints) -> Ints:
        """Return the most labels that each of some clips may have."""
        return np.full(len(samples), self.positions)


@kernel
def _mel_powers(spectra: Array, filters: Array, scale: float) -> Array:
    """Return mels by frames. Nearly all weights are 0, and BLAS would start threads of its own."""
    frames, bins = spectra.shape
    if filters.shape[1] != bins:
        raise ValueError("the mel filters are for another number of frequencies")
    powers = np.empty((bins, frames), np.float32)
    for frame in range(frames):
        for at in range(bins):
            value = spectra[frame, at]
            powers[at, frame] = value.real * value.real + value.imag * value.imag
    mels = np.zeros((len(filters), frames), np.float32)
    for mel in range(len(filters)):
        for at in range(bins):
            weight = np.float32(filters[mel, at] * scale)
            if weight != 0:
                for frame in range(frames):
                    mels[mel, frame] += weight * powers[at, frame]
    return mels
