import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some

from stoker.core.strings import Strings, encode
from stoker.io.lines import split_lines

words = some.lists(some.text("abé\n", max_size=3), max_size=30)


@given(words, words)
def test_strings_act_like_a_list(here, wanted):
    strings = Strings.of(here)
    assert strings == here == list(pickle.loads(pickle.dumps(strings[::-1])))[::-1]
    assert strings.find(Strings.of(wanted)).tolist() == [here.index(w) if w in here else -1 for w in wanted]
    assert strings.repeats().tolist() == [i for i, word in enumerate(here) if word in here[:i]]
    distinct, numbers = strings.unique()
    assert distinct == list(dict.fromkeys(here)) and distinct.take(numbers) == here
    assert Strings.concat([strings[::2], Strings.of(wanted)]) == here[::2] + wanted


@pytest.mark.parametrize("odd", ["a", "é", "\udcff", "a\0b"])
def test_many_strings_come_back_in_any_order(odd):
    texts, order = [odd, *(str(i) * (i % 3) for i in range(5000))], np.arange(5001)[::-1]
    assert list(Strings.of(texts).take(order)) == texts[::-1]


@given(some.lists(some.integers(0, 2**63 - 1)))
def test_numbers(numbers):
    assert Strings.numbers(np.array(numbers, np.int64)) == list(map(str, numbers))


@given(some.text("ab \t\r\n", max_size=40))
def test_lines(text):
    lines = split_lines(encode("\ufeff" + text), "list")
    assert lines == [line.strip() for line in text.splitlines() if line.strip()]
    assert list(zip(*lines.split(), strict=True)) == [(*line.split(maxsplit=1), "")[:2] for line in lines]
