"""Plain readers and writers to compare with."""

import struct

import numpy as np

import stoker as st


def parse_ctf(text):
    """Return [(id, {field: [the tokens of each sample]})] for a text without errors."""
    sequences, with_ids = [], None
    for line in text.replace("\ufeff", "").split("\n"):
        key, *fields = line.split("|")
        key, fields = key.strip(), [field.split() for field in fields if not field.startswith("#")]
        if not fields:
            continue
        with_ids = bool(key) if with_ids is None else with_ids
        if not with_ids:
            sequences.append((str(len(sequences)), {}))
        elif not sequences or key not in ("", sequences[-1][0]):
            sequences.append((key, {}))
        for name, *tokens in fields:
            sequences[-1][1].setdefault(name, []).append(tokens)
    return sequences


def to_array(samples, dim):
    array = np.zeros((len(samples), dim), np.float32)
    for row, tokens in zip(array, samples, strict=True):
        for i, token in enumerate(tokens):
            index, _, value = token.rpartition(":")
            row[int(index) if index else i] += np.float32(float(value))
    return array


def dim_of(stream):
    return stream.classes if stream.kind == "integer" else stream.shape[0]


def as_dense(value, stream):
    """Return a record's value of any kind as (samples, dimension)."""
    if stream.kind == "integer":
        return (np.reshape(value, (-1, 1)) == np.arange(stream.classes)).astype(np.float32)
    return value.toarray() if stream.kind == "sparse" else value.reshape(-1, dim_of(stream))


def contents(source):
    """Return [(id, {stream: nested lists of samples})]."""
    streams = source.streams
    return [
        (key, {name: as_dense(value, streams[name]).tolist() for name, value in record.items()})
        for key, record in zip(source.ids, source, strict=True)
    ]


def through_reader(source, size=7, **options):
    """Return what `contents` does, from batches."""
    records = []
    for batch in st.Reader(source, st.Sequences(size), **{"shuffle": False, **options}):
        rows = [{} for _ in batch.ids]
        for name, stream in source.streams.items():
            data, lengths = batch[name]
            for i, (row, length, end) in enumerate(zip(rows, lengths, np.cumsum(lengths), strict=True)):
                if stream.kind == "sparse":
                    value = data[end - length : end]
                else:
                    value = data[i, :length] if stream.timed else data[i]
                row[name] = as_dense(value, stream).tolist()
        records += zip(batch.ids, rows, strict=True)
    return records


def cbf_bytes(streams, per_chunk=1000, dtype="<f4", sizes=None):
    """`streams` lists (name, whether sparse, [an array (samples, dimension) for each sequence])."""
    count, body, chunks = len(streams[0][2]), b"nib_ktnc\1\0\0\0", []
    sizes = sizes or [max(len(stream[2][i]) for stream in streams) for i in range(count)]
    for first in range(0, count, per_chunk):
        chunk = slice(first, first + per_chunk)
        chunks.append(struct.pack("<qII", len(body), len(sizes[chunk]), sum(sizes[chunk])))
        body += np.array(sizes[chunk], "<u4").tobytes()
        for _, sparse, sequences in streams:
            for x in (np.asarray(x, dtype) for x in sequences[chunk]):
                body += struct.pack("<I", len(x))
                if sparse:
                    body += struct.pack("<I", np.count_nonzero(x)) + x[x != 0].tobytes()
                    body += np.append(x.nonzero()[1], (x != 0).sum(1)).astype("<i4").tobytes()
                else:
                    body += x.tobytes()
    header = b"nib_ktnc" + struct.pack("<II", len(chunks), len(streams))
    for name, sparse, sequences in streams:
        header += struct.pack("<BI", sparse, len(name.encode())) + name.encode()
        header += struct.pack("<BI", dtype == "<f8", np.shape(sequences[0])[1])
    return body + header + b"".join(chunks) + struct.pack("<q", len(body))
