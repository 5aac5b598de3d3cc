import pickle
import subprocess

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as some

import stoker as st
from stoker.source.base import files_of, table_of
from stoker.source.caching.columns import Caching, cached_bytes
from stoker.source.column import Memo, Pieces
from stoker.transforms import Cmvn, Context, Deltas, SlidingCmvn, SpecAugment, Subsample
from tests.htk.writers import write_htk

DIM = 5
RNG = np.random.default_rng(0)
FEATS = {f"u{n}": RNG.normal(3, 2, (n, DIM)).astype(np.float32) for n in (9, 1, 0, 2, 31, 500)}
SPEAKERS = {key: "ab"[i % 2] for i, key in enumerate(FEATS)}


def source_of(values=FEATS):
    return st.from_arrays(x=list(values.values()), ids=values)


def outputs(steps, values=FEATS):
    source = source_of(values).transform(x=steps)
    return {key: source[key]["x"] for key in values}


def stats_of(*matrices):
    frames = np.concatenate(matrices).astype(np.float64)
    return np.array([[*frames.sum(0), len(frames)], [*(frames**2).sum(0), 0]])


STATS = {name: stats_of(*(FEATS[key] for key in FEATS if SPEAKERS[key] == name)) for name in "ab"}


def shifted(x, by):
    return x[np.clip(np.arange(len(x)) + by, 0, len(x) - 1)]


def spliced(x, left, right):
    return np.hstack([shifted(x, by) for by in range(-left, right + 1)])


def assert_close(found, expected):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@given(some.integers(0, 4), some.integers(0, 4), some.integers(1, 7), some.integers(0, 3))
def test_context_and_subsample_in_either_order(left, right, factor, offset):
    context, subsample = Context(left, right), Subsample(factor, offset)
    cases = [
        ([context], lambda x: spliced(x, left, right)),
        ([subsample], lambda x: x[offset::factor]),
        ([context, subsample, subsample], lambda x: spliced(x, left, right)[offset::factor][offset::factor]),
        ([subsample, context], lambda x: spliced(x[offset::factor], left, right)),
    ]
    for steps, reference in cases:
        for key, found in outputs(steps).items():
            assert np.array_equal(found, reference(FEATS[key]))


@pytest.mark.parametrize(("order", "window"), [(1, 1), (2, 2), (3, 3)])
def test_deltas_are_repeated_regressions_over_the_extended_record(order, window):
    reach, slopes = order * window, range(-window, window + 1)
    for key, found in outputs(Deltas(order, window)).items():
        parts = [
            np.pad(FEATS[key].astype(float), ((reach, reach), (0, 0)), "edge" if len(found) else "constant")
        ]
        for _ in range(order):
            parts.append(sum(j * shifted(parts[-1], j) for j in slopes) / sum(j * j for j in slopes))
        assert_close(found, np.hstack(parts)[reach:-reach])


def test_cmvn_per_utterance():
    plain, scaled = outputs(Cmvn()), outputs(Cmvn(variance=True))
    for key in ("u9", "u2", "u500"):
        x = FEATS[key].astype(float)
        assert_close(plain[key], x - x.mean(0))
        assert_close(scaled[key], (x - x.mean(0)) / x.std(0))
    assert plain["u0"].shape == (0, DIM)
    assert scaled["u1"].tolist() == [[0] * DIM]


def test_a_constant_dimension_becomes_zero():
    constant = {"u": np.full((777, 2), -15.9424, np.float32)}
    assert not outputs(Cmvn(variance=True), constant)["u"].any()
    assert not outputs(Cmvn(stats_of(constant["u"]), variance=True), constant)["u"].any()


def test_cmvn_per_speaker_from_any_container(tmp_path):
    path = tmp_path / "utt2spk"
    path.write_text("\ufeff" + "\r\n\r\n".join(f"{key}\t{name} " for key, name in SPEAKERS.items()))
    texts = st.from_arrays(speaker=list(SPEAKERS.values()), ids=SPEAKERS)
    by_utterance = {key: STATS[name] for key, name in SPEAKERS.items()}
    for arguments in [
        (STATS, SPEAKERS),
        (source_of(STATS), path),
        (STATS, texts),
        (source_of(by_utterance),),
    ]:
        for key, found in outputs(Cmvn(*arguments, variance=True)).items():
            pool = np.concatenate([FEATS[other] for other in FEATS if SPEAKERS[other] == SPEAKERS[key]])
            assert_close(found, (FEATS[key] - pool.mean(0)) / pool.std(0))


