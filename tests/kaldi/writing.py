"""Plain writers of Kaldi objects, and the seeded values behind the files in `made_by_kaldi`."""

import struct
from pathlib import Path

import numpy as np

MADE_BY_KALDI = Path(__file__).parent / "made_by_kaldi"


def integer(value):
    return struct.pack("<Bi", 4, value)


def floats(values):
    token = ("D" if values.dtype == np.float64 else "F") + ("M " if values.ndim == 2 else "V ")
    return b"\0B" + token.encode() + b"".join(map(integer, values.shape)) + values.tobytes()


def alignment(values):
    return b"\0B" + b"".join(map(integer, [len(values), *values]))


def posterior(frames):
    rows = (integer(len(row)) + b"".join(struct.pack("<BiBf", 4, i, 4, w) for i, w in row) for row in frames)
    return b"\0B" + integer(len(frames)) + b"".join(rows)


def printed(values):
    if values.ndim == 1:
        return f" [ {' '.join(map(repr, values.tolist()))} ]\n".encode()
    return (
        " [" + "".join("\n  " + " ".join(map(repr, row)) + " " for row in values.tolist()) + " ]\n"
    ).encode()


def write_table(path, objects):
    """Write `path` and an scp beside it, and return the scp's path."""
    data, lines = b"", []
    for key, stored in objects.items():
        data += key.encode() + b" "
        lines.append(f"{key} {path}:{len(data)}\n")
        data += stored
    path.write_bytes(data)
    path.with_suffix(".scp").write_text("".join(lines))
    return path.with_suffix(".scp")


def matrices(lengths=(12, 3, 40, 9), dim=5, dtype=np.float32):
    rng = np.random.default_rng(0)
    return {f"utt{i}": (10 * rng.standard_normal((n, dim))).astype(dtype) for i, n in enumerate(lengths)}
