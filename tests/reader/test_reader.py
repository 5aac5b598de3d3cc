"""Epochs, refusals, errors and threads."""

import gc
import itertools
import json
import os
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import stoker as st
from tests.reader.corpora import Counting, bits, corpus, everything, seen, stream

LENGTHS = [3, 9, 4, 7, 1, 8, 2, 6, 5, 10, 3, 4]


def our_threads():
    return [
        thread for thread in threading.enumerate() if thread.name.startswith(("stoker-fill", "stoker-stream"))
    ]


def test_an_epoch_starts_with_its_first_batch():
    reader = st.Reader(corpus(LENGTHS), st.Sequences(4))
    iter(reader), iter(reader)
    assert [reader.epoch for _ in reader] == [0, 0, 0]
    assert reader.epoch == 1
    next(iter(reader))
    assert (reader.epoch, reader.state_dict()["steps"]) == (1, [[1, 1]])
    assert [reader.epoch for _ in reader] == [2, 2, 2]


def test_set_epoch_repeats_an_epoch():
    reader = st.Reader(corpus(LENGTHS), st.Sequences(4))
    epochs = [bits(reader) for _ in range(3)]
    reader.set_epoch(1)
    next(iter(reader))
    reader.set_epoch(1)
    assert bits(reader) == epochs[1]


def test_a_pass_that_was_overtaken_stops():
    reader = st.Reader(corpus(LENGTHS), st.Sequences(2))
    old = iter(reader)
    next(old), next(iter(reader))
    with pytest.raises(RuntimeError, match="iterated anew"):
        next(old)


def test_neighbouring_seeds_share_no_order():
    def order(seed, epoch):
        reader = st.Reader(corpus(LENGTHS), st.Sequences(12), seed=seed)
        reader.set_epoch(epoch)
        return tuple(reader[0].ids)

    assert len({order(seed, epoch) for seed in range(3) for epoch in range(3)}) == 9


STORED = json.loads((Path(__file__).parent / "checkpoints.json").read_text())


@pytest.mark.parametrize("case", STORED, ids=lambda case: case["state"]["plan"]["packer"])
def test_stored_checkpoints_resume_with_the_same_batches(case):
    """Users keep checkpoints. If this fails, the order has changed, and needs a new checkpoint version."""
    plan = case["state"]["plan"]
    source = (stream if plan["records"] == "streamed" else corpus)(LENGTHS * 3)
    packer = eval(
        plan["packer"], {name: getattr(st, name) for name in ("Sequences", "Buckets", "Frames", "Truncated")}
    )
    reader = st.Reader(source, packer, seed=5, window_frames=plan["window_frames"], rank=1, world_size=2)
    reader.load_state_dict(case["state"])
    assert [batch["y"].data.reshape(len(batch.ids), -1)[:, 0].tolist() for batch in reader] == case["rest"]


@pytest.mark.parametrize(
    ("source", "packer", "options", "reason"),
    [
        (lambda: corpus(LENGTHS[:-1]), st.Sequences(4), {}, "records=12, but now records=11"),
        (lambda: corpus(LENGTHS[::-1]), st.Sequences(4), {}, "lengths of records have changed"),
        (lambda: st.from_arrays(x=[np.ones(n) for n in LENGTHS]), st.Sequences(4), {}, "ids or their order"),
        (lambda: corpus(LENGTHS), st.Sequences(5), {}, r"size=4.*size=5"),
        (lambda: corpus(LENGTHS), st.Sequences(4), {"seed": 1}, "seed=0, but now seed=1"),
    ],
)
def test_a_checkpoint_of_something_else_is_refused_with_the_reason(source, packer, options, reason):
    state = st.Reader(corpus(LENGTHS), st.Sequences(4)).state_dict()
    with pytest.raises(st.StokerError, match=reason):
        st.Reader(source(), packer, **options).load_state_dict(state)


def test_a_changed_stream_is_refused_at_replay():
    reader = st.Reader(stream(LENGTHS), st.Sequences(4))
    next(iter(reader))
    other = st.Reader(stream(LENGTHS[::-1]), st.Sequences(4))
    other.load_state_dict(reader.state_dict())
    with pytest.raises(st.StokerError, match="source's ids or lengths differ"):
        next(iter(other))


