"""Kaldi archives whose every frame holds the number of its record and its own."""

import struct

import numpy as np


def matrix_header(rows, columns):
    return b"\0BFM \4" + struct.pack("<i", rows) + b"\4" + struct.pack("<i", columns)


def matrix(record, rows, columns=2):
    frames = np.zeros((rows, columns), np.float32)
    frames[:, 0], frames[:, 1] = record, np.arange(rows)
    return matrix_header(rows, columns) + frames.tobytes()


def write_archive(path, lengths, columns=2, first=0):
    """Write the archive and, beside it, an scp in another order. Return the scp's path."""
    lines = []
    with open(path, "wb") as file:
        for record, rows in enumerate(lengths, first):
            file.write(f"u{record} ".encode())
            lines.append(f"u{record} {path}:{file.tell()}\n")
            file.write(matrix(record, rows, columns))
    path.with_suffix(".scp").write_text("".join(np.random.default_rng(0).permutation(lines)))
    return path.with_suffix(".scp")
