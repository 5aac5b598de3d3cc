import json
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import csr_array

from stoker import StokerError, egs
from stoker.egs.explaining import survey, words
from stoker.egs.plotting import allowed_pdfs, plot
from tests.egs.corpus import graph_of

pytestmark = pytest.mark.usefixtures("data")


def test_words_tie_the_sizes_together():
    facts, _ = survey("ark:e2e")
    assert json.loads(json.dumps(facts))["shapes"] == [{"egs": 6, "rows": {"input": 22, "output": 5}}]
    text = words(facts)
    for part in ("6 chain egs", "22 x 5, t = -4..17", "t = 0..12 in steps of 3", "3 states and 5 arcs"):
        assert part in text
    assert "22 input rows = 5 x 3 + 4 + 3" in text
    assert "11 input rows a sequence = 4 x 1 + 4 + 3" in words(survey("plain-merged")[0])
    assert "not normalized" in words(survey("unnormalized")[0])


@pytest.mark.parametrize("table", ["ark:chain", "scp:chain.scp", "ark:cat chain.txt |"])
def test_a_key_picks_an_eg(table):
    assert survey(table, "eg07")[0]["example"]["key"] == "eg07"
    with pytest.raises(StokerError, match="no eg with the key 'eg99'"):
        survey(table, "eg99")


def test_allowed_pdfs_are_those_on_whole_paths():
    arcs = [(0, 1, 0, 0), (1, 1, 5, 0), (1, 2, 6, 0), (2, 3, 7, 0), (1, 4, 9, 0)]  # State 4 is a dead end.
    assert [frame.tolist() for frame in allowed_pdfs(graph_of(arcs, {3: 0}, 5), 3)] == [[4], [5], [6]]


@pytest.mark.parametrize("name", ["merged", "plain", "dense"])
def test_a_picture_is_drawn(name):
    pytest.importorskip("matplotlib")
    example = survey(name)[1]
    example.key = r"$\not_math$"
    plot(example, "eg.svg")
    assert all(label in Path("eg.svg").read_text() for label in (example.key, "context"))


def test_an_x_vector_eg_has_a_label_and_no_context():
    features = egs.Io("input", [(0, t, 0) for t in range(150)], np.random.default_rng(0).random((150, 3)))
    speaker = egs.Io("output", [(0, 0, 0)], csr_array(np.eye(9)[[7]]))
    egs.write("ark:xvector", [egs.Example("utt", [features, speaker])])
    facts, example = survey("xvector")
    assert "x-vector" in words(facts) and "label is 7" in words(facts) and "context" not in words(facts)
    pytest.importorskip("matplotlib")
    plot(example, "eg.svg")
    assert "label 7 of 9" in Path("eg.svg").read_text() and "context" not in Path("eg.svg").read_text()
