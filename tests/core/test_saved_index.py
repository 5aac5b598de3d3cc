"""The saved index, through a small format of its own: records of 20 kB whose first byte is a label."""

import gzip
import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from stoker.core.errors import ChangedFileError, FormatError, StokerError
from stoker.core.strings import Strings
from stoker.io import saved_index as saved
from stoker.io.checksums import checksums_of
from stoker.io.files import Files, expand, open_lists
from stoker.io.index import Index, Portable, cached_index, saved_index, saving_indexes
from stoker.io.index_file import laid_out, parse
from tests.shards.conftest import only_loopback, web  # noqa: F401

SIZE, COUNT = 20_000, 30
FIXTURE = Path(__file__).parent / "data" / "saved-v1.index"


def content(shard):
    return ((np.arange(SIZE * COUNT) * (7 + shard)) % 251).astype(np.uint8).tobytes()


def check(index):
    file = index.require("file", np.int64, (len(index.ids),), 0, len(index.files) - 1)
    index.require("offsets", np.int64, file.shape, 0, index.files.sizes[file] - SIZE)
    index.require("labels", np.uint8, file.shape)


def extents(index):
    return index.arrays["file"], index.arrays["offsets"]


PORTABLE = Portable("toy", 1, check, extents)
built = []


def build(files):
    built.append(files)
    file, number = np.divmod(np.arange(len(files) * COUNT), COUNT)
    labels = files.read(file, number * SIZE, np.ones_like(file))[0]
    faults = {3: FormatError(f"{files.paths[0]} is odd.", file=files.paths[0], byte=3 * SIZE)}
    arrays = {"file": file, "offsets": number * SIZE, "labels": labels}
    return Index(Strings.numbers(np.arange(len(file))), files, arrays, {"classes": 251}, faults)


def opened(folder):
    files = open_lists([f"{folder}/{name}" for name in ("a 0.bin", "a 1.bin")])
    return cached_index("toy", files, lambda: build(files), portable=PORTABLE)


def records(index, which):
    file, offsets = (array[which] for array in extents(index))
    return index.files.read(file, offsets + 1, np.full(len(file), SIZE - 1))[0].tobytes()


