"""Stoker's side of the audio suite."""

import stoker as st

STEPS = {
    None: [],
    "resample": [st.transforms.Resample(8000)],
    "fbank": [st.transforms.Fbank(80, snip_edges=False)],
}


def batches(folder, step):
    source = st.read_audio(f"{folder}/cuts.jsonl").transform(audio=STEPS[step])
    reader = st.Reader(source, st.Buckets(max_seconds=200))
    return {"work": sum(len(batch["audio"].lengths) for batch in reader)}
