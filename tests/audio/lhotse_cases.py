"""Run by the real Lhotse in a folder: write each kind of manifest, and what Lhotse loads from it."""

import json
import random
from contextlib import suppress
from pathlib import Path

import lhotse
import numpy as np
import soundfile
from lhotse import CutSet, Recording, RecordingSet, SupervisionSegment, SupervisionSet
from lhotse.features import io as storage
from lhotse.shar import ArrayTarWriter


def recording(name, seconds, rate=16000, channels=1):
    """Tones that swell, low enough for any resampler to treat alike."""
    t, pitch = (
        np.arange(int(seconds * rate) + 3)[:, None] / rate,
        170 + 31 * len(name) + 90 * np.arange(channels),
    )
    soundfile.write(name, 0.3 * np.sin(2 * np.pi * pitch * (t + t * t / 9)) * np.sin(t * 3) ** 2, rate)
    return Recording.from_file(name)


def said(cut, text):
    cut.supervisions = [
        SupervisionSegment(
            cut.id, cut.recording_id, 0, cut.duration, cut.channel, text, "en", f"s{len(text)}"
        )
    ]
    cut.custom = {"score": len(text) / 4}
    return cut


def save(name, cuts, load="audio", path=None):
    cuts = list(cuts)
    if path is None:
        CutSet.from_cuts(cuts).to_file(path := f"{name}.jsonl.gz")
    arrays = [cut.load_features() if load == "feats" else cut.load_audio().T for cut in cuts]
    np.savez(name, *(array[:, 0] if array.shape[1] == 1 else array for array in arrays))
    texts = [
        " ".join(one.text for one in sorted(cut.supervisions, key=lambda one: one.start)) for cut in cuts
    ]
    Path(f"{name}.json").write_text(
        json.dumps({"path": path, "ids": [cut.id for cut in cuts], "texts": texts})
    )


a, b, c = recording("a.flac", 12), recording("bb.wav", 3), recording("ccc.wav", 2, 22050)
stereo, other = recording("stereo.flac", 3, channels=3), recording("other.wav", 3)
whole, short = said(a.to_cut(), "all of a"), said(b.to_cut(), "b é")
part = said(a.to_cut().truncate(offset=5.123, duration=2.00003).with_id("part/1.x"), "part")
plain = [whole, short, part]
save("mono", plain)

stereo.sources.append(lhotse.AudioSource("file", [3], "other.wav"))
stereo.channel_ids = [0, 1, 2, 3]
array = said(stereo.to_cut(), "four")
save(
    "multi",
    [array, said(array.truncate(offset=0.5, duration=1), "some"), array.pad(4), array.mix(short, 1, snr=5)],
)
save("pairs", [array.with_channels([0, 2]), array.with_channels([1, 3]).with_id("across")])
save("picked", array.to_mono())

fast = part.perturb_speed(1.1)
odd = said(c.to_cut().truncate(offset=0.3217, duration=1.2), "odd")
changed = [fast, whole.perturb_speed(0.9), short, short.perturb_volume(0.5), odd.resample(16000)]
tie = said(a.to_cut().truncate(offset=4.5, duration=1), "tie").perturb_speed(1.1)  # From sample 72,000.5.
save("changed", [*changed, tie, odd.perturb_speed(0.9).resample(16000).perturb_volume(2), fast.pad(3)])


def mixtures(whole, short, part):
    return [
        short.pad(4.5),
        part,
        part.pad(3, direction="left"),
        part.pad(3.333, direction="both"),
        short.append(part),
        whole.mix(short, offset_other_by=1.5, snr=10),
        short.mix(part, offset_other_by=2).pad(5).mix(part, snr=-3),
    ]


save("mixed", mixtures(*plain))
save("padding", [lhotse.cut.PaddingCut("quiet", 0.5, 16000, -23.0, num_samples=8000)])

recordings = RecordingSet.from_recordings([a, b])
segments = [SupervisionSegment(f"s{i}", "a", 0.777 * i, 1.5, text=f"word {i}") for i in range(5)]
recordings.to_file("recordings.jsonl.gz")
SupervisionSet.from_segments(segments).to_file("supervisions.json")
cuts = CutSet.from_manifests(recordings, SupervisionSet.from_segments(segments))
save("supervised", cuts.trim_to_supervisions(keep_overlapping=False), path="recordings.jsonl.gz")

fbank, everything = lhotse.Fbank(), []
for kind in ("LilcomChunky", "LilcomFiles", "NumpyFiles", "Kaldi"):
    with getattr(storage, f"{kind}Writer")(kind) as writer:
        stored = [cut.compute_and_store_features(fbank, writer) for cut in plain]
    spans = [(0.004, 4.996), (4.5, 6.017), (10.006, 1.9941)]
    parts = [said(stored[0].truncate(offset=start, duration=span), "some") for start, span in spans]
    save(kind, [*stored, *parts], "feats")
    everything += [cut.with_id(kind + cut.id) for cut in stored]
save("storages", everything, "feats")
save("mixed-feats", mixtures(*everything[:3]), "feats")


def random_mixture(depth, chance=random.Random(0)):  # noqa: B008 - one for all calls
    def seconds(most):
        return round(chance.uniform(0.05, max(most, 0.05)), chance.choice([2, 3, 4]))

    if not depth:
        return chance.choice(everything[7:9])
    cut, other = random_mixture(depth - 1), random_mixture(chance.randrange(depth))
    snr, offset = chance.choice([None, -5, 20]), seconds(cut.duration)
    tracks = [lhotse.cut.MixTrack(cut), lhotse.cut.MixTrack(other, offset=offset, snr=snr)]
    return chance.choice(
        [
            lambda: cut.pad(cut.duration + seconds(0.5), direction=chance.choice(["left", "right", "both"])),
            lambda: cut.mix(other, offset, snr=snr),
            lambda: cut.append(other, snr=snr),
            lambda: lhotse.cut.MixedCut("nested", tracks),
        ]
    )()


drawn = []
while len(drawn) < 60:
    with suppress(AssertionError, AttributeError, ValueError):  # Lhotse cannot load all that it can describe.
        (cut := random_mixture(3).drop_supervisions()).load_features()
        cut.load_audio()
        drawn.append(cut.with_id(str(len(drawn))))
save("random", drawn)
save("random-feats", drawn, "feats")

for name, fields in {
    "shar": {"recording": "flac"},
    "shar-opus": {"recording": "opus"},
    "shar-lilcom": {"recording": "wav", "features": "lilcom"},
    "shar-numpy": {"features": "numpy"},
    "shar-later": {"recording": "flac"},
}.items():
    Path(name).mkdir()
    cuts = [*everything[:3], said(everything[0].truncate(offset=3, duration=2), "cut")]
    cuts = CutSet.from_cuts(cuts if "features" in fields else [cut.drop_features() for cut in cuts])
    cuts.to_shar(name, fields, shard_size=3, warn_unused_fields=False)
    if name == "shar-later":  # As `lhotse shar compute-features` adds them.
        with ArrayTarWriter(f"{name}/features.%06d.tar", shard_size=3) as writer:
            for cut, stored in zip(
                CutSet.from_shar(in_dir=name), [*everything[:3], everything[0]], strict=True
            ):
                writer.write(cut.id, cut.compute_features(fbank), lhotse.fastcopy(stored.features, start=0))
    save(name, CutSet.from_shar(in_dir=name), "audio" if name in ("shar", "shar-opus") else "feats", name)
