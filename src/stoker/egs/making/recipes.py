"""What is done to the graphs of chain egs: normalizing them, and freeing them from their timing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stoker.core.errors import FormatError
from stoker.egs.making import _acceptors
from stoker.egs.making.acceptors import MOST_STATES, Acceptor, TooLargeError
from stoker.formats.kaldi.egs._graphs import OFFSETS
from stoker.formats.kaldi.egs.graphs import StoredGraphs, check_graphs, read_graph
from stoker.formats.kaldi.egs.outline import Payload
from stoker.formats.kaldi.model import TransitionModel

GRAPHS_PER_TASK = 256

EMPTY = "left with no path by the normalization graph (is it that of this tree?)"
TOO_LARGE = f"too large: its graph reaches {MOST_STATES:,} states"


class Given(NamedTuple):
    """The stored graphs of one eg. `key` picks the path of an unconstrained eg's alignment."""

    stored: Payload
    graph_count: int = 1
    end_to_end: bool = False
    key: int = 0


class Made(NamedTuple):
    """New graphs and, if they were made unconstrained, an alignment. Or the reason why the eg is dropped."""

    stored: bytes = b""
    alignment: bytes = b""
    dropped: str | None = None
    damage: FormatError | None = None


def read_normalization(name: str, scale: float) -> Acceptor:
    try:
        graph = Acceptor.of(read_graph(name)).sorted()
    except FormatError as error:
        raise FormatError(error.problem, file=name, byte=error.byte) from None
    graph.costs[:] *= np.float32(scale)
    return graph


class GraphRecipe:
    """Makes graphs unconstrained if it has a `model`, then normalizes them if it has `normalization`.

    The first step takes freshly cut graphs only: state 0 has an epsilon to each of the states from 1 that
    read the first frame, there are no other epsilons, and every path ends in the last state.
    """

    def __init__(self, normalization: Acceptor | None, model: TransitionModel | None = None) -> None:
        self.normalization, self.model = normalization, model
        if model:
            tuples, is_loop = model.tuples, model.self_loops
            loops = np.zeros(len(tuples), np.int64)
            loops[tuples[is_loop][::-1]] = np.flatnonzero(is_loop)[::-1]  # Of several, the first counts.
            self._loops = loops[tuples]  # The self-loop of each transition id's tuple, or 0.
            # Without self-loops. The last entry is for the label -1, which marks a final cost.
            self._onward = np.append(np.where(is_loop, 0, np.arange(len(tuples))), -1).astype(np.int32)

    def __call__(self, egs: Sequence[Given]) -> list[Made]:
        return [*map(self._try, egs)]

    def _try(self, given: Given) -> Made:
        try:
            return self._make(given)
        except TooLargeError:
            return Made(dropped=TOO_LARGE)
        except FormatError as error:
            return Made(damage=error)

    def _make(self, given: Given) -> Made:
        stored, alignment = given.stored, b""
        if self.model:
            stored, alignment = self._unconstrained(check_graphs([stored], 1), self.model, given.key)
        if self.normalization is None:
            return Made(bytes(stored), alignment)
        graphs, made = check_graphs([stored], given.graph_count), []
        for i in range(given.graph_count):
            graph, constrained = Acceptor.of(graphs.only(i)), not (given.end_to_end or self.model)
            if constrained and not graph.in_time_order():
                raise FormatError("the states of a constrained graph are not in time order; it is damaged")
            if not (graph := graph.composed(self.normalization)).states:
                return Made(dropped=EMPTY)
            if constrained:
                # Kaldi does both steps before composing too. That changes no cost, and saves no time.
                graph = graph.determinized().minimized()
            made.append(graph.stored())
        return Made(b"".join(made), alignment)

    def _unconstrained(self, cut: StoredGraphs, model: TransitionModel, key: int) -> tuple[bytes, bytes]:
        """Return the graph of the same phones, in pdfs, each of any length; and the pdfs of an old path."""
        words = cut.words.copy()
        offsets, entries = words[OFFSETS : (end := OFFSETS + cut.states[0] + 1)], words[end:]
        path = _acceptors.random_labels(offsets, entries, np.uint64(key))[1:]
        later = entries[3 * offsets[offsets[1] + 1] :: 3]  # A chunk may start in the middle of a phone.
        later[:] = self._onward[later]
        words.flags.writeable = False  # As the kernel is compiled.
        phones = Acceptor.of(cut._replace(words=words)).determinized()
        graph = phones.with_self_loops(model.pdfs, self._loops).determinized().minimized()
        return graph.stored(), model.pdfs[path].astype(np.int32).tobytes()
