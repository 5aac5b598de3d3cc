"""Passing graphs to OpenFst and back.

Its binding takes whole graphs only as files, and believes every number in them. So all that goes in is
checked here. Only the standard library is used, since loading NumPy and Numba would take as long as
normalizing a thousand egs; strided slices of arrays stand in for loops.
"""

import math
import operator
import os
import struct
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, compress, pairwise
from typing import IO, Any, NamedTuple

from stoker.core.errors import FormatError
from stoker.core.extras import needs_extra
from stoker.formats.kaldi.cursor import Cursor
from stoker.formats.kaldi.egs.outline import GRAPH_HEADER, GRAPH_MAGIC

with needs_extra("fst"):
    import kaldifst as kaldifst

Fst = Any  # A `kaldifst.StdVectorFst`.
Arc = tuple[int, int, float, int]  # The label twice, the cost and the target.

HAS_EPSILONS, HAS_CYCLES, ARCS_RISE = 1 << 22, 1 << 34, 1 << 38  # Among a graph's properties.

_ARC = struct.Struct("<iifi")
_VECTOR_MAGIC = struct.pack("<ii6si8sii", 2125659606, 6, b"vector", 8, b"standard", 2, 0)
_VECTOR_HEADER, _VECTOR_STATE = struct.Struct("<34sQqqq"), struct.Struct("<fq")
# A `const` file has a header, then five words for each state (final cost, first arc, arcs and two counts that
# are not needed), then the arcs.
_CONST_MAGIC = struct.pack("<ii5si8sii", 2125659606, 5, b"const", 8, b"standard", 2, 0)
_CONST_HEADER = struct.Struct("<33sQqqq")  # The magic, properties, start, states and arcs.
_EXPANDED = 1
_MOST_COST = 1e30  # Sums that overflow make OpenFst end the process.
_DAMAGED = "a graph has a state, label or cost that is out of range; the file is damaged"
_NO_ROOM = "there is no room for a temporary file"


class States(NamedTuple):
    """A graph. State `s` has a final cost, or `inf`, and the packed arcs `offsets[s]` to `offsets[s + 1]`."""

    start: int
    finals: Sequence[float]
    offsets: Sequence[int]
    arcs: bytes

    @classmethod
    def of(cls, start: int, finals: Sequence[float], arcs: Sequence[Sequence[Arc]]) -> "States":
        packed = b"".join([_ARC.pack(*arc) for own in arcs for arc in own])
        return cls(start, finals, list(accumulate(map(len, arcs), initial=0)), packed)

    def arcs_by_state(self) -> list[list[Arc]]:
        arcs = list(_ARC.iter_unpack(self.arcs))
        return [arcs[first:stop] for first, stop in pairwise(self.offsets)]


def _checked(graph: States) -> States:
    words, costs, count = array("I", graph.arcs), array("f", graph.arcs)[2::4], len(graph.finals)
    if count and not (
        0 <= graph.start < count
        and max(words[3::4], default=0) < count
        and max(words[::4], default=0) < 2**31
        and words[::4] == words[1::4]
        and math.hypot(*costs, *filter(math.inf.__ne__, graph.finals)) < _MOST_COST
    ):
        raise FormatError(_DAMAGED)
    return graph if count else States(-1, [], [0], b"")


def stored_graphs(stored: bytes) -> Iterator[States]:
    """Yield the graphs of a supervision."""
    end = 0
    while end < len(stored):
        _, _, start, count, _ = GRAPH_HEADER.unpack_from(stored, end)
        at = end + GRAPH_HEADER.size + 4 * (count + 1)
        offsets = array("I", stored[end + GRAPH_HEADER.size : at]).tolist()
        if offsets[0] or offsets != sorted(offsets):
            raise FormatError(_DAMAGED)
        end = at + 12 * offsets[-1]
        entries, wide = array("i", stored[at:end]), array("i", bytes(_ARC.size * offsets[-1]))
        labels = entries[::3]
        wide[::4], wide[1::4], wide[2::4], wide[3::4] = labels, labels, entries[1::3], entries[2::3]
        is_final = [first < stop and labels[first] == -1 for first, stop in pairwise(offsets)]
        data, finals, parts, done = wide.tobytes(), [math.inf] * count, [], 0
        for state in compress(range(count), is_final):  # Its first entry holds the cost, and is no arc.
            at = _ARC.size * offsets[state]
            finals[state] = _ARC.unpack_from(data, at)[2]
            parts.append(data[done:at])
            done = at + _ARC.size
        offsets = list(map(operator.sub, offsets, accumulate(is_final, initial=0)))
        yield _checked(States(start, finals, offsets, b"".join([*parts, data[done:]])))


