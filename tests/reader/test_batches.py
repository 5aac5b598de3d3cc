"""Caps on several streams, batches without padding, and lengths that no plan relies on."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some

import stoker as st
from tests.reader.corpora import corpus, stream
from tests.reader.test_promises import lengths, options, readers


def speech(pairs):
    audio, text = ([np.full(pair[k], i) for i, pair in enumerate(pairs)] for k in range(2))
    return st.from_arrays(audio=audio, text=text)


@pytest.mark.parametrize("kind", [st.Buckets, st.Sequences])
@given(
    some.lists(some.tuples(some.integers(1, 40), some.integers(0, 12)), min_size=20, max_size=60),
    options,
    some.integers(1, 3),
    some.booleans(),
)
def test_every_cap_holds_with_each_stream_padded_to_its_multiple(kind, pairs, options, world_size, pad_rows):
    packer = kind(
        max_frames={"audio": 130, "text": 26}, pad_to_multiple={"audio": 8, "text": 3}, pad_rows=pad_rows
    )
    group, found = readers(speech(pairs), packer, world_size, **options), []
    for batch in itertools.chain(*group):
        audio, text = batch["audio"].data, batch["text"].data
        assert audio.size <= 130 and text.size <= 26 and audio.shape[1] % 8 == text.shape[1] % 3 == 0
        assert not pad_rows or len(audio) == min(130 // audio.shape[1], 26 // text.shape[1])
        found += [int(key) for key in batch.ids if key]
    assert sorted(found) == list(range(len(pairs) * bool(group)))


def test_batches_under_two_caps_are_full_and_as_many_in_each_epoch():
    rng = np.random.default_rng(0)
    audio = rng.integers(100, 1500, 3000)
    pairs = [*zip(audio, (audio * rng.uniform(0.02, 0.06, 3000)).astype(int), strict=True)]
    reader = st.Reader(speech(pairs), st.Buckets(max_frames={"audio": 12_000, "text": 500}))
    epochs = [
        [max(b["audio"].data.size / 12_000, b["text"].data.size / 500) for b in reader] for _ in range(3)
    ]
    assert len(set(map(len, epochs))) == 1 and np.mean(epochs) > 0.92


def test_a_stream_that_no_dict_names_is_padded_to_its_longest():
    [batch] = st.Reader(speech([(5, 2), (3, 3)]), st.Sequences(2, pad_to_multiple={"audio": 4}))
    assert batch["audio"].data.shape == (2, 8) and batch["text"].data.shape == (2, 3)


@pytest.mark.parametrize(
    ("packer", "problem"),
    [
        (st.Buckets(max_frames={"audio": 99, "text": 6}), "'1' has 7 frames of 'text'.*by='text'"),
        (st.Buckets(max_frames={"audio": 99, "txt": 6}), "no stream 'txt'"),
        (st.Sequences(2, pad_to_multiple={"txt": 6}), "no stream 'txt'"),
        (st.Packed(max_frames=4), "'0' has 5 frames of 'audio'"),
    ],
)
def test_caps_are_checked_when_the_reader_is_made(packer, problem):
    with pytest.raises((ValueError, st.StokerError), match=problem):
        st.Reader(speech([(5, 2), (3, 7)]), packer)


@pytest.mark.parametrize(
    "packer", [st.Buckets(max_frames=20), st.Sequences(max_frames=20), st.Packed(max_frames=20)]
)
def test_text_does_not_count_as_one_frame(packer):
    with pytest.raises(st.StokerError, match="text has none"):
        st.Reader(st.from_arrays(text=["a" * 50, "b"]), packer)


@pytest.mark.parametrize("make", [corpus, stream])
@given(
    lengths, options, some.lists(some.integers(1, 3), min_size=2, max_size=2), some.sampled_from([None, 4])
)
def test_packed_records_lie_end_to_end_and_come_once(make, lengths, options, world_sizes, max_records):
    packer, state, batches = st.Packed(max_frames=40, max_records=max_records), None, []
    for steps, world_size in zip((1, None), world_sizes, strict=True):
        if not (group := readers(make(lengths), packer, world_size, **options)):
            return
        for reader in group:
            reader.load_state_dict(state or reader.state_dict())
            batches += itertools.islice(reader, steps)
        if (state := group[0].state_dict())["epoch"]:
            break
    for batch in batches:
        (x, counts), offsets = batch["x"], batch["x"].offsets
        assert len(x) == offsets[-1] == batch["s"].data.shape[0] <= 40 and len(counts) <= (max_records or 40)
        assert batch["y"].data.tolist() == (x[:, 0] * 1000 + x[:, 1]).tolist()
        for key, (start, stop) in zip(batch.ids, itertools.pairwise(offsets), strict=True):
            record = int(key[1:])
            assert x[start:stop].tolist() == [[record, frame] for frame in range(lengths[record])]
    assert sorted(int(key[1:]) for batch in batches for key in batch.ids) == list(range(len(lengths)))


@pytest.mark.parametrize("to", ["numpy", "torch", "jax"])
def test_offsets_are_what_variable_length_attention_takes(to):
    pytest.importorskip(to)
    source = st.from_arrays(x=[np.ones((n, 2), "f4") for n in (3, 0, 4, 2)], label=np.arange(4))
    first, second = st.Reader(source, st.Packed(max_frames=8), shuffle=False, to=to)
    offsets = first["x"].offsets
    assert type(offsets) is type(first["x"].data) and "int32" in str(offsets.dtype)
    assert offsets.tolist() == [0, 3, 3, 7] and first["label"].data.tolist() == [0, 1, 2]
    assert tuple(second["x"].data.shape) == (2, 2)


def doubled(value, rng):
    return np.repeat(value, 2)


def test_a_function_may_change_lengths_that_were_not_planned():
    source = speech([(5, 2), (3, 4)]).transform(audio=doubled)
    for packer in st.Sequences(2), st.Buckets(max_frames=8, by="text"), st.Packed(max_frames=8, by="text"):
        [batch] = st.Reader(source, packer)
        assert sorted(batch["audio"].lengths) == [6, 10]
    for packer in st.Buckets(max_frames=50), st.Buckets(max_frames={"text": 50, "audio": 50}):
        with pytest.raises(st.StokerError, match="the plan counts"):
            list(st.Reader(source, packer))


def test_batches_of_a_size_need_no_lengths_at_all():
    source = st.from_arrays(text=["ab", "cde"]).transform(text=lambda text, rng: np.array([*text.encode()]))
    [batch] = st.Reader(source, st.Sequences(2), shuffle=False)
    assert batch["text"].data.tolist() == [[97, 98, -100], [99, 100, 101]]


@pytest.mark.parametrize("window", [None, 60_000])
def test_the_repeats_of_a_record_are_spread_over_mixed_batches(window):
    sizes = np.random.default_rng(0).integers(20, 200, 2040)
    large, small = (st.from_arrays(x=[np.ones(n) for n in part]) for part in (sizes[:2000], sizes[2000:]))
    source = st.mix({"large": large, "small": small}, weights={"large": 1, "small": 1}, epoch_records=4000)
    batches = list(st.Reader(source, st.Buckets(max_frames=800), window_frames=window))
    distinct = sum(len(set(zip(batch.ids, batch.corpus, strict=True))) for batch in batches)
    assert distinct > 0.97 * 4000 and np.mean([len(set(batch.corpus)) for batch in batches]) > 1.85


def test_under_truncated_the_corpora_come_in_a_new_order_each_epoch():
    source = st.mix(dict.fromkeys("abc", corpus([3, 4])), batches="separate")
    reader = st.Reader(source, st.Truncated(1, 4))
    assert len({"".join(batch.corpus[0] for batch in reader) for _ in range(40)}) == 6


@pytest.mark.parametrize("packer", [st.Truncated(1, 8), st.Frames(16)], ids=repr)
def test_uneven_ranks_of_a_sequential_source_resume_from_each_others_states(packer):
    source = stream(np.random.default_rng(0).integers(1, 40, 60))
    group = readers(source, packer, 3, window_frames=50, remainder="uneven")
    passes = [[(batch["y"].data.tolist(), reader.state_dict()) for batch in reader] for reader in group]
    for saver, rank in itertools.permutations(range(3), 2):
        group[rank].load_state_dict(passes[saver][11][1])
        assert [batch["y"].data.tolist() for batch in group[rank]] == [y for y, _ in passes[rank][12:]]


def test_an_empty_source_is_an_error():
    for source in corpus([3]).filter(min_frames=9), stream([]), stream([3]).filter(min_frames=9):
        with pytest.raises(st.StokerError, match="no records"):
            list(st.Reader(source, st.Sequences(2)))


def test_what_only_a_later_epoch_would_meet_is_refused_at_once():
    source = st.mix({"a": corpus([5] * 200 + [50])}, epoch_records=4)
    with pytest.raises(st.StokerError, match="'u200' has 50 frames"):
        st.Reader(source, st.Buckets(max_frames=20))
    with pytest.raises(st.StokerError, match="batches of one"):
        st.Reader(corpus([8, 8]).chunks(4), st.Sequences(1), rank=0, world_size=2)


@pytest.mark.parametrize("options", [{}, {"order": "blocks"}])
def test_no_later_epoch_lacks_the_records_for_equal_steps(options):
    source, packer = corpus([9, 9, 9, 4, 4, 4, 4]), st.Sequences(max_frames=10)
    group = [st.Reader(source, packer, rank=rank, world_size=2, threads=0, **options) for rank in range(2)]
    for _ in range(100):
        first, second = ([batch.ids for batch in reader] for reader in group)
        assert len(first) == len(second) and all(first + second)
        assert sorted(key for ids in first + second for key in ids) == list(source.ids)
    sampled = st.mix({"a": corpus([9] * 6 + [2] * 6)}, epoch_records=5)
    for seed in range(6):
        with pytest.raises(st.StokerError, match="equal steps"):
            st.Reader(sampled, packer, rank=0, world_size=3, seed=seed, **options)


def test_an_epoch_that_drops_everything_is_reported(caplog):
    assert len(st.Reader(corpus([3, 3]), st.Sequences(4), remainder="drop")) == 0
    assert "no steps" in caplog.text
