"""Taking a merged eg apart into its sequences, so that a reader can batch them anew."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from stoker.core.errors import FormatError
from stoker.formats.kaldi.egs import matrices, sparse
from stoker.formats.kaldi.egs.indexes import Indexes, decode_indexes, encode_indexes
from stoker.formats.kaldi.egs.outline import (
    SPARSE,
    Eg,
    IoOutline,
    OutputOutline,
    Payload,
    assembled,
    graphs_end,
)
from stoker.formats.kaldi.tables.objects import DENSE


@lru_cache(256)
def _sequences(indexes: Indexes) -> list[tuple[Indexes, list[int]]]:
    """Return the indexes and the rows of each sequence, in the order of their n."""
    triples, rows = decode_indexes(indexes), dict[int, list[int]]()
    for row, (n, _, _) in enumerate(triples):
        rows.setdefault(n, []).append(row)
    return [(encode_indexes((0, *triples[row][1:]) for row in rows[n]), rows[n]) for n in sorted(rows)]


def _split_io(io: IoOutline, payload: Payload) -> list[tuple[IoOutline, Payload]]:
    if io.form == SPARSE:
        every = sparse.split_rows(payload)
        return [
            (io._replace(indexes=indexes), b"".join([every[row] for row in rows]))
            for indexes, rows in _sequences(io.indexes)
        ]
    matrix = matrices.dense(io.form, io.indexes.rows, io.columns, payload)
    return [
        (io._replace(indexes=indexes, form=DENSE), matrix[rows].tobytes())
        for indexes, rows in _sequences(io.indexes)
    ]


def _split_output(
    output: OutputOutline, payloads: Sequence[Payload]
) -> list[tuple[OutputOutline, list[Payload]]]:
    from stoker.formats.kaldi.egs.graphs import split_joined

    (weight, joined, _, derivs), sequences = payloads, _sequences(output.indexes)
    frames = output.frames_per_sequence
    if any(indexes.rows != frames for indexes, _ in sequences):
        raise FormatError(f"the indexes of {output.name!r} do not give each sequence {frames} frames")
    if output.end_to_end:
        graphs, at = [], 0
        for _ in sequences:
            graphs.append(bytes(joined[at : (at := graphs_end(1, joined, at))]))
    else:
        graphs = split_joined(joined, len(sequences), frames)
    single = output._replace(num_sequences=1, alignment_size=0, deriv_size=frames if derivs else 0)
    weights = np.frombuffer(derivs, np.float32)
    return [
        (single._replace(indexes=indexes), [weight, graph, b"", derivs and weights[rows].tobytes()])
        for (indexes, rows), graph in zip(sequences, graphs, strict=True)
    ]


def unmerged(eg: Eg) -> list[Eg]:
    """Return an eg for each sequence. Compressed matrices are decoded."""
    outline, payloads = eg
    ios = list(map(_split_io, outline.ios, payloads))
    outputs = list(map(_split_output, outline.outputs, outline.output_payloads(payloads)))
    if len({*map(len, ios), *map(len, outputs)}) > 1:
        raise FormatError("the inputs and outputs of this merged eg have different numbers of sequences")
    return [assembled([io[n] for io in ios], [output[n] for output in outputs]) for n in range(len(ios[0]))]
