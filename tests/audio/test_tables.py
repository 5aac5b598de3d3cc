"""Lists with a row for each record, tarred sets, folders, and Shar that we write."""

import csv
import io
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import stoker as st
from stoker.io.index import saving_indexes
from stoker.source.base import files_of
from tests.audio.making import jsonl, lhotse_recording, rows, write
from tests.audio.test_containers import signal, write_with_av
from tests.shards.servers import serving
from tests.shards.tars import tar


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def clips(tmp_path):
    return {name: write(tmp_path / f"data/clips/{name}.flac", 8000, seed=i) for i, name in enumerate("abc")}


def read(content, name="data/list.csv", **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return st.read_audio(name, **options)


def column(source, name):
    return [np.asarray(record[name]).item() for record in source]


@pytest.mark.parametrize(
    "texts", [["two\nlines", "a\ttab", 'both\t"and"\n\nmore'], ["plain", '"', '"said"\n"again"']]
)
def test_breaks_in_the_cells_of_a_tsv(clips, texts):
    content = io.StringIO()
    listed = [(f"{name}.flac", text, 1) for name, text in zip(clips, texts, strict=True)]
    csv.writer(content, "excel-tab").writerows([("path", "text", "n"), *listed])
    assert column(read(content.getvalue(), "data/list.tsv"), "text") == texts


def test_quotes_that_only_seem_to_span_rows(clips):
    source = read('path\ttext\na.flac\t"It goes on\nb.flac\tand ends"\n', "data/list.tsv")
    assert column(source, "text") == ['"It goes on', 'and ends"']


def test_common_voice(clips):
    sentences = ['"It never closes', 'she said, "no".', '"Quoted"']
    lines = ["client_id\tpath\tsentence\tup_votes\tage\tlocale"]
    lines += [
        f"007\t{name}.flac\t{text}\t{i}\t\ten"
        for i, (name, text) in enumerate(zip(clips, sentences, strict=True))
    ]
    source = read("\n".join(lines), "data/validated.TSV")
    assert_equal(rows(st.Reader(source, st.Sequences(2))), clips)
    assert column(source, "text") == sentences
    assert (column(source, "speaker"), column(source, "language")) == (["007"] * 3, ["en"] * 3)
    assert source.filter(where=lambda record: record["up_votes"] > 0).ids == ["b", "c"]


@pytest.mark.parametrize(
    "content",
    [
        'path,text,snr\na.flac,"één, twee",1.5\nb.flac,"""x""",2\n',
        '\ufeffpath;text;snr\r\n;;\r\na.flac;één, twee;1,5\r\n\r\nb.flac;"""x""";2',
        'sep=;\nMy corpus;;\n\nPath;Text;snr;\na.flac;één, twee;1,5;\nb.flac;"""x""";2;\n;;;\n',
        'Title, with a comma\npath\ttext\tsnr\ra.flac\t"één, twee"\t1.5\rb.flac\t"""x"""\t2\r',
        '"path", "text", "snr"\n"a.flac", "één, twee", 1.5\n b.flac , """x""", 2 \n',
        '"File Name"\t"text"\t"snr"\n"a.flac"\t"één, twee"\t"1.5"\n"b.flac"\t"""x"""\t"2"\n',
    ],
    ids=range(6),
)
def test_a_list_as_spreadsheets_save_it(clips, content):
    expected = [
        {"audio": clips["a"], "text": "één, twee", "snr": 1.5},
        {"audio": clips["b"], "text": '"x"', "snr": 2},
    ]
    assert_equal(list(read(content)), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"path,text\na.flac,caf\xe9\n", "line 2.*UTF-8"),
        ("path,text\na.flac,x\n".encode("utf-16"), "UTF-16"),
        ('path,text\na.flac,"open\nb.flac,"x" y\n', "line 2.*quote"),
        ("path,text\n\na.flac,one, two\n", "line 3.*2 cells.*found 3"),
        ("a.flac,one\n", "header.*columns="),
        ("path,text,text\n", "two columns"),
        ("path,text\n", "empty"),
        ("path,text\n,one\n", "line 2.*'path'"),
        ("wav,start,stop\na.flac,9,1\n", "key 'a'.*after its start, which is 9"),
        ("wav,start,stop\na.flac,0,end\n", "line 2.*number for 'stop'"),
    ],
    ids=range(10),
)
def test_a_bad_list_names_the_cause(clips, content, message):
    with pytest.raises(st.FormatError, match=message):
        read(content)


