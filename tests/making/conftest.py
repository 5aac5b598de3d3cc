import pytest

from benchmarks.chain_corpus import write_corpus

LENGTHS = [7, 61, 90, 118, 45, 200, 33, 152, 301, 64]
PHONES = 5


@pytest.fixture(scope="session")
def corpus_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    write_corpus(folder, LENGTHS, phones=PHONES, dim=6)
    return folder


@pytest.fixture
def corpus(corpus_folder, tmp_path, monkeypatch):
    """Work in an empty folder that has links to the corpus."""
    for file in corpus_folder.iterdir():
        (tmp_path / file.name).symlink_to(file)
    monkeypatch.chdir(tmp_path)
    return tmp_path
