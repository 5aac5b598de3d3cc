"""Turning batches of utterances into blocks of egs, with Kaldi's own draws."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from stoker.core.arrays import Array, Ints, offsets_of, spread
from stoker.core.errors import ItemError
from stoker.core.seeds import EpochSeed
from stoker.core.strings import Strings
from stoker.egs.draws import Rand
from stoker.egs.making.blocks import EgBlock
from stoker.egs.making.payloads import Matrices, Posteriors, Supervisions, WholeGraphs, floats
from stoker.egs.making.utterances import Inputs, Utterance
from stoker.egs.runs import log
from stoker.formats.kaldi.egs.indexes import Indexes, encode_indexes
from stoker.formats.kaldi.egs.outline import SPARSE, IoOutline, Outline, OutputOutline, outline_of
from stoker.plan.splitting import MOST_WIDTHS, Cuts, Splitter

_MOST_CONTEXT = 1 << 16
_BLOCK_BYTES = 1 << 23  # Of egs that are made at once, and should stay in the processor's cache.


class Contexts(NamedTuple):
    left: int
    right: int
    initial: int
    final: int

    @classmethod
    def of(cls, left: int, right: int, initial: int | None, final: int | None) -> "Contexts":
        contexts = cls(left, right, left if initial is None else initial, right if final is None else final)
        if not 0 <= min(contexts) <= max(contexts) <= _MOST_CONTEXT:
            raise ValueError(f"a context must be from 0 to {_MOST_CONTEXT:,} frames")
        return contexts


@lru_cache(4096)
def _indexes(first: int, count: int, step: int = 1) -> Indexes:
    return encode_indexes((0, first + i * step, 0) for i in range(count))


class Cutter:
    """Cuts one utterance after another. Without a `splitter`, each is one chunk."""

    def __init__(
        self,
        inputs: Inputs,
        splitter: Splitter | None,
        contexts: Contexts,
        *,
        compress: bool,
        seed: int,
        long_key: bool = False,
    ) -> None:
        self.inputs, self.splitter, self.contexts = inputs, splitter, contexts
        self.compress, self.long_key, self.rand, self.seed = compress, long_key, Rand(seed), EpochSeed(seed)
        self.totals: Counter[str] = Counter()
        self.widths: Counter[int] = Counter()

    def blocks(self, utterances: Sequence[Utterance]) -> Iterator[EgBlock]:
        """Yield the egs of a batch, in order."""
        batch = _UtteranceBatch(self, utterances)
        cuts, frames = batch.cuts, sum(utterance.frames for utterance in utterances)
        overlaps = (cuts.starts + cuts.widths)[:-1] - cuts.starts[1:]
        overlap = int(overlaps[np.diff(cuts.utterances) == 0].clip(0).sum())
        self.totals.update(utterances=len(utterances), frames=frames, overlap=overlap)
        widths, counts = np.unique(cuts.widths, return_counts=True)
        self.widths.update(dict(zip(widths.tolist(), counts.tolist(), strict=True)))
        for first in range(0, len(batch.cuts), step := batch.egs_per_block()):
            yield batch.block(np.arange(first, min(first + step, len(batch.cuts))))

    def log_totals(self) -> None:
        """Log what was cut in the words of Kaldi's programs, for its scripts read them."""
        utterances, frames, overlap = (self.totals[name] for name in ("utterances", "frames", "overlap"))
        chunks, covered = self.widths.total(), sum(width * count for width, count in self.widths.items())
        log.info(
            f"Split {utterances} utts, with total length {frames} frames ({frames / 360_000:g} hours assuming "
            f"100 frames per second) into {chunks} chunks."
        )
        if chunks:
            log.info(
                f"Average chunk length was {covered / chunks:.3f} frames; overlap between adjacent chunks was "
                f"{overlap / frames:.3%} of input length; length of output was {covered / frames:.3%} of input "
                f"length (minus overlap = {(covered - overlap) / frames:.3%})."
            )
        if 1 < len(self.widths) <= MOST_WIDTHS:
            shares = (f"{width} = {width * n / covered:.2%}" for width, n in sorted(self.widths.items()))
            log.info(f"Output frames are distributed among chunk-sizes as follows: {', '.join(shares)}")

    def split(self, keys: Strings, lengths: Ints, rows: Ints) -> tuple[Cuts, Ints]:
        """Return the chunks, and for each a frame of its utterance, for picking an ivector."""
        count, splitter, integer = len(lengths), self.splitter, self.rand.integer
        if splitter is None:
            drawn_from = rows if self.inputs.end_to_end else lengths
            frames = [frame for length in drawn_from.tolist() for frame in self._draw_for_chunks(1, length)]
            whole = Cuts(np.arange(count), np.zeros(count, np.int64), lengths, self.inputs.subsampling)
            return whole, np.array(frames, np.int64)
        choices, picks, falling, frames = splitter.choices(lengths), [], [], []
        sizes = splitter.sizes[choices.splits].tolist()
        for length, repeats, first, options in zip(*(column.tolist() for column in choices[:4]), strict=True):
            picks.append(integer(0, options - 1))
            falling.append(integer(0, 1) == 0)
            frames += self._draw_for_chunks(sizes[first + picks[-1]] + repeats, length)
        gaps = keys.hashes(self.seed.key("gaps"))  # Kaldi takes these from the system's entropy.
        return splitter.cut(choices, np.array(picks), np.array(falling), gaps), np.array(frames, np.int64)

    def _draw_for_chunks(self, count: int, length: int) -> list[int]:
        is_chain, frames = not self.inputs.num_pdfs, list[int]()
        if not (is_chain or self.inputs.ivectors):
            return frames
        for _ in range(count):
            if is_chain:
                self.rand()  # Kaldi draws one for a check of its own.
            if self.inputs.ivectors:
                frames.append(self.rand.integer(0, length - 1))
        return frames