def test_tables_of_one_corpus_have_the_same_streams_though_a_column_is_empty(clips):
    for name, age in (("a", ""), ("b", "teens")):
        Path(f"data/{name}.tsv").write_text(f"client_id\tpath\tsentence\tage\n7\t{name}.flac\thi\t{age}\n")
    assert column(st.read_audio(["data/a.tsv", "data/b.tsv"]), "age") == ["", "teens"]


def test_a_key_that_the_first_line_lacks_is_a_field(clips):
    lines = [{"path": "a.flac"}, {"path": "b.flac", "snr": 3}]
    assert_equal(column(st.read_audio(jsonl(Path("data/m.jsonl"), lines)), "snr"), [np.nan, 3])


def test_a_segment_without_a_length_is_a_bad_record_and_not_the_rest_of_its_file(clips):
    source = read("id,path,start,end\nx,a.flac,0.5,0.5\ny,a.flac,0.5,0.25\nz,a.flac,0.25,0.5\n")
    with pytest.raises(st.FormatError, match=r"list\.csv.*'x'.*must end after its start"):
        source["x"]
    assert_equal(rows(st.Reader(source, st.Sequences(3), on_error="skip")), {"z": clips["a"][2000:4000]})


def test_times_under_unknown_names_are_pointed_out(clips, caplog):
    content = "path,start_time,end_time\na.flac,0,0.5\na.flac,0.5,1\n"
    read(content)
    assert "columns={'start': 'start_time'" in caplog.text
    source = read(content, columns={"start": "start_time", "end": "end_time"})
    assert_array_equal(source[1]["audio"], clips["a"][4000:])


SAVED_LISTS = {
    "clips": None,
    "list.csv": "path,offset,duration,text\na.flac,0.25,0.5,x\na.flac,0,0.5,y\ngone.flac,0,1,z\nb.flac,0,1,w\n",
    "cuts.jsonl": json.dumps(lhotse_recording(Path("clips/a.flac"), 8000)),
    "wav.scp": "a clips/a.flac\nb clips/b.flac\n",
}


@pytest.mark.parametrize("name", SAVED_LISTS)
def test_a_copy_of_a_list_or_folder_opens_from_its_saved_index(clips, tmp_path, monkeypatch, caplog, name):
    def epoch(path=name):
        return rows(st.Reader(st.read_audio(path), st.Sequences(2), on_error="skip"))

    monkeypatch.chdir("data")
    if SAVED_LISTS[name]:
        Path(name).write_text(SAVED_LISTS[name])
    expected = epoch()
    with saving_indexes():
        st.read_audio(name)
    monkeypatch.chdir(shutil.copytree(".", tmp_path / "copy"))
    with monkeypatch.context() as patch, serving(tmp_path) as web:
        patch.setattr("stoker.corpora.recordings.probe", None)
        assert_equal(epoch(), expected)
        if name == "list.csv":
            assert_equal(epoch(f"{web.url}/copy/{name}"), expected)
    truth = write(Path("clips/b.flac" if name != "cuts.jsonl" else "clips/a.flac"), 8000, seed=9)
    assert any(np.array_equal(samples, truth) for samples in epoch().values())
    assert "saved index is not used" in caplog.text


def test_named_columns(clips):
    content = "clip,said,from,to,who\nb.flac,123,0.25,0.5,x\n"
    names = {"audio": "clip", "text": "said", "start": "from", "end": "to", "speaker": "who"}
    source = read(content, columns=names, fields=["text", "speaker"])
    assert_equal(list(source), [{"audio": clips["b"][2000:4000], "text": "123", "speaker": "x"}])
    with pytest.raises(st.FormatError, match="no column 'sad'"):
        read(content, columns=names | {"text": "sad"})


