"""From samples to features: the steps that `Fbank`, `Mfcc` and `WhisperMel` share."""

from typing import NamedTuple

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Ints
from stoker.transforms.audio.tables import LANES, Bands, Fourier, Framing, Signals


class Analysis(NamedTuple):
    """A frame's features are `projection` of the logs of its energy and of its filtered power."""

    framing: Framing
    fourier: Fourier
    filters: Bands
    floors: Array  # For the energy and for each filter.
    projection: Bands

    def write(self, signals: Signals, out: Array, at: Ints) -> None:
        """Write the features of signal `i` to `out[at[i]:]`."""
        from stoker.transforms.audio._spectrum_kernels import find_energies, project

        groups = -(-int(signals.counts.sum()) // LANES)
        energies = memory.empty((groups, len(self.floors) * LANES), np.float32)
        find_energies(signals, self.framing, self.fourier, self.filters, self.floors, energies)
        project(np.log(energies, out=energies), self.projection, signals.counts, out, at)
