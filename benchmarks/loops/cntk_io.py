"""Sweeps through `cntk.io` or `stoker.cntk`, whichever `module` names. This file also runs on Python 3.6."""

import importlib

import numpy as np

STATES = 132  # CNTK makes truncated labels dense, so thousands of states would be all that is timed.


def sweep(source, size):
    counted, samples = source["features"], 0
    while True:
        minibatch = source.next_minibatch(size)
        if not minibatch:
            return {"work": samples}
        samples += minibatch[counted].num_samples


def speech(module, folder, size, threads=None, **options):
    io = importlib.import_module(module)
    features = io.StreamDefs(features=io.StreamDef(shape=40, context=(5, 5), scp=folder + "/feats.scp"))
    labels = io.StreamDefs(labels=io.StreamDef(shape=STATES, mlf=folder + "/labels.mlf"))
    parts = [io.HTKFeatureDeserializer(features), io.HTKMLFDeserializer(folder + "/states", labels)]
    return sweep(io.MinibatchSource(parts, max_sweeps=1, multithreaded_deserializer=threads, **options), size)


def native(folder, packer, size):
    import stoker

    features = stoker.read_htk(folder + "/feats.scp").transform(data=stoker.transforms.Context(5, 5))
    corpus = stoker.join(
        features=features, labels=stoker.read_mlf(folder + "/labels.mlf", folder + "/states")
    )
    reader = stoker.Reader(corpus, getattr(stoker, packer)(size))
    return {"work": sum(int(batch["features"].lengths.sum()) for batch in reader)}


def rows(count):
    from scipy.sparse import csr_matrix

    classes = csr_matrix((np.ones(count, "f4"), np.arange(count) % 10, np.arange(count + 1)), (count, 10))
    return {"features": np.ones((count, 64), "f4"), "labels": classes}


def user_deserializer(module, chunks, size):
    io, chunk = importlib.import_module(module), rows(5000)

    class Chunks(io.UserDeserializer):
        def stream_infos(self):
            return [
                io.StreamInformation("features", 0, "dense", np.float32, (64,)),
                io.StreamInformation("labels", 1, "sparse", np.float32, (10,)),
            ]

        def num_chunks(self):
            return chunks

        def get_chunk(self, chunk_id):
            return chunk

    return sweep(io.MinibatchSource(Chunks(), max_sweeps=1, randomization_window_in_chunks=8), size)