@pytest.mark.parametrize("state", [{}, {"version": 1}, None, {"version": 99}])
def test_what_is_no_checkpoint_is_refused(state):
    with pytest.raises(st.StokerError, match=r"not a state|version 99"):
        st.Reader(corpus(LENGTHS), st.Sequences(4)).load_state_dict(state)


@pytest.mark.parametrize(
    "damage", [{"epoch": float("inf")}, {"steps": [[2**32, 1]]}, {"steps": [[1, 2**70]]}]
)
def test_a_checkpoint_with_absurd_counts_is_refused(damage):
    reader = st.Reader(corpus(LENGTHS), st.Sequences(4))
    with pytest.raises(st.StokerError, match="not a state"):
        reader.load_state_dict(reader.state_dict() | damage)


def test_truncated_says_why_it_refuses_another_world_size():
    packer = st.Truncated(slots=2, length=3)
    reader = st.Reader(corpus(LENGTHS), packer, rank=0, world_size=2)
    next(iter(reader))
    with pytest.raises(st.StokerError, match=r"world size 2.*middle of a record"):
        st.Reader(corpus(LENGTHS), packer).load_state_dict(reader.state_dict())


@pytest.mark.parametrize("make", [corpus, stream])
def test_batches_of_one_cannot_be_split(make):
    with pytest.raises(st.StokerError, match=r'remainder="drop".*remainder="uneven"'):
        st.Reader(make(LENGTHS), st.Sequences(1), rank=0, world_size=5)


def test_a_record_above_the_cap_is_named_at_construction():
    with pytest.raises(st.StokerError, match=r"'u9' has 10 frames.*filter\(max_frames=9\)"):
        st.Reader(corpus(LENGTHS), st.Buckets(max_frames=9))
    with pytest.raises(st.StokerError, match="'u1' has 9 frames"):
        st.Reader(corpus(LENGTHS), st.Buckets(max_frames=11, pad_to_multiple=4))


@pytest.mark.parametrize("packer", [st.Frames(4), st.Truncated(slots=1, length=2)])
def test_unequal_streams_are_named_at_construction(packer):
    source = st.from_arrays(x=[np.ones(3), np.ones(4)], y=[np.ones(3), np.ones(5)], ids=["a", "b"])
    with pytest.raises(st.StokerError, match=r"'b'.*'x' has 4 frames, but 'y' has 5"):
        st.Reader(source, packer)
    reader = st.Reader(source, packer, on_error="skip")
    assert {key for batch in reader for key in batch.ids} == {"a"}
    assert reader.stats.left_out == {"bad": 1}


def test_a_bad_record_fails_its_own_batch_and_no_earlier_one():
    reader, taken = st.Reader(Counting([2] * 200, bad=[150]), st.Sequences(1), shuffle=False, threads=3), []
    with pytest.raises(st.FormatError, match=r"corpus.bin, byte 150, key 'u150': it is damaged"):
        taken.extend(reader)
    assert len(taken) == 150 and reader.state_dict()["steps"] == [[1, 150]]
    assert not our_threads()


def test_too_many_bad_records_stop_the_reader():
    with pytest.raises(st.FormatError, match="3 bad records, above max_errors=2"):
        list(st.Reader(Counting(LENGTHS, bad=[2, 5, 7]), st.Sequences(2), on_error="skip", max_errors=2))


def test_a_functions_error_reaches_the_loop_and_is_never_skipped():
    def failing(x, rng):
        return x if len(x) != 7 else 1 / 0

    with pytest.raises(ZeroDivisionError) as caught:
        list(st.Reader(corpus(LENGTHS).transform(x=failing), st.Sequences(4), on_error="skip"))
    assert caught.value.__notes__ == ["while reading stream 'x' of record 'u3'"]
    assert caught.traceback[-1].name == "failing"


@pytest.mark.parametrize("make", [corpus, stream])
def test_a_dropped_iterator_leaves_nothing_running(make):
    batches = iter(st.Reader(make(LENGTHS * 50), st.Sequences(2), threads=3, window_frames=50))
    next(batches)
    assert our_threads()
    del batches
    gc.collect()
    assert not our_threads()


