"""The hash behind every random draw. Checkpoints rely on its values: never change them."""

import numpy as np

from stoker.core.jit import inline


@inline
def mix(key: np.uint64, counter: np.uint64) -> np.uint64:
    """Return 64 random bits for each pair: output number `counter` of SplitMix64 seeded with `key`."""
    bits = key + (counter + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inline
def uniform(key: np.uint64, counter: int) -> float:
    """Return draw number `counter` of `key`, uniform in [0, 1)."""
    return float(mix(key, np.uint64(counter)) >> np.uint64(11)) * 2.0**-53
