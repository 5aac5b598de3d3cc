"""Order, packing, partitions and checkpoints, against plain loops that take one sequence at a time."""

import gc
import itertools
import json
import multiprocessing
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker import StokerError
from stoker import cntk as io
from tests.cntk.making import STATES, Chunks, drain, rows, samples_of, sequences, speech, stream, text, values

SIZES = st.lists(st.integers(1, 9), min_size=1, max_size=12)
WORKERS = st.integers(1, 3).flatmap(lambda n: st.tuples(st.just(n), st.integers(0, n - 1)))


class PlainTimeline:
    def __init__(self, items, limit, workers, rank):
        self.items, self.limit, self.workers, self.rank = items, limit, workers, rank
        self.total, self.position, self.index = sum(map(len, items)), 0, 0

    def take(self, share):
        taken, sweep = [], self.position // self.total
        while self.position < self.limit and sum(map(len, taken)) < share:
            item = self.items[self.index % len(self.items)]
            if self.index % self.workers == self.rank:
                if taken and sum(map(len, taken)) + len(item) > share:
                    break
                taken.append(item)
            self.position, self.index = self.position + len(item), self.index + 1
        return taken, self.position // self.total > sweep


def share_of(total, workers, rank):
    return len(range(rank, total, workers))


@given(
    SIZES, st.integers(1, 120), st.lists(st.integers(1, 30), min_size=1, max_size=3), WORKERS, st.booleans()
)
def test_minibatches_are_those_of_a_plain_loop(tmp_path_factory, sizes, limit, asked, workers, frame_mode):
    parts = speech(tmp_path_factory.mktemp("corpus"), sizes)
    source = io.MinibatchSource(parts, max_samples=limit, randomize=False, frame_mode=frame_mode)
    items = [[v] for row in samples_of(sizes) for v in row] if frame_mode else samples_of(sizes)
    plain = PlainTimeline(items, limit, *workers)
    for size in itertools.cycle(asked):
        expected, ends_sweep = plain.take(max(share_of(size, *workers), 1))
        minibatch = source.next_minibatch(size, None, None, *workers)
        if not expected:
            assert minibatch == {} and source.next_minibatch(size, None, None, *workers) == {}
            return
        assert (rows(minibatch), stream(minibatch).end_of_sweep) == (expected, ends_sweep)
        assert source.get_checkpoint_state() == {"minibatchSourcePosition": plain.position}


@given(SIZES, st.integers(1, 4), st.integers(1, 5), st.integers(3, 6), WORKERS)
def test_truncated_minibatches_are_those_of_a_plain_loop(
    tmp_path_factory, sizes, sweeps, length, slots, workers
):
    parts = speech(tmp_path_factory.mktemp("corpus"), sizes)
    source = io.MinibatchSource(parts, max_sweeps=sweeps, randomize=False, truncation_length=length)
    plain = PlainTimeline(samples_of(sizes), sweeps * sum(sizes), *workers)
    queues = [[] for _ in range(share_of(slots, *workers))]
    while True:
        for queue in queues:
            while sum(len(row) for row, _ in queue) <= length and (taken := plain.take(1))[0]:
                queue.append((taken[0][0], taken[1]))
        pieces, ends_sweep = [], False
        for slot, queue in enumerate(queues):
            room = length
            while queue and room:
                row, closes = queue.pop(0)
                pieces.append((slot, row[:room]))
                if len(row) > room:
                    queue.insert(0, (row[room:], closes))
                ends_sweep |= closes and len(row) <= room
                room -= len(pieces[-1][1])
        minibatch = source.next_minibatch(slots * length, None, None, *workers)
        if not pieces:
            assert minibatch == {}
            return
        x, y = stream(minibatch), stream(minibatch, "y")
        assert list(zip(minibatch.slots.tolist(), rows(minibatch), strict=True)) == pieces
        assert (x.end_of_sweep, x.shape, y.is_sparse) == (ends_sweep, (len(pieces), length, 1), False)
        assert x.mask[:, 0].tolist() == [1 if row[0] % 100 else 2 for _, row in pieces]
        one_hot = np.eye(STATES)[x.asarray()[..., 0].astype(int) % STATES] * (x.mask > 0)[..., None]
        assert np.array_equal(y.asarray(), one_hot)


