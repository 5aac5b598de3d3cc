"""What is done to the graphs of chain egs: normalizing them, and freeing them from their timing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stoker.core.errors import FormatError
from stoker.core.seeds import EpochSeed
from stoker.core.strings import Strings
from stoker.egs.making import _acceptors
from stoker.egs.making.acceptors import MOST_STATES, Acceptor, TooLargeError
from stoker.formats.kaldi.cursor import placed
from stoker.formats.kaldi.egs._graphs import OFFSETS
from stoker.formats.kaldi.egs.graphs import check_graphs, read_graph
from stoker.formats.kaldi.egs.outline import Eg, outline_of
from stoker.formats.kaldi.model import TransitionModel, read_transition_model

EMPTY = "left with no path by the normalization graph (is it that of this tree?)"
TOO_LARGE = f"too large: its graph reaches {MOST_STATES:,} states"


class PlacedEg(NamedTuple):
    """A chain eg, and for errors where it was read."""

    key: bytes
    eg: Eg
    file: str | None = None
    byte: int | None = None


def _read_normalization(name: str, scale: float) -> Acceptor:
    try:
        graph = Acceptor.of(read_graph(name)).sorted()
    except FormatError as error:
        raise FormatError(error.problem, file=name, byte=error.byte) from None
    graph.costs[:] *= np.float32(scale)
    return graph


class GraphRecipe:
    """Makes egs unconstrained if given a `model`, then normalizes them if given a `normalization` graph.

    The first step takes freshly cut graphs only: state 0 has an epsilon to each of the states from 1 that
    read the first frame, there are no other epsilons, and every path ends in the last state.
    """

    def __init__(
        self, normalization: str | None, scale: float, *, model: str | None = None, seed: int = 0
    ) -> None:
        self.model_name, self.key = model, EpochSeed(seed).key("alignments")
        self.model = read_transition_model(model) if model else None
        self.normalization = None if normalization is None else _read_normalization(normalization, scale)
        if self.model:
            tuples, is_loop = self.model.tuples, self.model.self_loops
            loops = np.zeros(len(tuples), np.int64)
            loops[tuples[is_loop][::-1]] = np.flatnonzero(is_loop)[::-1]  # Of several, the first counts.
            self._loops = loops[tuples]  # The self-loop of each transition id's tuple, or 0.
            # Without self-loops. The last entry is for the label -1, which marks a final cost.
            self._onward = np.append(np.where(is_loop, 0, np.arange(len(tuples))), -1).astype(np.int32)

    def __call__(self, egs: Sequence[PlacedEg]) -> list[tuple[bytes, Eg | str]]:
        """Return each key with its new eg, or with the reason why that is dropped."""
        made: list[tuple[bytes, Eg | str]] = []
        path_keys = Strings.of_bytes([placed_eg.key for placed_eg in egs]).hashes(self.key)
        for (key, eg, file, byte), path_key in zip(egs, path_keys, strict=True):
            try:
                eg = self._unconstrained(eg, self.model, path_key) if self.model else eg
                made.append((key, _normalized(eg, self.normalization) if self.normalization else eg))
            except TooLargeError:
                made.append((key, TOO_LARGE))
            except FormatError as error:
                raise placed(error, key, file, byte) from None
        return made

    def _unconstrained(self, eg: Eg, model: TransitionModel, path_key: np.uint64) -> Eg:
        """Return the eg with a graph of the same phones, in pdfs, each of any length, and an old path's pdfs."""
        outline, (*inputs, weight, graph, _, derivs) = eg
        [output], ids = outline.outputs, len(model.pdfs) - 1
        if output.label_dim != ids:
            raise FormatError(
                f"the supervision has {output.label_dim} labels, but {self.model_name} has {ids} "
                "transition ids; make it with that model and chain-get-supervision --convert-to-pdfs=false"
            )
        output = output._replace(
            label_dim=model.pdf_count, end_to_end=True, alignment_size=output.indexes.rows
        )
        cut = check_graphs([graph], 1)
        words = cut.words.copy()
        offsets, entries = words[OFFSETS : (end := OFFSETS + cut.states[0] + 1)], words[end:]
        path = _acceptors.random_labels(offsets, entries, path_key)[1:]
        later = entries[3 * offsets[offsets[1] + 1] :: 3]  # A chunk may start in the middle of a phone.
        later[:] = self._onward[later]
        words.flags.writeable = False  # As the kernel is compiled.
        phones = Acceptor.of(cut._replace(words=words)).determinized()
        graph = phones.with_self_loops(model.pdfs, self._loops).determinized().minimized().payload()
        alignment = model.pdfs[path].astype(np.int32).tobytes()
        return outline_of(outline.ios, (output,)), [*inputs, weight, graph, alignment, derivs]


def _normalized(eg: Eg, normalization: Acceptor) -> Eg | str:
    outline, (*before, payload, alignment, derivs) = eg
    if len(outline.outputs) != 1:
        raise FormatError(f"normalizing needs egs with one output, but this one has {len(outline.outputs)}")
    [output], made = outline.outputs, []
    graphs = check_graphs([payload], output.graph_count)
    for i in range(output.graph_count):
        graph = Acceptor.of(graphs.only(i))
        if not (output.end_to_end or graph.in_time_order()):
            raise FormatError("the states of a constrained graph are not in time order; it is damaged")
        if not (graph := graph.composed(normalization)).states:
            return EMPTY
        if not output.end_to_end:
            # Kaldi does both steps before composing too. That changes no cost, and saves no time.
            graph = graph.determinized().minimized()
        made.append(graph.payload())
    return outline, [*before, b"".join(made), alignment, derivs]
