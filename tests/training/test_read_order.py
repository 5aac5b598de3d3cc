"""`window_frames` keeps the reads that reach the disk near sequential."""

import numpy as np
import pytest

import stoker as st
from stoker.io.files import Files
from stoker.reader import windows
from tests.training.archives import write_archive

RECORDS, COLUMNS, WINDOW = 2000, 64, 100_000
PAGE, NEAR = 4096, 1 << 17  # Linux reads this far ahead by default.

SOURCES = {
    "ark": lambda a, b: st.read_kaldi(f"ark:{a.parent}/*.ark"),
    "scp": lambda a, b: st.read_kaldi(f"scp:{a.parent}/*.scp"),
    "concat": lambda a, b: st.concat(st.read_kaldi(f"scp:{a}"), st.read_kaldi(f"scp:{b}")),
    "mix": lambda a, b: st.mix(
        {"a": st.read_kaldi(f"scp:{a}"), "b": st.read_kaldi(f"scp:{b}")}, weights={"a": 3, "b": 2}
    ),
}
PACKERS = [st.Sequences(16), st.Buckets(max_frames=2000), st.Frames(256)]


@pytest.fixture(scope="module")
def lists(tmp_path_factory):
    folder, lengths = tmp_path_factory.mktemp("order"), np.random.default_rng(0).integers(50, 150, RECORDS)
    return [write_archive(folder / f"{i}.ark", lengths[i::2], COLUMNS, i * RECORDS) for i in range(2)]


def seeks(reader):
    """Count the reads of an epoch that need pages not read before, far from the last such read."""
    reads, read_into = [], Files.read_into

    def noting(self, files, offsets, sizes, out, at):
        for i in np.argsort(files, kind="stable"):
            reads.append((self.paths[files[i]], int(offsets[i]), int(offsets[i] + sizes[i])))
        read_into(self, files, offsets, sizes, out, at)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Files, "read_into", noting)
        assert sum(1 for _ in reader) == reader.stats.batches > 0
    cached, head, count = set(), ("", 0), 0
    for path, start, stop in reads:
        pages = {(path, page) for page in range(start // PAGE, -(-stop // PAGE))}
        if not pages <= cached:
            count += path != head[0] or not -PAGE <= start - head[1] <= NEAR
            head = path, stop
            cached |= pages
    return count


@pytest.mark.parametrize("packer", PACKERS, ids=repr)
@pytest.mark.parametrize("source", SOURCES)
def test_a_window_is_read_in_a_few_runs(lists, source, packer):
    reader = st.Reader(SOURCES[source](*lists), packer, window_frames=WINDOW, threads=0)
    assert 0 < seeks(reader) <= 80  # Two windows of 16 runs, and the ends of files and of windows.


def test_so_is_a_window_of_frames_that_is_too_large_to_hold(lists, monkeypatch):
    monkeypatch.setattr(windows, "DECODED_BYTES", 1 << 20)
    reader = st.Reader(SOURCES["scp"](*lists), st.Frames(256), window_frames=WINDOW, threads=0)
    assert 0 < seeks(reader) <= 80


def test_without_a_window_nearly_every_record_is_a_seek(lists):
    assert seeks(st.Reader(SOURCES["ark"](*lists), st.Sequences(16), threads=0)) > 0.9 * RECORDS
