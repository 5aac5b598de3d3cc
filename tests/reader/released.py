"""Readers whose checkpoints were recorded with version 0.1.0, and the program that recorded them.

With that version first on PYTHONPATH: python -m tests.reader.released
"""

import hashlib
import itertools
import json
import tempfile
import wave
from pathlib import Path

import numpy as np

import stoker as st
from tests.training.archives import write_archive

RECORDED = Path(__file__).with_suffix(".json")
LENGTHS = [(i * i * 7 + i) % 23 + 4 for i in range(90)]


def arrays(prefix="u", first=0, count=90):
    numbers = range(first, first + count)
    x = [(1000 * i + np.arange(LENGTHS[i], dtype=np.float32))[:, None] for i in numbers]
    return st.from_arrays(x=x, ids=[f"{prefix}{i}" for i in numbers])


def archives(folder):
    """Two archives, listed in an order that is not the one on disk."""
    lists = [write_archive(folder / f"{i}.ark", LENGTHS[i::2], 2, 100 * i) for i in range(2)]
    lines = sorted("".join(path.read_text() for path in lists).splitlines(), key=lambda s: s.split()[0][::-1])
    (folder / "all.scp").write_text("\n".join(lines) + "\n")
    return st.read_kaldi(f"scp:{folder}/all.scp")


def sequential(folder):
    return st.from_iterable([{"id": f"u{i}", **record} for i, record in enumerate(arrays())])


def perturbed(folder):
    for i, length in enumerate(LENGTHS):
        with wave.open(str(folder / f"{i}.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(bytes(2 * length))
    (folder / "wav.scp").write_text("".join(f"u{i} {folder}/{i}.wav\n" for i in range(len(LENGTHS))))
    return st.read_audio(folder / "wav.scp").transform(audio=st.transforms.SpeedPerturb())


def segments(folder):
    """They are not listed in the order of their times."""
    for i in range(3):
        with wave.open(str(folder / f"long{i}.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(np.arange(8000, dtype="<i2").tobytes())
    (folder / "wav.scp").write_text("".join(f"r{i} {folder}/long{i}.wav\n" for i in range(3)))
    starts = [i * 37 % 90 * 80 for i in range(90)]
    lines = (f"u{i:02} r{i % 3} {at / 8000} {(at + LENGTHS[i]) / 8000}\n" for i, at in enumerate(starts))
    (folder / "segments").write_text("".join(lines))
    return st.read_audio(folder / "wav.scp", segments=folder / "segments")


def corpora():
    return {"a": arrays("a", 0, 50), "b": arrays("b", 50, 25), "c": arrays("c", 75, 15)}


SOURCES = {
    "arrays": lambda folder: arrays(),
    "archives": archives,
    "sequential": sequential,
    "join": lambda folder: st.join(x=arrays(), y=arrays(first=3, count=87)),
    "concat": lambda folder: st.concat((both := archives(folder)).filter(min_frames=8), both),
    "mix": lambda folder: st.mix(corpora()),
    "separate": lambda folder: st.mix(corpora(), batches="separate"),
    "chunks": lambda folder: arrays().chunks([6, 4]),
    "perturbed": perturbed,
    "segments": segments,
    "renamed": lambda folder: archives(folder).map(lambda record: {"other": record["data"]}),
    "quotas": lambda folder: st.mix(corpora(), temperature=3),
}
PACKERS = {
    "sequences": st.Sequences(4),
    "capped": st.Sequences(max_frames=90, pad_to_multiple=2),
    "buckets": st.Buckets(max_frames=80, max_records=8),
    "frames": st.Frames(50),
    "truncated": st.Truncated(2, 9),
}
# The options, and the world size of each turn. The last turn resumes from the checkpoint.
SETTINGS = {
    "alone": ({}, [1, 1]),
    "window": ({"window_frames": 400}, [2, 2]),
    "resized": ({"remainder": "drop"}, [2, 3, 2]),
    "window resized": ({"window_frames": 400}, [3, 2]),
    "in order": ({"shuffle": False, "remainder": "uneven"}, [2, 2]),
}
CASES = [
    (source, packer, setting)
    for source, packer, setting in itertools.product(SOURCES, PACKERS, SETTINGS)
    if not (packer == "truncated" and "resized" in setting)
    and (source in ("archives", "sequential") or setting in ("alone", "window resized", "window"))
]


def readers(source, packer, setting, world_size, state):
    options = {"seed": 5, "threads": 0, "world_size": world_size, **SETTINGS[setting][0]}
    group = [st.Reader(source, PACKERS[packer], rank=rank, **options) for rank in range(world_size)]
    for reader in group:
        reader.load_state_dict(state) if state else reader.set_epoch(1)
    return group


def rest_of(group):
    """Return how many rows each rank has left in the epoch, and a digest of which, batch by batch."""

    def rows(batch):
        data, lengths = next(iter(batch.values()))
        return [*zip(batch.ids, lengths.tolist(), data.reshape(len(data), -1)[:, 0].tolist(), strict=True)]

    ranks = [[rows(batch) for batch in reader] for reader in group]
    digest = hashlib.sha256(json.dumps(ranks).encode()).hexdigest()[:16]
    return [[sum(map(len, batches)) for batches in ranks], digest]


def record(folder, name, packer, setting):
    source, state = SOURCES[name](folder), None
    *earlier, last = SETTINGS[setting][1]
    for world_size in earlier:
        [reader, *_] = readers(source, packer, setting, world_size, state)
        state = [reader.state_dict() for _ in itertools.islice(reader, 2)][-1]
    return {"state": state, "rest": rest_of(readers(source, packer, setting, last, state))}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        lines = [f'"{", ".join(case)}": {json.dumps(record(Path(folder), *case))}' for case in CASES]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
