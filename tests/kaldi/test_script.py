"""The grammar of places, the files that a source knows, and the tables that are not read."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as some

import stoker as st
from benchmarks import chain_corpus
from stoker.core.strings import Strings
from stoker.formats.kaldi.grammar import split_place
from stoker.formats.kaldi.script import split_places
from stoker.formats.kaldi.tables.source import index_places, matrix_table
from stoker.source.base import files_of, runs_commands

SPAN = r"(?:(\d+):(\d+)|:)"
PLACE = re.compile(rf"(.*?)(?::(\d+))?(?:\[{SPAN}(?:,{SPAN})?\]|(?<!\]))")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(some.lists(some.sampled_from(["a", ":", "7", "12", "[", "]", ",", "[3:7]", "[:,0:1]"]), max_size=7))
@example(["a:5[1:2,3:4]"])
def test_plain_and_compiled_the_grammar_is_the_pattern(words):
    text = "".join(words)
    found = PLACE.fullmatch(text)
    wanted = found and [len(found[1]), *(int(number or -1) for number in found.groups()[1:])]
    sound = bool(wanted and wanted[0] and wanted[2] <= wanted[3] and wanted[4] <= wanted[5])
    assert list(split_place(text.encode(), 0, len(text))) == (wanted if sound else [-1] * 6)
    places = split_places(Strings.of(["before:1", text]))
    assert places.bad == (None if sound else 1)
    assert not sound or (places.paths[1], places.offsets[1]) == (found[1], max(wanted[1], 0))


def test_a_source_knows_its_lists_archives_and_model():
    Path("ali").write_text("a 1 2\n")
    Path("ali.scp").write_text("a ali:2\n")
    Path("final.mdl").write_text(chain_corpus.transition_model(2))
    source = st.read_kaldi("ali.scp", pdfs_from="final.mdl")
    assert {Path(path).name for path in files_of(source)} == {"ali", "ali.scp", "final.mdl"}
    assert not runs_commands(source) and runs_commands(st.read_kaldi("ark:cat ali |"))


def test_matrices_at_places():
    Path("feats").write_text("a [\n 1 2\n 3 4 ]\n")
    table = matrix_table(
        index_places(Strings.of(["feats:2[1:1]", "gone:2"]), Strings.of(["x y", "z"]), "list")
    )
    assert table.value("data", 0).tolist() == [[3, 4]] and list(table.faults) == [1]


@pytest.mark.parametrize("kind", [None, "matrix"])
@pytest.mark.parametrize("table", ["ark:out", "scp:out.scp", "ark:cat out |"])
@pytest.mark.parametrize(
    ("command", "text", "called"),
    [
        ("lattice-copy", "0 1 5 1.5,2,3_4\n1\n", "lattices"),
        ("fstcopy", "0 1 5 5 0.5\n1\n", "FSTs"),
    ],
)
def test_kaldis_graphs_are_called_what_they_are(kaldi_bin, command, text, called, table, kind):
    for flags in ["ark,scp", "ark,scp,t"][: 2 - bool(kind)]:
        arguments = [kaldi_bin / command, "ark:-", f"{flags}:out,out.scp"]
        subprocess.run(arguments, input=f"utt \n{text}\n".encode(), check=True, capture_output=True)
        with pytest.raises(st.FormatError, match=f"holds {called}") as caught:
            list(st.Reader(st.read_kaldi(table, kind=kind), st.Sequences(1)))
        assert "kind=" not in str(caught.value)


def test_supervisions_are_called_what_they_are():
    arcs = chain_corpus.lattice(np.random.RandomState(0), 5, 3)
    Path("sup").write_bytes(b"utt \0B" + chain_corpus.supervision(arcs, 5, 6))
    with pytest.raises(st.FormatError, match="holds chain supervisions"):
        st.read_kaldi("sup")
