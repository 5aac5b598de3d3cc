import struct
import subprocess

import numpy as np
import pytest

from stoker.core.errors import ItemError
from stoker.formats.kaldi import compression as c

f32, f64 = np.float32, np.float64
SHAPES = [(1, 1), (2, 3), (3, 5), (4, 7), (5, 2), (9, 13), (200, 41), (700, 6)]


def seeded():
    rng = np.random.default_rng(0)
    spreads = [(1, 0), (0, 3.3), (1e-4, 1000), (1e5, 0)]  # Also constant, and too fine for float32 knots.
    return [
        (rng.normal(size=shape) * scale + mean).astype(f32) for shape in SHAPES for scale, mean in spreads
    ]


def reference_decode(stored, kind):
    low, span, rows, columns = c.HEADER.unpack_from(stored)
    body = stored[c.HEADER.size :]
    if kind != c.CM:
        codes, most = (body.view(np.uint16), 65535) if kind == c.CM2 else (body, 255)
        return f32(low) + codes.reshape(rows, columns) * f32(span * (1 / most))
    knots = f32(low) + f32(span) * f32(1 / 65535) * body[: 8 * columns].view(np.uint16).reshape(columns, 4).T
    codes = body[8 * columns :].reshape(columns, rows).T
    piece = (codes > 64).astype(int) + (codes > 192)
    below, above = np.take_along_axis(knots, piece, 0), np.take_along_axis(knots, piece + 1, 0)
    part = (above - below) * (codes - np.array([0, 64, 192], f32)[piece])
    return (f64(below) + f64(part) * (1 / np.array([64, 128, 63]))[piece]).astype(f32)


@pytest.mark.parametrize("kind", [c.CM, c.CM2, c.CM3])
def test_decoding_follows_the_reference_and_comes_close(kind):
    for matrix in seeded():
        _, stored = c.encode(matrix, kind)
        decoded = c.decode_matrix(stored.data, kind)
        np.testing.assert_array_equal(decoded, reference_decode(stored, kind))
        assert np.abs(decoded - matrix).max() <= np.ptp(matrix) / 100 + 2e-4


@pytest.mark.parametrize(("method", "kind"), [(1, None), (2, c.CM), (3, c.CM2), (5, c.CM3)])
def test_bits_are_kaldis(kaldi_bin, method, kind):
    def archive(matrices):
        return b"".join(
            b"k \0BFM " + struct.pack("<bibi", 4, len(m), 4, m.shape[1]) + m.tobytes() for m in matrices
        )

    def copy(data, *options):
        command = [kaldi_bin / "copy-feats", *options, "ark:-", "ark:-"]
        return subprocess.run(command, input=data, capture_output=True, check=True).stdout

    ours = [c.encode(matrix, kind) for matrix in seeded()]
    theirs = copy(archive(seeded()), "--compress", f"--compression-method={method}")
    assert b"".join(b"k \0B%s %s" % (c.TOKENS[kind], stored.tobytes()) for kind, stored in ours) == theirs
    assert archive(c.decode_matrix(stored.data, kind) for kind, stored in ours) == copy(theirs)


@pytest.mark.parametrize("width", [1, 3, 4, 6])
def test_parts_of_many_matrices_in_one_call(width):
    frames = np.random.default_rng(1).normal(size=(435, 7))
    kinds, data, offsets = c.encode_all(frames, np.array([400, 5, 30]))
    assert kinds.tolist() == [c.CM, c.CM2, c.CM]
    np.testing.assert_array_equal(data[offsets[2] :], c.encode(frames[405:])[1])
    firsts, stops, columns, places = np.array([[3, 1, 29], [390, 4, 30], [1, 0, 1], [5, 0, 4]])
    out, expected = np.zeros((2, 392, width), f32)
    c.decode(
        data, offsets[:-1], kinds, out, places, first_rows=firsts, stop_rows=stops, first_columns=columns
    )
    for i, count in enumerate(stops - firsts):
        whole = reference_decode(data[offsets[i] : offsets[i + 1]], kinds[i])
        expected[places[i] :][:count] = whole[firsts[i] : stops[i], columns[i] :][:, :width]
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("field", "value"), [(0, -1), (0, 9), (0, 999), (1, 0), (2, -1), (3, 11), (4, 1), (5, 1)]
)
def test_an_item_that_does_not_fit_is_named(field, value):
    kind, data = c.encode(np.arange(40.0).reshape(10, 4))
    items = np.array([[0, kind, 0, 10, 0, 0]] * 2).T.copy()
    items[field, 1] = value
    with pytest.raises(ItemError) as caught:
        span = dict(zip(("first_rows", "stop_rows", "first_columns"), items[2:5], strict=True))
        c.decode(data, *items[:2], np.empty((10, 4), f32), items[5], **span)
    assert caught.value.item == 1


def test_a_cut_matrix_and_one_that_is_not_finite_are_refused():
    kind, stored = c.encode(np.eye(9))
    for size in range(len(stored)):
        with pytest.raises(ItemError):
            c.decode_matrix(stored.data[:size], kind)
    for value in (np.nan, -np.nan, np.inf, -np.inf):
        with pytest.raises(ItemError, match="NaN or infinity"):
            c.encode(np.array([[0, value, 1]]))
