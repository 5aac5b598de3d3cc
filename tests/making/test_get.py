import hashlib
import pickle
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import stoker as st
from benchmarks import chain_corpus
from stoker import egs
from stoker.cli.egs import main
from stoker.egs import lookup
from stoker.egs.making import cutting, utterances
from tests.making.conftest import LENGTHS, PHONES

PLAIN = f"nnet3-get-egs --num-pdfs={2 * PHONES}"
CHAIN = "nnet3-chain-get-egs --frame-subsampling-factor=3"
IVECTORS = "--ivectors=ark:ivectors.ark --online-ivector-period=10"
EDGES = "--left-context=9 --right-context=130 --left-context-initial=0 --right-context-final=2"

# These leave no uneven gaps, so Kaldi repeats itself. The digests are of what Kaldi 5.5.1172 wrote.
KALDI_WROTE = {
    f"{PLAIN} ark:cm.ark ark:hard.ark ark:out": "29b547bbece4",
    f"{PLAIN} --num-frames=7,5 --num-frames-overlap=3 --left-context=1 {IVECTORS} "
    "scp:cm.scp ark:soft.ark ark:out": "e5d403be5e0b",
    f"{PLAIN} --num-frames=8,7 --num-frames-overlap=3 --right-context=1 "
    "ark:fm.ark scp:soft.scp ark:out": "a9a1f980de54",
    f"{PLAIN} --num-frames=-1 {EDGES} {IVECTORS} --compress=false "
    "ark:fm.ark ark,s,cs:soft.ark ark:out": "1ca131202b1e",
    f"{PLAIN} --num-frames=20 --num-frames-overlap=12 {EDGES} "
    "ark:cm2.ark ark:soft.ark ark,t:out": "ff43c611963c",
    f"{CHAIN} --num-frames=20,14 --num-frames-overlap=9 --srand=4 --long-key {EDGES} {IVECTORS} "
    "--deriv-weights-rspecifier=ark:weights.ark ark:cm3.ark ark:supervision.ark ark:out": "df7ffb34b49c",
    f"{CHAIN} --num-frames=-1 --left-context=200 {IVECTORS} "
    "ark:cm.ark scp:supervision.scp ark:out": "b8d0f7ac39bf",
    f"{CHAIN} --num-frames=6 --num-frames-overlap=4 ark:fm.ark ark:supervision.ark ark,t:out": "d2c0875bfab4",
}


def digest(path="out"):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:12]


@pytest.mark.parametrize("command", KALDI_WROTE)
@pytest.mark.parametrize("small_blocks", [False, True])
def test_bytes_are_kaldis(corpus, monkeypatch, command, small_blocks):
    if small_blocks:
        monkeypatch.setattr(cutting, "_BLOCK_BYTES", 5000)
        monkeypatch.setattr(utterances, "_BATCH_UTTERANCES", 3)
    assert main(command.split()) == 0
    assert digest() == KALDI_WROTE[command]


@pytest.mark.parametrize("command", KALDI_WROTE)
def test_kaldi_still_writes_those_bytes(corpus, kaldi_bin, command):
    tool, *arguments = command.split()
    subprocess.run([kaldi_bin / tool, *arguments], check=True, capture_output=True)
    assert digest() == KALDI_WROTE[command]


def plain(features="ark:cm.ark", targets="ark:soft.ark", destination="ark:out", **options):
    return egs.get(features, targets, destination, **{"num_pdfs": 2 * PHONES, "num_frames": 16, **options})


def chain(features="ark:cm.ark", targets="ark:supervision.ark", **options):
    return egs.get(
        features, targets, "ark:out", **{"num_frames": 30, "frame_subsampling_factor": 3, **options}
    )


def write_table(path, objects):
    Path(path).write_bytes(b"".join(b"%s \0B%s" % (key.encode(), value) for key, value in objects.items()))


def test_subsampled_plain_egs_have_one_weighted_target_for_each_output_frame(corpus):
    write_table("feats", {"a": chain_corpus.matrix(np.zeros((17, 2)))})
    write_table("post", {"a": chain_corpus.posterior([[(pdf, 1.0)] for pdf in range(6)])})
    plain("ark:feats", "ark:post", num_frames=12, frame_subsampling_factor=3, num_frames_overlap=6)
    first, second = egs.read("ark:out")
    assert (first.key, second.key) == ("a-0", "a-6")
    assert first["output"].indexes[:, 1].tolist() == [0, 3, 6, 9]
    np.testing.assert_array_equal(first["output"].dense(), np.eye(10)[:4] * [[1], [1], [0.5], [0.5]])
    np.testing.assert_array_equal(second["output"].dense(), np.eye(10)[2:6] * [[0.5], [0.5], [1], [1]])


