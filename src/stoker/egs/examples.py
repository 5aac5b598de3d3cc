"""Egs as objects with NumPy arrays, to read, change and write back."""

import operator
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

import numpy as np

from stoker.core.arrays import Array
from stoker.core.errors import FormatError
from stoker.egs.runs import Run
from stoker.formats.kaldi import compression
from stoker.formats.kaldi.cursor import float32
from stoker.formats.kaldi.egs import matrices, sparse
from stoker.formats.kaldi.egs.folders import find_tables
from stoker.formats.kaldi.egs.indexes import Indexes, decode_indexes, encode_indexes
from stoker.formats.kaldi.egs.outline import (
    SPARSE,
    Eg,
    IoOutline,
    Kind,
    OutputOutline,
    Payload,
    assembled,
)
from stoker.formats.kaldi.egs.parse import output_problem
from stoker.formats.kaldi.specifiers import decode_name, encode_name
from stoker.formats.kaldi.tables.objects import DENSE


@dataclass(frozen=True)
class Compressed:
    """A compressed matrix, kept as stored so that writing it back loses nothing. `np.asarray` decodes it."""

    form: str
    payload: bytes = field(repr=False)

    @classmethod
    def of(cls, matrix: Array) -> Self:
        """Compress a matrix as Kaldi's egs tools do."""
        kind, payload = compression.encode(np.asarray(matrix))
        return cls(compression.TOKENS[kind].decode(), payload.tobytes())

    @property
    def shape(self) -> tuple[int, int]:
        _, _, rows, columns = compression.HEADER.unpack_from(self.payload)
        return rows, columns

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(
            compression.decode_matrix(self.payload, compression.KINDS[self.form.encode()]), dtype
        )


@dataclass(eq=False)
class Io:
    """An input, or the targets of a plain eg.

    `indexes` is int32 (rows, 3): the n, t and x of each row. `matrix` is a float32 array, a `Compressed`
    or a SciPy sparse array.
    """

    name: str
    indexes: Array
    matrix: Any

    def dense(self) -> Array:
        """Return the matrix as a float32 array, whichever form it has."""
        return np.asarray(
            self.matrix.toarray() if hasattr(self.matrix, "toarray") else self.matrix, np.float32
        )


@dataclass(eq=False)
class Graph:
    """The label sequences that a chain output allows. A label is pdf + 1, and 0 takes no frame.

    Arc `i` leads from state `sources[i]` to `targets[i]`. Costs are negative logs, and a state is final if
    its entry in `final_costs` is not `inf`.
    """

    start: int
    sources: Array
    targets: Array
    labels: Array
    costs: Array
    final_costs: Array


@dataclass(eq=False)
class ChainOutput:
    """The supervision of a chain eg: one graph, or one for each sequence if `end_to_end`.

    `deriv_weights` scale the gradient at each index; `None` means all 1.
    """

    name: str
    indexes: Array
    graphs: list[Graph]
    label_dim: int
    weight: float = 1.0
    num_sequences: int = 1
    end_to_end: bool = False
    deriv_weights: Array | None = None
    alignment_pdfs: Array | None = None

    @property
    def frames_per_sequence(self) -> int:
        return len(self.indexes) // self.num_sequences


@dataclass(eq=False)
class Example:
    """One eg. A plain one has no `outputs`: its targets are among its `ios`. `eg[name]` finds either."""

    key: str
    ios: list[Io]
    outputs: list[ChainOutput] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        members: list[Io | ChainOutput] = [*self.ios, *self.outputs]
        for member in members:
            if member.name == name:
                return member
        raise KeyError(f"the eg {self.key!r} has no {name!r}, only {', '.join(m.name for m in members)}")


def _index_array(indexes: Indexes) -> Array:
    return np.array(decode_indexes(indexes), np.int64).astype(np.int32).reshape(-1, 3)


def _unpack_io(io: IoOutline, payload: Payload) -> Io:
    shape = io.indexes.rows, io.columns
    matrix: Any
    if io.form == SPARSE:
        from scipy.sparse import csr_array

        offsets, columns, values = matrices.sparse_arrays(payload, *shape)
        matrix = csr_array((values, columns, offsets), shape)
    elif io.form == DENSE:
        matrix = np.frombuffer(payload, np.float32).reshape(shape).copy()
    else:
        matrix = Compressed(io.form.decode(), bytes(payload))
    return Io(io.name, _index_array(io.indexes), matrix)


def _unpack_output(output: OutputOutline, payloads: Sequence[Payload]) -> ChainOutput:
    from stoker.formats.kaldi.egs.graphs import check_graphs, flatten

    weight, joined, alignment, derivs = payloads
    flat = flatten(check_graphs([joined], output.graph_count))
    arc_columns = flat.sources, flat.targets, flat.labels, flat.costs
    graphs = []
    for start, arcs, states in zip(
        flat.start_states, pairwise(flat.arc_offsets), pairwise(flat.state_offsets), strict=True
    ):
        sources, targets, labels, costs = (column[slice(*arcs)] for column in arc_columns)
        graphs.append(Graph(int(start), sources, targets, labels, costs, flat.final_costs[slice(*states)]))
    return ChainOutput(
        output.name,
        _index_array(output.indexes),
        graphs,
        output.label_dim,
        weight=struct.unpack("<f", weight)[0],
        num_sequences=output.num_sequences,
        end_to_end=output.end_to_end,
        deriv_weights=np.frombuffer(derivs, np.float32).copy() if derivs else None,
        alignment_pdfs=np.frombuffer(alignment, np.int32).copy() if alignment else None,
    )


