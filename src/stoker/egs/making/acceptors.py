"""The graph operations that egs need, over kernels.

OpenFst's binding takes graphs only as files and holds the GIL. Through it, unconstrained egs were made at 0.7
times Kaldi's speed on two cores.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.errors import FormatError
from stoker.egs.making import _acceptors
from stoker.formats.kaldi.egs import _graphs
from stoker.formats.kaldi.egs.graphs import CheckedGraphs, joined, seal

MOST_STATES = 200_000
TOO_LARGE = f"too large: its graph reaches {MOST_STATES:,} states"
_MOST_COST = 1e30  # Sums must not overflow.


class TooLargeError(Exception):
    """A graph has grown past the limits."""


class Acceptor(NamedTuple):
    """A graph without epsilons that starts in state 0, laid out as a stored one. It may have no states."""

    offsets: Array
    entries: Array

    @classmethod
    def of(cls, graph: CheckedGraphs) -> "Acceptor":
        """Return one checked graph without its epsilons."""
        made = cls(*joined(graph)) if graph.states[0] else cls(np.zeros(1, np.int32), np.zeros(0, np.int32))
        if not np.abs(made.costs).max(initial=0) < _MOST_COST:
            raise FormatError("a graph has a cost that is out of range; the file is damaged")
        return made

    @property
    def states(self) -> int:
        return len(self.offsets) - 1

    @property
    def costs(self) -> Array:
        return self.entries[1::3].view(np.float32)

    @property
    def sources(self) -> Ints:
        return np.repeat(np.arange(self.states), self.offsets[1:] - self.offsets[:-1])

    def in_time_order(self) -> bool:
        return bool(((self.entries[2::3] > self.sources) | (self.entries[::3] < 0)).all())

    def payload(self) -> bytes:
        return seal(self.offsets, self.entries, 0)

    def sorted(self) -> "Acceptor":
        """Return the acceptor with each state's arcs in the order of their labels."""
        rows = self.entries.reshape(-1, 3)
        return Acceptor(self.offsets, rows[np.lexsort((rows[:, 0], self.sources))].reshape(-1))

    def composed(self, other: "Acceptor") -> "Acceptor":
        """Return the paths that the sorted `other` has too, with its costs added."""
        return self._made(_acceptors.compose, *other).trimmed() if self.states else self

    def trimmed(self) -> "Acceptor":
        """Return the acceptor without the states that lead to no end."""
        return self._made(_acceptors.renumber, _graphs.live_states(*self)) if self.states else self

    def determinized(self) -> "Acceptor":
        return self._made(_acceptors.determinize)

    def minimized(self) -> "Acceptor":
        return self._made(_acceptors.renumber, _acceptors.equivalent_states(*self))

    def with_self_loops(self, pdfs: Ints, loops: Ints) -> "Acceptor":
        return self._made(_acceptors.add_self_loops, pdfs, loops)

    def fewest_labels(self) -> int:
        return _acceptors.fewest_labels(*self)

    def _made(self, kernel: Callable[..., int], *arguments: Array) -> "Acceptor":
        room = len(self.entries) + 64
        while self.states < _acceptors.MOST_ROOM:
            room = min(room, _acceptors.MOST_ROOM)
            offsets, entries = np.empty(room + 1, np.int32), np.empty(3 * room, np.int32)
            if 0 <= (states := kernel(*self, *arguments, offsets, entries)) < MOST_STATES:
                return Acceptor(offsets[: states + 1], entries[: 3 * offsets[states]])
            if states >= 0 or room == _acceptors.MOST_ROOM:
                break
            room *= 4
        raise TooLargeError
