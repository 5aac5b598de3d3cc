"""What is fuzzed: for each parser, its sample files and the ways to use them."""

import gzip
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import stoker as st
from stoker import cntk, egs
from stoker.egs.explaining import survey, words
from stoker.formats.kaldi.tables.codes import KINDS
from stoker.transforms import Crop, Intensity, Mfcc, Normalize, Scale
from tests.bad_files import samples
from tests.shards import tars

NOWHERE = "ark:/dev/null"


class Target(NamedTuple):
    """`use(file, rng)` is called once `file` is mutated. If it returns a source, that is read too."""

    write_samples: Callable
    files: str
    use: Callable


def table(file, rng):
    kind = rng.choice([None] * 8 + list(KINDS))
    flags = rng.choice(["", "", "", ",p"])
    if file.endswith(".gz"):
        return st.read_kaldi(f"ark{flags}:{file}", kind=kind)
    if not file.endswith(".scp") and rng.random() < 0.2:
        Path("zipped.gz").write_bytes(gzip.compress(Path(file).read_bytes(), 1))
        return st.read_kaldi(f"ark{flags}:zipped.gz", kind=kind)
    if (script := Path(file).with_suffix(".scp")).exists() and (file == script.name or rng.random() < 0.4):
        return st.read_kaldi(f"scp{flags}:{script}", kind=kind)
    return st.read_kaldi(f"ark{flags}:{file}", kind=kind)


def labels(file, rng):
    return st.read_kaldi(file, **rng.choice([{"pdfs_from": "gmm.mdl"}, {"classes": 8}]))


def egs_source(file, rng):
    if file.endswith(".scp"):
        return st.read_egs(f"scp:{file}")
    return st.read_egs(f"ark{rng.choice(['', '', ',p'])}:{file}")


def egs_command(file, rng):
    source = f"{'scp' if file.endswith('.scp') else 'ark'}{rng.choice(['', '', ',p'])}:{file}"
    uses = [
        lambda: egs.copy(source, "ark,t:/dev/null", frame_shift=1, left_context=1),
        lambda: egs.copy(source, NOWHERE, weights="ark:weights", outputs="ark:names"),
        lambda: egs.copy(source, NOWHERE),
        lambda: egs.merge(source, NOWHERE, minibatch_size="1:3", compress=rng.random() < 0.5),
        lambda: egs.shuffle(source, NOWHERE, buffer_size=rng.choice([None, 1])),
        lambda: egs.write(NOWHERE, egs.read(source)),
        lambda: words(survey(source)[0]),
    ]
    rng.choice(uses)()


def relabel(file, rng):
    egs.copy("ark:chain.egs", NOWHERE, weights="ark:weights", outputs="ark:names")


def get(file, rng):
    def named(*tables):
        return f"{file[-3:]}:{file}" if Path(file).stem in tables else f"ark:{rng.choice(tables)}.ark"

    options = {"online_ivectors": named("ivectors"), "online_ivector_period": 10, "left_context": 1}
    targets = named("hard", "soft", "supervision") if "weights" not in file else "ark:supervision.ark"
    if "supervision" in targets:
        options |= {"frame_subsampling_factor": 3, "deriv_weights_rspecifier": named("weights")}
        options |= rng.choice(
            [{}, {"normalization_fst": "normalization.fst"}, {"transition_model": "final.mdl"}]
        )
    else:
        options["num_pdfs"] = 2 * samples.PHONES
    egs.get(named("fm", "cm", "cm2", "cm3"), targets, NOWHERE, num_frames=rng.choice([6, None]), **options)


def normalize(file, rng):
    egs.normalize("normalization.fst", f"ark:{file if file.endswith('.egs') else 'raw.egs'}", NOWHERE)


def end_to_end(file, rng):
    egs.get(
        "ark:fm.ark", f"ark:{file}", NOWHERE, end_to_end=True, transition_model="final.mdl", num_frames=None
    )


def denominator(file, rng):
    from stoker.chain import Denominator

    Denominator(file)


def feature_config(file, rng):
    try:
        Mfcc.from_config(file)
    except ValueError as error:  # A value out of range, as in a call.
        raise st.StokerError(str(error)) from error


def mlf(file, rng):
    if file == "frames.mlf":
        return st.join(y=st.read_mlf(file, classes=rng.choice([None, 3])), x=st.read_htk("a.scp"))
    return st.read_mlf("times.mlf", "states")


def ctf(file, rng):
    stated = {"streams": ["x", "y"], "dims": {"x": 24, "y": 3}, "sparse": {"x": False, "y": True}}
    by_line = {"streams": ["x", "z"], "skip_ids": True, "defines_size": "z", "max_errors": 2}
    return st.read_ctf(file, **rng.choice([{}, {"max_errors": 9}, stated, {**stated, "csr": True}, by_line]))


