"""Each format gives the same records from a web server as from disk, in few requests."""

import gzip
import json
import shutil
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import soundfile

import stoker as st
from tests.shards.servers import serving

COUNT = 30
READERS = {
    "ark": lambda home: st.read_kaldi(f"ark:{home}/x.ark"),
    "ark.gz": lambda home: st.read_kaldi(f"ark:{home}/x.ark.gz"),
    "scp": lambda home: st.read_kaldi(f"scp:{home}/feats.scp"),
    "kaldi dir": st.read_kaldi_dir,
    "egs": lambda home: st.read_egs(f"ark:{home}/plain.egs"),
    "htk": lambda home: st.read_htk(f"{home}/htk.scp"),
    "mlf": lambda home: st.read_mlf(f"{home}/x.mlf", f"{home}/states"),
    "ctf": lambda home: st.read_ctf(f"{home}/x.ctf"),
    "cbf": lambda home: st.read_cbf(f"{home}/x.cbf"),
    "tar": lambda home: st.read_webdataset(f"{home}/x.tar"),
    "image map": lambda home: st.read_images(f"{home}/map.txt"),
    "image zip": lambda home: st.read_images(f"{home}/zip.txt"),
    "audio glob": lambda home: st.read_audio(f"{home}/*.flac"),
    "wav.scp": lambda home: st.read_audio(f"{home}/wav.scp"),
    "manifest": lambda home: st.read_audio(f"{home}/nemo.jsonl"),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("site"), np.random.default_rng(0)
    ids = [f"u{i}" for i in range(COUNT)]
    source = st.from_arrays(x=[rng.random((rng.integers(2, 30), 4), "f4") for _ in ids], ids=ids)
    st.convert(source, f"ark,scp:{folder}/x.ark,{folder}/x.scp")
    for ending in ("ctf", "cbf", "tar"):
        st.convert(source, folder / f"x.{ending}")
    (folder / "x.ark.gz").write_bytes(gzip.compress((folder / "x.ark").read_bytes()))
    shutil.copy(Path(__file__).parents[1] / "egs/data/plain", folder / "plain.egs")
    (folder / "x.htk").write_bytes(
        np.array([COUNT, 100_000, 8 << 16 | 9], ">i4").tobytes() + np.arange(2 * COUNT, dtype=">f4").tobytes()
    )
    with zipfile.ZipFile(folder / "x.zip", "w") as archive:
        for key in ids:
            for ending in ("wav", "flac"):
                soundfile.write(folder / f"{key}.{ending}", rng.random(800) - 0.5, 8000)
            cv2.imwrite(str(folder / f"{key}.png"), rng.integers(0, 255, (4, 5, 3), np.uint8))
            archive.write(folder / f"{key}.png", f"{key}.png")
    lines = {
        "text": "{key} hello",
        "htk.scp": "{key}=.../x.htk[{i},{i}]",
        "states": "{key}",
        "map.txt": ".../{key}.png\t{i}",
        "zip.txt": ".../x.zip@/{key}.png\t{i}",
        "x.mlf": '"{key}.lab"\n0 200000 {key}\n.',
    }
    for name, line in lines.items():
        text = "".join(line.format(key=key, i=i) + "\n" for i, key in enumerate(ids))
        (folder / name).write_text("#!MLF!#\n" * (name == "x.mlf") + text)
    entries = (json.dumps({"audio_filepath": f"{key}.flac", "duration": 0.1, "text": key}) for key in ids)
    (folder / "nemo.jsonl").write_text("\n".join(entries))
    with serving(folder) as server:
        yield server


def epoch(site, name, home):
    (site.folder / "feats.scp").write_text(
        (site.folder / "x.scp").read_text().replace(str(site.folder), home)
    )
    (site.folder / "wav.scp").write_text("".join(f"u{i} {home}/u{i}.wav\n" for i in range(COUNT)))
    batches = st.Reader(READERS[name](home), st.Sequences(16))
    return [
        (batch.ids, [x.toarray() if hasattr(x, "toarray") else x for pair in batch.values() for x in pair])
        for batch in batches
    ]


@pytest.mark.parametrize("name", READERS)
def test_same_as_from_disk(site, name):
    expected = epoch(site, name, str(site.folder))
    site.requests.clear()
    site.mishaps = ["drop", 503]
    np.testing.assert_equal(epoch(site, name, site.url), expected)
    files = {path for path, _ in site.requests}
    assert expected and len(site.requests) <= 5 * len(files) + 16
