import colorsys
import cProfile
import itertools
import pickle
import pstats

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as s
from numpy.testing import assert_allclose, assert_array_equal

import stoker as st
from stoker.transforms import Color, Crop, Flip, Intensity, Normalize, Scale, Transpose
from tests.images.making import encoded, epoch, picture, write_map, write_matrices, write_mean

PHOTO = picture(0, 13, 20)
RECIPE = [
    Crop("random", area_ratio=(0.08, 1), aspect_ratio=(3 / 4, 4 / 3)),
    Scale(24, 16),
    Flip(),
    Normalize(mean=(124, 116, 104), std=(58, 57, 57)),
    Transpose(),
]


def copies(pixels, count, *steps):
    return st.from_arrays(image=np.stack([pixels] * count)).transform(image=steps)


def result(pixels, *steps):
    return copies(pixels, 1, *steps)[0]["image"]


def crops(height, width, crop, count=1500):
    """Return the top, left, height and width of many crops."""
    places = np.stack([*np.mgrid[:height, :width]] * 2, -1).astype(np.uint8)
    return [(*r["image"][0, 0, :2].tolist(), *r["image"].shape[:2]) for r in copies(places, count, crop)]


@pytest.mark.parametrize(
    ("options", "box"),
    [
        ({}, (0, 0, 13, 20)),
        ({"size": (9, 6)}, (3, 5, 6, 9)),
        ({"size": 16}, (0, 2, 13, 16)),
        ({"side_ratio": 0.5}, (3, 6, 7, 7)),  # Halves round up.
        ({"area_ratio": 0.25}, (2, 6, 8, 8)),
        ({"area_ratio": 0.9}, (0, 0, 13, 20)),  # No such square fits.
        ({"side_ratio": 0.01}, (6, 9, 1, 1)),
    ],
)
def test_centre_crops(options, box):
    assert crops(13, 20, Crop(**options), 1) == [box]
    assert copies(PHOTO, 1, Crop(**options)).streams["image"].shape == (*box[2:], 3)


def test_a_random_crop_reaches_every_place_equally():
    found = crops(4, 6, Crop("random", side_ratio=0.75))
    counts = [found.count((top, left, 3, 3)) for top in range(2) for left in range(4)]
    assert sum(counts) == 1500
    assert min(counts) > 140


def test_a_coin_decides_which_side_is_long():
    assert {box[2:] for box in crops(40, 40, Crop(side_ratio=0.5, aspect_ratio=2), 30)} == {
        (14, 28),
        (28, 14),
    }


def test_areas_are_uniform_and_misfits_are_drawn_again():
    areas = np.array([h * w for _, _, h, w in crops(100, 200, Crop("random", area_ratio=(0.1, 0.9)))]) / 20000
    assert (areas == 1).sum() < 10  # Half of the draws fit, so ten fail once in 1,024.
    assert_allclose(
        np.quantile(areas[areas < 1], [0, 0.25, 0.5, 0.75, 1]), [0.1, 0.2, 0.3, 0.4, 0.5], atol=0.02
    )


def test_ten_views_survive_shuffling_filters_and_caches(tmp_path):
    path = write_map(tmp_path, [encoded(PHOTO)] * 2)
    views = [PHOTO[y : y + 6, x : x + 5] for y, x in [(0, 0), (0, 15), (7, 0), (7, 15), (3, 7)]]
    views += [view[:, ::-1] for view in views]
    source, crop = st.read_images(path, ten_views=True), Crop("ten_views", size=(5, 6))
    assert [int(record["label"]) for record in source] == [0] * 10 + [1] * 10
    for shuffle in (False, True):
        assert_array_equal(epoch(source.transform(image=crop), shuffle=shuffle), views * 2)
    assert_array_equal(epoch(source.cache().filter(ids=["1#7"]).transform(image=crop)), [views[7]])
    with pytest.raises(ValueError, match="ten_views=True"):
        st.read_images(path).transform(image=crop)