def images(file, rng):
    beside = Path(file).with_name("map.txt")
    source = st.read_images(beside if beside.exists() else f"{file}.map", color=rng.choice(["rgb", "gray"]))
    return source.transform(image=[Crop(size=5), Scale(3, 3)][rng.randrange(2) :])


def opencv_xml(file, rng):
    last = Normalize(file) if file == "mean.xml" else Intensity(file, 0.1)
    return st.read_images("a.png.map").transform(image=[Scale(3, 3), last])


def recordings(file, rng):
    if file in ("text", "utt2spk"):
        return st.read_kaldi_dir(".", missing="drop")
    return st.read_audio("wav.scp", segments=file if file == "cuts" else rng.choice([False, "cuts"]))


def tar(file, rng):
    data = bytearray(Path(file).read_bytes())
    for at in range(0, len(data) - 511, 512):  # A right checksum lets a change reach further.
        if data[at + 257 : at + 262] == b"ustar" and rng.random() < 0.9:
            checksum = sum(data[at : at + 148]) + 256 + sum(data[at + 156 : at + 512])
            data[at + 148 : at + 156] = b"%06o\0 " % checksum
    Path("mended.tar").write_bytes(gzip.compress(data, 1) if rng.random() < 0.3 else data)
    return st.read_webdataset("mended.tar", on_error=rng.choice(["raise", "skip"]))


def member(file, rng):
    members = [(f"u0{file[1:]}", Path(file).read_bytes())]
    members += [("u1.npy", tars.npy([[1.0, 2.0]]))] * (file.endswith(".npy") and rng.random() < 0.5)
    Path("members.tar").write_bytes(tars.tar(members))
    return st.read_webdataset("members.tar", on_error=rng.choice(["raise", "skip"]))


def saved_index(file, rng):
    form, refuse = Path(file).stem, mock.Mock(side_effect=st.StokerError("the saved index is not used"))
    next(Path(form).glob("*.index")).write_bytes(gzip.compress(Path(file).read_bytes(), 1))
    with mock.patch("stoker.io.index.log", warning=refuse):
        return samples.SAVED[form](form)


def config(file, rng):
    cntk.from_config(file).next_minibatch(3)


PACKERS = {
    "frames": st.Frames(3),
    "buckets": st.Buckets(max_frames=6),
    "slots": st.Truncated(slots=2, length=2),
}


def _reader(name):
    return st.Reader(st.read_kaldi("fm.scp"), PACKERS[name], threads=0)


def write_checkpoints():
    samples.kaldi()
    for name in PACKERS:
        next(iter(reader := _reader(name)))
        Path(name).write_text(json.dumps(reader.state_dict()))


def checkpoint(file, rng):
    try:
        state = json.loads(Path(file).read_bytes())
    except (ValueError, RecursionError):
        state = None
    (reader := _reader(file)).load_state_dict(state)
    list(reader)


def _arks(names):
    return " ".join(f"{name}.ark" for name in names.split())


_EGS = ("chain", "plain", "e2e", "unnormalized", "dense")
_ALL_EGS = (*_EGS, "merged", "plain-merged")

