"""Tiny sound files of every format. Each function writes into the working directory."""

import gzip
import io
import json
import shutil
import struct
import tarfile
import zipfile
from pathlib import Path

import cv2
import numpy as np
import soundfile

import stoker as st
from benchmarks import chain_corpus
from stoker.io.index import saving_indexes
from tests.audio import making as sounds
from tests.ctf.plain import cbf_bytes
from tests.ctf.test_binary import corpus as cbf_streams
from tests.egs.recorded import DATA as EGS
from tests.htk import writers
from tests.images import making as pictures
from tests.kaldi import writing
from tests.shards import tars

LENGTHS = (4, 2, 5)
PHONES = 3


def write(name, content):
    writers.write(Path(name), content)


def kaldi():
    frames = writing.matrices(LENGTHS, dim=2)
    objects = {
        "fm": writing.floats,
        "dm": lambda x: writing.floats(x.astype(float)),
        **{f"cm{kind}": lambda x, kind=kind: b"\0B" + chain_corpus.matrix(x, kind) for kind in (1, 2, 3)},
        "fv": lambda x: writing.floats(x[0]),
        "dv": lambda x: writing.floats(x[:, 0].astype(float)),
        "ali": lambda x: writing.alignment(range(1, len(x) + 1)),
        "post": lambda x: writing.posterior([[(t + 1, 0.5), (7, 0.5)][: t % 3] for t in range(len(x))]),
        "int": lambda x: b"\0B" + writing.integer(len(x)),
        "float": lambda x: b"\0B\4" + x[0, 0].tobytes(),
        "matrix-text": lambda x: writing.printed(x.astype(float).round(1)),
        "vector-text": lambda x: writing.printed(x[:, 0].astype(float).round(1)),
        "ali-text": lambda x: b"3 " * len(x) + b"\n",
        "post-text": lambda x: b"[ 1 0.5 7 0.5 ] " * len(x) + b"\n",
        "int-text": lambda x: b"%d\n" % len(x),
        "float-text": lambda x: b"%.2f\n" % x[0, 0],
        "words": lambda x: "[noise] ça va 12\n".encode(),
    }
    for name, stored in objects.items():
        writing.write_table(Path(f"{name}.ark"), {key: stored(x) for key, x in frames.items()})
    writing.write_table(
        Path("large.ark"), {key: writing.floats(np.tile(x, 700)) for key, x in frames.items()}
    )
    write("keyless.ark", writing.floats(frames["utt0"]))
    places = ("fm.ark:5[1:2]", "cm1.ark:5[0:3,0:1]", "matrix-text.ark:5[:,0:1]", "keyless.ark")
    write("ranges.scp", "".join(f"u{i} {place}\n" for i, place in enumerate(places)))
    for name in ("fm", "ali", "post-text"):
        write(f"{name}.gz", gzip.compress(Path(f"{name}.ark").read_bytes(), mtime=0))
    for path in writing.MADE_BY_KALDI.glob("*.mdl"):
        shutil.copy(path, ".")


def egs():
    shutil.copytree(EGS, ".", dirs_exist_ok=True)
    for name in ("chain", "plain", "e2e", "unnormalized", "merged", "plain-merged", "dense"):
        examples = list(st.egs.read(f"ark:{name}"))[: 1 if "merged" in name else 2]
        st.egs.write(f"ark,scp:{name}.egs,{name}.scp", examples)
        st.egs.write(f"ark,t:{name}.txt", examples)
    write("weights", "eg00 0.3\neg01 1\n")
    write("names", "eg00 output-0\neg01 output-1\n")


def egs_inputs():
    chain_corpus.write_corpus(Path(), [9, 14], phones=PHONES, dim=2)
    graph = chain_corpus.vector_graph([[(1, 0.5, 0), (2, 0.5, 1)], [(3, 0.0, 1)]])
    write("graphs.ark", b"u000000 " + graph + b"u000001 " + graph)
    for name, model in (("raw.egs", None), ("unconverted.egs", "final.mdl")):
        options = {"num_frames": 9, "frame_subsampling_factor": 3, "transition_model": model}
        st.egs.get("ark:cm.ark", "ark:supervision.ark", f"ark:{name}", **options)


