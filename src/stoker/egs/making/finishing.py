"""Passing the graphs of freshly cut chain egs through a recipe."""

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace

import numpy as np

from stoker.core.errors import FormatError, StokerError
from stoker.core.seeds import EpochSeed
from stoker.core.strings import Strings
from stoker.egs.making.blocks import EgBlock, items_of
from stoker.egs.making.recipes import Given, Recipe, read_normalization
from stoker.egs.making.workers import made_in_order
from stoker.egs.runs import Summary
from stoker.formats.kaldi.egs.outline import ALIGNMENT, GRAPHS, Outline, outline_of
from stoker.formats.kaldi.model import read_transition_model


class Finisher:
    """Makes egs unconstrained if there is a `model`, and normalizes them if there is a `normalization`."""

    def __init__(self, normalization: str | None, scale: float, model: str | None, seed: int) -> None:
        self.model_name, self.key = model, EpochSeed(seed).key("alignments")
        self.model = read_transition_model(model) if model else None
        self.recipe = Recipe(read_normalization(normalization, scale) if normalization else None, self.model)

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
