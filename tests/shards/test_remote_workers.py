"""A rank's worker processes fetch each remote window once between them."""

import sys

import numpy as np
import pytest

import stoker as st
from stoker.io.index import saving_indexes
from tests.shards.tars import npy, tar

pytestmark = [pytest.mark.processes, pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_share_their_windows(web, method):
    for shard in range(8):
        records = range(shard * 100, shard * 100 + 100)
        members = [(f"{i}.npy", npy(np.full((100, 80), i, "f4"))) for i in records]
        (web.folder / f"{shard}.tar").write_bytes(tar(members))
    with saving_indexes():
        len(st.read_webdataset(f"{web.folder}/*.tar"))
    source = st.read_webdataset(web.url + "/{0..7}.tar")
    reader = st.Reader(source, st.Sequences(8), window_frames=20_000)
    expected = [list(batch.ids) for batch in reader.steps(200)]
    alone = len(web.requests)
    web.requests.clear()

    reader.set_epoch(0)
    batches = list(reader.dataloader(2, multiprocessing_context=method).steps(200))
    assert [list(batch.ids) for batch in batches] == expected
    assert all((b["npy"].data == np.array(list(b.ids), "f4")[:, None, None]).all() for b in batches)
    assert len(web.requests) <= 1.2 * alone < 1600 / 8