def test_ctrl_c_leaves_nothing_running(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def slow(x, rng):
        time.sleep(0.02)
        return x

    reader = st.Reader(corpus(LENGTHS * 100).transform(x=slow), st.Sequences(2), threads=2)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        list(reader)
    assert not our_threads() and reader.stats.batches < 600


def test_an_endless_stream_is_read_through_a_bounded_buffer():
    numbers = itertools.count()
    reader = st.Reader(
        st.from_iterable({"x": np.full(10, n)} for n in numbers), st.Sequences(8), window_frames=1000
    )
    assert len(list(itertools.islice(reader, 20))) == 20
    assert next(numbers) < 2000
    with pytest.raises(TypeError, match="no length"):
        len(reader)


def test_a_generator_serves_one_epoch_and_says_so():
    source = st.from_iterable({"x": np.ones(n)} for n in LENGTHS)
    assert list(source.streams) == ["x"]
    reader = st.Reader(source, st.Sequences(5))
    assert [len(batch.ids) for batch in reader] == [5, 5, 2]
    with pytest.raises(st.StokerError, match="only once"):
        list(reader)


def test_ranks_come_from_the_launcher_at_first_use(monkeypatch):
    readers = [st.Reader(corpus(LENGTHS), st.Sequences(2)) for _ in range(2)]
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="rank in it is unknown"):
        list(readers[0])
    batches = []
    for rank, reader in enumerate(readers):
        monkeypatch.setenv("RANK", str(rank))
        batches += reader
    assert seen(batches) == everything(LENGTHS)
    assert len(st.Reader(corpus(LENGTHS), st.Sequences(2), world_size=1)) == 6


def test_stats():
    reader = st.Reader(corpus(LENGTHS).filter(min_frames=3), st.Sequences(5), shuffle=False)
    for _ in reader:
        time.sleep(0.05)
    stats = reader.stats
    assert (stats.batches, stats.records, stats.frames, stats.padded_frames) == (2, 10, 59, 95)
    assert stats.left_out == {"filtered": 2} and "37.9% padding" in str(stats)
    assert 0 < stats.waited_seconds <= stats.seconds - 0.05


def test_padding_values():
    batch = st.Reader(corpus([1, 2]), st.Sequences(2), shuffle=False, pad_values={"x": -np.inf, "y": 7})[0]
    assert batch["x"].data[0, 1].tolist() == [-np.inf] * 2 and batch["y"].data[0].tolist() == [0, 7]
    for wrong in ({"z": 0}, {"y": 0.5}, {"s": 1}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            st.Reader(corpus([1, 2]), st.Sequences(2), pad_values=wrong)


@pytest.mark.parametrize(
    "packer", [st.Sequences(2), st.Buckets(max_frames=8), st.Frames(2), st.Truncated(2, 2)]
)
def test_empty_records_and_sources(packer):
    assert seen(st.Reader(corpus([0, 3, 0]), packer)) == everything([0, 3])
    with pytest.raises(st.StokerError, match="no records"):
        st.Reader(corpus([3]).filter(min_frames=9), packer)


def test_to_torch_shares_memory_and_keeps_sparse_sparse():
    import torch

    plain, tensors = (st.Reader(corpus(LENGTHS), st.Truncated(3, 4), to=to)[1] for to in ("numpy", "torch"))
    assert tensors["y"].data.dtype == tensors["x"].lengths.dtype == torch.int64
    assert np.array_equal(tensors["x"].data, plain["x"].data) and np.array_equal(tensors.resets, plain.resets)
    assert not tensors["x"].data.untyped_storage().resizable()  # It is NumPy's.
    assert tensors["s"].data.layout == torch.sparse_csr
    assert np.array_equal(tensors["s"].data.to_dense(), plain["s"].data.toarray())
    on_device = next(iter(st.Reader(corpus(LENGTHS), st.Sequences(3), to="torch", device="meta")))
    assert on_device["x"].data.is_meta and len(on_device.ids) == 3


def test_to_jax():
    import jax

    plain, arrays = (list(st.Reader(corpus(LENGTHS), st.Sequences(4), to=to)) for to in ("numpy", "jax"))
    for a, b in zip(plain, arrays, strict=True):
        assert isinstance(b["x"].data, jax.Array) and np.array_equal(a["y"].data, b["y"].data)
        assert np.array_equal(a["s"].data.toarray(), b["s"].data.todense())


def test_to_cuda():
    import torch

    if not torch.cuda.is_available():
        with pytest.raises(ValueError, match="no CUDA device"):
            st.Reader(corpus(LENGTHS), st.Sequences(3), to="torch", device="cuda")
        return
    moved = st.Reader(corpus(LENGTHS), st.Sequences(3), to="torch", device="cuda")
    for a, b in zip(st.Reader(corpus(LENGTHS), st.Sequences(3)), moved, strict=True):
        assert b["x"].data.is_cuda and np.array_equal(a["x"].data, b["x"].data.cpu())


def two_ranks(**options):
    return [
        st.Reader(corpus(LENGTHS), st.Sequences(2), rank=rank, world_size=2, **options) for rank in (0, 1)
    ]


@pytest.mark.parametrize("looks", [1, 3])
def test_looks_on_one_rank_leave_no_trace(looks):
    (ours, _), (plain, _) = two_ranks(), two_ranks()
    for _ in range(3):
        for _ in range(looks):
            next(iter(ours))
        assert bits(ours) == bits(plain) and ours.state_dict() == plain.state_dict()


def test_a_look_costs_nothing_of_an_epoch_that_is_resumed():
    whole, resumed = (st.Reader(corpus(LENGTHS), st.Sequences(2)) for _ in range(2))
    due, state = bits(resumed), [whole.state_dict() for _ in whole][1]
    for between in (lambda: None, lambda: resumed.set_epoch(0)):
        resumed.load_state_dict(state)
        next(iter(resumed)), between()
        assert bits(resumed) == due[2:]


def test_a_program_that_only_takes_first_batches_gets_new_ones():
    reader, _ = two_ranks()
    for _ in range(30):
        next(iter(reader))
    assert reader.epoch > 20


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [corpus, stream])
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_steps_run_through_epochs_and_resume_anywhere(make, workers):
    def new():
        return st.Reader(make(LENGTHS), st.Sequences(max_frames=20), seed=3, rank=1, world_size=2)

    plain, reader = new(), new()
    due = [batch for _ in range(4) for batch in bits(plain)][:-1]
    states, batches = [], []
    for batch in reader.dataloader(workers).steps(len(due)):
        states.append(reader.state_dict())
        batches.append(batch)
    assert bits(batches) == due and (reader.step, reader.epoch) == (len(due), 3)
    assert list(reader.steps(3)) == [] and len(list(reader)) == 1
    for done, state in enumerate(states, 1):
        (resumed := new()).load_state_dict(state)
        assert bits(resumed.steps(min(done + 1, len(due)))) + bits(resumed.steps(len(due))) == due[done:]


