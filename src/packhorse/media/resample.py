"""The kernel that crops, resizes, flips and converts one image straight into its place in a batch.

It filters as Pillow's bilinear resize does: with a triangle that widens when the image shrinks, across
and then down, in whole numbers. So the pixels are the same on every machine. They are within 1 of
Pillow's, which may round between its two passes in the other order.

Of the libraries' resizers, OpenCV's quick one does not antialias. Those that do take as long to resize
alone as this takes for everything, and leave the flip and the conversion for another pass.
"""

import numpy as np

from packhorse.util.arrays import Array
from packhorse.util.jit import kernel
from packhorse.util.numba_internals import prefetch

_BITS = 22
"""The binary places of a weight. A sum of weighted bytes then fits in 31 bits."""
_HALF = 1 << _BITS - 1
_AHEAD = 4
"""How many rows ahead memory is fetched."""


@kernel
def resample(
    pixels: Array,
    layout: tuple[int, int, int, int, int],
    box: tuple[float, float, float, float],
    flip: bool,
    levels: Array,
    out: Array,
) -> None:
    """Fill ``out``, which is channels by height by width, with the part ``box`` of an image.

    ``pixels`` is flat. ``layout`` has the image's width and height, where its first pixel is, and the
    steps to the next pixel and the next row, which may be negative. A byte ``b`` of channel ``c``
    becomes ``levels[c, b]``. For float32, ``levels[c]`` is the mean and the standard deviation.
    """
    width, height, origin, across, down = layout
    channels, rows, columns = out.shape
    known = levels.shape == (channels, 2 if out.itemsize == 4 else 256)
    if min(width, height, rows, columns) < 1 or channels > 4 or not known:
        raise ValueError("the image is empty, or has other channels than its batch")
    least = origin + min(0, (width - 1) * across) + min(0, (height - 1) * down)
    most = origin + max(0, (width - 1) * across) + max(0, (height - 1) * down)
    if least < 0 or most + channels > len(pixels):
        raise ValueError("the image has fewer bytes than its size needs")

    def filters(
        size: int, start: float, stop: float, count: int, mirrored: bool
    ) -> "tuple[Array, Array]":
        """Return the first pixel that each output is made from, and the weights from there on."""
        begin = np.float64(np.float32(start))
        scale = np.float64(np.float32(stop) - np.float32(start)) / count
        reach = max(scale, 1.0)
        firsts = np.empty(count, np.int64)
        weights = np.zeros((2 * int(np.ceil(reach)) + 1, count), np.int32)
        shares, taps = np.empty(len(weights)), 1
        for at in range(count):
            centre, to = begin + (at + 0.5) * scale, count - 1 - at if mirrored else at
            low = min(max(int(centre - reach + 0.5), 0), size - 1)
            high = min(max(int(centre + reach + 0.5), low + 1), size, low + len(weights))
            total = 0.0
            for tap in range(high - low):
                shares[tap] = max(0.0, 1.0 - abs((tap + low - centre + 0.5) * (1.0 / reach)))
                total += shares[tap]
            firsts[to] = low
            for tap in range(high - low):
                if shares[tap]:
                    weights[tap, to] = int(0.5 + shares[tap] / total * (1 << _BITS))
                    taps = max(taps, tap + 1)
        return firsts, weights[:taps]

    lefts, x_weights = filters(width, box[0], box[2], columns, flip)
    tops, y_weights = filters(height, box[1], box[3], rows, False)
    left, top = int(lefts.min()), int(tops.min())
    span = min(int(lefts.max()) + len(x_weights), width) - left
    depth = min(int(tops.max()) + len(y_weights), height) - top
    starts = (lefts - left).astype(np.uint32)

    # Numba checks a signed index for wrapping, and counts references to a slice. Both are avoided here.
    index = np.uint64
    # A pixel's channels share one word, so that one lookup fetches them all.
    line, taken = np.zeros(span + len(x_weights), np.uint32), np.empty(columns, np.uint32)
    sums = np.empty((channels, columns), np.int32)
    all_sums, narrowed = sums.reshape(-1), np.empty((depth, channels * columns), np.uint8)
    for y in range(depth):
        first = origin + (top + y) * down + left * across
        if channels == 3 and across == 3:
            prefetch(pixels, first + _AHEAD * down, first + _AHEAD * down + 3 * span)
            for x in range(span):
                red = index(first + 3 * x)
                line[x] = pixels[red] | pixels[red + index(1)] << 8 | pixels[red + index(2)] << 16
        else:
            line[:span] = 0
            for channel in range(channels):
                for x in range(span):
                    line[x] |= pixels[index(first + x * across + channel)] << 8 * channel
        all_sums[:] = _HALF
        for tap in range(len(x_weights)):
            for x in range(columns):
                taken[x] = line[starts[x] + index(tap)]
            for channel in range(channels):
                shift = np.uint32(8 * channel)
                for x in range(columns):
                    sums[channel, x] += (np.uint32(taken[x] >> shift) & 255) * x_weights[tap, x]
        for x in range(len(all_sums)):
            narrowed[y, x] = all_sums[x] >> _BITS

    for y in range(rows):
        all_sums[:] = _HALF
        for tap in range(len(y_weights)):
            share, row = y_weights[tap, y], index(tops[y] - top + tap)
            if share:
                for x in range(len(all_sums)):
                    all_sums[x] += narrowed[row, x] * share
        for channel in range(channels):
            ahead = (channel * rows + y + _AHEAD) * columns
            prefetch(out, ahead, ahead + columns)
            if out.itemsize == 4:  # Vector arithmetic is quicker than a lookup for each number.
                mean, std = np.float32(levels[channel, 0]), np.float32(levels[channel, 1])
                for x in range(columns):
                    byte = np.float32(np.int32(sums[channel, x] >> _BITS))
                    out[channel, y, x] = np.divide(np.divide(byte, np.float32(255)) - mean, std)
            else:
                for x in range(columns):
                    out[channel, y, x] = levels[channel, np.uint8(sums[channel, x] >> _BITS)]
