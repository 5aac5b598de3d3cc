import pickle

import numpy as np
import pytest
from scipy.sparse import csr_matrix

import stoker as st

LENGTHS = [5, 9, 14, 31, 47, 60, 100, 101, 233, 12, 77, 58]


def records(lengths=LENGTHS):
    rng = np.random.default_rng(0)
    return {
        f"u{i}": {
            "labels": rng.integers(50, size=n),
            "feats": rng.random((n, 3), np.float32),
            "soft": csr_matrix(rng.random((n, 4), np.float32).round()),
            "slow": rng.integers(50, size=-(-n // 3) if i % 2 else n // 3),
            "teacher": rng.random((-(-n // 3), 2), np.float32),
            "speaker": f"speaker {i}",
        }
        for i, n in enumerate(lengths)
    }


def corpus(data, *names):
    names = names or next(iter(data.values()))
    return st.from_arrays(
        ids=list(data), **{name: [record[name] for record in data.values()] for name in names}
    )


def epoch(reader):
    return [(batch.ids, batch["feats"].data.tobytes()) for batch in reader]


@pytest.mark.parametrize("sliceable", [True, False])
def test_every_stream_is_cut_at_the_place_in_the_id(sliceable):
    data = records()
    source = corpus(data) if sliceable else corpus(data).map(dict)
    source = source.chunks([15, 11, 8], left=7, right=20, subsampling=3, overlap=3, weights="weight")
    totals = {key: np.zeros(len(record["slow"])) for key, record in data.items()}
    reader = st.Reader(source, st.Sequences(4), seed=3)
    for batch in reader:
        outputs = batch["labels"].data.shape[1]
        assert outputs in (5, 4, 3) and (batch["labels"].lengths == outputs).all()
        soft = batch["soft"].data.toarray().reshape(-1, outputs, 4)
        for row, chunk in enumerate(batch.ids):
            key, start = chunk.split("-")
            record, start = data[key], int(start)
            rows = np.arange(start - 7, start + 3 * outputs + 20).clip(0, len(record["feats"]) - 1)
            frames = np.arange(outputs) + start // 3
            np.testing.assert_array_equal(batch["feats"].data[row], record["feats"][rows])
            np.testing.assert_array_equal(batch["labels"].data[row], record["labels"][frames * 3])
            np.testing.assert_array_equal(soft[row], record["soft"].toarray()[frames * 3])
            np.testing.assert_array_equal(batch["slow"].data[row], record["slow"][frames])
            np.testing.assert_array_equal(batch["teacher"].data[row], record["teacher"][frames])
            assert batch["speaker"].data[row] == record["speaker"]
            totals[key][frames] += batch["weight"].data[row]
    totals = np.concatenate(list(totals.values()))
    assert set(totals.round(5)) == {0, 1} and totals.mean() > 0.95
    assert reader.stats.left_out == {"too short": 1}


def test_epochs_differ_but_are_equally_long():
    source = corpus(records(range(20, 220)), "feats").chunks([15, 11, 8])
    reader = st.Reader(source, st.Buckets(max_frames=100), seed=5)
    passes = [epoch(reader) for _ in range(3)]
    ids = [[chunk for ids, _ in batches for chunk in ids] for batches in passes]
    assert {len(batches) for batches in passes} == {len(reader)}
    assert {len(set(each)) for each in ids} == {len(source)}
    assert len({frozenset(each) for each in ids}) == 3


def test_ranks_threads_and_resuming_agree():
    source = corpus(records(), "feats", "labels").chunks([15, 11], left=2, right=2)

    def reader(source=source, **options):
        result = st.Reader(source, st.Sequences(4), seed=1, **options)
        result.set_epoch(2)
        return result

    whole = epoch(reader(threads=0))
    assert epoch(reader(pickle.loads(pickle.dumps(source)), threads=3)) == whole
    shares = [epoch(reader(rank=rank, world_size=2)) for rank in range(2)]
    assert len(shares[0]) == len(shares[1])
    assert sorted(i for ids, _ in shares[0] + shares[1] for i in ids) == sorted(
        i for ids, _ in whole for i in ids
    )
    first, second = reader(), st.Reader(source, st.Sequences(4), seed=1)
    batches = iter(first)
    next(batches), next(batches)
    second.load_state_dict(first.state_dict())
    assert epoch(second) == whole[2:]


def test_a_stream_gives_the_chunks_of_the_indexed_source():
    data = [{"feats": record["feats"]} for record in records().values()]
    streamed = st.from_iterable(data).chunks([15, 11], left=1)
    indexed = st.from_arrays(feats=[record["feats"] for record in data]).chunks([15, 11], left=1)

    def rows(source):
        reader = st.Reader(source, st.Sequences(3), window_frames=120)
        return sorted(row.tobytes() for batch in reader for row in batch["feats"].data)

    assert rows(streamed) == rows(indexed)


def test_single_frames_of_chunks_may_lie_wholly_in_the_context():
    source = st.from_arrays(x=[np.arange(4.0)]).chunks(4, left=3, right=2)
    reader = st.Reader(source, st.Frames(2), shuffle=False)
    assert [x for batch in reader for x in batch["x"].data.tolist()] == [0, 0, 0, 0, 1, 2, 3, 3, 3]


def test_chunks_of_one_frame_are_each_frame_once():
    source = corpus(records(), "feats").chunks(1, left=2, right=2)
    assert source.ids == [f"u{i}-{frame}" for i, length in enumerate(LENGTHS) for frame in range(length)]


def test_inputs_and_periods_name_the_roles():
    source = st.from_arrays(clean=[np.arange(40.0)], noisy=[np.arange(40.0)], ivector=[np.eye(4)])
    chunk = source.chunks(20, left=2, inputs="noisy", periods={"ivector": 10})["0-20"]
    assert chunk["noisy"].tolist() == list(range(18, 40))
    assert chunk["clean"].tolist() == list(range(20, 40))
    assert chunk["ivector"].tolist() == [0, 0, 0, 1]


def test_unequal_lengths_are_named_skipped_or_tolerated():
    data = records([20, 20, 22])
    data["u2"]["labels"] = data["u2"]["labels"][:20]
    source = corpus(data, "feats", "labels")
    with pytest.raises(st.FormatError, match="'u2' has 22 frames of 'feats' and 20 of 'labels'"):
        st.Reader(source.chunks(10), st.Sequences(9))
    [batch] = reader = st.Reader(source.chunks(10), st.Sequences(9), on_error="skip")
    assert sorted(batch.ids) == ["u0-0", "u0-10", "u1-0", "u1-10"] and reader.stats.left_out == {"bad": 1}
    assert source.chunks(10, tolerance=2).ids[4:] == ["u2-0", "u2-10"]
    with pytest.raises(st.FormatError, match="3 of 3 records differ"):
        corpus(data, "feats", "slow").chunks(10)


def test_short_records_are_reported(caplog):
    corpus(records(), "feats").chunks(10)
    assert "2 of 12 records are shorter" in caplog.text and "'u0', 'u1'" in caplog.text
    with pytest.raises(st.StokerError, match="the longest has 233"):
        corpus(records(), "feats").chunks(300)


@pytest.mark.parametrize(
    "options",
    [{"left": -1}, {"overlap": 10}, {"inputs": "speaker"}, {"inputs": "none"}, {"weights": "feats"}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError):
        corpus(records(), "feats", "speaker").chunks(10, **options)


def test_a_window_decodes_each_record_once_for_all_its_chunks():
    calls = []
    corpus = st.from_arrays(x=[np.full((100, 1), i, np.float32) for i in range(6)])
    cut = corpus.transform(x=lambda x, rng: calls.append(1) or x).chunks(10)
    reader = st.Reader(cut, st.Sequences(4), window_frames=10_000, threads=0)
    calls.clear()
    assert sum(batch["x"].data.sum() for batch in reader) == 1500 and len(calls) == 6
