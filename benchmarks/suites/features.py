"""Feature transforms, and HTK features with MLF labels, into PyTorch batches."""

import struct
from functools import partial

import numpy as np

from benchmarks.harness import KALDI, Call, Job, once
from benchmarks.loops.planning import read_speech
from benchmarks.suites.kaldi import make_corpus

STATES = 4000
PIPES = {
    "context": "splice-feats --left-context=5 --right-context=5 FEATS ark:-",
    "cmvn": "compute-cmvn-stats FEATS ark:- | apply-cmvn --norm-vars ark,s,cs:- FEATS ark:-",
    "cmvn-speaker": "apply-cmvn --norm-vars --utt2spk=ark:utt2spk ark:cmvn.ark FEATS ark:-",
    "deltas": "add-deltas FEATS ark:-",
    "subsample": "subsample-feats --n=3 FEATS ark:-",
    "low-rate": "splice-feats --left-context=3 --right-context=3 FEATS ark:- | "
    "subsample-feats --n=6 ark:- ark:-",
    "spec-augment": None,
}


def make_kaldi(lengths, folder):
    make_corpus(lengths, 40, [], folder)
    lines = (folder / "fm.scp").read_text().splitlines(keepends=True)
    for half in (0, 1):
        (folder / f"{half}.scp").write_text("".join(lines[half::2]))
    speakers = {line.split()[0]: line.split("-")[0] for line in lines}
    (folder / "utt2spk").write_text("".join(f"{key} {speaker}\n" for key, speaker in speakers.items()))
    stats = np.array([[*[10.0] * 40, 1000], [*[1100.0] * 40, 0]])
    matrix = b" \0BDM " + struct.pack("<BiBi", 4, 2, 4, 41) + stats.tobytes()
    (folder / "cmvn.ark").write_bytes(
        b"".join(name.encode() + matrix for name in sorted({*speakers.values()}))
    )


def make_htk(lengths, dim, folder):
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((max(lengths) + 10_000, dim)).astype(">f4")
    (folder / "files").mkdir()
    (folder / "states").write_text("".join(f"state[{n}]\n" for n in range(STATES)))
    with open(folder / "feats.scp", "w") as scp, open(folder / "labels.mlf", "w") as mlf:
        mlf.write("#!MLF!#\n")
        for number, length in enumerate(map(int, lengths)):
            path, start = folder / f"files/{number}.fb", rng.integers(10_000)
            header = struct.pack(">iiHH", length, 100_000, 4 * dim, 7)
            path.write_bytes(header + noise[start : start + length].tobytes())
            scp.write(f"utterance{number}.fb={path}[0,{length - 1}]\n")
            mlf.write(f'"*/utterance{number}.lab"\n')
            for at, state in zip(range(0, length, 4), rng.integers(STATES, size=length), strict=False):
                mlf.write(f"{at * 100_000} {min(at + 4, length) * 100_000} state[{state}]\n")
            mlf.write(".\n")


def jobs(work):
    rng = np.random.default_rng(0)
    corpora = {
        "kaldi-tiny": partial(make_kaldi, rng.integers(100, 500, 50)),
        "kaldi": partial(make_kaldi, read_speech(rng, 1500)),
        "htk-tiny": partial(make_htk, rng.integers(100, 500, 50), 40),
        "htk-short": partial(make_htk, rng.integers(5, 40, 30_000), 13),
        "htk-long": partial(make_htk, read_speech(rng, 2000), 40),
    }

    def job(name, title, corpus, functions, pipe=None, **options):
        tiny = corpus.partition("-")[0] + "-tiny"

        def call(function, **own):
            calls = ({**options, **own, "folder": work / each} for each in (corpus, tiny))
            return Call("features.py", function, *calls)

        def prepare():
            for each in (tiny, corpus):
                once(work / each, corpora[each])

        ours, theirs = functions
        workers = (0,) if options.get("frames") or corpus == tiny else (0, 2)
        others = {f"DataLoader, NumPy, {n} workers": call(theirs, workers=n) for n in workers}
        if pipe:
            others["Kaldi, 2 pipes, no batches"] = call("kaldi", command=pipe, tools=KALDI)
        inputs = [work / corpus / name for name in ("fm.ark", "files", "labels.mlf")]
        return Job(name, title, call(ours), others, 2, prepare, inputs)

    functions = "stoker_kaldi", "dataloader_kaldi"
    for name, pipe in PIPES.items():
        title = f"1,500 utterances of 1,230 x 40 through {name}"
        yield job(name, title, "kaldi", functions, pipe, transform=name)

    functions = "stoker_htk", "dataloader_htk"
    yield job("htk-tiny", "50 HTK files, and their labels", "htk-tiny", functions)
    yield job("htk-short", "30,000 HTK files of 22 x 13, and their labels", "htk-short", functions)
    yield job("htk-long", "2,000 HTK files of 1,230 x 40, and their labels", "htk-long", functions)
    title = "the same as 2.5 M single frames, with context 5 + 5"
    yield job("htk-frames", title, "htk-long", functions, frames=256)