def weights(old, new, interpolation):
    """Return the matrix that resamples one axis, from the formulas."""
    matrix = np.zeros((new, old))
    for i in range(new):
        position = i * old // new if interpolation == "nearest" else (i + 0.5) * old / new - 0.5
        for j in range(int(np.floor(position)) - 3, int(np.floor(position)) + 5):
            d = abs(j - position)
            cubic = (
                1.25 * d**3 - 2.25 * d**2 + 1 if d <= 1 else -0.75 * (d**3 - 5 * d**2 + 8 * d - 4) * (d < 2)
            )
            by_name = {"cubic": cubic, "lanczos": np.sinc(d) * np.sinc(d / 4)}
            matrix[i, min(max(j, 0), old - 1)] += by_name.get(interpolation, max(1 - d, 0))
    return matrix / matrix.sum(axis=1, keepdims=True)


def resized(pixels, height, width, interpolation="linear"):
    down, across = weights(len(pixels), height, interpolation), weights(pixels.shape[1], width, interpolation)
    return np.einsum("yi,ijc,xj->yxc", down, pixels, across, optimize=True).clip(0, 255)


@pytest.mark.parametrize("interpolation", ["nearest", "linear", "cubic", "lanczos"])
@pytest.mark.parametrize("shape", [(97, 131, 3), (7, 5, 1), (32, 64, 4)])
def test_scale_has_no_antialiasing(interpolation, shape):
    pixels = picture(1, *shape, noise=40)
    scaled = result(pixels, Scale(32, 16, interpolation=interpolation))
    assert scaled.dtype == np.uint8
    assert_allclose(scaled, resized(pixels, 16, 32, interpolation), atol=1.01)