SPEECHBRAIN_CSV = "ID,duration,wav,start,stop,spk_id,wrd\n"
SPEECHBRAIN_CSV += "x,1.0,$data_root/a.flac,100,900,19,A B\ny,0.9,$data_root/b.flac,0,0,20,C\n"
SPEECHBRAIN_JSON = {
    "x": {"wav": {"file": "{data_root}/a.flac", "start": 100, "stop": 900}, "spk_id": "19", "words": "A B"},
    "y": {"wav": "{data_root}/b.flac", "spk_id": "20", "words": "C"},
}


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", SPEECHBRAIN_CSV), *(("a.json", json.dumps(SPEECHBRAIN_JSON, indent=n)) for n in (None, 2))],
    ids=range(3),
)
def test_speechbrain(clips, name, content):
    source = read(content, name, root="data/clips")
    assert_equal(rows(st.Reader(source, st.Sequences(2))), {"x": clips["a"][100:900], "y": clips["b"]})
    assert (column(source, "text"), column(source, "speaker")) == (["A B", "C"], ["19", "20"])


@pytest.mark.processes
def test_speechbrain_reads_the_same(clips, peer_python):
    program = """
import numpy
from speechbrain.dataio.dataio import load_data_csv, load_data_json, read_audio
root = {"data_root": "data/clips"}
numpy.savez("a.json", **{key: read_audio(row["wav"]) for key, row in load_data_json("a.json", root).items()})
rows = load_data_csv("a.csv", root).items()
places = {key: {"file": row["wav"], "start": int(row["start"]), "stop": int(row["stop"])} for key, row in rows}
numpy.savez("a.csv", **{key: read_audio(place) for key, place in places.items()})
"""
    lists = {"a.csv": SPEECHBRAIN_CSV, "a.json": json.dumps(SPEECHBRAIN_JSON)}
    sources = {name: read(content, name, root="data/clips") for name, content in lists.items()}
    subprocess.run([peer_python, "-c", program], check=True)
    for name, source in sources.items():
        assert_equal(rows(st.Reader(source, st.Sequences(2))), dict(np.load(f"{name}.npz")))


def test_nemos_texts_numbers_and_skipped_lines(clips, caplog):
    Path("data/t.txt").write_bytes(b"\xef\xbb\xbftwo\r\n")
    said = [
        {"text": ""},
        {"normalized_text": "one"},
        {"text_filepath": "t.txt"},
        {"text": "x", "_skipme": "bad"},
        {},
    ]
    lines = [
        {"audio_filepath": "clips/a.flac", "label": i, "wer": float("nan") if i else None, "end": 0.1, **line}
        for i, line in enumerate(said)
    ]
    path = jsonl(Path("data/m.JSONL"), lines)
    with pytest.raises(st.FormatError, match=r"1 of the 4 .*missing='drop'"):
        st.read_audio(path)
    source = st.read_audio(path, missing="drop")
    assert (column(source, "text"), column(source, "label")) == (["", "one", "two"], [0, 1, 2])
    assert source.ids == ["a-0", "a-0-2", "a-0-3"]
    assert {str(Path(name).resolve()) for name in (path, "data/t.txt", "data/clips/a.flac")} <= {
        *files_of(source)
    }
    Path("data/t.txt").write_text("changed")
    assert st.read_audio(path, missing="drop")[2]["text"] == "changed"
    others = st.read_audio(path, fields=["wer", "end"])
    assert_equal(list(others), [{"audio": clips["a"], "wer": np.nan, "end": 0.1}] * 4)
    assert_equal(list(read(json.dumps(lines[:2], indent=1), "data/m.json")), list(source)[:2])


def test_audio_that_appears_beside_a_manifest_is_found(tmp_path):
    write(tmp_path / "a.wav", 10)
    (tmp_path / "data").mkdir()
    path = jsonl(tmp_path / "data/m.json", [{"audio_filepath": f"{name}.wav"} for name in "ab"])
    assert len(st.read_audio(path)["a"]["audio"]) == 10
    truth = {name: write(tmp_path / f"data/{name}.wav", 20) for name in "ab"}
    assert_equal(rows(st.Reader(st.read_audio(path), st.Sequences(2))), truth)


