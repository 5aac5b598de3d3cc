"""An index that is saved beside a corpus serves a copy of it, natively and through CNTK's names."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest

import stoker as st
from stoker import cntk as io
from stoker.io.index import saving_indexes
from stoker.io.index_file import laid_out, parse
from tests.cntk.making import STATES, drain, write, write_speech
from tests.images.making import encoded, picture, write_map
from tests.shards.conftest import only_loopback, web  # noqa: F401

TEXT = "".join(
    f"{i // 3} |x {i} 1 |y {i % 5}:1 |z 1:{i}" + " |w 2:1" * (i % 3 == 0) + "\n" for i in range(30)
)
X_AND_Y = io.StreamDefs(b=io.StreamDef("y", 9, True), a=io.StreamDef("x", 3, defines_mb_size=True))
# The native source of each format, its deserializer, and what a scan would call.
FORMATS = {
    "ctf": (
        lambda at: st.read_ctf(at / "a.ctf"),
        lambda at: io.CTFDeserializer(at / "a.ctf", X_AND_Y),
        "ctf.indexing._build",
    ),
    "cbf": (
        lambda at: st.read_cbf(at / "a.cbf"),
        lambda at: io.CBFDeserializer(at / "a.cbf"),
        "cbf.source.build_index",
    ),
    "htk": (
        lambda at: st.read_htk(at / "a.scp"),
        lambda at: io.HTKFeatureDeserializer({"x": io.StreamDef(shape=1, scp=at / "a.scp")}),
        "htk.features._build",
    ),
    "mlf": (
        lambda at: st.read_mlf(at / "a.mlf", at / "states"),
        lambda at: io.HTKMLFDeserializer(
            at / "states", {"y": io.StreamDef(shape=STATES + 2, mlf=at / "a.mlf")}
        ),
        "htk.labels.scan_blocks",
    ),
    "base64": (
        lambda at: st.read_images(at / "map.txt"),
        lambda at: io.Base64ImageDeserializer(
            at / "map.txt", {"x": io.StreamDef("image"), "y": io.StreamDef("label", 7)}
        ),
        "images.maps.index_base64",
    ),
}


@pytest.fixture
def corpus(tmp_path):
    write_map(folder := tmp_path / "here", [encoded(picture(i, 4, 4)) for i in range(3)], "base64")
    write_speech(folder, [3, 1, 5])
    st.convert(st.read_ctf(write(tmp_path / "a.ctf", TEXT)), str(tmp_path / "a.cbf"))
    for name in ("a.ctf", "a.cbf"):
        shutil.copy(tmp_path / name, folder)
    return folder


class Address(str):
    def __truediv__(self, name):
        return f"{self}/{name}"


def records(source):
    return [{name: str(value) for name, value in record.items()} for record in source]


def minibatches(deserializer):
    source = io.MinibatchSource(deserializer, max_sweeps=1)
    return [[data.asarray().tolist() for data in minibatch.values()] for minibatch in drain(source, 7)]


def saved_copy(corpus, native):
    with saving_indexes() as written:
        native(corpus)
    assert len(written) == 1
    return shutil.copytree(corpus, corpus.with_name("there"))


@pytest.mark.parametrize("name", FORMATS)
def test_a_copy_opens_without_a_scan(corpus, name, monkeypatch, caplog):
    native, deserializer, scan = FORMATS[name]
    expected = records(native(corpus)), minibatches(deserializer(corpus))
    copy = saved_copy(corpus, native)
    shutil.rmtree(corpus)
    monkeypatch.setattr(f"stoker.formats.{scan}", lambda *_, **__: pytest.fail("it scanned"))
    assert (records(native(copy)), minibatches(deserializer(copy))) == expected and not caplog.records


@pytest.mark.parametrize(
    "options",
    [
        {"csr": True},
        {"streams": ["w", "z"]},
        {"dims": {"y": 50}},
        {"skip_ids": True, "streams": "x"},
        {"max_errors": 99, "dims": {"y": 3}},
    ],
)
def test_other_options_give_what_a_scan_of_the_text_does(corpus, options):
    expected = st.read_ctf(corpus / "a.ctf", **options)
    found = st.read_ctf(saved_copy(corpus, FORMATS["ctf"][0]) / "a.ctf", **options)
    assert (found.streams, found.ids, records(found)) == (expected.streams, expected.ids, records(expected))


@pytest.mark.parametrize("name", FORMATS)
def test_indexes_of_version_1_are_still_used(corpus, name, monkeypatch, caplog):
    """saved-v1 is the folder of `corpus`, after `stoker index --save` of each format."""
    native, _, scan = FORMATS[name]
    expected = records(native(corpus))
    monkeypatch.setattr(f"stoker.formats.{scan}", lambda *_, **__: pytest.fail("it scanned"))
    assert records(native(Path(__file__).with_name("saved-v1"))) == expected and not caplog.records


@pytest.mark.processes
@pytest.mark.parametrize("name", FORMATS)
def test_a_remote_copy_is_read_by_blocks(corpus, name, monkeypatch, web):  # noqa: F811
    native, _, scan = FORMATS[name]
    expected, url = native(corpus), Address(f"{web.url}/{saved_copy(corpus, native).name}")
    monkeypatch.setattr(f"stoker.formats.{scan}", lambda *_, **__: pytest.fail("it scanned"))
    reader = st.Reader(native(url), st.Sequences(1))
    web.requests.clear()
    assert sorted(key for batch in reader for key in batch.ids) == sorted(expected.ids)
    assert len(web.requests) <= 2 and records(native(url)) == records(expected)


def test_bad_utterances_are_saved_too(corpus, caplog):
    write(corpus / "a.mlf", (corpus / "a.mlf").read_text().replace("s0", "unknown", 1))
    with pytest.raises(st.FormatError, match=r"there/a\.mlf, line 3, key 'u0'.*not in states"):
        FORMATS["mlf"][0](saved_copy(corpus, FORMATS["mlf"][0]))[0]
    assert not caplog.records


def test_changed_labels_are_never_served_from_the_index(corpus, caplog):
    copy = saved_copy(corpus, native := FORMATS["mlf"][0])
    write(copy / "a.mlf", (copy / "a.mlf").read_text().replace("s0", "s6"))
    assert native(copy)[0]["data"].tolist() == [6, 1, 2] and "has changed" in caplog.text


@pytest.mark.parametrize("name", FORMATS)
def test_arrays_out_of_range_are_refused(corpus, name, caplog):
    native = FORMATS[name][0]
    expected, copy = records(native(corpus)), saved_copy(corpus, native)
    [path] = copy.glob("*.index")
    header, arrays = parse(np.frombuffer(bytearray(gzip.decompress(path.read_bytes())), np.uint8))
    for key in [
        key for key in arrays if key.startswith(("format/lengths", "format/offsets", "format/firsts"))
    ]:
        caplog.clear()
        (copy := shutil.copytree(copy, copy.with_name(key[7:]))).joinpath(path.name).write_bytes(
            gzip.compress(b"".join(laid_out(header, arrays | {key: arrays[key] + 10**6})))
        )
        assert records(native(copy)) == expected and "out of range" in caplog.text
