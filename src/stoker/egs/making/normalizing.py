"""Passing the graphs of chain egs through a recipe: `nnet3-chain-normalize-egs`, and the last step of `get`."""

import itertools
import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stoker.core.errors import FormatError, StokerError
from stoker.core.seeds import EpochSeed
from stoker.core.strings import Strings
from stoker.egs.making.blocks import EgBlock, items_of
from stoker.egs.making.recipes import GRAPHS_PER_TASK, Given, GraphRecipe, read_normalization
from stoker.egs.making.workers import made_in_order
from stoker.egs.runs import Run, Summary, log
from stoker.formats.kaldi.egs.outline import ALIGNMENT, GRAPH_HEADER, GRAPHS, Eg, Outline, outline_of
from stoker.formats.kaldi.model import read_transition_model
from stoker.formats.kaldi.reading import TableReader
from stoker.formats.kaldi.specifiers import decode_name

_HAS_EPSILONS = 1 << 22  # Among a graph's properties.


class _Waiting(NamedTuple):
    key: bytes
    eg: Eg
    file: str
    byte: int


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
        recipe = GraphRecipe(read_normalization(run.file(normalization_fst), normalization_fst_scale))
        summary, [writer] = run.summary, run.writers
        results = run.enter_context(
            closing(made_in_order(recipe, _tasks(run.egs(source, "chain")), processes))
        )
        for waiting, made in results:
            for (key, (outline, payloads), file, byte), result in zip(waiting, made, strict=True):
                summary.read += 1
                if result.damage:
                    raise FormatError(result.damage.problem, file=file, byte=byte, key=decode_name(key))
                if result.dropped:
                    summary.skip(key, result.dropped)
                    continue
                at = outline.first_payload(0) + GRAPHS
                writer.write(key, (outline, [*payloads[:at], result.stored, *payloads[at + 1 :]]))
                summary.written += 1
    return summary.finish()


def _tasks(egs: TableReader[Eg]) -> Iterator[tuple[list[_Waiting], list[Given]]]:
    records, warned = iter(egs), False
    while True:
        waiting, task = [], []
        for key, eg in itertools.islice(records, GRAPHS_PER_TASK):
            outline, payloads = eg
            if len(outline.outputs) != 1:
                problem = f"normalizing needs egs with one output, but this one has {len(outline.outputs)}"
                raise egs.locate(FormatError(problem), key)
            [output] = outline.outputs
            graphs = Given(
                bytes(payloads[outline.first_payload(0) + GRAPHS]), output.graph_count, output.end_to_end
            )
            if not (
                warned or graphs.end_to_end or GRAPH_HEADER.unpack_from(graphs.stored)[1] & _HAS_EPSILONS
            ):
                warned = True
                log.warning(
                    "the eg %s has no epsilons, so it looks normalized already; "
                    "normalizing twice spoils the objective",
                    decode_name(key),
                )
            waiting.append(_Waiting(key, eg, *egs.place))
            task.append(graphs)
        if not task:
            return
        yield waiting, task


class Finisher:
    """Makes egs unconstrained if there is a `model`, and normalizes them if there is a `normalization`."""

    def __init__(self, normalization: str | None, scale: float, model: str | None, seed: int) -> None:
        self.model_name, self.key = model, EpochSeed(seed).key("alignments")
        self.model = read_transition_model(model) if model else None
        self.recipe = GraphRecipe(
            read_normalization(normalization, scale) if normalization else None, self.model
        )

    def finished(
        self, blocks: Iterable[EgBlock], processes: int, summary: Summary
    ) -> Generator[EgBlock, None, None]:
        """Yield the blocks with their new graphs, less the egs that are dropped."""
        with closing(made_in_order(self.recipe, map(self._task, blocks), processes)) as results:
            for block, made in results:
                for i, (key, result) in enumerate(zip(items_of(block.keys), made, strict=True)):
                    if result.damage:
                        raise FormatError(result.damage.problem, key=block.keys[i])
                    if result.dropped:
                        summary.skip(key, result.dropped)
                payloads, first = list(block.payloads), block.outlines[0].first_payload(0)
                payloads[first + GRAPHS] = Strings.of_bytes([result.stored for result in made])
                payloads[first + ALIGNMENT] = Strings.of_bytes([result.alignment for result in made])
                yield replace(block, payloads=payloads, unsealed=None).take(
                    np.flatnonzero([not r.dropped for r in made])
                )

    def _task(self, block: EgBlock) -> tuple[EgBlock, list[Given]]:
        stored = items_of(block.payloads[block.outlines[0].first_payload(0) + GRAPHS])
        keys, whole = block.keys.hashes(self.key).tolist(), block.outlines[0].outputs[0].end_to_end
        block = replace(block, outlines=[self._outline(outline, block.keys[0]) for outline in block.outlines])
        return block, [
            Given(graph, end_to_end=whole, key=key) for graph, key in zip(stored, keys, strict=True)
        ]

    def _outline(self, outline: Outline, key: str) -> Outline:
        if self.model is None:
            return outline
        [output], ids = outline.outputs, len(self.model.pdfs) - 1
        if output.label_dim != ids:
            raise StokerError(
                f"the supervision of {key} has {output.label_dim} labels, but {self.model_name} has {ids} "
                "transition ids; make it with that model and chain-get-supervision --convert-to-pdfs=false"
            )
        frames = output.frames_per_sequence
        output = output._replace(label_dim=self.model.pdf_count, end_to_end=True, alignment_size=frames)
        return outline_of(outline.ios, (output,))
