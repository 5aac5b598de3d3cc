"""Small corpora whose values tell where they came from: sample `t` of sequence `i` is `100 * i + t`."""

import numpy as np

from stoker import cntk as io
from tests.htk.writers import write, write_htk

STATES = 7


def samples_of(sizes):
    return [[100 * i + t for t in range(size)] for i, size in enumerate(sizes)]


def text(folder, sizes, field="x", keys=None, **options):
    rows = zip(keys or range(len(sizes)), samples_of(sizes), strict=True)
    path = write(folder / f"{field}.ctf", "".join(f"{key} |{field} {v}\n" for key, row in rows for v in row))
    return io.CTFDeserializer(path, io.StreamDefs(**{field: io.StreamDef(field, 1, **options)}))


def write_speech(folder, sizes, label_sizes=None):
    """Write a.scp, a.mlf and states. A frame's class is its value modulo `STATES`."""
    write_htk(folder / "a.htk", np.concatenate(samples_of(sizes))[:, None])
    ends = np.cumsum(sizes)
    write(
        folder / "a.scp",
        "".join(
            f"u{i}=.../a.htk[{end - n},{end - 1}]\n"
            for i, (n, end) in enumerate(zip(sizes, ends, strict=True))
        ),
    )
    lines = ["#!MLF!#"]
    for i, row in enumerate(samples_of(label_sizes or sizes)):
        lines += [f'"u{i}.lab"', *(f"{t} {t + 1} s{v % STATES}" for t, v in enumerate(row)), "."]
    write(folder / "a.mlf", "\n".join(lines) + "\n")
    write(folder / "states", "".join(f"s{n}\n" for n in range(STATES)))


def speech(folder, sizes, label_sizes=None, shape=1, **options):
    write_speech(folder, sizes, label_sizes)
    return [
        io.HTKFeatureDeserializer({"x": io.StreamDef(shape=shape, scp=folder / "a.scp", **options)}),
        io.HTKMLFDeserializer(folder / "states", {"y": io.StreamDef(shape=STATES, mlf=folder / "a.mlf")}),
    ]


def write_images(folder, shapes, colour=(10, 20, 30)):
    """Write PNGs and map.txt. Only red varies: by 1 with each column, and by 10 with each row."""
    import cv2

    for i, (height, width) in enumerate(shapes):
        pixels = np.full((height, width, 3), colour, np.uint8)
        pixels[..., 2] += (np.arange(height)[:, None] * 10 + np.arange(width)).astype(np.uint8)
        cv2.imwrite(str(folder / f"{i}.png"), pixels)
    return write(folder / "map.txt", "".join(f".../{i}.png\t{i}\n" for i in range(len(shapes))))


class Chunks(io.UserDeserializer):
    def __init__(self, sizes, per_chunk=3):
        super().__init__()
        rows = [np.array(row, np.float32)[:, None] for row in samples_of(sizes)]
        self.chunks, self.loaded = [rows[i : i + per_chunk] for i in range(0, len(rows), per_chunk)], []

    def stream_infos(self):
        return [io.StreamInformation("x", 0, "dense", np.float32, (1,))]

    def num_chunks(self):
        return len(self.chunks)

    def get_chunk(self, chunk_id):
        self.loaded.append(chunk_id)
        return {"x": self.chunks[chunk_id]}


def stream(minibatch, name="x"):
    return next(data for info, data in minibatch.items() if info.m_name == name)


def rows(minibatch, name="x"):
    return [row.ravel().astype(int).tolist() for row in stream(minibatch, name).as_sequences()]


def drain(source, size, **options):
    return list(iter(lambda: source.next_minibatch(size, **options), {}))


def sequences(minibatches):
    return [row for minibatch in minibatches for row in rows(minibatch)]


def values(minibatches):
    return [value for row in sequences(minibatches) for value in row]