def test_frames_past_the_posteriors_or_the_weights_count_for_nothing(corpus):
    write_table("feats", {"a": chain_corpus.matrix(np.zeros((6, 2)))})
    Path("post").write_text("a [ 3 1 ] [ 2 0.5 1 0.25 2 -0.5 ] [ ] [ 0 1 ]\r\n")
    plain("ark:feats", "ark:post", num_frames=6)
    [eg] = egs.read("ark:out")
    assert eg["output"].matrix.nnz == 3
    assert eg["output"].dense().sum(axis=1).tolist() == [1, 0.25, 0, 1, 0, 0]
    write_table("graph", {"a": chain_corpus.supervision([(0, 1, 1, 0), (1, 2, 2, 0)], 2, 2, weight=0.5)})
    Path("weights").write_text("a [ 0.25 ]")
    chain("ark:feats", "ark:graph", num_frames=6, deriv_weights_rspecifier="ark:weights")
    [eg] = egs.read("ark:out")
    assert eg["output"].deriv_weights.tolist() == [0.25, 0] and eg["output"].weight == 0.5


def test_gaps_follow_the_seed(corpus):
    def keys(seed):
        chain(num_frames=27, srand=seed)
        return [eg.key for eg in egs.read("ark:out")]

    assert keys(3) == keys(3) != keys(4)


@pytest.mark.parametrize("targets", ["ark:soft.ark", "ark:cat soft.ark |", "scp:soft.scp"])
def test_targets_may_come_in_any_order_and_twice(corpus, targets):
    lines = Path("cm.scp").read_text().splitlines(keepends=True)
    Path("mixed.scp").write_text("".join(lines[::-1] + lines[4:5] * 2))
    plain("scp:mixed.scp", targets, num_frames=None)
    posteriors, made = st.read_kaldi("ark:soft.ark", classes=2 * PHONES), list(egs.read("ark:out"))
    assert len(made) == len(LENGTHS) + 2
    for eg in made:
        np.testing.assert_allclose(eg["output"].dense(), posteriors[eg.key[:-2]]["data"].toarray(), 1e-6)


@pytest.mark.parametrize("targets", ["ark:many", "ark:cat many |"])
def test_passed_targets_are_not_kept_in_memory(corpus, monkeypatch, targets):
    monkeypatch.setattr(lookup, "_KEPT_BYTES", 1 << 16)
    frames = chain_corpus.posterior([[(1, 1.0)]] * 3000)
    write_table("many", {f"k{i}": frames for i in range(400)})
    write_table("feats", dict.fromkeys(["k399", "k0"], chain_corpus.matrix(np.zeros((3000, 1)))))
    plain("ark:feats", targets)
    tracemalloc.start()
    assert plain("ark:feats", targets).written > 300
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(frames) * 400 / 4


def test_ranges_give_uncompressed_parts(corpus):
    place = Path("cm.scp").read_text().splitlines()[1]
    Path("part.scp").write_text(f"{place}[1:63,2:4]\n")
    plain("scp:part.scp", num_frames=None, compress=False)
    [eg] = egs.read("ark:out")
    np.testing.assert_array_equal(eg["input"].matrix, st.read_kaldi("ark:cm.ark")[1]["data"][1:, 2:5])
    Path("part.scp").write_text(f"{place}[1:64]\n")
    with pytest.raises(st.FormatError, match=r"u000001.*range does not fit a 61 x 6"):
        plain("scp:part.scp")


def test_mixed_and_sparse_features_keep_their_forms(corpus):
    Path("feats").write_bytes(
        b"u000000 rows=7 " + b"".join(b"dim=9 [ %d 1 ] " % i for i in range(7)) + b"\nu000001 \0B"
        + chain_corpus.matrix(np.ones((61, 2)), 3)
    )  # fmt: skip
    plain("ark:feats", num_frames=None, left_context=2, destination="ark,scp:out,out.scp")
    first, second = egs.read("scp:out.scp")
    assert first["input"].matrix.indices.tolist() == [0, 0, 0, 1, 2, 3, 4, 5, 6]
    assert second["input"].matrix.form == "CM3"


def test_skipped_utterances_are_counted_by_reason(corpus, caplog):
    lines = Path("soft.scp").read_text().splitlines()
    lines[2] = "u000002 " + lines[3].split(" ", 1)[1]
    Path("some.scp").write_text("\n".join(lines[:-2]))
    summary = pickle.loads(pickle.dumps(plain(targets="scp:some.scp")))
    assert summary.read == len(LENGTHS) and summary.written == len(list(egs.read("ark:out")))
    assert sorted(summary.skipped.values()) == [1, 1, 2]
    assert "1 shorter than 16 frames" in caplog.messages[-1] and "2 not in the table" in caplog.messages[-1]


