"""Cut and mutated files give data or a StokerError. STOKER_FUZZ_ROUNDS asks for more of them."""

import os

import cv2
import numpy as np
import pytest

import stoker as st
from stoker.core.pixels import EncodedImage
from stoker.transforms import Crop, Normalize, Scale
from tests.images.making import encoded, picture, with_exif, write_map, write_mean

ROUNDS = int(os.environ.get("STOKER_FUZZ_ROUNDS", 60))
SMALL = picture(0, 20, 9)


def refusals(data, read, rounds=ROUNDS):
    rng, count = np.random.default_rng(0), 0
    for _ in range(rounds):
        mutant = bytearray(data)
        for at in rng.integers(0, len(data), rng.integers(1, 4)).tolist():
            mutant[at : at + rng.choice([0, 1, 1, 1, 2])] = [
                rng.choice([0, 9, 10, 127, 255, rng.integers(256)])
            ]
        try:
            read(bytes(mutant[: rng.integers(len(data)) if rng.random() < 0.2 else None]))
        except st.StokerError:
            count += 1
    return count


@pytest.mark.parametrize(
    "data",
    [
        with_exif(encoded(SMALL, "jpg"), 6),
        encoded(SMALL, "jpg", cv2.IMWRITE_JPEG_PROGRESSIVE, 1),
        *(encoded(SMALL[:4, :4], extension) for extension in ("png", "bmp", "tiff", "webp", "ppm", "gif")),
    ],
    ids=range(8),
)
def test_images(data):
    def read(mutant):
        pixels = EncodedImage(np.frombuffer(mutant, np.uint8)).decode()
        assert (pixels.dtype, pixels.shape[2]) == (np.uint8, 3)

    assert refusals(data, read, 5 * ROUNDS)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("plain", "map.txt"),
        ("base64", "map.txt"),
        ("stored", "map.txt"),
        ("deflated", "a.zip"),
        ("plain", "0.img"),
    ],
)
def test_corpora(tmp_path, kind, name):
    path = write_map(tmp_path, [encoded(SMALL, "jpg"), encoded(SMALL[:2, :2])], kind)

    def read(mutant):
        (tmp_path / name).write_bytes(mutant)
        for record in st.read_images(path).transform(image=[Crop(size=5), Scale(3, 3)]):
            assert record["image"].shape == (3, 3, 3)

    assert refusals((tmp_path / name).read_bytes(), read, ROUNDS // 2)


def test_mean_files(tmp_path):
    path = write_mean(tmp_path / "mean.xml", SMALL[:3, :3])
    assert refusals(path.read_bytes(), lambda mutant: (path.write_bytes(mutant), Normalize(path)))
