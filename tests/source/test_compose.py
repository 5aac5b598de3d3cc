from collections import Counter

import numpy as np
import pytest
import scipy.sparse

import stoker as st
from stoker.io.files import Files
from stoker.source.base import Indexed, files_of, runs_commands, table_of
from stoker.source.functions import Apply
from stoker.source.sequential import SequentialSource
from tests.reader.corpora import Counting, corpus, everything, seen, stream


def numbered(ids):
    return st.from_arrays(data=[np.full(2, int(key[1:])) for key in ids], ids=ids)


def keys(*span):
    return [f"u{i}" for i in range(*span)]


def noise(x, rng):
    return x + rng.random(x.shape, np.float32)


def test_join_matches_by_id_and_reports_once(caplog):
    joined = st.join(a=numbered(keys(20)), b=numbered(keys(25, 1, -1)))
    reader = st.Reader(joined.transform(a=lambda x, rng: x), st.Sequences(5))
    for _ in range(2):
        assert all(np.array_equal(batch["a"].data, batch["b"].data) for batch in reader)
    assert list(joined.ids) == keys(2, 20) and reader.stats.left_out == {"no partner": 2}
    [message] = caplog.messages
    assert "2 of the 20 records" in message and "['u0', 'u1']" in message


def test_losing_over_a_tenth_shows_a_key_from_each_side():
    a, b = numbered(keys(10)), numbered([*keys(8), "v8"])
    with pytest.raises(st.StokerError, match=r"\['u8', 'u9'\].*\['v8'\].*missing='drop'"):
        st.join(a=a, b=b)
    assert len(st.join(a=a, b=b, missing="drop")) == 8
    with pytest.raises(st.StokerError, match="no partner"):
        st.join(a=a, b=numbered(["v1"]), missing="drop")


def test_an_ambiguous_partner_is_an_error():
    with pytest.raises(st.StokerError, match="'u1' more than once"):
        st.join(a=numbered(keys(3)), b=numbered([*keys(3), "u1"]))
    with pytest.raises(st.StokerError, match=r"'u1' more than once.*same record of 'b'"):
        st.join(a=st.concat(numbered(keys(2)), numbered(["u1"])), b=numbered(keys(3)))
    assert len(st.join(a=numbered(["u1"]), b=numbered(["u1", "u5", "u5"]))) == 1


def test_the_repeats_of_a_mix_may_share_a_partner_but_equal_ids_of_two_corpora_may_not():
    often = st.join(st.mix({"a": corpus([1, 2])}, epoch_records=6), label=numbered(keys(2)))
    assert sorted((key, record["label"][0]) for key, record in zip(often.ids, often, strict=True)) == sorted(
        [("u0", 0), ("u1", 1)] * 3
    )
    seldom = st.mix({"a": corpus([1] * 50), "b": corpus([1] * 50)}, epoch_records=2)
    with pytest.raises(st.StokerError, match="more than once"):
        st.join(seldom, label=numbered(keys(50)))


def test_a_join_refuses_partners_that_change_by_epoch():
    with pytest.raises(ValueError, match="must come first"):
        st.join(numbered(keys(9)), st.mix({"a": corpus([1] * 9)}, epoch_records=9))
    with pytest.raises(ValueError, match="before cutting"):
        st.join(corpus([4]).chunks(2), numbered(keys(1)))


def test_every_batch_of_a_sequential_source_and_a_mix_has_weights():
    mixed = st.mix({"a": corpus([2] * 5)}, loss_weights={"a": 3})
    for parts in ([stream([2] * 600), mixed], [mixed, stream([2] * 600)]):
        batches = list(st.Reader(st.concat(*parts), st.Sequences(4), window_frames=16))
        rows = Counter(row for b in batches for row in zip(b.corpus, b.weights.tolist(), strict=True))
        assert rows == {("", 1): 600, ("a", 3): 5}