def htk():
    writers.write_htk(Path("a.htk"), writers.frames_of(4))
    writers.write_htk(Path("b.htk"), writers.frames_of(2), "<")
    writers.write_compressed(Path("c.htk"), 7)
    write("a.scp", 'u0.mfc=a.htk[0,3]\n"u1.mfc"=.../b.htk\nu2.mfc=c.htk[2,6]\n')
    write("states", "sil\nah\noh\n")
    write("times.mlf", '#!MLF!#\n"*/u0.lab"\n0 100000 sil\n100000 400000 ah -1.5\n.\n"u1"\n0 200000 oh\n.\n')
    write("frames.mlf", '#!MLF!#\n"u0"\n0 1 sil 0\n1 4 ah 1\n.\n"u1"\n0 2 a 2\n.\n"u2"\n0 5 a 0\n.\n')


def ctf():
    row = " ".join(["0", "-12.5", "255", "0.000125"] * 6)
    lines = (
        f"a |x {row} |y 2:1 |z 1:.5 0:1e3",
        f"a |x {row} |# note\r",
        f"b |z 4:2 |y 0:1 |x {row}",
        "|y 1:1",
    )
    write("a.ctf", "\n".join(lines) + "\n")
    write("floats.cbf", cbf_bytes(cbf_streams(4), 2))
    write("doubles.cbf", cbf_bytes(cbf_streams(3), 2, "<f8"))


def images():
    picture = pictures.picture(0, 20, 9)
    write("a.jpg", pictures.with_exif(pictures.encoded(picture, "jpg"), 6))
    write("b.jpg", pictures.encoded(picture, "jpg", cv2.IMWRITE_JPEG_PROGRESSIVE, 1))
    for extension in ("png", "bmp", "tiff", "webp", "ppm", "gif"):
        write(f"a.{extension}", pictures.encoded(picture[:4, :4], extension))
    for path in sorted(Path().glob("[ab].*")):
        write(f"{path}.map", f"{path}\t0\n")
    for kind in pictures.KINDS:
        pictures.write_map(Path(kind), [pictures.encoded(picture[: i + 1, :2]) for i in range(3)], kind)
    pictures.write_mean(Path("mean.xml"), picture[:3, :3])
    pictures.write_matrices(Path("pca.xml"), EigVal=np.ones((1, 3)), EigVec=np.eye(3))


def audio():
    for name in ("a.wav", "a.flac", "a.ogg", "a.mp3"):
        sounds.write(Path(name), 200)
    sounds.write(Path("b.wav"), 40, subtype="PCM_24", format="WAVEX", channels=2)
    sounds.write(Path("c.wav"), 40, subtype="FLOAT", format="RF64")
    write("wav.ark", b"r2 " + Path("a.wav").read_bytes())
    write("wav.scp", "r0 a.wav\nr1 a.flac\nr2 wav.ark:3\n")
    write("utt2dur", "r0 0.02500\nr1 0.02500\nr2 0.025\n")
    write("cuts", "u0 r0 0.0 0.01\nu1 r1 0.005 -1\nu2 r2 0.01 0.025 0\n")
    write("text", "r0 good morning\nr1\nr2 ça va\n")
    write("utt2spk", "r0 ann\nr1 ann\nr2 bob\n")
    nemo = {"audio_filepath": "a.wav", "duration": 0.025, "text": "é"}
    sounds.jsonl(Path("nemo.jsonl"), [nemo, {**nemo, "offset": 0.01, "duration": 0.01, "lang": "fr"}])
    recording, said = sounds.lhotse_recording(Path("a.wav"), 200), {"start": 0, "text": "a", "custom": {}}
    sounds.jsonl(
        Path("recordings.jsonl"), [recording, sounds.lhotse_recording(Path("b.wav"), 40, 8000, (0, 1))]
    )
    cuts = [sounds.lhotse_cut(f"u{i}", recording, 0.01, 0.01, 0, [said] * i) for i in (1, 2)]
    sounds.jsonl(Path("cuts.jsonl"), cuts)


