"""One shuffled sweep of HTK features with MLF labels through `stoker.cntk`, beside CNTK 2.7."""

import struct
from functools import partial

import numpy as np

from benchmarks.harness import CNTK_PYTHON, Call, Job, once
from benchmarks.loops.cntk_io import STATES

PER_ARCHIVE = 1000


def make_speech(utterances, folder):
    """Write archives of utterances of about 300 x 40, and labels that change every 4 frames."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(100, 501, utterances).tolist()
    (folder / "states").write_text("".join(f"state[{n}]\n" for n in range(STATES)))
    with open(folder / "feats.scp", "w") as scp, open(folder / "labels.mlf", "w") as mlf:
        mlf.write("#!MLF!#\n")
        for first in range(0, utterances, PER_ARCHIVE):
            own, path, at = lengths[first : first + PER_ARCHIVE], folder / f"{first}.chunk", 0
            frames = rng.standard_normal((sum(own), 40), np.float32).astype(">f4")
            path.write_bytes(struct.pack(">iiHH", len(frames), 100_000, 160, 7) + frames.tobytes())
            for number, length in enumerate(own, first):
                scp.write(f"utterance{number}.fb={path}[{at},{at + length - 1}]\n")
                starts = zip(range(0, length, 4), rng.integers(STATES, size=length).tolist(), strict=False)
                lines = (f"{t * 100_000} {min(t + 4, length) * 100_000} state[{s}]\n" for t, s in starts)
                mlf.write(f'"utterance{number}.lab"\n{"".join(lines)}.\n')
                at += length


def jobs(work):
    def job(name, title, utterances, target=None, threads=True, **options):
        counts = utterances, 10

        def prepare():
            for count in counts:
                once(work / str(count), partial(make_speech, count))

        def call(python, **own):
            arguments = ({"folder": work / str(count), **options, **own} for count in counts)
            return Call("cntk_io.py", "speech", *arguments, python)

        peers = {"CNTK": call(CNTK_PYTHON, module="cntk.io", threads=threads)}  # With its faster setting.
        ours = call(Call.python, module="stoker.cntk")
        return Job(
            name,
            f"HTK and MLF, context 5 + 5: {title}",
            ours,
            peers,
            target,
            prepare,
            [work / str(utterances)],
        )

    yield job("frames", "1 M single frames", 3334, target=5, size=256, frame_mode=True)
    yield job("sequences", "2.4 M frames as sequences", 8000, target=5, size=4096)
    yield job(
        "truncated", "2.4 M frames, truncated to 20", 8000, threads=False, size=640, truncation_length=20
    )
