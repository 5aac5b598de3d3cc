import math
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import stoker as st
from benchmarks import chain_corpus
from stoker import egs
from stoker.cli.egs import main
from tests.making.conftest import LENGTHS
from tests.making.test_graphs import assert_alike, normalization_costs, paths

# Phone 0, then phone 1 or, at a cost and through an epsilon, phone 2. Phone p has the ids 2p + 1 and 2p + 2.
ARCS = [
    [(1, 0.0, 1)],
    [(2, 0.25, 1), (3, 0.5, 2), (0, 1.0, 3)],
    [(4, 0.0, 2)],
    [(5, 0.125, 4)],
    [(6, 0.0, 4)],
]
WIDTHS = "--num-frames=9,57,90,120,45,198,33,150,300,66"
OPTIONS = ["--frame-subsampling-factor=3", "--left-context=4", "--right-context=2", WIDTHS]


def write_graphs(keys, arcs=ARCS):
    Path("graphs").write_bytes(
        b"".join(key.encode() + b" " + chain_corpus.vector_graph(arcs) for key in keys)
    )


def get(**options):
    options = {"transition_model": "final.mdl", "num_frames": None, **options}
    return egs.get("ark:fm.ark", "ark:graphs", "ark:out", end_to_end=True, **options)


def test_each_utterance_gets_the_paths_of_its_graph(corpus):
    write_graphs(["u000003", "lost", "u000000"])
    options = {"frame_subsampling_factor": 3, "left_context": 2, "compress": False}
    summary = get(**options)
    assert (summary.read, summary.written, summary.skipped.total()) == (3, 2, 1)
    arcs = [(source, target, label, cost) for source, own in enumerate(ARCS) for label, cost, target in own]
    wanted = paths(egs.Graph(0, *map(np.array, zip(*arcs, strict=True)), np.zeros(len(ARCS))))
    for eg in egs.read("out"):
        feats, output = st.read_kaldi("fm.ark")[eg.key]["data"], eg["output"]
        frames = math.ceil(len(feats) / 3)
        assert output.end_to_end and len(output.indexes) == frames and output.deriv_weights.all()
        rows = np.arange(-2, 3 * frames).clip(0, len(feats) - 1)
        np.testing.assert_array_equal(eg["input"].matrix, feats[rows])
        assert_alike(output.graphs[0], {k: [min(v)] for k, v in wanted.items()})
    get(normalization_fst="normalization.fst")
    normalized = {k: [min(v) + more for more in normalization_costs(k)] for k, v in wanted.items()}
    assert_alike(next(egs.read("out"))["output"].graphs[0], normalized)


@pytest.mark.parametrize("form", ["ark", "ark,t"])
@pytest.mark.parametrize("features", ["scp:fm.scp", "ark:cm.ark"])
def test_kaldi_makes_the_same_egs(corpus, kaldi_bin, features, form):
    write_graphs(f"u{i:06}" for i in range(len(LENGTHS)))
    subprocess.run([kaldi_bin / "fstcopy", "ark:graphs", f"{form}:copied"], check=True, capture_output=True)
    ivectors = ["--ivectors=scp:ivectors.scp", "--online-ivector-period=10", "--srand=3"]
    arguments = [*OPTIONS, *ivectors, features, "ark:copied", "final.mdl"]
    tool = "nnet3-chain-e2e-get-egs"
    subprocess.run([kaldi_bin / tool, *arguments, "ark:kaldi"], check=True, capture_output=True)
    assert main([tool, *arguments, "ark:out"]) == 0
    for ours, theirs in zip(egs.read("out"), egs.read("kaldi"), strict=True):
        np.testing.assert_equal([*map(vars, ours.ios)], [*map(vars, theirs.ios)])
        assert_alike(ours["output"].graphs[0], paths(theirs["output"].graphs[0]))
        np.testing.assert_equal(vars(ours["output"]) | {"graphs": 0}, vars(theirs["output"]) | {"graphs": 0})


def test_graphs_that_do_not_suit(corpus):
    write_graphs(["u000000"])
    with pytest.raises(st.FormatError, match=r"graphs, byte 8, key 'u000000'.*7 frames.*is 12"):
        get(num_frames=[12, 30])
    write_graphs(["u000000"], [[(99, 0, 0)]])
    with pytest.raises(st.FormatError, match="transition id 99"):
        get()
    Path("graphs").write_bytes(Path("graphs").read_bytes()[:-3])
    with pytest.raises(st.FormatError, match="cut short"):
        get()
    Path("graphs").write_text("u000000 \n" + "".join(f"{i} {i + 1} 1 7\n" for i in range(4)) + "4\n\n")
    assert get().written == 1 and get(frame_subsampling_factor=3).skipped.total() == 1


@pytest.mark.parametrize("widths", ["30", "60,45"])
def test_the_log_has_the_lines_that_chain2_reads(corpus, capfd, widths):
    options = ["--frame-subsampling-factor=3", f"--num-frames={widths}"]
    assert main(["nnet3-chain-get-egs", *options, "ark:cm.ark", "ark:supervision.ark", "ark:out"]) == 0
    log, lengths = capfd.readouterr().err, [3 * len(eg["output"].indexes) for eg in egs.read("out")]
    chunks, average = re.search(
        r"Split .+ into (\d+) chunks.*\n.*Average chunk length was (\d+.\d+) frames", log
    ).groups()
    assert int(chunks) == len(lengths) and float(average) == pytest.approx(np.mean(lengths), abs=0.001)
