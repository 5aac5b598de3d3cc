"""Kaldi's filter banks, from samples to the batch in one call.

Frames are transformed `lanes` at a time, interleaved so that item `i` of lane `l` is at `i * lanes + l`.
Every inner loop then runs over neighbouring floats and compiles to vector code, even in the FFT, which is why
no library's is used. No lane affects another. Indices are unsigned, which spares a test for negatives.
"""

import numpy as np
from numpy.typing import NDArray

from stoker.core._hash import mix
from stoker.core.arrays import Hashes, Ints
from stoker.core.jit import inline, kernel

Floats = NDArray[np.float32]
U = np.uint64

_FULL_SCALE = np.float32(32768)
_FLOOR = np.finfo(np.float32).eps
_NOISE_SCALE = np.float32(3**0.5 / 65536)  # Gives a sum of four 16-bit numbers the variance 1.


@inline
def _put_frame(signal: Floats, first: int, size: int, raw: Floats, lane: int, lanes: int) -> None:
    if first >= 0 and first + size <= len(signal):
        for i in range(U(size)):
            raw[i * U(lanes) + U(lane)] = signal[U(first) + i] * _FULL_SCALE
        return
    for j in range(size):  # Beyond its ends, the signal is mirrored.
        at = (first + j) % (2 * len(signal))
        raw[j * lanes + lane] = signal[min(at, 2 * len(signal) - 1 - at)] * _FULL_SCALE


@inline
def _add_noise(key: np.uint64, amount: np.float32, size: int, raw: Floats, lane: int, lanes: int) -> None:
    for i in range(U(size)):
        bits, mask = mix(key, U(i)), U(0xFFFF)
        total = (bits & mask) + (bits >> U(16) & mask) + (bits >> U(32) & mask) + (bits >> U(48))
        raw[i * U(lanes) + U(lane)] += np.float32(np.int64(total) - 2 * 0xFFFF) * _NOISE_SCALE * amount


@inline
def _find_means(raw: Floats, size: int, means: Floats) -> None:
    for i in range(size):
        at = U(i * len(means))
        for lane in range(U(len(means))):
            means[lane] += raw[at + lane]
    for lane in range(U(len(means))):
        means[lane] /= np.float32(size)


@inline
def _add_energies(raw: Floats, size: int, means: Floats, energies: Floats) -> None:
    for i in range(size):
        at = U(i * len(means))
        for lane in range(U(len(means))):
            energies[lane] += (raw[at + lane] - means[lane]) * (raw[at + lane] - means[lane])


