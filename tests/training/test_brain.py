"""SpeechBrain's `Brain.fit` over a reader."""

import subprocess
import sys

import pytest

from tests.training.launching import ROOT


@pytest.mark.processes
def test_it_trains_and_its_checkpointer_keeps_the_position(peer_python, tmp_path):
    packages = subprocess.check_output(
        [peer_python, "-c", "import site; print(site.getsitepackages()[0])"], text=True
    )
    start = f"import sys; sys.path.append({packages.strip()!r}); import tests.training.brain_program"
    done = subprocess.run([sys.executable, "-c", start, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