def _equal_ids():
    one, twice = st.from_arrays(x=np.zeros(3)), st.from_arrays(x=np.zeros(4), ids="abab")
    piped = st.from_iterable([{"id": str(i % 7), "x": 0.0} for i in range(600)])
    return {
        "one source": twice,
        "concat": st.concat(one, one, st.concat(one, one)),
        "concat after transforms": st.concat(*[st.concat(one, one).transform(x=lambda x, rng: x)] * 2),
        "concat of mixes": st.concat(*[st.mix({"a": twice}, epoch_records=9)] * 2),
        "mix of mixes": st.mix({"a": st.mix({"a": one}, epoch_records=7)}, epoch_records=30),
        "sequential": st.concat(piped, one, piped),
    }


@pytest.mark.parametrize("name", _equal_ids())
@pytest.mark.parametrize("how", ["transform", "map"])
def test_equal_ids_get_their_own_random_numbers(name, how):
    source = _equal_ids()[name]
    if how == "map":
        source = source.map(lambda record, rng: {"x": rng.random()})
    else:
        source = source.transform(x=lambda x, rng: rng.random())
    reader = st.Reader(source, st.Sequences(64))
    draws = [x for _ in range(2) for batch in reader for x in batch["x"].data.tolist()]
    assert len(set(draws)) == len(draws)


def test_join_needs_distinct_stream_names():
    with pytest.raises(ValueError, match="several sources have a stream 'data'"):
        st.join(numbered(keys(2)), numbered(keys(2)))
    with pytest.raises(ValueError, match="names one stream"):
        st.join(a=corpus([1]))


