import gc
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import stoker as st
from stoker.io import mapped
from stoker.io.files import Files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux copies from maps")

RNG = np.random.default_rng(0)
CONTENTS = [RNG.bytes(100_000) for _ in range(2)]
RANGES = RNG.integers(2, size=3000), RNG.integers(99_900, size=3000), RNG.integers(100, size=3000)
EXPECTED = b"".join(CONTENTS[file][at : at + size] for file, at, size in zip(*RANGES, strict=True))


@pytest.fixture
def paths(write):
    return [str(write(content)) for content in CONTENTS]


def is_mapped(path):
    return path in Path("/proc/self/maps").read_text()


def test_small_ranges_come_from_maps_that_end_with_the_files(paths, monkeypatch):
    files = mapped.MappedFiles.of(Files.open(paths))
    monkeypatch.delattr(Files, "read_into")
    assert files.read(*RANGES)[0].tobytes() == EXPECTED
    assert is_mapped(paths[0])
    del files
    gc.collect()
    assert not is_mapped(paths[0])


def test_files_over_the_limit_are_read_plainly(paths, monkeypatch):
    monkeypatch.setattr(mapped, "MOST_MAPPED_BYTES", 150_000)
    files = mapped.MappedFiles.of(Files.open(paths))
    assert files.read(*RANGES)[0].tobytes() == EXPECTED
    assert not is_mapped(paths[0])


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize(
    "change",
    [lambda path: os.truncate(path, 10), os.remove, lambda path: Path(path).write_bytes(CONTENTS[0])],
)
def test_a_file_that_is_cut_deleted_or_rewritten_is_an_error(paths, change, before):
    files = mapped.MappedFiles.of(Files.open(paths))
    if not before:
        files.read(*RANGES)
    change(paths[1])
    with pytest.raises(st.FormatError, match=r"changed after it was indexed|cannot be read"):
        files.read(*RANGES)


def test_a_range_past_the_end_is_an_error(paths):
    with pytest.raises(st.FormatError, match="cut short"):
        mapped.MappedFiles.of(Files.open(paths)).read(RANGES[0], RANGES[1] + 1000, RANGES[2])
