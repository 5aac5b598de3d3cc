"""Matching each utterance's features with its targets, and gathering utterances into batches."""

import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from stoker.core.errors import FormatError
from stoker.egs.lookup import Lookup
from stoker.egs.making.acceptors import TOO_LARGE, Acceptor, TooLargeError
from stoker.egs.making.objects import (
    Posterior,
    PosteriorParser,
    SupervisionParser,
    cropped,
    matrix_at,
    vector_at,
)
from stoker.egs.runs import Run
from stoker.formats.kaldi.cursor import Cursor
from stoker.formats.kaldi.egs.graphs import check_graphs, vector_graph_at
from stoker.formats.kaldi.egs.parse import ParsedSupervision, read_text_graph
from stoker.formats.kaldi.model import TransitionModel
from stoker.formats.kaldi.specifiers import decode_name
from stoker.formats.kaldi.tables.objects import Matrix

_BATCH_BYTES, _BATCH_UTTERANCES = 1 << 23, 2048
_MOST_ADJUSTED = 4  # Frames by which an utterance is cut or extended to an allowed length.
_WEIGHT = struct.pack("<f", 1)


class Utterance(NamedTuple):
    key: bytes
    frames: int  # Those that count for splitting.
    features: Matrix
    targets: Posterior | ParsedSupervision
    ivectors: Matrix | None
    deriv_weights: bytes | None
    file: str  # Where the targets were read.
    byte: int

    def error(self, problem: str) -> FormatError:
        """Return an error about the targets."""
        return FormatError(problem, file=self.file, byte=self.byte, key=decode_name(self.key))


class Inputs(NamedTuple):
    """The tables, and what their records must satisfy. There are `num_pdfs` for posteriors only."""

    features: str
    targets: str
    ivectors: str | None
    subsampling: int
    ivector_period: int
    ivector_tolerance: int
    deriv_weights: str | None = None
    num_pdfs: int | None = None
    shortest: int = 1
    target_tolerance: int = 0
    end_to_end: bool = False


