import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.kaldi.writing import alignment, floats, write_table

EXAMPLE = Path(__file__).parents[2] / "examples/train_acoustic_model.py"


@pytest.fixture(params=["synthetic", "real"])
def tables(request, tmp_path, monkeypatch):
    if request.param == "real":
        monkeypatch.chdir(request.getfixturevalue("shared") / "data/kaldi")
        return ["scp:en/feats/cm.scp", "ark:en/ali/ali.gz", "--model", "en/ali/trans.mdl"]
    rng = np.random.default_rng(0)
    labels = {f"u{i}": rng.integers(8, size=200 + i) for i in range(20)}
    feats = {
        key: floats((np.eye(8)[y] + rng.random((len(y), 8))).astype(np.float32)) for key, y in labels.items()
    }
    return [
        write_table(tmp_path / "f.ark", feats),
        write_table(tmp_path / "a.ark", {k: alignment(y) for k, y in labels.items()}),
    ]


def test_the_loss_falls_and_a_resumed_run_ends_with_the_same_weights(tables, tmp_path, monkeypatch, capsys):
    import torch

    def train(name, *options):
        arguments = [
            EXAMPLE,
            *tables,
            "--epochs=3",
            "--save-every=5",
            f"--checkpoint={tmp_path / name}",
            *options,
        ]
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        return torch.load(tmp_path / name)

    whole = train("whole.pt")["model"]
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 3 and losses[2] < losses[1] < losses[0]
    assert train("stopped.pt", "--stop-after=12")["reader"]["steps"] == [[1, 10]]
    resumed = train("stopped.pt")["model"]
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)
