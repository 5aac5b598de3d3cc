import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import stoker
from stoker.core.compiling import SIGNATURES, parse_type
from tests.core.signatures import compiled_rows, kernels, spell

KERNEL = """
from stoker.core.jit import kernel
from stoker.toy import codes as c

@kernel
def plus(number: int) -> int:
    return number + c.STEP
"""
CALL = "from stoker.toy._kernels import plus; print(plus(1), sum(plus.stats.cache_misses.values()))"


@pytest.fixture
def install(tmp_path):
    """A package with only `core` and one kernel. Calling it starts a process there."""
    package = tmp_path / "stoker"
    shutil.copytree(
        Path(stoker.__file__).parent / "core", package / "core", ignore=lambda *_: ["__pycache__"]
    )
    (package / "toy").mkdir()
    texts = {"__init__": "", "toy/__init__": "", "toy/_kernels": KERNEL, "toy/steps": "STEP = 1"}
    for name, text in {**texts, "toy/codes": "from stoker.toy.steps import STEP"}.items():
        (package / f"{name}.py").write_text(text)
    (package / "core/signatures.json").write_text('{"stoker.toy._kernels.plus": ["int64"]}')

    def start(code=CALL, **settings):
        env = {**os.environ, "NUMBA_CACHE_DIR": "", "XDG_CACHE_HOME": str(tmp_path / "home"), **settings}
        command = [sys.executable, "-B", "-c", code]
        return subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True)

    return start


def said(process):
    return process.communicate()[0].strip()


@pytest.mark.processes
def test_a_kernel_is_compiled_once_and_again_after_damage_or_an_upgrade(install, tmp_path):
    assert sorted(map(said, [install() for _ in range(3)])) == ["2 0", "2 0", "2 1"]
    [entry] = tmp_path.rglob("*.kernel*")
    data = entry.read_bytes()
    entry.write_bytes(data[:1000] + bytes(200) + data[1200:])
    assert said(install()) == "2 1"
    (tmp_path / "stoker/toy/steps.py").write_text("STEP = 5")
    assert said(install()) == "6 1"


@pytest.mark.processes
def test_an_image_keeps_its_kernels_where_it_cannot_be_written(install, tmp_path):
    assert said(install("from stoker.core.compiling import *; print(compile_kernels())")) == "1"
    (folder := tmp_path / "stoker/toy/__pycache__").chmod(0o555)
    try:
        assert said(install(NUMBA_CACHE_DIR=str(tmp_path / "elsewhere"))) == "2 0"
        assert said(install(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")) == "2 1"
    finally:
        folder.chmod(0o755)


@pytest.mark.processes
@pytest.mark.parametrize(
    ("pretend", "line"),
    [
        ("import os; os.name = 'nt'", "stoker runs on Linux and macOS"),
        ("import ctypes, numba; ctypes.CDLL = lambda name: object()", "stoker needs glibc 2.28"),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="pretends to be an old Linux")
def test_other_systems_get_one_line(install, pretend, line):
    code = f"{pretend}\ntry: import stoker.core._libc\nexcept ImportError as error: print(error)"
    assert said(install(code)).startswith(line)


def test_compiling_ahead_misses_no_kernel_and_no_signature_that_was_ever_called():
    listed, found = json.loads(SIGNATURES.read_text()), kernels()
    advice = "after the tests, run: python -m tests.core.signatures"
    assert list(listed) == list(found), advice
    for name, kernel in found.items():
        assert set(compiled_rows(kernel)) <= set(listed[name]), f"{name}: {advice}"
        for row in listed[name]:
            signature = [parse_type(text) for text in row.split(", ")]
            assert len(signature) == kernel.py_func.__code__.co_argcount, f"{name}: {advice}"
            assert ", ".join(map(spell, signature)) == row
        for signature in kernel.signatures:
            assert repr(tuple(parse_type(spell(kind)) for kind in signature)) == repr(signature)
