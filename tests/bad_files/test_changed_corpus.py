"""A saved index never gives other records than a scan of the changed files does."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import stoker as st
from stoker.io import saved_index
from tests.bad_files import samples


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("saved"))
        samples.saved_indexes()
    return folder


def records(form, folder):
    try:
        return [
            (batch.ids, repr(dict(batch)))
            for batch in st.Reader(samples.SAVED[form](folder), st.Sequences(1), threads=0)
        ]
    except st.StokerError:
        return None


@pytest.mark.parametrize("form", samples.SAVED)
def test_a_changed_byte_gives_the_new_records_or_an_error(corpora, form, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(saved_index, "_CHECKED_AT_ONCE", 0)  # As for a large or a remote corpus.
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "cache"))
    assert records(form, shutil.copytree(corpora / form, tmp_path / "copy")) and not caplog.records
    rng = np.random.default_rng(0)
    for number in range(20):
        folder = Path(shutil.copytree(corpora / form, tmp_path / str(number)))
        [index] = folder.glob("*.index")
        path = rng.choice(sorted({*folder.iterdir()} - {index}))
        data = np.fromfile(path, np.uint8)
        data[rng.choice(np.flatnonzero(data))] ^= 1
        data.tofile(path)
        found = records(form, folder)
        index.unlink()
        assert found is None or found == records(form, folder)
