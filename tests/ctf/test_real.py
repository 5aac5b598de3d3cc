"""CNTK's own files, read by stoker and by CNTK."""

import json
import subprocess

import numpy as np
import pytest

import stoker as st
from tests.ctf.plain import as_dense, dim_of

# For each stream, the samples of all sequences in file order.
CNTK_SCRIPT = """
import json, sys
import cntk as C, numpy as np
for path, streams, out in json.loads(sys.argv[1]):
    definitions = C.io.StreamDefs(**{name: C.io.StreamDef(name, *rest) for name, rest in streams.items()})
    kind = C.io.CBFDeserializer if path.endswith(".bin") else C.io.CTFDeserializer
    source = C.io.MinibatchSource(kind(path, definitions), randomize=False, max_sweeps=1)
    minibatch, arrays = source.next_minibatch(10**7), {}
    for name, (dim, sparse) in streams.items():
        variable = C.sequence.input_variable(dim, is_sparse=sparse)
        sequences = minibatch[source[name]].as_sequences(variable)
        arrays[name] = np.concatenate([s.toarray() if sparse else s for s in sequences])
        arrays[name + " lengths"] = [s.shape[0] for s in sequences]
    np.savez(out, **arrays)
"""
FILES = [
    "cntk/ctf/50x20_jagged_sequences_sparse.txt",
    "cntk/ctf/5x10_jagged.txt",
    "cntk/ctf/Simple_dense.txt",
    "cntk/ctf/atis.test.ctf",
    "cntk/ctf/ref_data_with_escape_sequences.txt",
    "cntk/cbf/10x10_dense.bin",
    "cntk/cbf/50x20_jagged_sequences_sparse.bin",
    "cntk-examples/ctf/10x1_MI_dense.txt",
    "cntk-examples/ctf/20x10_MI_jagged_samples_sparse.txt",
    "cntk-examples/ctf/50x20_jagged_sequences_dense.txt",
    "cntk-examples/ctf/MNIST_dense.txt",
    "cntk-examples/ctf/Train.ctf",
    "cntk-examples/cbf/Simple_dense.bin",
]


@pytest.fixture(scope="module")
def both(shared, cntk_python, tmp_path_factory):
    folder, sources, jobs = tmp_path_factory.mktemp("cntk"), {}, []
    for number, file in enumerate(FILES):
        path, out = shared / "data" / file, folder / f"{number}.npz"
        source = (st.read_cbf if file.endswith(".bin") else st.read_ctf)(path)
        streams = {name: (dim_of(stream), stream.kind != "dense") for name, stream in source.streams.items()}
        jobs.append((str(path), streams, str(out)))
        sources[file] = source, out
    subprocess.run([cntk_python, "-c", CNTK_SCRIPT, json.dumps(jobs)], check=True, capture_output=True)
    return sources


@pytest.mark.parametrize("file", FILES)
def test_the_same_values_as_cntk(both, file):
    source, out = both[file]
    records = list(source)
    with np.load(out) as theirs:
        for name, stream in source.streams.items():
            ours = [as_dense(record[name], stream) for record in records]
            assert list(map(len, ours)) == theirs[f"{name} lengths"].tolist()
            # CNTK's arithmetic tips a few numbers that lie halfway between two float32 the other way.
            np.testing.assert_array_max_ulp(np.concatenate(ours), theirs[name], 1)
            assert (np.concatenate(ours) != theirs[name]).sum() <= 2


def test_the_file_of_doubles_that_cntk_s_python_cannot_read(shared):
    source = st.read_cbf(shared / "data/cntk/cbf/10x10_sparse.bin")
    matrices = [record["features"] for record in source]
    assert [(matrix.shape, matrix.dtype) for matrix in matrices] == [((10, 100), np.float32)] * 10
