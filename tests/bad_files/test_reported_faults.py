"""Faults known from other readers that belong to no one format. The rest are tested with their formats."""

from pathlib import Path

import numpy as np
import pytest

import stoker as st
from tests.bad_files import samples


def test_an_scp_is_complete_as_soon_as_its_writer_returns():
    st.convert(st.from_arrays(x=[np.full((2, 2), i, np.float32) for i in range(999)]), "ark,scp:a.ark,a.scp")
    assert [record["data"][0, 0] for record in st.read_kaldi("a.scp")] == list(range(999))
    examples = list(st.egs.read(f"ark:{samples.EGS / 'plain'}"))
    st.egs.write("ark,scp:b.ark,b.scp", examples)
    assert [example.key for example in st.egs.read("scp:b.scp")] == [example.key for example in examples]
    assert sorted(path.name for path in Path().iterdir()) == ["a.ark", "a.scp", "b.ark", "b.scp"]


@pytest.mark.processes
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_no_random_number_repeats_across_workers_ranks_or_epochs():
    source = st.from_arrays(x=[np.zeros(2)] * 12).transform(x=lambda x, rng: rng.random(2))
    drawn = []
    for rank in range(2):
        loader = st.Reader(source, st.Sequences(1), rank=rank, world_size=2).dataloader(
            2, multiprocessing_context="fork"
        )
        drawn += [batch["x"].data for _ in range(2) for batch in loader]
    assert len(np.unique(drawn)) == 2 * 12 * 2
