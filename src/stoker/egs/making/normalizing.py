"""Remaking the graphs of chain egs: `nnet3-chain-normalize-egs`, and the last step of `get`."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from stoker.core.errors import FormatError
from stoker.core.seeds import EpochSeed
from stoker.core.strings import Strings
from stoker.core.threads import map_ordered
from stoker.egs.making import _acceptors
from stoker.egs.making.acceptors import TOO_LARGE, Acceptor, TooLargeError
from stoker.egs.runs import Run, Summary, log
from stoker.formats.kaldi.cursor import placed
from stoker.formats.kaldi.egs._graphs import OFFSETS
from stoker.formats.kaldi.egs.graphs import check_graphs, read_graph
from stoker.formats.kaldi.egs.outline import GRAPH_HEADER, GRAPHS, Eg, outline_of
from stoker.formats.kaldi.model import TransitionModel, read_transition_model
from stoker.formats.kaldi.reading import TableReader
from stoker.formats.kaldi.specifiers import decode_name
from stoker.jobs.executors import executor_for

EGS_PER_TASK = 256

_FEW_TASKS = 8  # Up to this many are done sooner than processes start.
_HAS_EPSILONS = 1 << 22  # Among a graph's properties.
EMPTY = "left with no path by the normalization graph (is it that of this tree?)"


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


def normalize(
    normalization_fst: str,
    source: str,
    destination: str,
    *,
    normalization_fst_scale: float = 1.0,
    processes: int = 1,
    allow_commands: bool = False,
) -> Summary:
    """Copy chain egs from an rspecifier to a wspecifier, adding the normalization graph's costs to theirs.

    An eg that has no path left is dropped. The result is the same for any number of `processes`.
    `allow_commands` lets lines of an scp run commands.
    """
    if not 0 <= normalization_fst_scale < math.inf:
        raise ValueError(f"the normalization graph's scale must be 0 or more, not {normalization_fst_scale}")
    with Run(destination, allow_commands=allow_commands) as run:
        recipe = GraphRecipe(run.file(normalization_fst), normalization_fst_scale)
        write_remade(_counted(run.egs(source, "chain"), run.summary), recipe, run, processes)
    return run.summary.finish()


def _counted(egs: TableReader[Eg], summary: Summary) -> Iterator[PlacedEg]:
    warned = False
    for key, eg in egs:
        summary.read += 1
        _, properties, *_ = GRAPH_HEADER.unpack_from(eg[1][eg[0].first_payload(0) + GRAPHS])
        if not (warned or eg[0].outputs[0].end_to_end or properties & _HAS_EPSILONS):
            warned = True
            log.warning(
                "the eg %s has no epsilons, so it looks normalized already; "
                "normalizing twice spoils the objective",
                decode_name(key),
            )
        yield PlacedEg(key, eg, *egs.place)


def write_remade(egs: Iterable[PlacedEg], recipe: GraphRecipe, run: Run, processes: int) -> None:
    """Write what a recipe makes of egs. Its kernels are so short that threads would queue for the GIL."""
    rest = iter(egs)
    tasks = iter(lambda: list(itertools.islice(rest, EGS_PER_TASK)), [])
    first = list(itertools.islice(tasks, _FEW_TASKS + 1 if processes > 1 else 0))
    with (
        executor_for(processes if len(first) > _FEW_TASKS else 1, None) as pool,
        closing(map_ordered(recipe, itertools.chain(first, tasks), pool, ahead=3 * processes)) as results,
    ):
        for key, made in itertools.chain.from_iterable(results):
            if isinstance(made, str):
                run.summary.skip(key, made)
            else:
                run.writers[0].write(key, made)
                run.summary.written += 1