def test_the_example_of_two_slots(tmp_path):
    source = io.MinibatchSource(
        text(tmp_path, [3, 1, 5, 2, 4, 7]), max_sweeps=1, randomize=False, truncation_length=3
    )
    masks = [" ".join("".join(map(str, row)) for row in stream(m).mask) for m in drain(source, 6)]
    assert masks == ["211 211", "200 210 110 200", "211 111", "100 111"]


def opened(kind, folder, sizes, **options):
    if kind == "user":
        return io.MinibatchSource(Chunks(sizes), randomization_window_in_chunks=2, **options)
    if kind == "windows":
        small = text(folder, sizes) | {"chunkSizeInBytes": 40}
        return io.MinibatchSource(small, randomization_window_in_chunks=2, **options)
    return io.MinibatchSource(speech(folder, sizes), frame_mode=kind == "frames", **options)


LONG = [3, 1, 5, 2, 4, 7, 9, 1, 1, 6, 2, 8, 3, 5]
ALL = sorted(v for row in samples_of(LONG) for v in row)


@pytest.mark.parametrize("kind", ["sequences", "frames", "windows", "user"])
class TestShuffling:
    def test_sweeps_are_whole_and_differ(self, kind, tmp_path):
        seen = values(drain(opened(kind, tmp_path, LONG, max_sweeps=2), 11))
        first, second = seen[: len(ALL)], seen[len(ALL) :]
        assert sorted(first) == sorted(second) == ALL and ALL != first != second

    def test_the_order_depends_on_seed_plus_sweep_and_not_on_the_size(self, kind, tmp_path):
        two = values(drain(opened(kind, tmp_path, LONG, max_sweeps=2, randomization_seed=4), 5))
        assert two[len(ALL) :] == values(
            drain(opened(kind, tmp_path, LONG, max_sweeps=1, randomization_seed=5), 40)
        )

    def test_every_worker_gets_a_near_equal_share(self, kind, tmp_path):
        shares = [
            sequences(
                drain(
                    opened(kind, tmp_path, LONG, max_sweeps=1), 12, num_data_partitions=3, partition_index=p
                )
            )
            for p in range(3)
        ]
        assert sorted(v for share in shares for row in share for v in row) == ALL
        assert max(map(len, shares)) - min(map(len, shares)) <= 1

    def test_a_checkpoint_from_any_step_resumes_at_any_size(self, kind, tmp_path):
        source, states, seen = opened(kind, tmp_path, LONG, max_sweeps=2), [], []
        while states.append((json.dumps(source.current_position), len(seen))) or (
            minibatch := source.next_minibatch(13)
        ):
            seen += values([minibatch])
        other = opened(kind, tmp_path, LONG, max_sweeps=2)
        for state, count in states:
            other.current_position = json.loads(state)
            assert values(drain(other, 20)) == seen[count:]


@pytest.mark.parametrize("kind", ["sequences", "windows", "user"])
def test_a_truncated_checkpoint_gives_the_same_minibatches(kind, tmp_path):
    source, other = (opened(kind, tmp_path, LONG, max_sweeps=2, truncation_length=3) for _ in range(2))
    states, seen = [], []
    while states.append(json.dumps(source.current_position)) or (minibatch := source.next_minibatch(9)):
        seen.append((rows(minibatch), minibatch.slots.tolist(), stream(minibatch).end_of_sweep))
    for step, state in enumerate(states):
        other.restore_from_checkpoint(json.loads(state))
        assert [(rows(m), m.slots.tolist(), stream(m).end_of_sweep) for m in drain(other, 9)] == seen[step:]


@given(st.lists(st.integers(1, 18), min_size=2, max_size=5), st.booleans())
def test_a_new_size_loses_nothing_that_slots_hold(tmp_path_factory, asked, restore):
    source = io.MinibatchSource(
        speech(tmp_path_factory.mktemp("corpus"), LONG), max_sweeps=1, truncation_length=3
    )
    seen, last = [], {}
    for size in itertools.cycle(asked):
        if not (minibatch := source.next_minibatch(size)):
            break
        assert stream(minibatch).num_samples <= max(size, 3)
        for slot, row, reset in zip(minibatch.slots, rows(minibatch), minibatch.resets, strict=True):
            assert reset or last[slot] + 1 == row[0]
            last[slot] = row[-1]
        seen += values([minibatch])
        if restore:
            source.current_position = source.current_position
    assert sorted(seen) == ALL


