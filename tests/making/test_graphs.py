"""Graphs are checked by listing all their paths, which short chunks allow."""

import dataclasses
import itertools
import math
import subprocess
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import stoker as st
from benchmarks import chain_corpus
from stoker import egs
from stoker.cli.egs import main
from stoker.egs.making import acceptors, normalizing
from tests.making.conftest import PHONES

FRAMES = 5
NORMALIZATION = chain_corpus.normalization_arcs(np.random.RandomState(0), PHONES)


def paths(graph, frames=FRAMES):
    """Return the costs of all paths of so many labels, by their labels."""
    arcs, found = defaultdict(list), defaultdict(list)
    for source, *arc in zip(
        *(a.tolist() for a in (graph.sources, graph.labels, graph.costs, graph.targets)), strict=True
    ):
        arcs[source].append(arc)
    stack = [(graph.start, (), 0.0)]
    while stack:
        state, labels, total = stack.pop()
        if len(labels) == frames and graph.final_costs[state] < math.inf:
            found[labels].append(total + graph.final_costs[state])
        for label, cost, target in arcs[state] if len(labels) < frames else ():
            stack.append((target, labels + (label,) * (label > 0), total + cost))
    return found


def normalization_costs(labels):
    ends = [(0, 0.0)]
    for label in labels:
        ends = [
            (arc[2], total + arc[1])
            for state, total in ends
            for arc in NORMALIZATION[state]
            if arc[0] == label
        ]
    return [total for _, total in ends]


def assert_alike(graph, expected):
    found = paths(graph)
    assert found.keys() == expected.keys()
    for labels, costs in found.items():
        assert sorted(costs) == pytest.approx(sorted(expected[labels]), abs=0.003)


def get(destination, **options):
    options = {"num_frames": 3 * FRAMES, "frame_subsampling_factor": 3, **options}
    return egs.get("ark:cm.ark", "ark:supervision.ark", f"ark:{destination}", **options)


def graphs(path):
    return [eg["output"].graphs[0] for eg in egs.read(f"ark:{path}")]


@pytest.mark.parametrize("scale", [1, 0.5, 0])
def test_a_normalized_graph_has_one_path_of_the_least_cost_for_each_sequence(corpus, scale):
    get("raw")
    summary = egs.normalize("normalization.fst", "ark:raw", "ark:out", normalization_fst_scale=scale)
    assert summary.written == summary.read > 60
    for raw, graph in zip(graphs("raw"), graphs("out"), strict=True):
        assert_alike(
            graph, {k: [min(v) + scale * min(normalization_costs(k))] for k, v in paths(raw).items()}
        )
        times = np.zeros(len(graph.final_costs), int)
        for source, target in zip(graph.sources, graph.targets, strict=True):
            times[target] = times[source] + 1
        assert graph.start == 0 and graph.labels.all() and (np.diff(times) >= 0).all()


def test_an_unconstrained_graph_has_the_same_phones_at_any_pace(corpus):
    get("raw")
    get("loose", transition_model="final.mdl")
    egs.normalize("normalization.fst", "ark:loose", "ark:out")
    for raw, eg, normalized in zip(graphs("raw"), egs.read("ark:loose"), graphs("out"), strict=True):
        output, phones, expected = eg["output"], defaultdict(list), {}
        for labels, costs in paths(raw).items():
            phones[(labels[0], *(label for label in labels[1:] if label % 2))] += costs
        for firsts, costs in phones.items():
            for cuts in itertools.combinations(range(1, FRAMES), len(firsts) - 1):
                spans = zip(firsts, np.diff([0, *cuts, FRAMES]), strict=True)
                expected[sum(((a, *[a + a % 2] * (n - 1)) for a, n in spans), ())] = [min(costs)]
        assert_alike(output.graphs[0], expected)
        assert_alike(
            normalized, {k: [v + more for more in normalization_costs(k)] for k, [v] in expected.items()}
        )
        assert output.end_to_end and tuple(output.alignment_pdfs + 1) in paths(raw)


