"""Shards and Parquet with a saved index, and compressed shards with and without one."""

import gzip
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import stoker as st
from stoker.cli.index import index_source
from stoker.cli.options import Opening
from stoker.io import compressed, saved_index
from tests.parquet.making import assert_holds, batched, sound, write_speech
from tests.shards import tars

RELEASED = Path(__file__).parent / "saved-v1"


def speech(folder):
    truth = write_speech(folder / "in.parquet", range(40))
    feats = st.from_arrays(feats=[np.full((i + 1, 2), i, np.float32) for i in range(40)], ids=truth)
    source = st.join(st.read_parquet(folder / "in.parquet"), feats)
    return source, {key: source[key] for key in truth}


def opened(form, where, names):
    if form == "parquet":
        return st.read_parquet(where, names)
    fields = {"audio": "audio.flac;audio.wav", "text": "text.txt", "feats": "feats.npy"}
    return st.read_webdataset(where, {name: fields[name] for name in names}, on_error="skip")


@pytest.fixture
def no_scanning(monkeypatch):
    def forbid():
        monkeypatch.setattr("stoker.formats.webdataset.scanning.scan", None)
        monkeypatch.setattr("stoker.formats.parquet.saving.build_index", None)

    return forbid


@pytest.mark.parametrize("form", ["webdataset", "parquet"])
@pytest.mark.parametrize("names", [["audio", "text", "feats"], ["text"]])
def test_any_copy_of_what_convert_wrote_opens_from_its_index(web, form, names, no_scanning):
    source, truth = speech(web.folder)
    files = st.convert(source, f"{form}:{web.folder}/out", parts=3)
    copy = shutil.move(web.folder / "out", web.folder / "copy")
    no_scanning()
    for where in (copy, f"{copy}/*", [f"{web.url}/copy/{Path(file).name}" for file in files]):
        found = [
            pair for rank in (0, 1) for pair in batched(opened(form, where, names), rank=rank, world_size=2)
        ]
        assert_holds(found, {key: {name: record[name] for name in names} for key, record in truth.items()})


@pytest.mark.parametrize("form", ["webdataset", "parquet", "gzip"])
def test_a_transcript_that_changed_in_place_is_never_given_out_old(tmp_path, monkeypatch, form):
    monkeypatch.setattr(saved_index, "_CHECKED_AT_ONCE", 0)
    pack = (lambda data: gzip.compress(data, 0)) if form == "gzip" else bytes
    if form == "parquet":
        write_speech(path := tmp_path / "a.parquet", range(40), compression="none", write_statistics=False)
        data = path.read_bytes()
    else:
        data = tars.tar(
            [
                (f"u{i}.{k}", v)
                for i in range(40)
                for k, v in (("wav", sound(i)[0]), ("text", f"é {i}".encode()))
            ]
        )
        (path := tmp_path / "a.tar").write_bytes(pack(data))
    index_source(str(path), Opening(), save=True)
    read = st.read_parquet if form == "parquet" else st.read_webdataset
    assert read(path, ["text"])["u31"] == {"text": "é 31"}
    path.write_bytes(pack(data.replace("é 31".encode(), "é 99".encode())))
    with pytest.raises(st.FormatError, match="not what the saved index"):
        read(path, ["text"])["u31"]
    assert read(path, ["text"])["u31"] == {"text": "é 99"}


@pytest.mark.parametrize("form", ["webdataset", "parquet"])
def test_indexes_of_version_1_still_open(form, no_scanning):
    no_scanning()
    record = opened(form, RELEASED / form, ["audio", "text", "feats"])["u1"]
    np.testing.assert_equal(record, {"audio": sound(1)[1], "text": "é 1", "feats": np.ones((2, 2))})


def test_compressed_shards_come_in_a_new_order_each_epoch(tmp_path):
    truth = tars.write_shards(tmp_path, [6] * 24, gzip.compress)
    source = st.read_webdataset(tmp_path / "*.tar")
    readers = [st.Reader(source, st.Sequences(3), window_frames=300, rank=r, world_size=2) for r in (0, 1)]
    places = []
    for _ in range(4):
        ids = [key for step in zip(*readers, strict=True) for batch in step for key in batch.ids]
        assert sorted(ids) == sorted(truth)
        places.append(np.argsort(ids))
    assert np.abs(np.corrcoef(places)[np.triu_indices(4, 1)]).max() < 0.7
    assert [key for key, _ in tars.read_all(source)] == list(truth)


def test_once_indexed_each_compressed_shard_is_a_block(tmp_path, monkeypatch):
    truth = tars.write_shards(tmp_path, [6] * 32, gzip.compress, longest=900)
    assert "192 records; saved" in index_source(f"{tmp_path}/*.tar", Opening(), save=False)
    counts, unpack = Counter(), compressed.unpack_file
    monkeypatch.setattr(
        compressed, "unpack_file", lambda files, i, **more: counts.update([i]) or unpack(files, i, **more)
    )
    found, steps = [], set()
    for rank in range(4):
        source = st.read_webdataset(tmp_path / "*.tar")
        found += tars.read_all(source, st.Sequences(6), shuffle=True, rank=rank, world_size=4)
        steps.add(len(st.Reader(source, st.Sequences(6), rank=rank, world_size=4)))
    tars.assert_holds(found, truth)
    assert steps == {8} and len(counts) == 32 and counts.total() <= 32 + 3
