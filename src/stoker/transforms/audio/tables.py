"""The inputs from which the same kernels make filter banks, cepstra and Whisper's features."""

from typing import NamedTuple

import numpy as np

from stoker.core.arrays import Array, Hashes, Ints, offsets_of

FULL_SCALE = 32768  # Samples are multiplied by this, which gives them Kaldi's range.
LANES = 16  # Frames transformed at once. Their spectra just fit a first-level cache.


class Fourier(NamedTuple):
    """A real FFT, done as a complex one of half its size.

    The input is a polynomial, and the spectrum its values at the roots of unity. Each step splits every
    block, which is a remainder modulo `z ** n - c`, into two or five, with a root of `c` for each.
    """

    roots: Array  # Those of each step's new blocks, step after step.
    places: Ints  # Where each frequency lies in the end.
    turns: Array  # What joins the spectra of the even and odd samples, at each frequency.

    @classmethod
    def of(cls, size: int) -> "Fourier":
        """Return the tables for frames of `size` samples, an even product of twos and fives."""
        half, frequencies, roots = size // 2, np.zeros(1, np.int64), []
        while len(frequencies) < half:
            radix = 5 if half // len(frequencies) % 2 else 2
            frequencies = np.add.outer(frequencies, np.arange(radix) * len(frequencies)).ravel()
            roots.append(np.exp(-2j * np.pi * frequencies / len(frequencies)))
        turns = np.exp(-1j * np.pi * np.arange(half) / half).astype(np.complex64)
        return cls(np.concatenate(roots).astype(np.complex64), frequencies.argsort(), turns)


class Bands(NamedTuple):
    """A matrix without the zeros at either end of its rows."""

    firsts: Ints  # Row `r` starts in this column ...
    bounds: Ints  # ... and has the weights between its bounds.
    weights: Array

    @classmethod
    def of(cls, matrix: Array) -> "Bands":
        rows = [np.trim_zeros(row) for row in matrix]
        bounds = offsets_of(np.array([len(row) for row in rows]))
        return cls((matrix != 0).argmax(axis=1), bounds, np.concatenate(rows).astype(np.float32))


class Framing(NamedTuple):
    """What happens to samples before the FFT."""

    shift: int
    window: Array
    dither: np.float32 = np.float32(0)
    remove_mean: bool = False
    emphasis: np.float32 = np.float32(0)
    raw_energy: bool = True  # Whether a frame's energy is taken before the emphasis and the window.


class Signals(NamedTuple):
    """Signal `i` lies between neighbouring `bounds`, and has `counts[i]` frames from its sample `offsets[i]`."""

    samples: Array
    bounds: Ints
    offsets: Ints
    counts: Ints
    starts: Ints  # For dither: the number that each one's first frame has in its record ...
    keys: Hashes = np.zeros(0, np.uint64)  # ... and that record's random key.


def triangles(points: Array, edges: Array) -> Array:
    """Return the weights at `points` of filters that rise from one edge to the next and fall to the third."""
    low, peak, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    weights: Array = np.minimum((points - low) / (peak - low), (high - points) / (high - peak)).clip(0)
    return weights