class Utterances:
    """The utterances that egs can be made of. The others are counted in the run's summary."""

    def __init__(self, run: Run, inputs: Inputs) -> None:
        self._run, self._inputs = run, inputs
        self._ivectors = run.look_up(inputs.ivectors, matrix_at, cropped) if inputs.ivectors else None

    def batches(self) -> Iterator[list[Utterance]]:
        """Yield runs of utterances whose matrices have one form and width, and whose labels one dimension."""
        batch: list[Utterance] = []
        size, common = 0, None
        for key, found in self._matched():
            self._run.summary.read += 1
            if isinstance(found, str):
                self._run.summary.skip(key, found)
                continue
            features, targets, ivectors = found.features, found.targets, found.ivectors
            if isinstance(targets, Posterior):
                labels, target_bytes = 0, len(targets.payload)
            else:
                labels, target_bytes = targets.label_dim, len(targets.graphs)
            shape = features.form, features.columns, labels, ivectors and (ivectors.form, ivectors.columns)
            if batch and (shape != common or size > _BATCH_BYTES or len(batch) == _BATCH_UTTERANCES):
                yield batch
                batch, size = [], 0
            batch.append(found)
            size += len(features.payload) + target_bytes + (len(ivectors.payload) if ivectors else 0)
            common = shape
        if batch:
            yield batch

    def _ivectors_of(self, key: bytes, frames: int) -> Matrix | str | None:
        if self._ivectors is None:
            return None
        if (ivectors := self._ivectors.get(key)) is None:
            return "not in the table of ivectors"
        excess = abs(frames - ivectors.rows * self._inputs.ivector_period)
        if not ivectors.rows or excess > self._inputs.ivector_tolerance:
            return "of another length than its ivectors (check --online-ivector-period)"
        return ivectors

    def _matched(self) -> Iterator[tuple[bytes, Utterance | str]]:
        """Yield each utterance, or the reason to skip it."""
        run, inputs = self._run, self._inputs
        parse = PosteriorParser() if inputs.num_pdfs else SupervisionParser()
        self._targets: Lookup[Posterior | ParsedSupervision] = run.look_up(inputs.targets, parse)
        self._deriv_weights = run.look_up(inputs.deriv_weights, vector_at) if inputs.deriv_weights else None
        for key, features in run.read(inputs.features, matrix_at, cropped):
            yield key, self._match(key, features)

    def _match(self, key: bytes, features: Matrix) -> Utterance | str:
        inputs, frames, table, deriv_weights = self._inputs, features.rows, self._targets.table, None
        if (targets := self._targets.get(key)) is None:
            return "not in the table of targets"
        if isinstance(ivectors := self._ivectors_of(key, frames), str):
            return ivectors
        outputs = targets.frames if isinstance(targets, Posterior) else targets.frames_per_sequence
        if self._deriv_weights:
            if (deriv_weights := self._deriv_weights.get(key)) is None:
                return "not in the table of derivative weights"
            if abs(len(deriv_weights) // 4 - outputs) > inputs.target_tolerance:
                return "of another length than its derivative weights"
        if abs(outputs - -(-frames // inputs.subsampling)) > inputs.target_tolerance:
            return "of another length than its targets (check --frame-subsampling-factor)"
        if isinstance(targets, ParsedSupervision):
            frames = min(frames, outputs * inputs.subsampling)
            if targets.end_to_end or targets.num_sequences != 1:
                problem = "only a constrained supervision of one sequence can be cut into chunks"
                raise table.locate(FormatError(problem), key)
        elif targets.classes > (inputs.num_pdfs or 0):
            problem = (
                f"the pdf {targets.classes - 1} is not below --num-pdfs={inputs.num_pdfs}; "
                "if these are transition ids, convert them with ali-to-pdf"
            )
            raise table.locate(FormatError(problem), key)
        if frames < inputs.shortest:
            return f"shorter than {inputs.shortest} frames"
        return Utterance(key, frames, features, targets, ivectors, deriv_weights, *table.place)


def _graph_at(cursor: Cursor) -> bytes:
    return read_text_graph(cursor, acceptor=False) if cursor.peek(1).isspace() else vector_graph_at(cursor)


class WholeUtterances(Utterances):
    """The training graphs are read in order, and their features looked up. `widths` are the allowed lengths."""

    def __init__(
        self, run: Run, inputs: Inputs, model: TransitionModel, widths: Sequence[int] | None
    ) -> None:
        super().__init__(run, inputs)
        self._model, self._widths = model, widths
        self._labels = np.append(model.pdfs + 1, -1).astype(np.int32)  # The last is for final costs.

    def _matched(self) -> Iterator[tuple[bytes, Utterance | str]]:
        features = self._run.look_up(self._inputs.features, matrix_at, crop=cropped)
        graphs = self._run.read(self._inputs.targets, _graph_at)
        for key, graph in graphs:
            try:
                found = features.get(key)
                yield key, self._whole(key, found, graph, graphs.place) if found else "without features"
            except TooLargeError:
                yield key, TOO_LARGE
            except FormatError as error:
                raise error if error.file else graphs.locate(error, key) from None

    def _whole(self, key: bytes, features: Matrix, payload: bytes, place: tuple[str, int]) -> Utterance | str:
        rows, factor, ids = features.rows, self._inputs.subsampling, len(self._model.pdfs) - 1
        if isinstance(ivectors := self._ivectors_of(key, rows), str):
            return ivectors
        if not rows:
            return "without frames"
        width = min(self._widths or [-(-rows // factor) * factor], key=lambda width: abs(width - rows))
        if self._widths and abs(width - rows) > _MOST_ADJUSTED:
            raise FormatError(
                f"the utterance has {rows} frames, but the nearest of --num-frames is {width}; "
                "bring the audio to the allowed lengths, or pass --num-frames=-1"
            )
        graph = Acceptor.of(check_graphs([payload], 1)).trimmed()
        labels = graph.entries[::3]
        if labels.max(initial=0) > ids:
            raise FormatError(f"the graph has the transition id {labels.max()}, but the model only {ids}")
        if not 0 <= graph.fewest_labels() <= width // factor:
            return "too short for the phones of its graph"
        labels[:] = self._labels[labels]
        targets = ParsedSupervision(
            _WEIGHT,
            num_sequences=1,
            frames_per_sequence=width // factor,
            label_dim=self._model.pdf_count,
            end_to_end=True,
            graphs=graph.payload(),
        )
        return Utterance(key, width, features, targets, ivectors, None, *place)
