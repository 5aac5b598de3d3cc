"""How long a training loop waits for batches of FLAC waveforms, over several epochs with steps of fixed length."""

from functools import partial

import numpy as np

from benchmarks.harness import PEER_PYTHON, Call, Job, once
from benchmarks.suites.shards import flac
from tests.shards.tars import tar

SHARDS = 4


def write(records, folder):
    import pyarrow
    import pyarrow.parquet

    rng = np.random.default_rng(0)
    files = {f"u{i}.flac": flac(rng) for i in range(records)}
    for name, data in files.items():
        (folder / name).write_bytes(data)
    for shard in range(SHARDS):
        members = list(files.items())[shard::SHARDS]
        (folder / f"{shard}.tar").write_bytes(tar(members))
        table = pyarrow.table({"audio": [{"bytes": data, "path": name} for name, data in members]})
        pyarrow.parquet.write_table(table, folder / f"{shard}.parquet", row_group_size=32)


def jobs(work):
    def prepare():
        once(work / "corpus", partial(write, 384))
        once(work / "small", partial(write, 64))

    def call(function, *python, **options):
        arguments = {"folder": work / "corpus", "epochs": 4}, {"folder": work / "small", "epochs": 1}
        return Call("waiting.py", function, *({**each, **options} for each in arguments), *python)

    for form, peer in {"files": "Lhotse", "shards": "WebDataset", "Parquet": "datasets"}.items():
        peers = {peer: call(f"with_{peer.lower()}", PEER_PYTHON)}
        yield Job(
            form.lower(),
            f"FLAC {form}, 96 steps of 30 ms in 4 epochs",
            call("with_stoker", form=form),
            peers,
            prepare=prepare,
        )