@pytest.mark.parametrize(
    ("width", "height", "cover", "fit"),
    [(10, 10, (10, 15), (7, 10)), (30, 8, (20, 30), (8, 12)), (7, 26, (26, 40), (5, 7))],
)
def test_crop_and_pad_choose_the_side_by_the_proportions(width, height, cover, fit):
    top, left = (cover[0] - height) // 2, (cover[1] - width) // 2
    expected = resized(PHOTO, *cover)[top : top + height, left : left + width]
    assert_allclose(result(PHOTO, Scale(width, height, mode="crop")), expected, atol=1.01)
    margins = [(n // 2, n - n // 2) for n in (height - fit[0], width - fit[1], 0)]
    for value, options in ((None, {"mode": "edge"}), (114, {"constant_values": 114})):
        expected = np.pad(resized(PHOTO, *fit), margins, **options)
        assert_allclose(result(PHOTO, Scale(width, height, mode="pad", pad_value=value)), expected, atol=1.01)


def test_a_thin_image_cannot_grow_without_bound():
    with pytest.raises(st.FormatError, match="too thin"):
        result(np.zeros((5, 60000, 3), np.uint8), Scale(224, 224, mode="crop"))


def test_flip():
    images = epoch(copies(PHOTO, 400, Flip(0.25)), 64)
    mirrored = sum(np.array_equal(image, PHOTO[:, ::-1]) for image in images)
    assert 70 < mirrored < 130
    assert sum(np.array_equal(image, PHOTO) for image in images) == 400 - mirrored


def test_brightness_and_contrast():
    pixels = PHOTO // 4 + 64  # Nothing is clipped.
    images = epoch(copies(pixels, 300, Color(brightness=0.2, contrast=0.4)), 64)
    gains, offsets = np.array([np.polyfit(pixels.ravel(), image.ravel(), 1) for image in images]).T
    assert_allclose(images[0], pixels * gains[0] + offsets[0], atol=1e-3)
    assert_allclose([gains.min(), gains.max()], [0.6, 1.4], atol=0.02)
    assert_allclose(np.array([offsets.min(), offsets.max()]) / pixels.mean(), [-0.2, 0.2], atol=0.01)
    assert abs(np.corrcoef(gains, offsets)[0, 1]) < 0.2
    clipped = np.array(epoch(copies(PHOTO, 50, Color(brightness=1))))
    assert (clipped.min(), clipped.max()) == (0, 255)


def test_saturation_keeps_hue_and_value():
    pixels = PHOTO[:4].copy()
    pixels[0, :3] = [(200, 150, 160), (0, 0, 0), (9, 9, 9)]
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in pixels.reshape(-1, 3).tolist()]
    ratios = []
    for image in epoch(copies(pixels, 40, Color(saturation=0.9))):
        ratios.append(colorsys.rgb_to_hsv(*image[0, 0].tolist())[1] / 0.25)
        expected = [colorsys.hsv_to_rgb(h, min(s * ratios[-1], 1), v) for h, s, v in hsv]
        assert_allclose(image.reshape(-1, 3), expected, atol=1e-2)
    assert 0.1 <= min(ratios) < 0.3 and 1.7 < max(ratios) <= 1.9


def test_intensity(tmp_path):
    values, vectors = np.array([[30, 8, 2]]), np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    file, grey = (
        write_matrices(tmp_path / "a.xml", EigVal=values, EigVec=vectors),
        np.full((2, 2, 3), 128, np.uint8),
    )
    shifts = np.array(epoch(copies(grey, 2000, Intensity(file, 0.5)), 500)) - 128
    assert_array_equal(shifts[:, 0, 0], shifts[:, 1, 1])
    normal = shifts[:, 0, 0] @ vectors / values / 0.5
    assert_allclose(normal.T @ normal / 2000, np.eye(3), atol=0.1)
    assert_array_equal(result(grey, Intensity(file, 0.5, bgr=True)) - 128, shifts[0, :, :, ::-1])
    assert_allclose(
        result(grey[:, :, 0], Intensity(file, 0.5)) - 128, shifts[0] @ [[0.299], [0.587], [0.114]], atol=1e-4
    )
    clipped = np.array(epoch(copies(grey, 50, Intensity(file, 50))))
    assert (clipped.min(), clipped.max()) == (0, 255)


def test_normalize_and_transpose():
    assert_array_equal(result(PHOTO, Normalize()), PHOTO.astype(np.float32), strict=True)
    expected = ((PHOTO - np.array([1, 2, 3])) / [4, 5, 6]).transpose(2, 0, 1)
    assert_allclose(result(PHOTO, Transpose(), Normalize((1, 2, 3), (4, 5, 6))), expected, rtol=1e-6)


def test_a_mean_file_is_in_bgr_and_must_fit(tmp_path):
    mean = picture(5, 13, 20) + np.float32(0.5)
    file = write_mean(tmp_path / "mean.xml", mean)
    assert_array_equal(result(PHOTO, Normalize(file)), PHOTO - mean[:, :, ::-1])
    assert_array_equal(
        result(PHOTO, Normalize(file, bgr=True), Transpose()), (PHOTO - mean).transpose(2, 0, 1)
    )
    with pytest.raises(st.StokerError, match=r"mean\.xml is 13 x 20 x 3.*image is 9 x 8 x 3"):
        copies(PHOTO, 1, Scale(8, 9), Normalize(file))
    with pytest.raises(st.StokerError, match=r"'1'.*is 13 x 20 x 3.*image is 12 x 20 x 3"):
        epoch(st.from_arrays(image=[PHOTO, PHOTO[1:]]).transform(image=Normalize(file)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<Row>13", "<Row>12", "expected 720 numbers"),
        ("<Row>13", "<Row>-1", "a size"),
        ("<data>", "<data>1,5 ", "expected numbers.*'1,5"),
        ("<Row>13", "<Row>nan", "not finite"),
        ("</data>", "", "XML"),
    ],
)
def test_a_bad_mean_file(tmp_path, old, new, message):
    file = write_mean(tmp_path / "mean.xml", PHOTO)
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(st.FormatError, match=message):
        Normalize(file)


STEPS = [
    [Crop("random", side_ratio=(0.5, 1))],
    [Crop(size=(7, 9))],
    [Flip()],
    [Flip(1)],
    [Scale(11, 12, interpolation="nearest")],
    [Scale(12, 8, mode="pad", pad_value=3)],
    [Scale(9, 10, mode="crop")],
    [Color(brightness=0.3, saturation=0.3)],
    [Normalize(3, 2)],
    [Normalize()],
    [Color()],
    [Scale(10, 10), Normalize(picture(3, 10, 10))],
]


@given(s.lists(s.sampled_from(STEPS), min_size=1, max_size=5), s.booleans())
def test_a_fused_chain_gives_the_bits_of_separate_steps(groups, transpose):
    fused = apart = st.from_arrays(image=[picture(i, 15 + i, 22 - i) for i in range(6)])
    for step in [*itertools.chain(*groups), Scale(5, 6), Flip(), *[Transpose()] * transpose]:
        fused, apart = fused.transform(image=step), apart.transform(image=step).cache()
    assert fused.streams == apart.streams
    assert_array_equal(epoch(fused), [record["image"] for record in apart], strict=True)


@pytest.fixture(scope="module")
def jpegs(tmp_path_factory):
    files = [encoded(picture(i, 40 + 20 * i, 300 - 9 * i), "jpg") for i in range(12)]
    return st.read_images(write_map(tmp_path_factory.mktemp("jpegs"), files))


def test_the_recipe_has_the_same_bits_however_it_is_run(jpegs):
    source, arrays = jpegs.transform(image=RECIPE), [record["image"] for record in jpegs]
    expected = np.array(epoch(source, threads=0))
    assert (expected.shape, expected.dtype) == ((12, 3, 16, 24), np.float32)
    assert_array_equal(epoch(source, 5, threads=3), expected)
    assert_array_equal(epoch(pickle.loads(pickle.dumps(source))), expected)
    alike = [
        jpegs.cache(),
        jpegs.cache(max_bytes=300_000),
        st.from_arrays(image=arrays),
        jpegs.map(lambda record: record),
        st.concat(jpegs.filter(ids=jpegs.ids[:5]), jpegs.cache().filter(ids=jpegs.ids[5:])),
    ]
    for other in alike:
        for _ in range(2):
            assert_array_equal(epoch(other.transform(image=RECIPE)), expected)
    assert not any(map(np.array_equal, epoch(source, seed=1), expected))


def test_a_cache_stays_as_it_was_and_later_transforms_stay_random(jpegs):
    cached = jpegs.cache()
    reader = st.Reader(
        cached.transform(image=[Color(contrast=0.5), *RECIPE]), st.Sequences(12), shuffle=False
    )
    [first], [second] = reader, reader
    assert not any(map(np.array_equal, first["image"].data, second["image"].data))
    cached.transform(image=Crop())[0]["image"][:] = 0
    for kept, fresh in zip(cached, jpegs, strict=True):
        assert_array_equal(kept["image"], fresh["image"])


def test_after_a_function_of_any_type_and_layout(jpegs):
    source = jpegs.transform(image=[lambda image, rng: image[::-1, :, 0] / 255, Crop(size=300), Transpose()])
    assert_array_equal(source[2]["image"], np.float32(jpegs[2]["image"][None, ::-1, :, 0] / 255), strict=True)


def test_lists_of_float_and_grey_images():
    for images in ([PHOTO / 2, PHOTO[1:] / 2], [PHOTO[:, :, 0], PHOTO[1:, :, 0]]):
        found = epoch(st.from_arrays(image=images).transform(image=Flip(1)), 1)
        assert_array_equal(found[1], np.atleast_3d(images[1])[:, ::-1])


def test_streams_that_do_not_suit():
    with pytest.raises(ValueError, match="Flip needs images"):
        st.from_arrays(feats=[np.zeros((9, 4))]).transform(feats=Flip())
    with pytest.raises(ValueError, match="channels last"):
        copies(PHOTO, 1, Transpose()).cache().transform(image=Flip())
    with pytest.raises(ValueError, match="Transpose already"):
        copies(PHOTO, 1, Transpose(), Transpose())
    with pytest.raises(ValueError, match="3 numbers, but 'image' has 1 channels"):
        copies(PHOTO[:, :, 0], 1, Normalize((1, 2, 3)))
    with pytest.raises(st.StokerError, match=r"'1'.*expected 3 channels"):
        epoch(st.from_arrays(image=[PHOTO, PHOTO[:, :, :1]]).transform(image=Scale(4, 4)))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Crop("centre"),
        lambda: Crop(side_ratio=0.5, area_ratio=0.5),
        lambda: Crop(size=3, aspect_ratio=2),
        lambda: Crop(side_ratio=(0.9, 0.5)),
        lambda: Crop(area_ratio=1.5),
        lambda: Crop(size=(1, 2, 3)),
        lambda: Scale(0, 3),
        lambda: Scale(3, 3, interpolation="area"),
        lambda: Scale(3, 3, pad_value=-1),
        lambda: Flip(2),
        lambda: Color(contrast=2),
        lambda: Normalize(std=(1, 0, 1)),
        lambda: Normalize(np.nan),
    ],
)
def test_bad_arguments(make):
    with pytest.raises(ValueError):
        make()


