"""Cut and mutated files give data or a `StokerError`. `STOKER_FUZZ` sets how many are tried."""

import os
import random

import numpy as np
import pytest

import stoker as st
from stoker.core.files import Files
from stoker.formats.cbf import source as cbf_source
from stoker.formats.ctf import source as ctf_source
from tests.ctf.plain import cbf_bytes
from tests.ctf.test_binary import corpus

ROW = " ".join(["0", "-12.5", "255", "0.000125"] * 6)
TEXT = f"a |x {ROW} |y 2:1 |z 1:.5 0:1e3\na |x {ROW} |# note\r\nb |z 4:2 |y 0:1 |x {ROW}\n|y 1:1\n".encode()
STATED = {"dims": {"x": 24, "y": 3}, "sparse": {"x": False, "y": True}}
CASES = {
    "worked-out": (TEXT, st.read_ctf, {}),
    "stated": (TEXT, st.read_ctf, {"streams": ["x", "y"], "csr": True, **STATED}),
    "tolerant": (TEXT, st.read_ctf, {"max_errors": 9}),
    "by-line": (
        TEXT,
        st.read_ctf,
        {"streams": ["x", "z"], "skip_ids": True, "defines_size": "z", "max_errors": 2},
    ),
    "binary": (cbf_bytes(corpus(4), 2), st.read_cbf, {}),
    "doubles": (cbf_bytes(corpus(3), 2, "<f8"), st.read_cbf, {"csr": True}),
}


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        new = rng.choice(
            [bytes([rng.choice(b"|\n :.-#09\0\1\xff")]), rng.randbytes(1), data[other : other + 12]]
        )
        data[at : at + rng.choice([0, len(new), len(new), len(new), 5, len(data)])] = new
    return data


@pytest.mark.parametrize("case", CASES)
def test_mutated_files(case, monkeypatch):
    data, read, options = CASES[case]
    rng, outcomes = random.Random(case), set()
    for _ in range(int(os.environ.get("STOKER_FUZZ", 1500)) // len(CASES)):
        files = Files.in_memory("mutated", np.frombuffer(mutated(data, rng), "u1"))
        for module in ctf_source, cbf_source:
            monkeypatch.setattr(module, "open_lists", lambda paths, files=files: files)
        try:
            list(read("mutated", **options))
            outcomes.add("data")
        except st.StokerError as error:
            assert "no longer as it was" not in str(error)
            outcomes.add("error")
    assert outcomes == {"data", "error"}
