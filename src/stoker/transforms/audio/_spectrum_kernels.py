"""Log mel spectra, from samples to the batch in one call.

Frames are transformed `lanes` at a time, interleaved so that item `i` of lane `l` is at `i * lanes + l`.
Every inner loop then runs over neighbouring floats and compiles to vector code, even in the FFT. No lane
affects another. Indices are unsigned, which spares a test for negatives.
"""

import numpy as np
from numpy.typing import NDArray

from stoker.core._hash import mix
from stoker.core.arrays import Array, Hashes, Ints
from stoker.core.jit import inline, kernel
from stoker.transforms.audio.analysis import FULL_SCALE, Analysis, Bands, Fourier

Floats = NDArray[np.float32]
U = np.uint64

_FULL_SCALE = np.float32(FULL_SCALE)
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
def _add_energies(frames: Floats, size: int, means: Floats, energies: Floats) -> None:
    for i in range(size):
        at = U(i * len(means))
        for lane in range(U(len(means))):
            energies[lane] += (frames[at + lane] - means[lane]) * (frames[at + lane] - means[lane])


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
def _halve(real: Floats, imaginary: Floats, blocks: int, roots: Array) -> None:
    """Split each of the blocks in two, in place."""
    half = len(real) // (2 * blocks)
    for block in range(blocks):
        a, b = U(2 * block * half), U((2 * block + 1) * half)
        cosine, sine = roots[2 * block].real, roots[2 * block].imag
        for i in range(U(half)):
            x, y = real[a + i], imaginary[a + i]
            u = real[b + i] * cosine - imaginary[b + i] * sine
            v = real[b + i] * sine + imaginary[b + i] * cosine
            real[a + i], imaginary[a + i], real[b + i], imaginary[b + i] = x + u, y + v, x - u, y - v


