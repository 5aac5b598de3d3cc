"""The peers of `stoker convert` that are libraries, as programs: python convert.py NAME ARGUMENT...

This file also runs on Python 3.6.
"""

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


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
