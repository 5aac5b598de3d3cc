import numpy as np
import pytest

from stoker.core._printing import FLOAT_BYTES, INT_BYTES, print_float, print_int
from stoker.core.jit import kernel


@kernel
def print_floats(values, out):
    for i, value in enumerate(values):
        out[i, print_float(out[i], 0, value) :] = 0


@kernel
def print_ints(values, out):
    for i, value in enumerate(values):
        out[i, print_int(out[i], 0, value) :] = 0


def printed(function, values, room):
    out = np.empty((len(values), room), np.uint8)
    function(values, out)
    return [text.decode() for text in out.view(f"S{room}")[:, 0]]


RNG = np.random.default_rng(0)
BITS = RNG.integers(2**32, size=50_000, dtype=np.uint32)
FLOATS = {
    "any float32": BITS[BITS >> 23 & 255 != 255].view(np.float32),
    "float32 ties": (RNG.integers(2**24, size=20_000) / 2.0 ** RNG.integers(12, size=20_000)).astype("f"),
    "doubles near ties": [
        float(f"{RNG.integers(10**6, 10**7)}5e{e}") for e in range(-280, 270) for _ in range(20)
    ],
    "near powers": [m * 10.0**e for e in range(-300, 300) for m in (1, 0.99999994, 0.99999996, -1.0000001)],
    "special": [
        0.0,
        -0.0,
        np.inf,
        -np.inf,
        np.nan,
        5e-324,
        1.7e308,
        1e-4,
        9.9999999e-5,
        1234567,
        12345675,
        100,
    ],
}


@pytest.mark.parametrize("name", FLOATS)
def test_floats_print_as_c_does(name):
    values = np.array(FLOATS[name], np.float64)
    assert printed(print_floats, values, FLOAT_BYTES) == [f"{value:.7g}" for value in values.tolist()]


def test_integers():
    values = [
        0,
        -(2**63),
        2**63 - 1,
        *(sign * 10**e - d for e in range(19) for d in (0, 1) for sign in (1, -1)),
    ]
    assert printed(print_ints, np.array(values), INT_BYTES) == list(map(str, values))
