"""The denominator graph, and its forward-backward pass for a whole batch.

The pass works on probabilities, rescaled at every frame, in arrays of shape (states, egs). Arcs with the same
target and pdf form a bundle, whose sum is multiplied by the pdf's likelihood only once. Every sum over arcs
is thus a product with a fixed sparse matrix. Only the states' probabilities are kept for the way back.
"""

import math
import os
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from stoker.chain.tensors import empty, indices
from stoker.core.arrays import Array, offsets_of
from stoker.core.errors import FormatError
from stoker.formats.kaldi.egs.graphs import FlatGraphs, read_fst
from stoker.io.files import PathLike

_WARM_UP_STEPS = 100  # Kaldi's initial probabilities are the mean occupancy over so many frames.
_USABLE_RANGE = 0.7  # The share of a float's negative exponents that likelihoods may take.


class _SparseMatrix(NamedTuple):
    """Compressed rows. Unlike `torch.sparse`, `embedding_bag` multiplies them quickly on every device."""

    offsets: Tensor
    columns: Tensor
    values: Tensor

    @classmethod
    def of(cls, rows: Array, columns: Array, values: Array, height: int, like: Tensor) -> "_SparseMatrix":
        order, offsets = np.argsort(rows, kind="stable"), offsets_of(np.bincount(rows, minlength=height))
        return cls(indices(offsets, like), indices(columns[order], like), like.new_tensor(values[order]))

    def __matmul__(self, dense: Tensor) -> Tensor:
        return embedding_bag(
            self.columns,
            dense,
            self.offsets,
            mode="sum",
            per_sample_weights=self.values,
            include_last_offset=True,
        )


class _GraphTensors(NamedTuple):
    """The graph on one device, in one precision."""

    initial: Tensor  # (states, 1)
    unused: Tensor  # The pdfs that no arc has.
    pdfs: Tensor  # Of each bundle.
    targets: Tensor
    sources_to_bundles: _SparseMatrix
    bundles_to_sources: _SparseMatrix
    bundles_to_targets: _SparseMatrix
    bundles_to_pdfs: _SparseMatrix


class Denominator:
    """The graph of a chain model's `den.fst`. It follows the network's outputs to their device.

    `initial_probabilities` has Kaldi's for each state, and `pdfs` is one more than the highest pdf.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = os.fspath(path)
        self._graph = graph = read_fst(self.path)
        if not len(graph.labels) or graph.labels.min() < 1:
            raise FormatError(
                "expected a graph with a pdf on every arc. Pass den.fst, as chain-make-den-fst writes it.",
                file=self.path,
            )
        self.pdfs = int(graph.labels.max())
        self.initial_probabilities = _initial_probabilities(graph, self.path)
        self._tables: dict[tuple[torch.device, torch.dtype], _GraphTensors] = {}

    def __repr__(self) -> str:
        states, arcs = len(self._graph.final_costs), len(self._graph.labels)
        return f"<Denominator of {states:,} states, {arcs:,} arcs and {self.pdfs:,} pdfs>"

    def _tables_for(self, like: Tensor) -> _GraphTensors:
        if (key := (like.device, like.dtype)) not in self._tables:
            graph, states = self._graph, len(self.initial_probabilities)
            pairs = graph.targets.astype(np.int64) * self.pdfs + graph.labels - 1
            pairs, bundles = np.unique(pairs, return_inverse=True)
            targets, pdfs = np.divmod(pairs, self.pdfs)
            each, ones = np.arange(len(pairs)), np.ones(len(pairs))
            weights = np.exp(-graph.costs.astype(np.float64))
            self._tables[key] = _GraphTensors(
                initial=like.new_tensor(self.initial_probabilities[:, None]),
                unused=indices(np.setdiff1d(np.arange(self.pdfs), pdfs), like),
                pdfs=indices(pdfs, like),
                targets=indices(targets, like),
                sources_to_bundles=_SparseMatrix.of(bundles, graph.sources, weights, len(pairs), like),
                bundles_to_sources=_SparseMatrix.of(graph.sources, bundles, weights, states, like),
                bundles_to_targets=_SparseMatrix.of(targets, each, ones, states, like),
                bundles_to_pdfs=_SparseMatrix.of(pdfs, each, ones, self.pdfs, like),
            )
        return self._tables[key]


def _initial_probabilities(graph: FlatGraphs, path: str) -> Array:
    states = len(graph.final_costs)
    current, mean = np.eye(1, states, int(graph.start_states[0]))[0], np.zeros(states)
    with np.errstate(all="ignore"):
        weights, finals = (np.exp(-costs.astype(np.float64)) for costs in (graph.costs, graph.final_costs))
        weights /= (np.bincount(graph.sources, weights, states) + finals)[graph.sources]
        for _ in range(_WARM_UP_STEPS):
            mean += current / _WARM_UP_STEPS
            current = np.bincount(graph.targets, current[graph.sources] * weights, states)
            current = current / current.sum()
    if not np.isfinite(mean).all():
        raise FormatError("the graph's paths end, or its costs are out of range. Is it a den.fst?", file=path)
    return mean


def _rescale(values: Tensor) -> Tensor:
    """Make each column add up to 1, in place, and return the sums that they had."""
    sums = values.sum(0).clamp_(min=torch.finfo(values.dtype).tiny)
    values.div_(sums)
    return sums


def forward_backward(
    denominator: Denominator, outputs: Tensor, leaky_hmm: float, gradient: Tensor | None
) -> Tensor:
    """Return each eg's log probability, and subtract the pdfs' posteriors from `gradient`."""
    graph, (egs, frames, _) = denominator._tables_for(outputs), outputs.shape
    floor, leak = _USABLE_RANGE * math.log(torch.finfo(outputs.dtype).tiny), leaky_hmm * graph.initial

    emitted, ahead = empty((2, len(graph.pdfs), egs), outputs)

    def emit(t: int) -> Tensor:
        """Put each bundle's likelihood, relative to the best, into `emitted`. Return the log of the best."""
        scores = outputs[:, t, : denominator.pdfs].index_fill(1, graph.unused, -math.inf)
        best = scores.amax(1, keepdim=True)
        torch.index_select(
            scores.sub_(best).clamp_(min=floor).exp_().T.contiguous(), 0, graph.pdfs, out=emitted
        )
        return best[:, 0]

    alphas = empty((1 if gradient is None else frames, len(leak), egs), outputs)
    arrived, logs = graph.initial.expand(-1, egs), outputs.new_empty(frames, egs)
    for t in range(frames):
        alpha, best = torch.add(arrived, leak, out=alphas[t % len(alphas)]), emit(t)
        arrived = graph.bundles_to_targets @ emitted.mul_(graph.sources_to_bundles @ alpha)
        logs[t] = _rescale(arrived).log_() + best
    if gradient is not None:
        beta = torch.ones_like(arrived)
        for t in reversed(range(frames)):
            beta += (leak * beta).sum(0)
            _rescale(beta)
            emit(t)
            torch.index_select(beta, 0, graph.targets, out=ahead).mul_(emitted)
            beta = graph.bundles_to_sources @ ahead
            posteriors = graph.bundles_to_pdfs @ ahead.mul_(graph.sources_to_bundles @ alphas[t])
            _rescale(posteriors)
            gradient[:, t, : denominator.pdfs] -= posteriors.T
    return logs.sum(0) + math.log1p(leaky_hmm)
