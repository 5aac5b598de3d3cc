"""The typed objects, and the parser on odd and damaged input."""

import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import egs
from stoker.formats.kaldi.egs.indexes import decode_indexes, encode_indexes
from tests.egs.corpus import at, chain_egs, graph_of

pytestmark = pytest.mark.usefixtures("data")

ARCHIVES = ["chain", "e2e", "unnormalized", "merged", "plain", "dense", "plain-merged"]


@pytest.mark.parametrize("name", ARCHIVES)
def test_objects_are_written_back_unchanged(name):
    egs.write("ark:out", egs.read(f"ark:{name}"))
    assert Path("out").read_bytes() == Path(name).read_bytes()


def test_objects_can_be_changed():
    eg = next(egs.read("ark:chain"))
    eg.key, eg["input"].matrix = "é", eg["input"].dense() * 2
    eg["output"].graphs[0].costs += 1
    eg["output"].deriv_weights[0] = 0
    egs.write("ark:out", [eg])
    new, old = next(egs.read("ark:out")), next(egs.read("ark:chain"))
    assert new.key == "é" and new["output"].deriv_weights[0] == 0
    np.testing.assert_array_equal(new["input"].matrix, 2 * np.asarray(old["input"].matrix))
    np.testing.assert_array_equal(new["output"].graphs[0].costs, old["output"].graphs[0].costs + 1)


@pytest.mark.parametrize(
    ("part", "field", "value"),
    [
        ("input", "matrix", np.zeros((2, 5))),
        ("input", "name", "two words"),
        ("input", "indexes", [0, 1]),
        ("output", "deriv_weights", [1]),
        ("output", "graphs", []),
        ("output", "graphs", [graph_of([(0, 2, 1, 0)], {1: 0}, 2)]),
        ("output", "num_sequences", 5),
    ],
)
def test_parts_that_do_not_fit_are_refused(part, field, value):
    eg = next(egs.read("ark:chain"))
    setattr(eg[part], field, value)
    with pytest.raises(ValueError, match="eg00"):
        egs.write("ark:out", [eg])
    assert not Path("out").exists()


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(-300, 300), st.sampled_from([0, 0, 0, -7]))))
def test_indexes_survive(triples):
    assert list(decode_indexes(encode_indexes(triples))) == triples


def test_graph_properties_are_openfsts(kaldi_bin):
    from tests.egs.recorded import real

    rng, examples = np.random.default_rng(0), list(chain_egs(300, frames=(1,), end_to_end=True))
    for eg in examples:
        states = int(rng.integers(1, 6))
        arcs = [
            (*rng.integers(states, size=2), rng.integers(4), rng.random() < 0.2)
            for _ in range(rng.integers(1, 7))
        ]
        if rng.random() < 0.2:
            arcs, states = [(i, i + 1, 1, 0) for i in range(states)], states + 1
        eg["output"].graphs = [graph_of(arcs, {states - 1: rng.random() < 0.2}, states, start=arcs[0][0])]
    egs.write("ark,t:text", examples)
    egs.copy("ark:text", "ark:ours")
    assert real(kaldi_bin)(["nnet3-chain-copy-egs", "ark:text", "ark:theirs"]) == 0
    assert Path("ours").read_bytes() == Path("theirs").read_bytes()


def test_payload_bytes_that_spell_tokens_are_only_payload():
    matrix = np.frombuffer(b"</NnetIo> </Nnet3Eg> k \0B<Nnet3Eg> ".ljust(36), np.float32).reshape(1, 9)
    egs.write("ark:in", [egs.Example(key, [egs.Io("input", at([0]), matrix)]) for key in "abc"])
    assert egs.copy("ark:in", "ark:out").written == 3 and Path("out").read_bytes() == Path("in").read_bytes()


def one_eg(matrix, rows=1):
    head = (
        b"k \0B<Nnet3Eg> <NumIo> \4\1\0\0\0<NnetIo> input <I1V> " + struct.pack("<bi", 4, rows) + bytes(rows)
    )
    return head + matrix + b"</NnetIo> </Nnet3Eg> "


@pytest.mark.parametrize(
    ("stored", "rows", "written"),
    [
        (b"DM " + struct.pack("<bibid", 4, 1, 4, 1, 0.1), 1, b"FM " + struct.pack("<bibif", 4, 1, 4, 1, 0.1)),
        (b"CM " + bytes(20), 0, b"FM " + struct.pack("<bibi", 4, 0, 4, 0)),
        (
            b"SM \4\1\0\0\0SV " + struct.pack("<bibibibd", 4, 9, 4, 1, 4, 7, 8, 0.1),
            1,
            b"SM \4\1\0\0\0SV " + struct.pack("<bibibibf", 4, 9, 4, 1, 4, 7, 4, 0.1),
        ),
    ],
)
def test_doubles_and_empty_compressed_matrices_become_floats(stored, rows, written):
    Path("in").write_bytes(one_eg(stored, rows) * 3)
    egs.copy("ark:in", "ark:out")
    assert Path("out").read_bytes() == one_eg(written, rows) * 3


def test_long_sparse_rows_and_infinities_survive_text():
    from scipy.sparse import csr_array

    ios = [
        egs.Io("input", at([0]), np.array([[-np.inf, np.inf, np.nan]])),
        egs.Io("output", at([0]), csr_array(np.ones((1, 99)))),
    ]
    egs.write("ark:in", [egs.Example("k", ios)] * 2)
    egs.copy("ark:in", "ark,t:text")
    egs.copy("ark:text", "ark:out")
    assert (
        b" -inf inf nan " in Path("text").read_bytes() and Path("out").read_bytes() == Path("in").read_bytes()
    )


def test_text_matrices_may_use_semicolons_but_must_be_even():
    text = "k <Nnet3Eg> <NumIo> 1 <NnetIo> input <I1V> 2 <I1> 0 0 0 <I1> 0 1 0 "
    text += "[ 1 2; 3 {} ] </NnetIo> </Nnet3Eg>"
    Path("in").write_text(text.format("4e0"))
    assert next(egs.read("ark:in"))["input"].matrix.tolist() == [[1, 2], [3, 4]]
    for last, message in (("", "row 2 .* as many numbers"), ("4,5", "row 2 .* '4,5'")):
        Path("in").write_text(text.format(last))
        with pytest.raises(stoker.FormatError, match=message):
            list(egs.read("ark:in"))


@pytest.mark.parametrize("name", ["e2e", "plain"])
def test_a_cut_is_an_error_unless_it_falls_between_egs(name):
    whole = Path(name).read_bytes()[:1500]
    for size in [*range(1, 40), *range(40, len(whole), 7)]:
        Path("in").write_bytes(whole[:size])
        if not whole[:size].endswith(b"Eg> ") or b"/" not in whole[size - 16 : size]:
            with pytest.raises(stoker.FormatError):
                egs.copy("ark:in", "ark:/dev/null")
