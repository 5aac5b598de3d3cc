"""Checkpoints of version 0.1.0 lead to the minibatches that followed them in that version."""

import json

import pytest

from tests.cntk.released import MODES, PARTITIONS, RECORDED, following


@pytest.mark.parametrize("mode", MODES)
def test_a_released_checkpoint_resumes(mode, tmp_path):
    open_source, size, steps = MODES[mode]
    cases = [case for name, *case in json.loads(RECORDED.read_text()) if name == mode]
    assert len(cases) == len(steps) * len(PARTITIONS)
    source = open_source(tmp_path)
    for partition, state, expected in cases:
        source.restore_from_checkpoint(state)
        assert following(source, size, partition) == expected
