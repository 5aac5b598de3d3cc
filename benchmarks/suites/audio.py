"""Audio to batches: files, Shar, stored features and long manifests. Every contender has both cores."""

import json
import os
import shutil
import subprocess
from functools import partial

import numpy as np

from benchmarks.harness import HERE, KALDI, PEER_PYTHON, Call, Job, once

RATE = 16000
UTTERANCES = 600
LINES = 1_000_000


def speech(rng, samples):
    """Return noise that is as hard to compress as read speech: a low-pass spectrum, in bursts."""
    noise = np.convolve(rng.standard_normal(samples), np.hanning(12), "same")
    loudness = np.repeat(rng.uniform(0.02, 1, samples // 2000 + 1) ** 2, 2000)[:samples]
    return (noise * loudness * 1200 + rng.standard_normal(samples) * 8).astype(np.int16)


def cut(name, path, total, start, length, text):
    recording = {
        "id": path.stem,
        "sources": [{"type": "file", "channels": [0], "source": str(path)}],
        "sampling_rate": RATE,
        "num_samples": total,
        "duration": total / RATE,
        "channel_ids": [0],
    }
    said = {"id": name, "recording_id": path.stem, "start": 0.0, "duration": length / RATE, "channel": 0}
    said |= {"text": text, "language": "English", "speaker": f"s{path.stem}"}
    times = {"start": start / RATE, "duration": length / RATE}
    return {
        "id": name,
        **times,
        "channel": 0,
        "supervisions": [said],
        "recording": recording,
        "type": "MonoCut",
    }


def write_corpus(folder, coding, count, segments=1, seconds=12):
    """Write recordings of `segments` utterances of about `seconds`, with a Lhotse manifest and a wav.scp."""
    import soundfile

    rng, cuts, scp = np.random.default_rng(5), [], []
    for i in range(count):
        lengths = rng.integers(seconds * RATE * 2 // 3, seconds * RATE * 4 // 3, segments)
        path, total = folder / f"{i:04}.{coding}", int(lengths.sum())
        soundfile.write(path, speech(rng, total), RATE)
        scp.append(f"{i:04} {path}\n")
        for start, length in zip((np.cumsum(lengths) - lengths).tolist(), lengths.tolist(), strict=True):
            cuts.append(json.dumps(cut(f"{i}-{start}", path, total, start, length, "some words")) + "\n")
    (folder / "cuts.jsonl").write_text("".join(cuts))
    (folder / "wav.scp").write_text("".join(scp))


def write_with_lhotse(folder, form, source):
    program = "import runpy, sys; runpy.run_path(sys.argv[1])['write'](*sys.argv[2:])"
    subprocess.run(
        [PEER_PYTHON, "-c", program, HERE / "loops/audio_peers.py", form, source, folder], check=True
    )


def write_manifest(folder, style, lines):
    """Write segments of about 12 s, with 20 words each, of hour-long WAV files that are mostly holes."""
    import wave

    rng, total = np.random.default_rng(0), 3600 * RATE
    texts = [" ".join(f"w{word}" for word in rng.integers(0, 999, 20)) for _ in range(1000)]
    with open(folder / "manifest.jsonl", "w") as manifest:
        for first in range(0, lines, 250):
            with wave.open(str(path := folder / f"{first:07}.wav"), "wb") as header:
                header.setparams((1, 2, RATE, 0, "NONE", ""))
            with open(path, "r+b") as file:
                file.truncate(44 + 2 * total)
            for i, length in enumerate(rng.integers(800, 1400, min(250, lines)).tolist()):
                text, start = texts[(first + i) % 1000], 14 * i
                line = {"audio_filepath": str(path), "offset": start, "duration": length / 100, "text": text}
                if style == "lhotse":
                    line = cut(f"{path.stem}-{i}", path, total, start * RATE, length * RATE // 100, text)
                manifest.write(json.dumps(line) + "\n")


def write_photos(folder, count):
    """Write JPEG files of ImageNet's usual size and weight."""
    import cv2

    rng = np.random.default_rng(0)
    for i in range(count):
        picture = cv2.resize(rng.uniform(0, 255, (24, 32, 3)), (500, 375), interpolation=cv2.INTER_CUBIC)
        picture += cv2.GaussianBlur(rng.normal(0, 30, picture.shape), (0, 0), 0.7)
        cv2.imwrite(
            str(folder / f"{i}.jpg"), picture.clip(0, 255).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 90]
        )
    (folder / "map.txt").write_text("".join(f"{folder}/{i}.jpg\t{i % 10}\n" for i in range(count)))


def write_copies(folder, source, copies):
    """Make a corpus `copies` times as large as `source`, from hard links to its files."""
    listing = "map.txt" if (source / "map.txt").exists() else "cuts.jsonl"
    text = (source / listing).read_text()
    with open(folder / listing, "w") as lines:
        for i in range(copies):
            shutil.copytree(source, folder / str(i), copy_function=os.link)
            lines.write(text.replace(str(source), str(folder / str(i))).replace('id": "', f'id": "{i}-'))


def jobs(work):
    def made(name, write, *before):
        """Return a folder, and the function that fills it."""
        return work / name, lambda: [*(step() for step in before), once(work / name, write)]

    def corpus(coding, count, seconds=12):
        write = partial(write_corpus, coding=coding, count=count, seconds=seconds)
        return made(f"{coding}-{count}x1x{seconds}", write)

    def job(name, title, data, ours, peers=(), target=None, **options):
        """`data` is the corpus, and a tiny one to warm up with."""
        arguments = [{"folder": folder, **options} for folder, _ in data]
        theirs = {peer: Call("audio_peers.py", function, *arguments, PEER_PYTHON) for peer, function in peers}
        call = Call(*ours.split(":"), *arguments)
        return Job(name, title, call, theirs, target, lambda: [make() for _, make in data])

    wav, flac = (corpus("wav", UTTERANCES), corpus("wav", 8)), (corpus("flac", 1000), corpus("flac", 8))
    batches, kaldi = "audio.py:batches", [("compute-fbank-feats", "kaldi_features")]
    yield job("fbank", "2 hours of WAV to 80 filter banks", wav, batches, kaldi, 2, step="fbank", kaldi=KALDI)
    by_hand = [("soundfile in a DataLoader", "soundfile_batches")]
    yield job("wav", "2 hours of WAV to waveforms", wav, batches, by_hand, 2)
    for form, title, target in [("shar", "FLAC in Shar", 2.5), ("lilcom", "lilcom features", 2)]:
        write = partial(write_with_lhotse, form=form)
        data = [made(f"{form}-{folder.name}", partial(write, source=folder), make) for folder, make in flac]
        yield job(form, f"1,000 utterances of {title}", data, batches, [("Lhotse", "lhotse_batches")], target)
    for style, title in [("nemo", "NeMo segments"), ("lhotse", "Lhotse cuts")]:
        data = [made(f"{style}-{n}", partial(write_manifest, style=style, lines=n)) for n in (LINES, 8)]
        yield job(f"manifest-{style}", f"Open 1 M {title} (aim: 3 s, 300 MB)", data, "audio.py:first_open")
    photos = [made(f"jpeg-{count}", partial(write_photos, count=count)) for count in (1024, 8)]
    for kind, copies, title, ((source, make), tiny) in [
        ("flac", 14, "FLAC", flac),
        ("jpeg", 16, "JPEG crops", photos),
        ("fbank", 75, "short WAVs to filter banks", (corpus("wav", 2000, seconds=2), wav[1])),
    ]:
        large = made(
            f"{source.name}-{copies}-times", partial(write_copies, source=source, copies=copies), make
        )
        yield job(
            f"gil-{kind}", f"GIL held for {title} (aim: 2.5%)", (large, tiny), "gil.py:share", kind=kind
        )