@pytest.mark.parametrize(
    "step",
    [
        Crop(size=4),
        Crop("random", size=4),
        Crop(side_ratio=0.5),
        Crop(side_ratio=(0.2, 0.9)),
        Crop(side_ratio=0.5, aspect_ratio=2),
        Scale(3, 3),
        Flip(),
        Flip(0),
        Flip(1),
        Color(),
        Color(contrast=0.5),
        Normalize(1, 2),
        Transpose(),
    ],
    ids=repr,
)
def test_a_transform_is_random_if_it_says_so(step):
    source = st.from_arrays(image=[picture(0, 12, 16)] * 12).transform(image=step)
    assert step.random == (len({record["image"].tobytes() for record in source}) > 1)


@pytest.mark.parametrize("cached", [False, True])
def test_colour_files_follow_the_order_that_the_source_was_read_with(tmp_path, cached):
    listing = write_map(tmp_path, [encoded(picture(0, 4, 6))])
    pca = write_matrices(tmp_path / "pca.xml", EigVal=[[9, 0, 0]], EigVec=np.eye(3))
    steps = [Intensity(pca, 1), Normalize(write_mean(tmp_path / "mean.xml", picture(1, 4, 6)))]
    sources = (st.read_images(listing, color=color).transform(image=Scale(6, 4)) for color in ("rgb", "bgr"))
    rgb, bgr = ((s.cache() if cached else s).transform(image=steps)[0]["image"] for s in sources)
    assert np.array_equal(rgb, bgr[:, :, ::-1])


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("channels", [1, 2, 3, 5])
@pytest.mark.parametrize("size", [(1, 1), (5, 1), (4, 6)])
def test_a_batch_of_scaled_images_is_each_resized_alone(dtype, channels, size):
    images = [picture(i, 6 + i % 3, 4, channels).astype(dtype) for i in range(7)]
    found = epoch(st.from_arrays(image=images).transform(image=[Scale(*size), Flip(1)]), 7)
    for image, scaled in zip(images, found, strict=True):
        assert np.array_equal(scaled, cv2.resize(image, size).reshape(*size[::-1], channels)[:, ::-1])


