"""Users keep checkpoints. Those of version 0.1.0 resume with the same batches left in their epoch."""

import json

import pytest

from tests.reader.released import CASES, RECORDED, SETTINGS, SOURCES, readers, rest_of

STORED = json.loads(RECORDED.read_text())


@pytest.mark.parametrize("name", SOURCES)
def test_the_rest_of_the_epoch_is_the_same(name, tmp_path):
    source = SOURCES[name](tmp_path)
    for case in (case for case in CASES if case[0] == name):
        stored = STORED[", ".join(case)]
        group = readers(source, *case[1:], SETTINGS[case[2]][1][-1], stored["state"])
        assert [group[0].state_dict()[key] for key in ("epoch", "steps")] == [1, stored["state"]["steps"]]
        if name == "quotas":  # The sample is drawn anew.
            assert all(rest_of(group)[0]), case
        else:
            assert rest_of(group) == stored["rest"], case