def patch(path, at):
    """Change one byte, and leave the size and the time."""
    data, status = bytearray(path.read_bytes()), path.stat()
    data[at] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """A copy of a corpus with a saved index, whose original is gone."""
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "cache"))
    (first := tmp_path / "first").mkdir()
    for shard in range(2):
        (first / f"a {shard}.bin").write_bytes(content(shard))
    with saving_indexes() as written:
        opened(first)
    assert written == [str(path) for path in first.glob("*.index")]
    shutil.copytree(first, tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(first)
    built.clear()
    return tmp_path / "copy"


@pytest.fixture(params=["small", "large", "remote"])
def place(request, copy, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(saved, "_CHECKED_AT_ONCE", 0)
    return f"{request.getfixturevalue('web').url}/copy" if request.param == "remote" else copy


def test_any_copy_opens_from_it(place, copy):
    for index in (opened(place), opened(place), pickle.loads(pickle.dumps(opened(place)))):
        assert (
            records(index, [31, 0, 31])
            == content(1)[SIZE + 1 : 2 * SIZE] + content(0)[1:SIZE] + content(1)[SIZE + 1 : 2 * SIZE]
        )
        assert index.files.read_range(1).tobytes() == content(1)
        assert (index.ids[31], index.arrays["labels"][31], index.facts) == (
            "31",
            content(1)[SIZE],
            {"classes": 251},
        )
        assert str(index.faults[3]) == f"{place}/a 0.bin, byte 60000: a 0.bin is odd."
    assert not built
    [path] = copy.glob("*.index")
    assert str(copy.parent).encode() not in gzip.decompress(path.read_bytes())
    assert expand(f"{copy}/*") == [f"{copy}/a 0.bin", f"{copy}/a 1.bin"]


@pytest.mark.parametrize("at", [0, 7 * SIZE, 7 * SIZE + 9999, COUNT * SIZE - 1])
def test_one_changed_byte_never_gives_a_wrong_record(place, copy, at):
    patch(copy / "a 1.bin", at)
    index, record = opened(place), COUNT + at // SIZE
    if not built:
        records(index, [5])
        for action in (
            lambda: records(index, [record]),
            lambda: index.files.confirm(*(x[[record]] for x in extents(index))),
        ):
            with pytest.raises(ChangedFileError, match=r"a 1\.bin, byte \d+: .*stoker index --save"):
                action()
        index = opened(place)
    data = (copy / "a 1.bin").read_bytes()[at // SIZE * SIZE :][:SIZE]
    assert len(built) == 1 and (index.arrays["labels"][record], records(index, [record])) == (
        data[0],
        data[1:],
    )


def test_a_mended_record_or_another_size_is_seen_at_once(place, copy, caplog):
    patch(copy / "a 0.bin", 3 * SIZE + 5)
    opened(place)
    (copy / "a 0.bin").write_bytes(content(0) + b"more")
    opened(place)
    assert len(built) == 2 and "the corpus has changed since it was saved" in caplog.text


def test_kept_records_are_checked_without_another_request(copy, web):  # noqa: F811
    index = opened(f"{web.url}/copy")
    web.requests.clear()
    with index.files.keep(np.ones(9, int), np.arange(9) * SIZE + 1, np.full(9, SIZE - 1)):
        records(index, [30, 38, 33])
    assert len(web.requests) == 1


def test_an_outage_is_not_taken_for_a_missing_index(copy, web):  # noqa: F811
    web.mishaps = [None, None, *[503] * 99]
    with pytest.raises(StokerError, match=r"\.index: 7 attempts failed"):
        opened(f"{web.url}/copy")
    web.mishaps = [None, None, 400]
    opened(f"{web.url}/copy")
    assert len(built) == 1


def test_a_list_is_compared_whole(tmp_path, copy, monkeypatch):
    def listed():
        names = open_lists(["list"])
        files = lambda: Files.open(Path("list").read_text().split(",")[:2])  # noqa: E731
        return cached_index(
            "toy", names, lambda: build(files()), portable=Portable("toy", 1, check, extents, files)
        )

    monkeypatch.chdir(copy)
    (copy / "list").write_text("a 0.bin,a 1.bin,remark")
    with saving_indexes():
        listed()
    monkeypatch.chdir(copy.rename(tmp_path / "moved"))
    assert records(listed(), [0]) == content(0)[1:SIZE] and len(built) == 1
    patch(Path("list"), -1)
    listed()
    assert len(built) == 2


def test_loading_alone_follows_the_file_and_not_the_cache(copy):
    files = open_lists(expand(f"{copy}/*"))
    assert len(saved_index("toy", files, PORTABLE).ids) == 2 * COUNT
    next(copy.glob("*.index")).unlink()
    assert saved_index("toy", files, PORTABLE) is None
    opened(copy)
    assert saved_index("toy", files, PORTABLE) is None
    with saving_indexes() as written:
        cached_index("other", files, lambda: build(files))
    assert not written
    apart = open_lists([f"{copy}/a 0.bin", "/bin/sh"])
    with pytest.raises(StokerError, match="no folder in common"), saving_indexes():
        cached_index("toy", apart, lambda: build(apart), portable=PORTABLE)


def test_an_index_that_is_built_from_a_saved_one_goes_stale_with_it(copy, monkeypatch):
    def outer():
        return cached_index("outer", open_lists([__file__]), lambda: opened(copy))

    monkeypatch.setattr(saved, "_CHECKED_AT_ONCE", 0)
    patch(copy / "a 1.bin", 7 * SIZE)
    with pytest.raises(ChangedFileError):
        records(outer(), [COUNT + 7])
    assert outer().arrays["labels"][COUNT + 7] == content(1)[7 * SIZE] ^ 1
    with saving_indexes() as written:
        outer()
    assert len(written) == 1


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_it_is_as_private_as_its_corpus(copy, mode):
    (copy / "a 0.bin").chmod(0o644)
    (copy / "a 1.bin").chmod(mode)
    with saving_indexes() as written:
        opened(copy)
    assert os.stat(*written).st_mode & 0o777 == mode


def test_version_1_still_opens(copy):
    [path] = copy.glob("*.index")
    assert path.name == "stoker-8710777c12d7e500.index"
    shutil.copyfile(FIXTURE, path)
    assert opened(copy).arrays["labels"].tobytes() == (content(0) + content(1))[::SIZE] and not built


def test_every_byte_counts_in_a_checksum():
    data = np.zeros((102, 101), np.uint8)
    data[np.arange(101), np.arange(101)] = 128
    assert len(set(checksums_of(data.reshape(-1), np.arange(102) * 101, np.full(102, 101)).tolist())) == 102


def test_a_damaged_index_is_refused_or_harmless(copy):
    [path] = copy.glob("*.index")
    whole, files, rng = path.read_bytes(), open_lists(expand(f"{copy}/*")), np.random.default_rng(0)
    header, arrays = parse(np.frombuffer(gzip.decompress(whole), np.uint8))
    cases = [b"", whole[:-9], whole[:99] + b"x" + whole[100:], gzip.compress(bytes(30 << 20), 1)]
    for name, array in arrays.items():
        wild = array.copy()
        wild[rng.integers(len(wild), size=min(len(wild), 1))] = np.iinfo(wild.dtype).max
        for other in (array[:-1], array[None], array.astype(np.float32), wild):
            cases.append(gzip.compress(b"".join(laid_out(header, arrays | {name: other}))))
    for key in header:
        for other in (None, 7, [[7]], [[99, "", 0, 0, 0, ""]], [[0, "", 9, 0, 0, ""]]):
            cases.append(
                gzip.compress(b"".join(laid_out(json.loads(json.dumps(header | {key: other})), arrays)))
            )
    refused = 0
    for case in cases:
        path.write_bytes(case)
        try:
            index = saved.load(Files.open([str(path)]), files, PORTABLE, copy)
        except FormatError:
            refused += 1
        else:
            assert records(index, [0]) == content(0)[1:SIZE] and len(list(index.ids)) == 2 * COUNT
    assert refused > len(cases) * 0.7
