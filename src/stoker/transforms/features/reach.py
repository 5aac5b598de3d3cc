"""Reading the frames around those of a piece, even beyond the ends of its record."""

from typing import NamedTuple

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Ints, as_bytes, offsets_of
from stoker.source.column import Column, Pieces


def widened(shape: tuple[int, ...], times: int) -> tuple[int, ...]:
    """Return the shape of `times` frames, joined along their first axis."""
    return (times * shape[0], *shape[1:]) if shape else (times,)


class Reach(NamedTuple):
    """Frame `t` of a result is made of `width` frames of its input, from `t * step + shift` on."""

    step: int
    shift: int
    width: int

    def sizes(self, counts: Ints) -> Ints:
        """Return how many frames of the input lie under pieces of these sizes."""
        return (counts * self.step + (self.width - self.step)) * (counts > 0)

    def read(self, base: Column, pieces: Pieces, out: Array, at: Ints) -> None:
        """Write the frames of `base` under piece `i` to `out[at[i]:]`. A record's edge frames repeat."""
        from stoker.transforms.features._kernels import clip_spans, repeat_edges

        assert base.lengths is not None
        starts, counts, firsts, sizes = spans = np.empty((4, len(at)), np.int64)
        clip_spans(pieces.starts, pieces.counts, base.lengths[pieces.records], at, *self, spans)
        base.fill(Pieces(pieces.records, starts, counts, pieces.memo), out, firsts)
        repeat_edges(as_bytes(out), base.stream.frame_bytes, at, sizes, firsts, counts)

    def gather(self, base: Column, pieces: Pieces) -> tuple[Array, Ints]:
        """Return the frames of `base` under the pieces, end to end, and where those of each start."""
        at = offsets_of(self.sizes(pieces.counts))
        frames = memory.empty((int(at[-1]), *base.stream.frame_shape), base.stream.dtype)
        self.read(base, pieces, frames, at[:-1])
        return frames, at[:-1]
