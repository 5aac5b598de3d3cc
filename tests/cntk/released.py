"""A source of every mode, and what follows its checkpoints.

released_checkpoints.json holds the answers of version 0.1.0, written with that version on the path by
`python -m tests.cntk.released`. It must never be written with a later one.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from stoker import cntk as io
from tests.cntk.making import Chunks, speech, text, write_images, write_speech
from tests.htk.writers import write, write_htk

RECORDED = Path(__file__).with_name("released_checkpoints.json")
SIZES = [3, 1, 5, 2, 4, 7, 9, 1, 1, 6, 2, 8, 3, 5]


def _small_chunks(folder, sizes=SIZES):
    return text(folder, sizes) | {"chunkSizeInBytes": 40}


def _long_speech(folder):
    """Enough frames for four of CNTK's chunks, so that a window is less than a sweep."""
    write_htk(folder / "a.htk", np.arange(300_000)[:, None])
    lines = (f"u{i}=.../a.htk[{i * 500},{i * 500 + 499}]\n" for i in range(600))
    scp = write(folder / "a.scp", "".join(lines))
    return io.HTKFeatureDeserializer({"x": io.StreamDef(shape=1, scp=scp)})


def _binary(folder):
    import stoker

    fields = stoker.read_ctf(text(folder, SIZES)["file"])
    stoker.convert(fields, str(folder / "a.cbf"))
    return io.CBFDeserializer(folder / "a.cbf")


def _images(folder, crop):
    image = io.StreamDef("image", transforms=[io.transforms.crop(crop, crop_size=1)])
    return io.ImageDeserializer(write_images(folder, [(2, 3)] * 9), {"x": image})


def _config_with_slots(folder):
    write_speech(folder, SIZES)
    config = """reader = [ readerType = HTKMLFReader; frameMode = false; truncated = true
        nbruttsineachrecurrentiter = 3; x = [ dim = 1; scpFile = "$ConfigDir$/a.scp" ] ]"""
    return io.from_config(write(folder / "a.cntk", config))


def _source(deserializers, **options):
    return lambda folder: io.MinibatchSource(deserializers(folder), randomization_seed=3, **options)


def _speech(folder):
    return speech(folder, SIZES)


def _user(folder):
    return Chunks(SIZES)


_TWO = {"randomization_window_in_chunks": 2}
# How to open each mode, its minibatch size, and the steps before each checkpoint.
MODES = {
    "file order": (_source(_speech, randomize=False, max_sweeps=2), 13, (0, 3, 9)),
    "sequences": (_source(_speech), 13, (1, 4, 12)),
    "max_samples": (_source(_speech, max_samples=70), 13, (4, 6)),
    "an invalid sequence": (
        _source(lambda folder: speech(folder, SIZES, [2, *SIZES[1:]]), frame_mode=True, max_errors=1),
        13,
        (1, 4),
    ),
    "frames": (_source(_speech, frame_mode=True), 7, (1, 7, 20)),
    "frames in windows": (_source(_long_speech, frame_mode=True, **_TWO), 30_000, (1, 4, 9)),
    "windows": (_source(_small_chunks, **_TWO), 13, (1, 4, 12)),
    "windows of many chunks": (
        _source(lambda folder: _small_chunks(folder, SIZES * 12), randomization_window_in_chunks=20),
        40,
        (2, 16),
    ),
    "windows in samples": (_source(_small_chunks, randomization_window_in_samples=20), 13, (1, 4)),
    "binary": (_source(_binary), 13, (1, 4)),
    "truncated": (_source(_speech, truncation_length=3), 9, (1, 5, 14)),
    "truncated in windows": (
        _source(_small_chunks, truncation_length=3, max_sweeps=2, **_TWO),
        9,
        (2, 6, 11),
    ),
    "slots of a config": (_config_with_slots, 4, (1, 4)),
    "user": (_source(_user, **_TWO), 13, (1, 4, 12)),
    "user in file order": (_source(_user, randomize=False), 13, (1, 4)),
    "user, truncated": (_source(_user, truncation_length=3, **_TWO), 9, (1, 5, 14)),
    "images": (_source(lambda folder: _images(folder, "center")), 4, (1, 5)),
    "random crops": (_source(lambda folder: _images(folder, "randomside")), 4, (1, 5)),
    "ten views": (_source(lambda folder: _images(folder, "multiview10"), randomize=False), 7, (1, 12)),
    "from data": (lambda folder: io.MinibatchSourceFromData({"x": np.arange(11.0)}, 30), 4, (1, 5)),
}
PARTITIONS = [(1, 0), (2, 1)]


def take(source, size, partition):
    if isinstance(source, io.MinibatchSourceFromData):
        return source.next_minibatch(size, *partition)
    return source.next_minibatch(size, None, None, *partition)


def following(source, size, partition):
    """Return the next minibatches: their first rows, their size, slots and flag, and the state after each."""
    seen = []
    while len(seen) < 4 and (minibatch := take(source, size, partition)):
        x = minibatch[source["x"]]
        rows = x.asarray()[:13].reshape(min(len(x), 13), -1).astype(int).tolist()
        slots = None if x.slots is None else [x.slots.tolist(), minibatch.resets.tolist()]
        seen.append([rows, x.num_samples, slots, bool(x.end_of_sweep), source.get_checkpoint_state()])
    return seen


def _record(mode, partition, steps):
    open_source, size, _ = MODES[mode]
    with tempfile.TemporaryDirectory() as folder:
        source = open_source(Path(folder))
        for _ in range(steps):
            take(source, size, partition)
        return [mode, partition, source.get_checkpoint_state(), following(source, size, partition)]


if __name__ == "__main__":
    cases = [_record(mode, p, steps) for mode in MODES for p in PARTITIONS for steps in MODES[mode][2]]
    RECORDED.write_text(
        "[\n" + ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases) + "\n]\n"
    )
