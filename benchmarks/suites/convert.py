"""Converting and shuffling, as whole processes beside the tools that they replace."""

import json
import shlex
import struct
from functools import partial

import numpy as np

from benchmarks.chain_corpus import write_corpus
from benchmarks.harness import CNTK_PYTHON, HERE, PEER_PYTHON, STOKER, Command, Job, once
from benchmarks.suites.ctf import digit, write_text

OUT = "$STOKER_CACHE"  # The harness gives each run this empty folder, and deletes it off the clock.
ARCHIVES = 16
RATE = 16000
SPEECH_HOURS = {"shar": 5, "parquet": 30}  # So that each peer takes over 5 s.


def write_features(path, megabytes, longest=1200, dim=80):
    """Write float matrices like log mel energies, and their scp."""
    rng, count = np.random.default_rng(0), 0
    frames = (rng.standard_normal((50_000, dim)) * 3 + np.linspace(12, 6, dim)).astype(np.float32)
    with open(path, "wb") as archive, open(path.with_suffix(".scp"), "w") as script:
        while archive.tell() < megabytes * 1e6:
            rows, first = int(rng.integers(longest // 6, longest)), rng.integers(len(frames) - longest)
            count += 1
            archive.write(b"u%07d " % count)
            script.write(f"u{count:07} {path}:{archive.tell()}\n")
            archive.writelines([struct.pack("<5sbibi", b"\0BFM ", 4, rows, 4, dim), frames[first:][:rows]])


def make(folder):
    import stoker

    for name, megabytes in {"2000": 2000, "100": 100, "tiny": 1}.items():
        write_features(folder / f"{name}.ark", megabytes)
    write_text(digit, folder / "tenth.ctf", 50_000)
    (folder / "mnist.ctf").write_bytes((folder / "tenth.ctf").read_bytes() * 10)
    lengths = np.random.default_rng(0).integers(90, 440, 250).tolist()
    write_corpus(folder, lengths, phones=40, dim=40, copies=6, tables=["cm", "supervision"])
    tables = [f"ark:{folder}/{name}.ark" for name in ("cm", "supervision")]
    options = {"num_frames": [150, 110, 90], "frame_subsampling_factor": 3, "left_context": 19}
    for part in range(1, ARCHIVES + 1):
        stoker.egs.get(*tables, f"ark:{folder}/cegs.{part}.ark", srand=part, **options)


def make_speech(folder, recordings=200, copies=45):
    """Write FLAC files of about 12 s, and Lhotse manifests that list each of them many times."""
    import soundfile

    rng, cuts = np.random.default_rng(0), []
    for i in range(recordings):
        samples = int(rng.integers(8 * RATE, 16 * RATE))
        soundfile.write(folder / f"{i}.flac", (rng.standard_normal(samples) * 30).astype(np.int16), RATE)
        for key in (f"{i}-{copy}" for copy in range(copies)):
            whole = {"id": key, "start": 0, "duration": samples / RATE, "channel": 0}
            source = {"type": "file", "channels": [0], "source": f"{i}.flac"}
            recording = {"id": key, "sources": [source], "sampling_rate": RATE, "num_samples": samples}
            recording |= {"duration": samples / RATE, "channel_ids": [0]}
            said = {**whole, "recording_id": key, "text": "some words"}
            cuts.append({**whole, "recording": recording, "supervisions": [said], "type": "MonoCut"})
    for hours in SPEECH_HOURS.values():
        (folder / f"{hours}.jsonl").write_text("".join(json.dumps(cut) + "\n" for cut in cuts[: hours * 300]))


def kaldi_shuffle():
    """Deal each archive out, then join and shuffle the pieces, two at a time, as Kaldi's recipes do."""
    each = f"seq {ARCHIVES} | xargs -P 2 -I JOB sh -c"
    pieces = " ".join(f"ark:{OUT}/JOB.{i}.piece" for i in range(1, ARCHIVES + 1))
    return (
        f"{each} 'nnet3-chain-copy-egs --random=true --srand=JOB ark:cegs.JOB.ark {pieces}'; {each} "
        f"'cat {OUT}/*.JOB.piece | nnet3-chain-shuffle-egs --srand=JOB ark:- ark:{OUT}/JOB.ark'; rm {OUT}/*.piece"
    )


def jobs(work):
    folder = work / "large"
    loops = shlex.quote(str(HERE / "loops/convert.py"))
    cntk, python = (f"{shlex.quote(program)} {loops}" for program in (CNTK_PYTHON, PEER_PYTHON))

    def job(name, title, ours, peers, target=None):
        peers = {key: Command(peer, folder) if isinstance(peer, str) else peer for key, peer in peers.items()}
        ours = Command(f"{shlex.quote(STOKER)} {ours}", folder)
        return Job(name, title, ours, peers, target, partial(once, folder, make))

    def beside_copy_feats(name, title, source, flags="ark,scp", compress=False, target=None):
        tables, option = f"ark:{source}.ark {flags}:{OUT}/a.ark,{OUT}/a.scp", "--compress " * compress
        return job(
            name, title, f"convert {option}{tables}", {"copy-feats": f"copy-feats {option}{tables}"}, target
        )

    yield beside_copy_feats("compress", "Compress 2 GB of features", "2000", compress=True, target=2)
    peers = {"CNTK only reading": f"{cntk} read_digits mnist.ctf threads"}
    yield job("cbf", "500,000 MNIST-like rows from CTF to CBF", f"convert mnist.ctf {OUT}/a.cbf", peers, 1)
    yield job(
        "cbf-tenth", "50,000 rows from CTF to CBF, for its memory", f"convert tenth.ctf {OUT}/a.cbf", {}
    )
    yield beside_copy_feats("text", "Write 100 MB of features as text", "100", "ark,scp,t")
    yield beside_copy_feats("start-up", "Start-up: compress 1 MB of features", "tiny", compress=True)
    peers = {"kaldiio, ShardWriter": f"{python} write_shards 2000.ark {OUT}/%06d.tar"}
    yield job("shards", "2 GB of features to WebDataset", f"convert 2000.ark {OUT}/a.tar", peers)
    speech = work / "speech"
    for form, title, peer in ("shar", "Shar", "Lhotse"), ("parquet", "Parquet", "datasets"):
        hours = SPEECH_HOURS[form]
        ours = Command(f"{shlex.quote(STOKER)} convert {hours}.jsonl {form}:{OUT}/out --parts=4", speech)
        peers = {peer: Command(f"{python} write_{form} {hours}.jsonl {OUT}/out 4", speech)}
        yield Job(
            form,
            f"{hours} hours of FLAC files to {title}",
            ours,
            peers,
            prepare=partial(once, speech, make_speech),
        )
    yield job(
        "shuffle",
        f"Shuffle {ARCHIVES} archives of chain egs into {ARCHIVES} others",
        f"egs shuffle-all --parts={ARCHIVES} --jobs=2 'ark:cegs.*.ark' ark:{OUT}/JOB.ark",
        {"Kaldi": kaldi_shuffle()},
    )