@inline
def _split_in_five(
    real: Floats, imaginary: Floats, blocks: int, roots: Array, new_real: Floats, new_imaginary: Floats
) -> None:
    fifth = len(real) // (5 * blocks)
    for part in range(5 * blocks):
        first, to, step = U(part // 5 * 5 * fifth), U(part * fifth), U(fifth)
        cosine, sine = roots[part].real, roots[part].imag
        for i in range(step):
            x, y = real[first + U(4) * step + i], imaginary[first + U(4) * step + i]
            for power in range(3, -1, -1):
                at = first + U(power) * step + i
                x, y = x * cosine - y * sine + real[at], x * sine + y * cosine + imaginary[at]
            new_real[to + i], new_imaginary[to + i] = x, y


@inline
def _transform(real: Floats, imaginary: Floats, fourier: Fourier, spare: Floats) -> None:
    """Do a complex FFT in place, as `Fourier` lays it out."""
    size, blocks, roots = len(fourier.places), 1, fourier.roots
    while size // blocks % 2 == 0:
        _halve(real, imaginary, blocks, roots)
        blocks, roots = 2 * blocks, roots[2 * blocks :]
    if blocks < size:
        other_real, other_imaginary = spare[: len(real)], spare[len(real) :]
        _split_in_five(real, imaginary, blocks, roots, other_real, other_imaginary)
        _split_in_five(other_real, other_imaginary, 5 * blocks, roots[5 * blocks :], real, imaginary)


@inline
def _power(real: Floats, imaginary: Floats, fourier: Fourier, power: Floats, lanes: int) -> None:
    """Untangle the spectra of the even and odd samples into the power of the whole frame."""
    places = fourier.places
    for k in range(len(places)):
        a, b, to = U(places[k] * lanes), U(places[-k] * lanes), U(k * lanes)
        cosine, sine = fourier.turns[k].real, fourier.turns[k].imag
        for i in range(U(lanes)):
            odd_real, odd_imaginary = imaginary[a + i] + imaginary[b + i], real[b + i] - real[a + i]
            x = real[a + i] + real[b + i] + odd_real * cosine - odd_imaginary * sine
            y = imaginary[a + i] - imaginary[b + i] + odd_real * sine + odd_imaginary * cosine
            power[to + i] = (x * x + y * y) * np.float32(0.25)


@inline
def _add_bands(values: Floats, bands: Bands, sums: Floats, lanes: int) -> None:
    firsts, bounds, weights = bands
    for band in range(len(firsts)):
        to = U(band * lanes)
        for j in range(bounds[band], bounds[band + 1]):
            at, weight = U((firsts[band] + j - bounds[band]) * lanes), weights[j]
            for lane in range(U(lanes)):
                sums[to + lane] += values[at + lane] * weight


@inline
def _take_logs(values: Floats, floors: Floats, bits: NDArray[np.int32], exponents: Floats) -> None:
    """Floor the values and take their logs, which `np.log` would do one by one. `bits` is their memory."""
    for i in range(len(values)):
        exponents[i] = values[i] * np.float32(0)  # Keeps a NaN.
        values[i] = max(values[i], floors[i])
    for i in range(len(values)):
        exponent = np.int32(bits[i] - 0x3F3504F3) >> 23  # Leaves a factor from sqrt(1/2) to sqrt(2).
        bits[i] -= exponent << 23
        exponents[i] += np.float32(np.int32(exponent))
    for i in range(len(values)):
        s = (values[i] - np.float32(1)) / (values[i] + np.float32(1))
        series = np.float32(2 / 3) + s * s * (np.float32(2 / 5) + s * s * np.float32(2 / 7))
        values[i] = s * (np.float32(2) + s * s * series) + exponents[i] * np.float32(0.6931471805599453)


@kernel
def analyse(
    samples: Floats,
    bounds: Ints,
    offsets: Ints,
    starts: Ints,
    counts: Ints,
    keys: Hashes,
    analysis: Analysis,
    out: Floats,
    at: Ints,
) -> None:
    """Write frames `starts[i] .. starts[i] + counts[i]` of signal `i` to `out[at[i]:]`.

    The signal lies between neighbouring `bounds`, and the first of those frames starts at its sample
    `offsets[i]`. `keys` are read only for dither.
    """
    lanes, window, fourier, dither = analysis.lanes, analysis.window, analysis.fourier, analysis.dither
    size, width, half = len(window), out.shape[1], len(fourier.places) * lanes
    # The gap keeps the two parts from competing for the same sets of the cache.
    raw, parts = np.zeros(2 * half, np.float32), np.empty(2 * half + 5 * lanes, np.float32)
    real, imaginary = parts[:half], parts[-half:]
    means, rows = np.zeros(lanes, np.float32), np.empty(lanes, np.int64)
    logs, exponents = np.empty_like(analysis.floors), np.empty_like(analysis.floors)
    mels, bits, features = logs[lanes:], logs.view(np.int32), np.empty(width * lanes, np.float32)
    piece = frame = 0
    while piece < len(counts):
        used = 0
        while used < lanes and piece < len(counts):
            if frame == counts[piece]:
                piece, frame = piece + 1, 0
                continue
            signal = samples[bounds[piece] : bounds[piece + 1]]
            _put_frame(signal, offsets[piece] + frame * analysis.shift, size, raw, used, lanes)
            if dither:
                _add_noise(mix(keys[piece], U(starts[piece] + frame)), dither, size, raw, used, lanes)
            rows[used] = at[piece] + frame
            used, frame = used + 1, frame + 1
        means.fill(0)
        logs.fill(0)
        features.fill(0)
        if analysis.remove_mean:
            _find_means(raw, size, means)
        _window(raw, means, analysis.emphasis, window, real, imaginary)
        if analysis.raw_energy:
            _add_energies(raw, size, means, logs)
        if analysis.windowed_energy:
            means.fill(0)
            _add_energies(real, len(fourier.places), means, logs)
            _add_energies(imaginary, len(fourier.places), means, logs)
        _transform(real, imaginary, fourier, raw)
        _power(real, imaginary, fourier, raw, lanes)
        _add_bands(raw, analysis.filters, mels, lanes)
        _take_logs(logs, analysis.floors, bits, exponents)
        _add_bands(logs, analysis.projection, features, lanes)
        for lane in range(used):
            row = out[rows[lane]]
            for i in range(U(width)):
                row[i] = features[i * U(lanes) + U(lane)]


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
