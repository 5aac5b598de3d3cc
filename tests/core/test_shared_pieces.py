import io
import operator
import pickle
import stat
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as some

from stoker.core.errors import ChangedFileError, FormatError
from stoker.core.faults import MOST_FAULTS, Faults
from stoker.core.printing import print_rows
from stoker.core.threads import map_on_threads, map_ordered
from stoker.io import lines
from stoker.io.files import Files
from stoker.io.output import open_output, scratch_beside
from stoker.io.seekable import SeekableFile, open_for_callbacks

WORDS = some.sampled_from([b"", b" ", b"a 1", b"\tb ", "é".encode()])
LINES = some.tuples(some.sampled_from([b"", lines.MARK]), WORDS, some.sampled_from([b"\n", b"\r\n", b"\r"]))


@settings(derandomize=True, deadline=None)
@given(some.lists(LINES), WORDS, some.integers(1, 9))
def test_all_readers_of_lines_agree_with_pythons_own(parts, last, step):
    data = b"".join(b"".join(part) for part in parts) + last
    plain = [line.removeprefix(lines.MARK).strip() for line in data.splitlines()]
    expected = [(number, line) for number, line in enumerate(plain, 1) if line]
    blocks = [data[at : at + step] for at in range(0, len(data), step)]
    assert list(lines.numbered_lines(blocks, "list")) == expected
    texts = [line.decode() for _, line in expected]
    assert list(lines.split_lines(np.frombuffer(bytearray(data), np.uint8), "list")) == texts
    assert [line.strip() for line in lines.decode_text(data, "list").split("\n") if line.strip()] == texts


def test_wide_text_and_endless_lines_are_refused(monkeypatch):
    monkeypatch.setattr(lines, "MOST_LINE_BYTES", 100)
    with pytest.raises(FormatError, match="UTF-16"):
        list(lines.numbered_lines(["a 1\n".encode("utf-16")], "list"))
    with pytest.raises(FormatError, match="list, line 2: a line must have at most 100 bytes"):
        list(lines.numbered_lines([b"a\n", *[b"b" * 60] * 3], "list"))


@pytest.mark.processes
def test_lines_and_maps_need_no_numpy():
    modules = "stoker.io.lines, stoker.io.output, stoker.core.threads, stoker.core.faults"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; sys.exit('numpy' in sys.modules)"], check=True
    )


def test_faults_keep_the_first_error_and_raise_the_earliest():
    def explain(record):
        return FormatError(f"bad {record}.")

    faults = Faults(["a", "b", "c"]).add([2], explain).merge({0: FormatError("x"), 1: FormatError("y")}, 1)
    assert [(e.key, e.problem) for e in pickle.loads(pickle.dumps(faults)).checked().values()] == [
        ("b", "x"),
        ("c", "bad 2."),
    ]
    with pytest.raises(FormatError, match=r"key 'a': bad 0\. \(None of the 3 records"):
        faults.add([0], explain).checked()
    with pytest.raises(FormatError, match=r"bad 5\. \(More than 10,000"):
        Faults(10**9).add(range(5, 10**9), explain)
    assert len(Faults(10**9, lenient=True).add(range(10**9), explain).checked()) == MOST_FAULTS


@pytest.mark.parametrize("threads", [0, 3])
def test_a_map_is_bounded_and_its_errors_come_in_turn(threads):
    taken = []

    def items():
        for i in range(10):
            taken.append(i)
            yield i
        raise KeyError("the items")

    results = map_on_threads(operator.neg, items(), threads, ahead=4)
    for i in range(10):
        assert next(results) == -i
        assert len(taken) <= i + 5
    with pytest.raises(KeyError, match="the items"):
        next(results)


def test_closing_a_map_cancels_what_has_not_started():
    started, go = [], threading.Event()
    with ThreadPoolExecutor(1) as pool:
        results = map_ordered(lambda i: started.append(i) or (i and go.wait()), range(9), pool)
        next(results)
        results.close()
        go.set()
    assert started in ([0], [0, 1])


def test_private_outputs(tmp_path):
    (tmp_path / "a").write_bytes(b"readable by all")
    with open_output(tmp_path / "a", private=True) as file:
        file.write(b"new")
    with scratch_beside(str(tmp_path / "a"), b"data"):
        assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()] == [0o600] * 2
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]


def test_a_range_as_a_file(tmp_path):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("a", "content")
    (path := tmp_path / "both").write_bytes(b"123" + packed.getvalue() + b"456")
    files = Files.open([str(path)])
    assert zipfile.ZipFile(SeekableFile(files, 0, 3, len(packed.getvalue()))).read("a") == b"content"
    path.write_bytes(b"changed")
    seen = []
    with pytest.raises(ChangedFileError), open_for_callbacks(files, 0) as file:
        seen.append(file.read(2))
    assert seen == [b""]


def test_rows_print_exactly_or_as_kaldi_does():
    frames = np.random.default_rng(0).normal(size=(50, 7)).astype(np.float32) ** 9
    assert np.array_equal(np.loadtxt(list(print_rows(frames)), np.float32), frames)
    expected = ["".join(f" {value:.7g}" for value in row) + " \n " for row in frames.tolist()]
    assert list(print_rows(frames, ending=" \n ", exact=False)) == expected
