"""Stoker's side of the audio suite."""

from pathlib import Path

import stoker as st


def opened(folder):
    return st.read_lhotse(f"{folder}/cuts.jsonl" if Path(folder, "cuts.jsonl").exists() else f"{folder}/shar")


def batches(folder, step=None, **_):
    source = opened(folder)
    if step == "fbank":
        source = source.transform(audio=st.transforms.Fbank(80, snip_edges=False))
    return {"work": sum(len(batch.ids) for batch in st.Reader(source, st.Buckets(max_seconds=200)))}


def first_open(folder):
    return {"work": len(st.read_audio(f"{folder}/manifest.jsonl"))}
