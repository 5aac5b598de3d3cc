"""Round trips keep every value, and the real tools read what is written."""

import json
import os
import subprocess
import tarfile

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis.extra.numpy import arrays

import stoker as st
from tests.kaldi.writing import MADE_BY_KALDI, floats, matrices, write_table


def speech(count=20):
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 30, count)
    feats = [(rng.standard_normal((n, 3)) * 10.0 ** rng.integers(-9, 9)).astype(np.float32) for n in lengths]
    return st.from_arrays(
        feats=feats,
        labels=[rng.integers(3, size=n) * 4 for n in lengths],
        ids=[f"ü-{i}" for i in range(count)],
    )


def read_back(form, folder):
    if form == "kaldi":
        return st.join(**{name: st.read_kaldi(f"{folder}/{name}.scp") for name in ("feats", "labels")})
    if form == "htk":
        labels = st.read_mlf(f"{folder}/labels*.mlf", next(folder.glob("labels*.states")))
        return st.join(feats=st.read_htk(folder / "feats.scp"), labels=labels)
    source = getattr(st, f"read_{form}")(f"{folder}/data*")
    return source.map(lambda record: {name.partition(".")[0]: value for name, value in record.items()})


def plain(source):
    def listed(value):
        value = value.toarray() if scipy.sparse.issparse(value) else value
        return value.tolist() if isinstance(value, np.ndarray) else value

    return [{name: listed(value) for name, value in record.items()} for record in source]


FORMATS = ["kaldi", "htk", "ctf", "cbf", "webdataset"]


@pytest.mark.parametrize("parts", [1, 3])
def test_values_survive_a_trip_through_every_format(tmp_path, parts):
    source = original = speech()
    for form in FORMATS * 2:
        st.convert(
            source, folder := tmp_path / f"{form} {len(os.listdir(tmp_path))}", format=form, parts=parts
        )
        before, source = source, read_back(form, folder)
        assert plain(source) == plain(original)
        assert list(source.ids) == (list(map(str, range(20))) if form in ("ctf", "cbf") else list(before.ids))


@given(arrays(np.uint32, (40, 5)))
def test_text_keeps_every_float(tmp_path_factory, bits):
    folder, values = tmp_path_factory.mktemp("text"), bits.view(np.float32)
    source = st.from_arrays(data=[values, values[:2]])
    st.convert(source, folder / "a.ctf")
    st.convert(source, f"ark,t:{folder}/a.ark")
    printed = [line.split()[2:] for line in (folder / "a.ctf").read_text().splitlines()[:40]]
    for found in (
        np.array(printed, np.float32),
        st.read_ctf(folder / "a.ctf")[0]["data"],
        st.read_kaldi(folder / "a.ark")[0]["data"],
    ):
        assert (
            np.array_equal(found, values, equal_nan=True)
            and (np.signbit(found) == np.signbit(values))[values == 0].all()
        )


@pytest.mark.parametrize("text", ["", ",t"])
@pytest.mark.parametrize(
    "values",
    [
        [np.ones((2, 3), np.float32), np.zeros((0, 3), np.float32)],
        [np.arange(3.0), np.arange(4.0)],
        np.eye(2, 3, dtype=np.float32),
        [np.array([5, -1]), np.zeros(0, np.int64)],
        [7, 8],
        [0.5, 2.0],
        ["two words", ""],
        [scipy.sparse.csr_matrix([[0, 0.5], [0, 0], [1, 2]]), scipy.sparse.csr_matrix((0, 2))],
    ],
)
def test_every_kind_of_kaldi_table(tmp_path, values, text):
    source = st.from_arrays(data=values)
    st.convert(source, f"ark,scp{text}:{tmp_path}/a.ark,{tmp_path}/a.scp")
    assert (
        plain(st.read_kaldi(tmp_path / "a.ark")) == plain(st.read_kaldi(tmp_path / "a.scp")) == plain(source)
    )


def test_compressed_bytes_are_kaldis_and_pipes_work_at_both_ends(tmp_path):
    write_table(tmp_path / "in.ark", {key: floats(value) for key, value in matrices([12]).items()})
    st.convert(st.read_kaldi(f"ark:cat {tmp_path}/in.ark |"), f"ark:| cat > {tmp_path}/out", compress=True)
    written = (tmp_path / "out").read_bytes()
    assert len(written) > 100 and (MADE_BY_KALDI / "mixed.ark").read_bytes().startswith(written)