def test_nemos_tarred_sets(clips, tmp_path):
    content = {name: Path(f"data/clips/{name}.flac").read_bytes() for name in clips}
    Path("audio_0.tar").write_bytes(tar([("_x_a.v1.flac", content["a"]), ("same.flac", content["b"])]))
    Path("audio_1.tar").write_bytes(tar([("same.flac", content["c"])]))
    jsonl(
        Path("m_0.json"), [{"audio_filepath": "/x/a.v1.flac"}, {"audio_filepath": "same.flac", "shard_id": 0}]
    )
    later = {"audio_filepath": "same-sub1.flac", "shard_id": 1, "offset": 0.5, "duration": 0.25}
    jsonl(Path("m_1.json"), [later, {"audio_filepath": "same.flac"}, {"audio_filepath": "lost.flac"}])
    with serving(tmp_path) as web:
        for folder in (".", web.url):
            source = st.read_audio(f"{folder}/m__OP_0..1_CL_.json", tars=f"{folder}/audio__OP_0..1_CL_.tar")
            assert_equal(
                [source[i]["audio"] for i in range(3)], [clips["a"], clips["b"], clips["c"][4000:6000]]
            )
            for i in (3, 4):
                with pytest.raises(st.FormatError, match="no member"):
                    source[i]


def test_librispeech(tmp_path):
    for speaker, chapter in [(19, 198), (26, 495)]:
        folder = tmp_path / f"LibriSpeech/dev-clean/{speaker}/{chapter}"
        truth = [write(folder / f"{speaker}-{chapter}-000{i}.flac", 100 + i) for i in range(2)]
        lines = [f"{speaker}-{chapter}-000{i} WORD {i}\n" for i in (1, 0)]
        (folder / f"{speaker}-{chapter}.trans.txt").write_text("".join(lines))
    (tmp_path / "LibriSpeech/SPEAKERS.TXT").write_text("; a list")
    assert_equal(
        st.read_audio("LibriSpeech")["26-495-0001"], {"audio": truth[1], "text": "WORD 1", "speaker": "26"}
    )
    assert list(st.read_audio("LibriSpeech", fields=[]).streams) == ["audio"]


def test_no_audio_in_a_folder_is_dropped_for_its_ending(tmp_path):
    for name in ("a.wav", "b.dat", "c"):
        write(tmp_path / "f" / name, 100, 16000, format="WAV")
    write_with_av(tmp_path / "f/d.MP4", signal(3000), "aac")
    for name in ("README", "a.lab", "a.raw", "e.raw"):
        (tmp_path / "f" / name).write_bytes(b"\1\2" * 50)
    source = st.read_audio("f")
    assert source.ids == ["a", "b", "c", "d", "e"]
    with pytest.raises(st.FormatError, match="without a header"):
        source["e"]


def test_ids_hold_no_secrets(clips, tmp_path):
    with serving(tmp_path) as web:
        urls = [f"{web.url}/data/clips/{name}.flac?sig=SECRET.{i}/x" for i, name in enumerate("aab")]
        assert st.read_audio(urls).ids == ["a.flac", "a.flac-2", "b.flac"]
        assert st.read_audio(jsonl(Path("m.json"), [{"audio_filepath": url} for url in urls[1:]])).ids == [
            "a",
            "b",
        ]


def test_archives_of_kaldi_and_espnet(clips, tmp_path):
    wav, flac = write(tmp_path / "w.wav", 50), Path("data/clips/a.flac").read_bytes()
    members = [Path("w.wav").read_bytes(), b"AUDIO\2" + len(flac).to_bytes(2, "little") + flac] * 2
    with open("a.ark", "wb") as archive, open("wav.scp", "w") as scp:
        for i, member in enumerate(members):
            archive.write(b"u%d " % i)
            scp.write(f"u{i} a.ark:{archive.tell()}\n")
            archive.write(member)
        archive.truncate(2**32 + 3000)
    assert_equal([record["audio"] for record in st.read_audio("wav.scp")], [wav, clips["a"]] * 2)


