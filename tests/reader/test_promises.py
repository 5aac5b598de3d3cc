"""The reader's promises, for every packer."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some

import stoker as st
from tests.reader.corpora import Counting, bits, corpus, everything, pieces, seen, stream

lengths = some.lists(some.integers(1, 12), min_size=12, max_size=40)
PACKERS = {
    "sequences": some.builds(st.Sequences, some.integers(2, 7), pad_to_multiple=some.sampled_from([1, 4])),
    "sequences by frames": some.builds(st.Sequences, max_frames=some.integers(24, 60)),
    "buckets": some.builds(
        st.Buckets, max_frames=some.integers(24, 60), max_records=some.sampled_from([None, 3])
    ),
    "frames": some.builds(st.Frames, some.integers(2, 40)),
    "truncated": some.builds(st.Truncated, some.integers(1, 3), some.integers(1, 6)),
}
options = some.fixed_dictionaries(
    {
        "shuffle": some.booleans(),
        "seed": some.integers(0, 9),
        "window_frames": some.sampled_from([None, None, 30, 80]),
    }
)
every_packer = pytest.mark.parametrize("kind", PACKERS)
every_source = pytest.mark.parametrize("make", [corpus, stream])


def readers(source, packer, world_size, **options):
    """Return a reader for each rank. A corpus that cannot give equal steps is no example."""
    try:
        return [
            st.Reader(source, packer, rank=r, world_size=world_size, threads=0, **options)
            for r in range(world_size)
        ]
    except st.StokerError as error:
        assert 'remainder="drop"' in str(error) and 'remainder="uneven"' in str(error)
        return []


@every_source
@every_packer
@given(some.data(), lengths, options, some.integers(1, 4))
def test_ranks_take_equal_steps_and_every_frame_once(make, kind, data, lengths, options, world_size):
    group = readers(make(lengths), data.draw(PACKERS[kind]), world_size, **options)
    for _ in range(2 * bool(group)):
        promised = [len(reader) for reader in group] if make is corpus else None
        epochs = [list(reader) for reader in group]
        assert len(set(map(len, epochs))) == 1
        assert seen(itertools.chain(*epochs)) == everything(lengths)
        if make is corpus:
            assert promised == list(map(len, epochs))
            assert all(batch["x"].lengths.any() for batch in itertools.chain(*epochs))


@every_source
@every_packer
@given(some.data(), lengths, options, some.integers(1, 5))
def test_uneven_loses_nothing_and_drop_counts_its_loss(make, kind, data, lengths, options, world_size):
    packer = data.draw(PACKERS[kind])
    uneven = readers(make(lengths), packer, world_size, remainder="uneven", **options)
    assert seen(itertools.chain(*uneven)) == everything(lengths)
    group = readers(make(lengths), packer, world_size, remainder="drop", **options)
    epochs = [list(reader) for reader in group]
    frames, left_out = seen(itertools.chain(*epochs)), group[0].stats.left_out
    assert len(set(map(len, epochs))) == 1 and frames <= everything(lengths)
    if kind in ("frames", "truncated"):
        assert left_out["dropped frames"] == sum(lengths) - frames.total()
    else:
        assert left_out["dropped records"] == len(lengths) - len({record for record, _ in frames})
    if kind in ("frames", "sequences"):
        assert all(len(batch.ids) == packer.size for batch in itertools.chain(*epochs))


@every_packer
@given(some.data(), lengths, options)
def test_bits_depend_on_neither_threads_nor_access(kind, data, lengths, options):
    source = corpus(lengths).transform(x=lambda x, rng: x + rng.random(x.shape, np.float32))
    packer = data.draw(PACKERS[kind])
    reader = st.Reader(source, packer, threads=0, **options)
    first = bits(reader[k] for k in range(len(reader)))
    assert first == bits(reader) == bits(st.Reader(source, packer, threads=3, **options))
    second = bits(reader[k] for k in reversed(range(len(reader))))[::-1]
    assert second == bits(reader) != first


@every_source
@every_packer
@given(some.data(), lengths, options, some.integers(1, 3))
def test_any_ranks_checkpoint_resumes_exactly(make, kind, data, lengths, options, world_size):
    packer = data.draw(PACKERS[kind])
    for saver in readers(make(lengths), packer, world_size, **options)[:1]:
        states = [json.dumps(saver.state_dict()), *(json.dumps(saver.state_dict()) for _ in saver)]
        step = data.draw(some.integers(0, len(states) - 1))
        assert len(states[step]) < 500
        plain, resumed = (readers(make(lengths), packer, world_size, **options)[-1] for _ in range(2))
        first, second = bits(plain), bits(plain)
        resumed.load_state_dict(json.loads(states[step]))
        iter(resumed)
        resumed.set_epoch(resumed.epoch)
        assert bits(resumed) == (first[step:] or second)


@every_source
@pytest.mark.parametrize("kind", [kind for kind in PACKERS if kind != "truncated"])
@given(some.data(), lengths, options, some.lists(some.integers(1, 4), min_size=2, max_size=4))
def test_world_size_can_change_again_and_again(make, kind, data, lengths, options, world_sizes):
    packer, state, batches = data.draw(PACKERS[kind]), None, []
    for turn, world_size in enumerate(world_sizes, 1):
        if not (group := readers(make(lengths), packer, world_size, **options)):
            return
        steps, taken = None if turn == len(world_sizes) else data.draw(some.integers(0, 3)), []
        for reader in group:
            if state:
                reader.load_state_dict(state)
            taken.append(list(itertools.islice(reader, steps)))
        assert len(set(map(len, taken))) == 1
        batches += itertools.chain(*taken)
        state = group[-1].state_dict()
        if state["epoch"]:
            break
    assert seen(batches) == everything(lengths)


@every_packer
@given(some.data(), lengths, options, some.integers(1, 3))
def test_a_rank_reads_only_what_it_hands_over_even_after_resuming(kind, data, lengths, options, world_size):
    source = Counting(lengths)
    for reader in readers(source, data.draw(PACKERS[kind]), world_size, **options)[-1:]:
        list(itertools.islice(reader, len(reader) // 2))
        reader.load_state_dict(reader.state_dict())
        source.reads.clear()
        handed = {record for record, _ in seen(reader)}
        assert set(source.reads) == handed


@pytest.mark.parametrize("packer", [st.Frames(16), st.Truncated(slots=3, length=4)])
@pytest.mark.parametrize("threads", [0, 4])
def test_records_that_cannot_be_sliced_are_decoded_once_per_window(packer, threads):
    source = Counting([20] * 9)
    reader = st.Reader(source, packer, threads=threads)
    source.reads.clear()
    assert seen(reader) == everything(source.lengths)
    assert sorted(source.reads) == list(range(9))


@given(lengths, options, PACKERS["truncated"], some.integers(1, 3))
def test_slots_go_on_unless_reset(lengths, options, packer, world_size):
    for reader in readers(corpus(lengths), packer, world_size, **options):
        last = [None] * packer.slots
        for batch in reader:
            assert batch["x"].data.shape == (packer.slots, packer.length, 2)
            for slot, row in enumerate(pieces(batch)):
                assert batch.resets[slot] == (not row or row[0][1] == 0)
                assert batch.resets[slot] or row[0] == (last[slot][0], last[slot][1] + 1)
                last[slot] = row[-1] if row else None


@given(lengths, options, PACKERS["buckets"], some.integers(1, 3))
def test_buckets_keep_their_caps_and_their_length(lengths, options, packer, world_size):
    for reader in readers(corpus(lengths), packer, world_size, **options):
        epochs = [list(reader) for _ in range(4)]
        assert len(set(map(len, epochs))) == 1
        for rows, frames, _ in (batch["x"].data.shape for batch in itertools.chain(*epochs)):
            assert rows * frames <= packer.max_frames and rows <= (packer.max_records or rows)


@every_packer
@given(some.data(), lengths, options, some.sets(some.integers(0, 11), max_size=4), some.integers(1, 3))
def test_skipping_keeps_ranks_in_step(kind, data, lengths, options, bad, world_size):
    group = readers(Counting(lengths, bad), data.draw(PACKERS[kind]), world_size, on_error="skip", **options)
    epochs = [list(reader) for reader in group]
    if group:
        assert set(map(len, epochs)) == {len(epochs[0])}
        assert seen(itertools.chain(*epochs)) == everything(
            [n * (i not in bad) for i, n in enumerate(lengths)]
        )
        assert {error.key for reader in group for error in reader.stats.skipped} == {f"u{i}" for i in bad}
        assert all(reader.stats.left_out["bad"] == len(reader.stats.skipped) <= len(bad) for reader in group)


@pytest.mark.parametrize("packer", [st.Sequences(4), st.Frames(4000), st.Truncated(slots=4, length=1000)])
def test_a_kept_view_is_never_overwritten(packer):
    source = st.from_arrays(x=[np.full((1000, 40), i, np.float32) for i in range(100)])
    kept = [
        (batch["x"].data[1:, ::2], batch["x"].data[1:, ::2].copy()) for batch in st.Reader(source, packer)
    ]
    assert all(np.array_equal(view, copy) for view, copy in kept)