def test_the_step_is_worked_out_after_a_jump():
    plain, jumped = (st.Reader(corpus(LENGTHS), st.Sequences(max_frames=20), seed=3) for _ in range(2))
    steps = sum(len(list(plain)) for _ in range(3))
    jumped.set_epoch(3)
    assert jumped.step == plain.step == steps and bits(jumped.steps(steps + 2)) == bits(plain)[:2]


def test_steps_fill_the_next_epoch_before_this_one_ends():
    reader = st.Reader(source := Counting(LENGTHS), st.Sequences(4), threads=1)
    source.reads.clear()
    batches = reader.steps(99)
    assert len(list(itertools.islice(batches, len(reader)))) and reader.epoch == 0
    deadline = time.monotonic() + 20
    while len(source.reads) <= len(LENGTHS) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(source.reads) > len(LENGTHS)


def test_jax_refuses_integers_that_it_would_wrap():
    def read(value):
        [batch] = st.Reader(st.from_arrays(x=[np.array([value])]), st.Sequences(1), to="jax")
        return int(batch["x"].data[0, 0])

    assert read(-(2**31)) == -(2**31)
    with pytest.raises(st.StokerError, match="jax_enable_x64"):
        read(2**31)


def test_filling_threads_never_touch_cuda(monkeypatch):
    import torch

    threads, stream = set(), mock.MagicMock()

    def noting(result=None):
        return lambda *given, **_: threads.add(threading.current_thread()) or result or given[0]

    for name, result in {
        "device_count": 1,
        "current_device": 1,
        "Stream": stream,
        "current_stream": stream,
        "stream": stream,
    }.items():
        monkeypatch.setattr(torch.cuda, name, noting(result))
    for name in "pin_memory", "to", "record_stream":
        monkeypatch.setattr(torch.Tensor, name, noting())
    reader = st.Reader(st.from_arrays(x=np.arange(8)), st.Sequences(2), to="torch", device="cuda", threads=2)
    assert len(list(reader)) == stream.wait_stream.call_count == 4 and threads == {threading.current_thread()}
