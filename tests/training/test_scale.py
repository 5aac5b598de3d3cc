"""Many processes, many files, large files and many epochs."""

import gc
import gzip
import io
import os
import resource
import shutil
import struct
import subprocess
import sys
import tarfile
import textwrap
import threading
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

import stoker as st
from stoker.core import memory
from stoker.formats.cbf import layout
from tests.shards.tars import npy
from tests.training.archives import matrix, matrix_header, write_archive

FULL = bool(os.environ.get("STOKER_FULL_SCALE"))
FILES = 20_000 if FULL else 600
GIB = 1 << 30


def python(program, **options):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", textwrap.dedent(program)], **streams, **options)


def output_of(process):
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output


@pytest.mark.processes
def test_processes_that_start_together_on_cold_caches_build_the_index_once(tmp_path):
    write_archive(tmp_path / "a.ark", [5] * 400)
    program = """
        import os
        import stoker as st
        from stoker.io import index_cache

        write = index_cache.write_entry
        index_cache.write_entry = lambda *arguments: print("built") or write(*arguments)
        reader = st.Reader(st.read_kaldi("ark:a.ark"), st.Buckets(max_frames=50))
        print(*(int(record) for batch in reader for record in batch["data"].data[:, 0, 0]))
    """
    count = 8 if FULL else 3
    # Kernels are also looked for beside the package and in the user's cache, so the programs get a bare copy.
    shutil.copytree(st.__path__[0], tmp_path / "stoker", ignore=shutil.ignore_patterns("__pycache__"))
    caches = {"STOKER_CACHE": "indexes", "NUMBA_CACHE_DIR": "kernels", "WORLD_SIZE": str(count)}
    caches |= {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}

    def start(rank):
        return python(program, cwd=tmp_path, env={**os.environ, **caches, "RANK": str(rank)})

    words = " ".join(map(output_of, [start(rank) for rank in range(count)])).split()
    assert words.count("built") == 1
    assert sorted(int(word) for word in words if word != "built") == list(range(400))

    def kernels():
        return {path: path.stat().st_ino for path in (tmp_path / "kernels").rglob("*") if path.is_file()}

    compiled = kernels()
    assert compiled and "built" not in output_of(start(0)) and kernels() == compiled


