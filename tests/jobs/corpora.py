"""Small split corpora, and ways to compare what jobs wrote."""

import subprocess
import sys

import numpy as np

import stoker as st
from benchmarks.chain_corpus import write_corpus

PARTS = 4
STOKER = [sys.executable, "-m", "stoker"]
CHAIN = {"num_frames": [30, 21], "frame_subsampling_factor": 3, "left_context": 2}


def write_split(folder):
    """Write a chain corpus, with its features listed in `cm.JOB.scp`."""
    write_corpus(folder, list(range(40, 160, 10)), phones=5, dim=4, copies=2)
    lines = (folder / "cm.scp").read_text().splitlines(keepends=True)
    for part in range(PARTS):
        (folder / f"cm.{part + 1}.scp").write_text("".join(lines[part::PARTS]))


def get(folder, out, **options):
    tables = f"scp:{folder}/cm.JOB.scp", f"scp:{folder}/supervision.scp", f"ark:{out}/cegs.JOB.ark"
    return st.egs.in_parts(st.egs.get, *tables, **{"parts": PARTS, **CHAIN, **options})


def write_features(path, count, frames=50, seed=0):
    values = np.random.default_rng(seed).standard_normal((frames, 40), np.float32)
    st.convert(st.from_arrays(data=[values + i for i in range(count)]), f"ark:{path}")
    return path


def contents(folder):
    """Return all files, hidden ones too, without the folder's own name in lists, or the checksums of those."""
    with_lists = any(folder.glob("*.scp"))
    return {
        path.name: b""
        if with_lists and path.suffix == ".index"
        else path.read_bytes().replace(bytes(folder), b"")
        for path in folder.iterdir()
    }


def inodes(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.iterdir()}


def rewritten(folder, run):
    """Return the names of the files, other than indexes, that `run` writes anew."""
    before = inodes(folder)
    run()
    changed = (name for name, inode in inodes(folder).items() if before.get(name) != inode)
    return sorted(name for name in changed if not name.endswith(".index"))


def stoker(*arguments, **options):
    return subprocess.run([*STOKER, *map(str, arguments)], capture_output=True, text=True, **options)
