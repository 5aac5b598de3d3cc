"""Recipes, and what is worked out once for a machine, against plain NumPy."""

import os
import pickle
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some

import stoker as st
from stoker.core import lazy
from stoker.core.arrays import offsets_of, runs, spread
from stoker.core.strings import Strings
from stoker.io import derived
from stoker.source.base import table_of

numbers = some.lists(some.integers(0, 4), max_size=12).map(lambda items: np.array(items, np.int64))


@some.composite
def recipes(draw, depth=2):
    """Return a recipe, and the array that it stands for."""
    kind = draw(
        some.sampled_from(["array", "constant", "counting", "repeated", "all_but"] + [None] * 5 * bool(depth))
    )
    values = draw(numbers)
    if kind == "array":
        return values, values
    if kind == "constant":
        return lazy.constant(np.int64(3), len(values)), np.full(len(values), 3)
    if kind == "counting":
        return lazy.counting(offsets_of(values), values[::-1] * 7), spread(values[::-1] * 7, values)
    if kind == "repeated":
        return lazy.repeated(values[::-1], offsets_of(values)), values[::-1].repeat(values)
    if kind == "all_but":
        return lazy.all_but(6, list(set(values.tolist()))), np.setdiff1d(np.arange(6), values)
    made, expected = zip(*draw(some.lists(recipes(depth - 1), min_size=1, max_size=3)), strict=True)
    made, expected = lazy.chained(made), np.concatenate(expected)
    if len(expected) and draw(some.booleans()):
        records, plain = draw(recipes(depth - 1))
        records = lazy.rowwise(np.remainder, records, lazy.constant(len(expected), len(plain)))
        return lazy.taken(made, records), expected[plain % len(expected)]
    return made, expected


@given(some.data())
def test_a_recipe_gives_what_its_array_would(huge, monkeypatch, data):
    monkeypatch.setattr(derived, "PORTION", 3)
    monkeypatch.setattr(lazy, "_FEWEST_SORTED", 4)
    made, expected = data.draw(recipes())
    texts, count = lazy.rowwise(Strings.numbers, made), len(expected)
    texts, expected_texts = lazy.chained([texts, Strings.of("ab")]), np.array([*map(str, expected), "a", "b"])
    span, which = data.draw(some.slices(count)), data.draw(numbers) * 5 % max(count, 1)
    which = which if count else which[:0]
    assert (
        made[span].tolist() == expected[span].tolist() and list(texts[span]) == expected_texts[span].tolist()
    )
    assert made[which].tolist() == expected[which].tolist()
    assert list(texts.take(which)) == expected_texts[which].tolist()
    assert derived.summary(made) == ((expected.min(), expected.max(), expected.sum()) if count else (0, 0, 0))
    assert derived.changes(made).tolist() == runs(expected).tolist()
    assert derived.distinct(made).tolist() == np.unique(expected).tolist()
    odd = lazy.rowwise(np.isin, made, test_elements=[1, 3])
    assert list(derived.flagged(odd)) == np.flatnonzero(np.isin(expected, [1, 3])).tolist()
    with pytest.raises(IndexError):
        made[np.array([count])]
    assert (pickle.loads(pickle.dumps(made)) + 1).tolist() == (expected + 1).tolist()
    assert texts[-1] == "b" and list(pickle.loads(pickle.dumps(texts))) == expected_texts.tolist()


calls = []


def total(values, more):
    calls.append(1)
    return values.sum(keepdims=True) + np.sum(more)


@pytest.fixture
def mapped(huge, tmp_path, monkeypatch):
    """Gives the lengths of a cached index: 1, 2, ... 8."""
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "cache"))
    st.convert(st.from_arrays(data=[np.ones((n, 1), "f4") for n in range(1, 9)]), f"ark:{tmp_path}/a.ark")
    calls.clear()
    return lambda: table_of(st.read_kaldi(f"ark:{tmp_path}/a.ark")).counted()[1]


def test_a_result_is_remembered_only_for_the_same_arguments(mapped):
    for _ in range(2):
        lengths = mapped()
        cases = [
            (lengths[:4], 0, 10),
            (lengths[1:5], 0, 14),
            (lengths[::2], 0, 16),
            (lengths[:4], 1, 11),
            (lengths[:4], np.array([2, 3]), 15),
            (lengths[:4], np.array([2, 4]), 16),
            (lazy.taken(lengths, np.array([7, 7])), 0, 16),
            (lengths[:4] + 1, 0, 14),  # No index has a part in this one.
        ]
        for values, more, expected in cases:
            assert derived.remembered(total, values, more).tolist() == [expected]
    assert len(calls) == len(cases) + 1


def test_idle_results_are_deleted_beyond_a_limit(mapped, tmp_path, monkeypatch):
    lengths = mapped()
    for path in (tmp_path / "cache").glob("*.derived"):
        path.unlink()
    made = []
    for hours in range(4):
        derived.remembered(total, lengths, hours)
        made += set((tmp_path / "cache").glob("*.derived")) - set(made)
        os.utime(made[-1], (time.time() - 60 - 3600 * hours, made[-1].stat().st_mtime))
    monkeypatch.setattr(derived, "_KEPT_BYTES", made[1].stat().st_size + 10)
    derived.remembered(total, lengths, -1)
    assert [path.exists() for path in made] == [True, True, False, False]
