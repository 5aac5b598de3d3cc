"""What is done to the graphs of chain egs: normalizing them, and freeing them from their timing."""

import random
from array import array
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from typing import NamedTuple

from stoker.core.errors import FormatError
from stoker.egs.making import openfst
from stoker.egs.making.openfst import Bridge, Fst, States, kaldifst
from stoker.formats.kaldi.cursor import float32, open_cursor
from stoker.formats.kaldi.specifiers import parse_rxfilename

MOST_STATES = 200_000
GRAPHS_PER_TASK = 48

EMPTY = "left with no path by the normalization graph (is it that of this tree?)"
TOO_LARGE = f"too large: its graph reaches {MOST_STATES:,} states"


class Transitions(NamedTuple):
    """For each transition id: its pdf, whether it is a self-loop, and its tuple's self-loop id, or 0."""

    pdfs: Sequence[int]
    is_loop: Sequence[bool]
    loops: Sequence[int]


class Graphs(NamedTuple):
    """The stored graphs of one eg. `seed` picks the path of an unconstrained eg's alignment."""

    stored: bytes
    end_to_end: bool = False
    seed: int = 0


class Made(NamedTuple):
    """New graphs and, if they were made unconstrained, an alignment. Or the reason why the eg is dropped."""

    stored: bytes = b""
    alignment: bytes = b""
    dropped: str | None = None
    damage: FormatError | None = None


class _DropError(Exception):
    """No eg can be made of this graph, for the reason given."""


def read_normalization(name: str, scale: float) -> States:
    with open_cursor(parse_rxfilename(name)) as cursor:
        try:
            graph = openfst.read_vector_graph(cursor)
        except FormatError as error:
            raise cursor.locate(error, None) from None
    return graph if scale == 1 else openfst.scaled(graph, float32(scale))


class Recipe:
    """Makes graphs unconstrained if it has `transitions`, then normalizes them if it has `normalization`.

    The first step takes freshly cut graphs only: state 0 has an epsilon to each of the states from 1 that
    read the first frame, there are no other epsilons, and every path ends in the last state.
    """

    def __init__(self, normalization: States | None, transitions: Transitions | None = None) -> None:
        self.normalization, self.transitions = normalization, transitions

    def __reduce__(self) -> tuple[object, ...]:
        return Recipe, (self.normalization, self.transitions)

    def __call__(self, egs: Sequence[Graphs]) -> list[Made]:
        results = []
        with closing(Bridge()) as bridge:
            for graphs in egs:
                try:
                    results.append(self._make(bridge, graphs))
                except _DropError as reason:
                    results.append(Made(dropped=str(reason)))
                except FormatError as error:
                    results.append(Made(damage=error))
        return results

    @cached_property
    def _normalizer(self) -> Fst:
        assert self.normalization is not None
        with closing(Bridge()) as bridge:
            fst = _without_epsilons(bridge, self.normalization)
        kaldifst.arcsort(fst)
        return fst

    def _make(self, bridge: Bridge, graphs: Graphs) -> Made:
        parts, alignment = [], b""
        for graph in openfst.stored_graphs(graphs.stored):
            if self.transitions:
                alignment = _random_pdfs(graph, self.transitions, graphs.seed)
                fst = _unconstrained(bridge, graph, self.transitions)
            elif graphs.end_to_end:
                fst = _without_epsilons(bridge, graph)
            elif not (fst := bridge.load(graph)).properties(openfst.ARCS_RISE, True):
                raise FormatError("the states of a constrained graph are not in time order; it is damaged")
            if self.normalization:
                kaldifst.arcsort(fst, "olabel")
                fst = kaldifst.compose(fst, self._normalizer)
                if not fst.num_states:
                    raise _DropError(EMPTY)
                if not (graphs.end_to_end or self.transitions):
                    # Kaldi does both steps before composing too. That changes no cost, and saves no time.
                    kaldifst.minimize(_determinized(fst))
                    fst = kaldifst.determinize(fst)  # This only renumbers the states, breadth-first.
            parts.append(bridge.stored(fst))
        return Made(b"".join(parts), alignment)


def _without_epsilons(bridge: Bridge, graph: States) -> Fst:
    """Load a graph that may have cycles, and remove its epsilons."""
    fst = bridge.load(graph)
    if fst.properties(openfst.HAS_EPSILONS, True):
        epsilons = [[arc for arc in own if not arc[0]] for own in graph.arcs_by_state()]
        if bridge.load(States.of(graph.start, graph.finals, epsilons)).properties(openfst.HAS_CYCLES, True):
            raise FormatError("a graph has a cycle of epsilons; it is damaged")  # Removal might never end.
        kaldifst.rmepsilon(fst)
    return fst


def _determinized(fst: Fst) -> Fst:
    """Remove epsilons and determinize, in place."""
    try:
        kaldifst.determinize_star(fst, max_states=MOST_STATES)
    except RuntimeError:
        raise _DropError(TOO_LARGE) from None
    return fst


def _random_pdfs(graph: States, transitions: Transitions, seed: int) -> bytes:
    draw, words, offsets = random.Random(seed).random, array("i", graph.arcs), graph.offsets
    pdfs, state = array("i"), graph.start
    while count := offsets[state + 1] - offsets[state]:
        arc = 4 * (offsets[state] + int(draw() * count))
        pdfs.append(transitions.pdfs[words[arc]])
        state = words[arc + 3]
    return pdfs[1:].tobytes()  # The first arc is an epsilon.


def _unconstrained(bridge: Bridge, graph: States, transitions: Transitions) -> Fst:
    """Return the graph of the same phones, in pdfs, in which each may take any number of frames."""
    pdfs, is_loop, loops = transitions
    words, first_frame = array("i", graph.arcs), slice(graph.offsets[graph.offsets[1] + 1])
    labels = array("i", [0 if is_loop[label] else label for label in words[::4]])
    labels[first_frame] = words[::4][first_frame]  # A chunk may start in the middle of a phone.
    words[::4] = words[1::4] = labels
    graph = bridge.states(_determinized(bridge.load(graph._replace(arcs=words.tobytes()))))

    # A new state is an old one, and the self-loop that belongs to the arc by which it was reached.
    queue, old, arcs = [(graph.start, 0)], graph.arcs_by_state(), []
    numbers = {queue[0]: 0}
    for number, (state, loop) in enumerate(queue):
        made = [(pdfs[loop] + 1, pdfs[loop] + 1, 0.0, number)] if loop else []
        for label, _, cost, target in old[state]:
            if (pair := (target, loops[label])) not in numbers:
                numbers[pair] = len(queue)
                queue.append(pair)
            made.append((pdfs[label] + 1, pdfs[label] + 1, cost, numbers[pair]))
        arcs.append(made)
    fst = _determinized(bridge.load(States.of(0, [graph.finals[state] for state, _ in queue], arcs)))
    kaldifst.minimize(fst)
    return fst