@pytest.mark.parametrize("steps", [[], [Scale(9, 7)], [Color(contrast=0.5), Scale(9, 7, draft=True)]])
def test_a_batch_of_any_mixture_of_files_has_the_images_of_single_records(tmp_path, monkeypatch, steps):
    monkeypatch.setattr("stoker.transforms.images.chain._DECODED_BYTES", 20_000)
    monkeypatch.setattr("stoker.transforms.images.geometry._STACK_BYTES", 1000)
    files = [encoded(picture(i, 60 + 9 * i, 50), kind) for i, kind in enumerate(["jpg", "png", "png", "jpg"])]
    views = st.read_images(write_map(tmp_path, files), ten_views=True)
    source = views.transform(image=[Crop("ten_views", size=20), Flip(), *steps])
    for shuffle in (False, True):
        assert_array_equal(epoch(source, 40, shuffle=shuffle), [record["image"] for record in source])


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", [(1, 1), (1, 4), (4, 1)])
def test_a_batch_of_the_thinnest_images_is_cut_and_padded(dtype, channels, size):
    images = [np.full((2 + 2 * i, 5, channels), 10 + i, dtype) for i in range(4)]
    for mode in ("crop", "pad"):
        found = epoch(st.from_arrays(image=images).transform(image=Scale(*size, mode=mode)), 4)
        assert_allclose(found, [np.full((*size[::-1], channels), 10 + i) for i in range(4)], rtol=1e-6)


def test_python_calls_for_each_image_stay_few(tmp_path):
    """They hold the GIL, which bounds the threads that can decode."""
    source = st.read_images(write_map(tmp_path, [encoded(PHOTO, "jpg")] * 200)).transform(image=RECIPE)

    def calls(size):
        reader = st.Reader(source, st.Sequences(size))
        reader[0]
        with cProfile.Profile() as profile:
            reader[0]
        return pstats.Stats(profile).total_calls

    assert (calls(200) - calls(100)) / 100 <= 14
