"""Small corpora, written by Hugging Face datasets or by pyarrow alone."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

import stoker as st


def sound(number, rate=8000, channels=()):
    samples = np.random.default_rng(number).integers(-9999, 9999, (2000 + 7 * number, *channels), np.int16)
    soundfile.write(file := io.BytesIO(), samples, rate, format="wav" if number % 3 == 2 else "flac")
    return file.getvalue(), samples / np.float32(32768)


def write_speech(path, numbers, **options):
    """Write audio and text, and return each id's record."""
    audio = [{"bytes": sound(i)[0], "path": f"/elsewhere/{i}.flac"} for i in numbers]
    table = pa.table({"id": [f"u{i}" for i in numbers], "audio": audio, "text": [f"é {i}" for i in numbers]})
    pq.write_table(table, path, **{"row_group_size": 5, **options})
    return {f"u{i}": {"audio": sound(i)[1], "text": f"é {i}"} for i in numbers}


def batched(source, packer=None, **options):
    """Return (id, record) for each record of one epoch."""
    found = []
    for batch in st.Reader(source, packer or st.Sequences(4), **options):
        for i, key in enumerate(batch.ids):
            record = {}
            for name, stream in source.streams.items():
                data, lengths = batch[name]
                record[name] = data[i][: lengths[i]].copy() if stream.timed else data[i]
            found.append((key, record))
    return found


def assert_holds(found, truth):
    assert sorted(key for key, _ in found) == sorted(truth)
    np.testing.assert_equal(dict(found), truth)