@pytest.mark.parametrize("form", ["ctf", "cbf"])
def test_sparse_streams_and_unequal_lengths(tmp_path, form):
    bags = [scipy.sparse.random(n, 6, 0.5, "csr", np.float32, np.random.default_rng(n)) for n in (3, 1, 5)]
    source = st.from_arrays(bag=bags, vector=np.eye(3, dtype=np.float32), label=[2, 0, 1])
    [path] = st.convert(source, tmp_path / f"a.{form}")
    assert plain(getattr(st, f"read_{form}")(path, dims={"bag": 6})) == plain(source)


def test_shards_keep_audio_text_and_image_files(tmp_path, caplog):
    import cv2
    import soundfile

    rng = np.random.default_rng(0)
    for name, subtype in (("sp0.9-a", "PCM_16"), ("b", "FLOAT")):
        soundfile.write(tmp_path / f"{name}.wav", rng.uniform(-1, 1, 900), 8000, subtype)
    cv2.imwrite(str(tmp_path / "a.jpg"), rng.integers(255, size=(9, 9, 3), dtype=np.uint8))
    (tmp_path / "map.txt").write_text("sp0.9-a\t.../a.jpg\t3\nb\t.../a.jpg\t1\n")
    extra = st.from_arrays(txt=["é", ""], note=[{"a": [1]}, {}], ids=["sp0.9-a", "b"])
    source = st.join(extra, st.read_audio(tmp_path / "*.wav"), st.read_images(tmp_path / "map.txt"))
    shard = st.read_webdataset(st.convert(source, tmp_path / "a.tar"))
    assert list(shard.streams) == ["txt", "note.json", "audio.wav", "image.jpg", "label.cls"]
    assert [list(r.values()) for r in plain(shard)] == [list(r.values()) for r in plain(source)]
    assert list(shard.ids) == ["sp0_9-a", "b"] and "'sp0.9-a' are written as 'sp0_9-a'" in caplog.text


def test_shuffled_parts_hold_each_record_once(tmp_path):
    orders = []
    for seed in (0, 0, 1):
        st.convert(
            speech(), tmp_path / f"{len(orders)}/a.ark", streams=["feats"], parts=4, shuffle=True, seed=seed
        )
        orders.append(list(st.read_kaldi(f"{tmp_path}/{len(orders)}/a.*.ark").ids))
    assert orders[0] == orders[1] != orders[2] and sorted(orders[2]) == sorted(speech().ids)
    with pytest.raises(st.StokerError, match=r"a.4.ark is left from a run with more parts"):
        st.convert(speech(), tmp_path / "0/a.ark", streams=["feats"], parts=3)


