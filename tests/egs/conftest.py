import os

import pytest

from stoker.cli.egs import main
from tests.egs.recorded import DATA


@pytest.fixture
def data(tmp_path, monkeypatch):
    """A working directory with copies of the archives that Kaldi wrote."""
    for path in DATA.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def linked(tmp_path_factory):
    """A folder with the commands under Kaldi's names."""
    folder = tmp_path_factory.mktemp("with space") / "bin"
    assert main(["link", str(folder)]) == 0
    return folder


@pytest.fixture
def on_path(linked, monkeypatch):
    monkeypatch.setenv("PATH", f"{linked}{os.pathsep}{os.environ['PATH']}")
