"""Plain writers of HTK's formats."""

import struct

import numpy as np

USER, COMPRESSED, CHECKSUM = 9, 0o2000, 0o10000


def frames_of(count, dim=3, seed=0):
    return np.random.default_rng(seed).normal(size=(count, dim)).astype(np.float32)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_htk(path, frames, order=">", kind=USER, period=100_000):
    header = struct.pack(order + "iiHH", len(frames), period, frames.shape[1] * 4, kind)
    write(path, header + frames.astype(order + "f4").tobytes() + b"\1\2" * bool(kind & CHECKSUM))
    return frames


def write_compressed(path, count, dim=3, order=">", kind=USER, seed=0):
    """Write random codes, and return the frames that they stand for."""
    rng = np.random.default_rng(seed)
    a, b = rng.uniform(50, 900, dim).astype("f4"), rng.uniform(-99, 99, dim).astype("f4")
    codes = rng.integers(-32767, 32768, (count, dim)).astype("i2")
    header = struct.pack(order + "iiHH", count + 4, 100_000, dim * 2, kind | COMPRESSED)
    body = b"".join(part.astype(part.dtype.newbyteorder(order)).tobytes() for part in (a, b, codes))
    write(path, header + body + b"\1\2" * bool(kind & CHECKSUM))
    return (codes.astype("f4") + b) / a


def contents(source):
    return {key: source[key]["data"].tolist() for key in source.ids}
