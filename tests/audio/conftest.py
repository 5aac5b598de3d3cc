import pytest

from stoker.io.files import Files


@pytest.fixture
def fetched(monkeypatch):
    """A list that gets the (path, size) of every byte range read."""
    ranges, read_into = [], Files.read_into

    def counting(self, files, offsets, sizes, out, at):
        ranges.extend((self.paths[file], int(size)) for file, size in zip(files, sizes, strict=True))
        read_into(self, files, offsets, sizes, out, at)

    monkeypatch.setattr(Files, "read_into", counting)
    return ranges


collect_ignore = ["lhotse_cases.py"]  # A program for the peers' Python.
