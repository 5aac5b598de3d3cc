"""The stored matrices, targets and graphs of many chunks at once.

Each class holds one thing for a batch of utterances, end to end, and cuts it into a `Strings` of payloads.
"""

from collections.abc import Sequence

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Array, Ints, as_bytes, offsets_of, spread
from stoker.core.errors import FormatError, ItemError
from stoker.core.strings import Strings
from stoker.egs.making import _kernels
from stoker.egs.making.objects import Posterior
from stoker.formats.kaldi import compression
from stoker.formats.kaldi.egs import graphs, sparse
from stoker.formats.kaldi.egs.matrices import dense
from stoker.formats.kaldi.egs.outline import GRAPH_HEADER, SPARSE
from stoker.formats.kaldi.egs.parse import ParsedSupervision
from stoker.formats.kaldi.specifiers import decode_name
from stoker.formats.kaldi.tables import codes
from stoker.formats.kaldi.tables.objects import DENSE, Matrix
from stoker.formats.kaldi.tables.scanner import parse_objects

_HEADER_WORDS = GRAPH_HEADER.size // 4
_FEWEST_CM_ROWS = 8  # With fewer, the column headers would outweigh the data.


def floats(values: Array, counts: Ints) -> Strings:
    """Return runs of four-byte values as payloads."""
    return Strings.packed(as_bytes(values), offsets_of(counts * 4))


class Matrices:
    """Matrices of one form and width, none empty. With `as_floats`, their pieces do not keep that form."""

    def __init__(
        self, keys: Sequence[bytes], matrices: Sequence[Matrix], *, compress: bool, as_floats: bool = False
    ) -> None:
        if as_floats and matrices[0].form == SPARSE:
            matrices = [each._replace(form=DENSE, payload=dense(*each).tobytes()) for each in matrices]
        self.keys, self.compress, self.as_floats = keys, compress, as_floats
        self.form, _, self.columns, _ = matrices[0]
        self.rows = np.array([matrix.rows for matrix in matrices])
        payloads = [matrix.payload for matrix in matrices]
        self.payloads = Strings.of_bytes(
            [row for m in payloads for row in sparse.split_rows(m)] if self.form == SPARSE else payloads
        )
        self.row_bytes = len(self.payloads.data) // int(self.rows.sum())

    def form_of(self, rows: int) -> bytes:
        """Return the form that a piece of so many rows gets."""
        if self.form == DENSE or self.as_floats:
            compressed = b"CM" if rows > _FEWEST_CM_ROWS else b"CM2"
            return compressed if self.compress else DENSE
        return b"CM2" if self.form == b"CM" and rows < _FEWEST_CM_ROWS else self.form

    def cut(self, which: Ints, firsts: Ints, counts: Ints) -> Strings:
        """Return `counts` rows from `firsts` of the matrices `which`, repeating their edges."""
        if self.form == SPARSE:
            rows = spread(firsts, counts).clip(0, np.repeat(self.rows[which] - 1, counts))
            data, offsets = self.payloads.take(rows + np.repeat(offsets_of(self.rows)[which], counts)).pack()
            return Strings.packed(data, offsets[offsets_of(counts)])
        pieces = self._copied(which, firsts, counts)
        if self.form == DENSE or self.as_floats:
            return self._recoded(pieces, which, counts, compress=self.compress)
        if self.form == b"CM" and len(few := np.flatnonzero(counts < _FEWEST_CM_ROWS)):
            order = np.arange(len(counts))
            order[few] = len(counts) + np.arange(len(few))
            small = self._recoded(pieces.take(few), which[few], counts[few], compress=True)
            return Strings.concat([pieces, small]).take(order)
        return pieces

    def _copied(self, which: Ints, firsts: Ints, counts: Ints) -> Strings:
        kind, columns = compression.KINDS.get(self.form), self.columns
        header = 0 if kind is None else compression.payload_size(kind, 0, columns)
        step = 4 * columns if kind is None else compression.payload_size(kind, 1, columns) - header
        offsets = offsets_of(header + counts * step)
        out = memory.empty((int(offsets[-1]),))
        places = np.array((self.payloads.starts[which], self.rows[which], firsts, counts))
        lines, step = (columns, 1) if kind == compression.CM else (1, step)
        _kernels.cut_matrices(self.payloads.data, places, header, lines, step, out, offsets)
        return Strings.packed(out, offsets)

    def _recoded(self, pieces: Strings, which: Ints, counts: Ints, *, compress: bool) -> Strings:
        """Return the pieces decoded, and compressed anew if asked."""
        if self.form == DENSE:
            frames = pieces.data.view(np.float32).reshape(int(counts.sum()), self.columns)
        else:
            kinds = np.full_like(counts, compression.KINDS[self.form])
            frames = compression.decode_all(
                pieces, kinds, first_rows=0 * counts, stop_rows=counts, columns=self.columns
            )
        if not compress:
            return floats(frames, counts * self.columns)
        try:
            return Strings.packed(*compression.encode_all(frames, counts)[1:])
        except ItemError as error:
            raise FormatError(error.problem, key=decode_name(self.keys[which[error.item]])) from None


