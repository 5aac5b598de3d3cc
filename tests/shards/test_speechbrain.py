import copy
import pickle
import random
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as some

import stoker as st
from stoker import speechbrain as sb
from tests.shards import speechbrain_cases as cases


def batches(lengths, pivots=None, *, buffersize=1024, drop_end=False, drop_oversized=False, **options):
    samples = [{"id": f"u{i}", "n": length} for i, length in enumerate(lengths)]
    options = {"target_batch_numel": 12, "randint_generator": pivots or random.Random(0).randint, **options}
    made = sb.dynamic_bucketed_batch(
        samples,
        "n",
        None,
        buffersize=buffersize,
        collate_fn=list,
        sampler_kwargs=options,
        drop_end=drop_end,
        drop_oversized=drop_oversized,
    )
    return [[int(sample["id"][1:]) for sample in batch] for batch in made]


def window(lengths, pivot, target, **options):
    buffer = [sb.LengthItem(length, None) for length in lengths]
    return sb.indices_around_random_pivot(buffer, target, randint_generator=lambda a, b: pivot, **options)


@pytest.mark.filterwarnings("ignore:drop_end")
def test_same_as_the_real_speechbrain(peer_python, tmp_path):
    subprocess.run([peer_python, cases.__file__, tmp_path / "out"], check=True)
    batching, padding = pickle.loads((tmp_path / "out").read_bytes())
    assert sum(map(len, batching)) > 10_000
    for seed in range(cases.BATCHING_CASES):
        assert cases.batching(sb, seed) == batching[seed], seed
    for seed in range(cases.PADDING_CASES):
        assert cases.padding(sb, seed) == padding[seed], seed


@settings(max_examples=300)
@given(
    some.lists(some.integers(0, 12), min_size=1, max_size=30),
    some.sampled_from([1, 0.1, np.float32(0.1)]),
    some.sampled_from([0.0, 0.1, 0.2, 0.25, 1.0]),
    some.integers(0, 99),
)
def test_window_against_a_plain_loop(steps, unit, limit, pivot):
    lengths, pivot = sorted(step * unit for step in steps), pivot % len(steps)
    taken = [pivot]
    while sb.total_length_with_padding([lengths[i] for i in taken]) < 90 * unit:
        near = [i for i in (min(taken) - 1, max(taken) + 1) if 0 <= i < len(lengths)]
        options = [(sb.padding_ratio([lengths[j] for j in (i, *taken)]), i) for i in near]
        if not options or min(options)[0] > limit:
            break
        taken.append(min(options)[1])
    assert window(lengths, pivot, 90 * unit, max_padding_ratio=limit) == sorted(taken)


def test_small_pieces():
    assert sb.LengthItem(2, "a") == sb.LengthItem(2, "b") < sb.LengthItem(3, "a")
    assert sb.RatioIndex(0.1, 5) < sb.RatioIndex(0.1, 6) < sb.RatioIndex(0.2, 0)
    assert sb.total_length_with_padding([1, 5]) == 10
    with pytest.raises(ValueError):
        sb.total_length_with_padding([])


@pytest.mark.parametrize(("short", "limit", "size"), [(6, 0.2, 2), (4, 0.3, 1), (9, 0.05, 1)])
def test_rounding_decides_limits(short, limit, size):
    assert len(window([short, 10], 1, 99, max_padding_ratio=limit)) == size


def test_the_target_is_no_cap():
    assert window([1, 1, 1, 100], 0, 4, max_padding_ratio=None) == [0, 1, 2, 3]


def test_known_batches():
    pivots, bounds = iter([3, 3, 0, 1]), []
    found = batches([5, 3, 5, 9, 4, 5, 8, 3], lambda a, b: bounds.append(b) or next(pivots), buffersize=4)
    assert (found, bounds) == ([[3], [2, 0, 4], [7, 1], [6, 5]], [3, 3, 3, 1])


def test_the_cap_is_hard(caplog):
    with pytest.raises(
        st.StokerError, match=r"sample 1 \('u1'\) has the length 30, above max_batch_numel=20"
    ):
        batches([5, 30], max_batch_numel=20)
    with pytest.raises(st.StokerError, match="item 1 of the buffer"):
        window([5, 30], 1, 12, max_batch_numel=20)
    assert batches([5, 30, 21, 20], lambda a, b: a, max_batch_numel=20, drop_oversized=True) == [[0], [3]]
    assert "left out 2 samples" in caplog.text


def test_the_cap_of_a_partial_sampler_is_seen():
    sampler = partial(sb.indices_around_random_pivot, target_batch_numel=2, max_batch_numel=2)
    found = sb.dynamic_bucketed_batch(["abc", "a"], collate_fn=list, sampler_fn=sampler, drop_oversized=True)
    assert list(found) == [["a"]]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"sampler_kwargs": {}}, TypeError, "target_batch_numel"),
        ({"sampler_kwargs": {"target_batch_numel": None}}, TypeError, "target_batch_numel"),
        ({"sampler_kwargs": {"target_batch_numel": 1, "max_size": 2}}, TypeError, "max_size"),
        ({"len_fn": None}, ValueError, "len_key"),
        ({"buffersize": -1}, ValueError, "buffersize"),
        ({"collate_fn": None}, TypeError, "collate_fn"),
    ],
)
def test_arguments_are_checked_before_reading(options, error, words):
    with pytest.raises(error, match=words):
        sb.dynamic_bucketed_batch([], **{"sampler_kwargs": {"target_batch_numel": 1}, **options})