@inline
def _window(
    raw: Floats, means: Floats, emphasis: np.float32, window: Floats, real: Floats, imaginary: Floats
) -> None:
    """Emphasize and window the frames. Even samples become the real parts, and odd ones the imaginary."""
    lanes = len(means)
    for at in range(U(len(window) // 2 * lanes), U(len(real))):
        real[at] = imaginary[at] = 0
    for i in range(len(window)):
        here, before, to, weight = U(i * lanes), U(max(i - 1, 0) * lanes), U(i // 2 * lanes), window[i]
        part = imaginary if i & 1 else real
        for lane in range(U(lanes)):
            mean = means[lane]
            part[to + lane] = (raw[here + lane] - mean - emphasis * (raw[before + lane] - mean)) * weight


@inline
def _transform(real: Floats, imaginary: Floats, cosines: Floats, sines: Floats) -> None:
    """Do a complex FFT in place. Its results, like `cosines` and `sines`, are in bit-reversed order."""
    groups, half = 1, len(real) // 2
    while groups < len(cosines):
        for group in range(groups):
            a, b, cosine, sine = U(2 * group * half), U((2 * group + 1) * half), cosines[group], sines[group]
            for i in range(U(half)):
                x, y = real[a + i], imaginary[a + i]
                u = real[b + i] * cosine - imaginary[b + i] * sine
                v = real[b + i] * sine + imaginary[b + i] * cosine
                real[a + i], imaginary[a + i], real[b + i], imaginary[b + i] = x + u, y + v, x - u, y - v
        groups, half = groups * 2, half // 2


@inline
def _power(
    real: Floats, imaginary: Floats, order: Ints, cosines: Floats, sines: Floats, power: Floats, lanes: int
) -> None:
    """Untangle the spectra of the even and odd samples into the power of the whole frame."""
    for k in range(len(order)):
        a, b, to = U(order[k] * lanes), U(order[-k] * lanes), U(k * lanes)
        cosine, sine = cosines[order[k]], sines[order[k]]
        for i in range(U(lanes)):
            odd_real, odd_imaginary = imaginary[a + i] + imaginary[b + i], real[b + i] - real[a + i]
            x = real[a + i] + real[b + i] + odd_real * cosine - odd_imaginary * sine
            y = imaginary[a + i] - imaginary[b + i] + odd_real * sine + odd_imaginary * cosine
            power[to + i] = (x * x + y * y) * np.float32(0.25)


@inline
def _add_bands(power: Floats, firsts: Ints, bounds: Ints, weights: Floats, bands: Floats, lanes: int) -> None:
    for band in range(len(firsts)):
        to = U(band * lanes)
        for j in range(bounds[band], bounds[band + 1]):
            at, weight = U((firsts[band] + j - bounds[band]) * lanes), weights[j]
            for lane in range(U(lanes)):
                bands[to + lane] += power[at + lane] * weight


@inline
def _take_logs(values: Floats, bits: NDArray[np.int32], exponents: Floats) -> None:
    """Floor the values and take their logs, which `np.log` would do one by one. `bits` is their memory."""
    for i in range(len(values)):
        exponents[i] = values[i] * np.float32(0)  # Keeps a NaN.
        values[i] = max(values[i], _FLOOR)
    for i in range(len(values)):
        exponent = np.int32(bits[i] - 0x3F3504F3) >> 23  # Leaves a factor from sqrt(1/2) to sqrt(2).
        bits[i] -= exponent << 23
        exponents[i] += np.float32(np.int32(exponent))
    for i in range(len(values)):
        s = (values[i] - np.float32(1)) / (values[i] + np.float32(1))
        series = np.float32(2 / 3) + s * s * (np.float32(2 / 5) + s * s * np.float32(2 / 7))
        values[i] = s * (np.float32(2) + s * s * series) + exponents[i] * np.float32(0.6931471805599453)


@kernel
def filter_banks(
    samples: Floats,
    bounds: Ints,
    offsets: Ints,
    starts: Ints,
    counts: Ints,
    keys: Hashes,
    shift: int,
    dither: np.float32,
    remove_mean: bool,
    emphasis: np.float32,
    window: Floats,
    order: Ints,
    cosines: Floats,
    sines: Floats,
    band_firsts: Ints,
    band_bounds: Ints,
    band_weights: Floats,
    lanes: int,
    out: Floats,
    at: Ints,
) -> None:
    """Write frames `starts[i] .. starts[i] + counts[i]` of signal `i` to `out[at[i]:]`.

    The signal lies between neighbouring `bounds`, and the first of those frames starts at its sample
    `offsets[i]`. If `out` has a column more than there are bands, the first gets the energy.
    """
    size, width, half = len(window), out.shape[1], len(order) * lanes
    # The gap keeps the two parts from competing for the same sets of the cache.
    raw, parts = np.zeros(2 * half, np.float32), np.empty(2 * half + 5 * lanes, np.float32)
    real, imaginary = parts[:half], parts[-half:]
    means, values = np.zeros(lanes, np.float32), np.empty(width * lanes, np.float32)
    bands, bits = values[(width - len(band_firsts)) * lanes :], values.view(np.int32)
    exponents, rows = np.empty_like(values), np.empty(lanes, np.int64)
    piece = frame = 0
    while piece < len(counts):
        used = 0
        while used < lanes and piece < len(counts):
            if frame == counts[piece]:
                piece, frame = piece + 1, 0
                continue
            signal = samples[bounds[piece] : bounds[piece + 1]]
            _put_frame(signal, offsets[piece] + frame * shift, size, raw, used, lanes)
            if dither:
                _add_noise(mix(keys[piece], U(starts[piece] + frame)), dither, size, raw, used, lanes)
            rows[used] = at[piece] + frame
            used, frame = used + 1, frame + 1
        means.fill(0)
        values.fill(0)
        if remove_mean:
            _find_means(raw, size, means)
        if width > len(band_firsts):
            _add_energies(raw, size, means, values)
        _window(raw, means, emphasis, window, real, imaginary)
        _transform(real, imaginary, cosines, sines)
        _power(real, imaginary, order, cosines, sines, raw, lanes)
        _add_bands(raw, band_firsts, band_bounds, band_weights, bands, lanes)
        _take_logs(values, bits, exponents)
        for lane in range(used):
            row = out[rows[lane]]
            for i in range(U(width)):
                row[i] = values[i * U(lanes) + U(lane)]
