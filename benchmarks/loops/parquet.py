"""One shuffled epoch of padded waveforms and transcripts, 16 to a batch on average."""

import io


def with_stoker(path):
    import stoker as st

    reader = st.Reader(st.read_parquet(path), st.Buckets(max_seconds=200), to="torch")
    return {"work": sum(int(batch["audio"].lengths.sum()) for batch in reader)}


def _collate(rows):
    import soundfile
    import torch

    waves = [
        torch.from_numpy(soundfile.read(io.BytesIO(row["audio"]["bytes"]), dtype="float32")[0])
        for row in rows
    ]
    padded = torch.nn.utils.rnn.pad_sequence(waves, batch_first=True)
    return padded, [*map(len, waves)], [row["text"] for row in rows]


def with_datasets(path):
    import datasets
    import torch

    rows = datasets.load_from_disk(path)
    loader = torch.utils.data.DataLoader(rows, 16, shuffle=True, num_workers=2, collate_fn=_collate)
    return {"work": sum(sum(lengths) for _, lengths, _ in loader)}
