import os

import fsspec
import pytest

from tests.shards.servers import serving


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Hide this machine's settings, so that no test can find real keys, a proxy or a real endpoint."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "FSSPEC_", "STOKER_REMOTE_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    for name in list(fsspec.config.conf):
        monkeypatch.delitem(fsspec.config.conf, name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "FSSPEC_CONFIG_DIR"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr("stoker.io.remote.client._FIRST_PAUSE", 0.001)
    monkeypatch.setenv("STOKER_REMOTE_RETRIES", "6")


@pytest.fixture
def web(tmp_path):
    with serving(tmp_path) as server:
        yield server
