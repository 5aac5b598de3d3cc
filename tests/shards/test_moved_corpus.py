"""A corpus that moves between a disk and a server resumes, in the order that its checkpoint names."""

import itertools

import numpy as np
import pytest

import stoker as st
from tests.shards.tars import npy, tar


@pytest.mark.parametrize("starts_remote", [True, False])
def test_a_checkpoint_follows_its_shards(web, tmp_path, starts_remote):
    names = [f"{shard}.tar" for shard in range(8)]
    for shard, name in enumerate(names):
        arrays = {f"{shard}-{i}.npy": np.full((i % 7 + 1, 2), 100 * shard + i, "f4") for i in range(60)}
        (tmp_path / name).write_bytes(tar((key, npy(array)) for key, array in arrays.items()))

    def reader(remote):
        shards = st.read_webdataset([f"{web.url if remote else tmp_path}/{name}" for name in names])
        source = st.mix({"a": shards.map(lambda record: {"x": record["npy"]})}, epoch_records=400)
        return st.Reader(source, st.Sequences(10), rank=1, world_size=2)

    before, after = reader(starts_remote), reader(not starts_remote)
    batches, states = zip(*((batch["x"].data, before.state_dict()) for batch in before), strict=True)
    assert states[6]["order"] != after.state_dict()["order"]
    after.load_state_dict(states[6])
    rest = [batch["x"].data for batch in after]
    assert len(rest) == 13 and all(itertools.starmap(np.array_equal, zip(rest, batches[7:], strict=True)))
