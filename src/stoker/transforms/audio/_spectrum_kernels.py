"""Mel spectra, from samples to the batch.

Frames are transformed `LANES` at a time, each in a lane of its own, so that every operation is a vector's,
even in the FFT. No lane affects another. SciPy's FFT alone takes 1.5 times as long as all of `Fbank`,
and NumPy's 5 times. Unsigned indices spare a test for negatives, so that LLVM can vectorize a loop.
"""

import numpy as np
from numpy.typing import NDArray

from stoker.core._hash import mix
from stoker.core.arrays import Array, Ints
from stoker.core.jit import inline, kernel
from stoker.transforms.audio._lanes import Lanes, at_least, load, repeated, store, transpose
from stoker.transforms.audio.tables import FULL_SCALE, LANES, Bands, Fourier, Framing, Signals

Floats = NDArray[np.float32]
Complex = tuple[Lanes, Lanes]  # In an array, number `i` has the rows `2 * i` and `2 * i + 1`.
U = np.uint64

_FULL_SCALE = np.float32(FULL_SCALE)
_NOISE_SCALE = np.float32(3**0.5 / 65536)  # Gives a sum of four 16-bit numbers the variance 1.


@kernel
def _rows(count: int) -> Floats:
    """Return rows of zeros, each of which lies in one line of the cache."""
    floats = np.zeros((count + 1) * LANES, np.float32)
    return floats[-np.int64(floats.ctypes.data) // 4 % LANES :][: count * LANES]


@inline
def _cut_frame(signal: Floats, first: int, frame: Floats) -> None:
    if first >= 0 and first + len(frame) <= len(signal):
        inside, whole = signal[first : first + len(frame)], len(frame) // LANES
        for row in range(whole):
            store(frame, row, load(inside, row) * _FULL_SCALE)
        for i in range(whole * LANES, len(frame)):
            frame[i] = inside[i] * _FULL_SCALE
        return
    for i in range(len(frame)):  # Beyond its ends, the signal is mirrored.
        at = (first + i) % (2 * len(signal))
        frame[i] = signal[min(at, 2 * len(signal) - 1 - at)] * _FULL_SCALE


@inline
def _add_noise(key: np.uint64, amount: np.float32, frame: Floats) -> None:
    for i in range(U(len(frame))):
        bits, mask = mix(key, U(i)), U(0xFFFF)
        total = (bits & mask) + (bits >> U(16) & mask) + (bits >> U(32) & mask) + (bits >> U(48))
        frame[i] += np.float32(np.int64(total) - 2 * 0xFFFF) * _NOISE_SCALE * amount


@inline
def _window(work: Floats, framing: Framing) -> Lanes:
    """Make the frames ready for the FFT, and return their energy."""
    size, mean, energy = len(framing.window), repeated(0), repeated(0)
    if framing.remove_mean:
        for i in range(size):
            mean = mean + load(work, i)
        mean = mean * (1 / size)
    before = load(work, 0) - mean
    for i in range(size):
        sample = load(work, i) - mean
        windowed, before = (sample - before * framing.emphasis) * framing.window[i], sample
        counted = sample if framing.raw_energy else windowed
        energy = energy + counted * counted
        store(work, i, windowed)
    for i in range(size, len(work) // LANES):
        store(work, i, repeated(0))
    return energy


@inline
def _get(work: Floats, i: int) -> Complex:
    return load(work, 2 * i), load(work, 2 * i + 1)


@inline
def _put(work: Floats, i: int, value: Complex) -> None:
    store(work, 2 * i, value[0])
    store(work, 2 * i + 1, value[1])


@inline
def _add_product(a: Complex, b: Complex, factor: complex) -> Complex:
    return a[0] + b[0] * factor.real - b[1] * factor.imag, a[1] + b[0] * factor.imag + b[1] * factor.real


@inline
def _split_in_two(work: Floats, blocks: int, half: int, roots: Array) -> None:
    for block in range(blocks):
        root = roots[2 * block]
        for i in range(2 * block * half, (2 * block + 1) * half):
            low, high = _get(work, i), _get(work, i + half)
            _put(work, i, _add_product(low, high, root))
            _put(work, i + half, _add_product(low, high, -root))


@inline
def _split_in_five(work: Floats, blocks: int, fifth: int, roots: Array) -> None:
    for block in range(blocks):
        for i in range(5 * block * fifth, (5 * block + 1) * fifth):
            a, b, c = _get(work, i), _get(work, i + fifth), _get(work, i + 2 * fifth)
            d, e = _get(work, i + 3 * fifth), _get(work, i + 4 * fifth)
            for k in range(5):
                root = roots[5 * block + k]
                upper = _add_product(c, _add_product(d, e, root), root)
                _put(work, i + k * fifth, _add_product(a, _add_product(b, upper, root), root))


@inline
def _find_power(work: Floats, fourier: Fourier, power: Floats) -> None:
    """Transform the frames, whose even samples serve as real parts and odd ones as imaginary."""
    places, blocks, roots = fourier.places, 1, fourier.roots
    while blocks < len(places):
        size = len(places) // blocks
        if size % 2:
            _split_in_five(work, blocks, size // 5, roots)
        else:
            _split_in_two(work, blocks, size // 2, roots)
        blocks *= 5 if size % 2 else 2
        roots = roots[blocks:]
    for k in range(len(places)):
        a, b = _get(work, places[k]), _get(work, places[-k])
        x, y = _add_product((a[0] + b[0], a[1] - b[1]), (a[1] + b[1], b[0] - a[0]), fourier.turns[k])
        store(power, k, (x * x + y * y) * 0.25)


@inline
def _band(values: Floats, bands: Bands, band: int) -> Lanes:
    first, weights = bands.firsts[band], bands.weights[bands.bounds[band] : bands.bounds[band + 1]]
    total = repeated(0)
    for i in range(len(weights)):
        total = total + load(values, first + i) * weights[i]
    return total


@kernel
def find_energies(
    signals: Signals, framing: Framing, fourier: Fourier, filters: Bands, floors: Floats, energies: Floats
) -> None:
    """Fill each item of `energies` with rows for the next frames: their whole energy, and each filter's."""
    samples, bounds, offsets, counts, starts, keys = signals
    size, points = len(framing.window), 2 * len(fourier.places)
    rows = (size + LANES - 1) // LANES  # Of a frame, until it is turned into a lane.
    frames, work = _rows(max(rows * LANES, points)), _rows(max(rows * LANES, points))
    piece = frame = 0
    for group in range(len(energies)):
        out = energies[group]
        for lane in range(LANES):
            while piece < len(counts) and frame == counts[piece]:
                piece, frame = piece + 1, 0
            if piece < len(counts):
                own, first = frames[lane * rows * LANES :][:size], offsets[piece] + frame * framing.shift
                _cut_frame(samples[bounds[piece] : bounds[piece + 1]], first, own)
                if framing.dither:
                    _add_noise(mix(keys[piece], U(starts[piece] + frame)), framing.dither, own)
                frame += 1
        for row in range(rows):
            transpose(frames, row, rows, work, row * LANES)
        store(out, 0, at_least(_window(work, framing), repeated(floors[0])))
        _find_power(work, fourier, frames)
        for band in range(1, len(floors)):
            store(out, band, at_least(_band(frames, filters, band - 1), repeated(floors[band])))


@kernel
def project(logs: Floats, projection: Bands, counts: Ints, out: Floats, at: Ints) -> None:
    """Write the features of the frames in `logs`, of which piece `i` has `counts[i]`, to `out[at[i]:]`."""
    width = out.shape[1]
    rows = (width + LANES - 1) // LANES
    features, turned = _rows(rows * LANES), _rows(rows * LANES)
    piece = frame = 0
    for group in range(len(logs)):
        for k in range(width):
            store(features, k, _band(logs[group], projection, k))
        for row in range(rows):
            transpose(features, row * LANES, 1, turned, row * LANES)
        for lane in range(LANES):
            while piece < len(counts) and frame == counts[piece]:
                piece, frame = piece + 1, 0
            if piece < len(counts):
                own, whole = out[at[piece] + frame], width // LANES
                for row in range(whole):
                    store(own, row, load(turned, row * LANES + lane))
                for k in range(width % LANES):
                    own[whole * LANES + k] = turned[(whole * LANES + lane) * LANES + k]
                frame += 1


@kernel
def pad_and_reflect(samples: Floats, bounds: Ints, lead: int, size: int, out: Floats, places: Ints) -> None:
    """Fill the places with the signals, padded with zeros to `size`, reflected, and `lead` samples late."""
    for i in range(len(bounds) - 1):
        signal, padded = samples[bounds[i] : bounds[i + 1]], out[places[i] : places[i + 1]]
        for j in range(U(len(signal))):
            padded[U(lead) + j] = signal[j]
        padded[lead + len(signal) :] = 0
        for j in range(1, lead + 1):
            padded[lead - j] = padded[lead + j] if lead + j < len(padded) else 0
        for j in range(lead + size, len(padded)):
            padded[j] = padded[2 * (lead + size - 1) - j]


@kernel
def scale_for_whisper(out: Floats, at: Ints, counts: Ints, frames: int, silence: np.float32) -> None:
    """Pad the `counts` frames of each record with `silence`, keep the top 80 dB, and scale them."""
    loudest = np.empty(out.shape[1], np.float32)  # One for each column lets the loop be vectorized.
    for i in range(len(at)):
        loudest.fill(silence)
        for frame in out[at[i] : at[i] + counts[i]]:
            for k in range(len(loudest)):
                loudest[k] = frame[k] if frame[k] > loudest[k] else loudest[k]
        least = max(loudest.max() - np.float32(8), silence)
        values = out[at[i] : at[i] + counts[i]].reshape(-1)
        for k in range(len(values)):
            values[k] = (least if values[k] < least else values[k]) * np.float32(0.25) + np.float32(1)
        out[at[i] + counts[i] : at[i] + frames].reshape(-1).fill(least * np.float32(0.25) + np.float32(1))
