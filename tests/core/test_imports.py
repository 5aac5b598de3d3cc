import subprocess
import sys

import pytest

import stoker


def loaded_by(code):
    done = subprocess.run(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], capture_output=True, check=True
    )
    return set(done.stdout.decode().split())


@pytest.mark.parametrize("code", ["import stoker", "import stoker.cli.app"])
def test_importing_loads_nothing_heavy(code):
    assert not {"numpy", "numba", "torch", "jax"} & loaded_by(code)


def test_public_names_load_without_the_extras():
    modules = loaded_by(
        "from stoker import *; from stoker.transforms import *; import stoker.cntk, stoker.speechbrain"
    )
    assert not {"numba", "torch", "jax", "cv2", "soundfile", "fsspec", "kaldifst", "distributed"} & modules


def test_a_misspelt_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="read_kadli"):
        stoker.read_kadli  # noqa: B018