def read_vector_graph(cursor: Cursor) -> States:
    """Read a graph such as `normalization.fst`."""
    if cursor.peek(len(_VECTOR_MAGIC)) != _VECTOR_MAGIC:
        raise FormatError(
            "expected a binary graph of the kind 'vector' without symbols, like normalization.fst"
        )
    _, _, start, count, _ = _VECTOR_HEADER.unpack(cursor.take(_VECTOR_HEADER.size, "the header of a graph"))
    finals, offsets, arcs = [], [0], []
    for _ in range(count):
        final, size = _VECTOR_STATE.unpack(cursor.take(_VECTOR_STATE.size, "a state"))
        finals.append(final)
        offsets.append(offsets[-1] + size)
        arcs.append(cursor.take(size * _ARC.size, f"a state of {size} arcs"))
    if not finals:
        raise FormatError("the graph has no states")
    return _checked(States(start, finals, offsets, b"".join(arcs)))


def scaled(graph: States, scale: float) -> States:
    """Return the graph with all its costs multiplied."""
    finals = array("f", [cost if cost == math.inf else cost * scale for cost in graph.finals])
    arcs = array("f", graph.arcs)
    arcs[2::4] = array("f", [cost * scale for cost in arcs[2::4]])
    return _checked(graph._replace(finals=finals, arcs=arcs.tobytes()))


class Bridge:
    """A scratch file through which graphs pass. It serves one thread."""

    def __init__(self) -> None:
        self._file: IO[bytes]
        if hasattr(os, "memfd_create"):  # A file on disk would be flushed each time that it is rewritten.
            self._file = open(os.memfd_create("graph"), "r+b", buffering=0)  # noqa: SIM115
            self._path = f"/proc/self/fd/{self._file.fileno()}"
        else:
            import tempfile

            self._file = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115
            self._path = self._file.name

    def close(self) -> None:
        self._file.close()

    def load(self, graph: States) -> Fst:
        start, finals, offsets, arcs = graph
        states = array("i", bytes(20 * len(finals)))
        states[::5], states[1::5] = array("i", array("f", finals).tobytes()), array("i", offsets[:-1])
        states[2::5] = array("i", map(operator.sub, offsets[1:], offsets))
        data = b"".join(
            (_CONST_HEADER.pack(_CONST_MAGIC, _EXPANDED, start, len(finals), offsets[-1]), states, arcs)
        )
        if os.pwrite(self._file.fileno(), data, 0) < len(data):
            raise OSError(_NO_ROOM)
        return kaldifst.StdVectorFst(kaldifst.StdConstFst.read(self._path))

    def _save(self, fst: Fst) -> tuple[States, int]:
        """Return a graph and its properties, all of which OpenFst works out for a `const` one."""
        if not kaldifst.StdConstFst(fst).write(self._path):
            raise OSError(_NO_ROOM)
        self._file.seek(0)
        data = self._file.read()
        _, properties, start, count, arcs = _CONST_HEADER.unpack_from(data)
        states = data[_CONST_HEADER.size : (end := _CONST_HEADER.size + 20 * count)]
        return States(
            start, array("f", states)[::5], [*array("i", states)[1::5], arcs], data[end:]
        ), properties

    def states(self, fst: Fst) -> States:
        return self._save(fst)[0]

    def stored(self, fst: Fst) -> bytes:
        """Return a graph in the form that it has in a supervision."""
        (start, finals, offsets, arcs), properties = self._save(fst)
        is_final, parts, done = list(map(math.isfinite, finals)), list[bytes](), 0
        for state in compress(range(len(finals)), is_final):
            parts += arcs[done : (done := _ARC.size * offsets[state])], _ARC.pack(-1, -1, finals[state], -1)
        entries = array("i", b"".join([*parts, arcs[done:]]))
        del entries[::4]
        header = GRAPH_HEADER.pack(GRAPH_MAGIC, properties, start, len(finals), offsets[-1])
        return b"".join(
            (header, array("i", map(operator.add, offsets, accumulate(is_final, initial=0))), entries)
        )
