import pickle

import numpy as np
import pytest

import stoker as st
from stoker.transforms import Tokenize

TEXTS = ["one", "", "é b c", "a much longer line", "one"]


def encode(text):
    return list(text.encode())


def test_tokens_are_counted_by_filters_and_packers():
    source = pickle.loads(pickle.dumps(st.from_arrays(text=TEXTS).transform(text=Tokenize(encode))))
    assert [record["text"].tolist() for record in source] == list(map(encode, TEXTS))
    short = source.filter(min_frames=1, max_frames=6)
    batches = list(st.Reader(short, st.Buckets(max_frames=6)))
    assert sorted(sorted(batch.ids) for batch in batches) == [["0", "4"], ["2"]]
    assert all(batch["text"].data.dtype == np.int64 for batch in batches)


def test_a_mix_gets_its_own_tokens_and_counts_each_text_once():
    calls = []

    def counting(text):
        calls.append(text)
        return encode(text)

    parts = {name: st.from_arrays(text=[name * n for n in range(1, 9)]) for name in "ab"}
    reader = st.Reader(st.mix(parts).transform(text=Tokenize(counting)), st.Buckets(max_frames=20))
    calls.clear()
    rows = 0
    for batch in (batch for _ in range(3) for batch in reader):
        for key, corpus, data, length in zip(batch.ids, batch.corpus, *batch["text"], strict=True):
            assert data[:length].tolist() == encode(corpus * (int(key[-1]) + 1))
            rows += 1
    assert rows == 48 and len(calls) <= rows + 16  # The reader may have begun a fourth epoch.


def test_a_stream_of_records_is_tokenized():
    source = st.from_iterable([{"text": text} for text in TEXTS]).transform(text=Tokenize(encode))
    assert [record["text"].tolist() for record in source] == list(map(encode, TEXTS))


def test_missing_texts_are_refused_until_they_are_left_out():
    source = st.from_arrays(text=[None, "ab"])
    with pytest.raises(st.StokerError, match="'0' is None"):
        source.transform(text=Tokenize(encode))
    assert source.filter(ids=["1"]).transform(text=Tokenize(encode))[0]["text"].tolist() == [97, 98]


def test_functions_that_do_not_tokenize_are_refused():
    source, sizes = st.from_arrays(text=["a"]), iter(range(1, 99))
    with pytest.raises(TypeError, match="whole numbers"):
        source.transform(text=Tokenize(str.split))
    with pytest.raises(ValueError, match="needs text"):
        source.transform(text=[Tokenize(encode), Tokenize(encode)])
    with pytest.raises(st.StokerError, match="another number of tokens"):
        source.transform(text=Tokenize(lambda text: [0] * next(sizes)))[0]