def test_disorder_under_the_flag_s_is_an_error(corpus):
    write_table("post", dict.fromkeys(["u000009", "u000001"], chain_corpus.posterior([[]] * 62)))
    with pytest.raises(st.FormatError, match="sorted"):
        plain(targets="ark,s,cs:post")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "arcs",
    [
        [(0, 1, 1, 0), (1, 2, 0, 0)],  # An epsilon.
        [(0, 1, 1, 0), (1, 2, 3, 0)],  # A label above the dimension.
        [(0, 1, 1, 0), (1, 1, 1, 0), (1, 2, 1, 0)],
        [(0, 2, 1, 0), (2, 1, 1, 0)],
        [(0, 1, 1, 0)],
        [(0, 1, 1, 0), (0, 2, 1, 0), (2, 3, 1, 0)],
        [(0, 1, 1, 0), (1, 2, 1, 0), (2, 3, 1, 0)],
        [(0, 1, 1, 0), (0, 2, 1, 0), (1, 2, 1, 0)],
    ],
)
def test_graphs_that_cannot_be_cut_are_named(corpus, arcs):
    write_table("feats", {"a": chain_corpus.matrix(np.zeros((6, 2)))})
    write_table("graph", {"a": chain_corpus.supervision(arcs, 2, 2)})
    with pytest.raises(st.FormatError, match="graph, byte 2, key 'a'"):
        chain("ark:feats", "ark:graph", num_frames=3)


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("get --num-pdfs=10 ark:cm.ark ark:hard.ark ark:out", 0, "read 10,"),
        (
            "get --frame-subsampling-factor=3 --num-frames=29 ark:cm.ark ark:supervision.ark ark:out",
            0,
            "[30]",
        ),
        ("get ark:cm.ark ark:hard.ark ark:out", 255, "--num-pdfs"),
        ("nnet3-get-egs ark:cm.ark ark:supervision.ark ark:out", 255, "--num-pdfs is required"),
        ("nnet3-get-egs --num-pdfs=9 ark:cm.ark ark:hard.ark ark:out", 255, "pdf 9 is not below"),
        (f"{PLAIN} --num-frames=8 --num-frames-overlap=8 ark:cm.ark ark:hard.ark ark:out", 255, "overlap"),
        (f"{PLAIN} --num-frames=8, ark:cm.ark ark:hard.ark ark:out", 255, "bad option"),
        (f"{PLAIN} --srand=1 ark:cm.ark ark:hard.ark ark:out", 255, "unknown option"),
        (f"{PLAIN} ark:cm.ark ark:weights.ark ark:out", 255, "expected a posterior"),
        (f"{PLAIN} normalization.fst ark:cm.ark ark:hard.ark ark:out", 1, "4 arguments"),
        (f"{PLAIN} --num-frames=400 ark:cm.ark ark:hard.ark ark:out", 1, "10 shorter than 400"),
        ("nnet3-chain-get-egs ark:cm.ark ark:supervision.ark ark:out", 1, "--frame-subsampling-factor"),
        (
            f"{CHAIN} --ivectors=ark:ivectors.ark --length-tolerance=0 "
            "ark:cm.ark ark:supervision.ark ark:out",
            1,
            "period",
        ),
        (
            f"{CHAIN} --normalization-fst-scale=0 normalization.fst ark:cm.ark ark:supervision.ark ark:out",
            255,
            "scale",
        ),
    ],
)
def test_exit_statuses(corpus, caplog, command, status, message):
    assert main(command.split()) == status
    assert message in caplog.text
    assert status != 255 or not Path("out").exists()


def test_get_works_between_pipes(corpus):
    plain()
    command = [sys.executable, "-m", "stoker", "egs", *PLAIN.split(), "--num-frames=16", "ark:-"]
    features = Path("cm.ark").read_bytes()
    done = subprocess.run([*command, "ark,s,cs:cat soft.ark |", "ark:-"], input=features, capture_output=True)
    assert done.returncode == 0 and done.stdout == Path("out").read_bytes()


@pytest.mark.parametrize("victim", ["fm.ark", "fm.scp", "supervision.ark", "final.mdl", "normalization.fst"])
def test_no_input_is_overwritten(corpus, victim):
    content = Path(victim).read_bytes()
    options = {"transition_model": "final.mdl", "normalization_fst": "normalization.fst", "num_frames": 30}
    with pytest.raises(st.StokerError, match="both read and written"):
        egs.get("scp:fm.scp", "ark:supervision.ark", f"ark:{victim}", frame_subsampling_factor=3, **options)
    assert Path(victim).read_bytes() == content
