"""The commands give the statuses and bytes that Kaldi gives."""

import json
import os
import re
import subprocess
import sys

import pytest

from stoker.cli.egs import main
from tests.egs.recorded import CASES, RECORD, outcome, real

RECORDED = json.loads(RECORD.read_text())


@pytest.mark.parametrize("case", CASES)
def test_same_outcome_as_recorded(case):
    assert outcome(case, main) == RECORDED[case]


def test_the_record_is_kaldis(kaldi_bin):
    assert {case: outcome(case, real(kaldi_bin)) for case in CASES} == RECORDED


@pytest.mark.parametrize("group", ["copy", "shuffle", "subset", "merge", "combine"])
def test_conformance(shared, kaldi_bin, linked, group):
    command = [sys.executable, shared / "conformance/kaldi/run.py", linked, "-k", group]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_kaldi_trains_from_our_pipe(shared, kaldi_bin, linked, tmp_path):
    pipe = (
        "ark:nnet3-chain-copy-egs --frame-shift=1 ark:en/cegs/cegs.1.ark ark:- | "
        "nnet3-chain-shuffle-egs --buffer-size=5000 --srand=3 ark:- ark:- | "
        "nnet3-chain-merge-egs --minibatch-size=8 ark:- ark:- |"
    )

    def objective(tools):
        model = tmp_path / "new.raw"
        command = [kaldi_bin / "nnet3-chain-train", "--use-gpu=no", "en/chain/final.raw", "en/chain/den.fst"]
        env = dict(os.environ, PATH=f"{tools}{os.pathsep}{os.environ['PATH']}", OPENBLAS_NUM_THREADS="1")
        done = subprocess.run(
            [*command, pipe, model], cwd=shared / "data/kaldi", env=env, capture_output=True
        )
        assert done.returncode == 0, done.stderr
        return re.search(rb"Overall average objective function for 'output' is .*", done.stderr)[0]

    assert objective(linked) == objective(kaldi_bin)
