"""Supervision graphs: from their stored form to arrays of arcs, and back."""

import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stoker.core.arrays import Array, Ints, offsets_of
from stoker.core.errors import FormatError, ItemError
from stoker.formats.kaldi.cursor import CUT_SHORT, MOST_BYTES, Cursor, open_cursor
from stoker.formats.kaldi.egs import _graphs
from stoker.formats.kaldi.egs.outline import GRAPH_HEADER, GRAPH_MAGIC, Payload
from stoker.formats.kaldi.specifiers import parse_rxfilename

ANY_LABEL = 2**31 - 1
_VECTOR_MAGIC = struct.pack("<ii6si8sii", 2125659606, 6, b"vector", 8, b"standard", 2, 0)
_VECTOR_HEADER = struct.Struct("<34sQqqq")  # The magic, properties, start, states and arcs.
_AT_ZERO = np.zeros(1, np.int64)
_MOST_GROWTH = 64  # By removing epsilons.


class CheckedGraphs(NamedTuple):
    """Checked graphs: the words of all, and for each its first word and its numbers of states and arcs."""

    words: Array
    starts: Ints
    states: Ints
    arcs: Ints

    def only(self, graph: int) -> "CheckedGraphs":
        own = slice(graph, graph + 1)
        return CheckedGraphs(self.words, self.starts[own], self.states[own], self.arcs[own])


class FlatGraphs(NamedTuple):
    """Graph `g` has the arcs `arc_offsets[g]:arc_offsets[g + 1]`, and likewise the states' final costs."""

    arc_offsets: Ints
    state_offsets: Ints
    start_states: Array
    sources: Array
    targets: Array
    labels: Array
    costs: Array
    final_costs: Array


