"""Chain supervision as a batch holds it."""

from typing import NamedTuple

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.errors import FormatError, ItemError


class Supervision(NamedTuple):
    """The graphs of a batch's B egs as flat arrays, and all else that an LF-MMI loss needs.

    Eg `b` has the arcs `arc_offsets[b]:arc_offsets[b + 1]` and the states
    `state_offsets[b]:state_offsets[b + 1]`. Each eg numbers its states from 0. Costs are negative logs.
    """

    arc_offsets: Ints  # (B + 1,)
    state_offsets: Ints  # (B + 1,)
    start_states: Array  # (B,)
    sources: Array  # (arcs,) Sorted within each eg.
    targets: Array  # (arcs,)
    pdfs: Array  # (arcs,) -1 for an arc that takes no frame, which only unnormalized graphs have.
    costs: Array  # (arcs,)
    final_costs: Array  # (states,) Infinite for a state that is not final.
    deriv_weights: Array  # (B, frames)
    weights: Array  # (B,)
    frames: Ints  # (B,) Output frames.
    label_dims: Ints  # (B,)
    left_contexts: Ints  # (B,) Rows of the input before that of the first output frame.
    subsampling: Ints  # (B,) Input rows for each output frame.


class RawSupervision(NamedTuple):
    """One eg's supervision, undecoded. `unpack()` gives it as a batch of one."""

    graph: bytes
    weight: bytes
    deriv_weights: bytes
    sizes: tuple[int, int, int, int]  # The last four fields of `Supervision`.
    file: str
    byte: int

    def unpack(self) -> Supervision:
        return collate([self])

    def __repr__(self) -> str:
        return f"<supervision of {self.sizes[0]} frames; unpack() gives its arrays>"


def collate(egs: list[RawSupervision]) -> Supervision:
    from stoker.formats.kaldi.egs.graphs import check_graphs, flatten

    if None in egs:
        raise ValueError("a chain supervision cannot be cut into pieces; pack egs with Sequences or Buckets")
    graphs, weights, derivs, sizes, files, places = zip(*egs, strict=True) if egs else [()] * 6
    frames, label_dims, left_contexts, subsampling = np.array(sizes, np.int64).reshape(-1, 4).T.copy()
    try:
        flat = flatten(check_graphs(graphs, len(egs), int(label_dims.max(initial=0))))
    except ItemError as error:
        raise FormatError(error.problem, file=files[error.item], byte=places[error.item]) from None
    longest = int(frames.max(initial=0))
    ones = np.ones(longest, np.float32).tobytes()
    rows = [
        (row or ones[: 4 * n]).ljust(len(ones), b"\0") for row, n in zip(derivs, frames.tolist(), strict=True)
    ]
    return Supervision(
        *flat[:5],
        np.subtract(flat.labels, 1, out=flat.labels),
        flat.costs,
        flat.final_costs,
        np.frombuffer(bytearray().join(rows), np.float32).reshape(len(egs), longest),
        np.frombuffer(bytearray().join(weights), np.float32),
        frames,
        label_dims,
        left_contexts,
        subsampling,
    )