def lists():
    audio()
    Path("clips").mkdir(exist_ok=True)
    shutil.copy("a.flac", "clips")
    write(
        "brain.csv",
        'ID,duration,wav,start,stop,wrd,spk_id\nu0,0.01,a.wav,0,80,"é, b",7\nu1,0.01,a.flac,8,88,c,7\n',
    )
    write("voice.tsv", 'client_id\tpath\tsentence\tup_votes\nx\ta.flac\t"é\t2\n')
    place = {"file": "a.wav", "start": 8, "stop": 88}
    write("brain.json", json.dumps({"u0": {"wav": place, "length": 0.01, "words": "é"}}, indent=1))
    write(
        "array.json", json.dumps([{"audio_filepath": "a.wav", "duration": 0.025, "text": "é"}] * 2, indent=1)
    )
    recording = sounds.lhotse_recording(Path("a.wav"), 200)
    changes = [{"name": "Speed", "kwargs": {"factor": 1.25}}, {"name": "Volume", "kwargs": {"factor": 2}}]
    faster = {**recording, "transforms": changes, "num_samples": 160, "duration": 0.02}
    one, two = (sounds.lhotse_cut(key, of, 0, 0.02) for key, of in (("u0", recording), ("u1", faster)))
    padding = {
        "id": "p",
        "type": "PaddingCut",
        "duration": 0.01,
        "sampling_rate": 8000,
        "feat_value": -23,
        "num_samples": 80,
    }
    tracks = [
        {"cut": one, "type": "MonoCut", "offset": 0},
        {"cut": two, "type": "MonoCut", "offset": 0.01, "snr": 9},
    ]
    tracks.append({"cut": padding, "type": "PaddingCut", "offset": 0.03})
    sounds.jsonl(Path("mixed.jsonl"), [two, {"id": "m", "type": "MixedCut", "tracks": tracks}])
    flac = Path("a.flac").read_bytes()
    write("espnet.ark", b"u0 AUDIO\2" + len(flac).to_bytes(2, "little") + flac)
    write("espnet.scp", "u0 espnet.ark:3\n")


