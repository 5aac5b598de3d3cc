import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick", max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=2000, derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

PEERS = Path(os.environ.get("STOKER_PEERS", "~/.cache/stoker-peers")).expanduser()
SHARED = Path(os.environ.get("STOKER_SHARED", Path(__file__).resolve().parents[2] / "shared"))


def pytest_addoption(parser):
    parser.addoption("--lazy", action="store_true", help="treat every corpus as one of millions of records")


@pytest.fixture
def huge(monkeypatch):
    """Two records count as millions: their indexes are mapped, and what follows from them is lazy."""
    monkeypatch.setattr("stoker.core.lazy.FEWEST_LAZY", 2)
    monkeypatch.setattr("stoker.io.derived.FEWEST_REMEMBERED", 2)
    monkeypatch.setattr("stoker.io.index_cache.SMALLEST_MAPPED", 0)


@pytest.fixture(autouse=True)
def huge_if_asked(request):
    if request.config.getoption("lazy"):
        request.getfixturevalue("huge")


def present(path):
    """Skip the test if `path` is absent, except in the full CI run, which installs everything."""
    if not path.exists():
        (pytest.fail if os.environ.get("STOKER_TEST_ALL") else pytest.skip)(f"needs {path}")
    return path


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOKER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of real corpora and conformance cases."""
    return present(SHARED)


@pytest.fixture(scope="session")
def kaldi_bin():
    return present(PEERS / "kaldi/bin")


@pytest.fixture(scope="session")
def cntk_python():
    return present(PEERS / "bin/cntk-python")


@pytest.fixture(scope="session")
def peer_python():
    """A Python with SpeechBrain, Lhotse, WebDataset and kaldiio."""
    return present(PEERS / "bin/peer-python")