@contextmanager
def few_descriptors():
    """Allow 200 more than are open. The limit is on their numbers, and earlier tests may have left any."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    spare = [os.open(os.devnull, os.O_RDONLY) for _ in range(200)]  # They take the lowest free numbers.
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(spare) + 1, before[1]))
    for descriptor in spare:
        os.close(descriptor)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def member(name, size):
    info = tarfile.TarInfo(name)
    info.size = size
    return info.tobuf(tarfile.GNU_FORMAT)


def shard(record):
    data = npy(np.full((3, 2), record, np.float32))
    return member(f"u{record}.npy", len(data)) + data + bytes(-len(data) % 512 + 1024)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    for i in range(FILES):
        (folder / f"{i}.ark").write_bytes(archive := f"u{i} ".encode() + matrix(i, 3))
        (folder / f"{i}.gz").write_bytes(gzip.compress(archive))
        (folder / f"{i}.tar").write_bytes(shard(i))
        (folder / f"{i}.tgz").write_bytes(gzip.compress(shard(i)))
    (folder / "all.scp").write_text("".join(f"u{i} {folder}/{i}.ark:{len(f'u{i} ')}\n" for i in range(FILES)))
    return folder


MANY = {
    "ark": lambda folder: st.read_kaldi(f"ark:{folder}/*.ark"),
    "scp": lambda folder: st.read_kaldi(f"scp:{folder}/all.scp"),
    "gz": lambda folder: st.read_kaldi(f"ark:{folder}/*.gz"),
    "joined gz": lambda folder: st.join(a=MANY["gz"](folder), b=MANY["ark"](folder)),
    "tar": lambda folder: st.read_webdataset(f"{folder}/*.tar"),
    "tgz": lambda folder: st.read_webdataset(f"{folder}/*.tgz"),
}


@pytest.mark.parametrize("kind", MANY)
def test_more_files_than_descriptors(many, kind):
    with few_descriptors():
        reader = st.Reader(MANY[kind](many), st.Sequences(500), threads=8)
        found = {
            key: int(row[0, 0])
            for batch in reader
            for key, row in zip(batch.ids, next(iter(batch.values())).data, strict=True)
        }
    assert found == {f"u{i}": i for i in range(FILES)} and reader.stats.records == FILES


def write_with_holes(path, *parts):
    """An integer among the parts is that many zeros, which take no room on disk."""
    with open(path, "wb") as file:
        for part in parts:
            file.seek(part, io.SEEK_CUR) if isinstance(part, int) else file.write(part)
        file.truncate()
    assert path.stat().st_size > 4 * GIB
    return path


LAST = np.arange(24, dtype=np.float32).reshape(3, 8)
ROWS = GIB // LAST[0].nbytes  # Of a record of 1 GB.


def large_ark(folder):
    holes = [part for i in range(5) for part in (f"{i} ".encode() + matrix_header(ROWS, 8), GIB)]
    path = write_with_holes(folder / "a.ark", *holes, b"last " + matrix_header(3, 8) + LAST.tobytes())
    return st.read_kaldi(f"ark:{path}")


def large_matrix_by_scp(folder):
    path = write_with_holes(
        folder / "a.ark", 5 * GIB, matrix_header(5 * ROWS + 3, 8), 5 * GIB, LAST.tobytes()
    )
    place = f"{path}:{5 * GIB}"
    (folder / "a.scp").write_text(f"whole {place}\nlast {place}[{5 * ROWS}:{5 * ROWS + 2}]\n")
    return st.read_kaldi(f"scp:{folder}/a.scp")


def large_htk(folder):
    header = struct.pack(">iihh", 5 * ROWS + 3, 100_000, LAST[0].nbytes, 9)
    path = write_with_holes(folder / "a.htk", header, 5 * GIB, LAST.astype(">f4").tobytes())
    (folder / "a.scp").write_text(f"last={path}[{5 * ROWS},{5 * ROWS + 2}]\n")
    return st.read_htk(folder / "a.scp")


def large_tar(folder):
    last = npy(LAST)
    parts = [
        member("last.bin", 9 * GIB),
        9 * GIB,
        member("last.npy", len(last)) + last,
        -len(last) % 512 + 1024,
    ]
    return st.read_webdataset(write_with_holes(folder / "a.tar", *parts), ["npy"])


def large_cbf(folder):
    at = [layout.START.size + i * (8 + GIB) for i in range(6)]
    chunks = np.array([(at[i], 1, ROWS if i < 5 else 3) for i in range(6)], layout.CHUNK)
    stream = layout.STREAM_HEAD.pack(layout.DENSE, 1) + b"x" + layout.STREAM_TAIL.pack(layout.FLOAT32, 8)
    parts = [
        layout.START.pack(layout.MAGIC, layout.VERSION),
        *[struct.pack("<II", ROWS, ROWS), GIB] * 5,
        struct.pack("<II", 3, 3) + LAST.tobytes(),
        layout.HEADER.pack(layout.MAGIC, 6, 1) + stream + chunks.tobytes(),
        layout.END.pack(at[5] + 8 + LAST.nbytes),
    ]
    return st.read_cbf(write_with_holes(folder / "a.cbf", *parts))


@pytest.mark.parametrize("make", [large_ark, large_matrix_by_scp, large_htk, large_tar, large_cbf])
@pytest.mark.parametrize("packer", [st.Sequences(2), st.Frames(3)], ids=repr)
def test_a_record_beyond_4_gb(make, packer, tmp_path, monkeypatch):
    sizes, empty = [], memory.empty
    monkeypatch.setattr(memory, "empty", lambda shape, *more: sizes.append(shape[0]) or empty(shape, *more))
    for _ in ("indexed", "again"):
        [batch] = st.Reader(make(tmp_path).filter(max_frames=3), packer, window_frames=100)
        [(data, _)] = batch.values()
        assert sorted(data.reshape(3, 8).tolist()) == LAST.tolist()
    assert max(sizes) < GIB // 4  # What lies before it was never read whole.


@pytest.mark.processes
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_ctf_larger_than_the_memory_allowed(tmp_path):
    room, records = (400 << 20, 300_000) if FULL else (150 << 20, 15_000)
    rows = b"|x" + b" 0.123456789012" * 100 + b"\n"
    for name, count in (("small.ctf", 20), ("large.ctf", records)):
        with open(tmp_path / name, "wb") as file:
            file.writelines(b"%d |y %d " % (i, i) + rows * 10 for i in range(count))
    assert (tmp_path / "large.ctf").stat().st_size > (4 * GIB if FULL else 1.4 * room)
    program = f"""
        import re, resource
        import stoker as st

        def total(path):
            reader = st.Reader(st.read_ctf(path), st.Sequences(32), threads=2)
            return sum(int(batch["y"].data.sum(dtype="int64")) for batch in reader)

        total("small.ctf")  # Loads the libraries and the kernels.
        used = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
        resource.setrlimit(resource.RLIMIT_AS, (used + {room},) * 2)
        print(total("large.ctf"))
    """
    # Each of glibc's arenas would reserve 64 MB of addresses, and each indexing thread has its own block.
    environment = {
        **os.environ,
        "MALLOC_ARENA_MAX": "1",
        "LOCAL_WORLD_SIZE": str(max(os.cpu_count() // 2, 1)),
    }
    output = output_of(python(program, cwd=tmp_path, env=environment))
    (tmp_path / "large.ctf").unlink()
    assert int(output) == sum(range(records))


def noise(frames, rng):
    return frames + rng.random(frames.shape, np.float32)


EPOCHS = {
    "sequences": (lambda a: a, st.Sequences(64), {}),
    "buckets of a mix": (
        lambda a: st.mix({"a": a, "b": a.filter(max_frames=20)}, temperature=3),
        st.Buckets(max_frames=2000),
        {"window_frames": 2000},
    ),
    "frames": (lambda a: a, st.Frames(1024), {"window_frames": 2000}),
    "cached": (lambda a: a.cache().transform(data=st.transforms.SpecAugment()), st.Sequences(64), {}),
    "truncated function": (lambda a: a.filter(max_frames=15).transform(data=noise), st.Truncated(16, 8), {}),
}


@pytest.mark.parametrize("case", EPOCHS)
def test_memory_stays_flat_over_a_hundred_epochs(case, tmp_path):
    derive, packer, options = EPOCHS[case]
    scp = write_archive(tmp_path / "a.ark", np.random.default_rng(0).integers(10, 50, 100), 40)
    reader, held = st.Reader(derive(st.read_kaldi(f"scp:{scp}")), packer, **options), []
    assert list(reader)
    tracemalloc.start()
    try:
        for epoch in range(1, 101):
            assert sum(1 for _ in reader)
            if epoch % 20 == 0:
                gc.collect()  # It also empties Python's own free lists.
                sys._clear_type_cache()  # Python keeps up to 4,096 attribute names there.
                memory.release()  # The last batch's block returns to the bounded pool after the pass ends.
                held.append(
                    (
                        tracemalloc.get_traced_memory()[0],
                        sum(t.name != "stoker-fetch" for t in threading.enumerate()),
                    )
                )
    finally:
        tracemalloc.stop()
    # A leak grows in every stretch, by over 1 kB for each plan. One of Python's own tables may grow in one.
    assert np.diff([size for size, _ in held]).min() < 11_000 and held[-1][1] <= held[0][1]
