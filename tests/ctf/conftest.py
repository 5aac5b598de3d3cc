import itertools

import pytest

import stoker as st


@pytest.fixture(scope="session")
def write(tmp_path_factory):
    """Return a function that puts text or bytes in a new file."""
    folder, numbers = tmp_path_factory.mktemp("données à lire"), itertools.count()

    def write(content):
        path = folder / f"{next(numbers)}.data"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture(scope="session")
def ctf(write):
    return lambda content, *streams, **options: st.read_ctf(write(content), *streams, **options)
