"""The forward-backward pass over the egs' own graphs.

The graphs of a batch are taken as one, and every arc is tried at every frame, so that lattices and graphs
with loops are alike. It works on logs: a graph may allow only what the network finds most unlikely.
"""

import math

import torch
from torch import Tensor

from stoker.chain.tensors import indices
from stoker.formats.kaldi.egs import graphs
from stoker.formats.kaldi.egs.supervision import Supervision


class Numerator:
    """The graphs of a batch, on the device of its outputs."""

    def __init__(self, supervision: Supervision, outputs: Tensor) -> None:
        if (supervision.pdfs < 0).any():
            supervision = _without_epsilons(supervision)
        firsts, self.pdfs = indices(supervision.state_offsets, outputs), indices(supervision.pdfs, outputs)
        self.outputs = outputs
        self.arc_egs = torch.repeat_interleave(indices(supervision.arc_offsets, outputs).diff())
        self.state_egs = torch.repeat_interleave(firsts.diff())
        self.starts = (firsts[:-1] + indices(supervision.start_states, outputs))[firsts.diff() > 0]
        self.sources = firsts[self.arc_egs] + indices(supervision.sources, outputs)
        self.targets = firsts[self.arc_egs] + indices(supervision.targets, outputs)
        self.costs = torch.as_tensor(supervision.costs).to(outputs)
        self.final_costs = torch.as_tensor(supervision.final_costs).to(outputs)
        # Where each arc's score at frame 0 lies in the flat outputs.
        self.places = self.arc_egs * outputs[0].numel() + self.pdfs

    def forward_backward(self, gradient: Tensor | None) -> Tensor:
        """Return each eg's log probability, or -inf if it has no path. Add the posteriors to `gradient`."""
        egs, frames, pdfs = self.outputs.shape
        alpha, alphas = torch.full_like(self.final_costs, -math.inf).index_fill_(0, self.starts, 0), []
        for t in range(frames):
            if gradient is not None:
                alphas.append(alpha)
            alpha = _Sums(self._arrivals(alpha, t), self.targets, len(alpha)).logs()
        ends = _Sums(alpha - self.final_costs, self.state_egs, egs)
        if gradient is not None:
            occupancy = ends.divide(self.outputs.new_ones(egs))
            for t in reversed(range(frames)):
                arcs = _Sums(self._arrivals(alphas.pop(), t), self.targets, len(alpha)).divide(occupancy)
                gradient.view(-1)[t * pdfs :].scatter_add_(0, self.places, arcs)
                occupancy = torch.zeros_like(occupancy).scatter_add_(0, self.sources, arcs)
        return ends.logs()

    def _arrivals(self, alpha: Tensor, t: int) -> Tensor:
        """Return the log probability of all the paths that take each arc at frame `t`, up to there."""
        scores = self.outputs.view(-1)[t * self.outputs.shape[2] :].index_select(0, self.places)
        return scores.sub_(self.costs).add_(alpha.index_select(0, self.sources))


def _without_epsilons(supervision: Supervision) -> Supervision:
    """Return unnormalized graphs as Kaldi's loss gets them: its merging removes the arcs without a pdf."""
    given, payloads = Supervision(*(torch.as_tensor(values).numpy(force=True) for values in supervision)), []
    for eg, start in enumerate(given.start_states):
        arcs, states = slice(*given.arc_offsets[eg : eg + 2]), slice(*given.state_offsets[eg : eg + 2])
        ends, labels = (given.sources[arcs], given.targets[arcs]), given.pdfs[arcs] + 1
        graph = graphs.store_graph(start, *ends, labels, given.costs[arcs], given.final_costs[states])
        payloads.append(graphs.join([graph]))
    fields = graphs.flatten(graphs.check_graphs(payloads, len(payloads)))._asdict()
    return supervision._replace(pdfs=fields.pop("labels") - 1, **fields)


class _Sums:
    """Probabilities, given as logs, added up in each of `count` groups."""

    def __init__(self, logs: Tensor, groups: Tensor, count: int) -> None:
        lowest = logs.new_full((count,), torch.finfo(logs.dtype).min)
        self.groups, self.peaks = groups, lowest.scatter_reduce_(0, groups, logs, "amax")
        self.terms = logs.sub_(self.peaks.index_select(0, groups)).exp_()
        self.sums = logs.new_zeros(count).scatter_add_(0, groups, self.terms)

    def logs(self) -> Tensor:
        return self.sums.log() + self.peaks

    def divide(self, amounts: Tensor) -> Tensor:
        """Return each term's share of its group's amount. A sum is at least 1, unless it is 0."""
        return self.terms * (amounts / self.sums.clamp(min=1)).index_select(0, self.groups)
