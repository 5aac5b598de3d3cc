"""The utterances of end-to-end egs, whose supervision is a whole training graph."""

import struct
from collections.abc import Iterator, Sequence

import numpy as np

from stoker.core.errors import FormatError
from stoker.egs.making.acceptors import Acceptor, TooLargeError
from stoker.egs.making.objects import cropped, matrix_at
from stoker.egs.making.recipes import TOO_LARGE
from stoker.egs.making.utterances import Inputs, Utterance, Utterances
from stoker.egs.runs import Run
from stoker.formats.kaldi.cursor import Cursor
from stoker.formats.kaldi.egs.graphs import check_graphs, vector_graph_at
from stoker.formats.kaldi.egs.parse import Matrix, ParsedSupervision, read_text_graph
from stoker.formats.kaldi.model import TransitionModel

_MOST_ADJUSTED = 4  # Frames by which an utterance is cut or extended to an allowed length.
_WEIGHT = struct.pack("<f", 1)


def _graph_at(cursor: Cursor) -> bytes:
    return read_text_graph(cursor) if cursor.peek(1).isspace() else vector_graph_at(cursor)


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

    def _whole(self, key: bytes, features: Matrix, stored: bytes, place: tuple[str, int]) -> Utterance | str:
        rows, factor, ids = features[1], self._inputs.subsampling, len(self._model.pdfs) - 1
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
        graph = Acceptor.of(check_graphs([stored], 1)).trimmed()
        labels = graph.entries[::3]
        if labels.max(initial=0) > ids:
            raise FormatError(f"the graph has the transition id {labels.max()}, but the model only {ids}")
        if not 0 <= graph.fewest_labels() <= width // factor:
            return "too short for the phones of its graph"
        labels[:] = self._labels[labels]
        targets = ParsedSupervision(
            _WEIGHT, 1, width // factor, self._model.pdf_count, True, graph.stored(), b""
        )
        return Utterance(key, width, features, targets, ivectors, None, *place)
