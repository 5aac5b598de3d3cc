"""Users keep checkpoints. Those of version 0.1.0 resume with the same batches left in their epoch."""

import json
import wave

import pytest

import stoker as st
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


def test_the_epoch_starts_again_if_records_without_text_are_now_left_out(tmp_path, caplog):
    plan = {"packer": "Sequences(size=4)", "shuffle": True, "seed": 0, "window_frames": None}
    plan |= {"remainder": "split", "records": 12, "ids": "a3b65eca8a268754"}
    plan |= {"lengths": "7f7e5e96cf5ea378", "layout": "dc937b59892604f5"}
    state = {"version": 1, "epoch": 3, "steps": [[1, 1]], "seen": "", "plan": plan}
    lines = [
        {"audio_filepath": f"{i}.wav", "duration": 0.1} | ({"text": "a"} if i else {}) for i in range(12)
    ]
    for line in lines:
        with wave.open(str(tmp_path / line["audio_filepath"]), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(bytes(1600))
    (tmp_path / "gap.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    source = st.read_audio(tmp_path / "gap.jsonl")

    reader = st.Reader(source, st.Sequences(4))
    reader.load_state_dict(state)
    assert reader.epoch == 3 and "epoch 3 starts again" in caplog.text
    assert sorted(int(key) for batch in reader for key in batch.ids) == list(range(1, 12))
    with pytest.raises(st.StokerError, match="seed=0"):
        st.Reader(source, st.Sequences(4), seed=1).load_state_dict(state)
    with pytest.raises(st.StokerError, match="records=12"):
        st.Reader(source.filter(ids=["1", "2"]), st.Sequences(4)).load_state_dict(state)
