"""The graph operations on small random graphs, beside a listing of their paths."""

import numpy as np
import pytest

from stoker.core.errors import FormatError
from stoker.egs import Graph
from stoker.egs.making import acceptors
from stoker.egs.making.acceptors import Acceptor
from stoker.formats.kaldi.egs.graphs import check_graphs, flatten, store_graph
from tests.making.test_graphs import paths


def random_graph(rng, *, loops):
    """Arcs lead to later states, or are self-loops. Some are epsilons, and some states lead nowhere."""
    states = int(rng.integers(1, 7))
    sources, targets = np.sort(rng.integers(states, size=(2, 14)), axis=0)
    labels = rng.integers(4, size=14)
    kept = (sources < targets) | (loops & (labels > 0))
    finals = np.where(rng.random(states) < 0.4, rng.integers(3, size=states), np.inf)
    return Graph(
        0, sources[kept], targets[kept], labels[kept], rng.integers(-2, 4, size=14)[kept] / 2, finals
    )


def acceptor_of(graph):
    return Acceptor.of(check_graphs([store_graph(*vars(graph).values())], 1))


def costs_in(graph):
    if isinstance(graph, Acceptor):
        if not graph.states:
            return {}
        graph = Graph(0, *flatten(check_graphs([graph.payload()], 1))[3:])
    count, found = len(graph.final_costs), {}
    for frames in range(5):  # One more label, to a new end, lets a path finish with epsilons.
        finals = np.flatnonzero(np.isfinite(graph.final_costs))
        ends = finals, finals * 0 + count, finals * 0 + 9, graph.final_costs[finals]
        arcs = map(np.append, (graph.sources, graph.targets, graph.labels, graph.costs), ends)
        found |= paths(Graph(0, *arcs, np.append(np.full(count, np.inf), 0)), frames + 1)
    return {labels[:-1]: costs for labels, costs in found.items()}


def least(graph):
    return {labels: min(costs) for labels, costs in costs_in(graph).items()}


@pytest.mark.parametrize("seed", range(4))
def test_operations_keep_the_least_cost_of_each_sequence(seed):
    rng = np.random.default_rng(seed)
    for _ in range(25):
        first, second = random_graph(rng, loops=False), random_graph(rng, loops=True)
        own, other = least(first), least(second)
        assert least(acceptor_of(second).trimmed()) == least(acceptor_of(second).minimized()) == other
        assert acceptor_of(second).trimmed().fewest_labels() == min(map(len, other), default=-1)
        both = acceptor_of(first).composed(acceptor_of(second).sorted())
        wanted = {labels: [cost + other[labels]] for labels, cost in own.items() if labels in other}
        assert costs_in(both.determinized().minimized() if both.states else both) == wanted


def looped(costs):
    """Two branches that loop on one label, at these costs."""
    arcs = np.array([[0, 0, 1, 2], [1, 2, 1, 2], [1, 1, 1, 1]])
    return Graph(0, *arcs, np.array([0, 0, *costs], float), np.array([np.inf, 0, 0]))


def test_endless_and_damaged_graphs_are_refused():
    assert acceptor_of(looped([1, 1])).minimized().determinized().states == 2
    assert not acceptor_of(looped([1, 1])).in_time_order()
    with pytest.raises(acceptors.TooLargeError):
        acceptor_of(looped([1, 2])).determinized()
    with pytest.raises(FormatError, match="cost"):
        acceptor_of(looped([1, np.nan]))