def containers():
    from tests.audio.test_containers import write_with_av

    for name, codec in (("a.m4a", "aac"), ("a.webm", "libopus")):
        write_with_av(Path(name), np.arange(900, dtype=np.int16), codec)
    soundfile.write("long.flac", np.arange(30_000, dtype=np.int16) // 999, 8000)
    sounds.jsonl(
        Path("long.jsonl"), [{"audio_filepath": "long.flac", "offset": t, "duration": 0.1} for t in (1, 3)]
    )


def lhotse():
    from tests.audio.test_lhotse import stored

    sounds.jsonl(Path("stored.jsonl"), [stored(np.linspace(0, 9, 60, dtype=np.float32).reshape(20, 3))[0]])
    audio()
    st.convert(st.read_audio(["a.flac"]), "shar:shar")


SAVED = {  # How to open each corpus of `saved_indexes`, by its folder.
    "webdataset": st.read_webdataset,
    "parquet": st.read_parquet,
    "shar": st.read_lhotse,
    "kaldi": lambda folder: st.read_kaldi(f"{folder}/feats.ark"),
    "htk": lambda folder: st.read_htk(f"{folder}/feats.scp"),
    "ctf": lambda folder: st.read_ctf(f"{folder}/data.ctf"),
    "cbf": lambda folder: st.read_cbf(f"{folder}/data.cbf"),
    "egs": lambda folder: st.read_egs(f"ark:{folder}/cegs.ark"),
}


def saved_indexes():
    """Write corpora that have one saved index each, and beside each folder that index, unzipped."""
    Path("audio").mkdir()
    for key in "ab":
        sounds.write(Path(f"audio/{key}.flac"), 200)
    frames = [np.ones((2, 2), "f4"), np.eye(3, 2, dtype="f4")]
    source = st.join(
        st.read_audio("audio"), st.from_arrays(feats=frames, text=["é", "b"], label=[1, 0], ids=["a", "b"])
    )
    streams = {
        "shar": ["audio", "text"],
        "htk": ["feats"],
        "ctf": ["feats", "label"],
        "cbf": ["feats", "label"],
    }
    for form in ("webdataset", "parquet", *streams):
        st.convert(source, f"{form}:{form}", streams=streams.get(form))
    st.convert(source, "ark:kaldi/feats.ark", streams=["feats"])
    Path("egs").mkdir()
    st.egs.write("ark:egs/cegs.ark", list(st.egs.read(f"ark:{EGS}/chain"))[:2])
    for folder, read in SAVED.items():
        with saving_indexes() as written:
            read(folder)
        write(f"{folder}.raw", gzip.decompress(Path(*written).read_bytes()))


def data_directory():
    frames = writing.matrices(LENGTHS, dim=2)
    writing.write_table(Path("feats.ark"), {key: writing.floats(x) for key, x in frames.items()})
    statistics = writing.floats(np.array([[1.0, 2, 4], [9, 8, 0]]))
    writing.write_table(Path("cmvn.ark"), {"ann": statistics, "bob": statistics})
    write("utt2spk", "utt0 ann\nutt1 ann\nutt2 bob\n")


def shards():
    members = tars.members_of(tars.samples(2, longest=4))
    link = ("again.npy", {"type": tarfile.LNKTYPE, "linkname": members[1][0]})
    for name, form in (("gnu", tarfile.GNU_FORMAT), ("pax", tarfile.PAX_FORMAT)):
        renamed = [("l" * 110 + name, data) for name, data in members[3:]]
        more = [link, ("again.cls", b"1"), ("again.txt", b"")]
        write(f"{name}.tar", _trimmed(tars.tar([*members[:3], *renamed, *more], form)))
    write("plain.tgz", gzip.compress(tars.tar(members), mtime=0))
    array = np.arange(6, dtype="f4").reshape(3, 2)
    write("a.npy", tars.npy(array))
    write("b.npy", tars.npy(np.asfortranarray(array, ">i2"), version=(2, 0)))
    with zipfile.ZipFile(npz := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("x.npy"), tars.npy(array))
    write("a.npz", npz.getvalue())
    chunks = (struct.pack("<8s8sqqq", b"f4", b"", 2, 3, 2), array.tobytes())
    write("a.ten", b"".join(b"~TenBin~" + struct.pack("<q", len(c)) + c.ljust(64, b"\0") for c in chunks))
    write("a.json", json.dumps({"words": ["é", 1.5]}))
    write("a.cls", "12")
    write("a.txt.gz", gzip.compress(b"words", mtime=0))


def parquet():
    import pyarrow as pa
    import pyarrow.parquet as pq

    soundfile.write(wav := io.BytesIO(), np.zeros(9), 8000, format="wav")
    features = {"audio": {"_type": "Audio", "sampling_rate": 8000}, "label": {"names": ["a", "b"]}}
    columns = {
        "id": ["a", "b", "c"],
        "audio": [{"bytes": wav.getvalue(), "path": None}] * 3,
        "text": ["é", None, ""],
        "label": [0, 1, 0],
        "feats": [[[1.0, 2.0]], [[3.0, 4.0]] * 2, [[5.0, 6.0]]],
        "note": [{"words": ["x"]}] * 3,
    }
    table = pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    pq.write_table(table, "snappy.parquet", row_group_size=2, store_schema=False, write_statistics=False)
    pq.write_table(table, "plain.parquet", compression="none", use_dictionary=False, write_statistics=False)
    Path("saved").mkdir(exist_ok=True)
    with pa.ipc.new_stream("saved/a.arrow", table.schema) as stream:
        stream.write_table(table, max_chunksize=2)
    write("saved/state.json", json.dumps({"_data_files": [{"filename": "a.arrow"}]}))


def _trimmed(tar):
    """Return a tar with no more zeros than its end marker needs, so that mutations hit something."""
    return tar[: -(-len(tar.rstrip(b"\0")) // 512) * 512 + 1024]


def configs():
    htk()
    ctf()
    write("mfcc.conf", "--use-energy=false\n--num-mel-bins=40 # A note.\n--sample-frequency=8000\n")
    write(
        "text.cntk",
        """n = 2; command = train
train = [ reader = [ randomizationWindow = $n$; frameMode = false # A note.
  deserializers = ( [ type = "CNTKTextFormatDeserializer"; file = "$ConfigDir$/a.ctf"
    input = [ x = [ dim = 24; format = dense ]; w = { alias = 'y'; dim = 3; format = "sparse" } ] ] ) ] ]
""",
    )
    write(
        "speech.cntk",
        """reader = [ readerType = HTKMLFReader; truncated = true; truncationLength = 3; frameMode = false
  x = [ dim = 3; contextWindow = 1:1; type = real; scpFile = a.scp ]
  y = [ mlfFile = frames.mlf; labelDim = 3 ] ]
""",
    )