class Posteriors:
    """Posteriors whose ids are known to be below `columns`."""

    def __init__(self, posteriors: Sequence[Posterior], columns: int) -> None:
        packed = Strings.of_bytes([posterior.payload for posterior in posteriors])
        self.columns = columns
        self.firsts = offsets_of(np.array([posterior.frames for posterior in posteriors]))
        room = len(packed.data) // 2 + 2  # A number takes two bytes or more.
        bounds, rows = np.append(0, packed.ends), int(self.firsts[-1])
        _, self.pairs, self.row_ends = parse_objects(
            packed.data, bounds, codes.POSTERIOR, numbers=room, rows=rows
        )
        self.frame_bytes = sparse.ROW.size + sparse.ENTRY.size * int(self.row_ends[-1]) // len(self.row_ends)

    def cut(self, which: Ints, firsts: Ints, counts: Ints, weights: Array) -> Strings:
        """Return `counts` frames from `firsts` of the posteriors `which`, each times its weight."""
        firsts, ends = firsts + self.firsts[which], self.firsts[which + 1]
        entries = self.row_ends[np.minimum(firsts + counts, ends)] - self.row_ends[np.minimum(firsts, ends)]
        out = memory.empty((int(sparse.ROW.size * counts.sum() + sparse.ENTRY.size * entries.sum()),))
        places, offsets = np.array((firsts, counts, ends)), np.empty(len(counts) + 1, np.int64)
        _kernels.cut_posteriors(self.pairs, self.row_ends, places, weights, self.columns, out, offsets)
        return Strings.packed(out, offsets)


class WholeGraphs:
    """End-to-end supervisions of one label dimension, which are not cut."""

    def __init__(self, supervisions: Sequence[ParsedSupervision]) -> None:
        self.label_dim, self.frame_bytes = supervisions[0].label_dim, 64
        self.weights = Strings.of_bytes([supervision.weight for supervision in supervisions])
        self.graphs = Strings.of_bytes([supervision.graphs for supervision in supervisions])

    def cut(self, which: Ints, firsts: Ints, counts: Ints) -> Strings:
        return self.graphs.take(which)


class Supervisions:
    """Constrained supervisions of one label dimension. A bad one raises `ItemError`."""

    def __init__(self, supervisions: Sequence[ParsedSupervision]) -> None:
        payloads = [supervision.graphs for supervision in supervisions]
        frames = np.array([supervision.frames_per_sequence for supervision in supervisions])
        self.label_dim = supervisions[0].label_dim
        self.weights = Strings.of_bytes([supervision.weight for supervision in supervisions])
        checked = graphs.check_graphs(payloads, len(payloads), self.label_dim)
        self.words, self.starts = checked.words, checked.starts
        self.layers, self.bases = graphs.find_layers(checked, frames)
        self.frame_bytes = self.words.nbytes // int(frames.sum())

    def cut(self, which: Ints, firsts: Ints, counts: Ints) -> Strings:
        """Return the graphs of `counts` frames from `firsts` of the supervisions `which`, without properties."""
        times, starts = self.bases[which] + firsts, self.starts[which]
        first, second, stop = self.layers[times], self.layers[times + 1], self.layers[times + counts]
        arcs = self.words[starts + _HEADER_WORDS + stop] - self.words[starts + _HEADER_WORDS + first]
        offsets = offsets_of(_HEADER_WORDS + (stop - first + 3) + 3 * (second - first + arcs + 1))
        out = memory.empty((int(offsets[-1]),), np.int32)
        _kernels.cut_graphs(self.words, np.array((starts, first, second, stop)), out, offsets)
        return Strings.packed(as_bytes(out), 4 * offsets)