@pytest.mark.parametrize("vectors", [np.eye(3, dtype=np.float32), list(np.eye(3, dtype=np.float32)[:, None])])
@pytest.mark.parametrize("packer", [st.Sequences(2), st.Frames(4), st.Truncated(2, 2)])
def test_broadcast_repeats_a_vector_on_every_frame(vectors, packer):
    source = st.join(corpus([3, 1, 4]), v=st.from_arrays(data=vectors, ids=keys(3)), broadcast="v")
    assert source["u2"]["v"].tolist() == [[0, 0, 1]] * 4
    for batch in st.Reader(source, packer):
        real = batch["y"].data >= 0
        assert np.array_equal(batch["v"].data[real], np.eye(3)[batch["y"].data[real] // 1000])
        assert not batch["v"].data[~real].any()


def test_broadcast_refuses_several_vectors():
    with pytest.raises(st.StokerError, match="'u0' has 2 frames of 'v'"):
        st.join(corpus([3]), v=numbered(keys(1)), broadcast="v")


@pytest.mark.parametrize("packer", [st.Buckets(max_frames=20), st.Frames(5), st.Truncated(2, 3)])
def test_concat_of_filters_is_the_whole(packer):
    lengths = [3, 9, 4, 7, 1, 8]
    parts = corpus(lengths).filter(max_frames=3), Counting(lengths).filter(min_frames=4, max_frames=7)
    for rest in (corpus(lengths), stream(lengths)):
        whole = st.concat(*parts, rest.filter(ids={"u5", "u1"}))
        assert seen(st.Reader(whole, packer)) == everything(lengths)


def test_concat_refuses_streams_that_disagree():
    with pytest.raises(
        st.StokerError, match=r"'x' is float64 \(frames, 2\) in source 1, but float64 \(frames, 3\)"
    ):
        st.concat(st.from_arrays(x=[np.ones((1, 2))]), st.from_arrays(x=[np.ones((1, 3))]))


def test_random_numbers_differ_by_record_epoch_seed_step_and_part():
    zeros = st.from_arrays(data=np.zeros((3, 1), np.float32))
    noisy = zeros.transform(data=noise)
    twice = noisy.transform(data=lambda x, rng: noise(0 * x, rng))
    draws = []
    for seed in range(2):
        pairs = (st.join(a=part, b=noisy) for part in (noisy, noisy, twice))
        reader = st.Reader(st.concat(*pairs), st.Sequences(9), seed=seed)
        for [batch] in (list(reader), list(reader)):
            draws += [*batch["a"].data.ravel(), *batch["b"].data.ravel()]
    assert len(set(draws)) == len(draws) == 72
    assert noisy.filter(ids=["2"])["2"] == noisy["2"]


def test_functions_cannot_change_the_source():
    def in_place(x, rng):
        x += 1
        return x

    for source in (corpus([2]), corpus([2]).cache(), Counting([2])):
        assert [source.transform(y=in_place)[0]["y"].tolist() for _ in range(2)] == [[1, 2]] * 2


@pytest.mark.parametrize("by", ["x", "y"])
def test_a_function_may_return_the_same_buffer_again(by):
    buffer = np.empty(2, np.int64)
    source = corpus([2, 2, 2]).transform(y=lambda y, rng: np.add(y, 1, out=buffer))
    batch = st.Reader(source, st.Sequences(3, by=by), shuffle=False)[0]
    assert batch["y"].data.tolist() == [[1, 2], [1001, 1002], [2001, 2002]]


def test_a_functions_stop_iteration_is_an_error_and_not_the_end_of_the_batch():
    source = corpus([2, 3, 2]).transform(y=lambda y, rng: y if len(y) == 2 else next(iter(())))
    with pytest.raises(RuntimeError) as caught:
        st.Reader(source, st.Sequences(3), shuffle=False)[0]
    assert isinstance(caught.value.__cause__, StopIteration) and "'u1'" in caught.value.__notes__[0]


def test_a_function_may_resize_only_streams_that_are_not_packed():
    source = corpus([4, 6]).transform(y=lambda y, rng: y[::2], x=lambda x, rng: x[:, :1].astype(np.float16))
    batch = st.Reader(source, st.Sequences(2), shuffle=False)[0]
    assert batch["y"].data.tolist() == [[0, 2, -100], [1000, 1002, 1004]] and batch["y"].lengths.tolist() == [
        2,
        3,
    ]
    assert (batch["x"].data.shape, batch["x"].data.dtype) == ((2, 6, 1), np.float16)
    for packer in (st.Sequences(max_frames=20, by="y"), st.Frames(20)):
        with pytest.raises(
            st.StokerError, match=r"record 'u0', stream 'y': the plan counts 4 frames, but there are 2"
        ):
            list(st.Reader(source, packer, shuffle=False))


def test_a_function_may_not_change_type_between_records():
    source = corpus([1, 2]).transform(y=lambda y, rng: y if len(y) == 1 else y / 2)
    with pytest.raises(st.StokerError, match=r"'u1'.*expected int64.*found float64"):
        list(st.Reader(source, st.Sequences(2)))


def test_text_becomes_tokens():
    source = st.from_arrays(x=[np.ones(2)] * 3, text=["", "hi", "you"])
    assert st.Reader(source, st.Sequences(3), shuffle=False)[0]["text"].data == ["", "hi", "you"]
    batch = st.Reader(
        source.transform(text=lambda text, rng: list(text.encode())), st.Sequences(3), shuffle=False
    )[0]
    assert batch["text"].data.tolist() == [[-100] * 3, [104, 105, -100], [121, 111, 117]]


@pytest.mark.parametrize("packer", [st.Sequences(2), st.Frames(3)])
def test_map_sees_each_whole_record_once(packer):
    calls = []

    def combine(record):
        calls.append(1)
        return {"sum": record["x"][:, 1] + record["y"], "size": len(record["y"]), "note": "n"}

    reader = st.Reader(corpus([2, 4]).map(combine), packer, shuffle=False)
    calls.clear()
    batches = list(reader)
    assert len(calls) == 2 and list(batches[0]) == ["sum", "size", "note"]
    assert [v for batch in batches for v in batch["sum"].data.ravel() if v] == [2, 1000, 1002, 1004, 1006]
    assert batches[-1]["size"].data[-1] == 4


def test_map_can_see_the_id_and_an_rng():
    def tagged(record, rng, id, scale=2):
        return {"tag": id * scale, "draw": rng.random()}

    source = corpus([1, 2]).map(tagged)
    assert source["u1"]["tag"] == "u1u1" and source["u1"]["draw"] != source["u0"]["draw"]
    assert corpus([1, 2]).filter(ids=["u1"]).map(tagged)[0] == source["u1"]


def test_a_function_that_keeps_the_lengths_need_not_declare_them():
    base = corpus([10, 20, 30])
    for source in (base.transform(x=lambda x, rng: x + rng.random()), base.map(lambda r: {**r, "n": 1})):
        assert [len(record["x"]) for record in source.filter(max_frames=25)] == [10, 20]
        assert len(st.mix({"a": source}, temperature=2, by="x")) == 3


def test_a_filter_never_passes_a_record_by_a_length_that_it_has_lost():
    source = corpus([5] * 99 + [30])
    with pytest.raises(ValueError, match="changes the lengths"):
        source.transform(x=lambda x, rng: x[:9]).filter(max_frames=9)
    one_grows = source.transform(x=lambda x, rng: np.tile(x, (1 + (x[0, 0] == 1), 1))).filter(max_frames=9)
    for read in (list, lambda source: list(st.Reader(source, st.Sequences(4)))):
        with pytest.raises(st.StokerError, match=r"'u1'.*counts 5 frames, but there are 10"):
            read(one_grows)


def test_map_hands_over_id_and_rng_unless_the_function_has_values_for_them():
    def function(record, rng=None, id="own"):
        return {"id": id, "value": rng.random()}

    assert corpus([1]).map(function)[0]["id"] == "own"


def test_lengths_after_a_function_count_only_if_they_are_declared():
    def tripled(y, rng=None):
        return np.repeat(y, 3)

    def record_tripled(record):
        return {"y": tripled(record["y"]), "z": record["x"], "head": record["y"][:1]}

    base = corpus([10, 20, 30])
    for unknown in (base.transform(y=tripled), base.map(record_tripled)):
        with pytest.raises(ValueError, match=r"changes the lengths of 'y'.*Apply"):
            unknown.filter(max_frames=35, by="y")
        with pytest.raises(ValueError, match="changes the lengths"):
            st.mix({"a": unknown}, temperature=2, by="y")
    mapped = base.map(record_tripled, lengths={"y": lambda n: 3 * n, "z": "x", "head": 1})
    assert list(mapped.filter(min_frames=20, by="z").filter(max_frames=1, by="head").ids) == ["u1", "u2"]
    for known in (base.transform(y=Apply(tripled, length=lambda n: 3 * n)), mapped):
        assert list(known.filter(max_frames=35, by="y").ids) == ["u0"]
        batches = st.Reader(known, st.Buckets(max_frames=100, by="y"))
        assert sorted(batch["y"].data.shape for batch in batches) == [(1, 30), (1, 60), (1, 90)]


def test_a_declared_length_is_checked():
    for source in (
        corpus([2, 3]).transform(y=Apply(lambda y, rng: y, length=2)),
        corpus([2, 3]).map(dict, lengths={"y": 2}),
    ):
        with pytest.raises(
            st.StokerError, match="'u1', stream 'y': the plan counts 2 frames, but there are 3"
        ):
            list(st.Reader(source, st.Sequences(2)))


def test_a_data_loader_gets_only_a_source_that_is_the_same_in_every_epoch():
    from torch.utils.data import DataLoader

    base = corpus([4, 4]).select("x", "y")
    [batch] = DataLoader(base.transform(y=lambda y, rng: y + 1), batch_size=2)
    assert batch["y"][:, 0].tolist() == [1, 1001]
    for source in (base.transform(x=noise), base.random_crop(2), st.mix({"a": base}, epoch_records=1)):
        with pytest.raises(TypeError, match="changes from epoch to epoch"):
            list(DataLoader(source, batch_size=2))


def test_a_source_knows_its_files_through_every_composition(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = table_of(corpus([4, 4]))
    listed, piped = Indexed(table, reads=["a.scp", Files.open(["b.ark"])]), Indexed(table, commands=True)
    lines = SequentialSource("c", lambda: iter([table]), reads="s3://bucket/c.gz")
    monkeypatch.chdir("/")
    mixed = st.mix({"a": listed.map(lambda record: record).cache(), "b": piped}, temperature=2)
    source = st.concat(mixed, lines).filter(max_frames=9).chunks(2)
    assert set(files_of(source)) == {f"{tmp_path}/a.scp", f"{tmp_path}/b.ark", "s3://bucket/c.gz"}
    assert runs_commands(source) and not runs_commands(listed)


def test_a_source_knows_the_files_that_a_users_code_refers_to(tmp_path):
    paths = [tmp_path / name for name in ("own.bin", "mapped.npy", "noise.ark")]
    paths[0].touch()
    np.save(paths[1], np.zeros(3))
    own, noises = Counting([2]), Indexed(table_of(corpus([2])), reads=paths[2])
    own.shards, own.table = [str(paths[0]), "no file"], np.load(paths[1], mmap_mode="r")
    source = own.transform(x=lambda x, rng: x + noises[0]["x"])
    assert set(files_of(source)) == set(map(str, paths))


def test_a_filter_of_a_random_source_asks_about_each_record_once():
    asked = []
    joined = st.join(corpus([2] * 20).transform(x=noise), label=numbered(keys(19)))
    reader = st.Reader(joined.filter(where=lambda record: not asked.append(record["id"])), st.Sequences(19))
    assert [len(list(reader)) for _ in range(3)] == [1] * 3 and asked == keys(19)


def test_from_arrays_takes_every_kind_of_value():
    images = [np.zeros((2, n, 3), np.uint8) for n in (4, 4, 5)]
    source = st.from_arrays(
        row=np.ones((3, 2), ">f4"), label=[4, 5, 6], bag=scipy.sparse.eye(3), image=images
    )
    assert [str(s) for s in source.streams.values()] == [
        "float32 (2)",
        "int64 ()",
        "sparse float32 (3)",
        "uint8 (...)",
    ]
    batch = st.Reader(source, st.Sequences(2), shuffle=False)[0]
    assert repr(batch) == "Batch(row: (2, 2), label: (2,), bag: (2, 3), image: (2, 2, 4, 3))"
    assert batch["row"].data.tolist() == [[1, 1]] * 2 and batch["label"].lengths.tolist() == [1, 1]
    with pytest.raises(st.StokerError, match="must have one shape"):
        st.Reader(source, st.Sequences(3))[0]
    with pytest.raises(st.StokerError, match=r"record '1', stream 'x'"):
        st.from_arrays(x=[np.ones((2, 3)), np.ones((2, 4))])
    with pytest.raises(KeyError, match="no record has the id"):
        source["9"]


def test_a_users_index_must_tell_the_truth():
    source = Counting([2, 3])
    len(source)
    source.lengths = [2, 4]
    with pytest.raises(st.StokerError, match="'u1', stream 'x': the plan counts 3 frames, but there are 4"):
        list(st.Reader(source, st.Sequences(2)))


@pytest.mark.parametrize("form", ["function", "generator", "expression", "source"])
def test_an_iterable_is_not_written_over_the_file_that_it_reads(form, tmp_path):
    table = f"ark:{tmp_path}/a.ark"
    st.convert(corpus([3, 4]).select("x"), table)
    source, before = st.read_kaldi(table), (tmp_path / "a.ark").read_bytes()

    def halved():
        for record in source:
            yield {"data": record["data"][::2]}

    forms = {"function": halved, "generator": halved(), "expression": (r for r in source), "source": source}
    with pytest.raises((st.StokerError, ValueError), match=r"a\.ark"):
        st.convert(st.from_iterable(forms[form]), table)
    assert (tmp_path / "a.ark").read_bytes() == before


@pytest.mark.parametrize("form", ["literal", "computed", "late", "command", "where"])
def test_a_file_that_is_opened_on_the_way_is_not_written_over(form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    st.convert(corpus([3, 4]).select("x"), "a.ark")
    before = (tmp_path / "a.ark").read_bytes()

    def records(stem, first):
        yield from [{"data": corpus([3])[0]["x"]}] * first
        yield from st.read_kaldi(f"ark:{stem}.ark")

    source = {
        "literal": lambda: corpus([3]).map(lambda _: st.read_kaldi("ark:a.ark")[0]),
        "where": lambda: corpus([3]).select("x").filter(where=lambda _: len(st.read_kaldi("ark:a.ark"))),
        "computed": lambda: st.from_iterable(records("a", 0)),
        "late": lambda: st.from_iterable(records("a", 600)),
        "command": lambda: st.read_kaldi("ark:cat a.ark |"),
    }[form]()
    with pytest.raises(st.StokerError, match=r"a\.ark is both read and written"):
        st.convert(source, "a.ark")
    assert (tmp_path / "a.ark").read_bytes() == before
