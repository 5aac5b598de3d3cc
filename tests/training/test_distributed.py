"""The distributed example under DDP, killed in the middle of an epoch."""

import json
import signal
from collections import Counter

import pytest

import stoker as st
from tests.training import killed
from tests.training.killed import HELD_OUT, LENGTHS, PACKERS, SAVE_EVERY
from tests.training.launching import ranks, torchrun

pytestmark = pytest.mark.processes

KILL_AT, SAVED = 2 * SAVE_EVERY + 3, 2 * SAVE_EVERY


def notes(folder, name):
    return [[*map(json.loads, path.read_text().splitlines())] for path in sorted(folder.glob(f"{name}.*"))]


def counted(*by_rank):
    return Counter(tuple(frame) for batches in by_rank for batch in batches for frame in batch)


def every_frame(records):
    return Counter((record, frame) for record in records for frame in range(LENGTHS[record]))


def assert_each_frame_once(folder, world_size):
    """The steps after the last checkpoint were lost with the model, so they do not count."""
    before, after = notes(folder, "killed"), notes(folder, "resumed")
    assert len(before) == 3 and all(len(batches) > SAVED for batches in before)
    assert len(after) == world_size and len({len(batches) for batches in after}) == 1
    assert counted(*(batches[:SAVED] for batches in before), *after) == every_frame(range(150))
    evaluated = notes(folder, "held-out")
    assert counted(*evaluated) == every_frame(HELD_OUT) and len({len(batches) for batches in evaluated}) == 2


def test_buckets_under_torchrun_resume_on_fewer_processes(tmp_path):
    status, output = torchrun(3, "-m", killed.__name__, tmp_path, "Buckets", KILL_AT)
    assert status != 0 and "SIGKILL" in output, output
    status, output = torchrun(2, "-m", killed.__name__, tmp_path, "Buckets", 0)
    assert status == 0 and "epoch 0: held-out loss" in output, output
    assert_each_frame_once(tmp_path, 2)


def test_frames_resume_on_fewer_processes(tmp_path):
    assert ranks(3, killed.main, tmp_path, "Frames", KILL_AT)[1] == -signal.SIGKILL
    assert ranks(2, killed.main, tmp_path, "Frames", 0) == [0, 0]
    assert_each_frame_once(tmp_path, 2)


def test_truncated_resumes_exactly_and_only_on_the_same_processes(tmp_path):
    import torch

    def reader(rank, world_size):
        return st.Reader(killed.training_set(), PACKERS["Truncated"], rank=rank, world_size=world_size)

    assert ranks(3, killed.main, tmp_path, "Truncated", KILL_AT)[1] == -signal.SIGKILL
    with pytest.raises(st.StokerError, match="each slot is in the middle of a record"):
        reader(0, 2).load_state_dict(torch.load(tmp_path / "checkpoint.pt")["reader"])
    assert ranks(3, killed.main, tmp_path, "Truncated", 0) == [0, 0, 0]
    assert_each_frame_once(tmp_path, 3)
    for rank, batches in enumerate(notes(tmp_path, "resumed")):
        assert batches == [killed.frames_in(batch) for batch in reader(rank, 3)][SAVED:]