@pytest.fixture
def corpus(tmp_path):
    write(tmp_path / "a.mp3", 9000), write(tmp_path / "b.flac", 9000), write(tmp_path / "c.wav", 5000)
    places = [
        {"audio_filepath": "a.mp3"},
        {"audio_filepath": "b.flac", "offset": 0.5},
        {"audio_filepath": "c.wav"},
    ]
    lines = [
        {**place, "id": f"é.{i}/x", "text": f"t{i}", "speaker": "s", "label": i}
        for i, place in enumerate(places)
    ]
    return st.read_audio(jsonl(tmp_path / "m.json", lines))


def test_shar_round_trip(corpus):
    st.convert(corpus, "out", format="shar", parts=2)
    Path("empty.jsonl").touch()
    assert st.read_lhotse(["empty.jsonl", "out"]).ids == corpus.ids
    assert_equal(list(st.read_lhotse("out")), list(corpus))
    assert Path("a.mp3").read_bytes() in Path("out/recording.000000.tar").read_bytes()
    features = corpus.transform(audio=st.transforms.Fbank())
    with pytest.raises(st.StokerError, match=r"recording\.000000\.tar"):
        st.convert(features, "out", format="shar", parts=2)
    Path("old").mkdir()
    Path("old/cuts.jsonl.gz").touch()
    with pytest.raises(st.StokerError, match=r"cuts\.jsonl\.gz"):
        st.convert(features, "old", format="shar")
    st.convert(features, "feats", format="shar")
    assert_equal(
        [record["feats"] for record in st.read_lhotse("feats")], [record["audio"] for record in features]
    )


def test_remote_tars_open_from_their_saved_index(corpus, tmp_path):
    st.convert(corpus, "out", format="shar")
    with saving_indexes():
        st.read_lhotse("out")
    assert len([*Path("out").glob("cuts.*.index")]) == 1
    with serving(tmp_path) as web, pytest.MonkeyPatch.context() as patch:
        patch.setattr("stoker.corpora.members.scan", None)
        assert_equal(list(st.read_lhotse(f"{web.url}/out/cuts.000000.jsonl.gz")), list(corpus))


@pytest.mark.processes
def test_lhotse_loads_our_shar(corpus, peer_python):
    feats = st.read_audio("m.json", fields=[]).transform(audio=st.transforms.Fbank(snip_edges=False))
    both = st.join(corpus, feats=feats)
    st.convert(both, "out", format="shar", parts=2)
    with saving_indexes():
        st.read_lhotse("out", ["audio", "feats"])
    program = """
import lhotse, numpy
cuts = lhotse.CutSet.from_shar(in_dir="out").to_eager()
lhotse.validate(cuts, read_data=True)
assert [(cut.id, cut.supervisions[0].text, cut.label) for cut in cuts] == [(f"é.{i}/x", f"t{i}", i) for i in range(3)]
numpy.savez("loaded", *(array for cut in cuts for array in (cut.load_audio()[0], cut.load_features())))
"""
    subprocess.run([peer_python, "-c", program], check=True)
    loaded = iter(np.load("loaded.npz").values())
    for record in both:
        np.testing.assert_allclose(next(loaded), record["audio"], atol=1e-6)
        assert_array_equal(next(loaded), record["feats"])


@pytest.mark.parametrize("name", ["list.csv", "shar/cuts.000000.jsonl.gz"])
def test_saved_indexes_of_version_1_are_still_used(tmp_path, monkeypatch, name):
    truth = write(tmp_path / "a.flac", 200)
    monkeypatch.setattr("stoker.corpora.recordings.probe", None)
    monkeypatch.setattr("stoker.corpora.members.scan", None)
    source = st.read_audio(Path(__file__).with_name("saved-v1") / name, fields=["text"])
    assert_equal(list(source), [{"audio": truth[80:160], "text": "hi"}])