TARGETS = {
    "kaldi-matrices": Target(samples.kaldi, _arks("fm dm cm1 cm2 cm3 large keyless") + " fm.gz", table),
    "kaldi-binary": Target(samples.kaldi, _arks("fv dv ali post int float") + " ali.gz", table),
    "kaldi-text": Target(
        samples.kaldi, _arks("matrix-text vector-text ali-text post-text int-text float-text words"), table
    ),
    "kaldi-labels": Target(samples.kaldi, _arks("ali post ali-text post-text"), labels),
    "kaldi-scp": Target(samples.kaldi, "ranges.scp ranges.scp fm.scp cm1.scp post.scp ali-text.scp", table),
    "kaldi-model": Target(
        samples.kaldi,
        "gmm.mdl gmm.txt.mdl chain.mdl chain.txt.mdl",
        lambda file, rng: st.read_kaldi(rng.choice(["ali.ark", "post.ark"]), pdfs_from=file),
    ),
    "kaldi-directory": Target(
        samples.data_directory,
        "cmvn.ark cmvn.scp utt2spk feats.scp feats.ark",
        lambda file, rng: st.read_kaldi_dir(".", cmvn=True, variance=True, missing="drop"),
    ),
    "egs-binary": Target(samples.egs, " ".join(f"{n}.egs" for n in _ALL_EGS) + " old chain.scp", egs_source),
    "egs-text": Target(samples.egs, " ".join(f"{n}.txt" for n in _EGS), egs_source),
    "egs-commands-binary": Target(
        samples.egs, " ".join(f"{n}.egs" for n in _ALL_EGS) + " old plain.scp", egs_command
    ),
    "egs-commands-text": Target(samples.egs, " ".join(f"{n}.txt" for n in _ALL_EGS), egs_command),
    "egs-weights": Target(samples.egs, "weights names", relabel),
    "egs-get": Target(
        samples.egs_inputs,
        _arks("fm cm cm2 cm3 ivectors hard soft weights supervision supervision supervision")
        + " cm.scp soft.scp",
        get,
    ),
    "egs-normalize": Target(samples.egs_inputs, "normalization.fst raw.egs unconverted.egs", normalize),
    "egs-end-to-end": Target(samples.egs_inputs, "graphs.ark", end_to_end),
    "denominator": Target(samples.egs_inputs, "normalization.fst", denominator),
    "htk": Target(
        samples.htk, "a.htk b.htk c.htk", lambda file, rng: st.read_htk(rng.choice([file, "a.scp"]))
    ),
    "htk-scp": Target(samples.htk, "a.scp", lambda file, rng: st.read_htk(file)),
    "mlf": Target(samples.htk, "times.mlf frames.mlf states", mlf),
    "ctf": Target(samples.ctf, "a.ctf", ctf),
    "cbf": Target(
        samples.ctf, "floats.cbf doubles.cbf", lambda file, rng: st.read_cbf(file, csr=rng.random() < 0.5)
    ),
    "image-maps": Target(samples.images, "plain/map.txt stored/map.txt", images),
    "base64": Target(samples.images, "base64/map.txt", images),
    "zip": Target(samples.images, "stored/a.zip deflated/a.zip", images),
    "jpeg": Target(samples.images, "a.jpg b.jpg", images),
    "other-images": Target(samples.images, "a.png a.bmp a.tiff a.webp a.ppm a.gif", images),
    "mean-files": Target(samples.images, "mean.xml pca.xml", opencv_xml),
    "audio": Target(
        samples.audio,
        "a.wav b.wav c.wav a.flac a.ogg a.mp3",
        lambda file, rng: st.read_audio(file, channel=rng.choice([None, 0, "mean"])),
    ),
    "wav-scp": Target(samples.audio, "wav.scp wav.ark utt2dur cuts text utt2spk", recordings),
    "manifests": Target(
        samples.audio,
        "nemo.jsonl recordings.jsonl cuts.jsonl",
        lambda file, rng: st.read_audio(file, channel=rng.choice([0, "mean"])),
    ),
    "audio-lists": Target(
        samples.lists, "brain.csv voice.tsv brain.json array.json", lambda file, rng: st.read_audio(file)
    ),
    "espnet": Target(samples.lists, "espnet.ark", lambda file, rng: st.read_audio("espnet.scp")),
    "containers": Target(samples.containers, "a.m4a a.webm", lambda file, rng: st.read_audio(file)),
    "flac-segments": Target(samples.containers, "long.flac", lambda file, rng: st.read_audio("long.jsonl")),
    "lhotse-cuts": Target(samples.lists, "mixed.jsonl", lambda file, rng: st.read_lhotse(file)),
    "lilcom": Target(samples.lhotse, "f.lca stored.jsonl", lambda file, rng: st.read_lhotse("stored.jsonl")),
    "shar": Target(samples.lhotse, "shar/recording.000000.tar", lambda file, rng: st.read_lhotse("shar")),
    "saved-indexes": Target(
        samples.saved_indexes, " ".join(f"{form}.raw" for form in samples.SAVED), saved_index
    ),
    "tar": Target(samples.shards, "gnu.tar pax.tar", tar),
    "tar-gzip": Target(samples.shards, "plain.tgz", lambda file, rng: st.read_webdataset(file)),
    "tar-gzip-indexed": Target(
        samples.shards, "plain.tgz", lambda file, rng: st.join(st.read_webdataset(file))
    ),
    "parquet": Target(
        samples.parquet, "snappy.parquet plain.parquet", lambda file, rng: st.read_parquet(file)
    ),
    "arrow": Target(
        samples.parquet,
        "saved/a.arrow saved/a.arrow saved/state.json",
        lambda file, rng: st.read_parquet("saved"),
    ),
    "npy": Target(samples.shards, "a.npy b.npy", member),
    "tar-members": Target(samples.shards, "a.npz a.ten a.json a.cls a.txt.gz", member),
    "feature-config": Target(samples.configs, "mfcc.conf", feature_config),
    "brainscript": Target(samples.configs, "text.cntk speech.cntk", config),
    "checkpoints": Target(write_checkpoints, " ".join(PACKERS), checkpoint),
}
