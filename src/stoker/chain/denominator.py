"""The denominator graph, and its forward-backward pass for a whole batch.

The pass works on probabilities, rescaled at every frame, in arrays of shape (states, egs). Each of its steps
is an `_ArcSum`. Only the states' probabilities are kept for the way back.
"""

import itertools
import math
import os
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from stoker.chain.tensors import empty, indices
from stoker.core.arrays import Array, offsets_of, runs
from stoker.core.errors import FormatError
from stoker.formats.kaldi.egs.graphs import FlatGraphs, flatten, read_graph
from stoker.io.files import PathLike

_WARM_UP_STEPS = 100  # Kaldi's initial probabilities are the mean occupancy over so many frames.
_USABLE_RANGE = 0.7  # The share of a float's negative exponents that likelihoods may take.
_CPU_BLOCK_BUNDLES = 8192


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


class _ArcSum:
    """Adds up `weights * x[x_rows] * y[y_rows]` over the arcs of each of `height` rows.

    Arcs with the same row and row of `x` form a bundle, whose sum is multiplied only once. So all sums are
    products with fixed sparse matrices. A CPU takes them in blocks of rows that stay in its cache, which is
    1.6 times as fast on one core for 120,000 bundles.
    """

    def __init__(
        self, rows: Array, *, x_rows: Array, y_rows: Array, weights: Array, height: int, like: Tensor
    ) -> None:
        pairs, bundles = np.unique(rows.astype(np.int64) << 32 | x_rows, return_inverse=True)
        firsts = np.searchsorted(pairs >> 32, np.arange(height + 1))  # The first bundle of each row.
        blocks = firsts[:-1].clip(max=len(pairs) - 1) // (_CPU_BLOCK_BUNDLES if like.is_cpu else len(pairs))
        self._blocks = []
        for top, bottom in itertools.pairwise(runs(blocks).tolist()):
            own, arcs = pairs[firsts[top] : firsts[bottom]], (top <= rows) & (rows < bottom)
            each, ones = np.arange(len(own)), np.ones(len(own))
            from_y = _SparseMatrix.of(
                bundles[arcs] - firsts[top], y_rows[arcs], weights[arcs], len(own), like
            )
            to_rows = _SparseMatrix.of((own >> 32) - top, each, ones, bottom - top, like)
            self._blocks.append((indices(own & 0xFFFFFFFF, like), from_y, to_rows))

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        sums = [
            to_rows @ (from_y @ y).mul_(x.index_select(0, of_x)) for of_x, from_y, to_rows in self._blocks
        ]
        return torch.cat(sums)


class _GraphTensors(NamedTuple):
    """The graph on one device, in one precision."""

    initial: Tensor  # (states, 1)
    unused: Tensor  # The pdfs that no arc has.
    at_targets: _ArcSum  # Of the pdfs' likelihoods and the sources' alphas.
    at_sources: _ArcSum  # Of the likelihoods and the targets' betas.
    at_pdfs: _ArcSum  # Of the targets' betas and the sources' alphas.


class Denominator:
    """The graph of a chain model's `den.fst`. It follows the network's outputs to their device.

    `initial_probabilities` has Kaldi's for each state, and `pdfs` is one more than the highest pdf.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = os.fspath(path)
        self._graph = graph = flatten(read_graph(self.path))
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
            sources, targets, pdfs = graph.sources, graph.targets, graph.labels - 1
            over_arcs = partial(_ArcSum, weights=np.exp(-graph.costs.astype(np.float64)), like=like)
            self._tables[key] = _GraphTensors(
                initial=like.new_tensor(self.initial_probabilities[:, None]),
                unused=indices(np.setdiff1d(np.arange(self.pdfs), pdfs), like),
                at_targets=over_arcs(targets, x_rows=pdfs, y_rows=sources, height=states),
                at_sources=over_arcs(sources, x_rows=pdfs, y_rows=targets, height=states),
                at_pdfs=over_arcs(pdfs, x_rows=targets, y_rows=sources, height=self.pdfs),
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

    def emit(t: int) -> tuple[Tensor, Tensor]:
        """Return the likelihoods of the pdfs relative to the best, and the log of the best."""
        scores = outputs[:, t, : denominator.pdfs].index_fill(1, graph.unused, -math.inf)
        best = scores.amax(1, keepdim=True)
        return scores.sub_(best).clamp_(min=floor).exp_().T.contiguous(), best[:, 0]

    alphas = empty((1 if gradient is None else frames, len(leak), egs), outputs)
    arrived, logs = graph.initial.expand(-1, egs), outputs.new_empty(frames, egs)
    for t in range(frames):
        likelihoods, best = emit(t)
        arrived = graph.at_targets(likelihoods, torch.add(arrived, leak, out=alphas[t % len(alphas)]))
        logs[t] = _rescale(arrived).log_() + best
    if gradient is not None:
        beta = torch.ones_like(arrived)
        for t in reversed(range(frames)):
            beta += (leak * beta).sum(0)
            _rescale(beta)
            likelihoods, _ = emit(t)
            posteriors = graph.at_pdfs(beta, alphas[t]).mul_(likelihoods)
            beta = graph.at_sources(likelihoods, beta)
            _rescale(posteriors)
            gradient[:, t, : denominator.pdfs] -= posteriors.T
    return logs.sum(0) + math.log1p(leaky_hmm)