def test_global_cmvn():
    pool = np.concatenate(list(FEATS.values()))
    stats, mean, std = stats_of(pool), pool.mean(0), pool.std(0)
    for cmvn in (
        Cmvn(stats, variance=True),
        Cmvn(source_of({"": stats}), variance=True),
        Cmvn(mean=mean, std=std),
    ):
        assert_close(outputs(cmvn)["u9"], (FEATS["u9"] - mean) / std)
    for cmvn in (Cmvn(stats), Cmvn(stats[:1]), Cmvn(mean=mean)):
        assert_close(outputs(cmvn)["u9"], FEATS["u9"] - mean)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((STATS, {"u9": "a"}), r"5 records have no speaker, such as \['u1'"),
        ((STATS, {**SPEAKERS, "u2": "c"}), "'u2' needs those of 'c'"),
        ((source_of({"a": STATS["a"]}), SPEAKERS), "'u1' needs those of 'b'"),
        ((STATS,), "pass speakers="),
        ((STATS["a"][:, 1:],), "for 4 dimensions"),
        (({**STATS, "b": 0 * STATS["b"]}, SPEAKERS), "of 'b' must be finite and count at least one frame"),
        ((STATS["a"] * np.nan,), "must be finite"),
        ((st.concat(source_of(STATS), source_of(STATS)), SPEAKERS), "'a' more than once"),
        ((source_of(),), "of one shape"),
    ],
)
def test_statistics_that_do_not_fit_raise_before_any_reading(arguments, words):
    with pytest.raises(st.StokerError, match=words):
        source_of().transform(x=Cmvn(*arguments))


@pytest.mark.parametrize(
    ("text", "words"),
    [("u1 a\na u1 u2\n", "line 2: .*spk2utt"), ("u1\n", "line 1"), ("u1 a\nu1 a\nu1 b", "two speakers")],
)
def test_bad_utt2spk(tmp_path, text, words):
    (tmp_path / "utt2spk").write_text(text)
    with pytest.raises(st.StokerError, match=words):
        Cmvn(STATS, tmp_path / "utt2spk")


@pytest.mark.parametrize(
    "make",
    [
        lambda: Context(-1, 0),
        lambda: Context(1.5, 0),
        lambda: Subsample(0),
        lambda: Deltas(window=0),
        lambda: SpecAugment(max_fraction=1),
        lambda: SpecAugment(value="noise"),
        lambda: Cmvn("cmvn.scp"),
        lambda: Cmvn(speakers=SPEAKERS),
        lambda: Cmvn([1.0, 2.0]),
        lambda: Cmvn(mean=[0.0], std=[0.0]),
        lambda: Cmvn(mean=[0.0], variance=True),
        lambda: st.from_arrays(x=["text"]).transform(x=Subsample(2)),
        lambda: st.from_arrays(x=np.zeros((4, 3))).transform(x=Context(1, 1)),
        lambda: st.from_arrays(x=[np.zeros(9)]).transform(x=SpecAugment()),
    ],
)
def test_bad_arguments(make):
    with pytest.raises((ValueError, TypeError)):
        make()


def masks(source, **options):
    """Return where each record of one epoch is zero."""
    [batch] = st.Reader(source, st.Sequences(len(source)), shuffle=False, **options)
    return [row[:length] == 0 for row, length in zip(*batch["x"], strict=True)]