class _UtteranceBatch:
    """Utterances laid end to end, and their chunks."""

    def __init__(self, cutter: Cutter, utterances: Sequence[Utterance]) -> None:
        self.cutter, self.num_pdfs, self.factor = cutter, cutter.inputs.num_pdfs, cutter.inputs.subsampling
        self.whole, keys = cutter.inputs.end_to_end, [utterance.key for utterance in utterances]
        self.keys = Strings.of_bytes(keys)
        self.features = Matrices(
            keys, [u.features for u in utterances], compress=cutter.compress, as_floats=self.whole
        )
        ivectors = [u.ivectors for u in utterances if u.ivectors]
        self.ivectors = None
        if ivectors:
            self.ivectors = Matrices(keys, ivectors, compress=cutter.compress, as_floats=True)
        deriv_weights = [u.deriv_weights for u in utterances if u.deriv_weights is not None]
        self.deriv_weights = Strings.of_bytes(deriv_weights) if deriv_weights else None
        self.targets: Posteriors | Supervisions | WholeGraphs
        targets: list[Any] = [utterance.targets for utterance in utterances]
        if self.num_pdfs:
            self.targets = Posteriors(targets, self.num_pdfs)
        else:
            try:
                self.targets = (WholeGraphs if self.whole else Supervisions)(targets)
            except ItemError as error:
                raise utterances[error.item].error(error.problem) from None
        lengths = np.array([u.frames for u in utterances])
        self.cuts, self.ivector_frames = cutter.split(self.keys, lengths, self.features.rows)
        changes, contexts = np.diff(self.cuts.utterances) > 0, cutter.contexts
        self.lefts = np.where(np.append(True, changes), contexts.initial, contexts.left)
        self.rights = np.where(np.append(changes, True), contexts.final, contexts.right)

    def egs_per_block(self) -> int:
        rows, outputs = self.lefts + self.cuts.widths + self.rights, self.cuts.widths // self.factor
        size = rows.mean() * self.features.row_bytes + outputs.mean() * self.targets.frame_bytes + 256
        return int(_BLOCK_BYTES / size) + 1

    def block(self, chunks: Ints) -> EgBlock:
        cuts = self.cuts
        which, starts, widths = cuts.utterances[chunks], cuts.starts[chunks], cuts.widths[chunks]
        lefts, rights = self.lefts[chunks], self.rights[chunks]
        unsealed, payloads = None, [self.features.cut(which, starts - lefts, lefts + widths + rights)]
        if self.ivectors:
            rows = (starts - lefts + self.ivector_frames[chunks]) // self.cutter.inputs.ivector_period
            payloads.append(self.ivectors.cut(which, rows, np.ones_like(rows)))
        firsts, counts, weights = starts // self.factor, widths // self.factor, self.cuts.weights(chunks)
        if isinstance(self.targets, Posteriors):
            payloads.append(self.targets.cut(which, firsts, counts, weights))
        else:
            if self.deriv_weights is not None:
                weights *= _frames_of(self.deriv_weights.take(which), firsts, counts)
            graphs, no_alignments = self.targets.cut(which, firsts, counts), floats(weights, 0 * counts)
            payloads += self.targets.weights.take(which), graphs, no_alignments, floats(weights, counts)
            unsealed = None if self.whole else (graphs.data.view(np.int32), graphs.starts // 4)

        keys = self.keys.take(which) if self.whole else self.keys.take(which).numbered("-", starts)
        if self.cutter.long_key:
            keys = keys.numbered("-", lefts).numbered("-", widths).numbered("-", rights)
            keys = keys.numbered("-v", np.ones_like(which))
        contexts = self.cutter.contexts
        kinds = widths * 4 + (lefts != contexts.left) * 2 + (rights != contexts.right)
        _, examples, shapes = np.unique(kinds, return_index=True, return_inverse=True)
        outlines = list(map(self._outline, *(sizes[examples].tolist() for sizes in (lefts, widths, rights))))
        return EgBlock(keys, outlines, shapes, payloads, unsealed)

    def _outline(self, left: int, width: int, right: int) -> Outline:
        rows, frames = left + width + right, width // self.factor
        ios = [IoOutline("input", _indexes(-left, rows), self.features.form_of(rows), self.features.columns)]
        if self.ivectors:
            ios.append(IoOutline("ivector", _indexes(0, 1), self.ivectors.form_of(1), self.ivectors.columns))
        indexes = _indexes(0, frames, self.factor)
        if isinstance(self.targets, Posteriors):
            return outline_of((*ios, IoOutline("output", indexes, SPARSE, self.targets.columns)), ())
        output = OutputOutline(
            "output",
            indexes,
            num_sequences=1,
            frames_per_sequence=frames,
            label_dim=self.targets.label_dim,
            end_to_end=self.whole,
            alignment_size=0,
            deriv_size=frames,
        )
        return outline_of(tuple(ios), (output,))


def _frames_of(vectors: Strings, firsts: Ints, counts: Ints) -> Array:
    """Return `counts` values from `firsts` of float32 vectors, which are 0 past their end."""
    present = ((vectors.ends - vectors.starts) // 4 - firsts).clip(0, counts)
    values = np.zeros(counts.sum(), np.float32)
    places = spread(vectors.starts // 4 + firsts, present)
    values[spread(offsets_of(counts)[:-1], present)] = vectors.data.view(np.float32)[places]
    return values