def test_dicts_need_a_len_key():
    with pytest.raises(ValueError, match=r"len_key: one of \['x'\]"):
        next(sb.dynamic_bucketed_batch([{"x": [1]}], sampler_kwargs={"target_batch_numel": 1}))


def test_empty_items():
    assert batches([0, 0, 0]) == [[2, 1, 0]]
    data, lengths = sb.PaddedBatch([{"x": torch.zeros(0, 3)}] * 2).x
    assert (data.shape, lengths.tolist()) == ((2, 0, 3), [0, 0])


@pytest.mark.parametrize("length", [float("nan"), -1])
def test_bad_lengths_are_named(length):
    with pytest.raises(st.StokerError, match="u1"):
        batches([3, length])


@pytest.mark.parametrize("indices", [[], [0, 0], [2], [-3], [1, -1]])
def test_bad_samplers(indices):
    with pytest.raises(ValueError, match="distinct indices"):
        next(sb.dynamic_bucketed_batch(["a", "b"], collate_fn=list, sampler_fn=lambda buffer: indices))


def test_drop_end_warns_only_if_nothing_came(recwarn):
    assert len(batches([20] * 5, buffersize=4, drop_end=True)) == 2
    assert not recwarn
    with pytest.warns(UserWarning, match="all 3 samples"):
        assert batches([20] * 3, buffersize=4, drop_end=True) == []


def test_a_window_keeps_a_running_sum():
    added = []

    class Counted(float):
        def __radd__(self, other):
            added.append(self)
            return other + float(self)

    assert len(window([Counted(1 + i / 7001) for i in range(500)], 250, 10**6)) == 500
    assert len(added) < 10 * 500


def test_only_padded_batch_needs_torch():
    code = """import sys, stoker.speechbrain as sb
list(sb.dynamic_bucketed_batch(["a"], collate_fn=list, sampler_kwargs={"target_batch_numel": 1}))
assert not {"torch", "numba"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def batch():
    return sb.PaddedBatch(
        [
            {"id": "a", "x.npy": np.ones((1, 2), "f4"), "y": torch.tensor([2049]), "n": 1, "to": 0.5},
            {"id": "b", "x.npy": np.ones((3, 2), "f4"), "y": torch.tensor([1, 2]), "n": 2, "to": 1.5, "z": 0},
        ]
    )


def test_access(batch):
    assert batch["x.npy"].data[:, :, 0].tolist() == [[1, 0, 0], [1, 1, 1]]
    assert (len(batch), batch.batchsize, len(list(batch)), batch.at_position(0)) == (2, 2, 5, ["a", "b"])
    assert (batch.n.dtype, batch["to"].dtype) == (torch.int64, torch.float64)
    assert "id" in batch and "z" not in batch and not hasattr(batch, "z")
    for key in ("z", 0):
        with pytest.raises(KeyError):
            batch[key]
    assert pickle.loads(pickle.dumps(batch)).y.data.tolist() == [[2049, 0], [1, 2]]
    twin = copy.copy(batch)
    batch.id = ["c", "d"]
    assert (batch["id"], twin.id) == (["c", "d"], ["a", "b"])


def test_exact_lengths():
    found = sb.PaddedBatch([{"x": torch.zeros(n)} for n in range(1, 200)])
    assert found.exact_lengths["x"].tolist() == list(range(1, 200))
    assert torch.equal(found.x.lengths, (torch.arange(1, 200).double() / 199).float())


def test_to_casts_only_floating_point_data(batch):
    assert batch.to(torch.float16) is batch
    assert (batch["x.npy"].data.dtype, batch["x.npy"].lengths.dtype) == (torch.float16, torch.float32)
    assert (batch.y.data[0, 0].item(), batch.y.data.dtype, batch.n.dtype) == (2049, torch.int64, torch.int64)
    batch.to("meta", torch.bfloat16, non_blocking=True)
    assert all(x.is_meta for x in (*batch.y, *batch["x.npy"], batch.n, batch.exact_lengths["y"]))


def test_to_reaches_only_device_prep_keys_and_leaves_text():
    found = sb.PaddedBatch([{"id": "ab", "x": torch.ones(1), "y": 1}], device_prep_keys=["id", "y"]).to(
        "meta"
    )
    assert (found.id, found.x.data.is_meta, found.y.is_meta) == (["ab"], False, True)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("scalar", [torch.tensor(3), np.int64(3), np.array(3)])
def test_scalars_are_stacked(scalar, size):
    assert sb.PaddedBatch([{"x": scalar}] * size).x.tolist() == [3] * size


def test_a_batch_of_one_is_a_copy():
    x = np.ones(3)
    sb.PaddedBatch([{"x": x}]).x.data.zero_()
    assert x.all()


@pytest.mark.parametrize(
    ("second", "error"), [({}, KeyError), ({"x": np.ones(2)}, IndexError), ({"x": np.ones((2, 3))}, OSError)]
)
def test_examples_that_do_not_fit(second, error):
    with pytest.raises(error):
        sb.PaddedBatch([{"x": np.ones((2, 2))}, second])


def test_other_padding_modes():
    data, _ = sb.batch_pad_right([torch.tensor([1.0, 2.0]), torch.zeros(4)], mode="replicate")
    assert data[0].tolist() == [1, 2, 2, 2]
