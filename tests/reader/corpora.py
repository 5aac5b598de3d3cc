"""Tiny sources whose every frame tells which record and frame it is."""

from collections import Counter

import numpy as np
import scipy.sparse

import stoker as st


def frames_of(record, length):
    return np.stack([np.full(length, record), np.arange(length)], axis=1).astype(np.float32)


def labels_of(record, length):
    return record * 1000 + np.arange(length)


def record_of(record, length):
    one_hot = np.eye(5, dtype=np.float32)[labels_of(record, length) % 5] * (record + 1)
    return {
        "x": frames_of(record, length),
        "y": labels_of(record, length),
        "s": scipy.sparse.csr_matrix(one_hot),
    }


def corpus(lengths):
    records = [record_of(i, n) for i, n in enumerate(lengths)]
    return st.from_arrays(
        {name: [r[name] for r in records] for name in "xys"}, ids=[f"u{i}" for i in range(len(lengths))]
    )


def stream(lengths):
    return st.from_iterable([{"id": f"u{i}", **record_of(i, n)} for i, n in enumerate(lengths)])


class Counting(st.Source):
    """Notes every read, and fails on the records in `bad`."""

    def __init__(self, lengths, bad=()):
        self.lengths, self.bad, self.reads = lengths, bad, []

    def index(self):
        return [f"u{i}" for i in range(len(self.lengths))], dict.fromkeys("xys", self.lengths)

    def read(self, record):
        self.reads.append(record)
        if record in self.bad:
            raise st.FormatError("it is damaged.", file="corpus.bin", byte=record)
        return record_of(record, self.lengths[record])


def pieces(batch):
    """Return (record, frame) for each real frame of each row, having checked every stream and the padding."""
    x, lengths = batch["x"]
    y = batch["y"].data
    if x.ndim == 2:
        x, y = x[:, None], y[:, None]
    rows = []
    for row, (key, length) in enumerate(zip(batch.ids, lengths, strict=True)):
        pairs = x[row, :length].astype(int)
        assert all(key == f"u{record}" for record in pairs[:, 0])
        assert y[row].tolist() == [*(pairs[:, 0] * 1000 + pairs[:, 1]), *[-100] * (y.shape[1] - length)]
        assert not x[row, length:].any()
        rows.append([tuple(pair) for pair in pairs.tolist()])
    expected = np.zeros((lengths.sum(), 5), np.float32)
    for i, (record, frame) in enumerate(pair for row in rows for pair in row):
        expected[i, frame % 5] = record + 1
    assert np.array_equal(batch["s"].data.toarray(), expected)
    return rows


def seen(batches):
    return Counter(pair for batch in batches for row in pieces(batch) for pair in row)


def everything(lengths):
    return Counter((record, frame) for record, length in enumerate(lengths) for frame in range(length))


def bits(batches):
    def plain(data):
        data = data.toarray() if scipy.sparse.issparse(data) else np.asarray(data)
        return data.shape, data.tobytes()

    return [(batch.ids, {name: [*map(plain, pair)] for name, pair in batch.items()}) for batch in batches]
