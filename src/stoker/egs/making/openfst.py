"""Passing graphs to OpenFst and back.

Its binding takes whole graphs only as files of the kind `vector`, and believes every number in them. So all
that goes in is checked here. Only the standard library is used, since loading NumPy and Numba would take
as long as normalizing a thousand egs.
"""

import itertools
import math
import os
import struct
from array import array
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

from stoker.core.errors import FormatError
from stoker.core.extras import needs_extra
from stoker.formats.kaldi.egs.cursor import Cursor
from stoker.formats.kaldi.egs.outline import GRAPH_HEADER, GRAPH_MAGIC, Payload

with needs_extra("fst"):
    import kaldifst as kaldifst

Fst = Any  # A `kaldifst.StdVectorFst`.

ARC = struct.Struct("<iifi")  # The label twice, the cost and the target.
HAS_EPSILONS, HAS_CYCLES, ARCS_RISE = 1 << 22, 1 << 34, 1 << 38  # Among a graph's properties.

_MAGIC = struct.pack("<ii6si8sii", 2125659606, 6, b"vector", 8, b"standard", 2, 0)
_HEADER = struct.Struct("<34sQqqq")  # The magic, properties, start, states and arcs.
_STATE = struct.Struct("<fq")  # The final cost and the number of arcs.
_EXPANDED, _MUTABLE, _QUESTIONS = 1, 2, (1 << 48) - (1 << 16)
_MOST_COST = 1e30  # In all. Sums that overflow make OpenFst end the process.
_DAMAGED = "a graph has a state, label or cost that is out of range; the file is damaged"


class States(NamedTuple):
    """A graph: for each state its final cost, or `inf`, and its arcs as a run of `ARC`."""

    start: int
    finals: Sequence[float]
    arcs: Sequence[bytes]


def _checked(graph: States) -> States:
    data, count = b"".join(graph.arcs), len(graph.finals)
    words, costs = array("I", data), array("f", data)[2::4]
    costs.extend(cost for cost in graph.finals if cost != math.inf)
    if count and not (
        0 <= graph.start < count
        and max(words[3::4], default=0) < count
        and max(words[::4], default=0) < 2**31
        and words[::4] == words[1::4]
        and math.hypot(*costs) < _MOST_COST
    ):
        raise FormatError(_DAMAGED)
    return graph if count else States(-1, [], [])


def from_stored(stored: Payload, at: int = 0) -> tuple[States, int]:
    """Return the graph at byte `at` of a supervision's graphs, and where it ends."""
    _, _, start, count, _ = GRAPH_HEADER.unpack_from(stored, at)
    at += GRAPH_HEADER.size
    offsets = array("I", bytes(stored[at : at + 4 * count + 4])).tolist()
    at += 4 * count + 4
    if offsets[0] or offsets != sorted(offsets):
        raise FormatError(_DAMAGED)
    entries = array("i", bytes(stored[at : at + 12 * offsets[-1]]))
    wide, labels = array("i", bytes(ARC.size * offsets[-1])), entries[::3]
    wide[::4], wide[1::4], wide[2::4], wide[3::4] = labels, labels, entries[1::3], entries[2::3]
    data, finals = wide.tobytes(), [math.inf] * count
    arcs = [data[16 * first : 16 * stop] for first, stop in itertools.pairwise(offsets)]
    for state in [state for state, own in enumerate(arcs) if own[:4] == b"\xff\xff\xff\xff"]:
        finals[state], arcs[state] = ARC.unpack_from(arcs[state])[2], arcs[state][ARC.size :]
    return _checked(States(start, finals, arcs)), at + 12 * offsets[-1]


def read_vector_graph(cursor: Cursor) -> States:
    """Read a graph such as `normalization.fst`."""
    if cursor.peek(len(_MAGIC)) != _MAGIC:
        raise FormatError(
            "expected a binary graph of the kind 'vector' without symbols, as normalization.fst is"
        )
    _, _, start, count, _ = _HEADER.unpack(cursor.take(_HEADER.size, "the header of a graph"))
    finals, arcs = [], []
    for _ in range(count):
        final, size = _STATE.unpack(cursor.take(_STATE.size, "a state"))
        finals.append(final)
        arcs.append(cursor.take(size * ARC.size, f"a state of {size} arcs"))
    if not finals:
        raise FormatError("the graph has no states")
    return _checked(States(start, finals, arcs))


def scaled(graph: States, scale: float) -> States:
    """Return the graph with all its costs multiplied."""
    finals = array("f", [cost if cost == math.inf else cost * scale for cost in graph.finals])
    arcs = [array("f", own) for own in graph.arcs]
    for own in arcs:
        own[2::4] = array("f", [cost * scale for cost in own[2::4]])
    return _checked(States(graph.start, finals, [own.tobytes() for own in arcs]))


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
        parts = [_HEADER.pack(_MAGIC, _EXPANDED | _MUTABLE, graph.start, len(graph.arcs), 0)]
        parts += [b""] * (2 * len(graph.arcs))
        parts[1::2] = map(_STATE.pack, graph.finals, [len(own) // ARC.size for own in graph.arcs])
        parts[2::2] = graph.arcs
        data = b"".join(parts)
        if os.pwrite(self._file.fileno(), data, 0) < len(data):
            raise OSError("there is no room for a temporary file")
        return kaldifst.StdVectorFst.read(self._path)

    def states(self, fst: Fst) -> States:
        if not fst.write(self._path):
            raise OSError("there is no room for a temporary file")
        self._file.seek(0)
        data, at, finals, arcs = self._file.read(), _HEADER.size, [], []
        for _ in range(fst.num_states):
            final, size = _STATE.unpack_from(data, at)
            at += 12 + 16 * size
            finals.append(final)
            arcs.append(data[at - 16 * size : at])
        return States(fst.start, finals, arcs)

    def stored(self, fst: Fst) -> bytes:
        """Return a graph in the form that it has in a supervision."""
        start, finals, arcs = self.states(fst)
        entries = [
            own if final == math.inf else ARC.pack(-1, -1, final, -1) + own
            for final, own in zip(finals, arcs, strict=True)
        ]
        offsets = array("i", itertools.accumulate([len(own) // ARC.size for own in entries], initial=0))
        words = array("i", b"".join(entries))
        del words[::4]
        properties = _EXPANDED | fst.properties(_QUESTIONS, True)
        header = GRAPH_HEADER.pack(GRAPH_MAGIC, properties, start, len(arcs), sum(map(len, arcs)) // ARC.size)
        return b"".join((header, offsets, words))
