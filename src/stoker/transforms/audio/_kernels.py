"""Loops over the samples of one record."""

import numpy as np
from numpy.typing import NDArray

from stoker.core.jit import kernel

_SUMS = 256  # Separate sums let the loop be vectorized, with the same result wherever the samples lie.


@kernel
def energy(samples: NDArray[np.float32]) -> float:
    sums = np.zeros(_SUMS)
    for first in range(0, len(samples), _SUMS):
        block = samples[first : first + _SUMS]
        for i in range(len(block)):
            sums[i] += np.float64(block[i]) * np.float64(block[i])
    return float(sums.sum())