@pytest.mark.parametrize("options", [[], ["--transition-model=final.mdl"]])
def test_kaldi_makes_graphs_of_the_same_meaning(corpus, kaldi_bin, options):
    options = [*options, "--frame-subsampling-factor=3", "--num-frames=15", "--num-frames-overlap=9"]
    arguments = [
        *options,
        "--normalization-fst-scale=0.7",
        "normalization.fst",
        "ark:cm.ark",
        "ark:supervision.ark",
    ]
    subprocess.run(
        [kaldi_bin / "nnet3-chain-get-egs", *arguments, "ark:kaldi"], check=True, capture_output=True
    )
    assert main(["nnet3-chain-get-egs", *arguments, "ark:out"]) == 0
    for ours, theirs in zip(graphs("out"), graphs("kaldi"), strict=True):
        assert_alike(ours, paths(theirs))
    subprocess.run(
        [kaldi_bin / "nnet3-chain-copy-egs", "ark:out", "ark:copy"], check=True, capture_output=True
    )
    assert Path("copy").read_bytes() == Path("out").read_bytes()  # So the graphs' properties are right.


@pytest.mark.parametrize("model", [None, "final.mdl"])
def test_one_step_or_two_on_any_number_of_processes_give_the_same_bytes(corpus, monkeypatch, model):
    monkeypatch.setattr(normalizing, "EGS_PER_TASK", 7)
    get("raw", num_frames=6, transition_model=model)
    egs.normalize("normalization.fst", "ark:raw", "ark:alone")
    Path("twice").write_bytes(Path("raw").read_bytes() * 2)
    egs.normalize("normalization.fst", "ark:twice", "ark:| cat > shared", processes=2)
    get("direct", num_frames=6, transition_model=model, normalization_fst="normalization.fst", processes=3)
    assert Path("shared").read_bytes() == Path("alone").read_bytes() * 2
    assert Path("direct").read_bytes() == Path("alone").read_bytes()


def test_alignments_follow_the_seed(corpus):
    def alignments(seed):
        get("out", num_frames=None, transition_model="final.mdl", srand=seed)
        return [eg["output"].alignment_pdfs.tolist() for eg in egs.read("ark:out")]

    assert alignments(1) == alignments(1) != alignments(2)


def test_egs_that_the_normalization_graph_forbids_are_dropped(corpus, caplog):
    without_phone_0 = [[arc for arc in arcs if arc[0] > 2] for arcs in NORMALIZATION]
    Path("other.fst").write_bytes(chain_corpus.vector_graph(without_phone_0))
    total = get("raw").written
    allowed = sum(any(min(labels) > 2 for labels in paths(graph)) for graph in graphs("raw"))
    for summary in egs.normalize("other.fst", "ark:raw", "ark:a"), get("b", normalization_fst="other.fst"):
        assert (
            0 < summary.written == allowed < total and summary.skipped[normalizing.EMPTY] == total - allowed
        )
    assert Path("a").read_bytes() == Path("b").read_bytes() and normalizing.EMPTY in caplog.messages[-1]
    Path("none.fst").write_bytes(chain_corpus.vector_graph([[(99, 0, 0)]]))
    assert main(["normalize", "none.fst", "ark:raw", "ark:out"]) == 1


def test_graphs_that_grow_too_large_are_dropped(corpus, monkeypatch):
    monkeypatch.setattr(acceptors, "MOST_STATES", 60)
    summary = get("out", num_frames=None, normalization_fst="normalization.fst")
    assert summary.written > 0 and summary.skipped[acceptors.TOO_LARGE] > 0


def test_normalizing_twice_is_warned_of(corpus, caplog):
    get("raw")
    egs.normalize("normalization.fst", "ark:raw", "ark:raw")
    assert "twice" not in caplog.text
    egs.normalize("normalization.fst", "ark:raw", "ark:out")
    assert caplog.text.count("normalizing twice") == 1


def test_wrong_inputs_are_named(corpus):
    get("raw")
    eg = next(iter(egs.read("ark:raw")))
    egs.write("ark:two", [dataclasses.replace(eg, outputs=eg.outputs * 2)])
    with pytest.raises(st.FormatError, match=r"two, byte.*has 2"):
        egs.normalize("normalization.fst", "ark:two", "ark:out")
    with pytest.raises(st.FormatError, match=r"final\.mdl.*vector"):
        egs.normalize("final.mdl", "ark:raw", "ark:out")
    Path("other.mdl").write_text(chain_corpus.transition_model(PHONES + 1))
    with pytest.raises(st.StokerError, match="convert-to-pdfs"):
        get("out", transition_model="other.mdl")
    assert (
        main(["normalize", "--normalization-fst-scale=-1", "normalization.fst", "ark:raw", "ark:out"]) == 255
    )
    assert not Path("out").exists()
