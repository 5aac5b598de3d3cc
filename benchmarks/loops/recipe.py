"""Stoker's side of the recipe suite."""

import stoker as st
from stoker.transforms import AddNoise, Fbank, Mfcc, Reverb, SpecAugment, SpeedPerturb, WhisperMel


def count(source, packer):
    return {"work": sum(len(batch["audio"].lengths) for batch in st.Reader(source, packer))}


def augment(folder):
    speech, rooms, noises = (
        st.read_audio(f"{folder}/{name}.jsonl") for name in ("speech", "rooms", "noises")
    )
    steps = [
        SpeedPerturb(),
        Reverb(rooms),
        AddNoise(noises),
        Fbank(80, snip_edges=False),
        SpecAugment(value="mean"),
    ]
    return count(speech.transform(audio=steps), st.Buckets(max_seconds=200))


def whisper(folder):
    return count(
        st.read_parquet(f"{folder}/speech.parquet").transform(audio=WhisperMel(80)), st.Sequences(16)
    )


def mfcc(folder):
    return count(st.read_audio(f"{folder}/wav.jsonl").transform(audio=Mfcc()), st.Buckets(max_seconds=200))
