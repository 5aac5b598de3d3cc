"""A copy of a folder opens from its saved index: here and on the web, and never with wrong records."""

import gzip
import json
import os
import shutil
import socket
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from numpy.testing import assert_equal

import stoker as st
from stoker.cli.index import index_source
from stoker.cli.options import Opening
from tests.shards.conftest import only_loopback, web  # noqa: F401

IDS, FRAMES = [f"u{i}" for i in range(40)], 400
FEATS = list(np.random.default_rng(0).standard_normal((len(IDS), FRAMES, 80), np.float32))
AUDIO = [np.resize(np.round(feats * 999) / 32768, 160 * FRAMES) for feats in FEATS]
LABELS = [np.full(FRAMES, i) for i in range(len(IDS))]


def converted(destination, **options):
    source = st.from_arrays(feats=FEATS, labels=LABELS, audio=AUDIO, ids=IDS)
    source = source.transform(audio=st.transforms.Resample(16000, input_rate=16000))
    return st.convert(source, destination, **{"streams": ["feats"]} | options)


def saved(source):
    assert "; saved" in index_source(source, Opening(), save=True)


def gzipped_tables():
    for path in map(Path, converted("ark:a.ark", parts=3)):
        path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes(), 1))
        path.unlink()
    saved("ark:a.*.gz")


def cuts(storage, places):
    shape = {"num_frames": FRAMES, "num_features": 80, "frame_shift": 0.01, "sampling_rate": 16000}
    with open("cuts.json", "w") as manifest:
        for key, (path, inner) in zip(IDS, places, strict=True):
            where = {"storage_type": storage, "storage_path": path, "storage_key": inner}
            features = {"type": "fbank", "start": 0} | shape | where
            print(
                json.dumps({"id": key, "duration": 4, "supervisions": [], "features": features}),
                file=manifest,
            )
    saved("cuts.json")


def cuts_in_numpy_files():
    for key, feats in zip(IDS, FEATS, strict=True):
        np.save(key, feats)
    cuts("numpy_files", [(".", f"{key}.npy") for key in IDS])


def cuts_in_an_archive():
    converted("ark,scp:a.ark,a.scp")
    cuts("kaldiio", [line.split()[::-1] for line in Path("a.scp").read_text().splitlines()])


def parquet_of_paths():
    for key, audio in zip(IDS, AUDIO, strict=True):
        soundfile.write(f"{key}.wav", audio, 16000)
    paths = pa.array(
        [{"path": f"{key}.wav"} for key in IDS], pa.struct({"bytes": pa.binary(), "path": pa.string()})
    )
    pq.write_table(pa.table({"id": IDS, "audio": paths}), "a.parquet")
    saved("a.parquet")


def htk_with_labels(at):
    labels = st.read_mlf(f"{at}/labels.*.mlf", f"{at}/labels.1.states")
    return st.join(feats=st.read_htk(f"{at}/feats.scp"), labels=labels)


LAYOUTS = {  # How each is written and read, its streams, and how many indexes it has.
    "gzipped": (gzipped_tables, lambda at: st.read_kaldi(f"ark:{at}/a.*.gz"), [FEATS], 1),
    "scp": (lambda: converted("kaldi:.", parts=2), lambda at: st.read_kaldi(f"{at}/feats.scp"), [FEATS], 2),
    "mlf": (
        lambda: converted("htk:.", parts=2, streams=["feats", "labels"]),
        htk_with_labels,
        [FEATS, LABELS],
        2,
    ),
    "parquet": (lambda: converted("a.parquet"), lambda at: st.read_parquet(f"{at}/a.parquet"), [FEATS], 1),
    "paths": (parquet_of_paths, lambda at: st.read_parquet(f"{at}/a.parquet"), [AUDIO], 2),
    "numpy": (cuts_in_numpy_files, lambda at: st.read_lhotse(f"{at}/cuts.json"), [FEATS], 1),
    "kaldiio": (cuts_in_an_archive, lambda at: st.read_lhotse(f"{at}/cuts.json"), [FEATS], 1),
    "shar": (
        lambda: converted("shar:.", streams=["feats", "audio"]),
        lambda at: st.read_lhotse(f"{at}/", ["feats", "audio"]),
        [FEATS, AUDIO],
        3,
    ),
}


@pytest.fixture(params=LAYOUTS)
def layout(request, tmp_path, monkeypatch):
    """Leave a corpus in `copy`, whose original is gone. Give its reader and its true records."""
    write, read, streams, indexes = LAYOUTS[request.param]
    (tmp_path / "first").mkdir()
    monkeypatch.chdir(tmp_path / "first")
    write()
    monkeypatch.chdir(tmp_path)
    shutil.copytree("first", "copy", copy_function=shutil.copyfile)
    shutil.rmtree("first")
    assert len([*Path("copy").glob("*.index")]) == indexes
    return read, [[*values] for values in zip(*streams, strict=True)]


def records(source):
    assert source.ids == IDS
    return [[*record.values()] for record in source]


def test_opening_reads_next_to_nothing(layout, web, monkeypatch, caplog):  # noqa: F811
    (read, truth), sent, send = layout, [], socket.socket.sendfile
    monkeypatch.setattr(socket.socket, "sendfile", lambda *args: sent.append(args[3]) or send(*args))
    source = read(f"{web.url}/copy")
    assert len(source) == len(IDS)
    assert 0 < sum(sent) < 0.01 * sum(map(os.path.getsize, Path("copy").iterdir()))
    assert_equal([records(source), records(read("copy"))], [truth, truth])
    assert not caplog.text


def test_a_changed_byte_is_noticed(layout, web):  # noqa: F811
    path = max(Path("copy").iterdir(), key=os.path.getsize)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(st.FormatError, match="not what the saved index"):
        records(layout[0](f"{web.url}/copy"))


def test_a_list_of_images_needs_no_index(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"\xff\xd8")
    (tmp_path / "map.txt").write_text(".../a.jpg\t0\n")
    assert "nothing to save" in index_source(f"{tmp_path}/map.txt", Opening(), save=True)
