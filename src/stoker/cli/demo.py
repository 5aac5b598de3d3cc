"""`stoker demo`: make a small Kaldi corpus, and read it as a training script would."""

import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import stoker as st
from stoker.cli import describe
from stoker.source.base import table_of

_UTTERANCES, _FEATURES, _CLASSES = 400, 40, 50

_PROGRAM = """
    corpus = st.join(feats=st.read_kaldi("scp:feats.scp"), labels=st.read_kaldi("ark:ali.ark"))
    reader = st.Reader(corpus, st.Buckets(max_frames=10_000))
    for batch in reader:
        feats, lengths = batch["feats"]
"""


def _write_corpus(folder: Path) -> None:
    rng = np.random.default_rng(0)
    means = rng.standard_normal((_CLASSES, _FEATURES), np.float32)
    with (
        open(folder / "feats.ark", "wb") as feats,
        open(folder / "feats.scp", "w") as scp,
        open(folder / "ali.ark", "w") as ali,
    ):
        for number, length in enumerate(rng.lognormal(5.7, 0.45, _UTTERANCES).astype(int)):
            key, labels = f"utt{number:03}", np.repeat(rng.integers(_CLASSES, size=length), 8)[:length]
            feats.write(f"{key} ".encode())
            print(key, f"{feats.name}:{feats.tell()}", file=scp)
            feats.write(b"\0BFM " + struct.pack("<BiBi", 4, length, 4, _FEATURES))
            feats.write((means[labels] + rng.standard_normal((length, _FEATURES), np.float32)).tobytes())
            print(key, *labels.tolist(), file=ali)


def run_demo() -> Iterator[str]:
    """Yield what the demo prints, as it happens."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_corpus(folder)
        yield f"Made {_UTTERANCES} utterances of Kaldi features and alignments. Reading them:\n{_PROGRAM}"
        yield "(The first run after installing compiles for some seconds.)\n"
        corpus = st.join(
            feats=st.read_kaldi(f"scp:{folder}/feats.scp"), labels=st.read_kaldi(f"ark:{folder}/ali.ark")
        )
        yield describe.words(describe.facts([table_of(corpus)])) + "\n"
        reader = st.Reader(corpus, st.Buckets(max_frames=10_000), world_size=1)
        for step, batch in enumerate(reader):
            if step < 3:
                yield f"step {step} of {len(reader)}: {batch}"
        for _ in reader:
            pass
        yield f"\nThe second epoch:\n{reader.stats}"