def test_a_window_keeps_neighbours_together(tmp_path):
    small = text(tmp_path, [1] * 1000) | {"chunkSizeInBytes": 120}
    for window in ({"randomization_window_in_chunks": 8}, {"randomization_window_in_samples": 80}):
        order = np.array(values(drain(io.MinibatchSource(small, max_sweeps=1, **window), 64))) // 100
        assert sorted(order) == list(range(1000)) != order.tolist()
        # Single sequences are shuffled, but each one's neighbour in the file is mostly read nearby.
        assert np.median(np.abs(np.diff(np.argsort(order)))) < 80


def test_a_user_window_is_used_up_before_the_next():
    source = io.MinibatchSource(Chunks([1] * 18), max_sweeps=1, randomization_window_in_chunks=2)
    assert [len({value // 300 for value in values([m])}) for m in drain(source, 6)] == [2, 2, 2]


def test_a_user_sweep_that_ends_with_a_minibatch_is_flagged():
    source = io.MinibatchSource(Chunks([1] * 6), max_sweeps=2, randomize=False)
    assert [stream(m).end_of_sweep for m in drain(source, 3)] == [False, True, False, True]


def test_resuming_loads_no_earlier_chunk():
    source, user = io.MinibatchSource(Chunks([1] * 30), max_sweeps=1, randomize=False), Chunks([1] * 30)
    source.next_minibatch(20)
    other = io.MinibatchSource(user, max_sweeps=1, randomize=False)
    other.current_position = source.current_position
    assert values(drain(other, 4)) == list(range(2000, 3000, 100)) and user.loaded == [6, 7, 8, 9]


@pytest.mark.parametrize(
    "state", [{}, {"minibatchSourcePosition": -1}, {"minibatchSourcePosition": 9, "slots": [[0, 1, 0, 0, 0]]}]
)
def test_a_foreign_checkpoint_is_refused(tmp_path, state):
    with pytest.raises(StokerError, match="checkpoint"):
        io.MinibatchSource(
            text(tmp_path, LONG), randomize=False, truncation_length=2
        ).current_position = state


@pytest.mark.parametrize("kind", ["frames", "user"])
def test_a_dropped_source_leaves_no_threads(kind, tmp_path):
    before = set(threading.enumerate())
    gc.disable()
    try:
        source = opened(kind, tmp_path, LONG)
        kept = source.next_minibatch(4)
        assert set(threading.enumerate()) - before
        del source
        assert not set(threading.enumerate()) - before and rows(kept)
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("kind", ["frames", "user"])
def test_a_forked_process_reads_on(kind, tmp_path):
    source, context = opened(kind, tmp_path, LONG, max_sweeps=60), multiprocessing.get_context("fork")
    source.next_minibatch(4)
    results = context.Queue()
    child = context.Process(target=lambda: results.put(values(drain(source, 4))), daemon=True)
    child.start()
    assert results.get(timeout=30) == values(drain(source, 4))
    child.join()


def test_what_has_been_read_is_freed():
    source = io.MinibatchSource(Chunks([1] * 3000, per_chunk=100), randomize=False, max_sweeps=1)
    source.next_minibatch(50)
    first = weakref.ref(source._position().window)
    for _ in range(50):
        source.next_minibatch(50)
    assert first() is None


@pytest.mark.processes
@pytest.mark.parametrize(
    "cases", [[], ["--cases", Path(__file__).with_name("peer_cases.py")]], ids=["given", "own"]
)
def test_agrees_with_cntk(shared, cntk_python, cases):
    done = subprocess.run(
        [sys.executable, shared / "conformance/cntk/run.py", *cases], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("size", [4, 5, 7])
def test_an_empty_last_chunk_does_not_hide_the_end_of_a_sweep(size):
    user = Chunks([3, 3])
    user.chunks.append([])
    flags = [
        stream(m).end_of_sweep for m in drain(io.MinibatchSource(user, max_sweeps=2, randomize=False), size)
    ]
    assert flags == ([True] if size > 5 else [False, True]) * 2