@pytest.mark.parametrize(("length", "dim"), [(1, 1), (2, 2), (9, 13), (60, 40), (2000, 80)])
def test_spec_augment_keeps_within_its_limits(length, dim):
    source = st.from_arrays(x=[np.ones((length, dim), np.float32)] * 100).transform(x=SpecAugment())
    times, bins = [], []
    for zero in masks(source):
        assert not zero.all()
        assert np.array_equal(zero, zero.all(1)[:, None] | zero.all(0))
        times.append(zero.all(1).sum())
        bins.append(zero.all(0).sum())
    most_frames, most_bins = 2 * min(100, length // 10), 2 * (dim * 27 // 80)
    assert 0.7 * most_frames <= max(times) <= most_frames
    assert 0.7 * most_bins <= max(bins) <= most_bins


def test_greedy_masks_still_leave_something():
    greedy = SpecAugment(frequency_masks=4, max_bins=99, time_masks=4, max_fraction=0.99)
    found = masks(st.from_arrays(x=[np.ones((5, 5), np.float32)] * 300).transform(x=greedy))
    assert 20 < max(zero.sum() for zero in found) < 25


def test_masks_follow_seed_epoch_and_id():
    ones = st.from_arrays(x=[np.ones((300, 40), np.float32)] * 2)
    source = ones.transform(x=SpecAugment())
    first, second = masks(source)
    assert not np.array_equal(first, second)
    assert not np.array_equal(first, masks(source, seed=1)[0])
    assert np.array_equal(second, masks(ones.filter(ids=["1"]).transform(x=SpecAugment()))[0])
    reader = st.Reader(source, st.Sequences(2), shuffle=False)
    assert not np.array_equal(*[batch["x"].data for _ in range(2) for batch in reader])
    assert ones[0]["x"].all()


def test_mask_values():
    x = FEATS["u500"]
    zero = outputs(SpecAugment())["u500"] == 0
    assert np.array_equal(outputs(SpecAugment(value=-7))["u500"], np.where(zero, -7, x))
    assert_close(outputs(SpecAugment(value="mean"))["u500"], np.where(zero, x.mean(), x))


CHAINS = {
    "sliding": [SlidingCmvn(7, center=True, variance=True)],
    "warp": [SpecAugment(time_warp=3)],
    "context": [Context(3, 2)],
    "low frame rate": [Context(1, 1), Subsample(3, 1)],
    "subsample": [Subsample(4, 2)],
    "deltas": [Deltas()],
    "utterance": [Cmvn(variance=True)],
    "speaker": [Cmvn(STATS, SPEAKERS, variance=True)],
    "masks": [SpecAugment()],
    "mean masks": [SpecAugment(value="mean")],
    "all": [Cmvn(), SpecAugment(), Deltas(), Subsample(2), Context(2, 2), Cmvn(mean=np.arange(75))],
}


def same(value, rng):
    return value


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("before", [[], [same]], ids=["stored", "computed"])
def test_the_same_bits_however_records_are_read(chain, before):
    source = source_of().transform(x=[*before, *CHAINS[chain]])
    whole = {key: source[key]["x"] for key in FEATS}
    if chain not in ("warp", "masks", "mean masks", "all"):  # A further step changes the random numbers.
        assert all(np.array_equal(whole[key], value) for key, value in outputs(CHAINS[chain]).items())
    frames = np.concatenate(list(whole.values()))
    for variant in (source, source.cache(), pickle.loads(pickle.dumps(source))):
        batches = st.Reader(variant, st.Frames(64), shuffle=False)
        assert np.array_equal(np.concatenate([batch["x"].data for batch in batches]), frames)
    for packer in (st.Sequences(4), st.Truncated(slots=2, length=7)):
        parts = {key: [value[:0]] for key, value in whole.items()}
        for batch in st.Reader(source, packer):
            for key, row, length in zip(batch.ids, *batch["x"], strict=True):
                parts.get(key, []).append(row[:length])
                assert not row[length:].any()
        assert all(np.array_equal(np.concatenate(parts[key]), whole[key]) for key in whole)

    column, rng = table_of(source).columns["x"], np.random.default_rng(1)
    records = rng.integers(0, len(FEATS), 60)
    starts = rng.integers(0, column.lengths[records] + 1)
    counts = rng.integers(0, column.lengths[records] - starts + 1)
    for sizes in (counts, np.minimum(counts, 1)):
        expected = [whole[source.ids[r]][a : a + n] for r, a, n in zip(records, starts, sizes, strict=True)]
        for variant in (column, Caching(everything=True).column(column, len(column.lengths))):
            assert np.array_equal(
                Pieces(records, starts, sizes, Memo()).gather(variant)[0], np.concatenate(expected)
            )


@pytest.mark.parametrize("chain", CHAINS)
def test_after_a_function_that_changes_lengths(chain):
    halves = {key: value[::2] for key, value in FEATS.items()}
    expected = outputs([same, *CHAINS[chain]], halves)
    source = source_of().transform(x=[lambda x, rng: x[::2], *CHAINS[chain]])
    [batch] = st.Reader(st.join(x=source, counted=source_of()), st.Sequences(9, by="counted"))
    for key, row, length in zip(batch.ids, *batch["x"], strict=True):
        assert np.array_equal(row[:length], expected[key])


def test_subsample_keeps_features_labels_and_sparse_rows_in_step():
    labels = [np.arange(len(x)) for x in FEATS.values()]
    rows = [scipy.sparse.csr_matrix(np.where(x > 3, x, 0)) for x in FEATS.values()]
    step = Subsample(3, offset=1)
    corpus = st.from_arrays(x=list(FEATS.values()), y=labels, z=rows).transform(x=step, y=step, z=step)
    assert np.array_equal(corpus[4]["z"].toarray(), rows[4].toarray()[1::3])
    for batch in st.Reader(corpus, st.Frames(50)):
        assert (batch["y"].data % 3 == 1).all()
        assert np.array_equal(batch["z"].data.toarray(), np.where(batch["x"].data > 3, batch["x"].data, 0))


def test_subsample_lowers_the_rate(tmp_path):
    write_htk(tmp_path / "u.fb", FEATS["u9"])
    assert st.read_htk(tmp_path / "u.fb").transform(data=Subsample(4)).streams["data"].rate == 25


@pytest.mark.parametrize(("dtype", "result"), [("f2", "f4"), ("i2", "f4"), ("f8", "f8")])
def test_other_types(dtype, result):
    x = (FEATS["u9"] * 9).astype(dtype)
    found = outputs([Cmvn(), Deltas(1)], {"u": x})["u"]
    assert found.dtype == result
    assert_close(found[:, :DIM], x - x.astype(float).mean(0))


def test_context_holds_and_reads_only_plain_frames():
    column = table_of(source_of().transform(x=Context(5, 5))).columns["x"]
    asked, fill = [], column.base.fill
    column.base.fill = lambda pieces, *rest: (asked.append(pieces), fill(pieces, *rest))
    Pieces(*np.array([[5, 5], [100, 498], [20, 1]]), Memo()).gather(column)
    assert [(p.starts.tolist(), p.counts.tolist()) for p in asked] == [([95, 493], [30, 7])]
    assert cached_bytes(column) == 4 * DIM


KALDI = {
    "apply-cmvn-sliding FEATS OUT": SlidingCmvn,
    "apply-cmvn-sliding --cmn-window=20 --center --min-cmn-window=1 --norm-vars FEATS OUT": lambda: (
        SlidingCmvn(20, center=True, variance=True)
    ),
    "apply-cmvn-sliding --cmn-window=8 --min-cmn-window=15 FEATS OUT": lambda: SlidingCmvn(8, min_window=15),
    "apply-cmvn-sliding --cmn-window=50 --min-cmn-window=1 --norm-vars FEATS OUT": lambda: SlidingCmvn(
        50, min_window=1, variance=True
    ),
    "splice-feats --left-context=3 --right-context=2 FEATS OUT": lambda: Context(3, 2),
    "subsample-feats --n=3 --offset=0 FEATS OUT": lambda: Subsample(3),
    "add-deltas FEATS OUT": Deltas,
    "add-deltas --delta-order=3 --delta-window=1 FEATS OUT": lambda: Deltas(3, 1),
    "compute-cmvn-stats FEATS ark:s && apply-cmvn --norm-vars ark:s FEATS OUT": lambda: Cmvn(variance=True),
    "compute-cmvn-stats --spk2utt=ark:spk2utt FEATS ark,scp:s,s.scp && "
    "apply-cmvn --utt2spk=ark:utt2spk scp:s.scp FEATS OUT": lambda: Cmvn(
        st.read_kaldi("scp:s.scp"), "utt2spk"
    ),
    "compute-cmvn-stats FEATS cmvn.ark && apply-cmvn --norm-vars cmvn.ark FEATS OUT": lambda: Cmvn(
        st.read_kaldi("cmvn.ark"), variance=True
    ),
}


@pytest.mark.parametrize("command", KALDI)
def test_against_kaldi(kaldi_bin, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    feats = {key: FEATS[key] for key in ("u9", "u31", "u500")}
    rows = {key: "\n".join(" ".join(map(str, row)) for row in x.tolist()) for key, x in feats.items()}
    (tmp_path / "feats").write_text("".join(f"{key} [\n{text} ]\n" for key, text in rows.items()))
    (tmp_path / "utt2spk").write_text("u9 a\nu31 a\nu500 b\n")
    (tmp_path / "spk2utt").write_text("a u9 u31\nb u500\n")
    script = command.replace("FEATS", "ark:feats").replace("OUT", "ark:out")
    subprocess.run(script, shell=True, check=True, env={"PATH": str(kaldi_bin)}, capture_output=True)
    expected = st.read_kaldi("ark:out")
    for key, found in outputs(KALDI[command](), feats).items():
        assert_close(found, expected[key]["data"])


def test_statistics_too_large_for_float32_are_refused():
    with pytest.raises(st.StokerError, match="must be finite"):
        Cmvn(np.array([[1e200, 1], [1, 0]]), variance=True)


@given(some.integers(1, 40), some.integers(1, 12), some.booleans(), some.booleans())
def test_sliding_cmvn_equals_a_plain_loop(window, least, center, variance):
    found = outputs(SlidingCmvn(window, min_window=least, center=center, variance=variance))
    for key in ("u0", "u1", "u9", "u31"):
        x, expected = FEATS[key].astype(np.float64), np.empty_like(FEATS[key])
        for t in range(len(x)):
            start = max(t - (window // 2 if center else window), 0)
            size = window if center else max(t + 1, least) - start
            near = x[: start + size][-size:]
            expected[t] = (x[t] - near.mean(0)) / (np.maximum(near.std(0), 1e-5) if variance else 1)
        assert_close(found[key], expected)


def test_fitting_gathers_every_frame_of_any_source():
    values = {f"u{n}": RNG.normal(50, 2, (n, DIM)).astype(np.float32) for n in (15_000, 0, 30_000, 7, 9000)}
    indexed = st.from_arrays(text=list(values), x=list(values.values()))
    for source in (indexed, st.from_iterable(list(indexed)), indexed.map(dict)):
        np.testing.assert_allclose(Cmvn.fit(source).stats, stats_of(*values.values()))
    frames = np.concatenate(list(outputs(Cmvn.fit(indexed, "x", variance=True), values).values()))
    assert_close(
        np.array([frames.mean(0, np.float64), frames.std(0, np.float64)]),
        np.eye(2)[1, :, None].repeat(DIM, 1),
    )
    values["u7"][3, 1] = np.nan
    with pytest.raises(st.StokerError, match=r"'u7'.*not finite"):
        Cmvn.fit(source_of(values))
    with pytest.raises(st.StokerError, match="no frames"):
        Cmvn.fit(source_of({"a": FEATS["u0"]}))


def test_cmvn_tells_the_list_of_speakers_that_it_read(tmp_path):
    (path := tmp_path / "utt2spk").write_text("".join(f"{key} {name}\n" for key, name in SPEAKERS.items()))
    assert list(files_of(source_of().transform(x=Cmvn(STATS, path)))) == [str(path)]


def test_time_warp_moves_one_frame_and_stretches_both_sides_evenly():
    ramps = {str(i): np.arange(30.0)[:, None].repeat(2, 1) for i in range(300)} | {"short": np.eye(10, 2)}
    warped = outputs(SpecAugment(time_warp=4, time_masks=0, frequency_masks=0), ramps)
    assert np.array_equal(warped.pop("short"), ramps["short"])
    moves = set()
    for ramp in (frames[:, 0] for frames in warped.values()):
        knee = np.abs(ramp - np.arange(30)).argmax()
        assert_close(ramp, np.interp(np.arange(30), [0, knee, 29], [0, round(ramp[knee]), 29]))
        moves.add(knee - round(ramp[knee]))
    assert moves == set(range(-4, 5))


@pytest.mark.parametrize("dim", [13, 39, 40])
def test_context_of_a_batch_too_large_for_the_caches(dim):
    records = [np.random.default_rng(n).random((n, dim), np.float32) for n in (1, 2, 7, 3000)]
    source = st.from_arrays(x=records).transform(x=Context(5, 5))
    [batch] = st.Reader(source, st.Sequences(4), shuffle=False)
    assert batch["x"].data.nbytes > 1 << 22
    for row, frames in zip(batch["x"].data, records, strict=True):
        near = (np.arange(len(frames))[:, None] + np.arange(-5, 6)).clip(0, len(frames) - 1)
        assert np.array_equal(row[: len(frames)], frames[near].reshape(len(frames), -1))
        assert not row[len(frames) :].any()