@pytest.mark.parametrize(
    ("streams", "name", "problem"),
    [
        ({"x": ["a", "b"]}, "a.ctf", "CTF cannot hold stream 'x', which is text"),
        ({"x": scipy.sparse.eye(2)}, "a.htk", "HTK cannot hold stream 'x'"),
        ({"x": scipy.sparse.eye(2)}, "a.tar", "WebDataset cannot hold"),
        ({"x": np.ones((2, 2, 2, 2))}, "a.ark", "Kaldi table cannot hold"),
        ({"x": [np.ones(1), np.ones(0)]}, "a.cbf", "record '1', which has no frames"),
        ({"x": [1, 2], "ids": ["a", "b c"]}, "a.ark", "'b c'"),
        ({"x": [1, 2], "ids": ["a", "a"]}, "a.htk", "more than once"),
        ({"x": [1, 2], "ids": ["a.b", "a_b"]}, "a.tar", "distinct ids"),
        ({"x": [0.5, 0.1]}, "a.cbf", "record '1' has the value 0.1"),
        ({"x": [0, -100]}, "a.ctf", "no class number"),
        ({"x": ["a", "b\nc"]}, "a.ark", "line break"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_and_nothing_is_left(tmp_path, streams, name, problem):
    with pytest.raises(st.StokerError, match=problem):
        st.convert(st.from_arrays(**streams), tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("form", ["kaldi", "htk", "ctf", "cbf", "webdataset", "parquet"])
@pytest.mark.parametrize("parts", [1, 2])
def test_the_index_is_saved(tmp_path, form, parts):
    st.convert(speech(), tmp_path, format=form, parts=parts)
    assert len([*tmp_path.glob("stoker-*.index")]) == (
        {"kaldi": 2, "htk": 1}.get(form, 0) * len(speech().streams) or 1
    )


def test_a_source_is_not_overwritten(tmp_path):
    paths = st.convert(speech(), tmp_path / "a.ark", streams=["feats"], parts=2)
    with pytest.raises(st.StokerError, match="both read and written"):
        st.convert(st.read_kaldi(paths[-1]), tmp_path / "a.ark", parts=2, shuffle=True)


def test_real_kaldi_reads_it(tmp_path, kaldi_bin):
    source = speech().map(lambda r: {**r, "post": scipy.sparse.csr_matrix(np.eye(9)[r["labels"]] / 2)})
    for name, tool in {"feats": "copy-feats", "labels": "copy-int-vector", "post": "copy-post"}.items():
        for flags in ("ark,scp", "ark,scp,t"):
            st.convert(source, f"{flags}:{tmp_path}/a.ark,{tmp_path}/a.scp", streams=[name])
            copied = subprocess.run(
                [kaldi_bin / tool, f"scp:{tmp_path}/a.scp", "ark:-"], capture_output=True, check=True
            )
            st.convert(source, f"ark:{tmp_path}/b.ark", streams=[name])
            assert copied.stdout == (tmp_path / "b.ark").read_bytes()


CNTK = """
import json, cntk
from cntk.io import *
both = StreamDefs(feats=StreamDef("feats", 3), labels=StreamDef("labels", 9, True))
htk = [HTKFeatureDeserializer(StreamDefs(feats=StreamDef(shape=3, scp="htk/feats.scp"))),
       HTKMLFDeserializer("htk/labels.states", StreamDefs(labels=StreamDef(shape=9, mlf="htk/labels.mlf")))]
for parts in CTFDeserializer("ctf/data.ctf", both), CBFDeserializer("cbf/data.cbf"), htk:
    source = MinibatchSource(parts, randomize=False, max_sweeps=1)
    batch = source.next_minibatch(10000)
    feats = batch[source["feats"]].as_sequences(cntk.sequence.input_variable(3))
    labels = batch[source["labels"]].as_sequences(cntk.sequence.input_variable(9, is_sparse=True))
    print(json.dumps([{"feats": x.tolist(), "labels": y.indices.tolist()} for x, y in zip(feats, labels)]))
"""


def test_real_cntk_reads_it(tmp_path, cntk_python):
    for form in ("ctf", "cbf", "htk"):
        st.convert(speech(), f"{form}:{tmp_path}/{form}")
    done = subprocess.run([cntk_python, "-c", CNTK], cwd=tmp_path, capture_output=True, check=True)
    assert list(map(json.loads, done.stdout.splitlines())) == [plain(speech())] * 3


def test_real_webdataset_reads_it(tmp_path, peer_python):
    program = (
        "import json, sys, webdataset as w; print(json.dumps({r['__key__']: {n: r[n + '.npy'].tolist() for n in "
        "('feats', 'labels')} for r in w.WebDataset(sys.argv[1:], shardshuffle=False).decode()}))"
    )
    done = subprocess.run(
        [peer_python, "-c", program, *st.convert(speech(), tmp_path / "a.tar", parts=2)], capture_output=True
    )
    assert json.loads(done.stdout) == dict(zip(speech().ids, plain(speech()), strict=True))


def test_tar_headers_are_those_that_tarfile_writes(tmp_path):
    ids = ["a", "é", "b" * 96, "c" * 97, "d/e"]
    [path] = st.convert(st.from_arrays(txt=["x" * 511, "", "y" * 513, "z", "w"], ids=ids), tmp_path / "a.tar")
    with tarfile.open(path) as tar, open(path, "rb") as file:
        assert tar.getnames() == [f"{key}.txt" for key in ids]
        for member in tar:
            blank = tarfile.TarInfo(member.name)
            blank.size = member.size
            file.seek(member.offset)
            assert file.read(member.offset_data - member.offset) == blank.tobuf(tarfile.PAX_FORMAT, "utf-8")


def test_text_is_short_where_that_is_exact(tmp_path):
    words = "0.1 -12.5 3 -0 1e+20 1.401298e-45 3.40282347e38 11.8148355 -1.32071516e-2 inf"
    st.convert(st.from_arrays(x=np.array([words.split()], np.float32)), tmp_path / "a.ctf")
    assert (tmp_path / "a.ctf").read_text() == f"0 |x {words}\n"
