"""The peers of `stoker convert` that are libraries, as programs: python convert.py NAME ARGUMENT...

This file also runs on Python 3.6.
"""

import json
import os
import sys


def read_digits(path, threads):
    """Only read MNIST-like rows, once and in order."""
    from cntk import io

    streams = io.StreamDefs(pixels=io.StreamDef("pixels", 784), labels=io.StreamDef("labels", 10))
    source = io.MinibatchSource(
        io.CTFDeserializer(path, streams),
        randomize=False,
        max_sweeps=1,
        multithreaded_deserializer=threads == "threads",
    )
    while source.next_minibatch(4096):
        pass


def write_shards(archive, pattern):
    import kaldiio
    import webdataset

    with webdataset.ShardWriter(pattern, maxcount=10**9, maxsize=10**12, verbose=0) as shards:
        for key, matrix in kaldiio.load_ark(archive):
            shards.write({"__key__": key, "data.npy": matrix})


def write_shar(manifest, folder, parts):
    from lhotse import CutSet

    cuts = CutSet.from_file(manifest).to_eager()
    os.mkdir(folder)
    cuts.to_shar(folder, {"recording": "original"}, shard_size=len(cuts) // int(parts))


def write_parquet(manifest, folder, parts):
    """Put the audio's bytes into shards, as `push_to_hub` does."""
    import datasets
    from datasets.table import embed_table_storage

    with open(manifest) as lines:
        cuts = [json.loads(line) for line in lines]
    columns = {
        "id": [cut["id"] for cut in cuts],
        "audio": [cut["recording"]["sources"][0]["source"] for cut in cuts],
        "text": [cut["supervisions"][0]["text"] for cut in cuts],
    }
    corpus = datasets.Dataset.from_dict(columns).cast_column("audio", datasets.Audio(decode=False))
    for part in range(int(parts)):
        shard = corpus.shard(int(parts), part).with_format("arrow")
        shard.map(embed_table_storage, batched=True, keep_in_memory=True).to_parquet(
            f"{folder}/{part}.parquet"
        )


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
