"""The index cache is never stale, and never in the way."""

import errno
import os
import subprocess
import sys

import numpy as np
import pytest

import stoker as st
from stoker.core.strings import Strings
from stoker.formats.kaldi.tables import source as kaldi
from stoker.io import index_cache, spool
from stoker.io.files import CHANGED, Files
from stoker.io.index import Index, cached_index
from tests.kaldi.writing import floats, matrices, write_table


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], kaldi._ObjectFiles.build_index
    monkeypatch.setattr(kaldi._ObjectFiles, "build_index", lambda self: calls.append(1) or build(self))
    return calls


def write(tmp_path, lengths):
    return write_table(tmp_path / "a.ark", {key: floats(value) for key, value in matrices(lengths).items()})


def lengths_in(path):
    return [len(record["data"]) for record in st.read_kaldi(path)]


@pytest.mark.parametrize("mapped", [0, 1 << 30])
def test_a_second_open_builds_nothing(tmp_path, cache, builds, monkeypatch, mapped):
    monkeypatch.setattr(index_cache, "SMALLEST_MAPPED", mapped)
    scp = write(tmp_path, [3, 4])
    assert lengths_in(scp) == lengths_in(scp) == [3, 4]
    assert len(builds) == 1 and not list(cache.glob("*.part"))


def test_a_rewrite_of_the_same_size_and_time_is_noticed(tmp_path, cache):
    ark = tmp_path / "a.ark"
    for lengths in ([3, 4], [4, 3]) * 5:
        write(tmp_path, lengths)
        os.utime(ark, (1e9, 1e9))
        assert lengths_in(ark) == lengths


def test_a_change_behind_an_unchanged_scp_is_noticed(tmp_path, cache):
    scp = write(tmp_path, [3])
    assert lengths_in(scp) == [3]
    (tmp_path / "a.ark").write_bytes(b"utt0 " + floats(np.ones((5, 3), np.float32)))
    assert lengths_in(scp) == [5]


def test_new_files_with_times_in_whole_seconds_are_not_cached(tmp_path):
    files = Files.open([str(write(tmp_path, [3]))])
    files.stamps[:, CHANGED] -= files.stamps[:, CHANGED] % 10**9
    assert not files.repeatable()
    files.stamps[:, CHANGED] -= 5 * 10**9
    assert files.repeatable()


def test_a_pipe_is_never_cached(tmp_path, cache):
    for lengths in ([3, 4], [5]):
        write(tmp_path, lengths)
        assert len(st.read_kaldi(f"ark:cat {tmp_path}/a.ark |")) == len(lengths)


def test_relative_paths_mean_the_working_directory(tmp_path, cache, monkeypatch):
    (tmp_path / "list.scp").write_text("utt0 a.ark:5\n")
    for length in (3, 4):
        (tmp_path / str(length)).mkdir()
        write(tmp_path / str(length), [length])
        monkeypatch.chdir(tmp_path / str(length))
        assert lengths_in(tmp_path / "list.scp") == [length]


def test_a_damaged_entry_is_built_again(tmp_path, cache, builds):
    scp = write(tmp_path, [3, 4])
    lengths_in(scp)
    [entry] = cache.glob("*.index")
    whole = entry.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 37)]
    for count, damaged in enumerate([b"", whole[:-64], *flipped], 2):
        entry.write_bytes(damaged)
        assert lengths_in(scp) == [3, 4] and len(builds) == count


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE", str(write(tmp_path, [3, 4]) / "below a file"))
    assert lengths_in(tmp_path / "a.ark") == [3, 4]


def test_a_full_disk_leaves_no_entry(tmp_path, cache):
    scp = write(tmp_path, [3, 4])
    program = (
        "import resource, sys, stoker; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); "
        "print(len(stoker.read_kaldi(sys.argv[1])))"
    )
    assert subprocess.run([sys.executable, "-B", "-c", program, scp], capture_output=True).stdout == b"2\n"
    assert not [*cache.iterdir()]


def test_entries_unused_for_a_month_are_swept(tmp_path, cache):
    cache.mkdir()
    old, other = cache / ("0" * 32 + ".index"), cache / "notes.index"
    for path in (old, other):
        path.touch()
        os.utime(path, (0, 0))
    lengths_in(write(tmp_path, [3]))
    assert other.exists() and not old.exists()


@pytest.mark.parametrize("change", ["cut", "rewritten", "replaced", "deleted"])
def test_a_file_that_changes_during_an_epoch_is_an_error(tmp_path, change):
    ark = write(tmp_path, [3, 4, 5]).with_suffix(".ark")
    batches = iter(st.Reader(st.read_kaldi(ark), st.Sequences(1), shuffle=False, threads=0))
    next(batches)
    if change in ("replaced", "deleted"):
        ark.unlink()
    if change == "cut":
        os.truncate(ark, 100)
    elif change != "deleted":
        write(tmp_path, [5, 4, 3])
    with pytest.raises(
        st.FormatError, match=r"a.ark, key 'utt1'.*(changed after it was indexed|No such file)"
    ):
        next(batches)


def test_a_large_spool_leaves_memory(monkeypatch):
    monkeypatch.setattr(spool, "_MOST_IN_MEMORY", 5)
    spooled = spool.spool([b"abcd", b"efg", b"", b"hi"])
    assert spooled.tobytes() == b"abcdefghi" and type(spooled.base.obj).__name__ == "mmap"


def counted(path, work=lambda files: None):
    """Return a small index of `path`, and whether it had to be built. `work` is done while it is."""
    files, built = Files.open([str(path)]), []

    def build():
        built.append(work(files))
        return Index(Strings.of(["a"]), files, {"numbers": np.arange(999)})

    return cached_index("test", files, build), bool(built)


def test_entries_are_private(tmp_path, cache):
    cache.mkdir(0o777)
    counted(write(tmp_path, [3]))
    assert {path.stat().st_mode & 0o77 for path in cache.iterdir() if path.name != "swept"} == {0}


def test_a_file_that_was_looked_for_in_vain_is_looked_for_again(tmp_path, cache):
    scp, later = write(tmp_path, [3]), tmp_path / "later.wav"
    built = []
    for turn in range(4):
        if turn == 2:
            later.touch()
        built.append(counted(scp, lambda _: Files.open([str(later)]))[1])
    assert built == [True, False, True, False]


def test_a_denied_read_is_not_remembered(tmp_path, cache, monkeypatch):
    def deny(*_):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    def fail(files):
        with monkeypatch.context() as patch:
            patch.setattr(os, "pread", deny)
            assert "Permission denied" in str(files.fault(0, 0, 1))

    scp = write(tmp_path, [3])
    assert [counted(scp, fail)[1], counted(scp)[1], counted(scp)[1]] == [True, True, False]


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(index_cache, "SMALLEST_MAPPED", 1000)
    monkeypatch.setattr(index_cache, "_SMALLEST_SEALED", 1000)


def test_a_large_entry_is_not_read_unless_it_was_written_to(tmp_path, cache, large, monkeypatch):
    counted(scp := write(tmp_path, [3]))
    with monkeypatch.context() as patch:
        patch.setattr(index_cache, "crc32", None)
        assert not counted(scp)[1] and not counted(scp)[1]
    with open(next(cache.glob("*.index")), "r+b") as entry:
        entry.seek(4000)
        entry.write(b"damage")
    index, built = counted(scp)
    assert built and index.arrays["numbers"].tolist() == list(range(999))