def check_graphs(payloads: Sequence[Payload], count: int, most_label: int = ANY_LABEL) -> CheckedGraphs:
    """Return the `count` graphs in `payloads`, once it is sure that kernels can follow their numbers."""
    words = np.frombuffer(data := b"".join(payloads), np.int32, len(data) // 4)
    starts, states, arcs = np.empty((3, count), np.int64)
    if (bad := _graphs.find_graphs(words, most_label, starts, states, arcs)) >= 0:
        raise ItemError("a graph has a state or a label that is out of range; the file is damaged", bad)
    return CheckedGraphs(words, starts, states, arcs)


def flatten(graphs: CheckedGraphs) -> FlatGraphs:
    """Return the arcs and final costs of all the graphs, end to end."""
    arc_offsets, state_offsets = offsets_of(graphs.arcs), offsets_of(graphs.states)
    sources, targets, labels = np.empty((3, arc_offsets[-1]), np.int32)
    costs, finals = np.empty(arc_offsets[-1], np.float32), np.empty(state_offsets[-1], np.float32)
    _graphs.flatten_graphs(graphs.words, graphs.starts, sources, targets, labels, costs, finals)
    start_states = graphs.words[graphs.starts + _graphs.START]
    return FlatGraphs(arc_offsets, state_offsets, start_states, sources, targets, labels, costs, finals)


def find_layers(graphs: CheckedGraphs, frames: Ints) -> tuple[Ints, Ints]:
    """Return `layers` and `bases`: the first state of time `t` in graph `g` is `layers[bases[g] + t]`."""
    bases = offsets_of(np.minimum(frames, graphs.states) + 1)
    layers = np.empty(bases[-1], np.int64)
    if (bad := _graphs.find_layers(graphs.words, graphs.starts, frames, bases, layers)) >= 0:
        raise ItemError(
            f"expected a graph whose paths all have {frames[bad]} labels, with no epsilons and its "
            "states in time order, as chain-get-supervision makes it",
            bad,
        )
    return layers, bases


def seal_all(words: Array, starts: Ints) -> None:
    """Fill in the properties of sound graphs in the int32 `words`, whose headers are otherwise complete."""
    _graphs.set_properties(words, starts)


def unsealed(offsets: Array, entries: Array, start: int) -> Array:
    """Return the words of a graph without its properties, from int32 offsets and flat entries."""
    arcs = int(np.count_nonzero(entries[::3] >= 0))
    header = np.frombuffer(GRAPH_HEADER.pack(GRAPH_MAGIC, 0, start, len(offsets) - 1, arcs), np.int32)
    return np.concatenate((header, offsets, entries))


def seal(offsets: Array, entries: Array, start: int) -> bytes:
    """Return a graph with its header, from int32 offsets and flat entries that are known to be sound."""
    words = unsealed(offsets, entries, start)
    seal_all(words, _AT_ZERO)
    return words.tobytes()


def store_graph(
    start: int, sources: Array, targets: Array, labels: Array, costs: Array, final_costs: Array
) -> bytes:
    """Return the stored form of a graph. Each state's arcs keep their order; `inf` means not final."""
    states = len(final_costs)
    if not len(sources) == len(targets) == len(labels) == len(costs):
        raise ValueError("a graph needs as many sources, targets, labels and costs as it has arcs")
    ends = np.concatenate((sources, targets, [start] if states else []))
    if len(ends) and (ends.min() < 0 or ends.max() >= states or labels.min(initial=0) < 0):
        raise ValueError(f"a graph needs states from 0 to {states - 1}, and labels from 0")
    finals = np.flatnonzero(final_costs != np.inf)  # Each is the first entry of its state.
    owners = np.concatenate((finals, sources)).astype(np.int64)
    entries = np.full((len(owners), 3), -1, np.int32)
    entries[len(finals) :, 0], entries[len(finals) :, 2] = labels, targets
    entries[:, 1] = np.concatenate((final_costs[finals], costs), dtype=np.float32).view(np.int32)
    offsets = offsets_of(np.bincount(owners, minlength=states)).astype(np.int32)
    return seal(offsets, entries[np.argsort(owners, kind="stable")].reshape(-1), int(start) if states else -1)


def join(payloads: Sequence[Payload]) -> bytes:
    """Return the graph whose paths run through each of these in turn, as Kaldi's merge makes it."""
    graphs = check_graphs(payloads, len(payloads))
    if not graphs.states.all():
        raise ItemError("an empty graph cannot be merged", int(graphs.states.argmin()))
    return seal(*joined(graphs), 0)


def joined(graphs: CheckedGraphs) -> tuple[Array, Array]:
    """Return the offsets and entries of graphs in a row, without epsilons. None may be empty."""
    bases = offsets_of(graphs.states)
    offsets, size = np.empty(bases[-1] + 1, np.int32), len(graphs.words) // 3
    for growth in (2, 8, _MOST_GROWTH):
        entries = np.empty(3 * growth * size, np.int32)
        states = _graphs.join_graphs(graphs.words, graphs.starts, bases, offsets, entries)
        if states > 0:
            return offsets[: states + 1], entries[: 3 * offsets[states]]
    raise FormatError("the graphs have cycles of epsilons, or too many epsilons to remove")


def split_joined(payload: Payload, count: int, frames: int) -> list[bytes]:
    """Return `count` graphs of so many `frames` that `join` makes this one of. Their paths cost the same in all.

    The states where two graphs meet all have the arcs of the second's start, each with its own final cost
    added. The first of them serves as that start.
    """
    joined = check_graphs([payload], 1)
    flat, layers = flatten(joined), [*find_layers(joined, np.array([count * frames]))[0], joined.states[0]]
    arcs, graphs = np.searchsorted(flat.sources, np.arange(layers[-1] + 1)), []
    for time in range(0, count * frames, frames):
        start, second, last, stop = (layers[time + t] for t in (0, 1, frames, frames + 1))
        finals = np.full(stop - second + 1, np.inf, np.float32)
        if stop == layers[-1]:
            finals[last - stop :] = flat.final_costs[last:]
        else:
            least = np.minimum.reduceat(flat.costs[: arcs[stop]], arcs[last:stop])
            finals[last - stop :] = least - least[0]
        own = np.r_[arcs[start] : arcs[start + 1], arcs[second] : arcs[last]]
        sources, targets = np.maximum(flat.sources[own] - second + 1, 0), flat.targets[own] - second + 1
        graphs.append(store_graph(0, sources, targets, flat.labels[own], flat.costs[own], finals))
    return graphs


def vector_graph_at(cursor: Cursor) -> bytes:
    """Read one of OpenFst's `vector` graphs as an acceptor of its input labels, stored but not checked."""
    if cursor.peek(len(_VECTOR_MAGIC)) != _VECTOR_MAGIC:
        raise FormatError("expected a binary graph of the kind 'vector' without symbols, like den.fst")
    _, _, start, states, _ = _VECTOR_HEADER.unpack(cursor.take(_VECTOR_HEADER.size, "the header of a graph"))
    if not 0 <= states < MOST_BYTES // 12:
        raise FormatError(f"a graph cannot have {states} states; the file is damaged")
    size = 64 * states + 64
    while True:
        vector = np.frombuffer(data := cursor.peek(size), np.int32, len(data) // 4)
        offsets, entries = np.empty(len(vector) // 3 + 1, np.int32), np.empty(len(vector), np.int32)
        if (used := _graphs.compact_vector(vector, states, offsets, entries)) >= 0:
            cursor.at += 4 * used
            return unsealed(offsets[: states + 1], entries[: 3 * offsets[states]], start).tobytes()
        if len(data) < size or size > MOST_BYTES:
            raise FormatError(f"a graph of {states} states does not end. {CUT_SHORT}")
        size *= 4


def read_graph(name: str | os.PathLike[str]) -> CheckedGraphs:
    """Return the one graph, checked and not empty, in a file such as `normalization.fst`."""
    with open_cursor(parse_rxfilename(os.fspath(name))) as cursor:
        try:
            graph = check_graphs([vector_graph_at(cursor)], 1)
            if not graph.states[0]:
                raise FormatError("the graph has no states")
        except FormatError as error:
            raise cursor.locate(error, None) from None
    return graph
