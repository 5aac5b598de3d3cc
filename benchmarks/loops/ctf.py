"""One shuffled sweep over a CTF or CBF file.

`streams` maps each field to its dimension and whether it is sparse.
`minibatches` serves both `cntk.io` and `stoker.cntk`, so this file also runs on Python 3.6.
"""

import importlib


def minibatches(module, path, streams, size, threads=None):
    io = importlib.import_module(module)
    definitions = io.StreamDefs(
        **{name: io.StreamDef(name, dim, sparse) for name, (dim, sparse) in streams.items()}
    )
    kind = io.CBFDeserializer if path.endswith(".cbf") else io.CTFDeserializer
    source = io.MinibatchSource(kind(path, definitions), max_sweeps=1, multithreaded_deserializer=threads)
    counted, samples = source[next(iter(streams))], 0
    while True:
        minibatch = source.next_minibatch(size)
        if not minibatch:
            return {"work": samples}
        samples += minibatch[counted].num_samples