def unpack(key: bytes, eg: Eg) -> Example:
    """Return a stored eg as objects that own their arrays."""
    outline, payloads = eg
    outputs = list(map(_unpack_output, outline.outputs, outline.output_payloads(payloads)))
    return Example(decode_name(key), list(map(_unpack_io, outline.ios, payloads)), outputs)


def _word(text: str) -> str:
    if not text or any(letter <= " " or letter == "\x7f" for letter in text):
        raise ValueError(f"a key or a name must be one word, not {text!r}")
    return text


def _pack_indexes(indexes: Array) -> Indexes:
    indexes = np.asarray(indexes)
    if indexes.ndim != 2 or indexes.shape[1] != 3 or not np.array_equal(indexes, indexes.astype(np.int32)):
        raise ValueError(f"indexes must be integers of shape (rows, 3), not {indexes.dtype} {indexes.shape}")
    return encode_indexes(indexes.astype(np.int32).tolist())


def _pack_io(io: Io) -> tuple[IoOutline, Payload]:
    indexes, matrix, shape = _pack_indexes(io.indexes), io.matrix, np.shape(io.matrix)
    if len(shape) != 2 or shape[0] != indexes.rows or bool(shape[0]) != bool(shape[1]):
        raise ValueError(f"{io.name!r} has {indexes.rows} indexes for a matrix of shape {shape}")
    payload: Payload
    if isinstance(matrix, Compressed):
        form, payload = matrix.form.encode(), matrix.payload
    elif hasattr(matrix, "tocsr"):
        csr = matrix.tocsr()
        entries = list(zip(csr.indices.tolist(), csr.data.astype(np.float32).tolist(), strict=True))
        rows = [sparse.store_row(shape[1], entries[first:stop]) for first, stop in pairwise(csr.indptr)]
        form, payload = SPARSE, b"".join(rows)
    else:
        form, payload = matrices.store_dense(matrix)
    return IoOutline(_word(io.name), indexes, form, shape[1]), payload


def _pack_output(output: ChainOutput) -> tuple[OutputOutline, list[Payload]]:
    from stoker.formats.kaldi.egs.graphs import store_graph

    sequences, label_dim = operator.index(output.num_sequences), operator.index(output.label_dim)
    indexes = _pack_indexes(output.indexes)
    if min(sequences, label_dim, indexes.rows) < 1:
        raise ValueError(f"{output.name!r} needs at least one sequence, one label and one index")
    alignment = np.asarray(() if output.alignment_pdfs is None else output.alignment_pdfs, np.int32)
    derivs = np.asarray(() if output.deriv_weights is None else output.deriv_weights, np.float32)
    outline = OutputOutline(
        _word(output.name),
        indexes,
        num_sequences=sequences,
        frames_per_sequence=indexes.rows // sequences,
        label_dim=label_dim,
        end_to_end=bool(output.end_to_end),
        alignment_size=alignment.size,
        deriv_size=derivs.size,
    )
    if problem := output_problem(outline):
        raise ValueError(problem)
    if len(output.graphs) != outline.graph_count:
        raise ValueError(f"{output.name!r} needs {outline.graph_count} graph(s), not {len(output.graphs)}")
    graphs = b"".join(
        store_graph(g.start, *map(np.asarray, (g.sources, g.targets, g.labels, g.costs, g.final_costs)))
        for g in output.graphs
    )
    return outline, [struct.pack("<f", float32(output.weight)), graphs, alignment.tobytes(), derivs.tobytes()]


def pack(example: Example) -> tuple[bytes, Eg]:
    """Return the key and stored form of an eg, or raise `ValueError` if its parts do not fit together."""
    try:
        if not example.ios:
            raise ValueError("an eg needs at least one Io")
        eg = assembled([*map(_pack_io, example.ios)], [*map(_pack_output, example.outputs)])
    except ValueError as error:
        raise ValueError(f"cannot write the eg {example.key!r}: {error}") from None
    return encode_name(_word(example.key)), eg


def read(
    source: str | os.PathLike[str], *, kind: Kind | None = None, allow_commands: bool = False
) -> Iterator[Example]:
    """Yield the egs of an rspecifier, a path or glob, or a directory: plain or chain, binary or text."""
    with Run(allow_commands=allow_commands) as run:
        for table in find_tables(source).specifiers():
            with run.egs(table, kind) as egs:
                for key, eg in egs:
                    run.summary.read += 1
                    try:
                        example = unpack(key, eg)
                    except FormatError as error:
                        raise egs.locate(error, key) from None
                    yield example
    run.summary.finish()


def write(destination: str, examples: Iterable[Example]) -> int:
    """Write egs to a wspecifier, and return how many. A file appears only when all are written."""
    with Run(destination, allow_commands=True) as run:
        for example in examples:
            run.writers[0].write(*pack(example))
            run.summary.written += 1
    return run.summary.finish().written
