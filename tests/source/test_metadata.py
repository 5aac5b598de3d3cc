from collections import Counter

import numpy as np
import pytest

import stoker as st
from tests.audio.making import write
from tests.reader.corpora import Counting, corpus, stream


def described(count=40, speakers=10):
    heavy = Counting([1 + i % 5 for i in range(count)])
    light = st.from_arrays(
        speaker=[f"s{i * 7 % speakers}" for i in range(count)], age=np.arange(count) + 20, ids=heavy.ids
    )
    heavy.reads.clear()
    return st.join(heavy, light), heavy.reads


def test_metadata_is_used_without_decoding():
    source, reads = described()
    chosen = source.filter(where=lambda r: r["speaker"] == "s7" and r["age"] > 25 and r["length"] == 2)
    assert chosen.column("speaker") == ["s7"] * 3 and chosen.column("age").tolist() == [31, 41, 51]
    assert list(source.filter(where=lambda r: r["id"].endswith("39")).ids) == ["u39"]
    assert len(source.to_classes("speaker").split(0.2, by="speaker")[1]) == 8 and not reads
    with pytest.raises(KeyError, match=r"without decoding.*'speaker'.*not 'x'"):
        source.filter(where=lambda r: r["x"])


def test_column_gives_any_stream_of_any_source():
    for source in (corpus([1, 2] * 200), stream([1, 2] * 200)):
        assert [y.tolist() for y in source.column("y")[-2:]] == [[398_000], [399_000, 399_001]]
    with pytest.raises(st.FormatError, match="'u1'"):
        Counting([1, 1], bad=[1]).column("x")


def test_seconds_follow_each_records_own_rate(tmp_path):
    import soundfile

    for name, rate, seconds in [("a", 8000, 1), ("b", 16000, 0.5), ("c", 16000, 2)]:
        soundfile.write(tmp_path / f"{name}.wav", np.zeros(int(rate * seconds)), rate)
    source = st.read_audio(tmp_path).rename(audio="wave").select("wave")
    assert list(source.filter(min_seconds=1).ids) == ["a", "c"]
    assert list(source.filter(max_seconds=1).ids) == ["a", "b"]
    assert list(source.filter(where=lambda r: r["seconds"] == 0.5).ids) == ["b"]
    assert [len(record["wave"]) for record in source.random_crop(seconds=0.25)] == [2000, 4000, 4000]
    with pytest.raises(ValueError, match="rate of 'x' is not known"):
        corpus([1]).filter(max_seconds=1)


def test_selected_and_renamed_streams_keep_their_rate(tmp_path):
    write(tmp_path / "a.wav", 10)
    source = st.join(st.read_audio(tmp_path), st.from_arrays(n=[1], ids=["a"]))
    assert (
        source.rename({"audio": "x"}).select(["n", "x"]).streams["x"].rate == source.streams["audio"].rate > 0
    )
    with pytest.raises(ValueError, match="a name of its own"):
        source.rename(audio="n")
    with pytest.raises(ValueError, match="no stream 'text'"):
        source.select("text")


def test_text_has_no_frames_to_count():
    with pytest.raises(ValueError, match="no frames to count"):
        st.from_arrays(text=["abc"]).filter(max_frames=2)


def test_ids_that_match_nothing_are_reported(caplog, tmp_path):
    source, ids = corpus([1] * 20), [f"u{i}" for i in range(12)]
    assert len(source.filter(ids=[*ids, "v1"])) == 12 and "['v1']" in caplog.text
    with pytest.raises(st.StokerError, match=r"1 of the 2 ids.*\['v1'\].*'u0'.*missing='drop'"):
        source.filter(ids=["u1", "v1"])
    with pytest.raises(st.StokerError, match="match no record"):
        list(st.Reader(stream([1] * 3).filter(ids=["u1", "v1"]), st.Sequences(2)))
    assert len(source.filter(ids=["u1", "v1"], missing="drop")) == 1
    assert list(st.mix({"a": source}, epoch_records=1).filter(ids=ids).streams) == ["x", "y", "s"]
    with pytest.raises(ValueError, match="ids of chunks change"):
        source.chunks(1).filter(ids=["u0-0"])
    (tmp_path / "list").write_bytes(b"\xef\xbb\xbfu3\r\n\r\nu1 \r\nu2")
    with open(tmp_path / "list", encoding="utf-8") as lines:
        assert list(source.filter(ids=lines).ids) == ["u1", "u2", "u3"]


def test_a_split_keeps_speakers_apart_whatever_the_order_and_the_epoch():
    source, _ = described(400, 41)
    rest, part = source.split(0.1, by="speaker")
    assert sorted([*rest.ids, *part.ids]) == sorted(source.ids) and abs(len(part) - 40) <= 5
    speakers = set(part.column("speaker"))
    assert speakers.isdisjoint(rest.column("speaker"))
    assert speakers != set(source.split(0.1, by="speaker", seed=1)[1].column("speaker"))
    turned = st.concat(source.filter(min_frames=3), source.filter(max_frames=2))
    sampled = st.Reader(st.mix({"a": turned}, epoch_records=200).split(0.1, by="speaker")[1], st.Sequences(9))
    assert {name for _ in range(2) for batch in sampled for name in batch["speaker"].data} == speakers


def test_a_split_leaves_neither_side_empty():
    assert [len(side) for side in corpus([1] * 100).split(0.05)] == [95, 5]
    assert [len(side) for share in (0.01, 0.99) for side in corpus([1] * 3).split(share)] == [2, 1, 1, 2]
    with pytest.raises(st.StokerError, match="two or more"):
        described(5, 1)[0].split(0.5, by="speaker")


def test_classes_have_a_stable_list_of_names():
    train = st.from_arrays(word=["yes", "no", "maybe", "no"]).to_classes("word")
    names = train.streams["word"].names
    assert names == ("maybe", "no", "yes") and train.streams["word"].classes == 3
    assert st.Reader(train, st.Sequences(4), shuffle=False)[0]["word"].data.tolist() == [2, 1, 0, 1]
    test = st.from_iterable([{"word": "yes"}]).to_classes("word", names=names)
    assert test.column("word").tolist() == [2]
    with pytest.raises(st.StokerError, match="record '0' has the word 'never'"):
        st.from_arrays(word=["never"]).to_classes("word", names=names)
    assert st.from_arrays(age=[10, 9, 10]).to_classes("age").streams["age"].names == ("9", "10")


def test_classes_mean_the_same_in_every_epoch_and_corpus():
    words = st.from_arrays(word=list("abcdefgh"))
    reader = st.Reader(st.mix({"a": words}, epoch_records=2).to_classes("word"), st.Sequences(2))
    seen = Counter(pair for _ in range(4) for b in reader for pair in zip(b.ids, b["word"].data, strict=True))
    assert seen == {(str(i), i): 1 for i in range(8)}
    a, b = words.to_classes("word"), words.filter(ids=["7"]).to_classes("word")
    for combine in (lambda: st.concat(a, b), lambda: st.mix({"a": a, "b": b})):
        with pytest.raises(st.StokerError, match="'word' is one of"):
            combine()
    assert st.mix({"a": a, "b": b}, batches="separate").streams["word"].names is None
