import subprocess

import numpy as np
import pytest
import torch

import stoker as st
from tests.jobs.test_convert import speech


@pytest.mark.parametrize("to", ["numpy", "torch"])
@pytest.mark.parametrize(("flags", "compress"), [("ark,scp", False), ("ark,scp,t", False), ("ark,scp", True)])
@pytest.mark.parametrize("name", ["feats", "labels"])
def test_batches_give_the_bytes_that_convert_writes(tmp_path, name, flags, compress, to):
    files, table = [tmp_path / "a.ark", tmp_path / "a.scp"], f"{flags}:{tmp_path}/a.ark,{tmp_path}/a.scp"
    with st.write_kaldi(table, compress=compress) as writer:
        for batch in st.Reader(speech(), st.Sequences(6), shuffle=False, to=to):
            writer.write(batch.ids, *batch[name])
    written = [file.read_bytes() for file in files]
    st.convert(speech(), table, streams=[name], compress=compress)
    assert written == [file.read_bytes() for file in files]


def test_outputs_of_a_model_reach_kaldi_through_a_pipe(tmp_path, kaldi_bin):
    outputs = torch.arange(12.0, requires_grad=True).reshape(2, 3, 2).bfloat16()
    with st.write_kaldi(f"ark:| {kaldi_bin}/copy-matrix ark:- ark,t:{tmp_path}/out") as writer:
        writer.write(["a", "b"], outputs, torch.tensor([1, 2]))
        writer.write(["c"], [outputs[0]])
    expected = "a [ 0 1 ] b [ 6 7 8 9 ] c [ 0 1 2 3 4 5 ]"
    assert (tmp_path / "out").read_text().split() == expected.split()


def test_a_list_names_a_file_for_each_id(tmp_path, kaldi_bin):
    (tmp_path / "a.scp").write_text("".join(f"{key} {tmp_path}/{key}.vec\n" for key in "ab"))
    with st.write_kaldi(f"scp:{tmp_path}/a.scp") as writer:
        writer.write(["b", "a"], np.eye(2, dtype=np.float32))
        with pytest.raises(st.StokerError, match="no line for the key 'c'"):
            writer.write(["c"], np.eye(1))
    text = subprocess.check_output([kaldi_bin / "copy-vector", f"scp:{tmp_path}/a.scp", "ark,t:-"], text=True)
    assert text.split() == "a [ 0 1 ] b [ 1 0 ]".split()  # noqa: SIM905


@pytest.mark.parametrize(
    ("ids", "lengths", "words"),
    [
        (["a", "b"], [3, 9], "lengths.1. is 9, but the data has 3"),
        (["a", "b"], [0.5, 1], "whole numbers"),
        (["a"], None, "1 ids for 2 records"),
        (["a", "b c"], None, "blanks"),
    ],
)
def test_a_mistake_leaves_no_file(tmp_path, ids, lengths, words):
    with (
        pytest.raises((ValueError, st.StokerError), match=words),
        st.write_kaldi(f"ark:{tmp_path}/a") as writer,
    ):
        writer.write(["first"], np.ones((1, 3, 2)))
        writer.write(ids, np.ones((2, 3, 2)), lengths)
    assert not list(tmp_path.iterdir())
