import io
import struct
import warnings

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as s
from numpy.testing import assert_array_equal
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

import stoker as st
from stoker.core.pixels import Jpeg, encoded_images
from stoker.core.strings import Strings
from stoker.transforms import Crop, Scale
from tests.images.making import KINDS, by_opencv, encoded, epoch, picture, with_exif, write_map

PHOTO = picture(0, 70, 90)
JPEG = encoded(PHOTO, "jpg")
PROGRESSIVE = (cv2.IMWRITE_JPEG_PROGRESSIVE, 1)


def image(data, color="rgb"):
    def error(record, problem):
        return st.FormatError(problem, file="a.img")

    return encoded_images(Strings.of_bytes([data]), color, [0], error)[0]


def opened(data):
    """Do what a transform does to learn the size."""
    found = image(data)
    return found.shape if isinstance(found, Jpeg) else found.decode().shape


def by_pillow(picture, form, **options):
    picture.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


@pytest.mark.parametrize("extension", ["png", "bmp", "tiff", "ppm", "webp"])
def test_lossless_formats_in_each_color_mode(extension):
    data = encoded(PHOTO, extension)
    assert_array_equal(image(data).decode(), PHOTO, strict=True)
    assert_array_equal(image(data, "bgr").decode(), PHOTO[:, :, ::-1])
    assert abs(image(data, "gray").decode() - PHOTO @ [[0.299], [0.587], [0.114]]).max() <= 1.01


@pytest.mark.parametrize(
    ("form", "mode"),
    [("WEBP", "RGB"), ("WEBP", "RGBA"), ("GIF", "P"), ("PNG", "P"), ("PNG", "1"), ("JPEG", "CMYK")],
)
def test_other_encodings_agree_with_pillow(form, mode):
    data = by_pillow(Image.fromarray(picture(1, 70, 90, 4 if mode == "RGBA" else 3)).convert(mode), form)
    expected = Image.open(io.BytesIO(data)).convert("RGB")
    assert abs(image(data).decode().astype(int) - expected).max() <= 2
    assert abs(image(data, "bgr").decode()[:, :, ::-1].astype(int) - expected).max() <= 2
    assert abs(image(data, "gray").decode()[:, :, 0].astype(int) - expected.convert("L")).mean() <= 1.5


@pytest.mark.parametrize("extension", ["png", "jpg"])
def test_grey_is_repeated_or_stays_one_channel(extension):
    data = encoded(picture(0, 9, 12, 1), extension)
    grey = np.asarray(Image.open(io.BytesIO(data)))[:, :, None]
    assert_array_equal(image(data, "gray").decode(), grey, strict=True)
    assert_array_equal(image(data).decode(), grey.repeat(3, 2), strict=True)


def test_alpha_is_dropped_and_16_bits_keep_their_high_byte():
    rgba = picture(0, 9, 12, 4)
    assert_array_equal(image(encoded(rgba)).decode(), rgba[:, :, :3])
    assert_array_equal(image(encoded(PHOTO.astype(np.uint16) * 256 + 255)).decode(), PHOTO)


def png_chunk(name, content):
    (info := PngImagePlugin.PngInfo()).add(name, content)
    return {"pnginfo": info}


PROFILE = {"icc_profile": ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()}
STORED = {
    "PNG": (
        ["1", "L", "LA", "P", "RGB", "RGBA"],
        [{}, png_chunk(b"sRGB", b"\0"), png_chunk(b"gAMA", struct.pack(">I", 45455)), PROFILE],
    ),
    "TIFF": (["1", "L", "LA", "P", "PA", "RGB", "RGBA", "CMYK"], [{}, {"compression": "tiff_lzw"}, PROFILE]),
    "WEBP": (["RGB", "RGBA"], [{"lossless": True, "exact": True, **PROFILE}]),
    "GIF": (["L", "P"], [{}, {"transparency": 40}]),
    "BMP": (["1", "L", "P", "RGB", "RGBA"], [{}]),
    "PPM": (["1", "L", "RGB"], [{}]),
}


def assert_decodes_to(data, rgb):
    assert_array_equal(image(data).decode(), rgb, strict=True)
    assert_array_equal(image(data, "bgr").decode(), rgb[:, :, ::-1], strict=True)
    assert abs(image(data, "gray").decode() - rgb @ [[0.299], [0.587], [0.114]]).max() <= 0.51


@pytest.mark.parametrize(("form", "mode"), [(form, mode) for form in STORED for mode in STORED[form][0]])
def test_alpha_gamma_and_profiles_never_change_the_stored_colours(form, mode):
    stored = Image.fromarray(picture(0, 9, 12, 4))
    stored = stored.convert("RGB").convert(mode) if mode in ("P", "PA") else stored.convert(mode)
    for options in STORED[form][1]:
        assert_decodes_to(by_pillow(stored, form, **options), np.asarray(stored.convert("RGB")))


@pytest.mark.parametrize("extension", ["png", "tiff"])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_16_bits_keep_their_high_byte(extension, channels):
    pixels = picture(0, 9, 12, channels)
    rgb = np.broadcast_to(pixels[:, :, :3], (9, 12, 3))
    assert_decodes_to(encoded(pixels.astype(np.uint16) * 256 + 200, extension), rgb)


@pytest.mark.parametrize(("most", "dtype"), [(15, "u1"), (1023, ">u2"), (65535, ">u2")])
@pytest.mark.parametrize(("kind", "channels"), [(b"P5", 1), (b"P6", 3)])
def test_the_maximum_of_a_pnm_is_white(most, dtype, kind, channels):
    data = kind + b" 3 1 %d\n" % most + np.array([0, most // 3, most], dtype).repeat(channels).tobytes()
    assert_decodes_to(data, np.uint8([[[0] * 3, [85] * 3, [255] * 3]]))


@pytest.mark.parametrize("mode", ["F", "I"])
def test_samples_without_a_range_are_refused(mode):
    with pytest.raises(st.FormatError, match="no range of 0 to 255"):
        image(by_pillow(Image.new(mode, (3, 2)), "TIFF")).decode()


@pytest.mark.parametrize("extension", ["bmp", "tiff", "ppm", "webp"])
def test_other_containers_that_are_cut_are_errors(extension):
    whole = encoded(PHOTO, extension)
    with warnings.catch_warnings(action="ignore"), pytest.raises(st.FormatError, match="cannot decode"):
        image(whole[: len(whole) // 2]).decode()


@pytest.mark.parametrize("kind", KINDS)
def test_exif_rotation_applies_wherever_the_file_is_stored(tmp_path, kind):
    files = [with_exif(JPEG, orientation, "<>"[orientation % 2]) for orientation in range(10)]
    source = st.read_images(write_map(tmp_path, files, kind))
    for data, whole, cropped in zip(files, source, source.transform(image=Crop(size=(20, 10))), strict=True):
        upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        assert_array_equal(whole["image"], upright)
        top, left = (upright.shape[0] - 10) // 2, (upright.shape[1] - 20) // 2
        assert_array_equal(cropped["image"], upright[top : top + 10, left : left + 20])


@pytest.mark.parametrize("form", ["PNG", "TIFF", "WEBP"])
def test_exif_rotation_in_other_containers(form):
    exif = Image.Exif()
    exif[274] = 6
    assert_array_equal(
        image(by_pillow(Image.fromarray(PHOTO), form, exif=exif, lossless=True)).decode(), np.rot90(PHOTO, -1)
    )


@given(
    s.integers(1, 80),
    s.integers(1, 40),
    s.sampled_from(["411", "420", "422", "440", "444"]),
    s.sampled_from([(), PROGRESSIVE, (cv2.IMWRITE_JPEG_RST_INTERVAL, 2)]),
    s.sampled_from(["rgb", "gray"]),
)
def test_the_top_rows_have_the_bits_of_a_whole_decoding(height, width, sampling, options, color):
    factor = getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")
    data = encoded(picture(0, height, width), "jpg", cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor, *options)
    whole = by_opencv(data) if color == "rgb" else cv2.imdecode(np.frombuffer(data, np.uint8), 0)[:, :, None]
    for rows in range(1, height + 1):
        part = image(data, color).top_rows(rows)
        assert_array_equal(part[:rows], whole[:rows])
        assert options == PROGRESSIVE or len(part) <= rows + 4


@pytest.mark.parametrize("whole", [JPEG, encoded(PHOTO, "jpg", *PROGRESSIVE), encoded(PHOTO)], ids=range(3))
def test_a_file_cut_anywhere_is_an_error_even_above_the_cut(whole):
    for size in [*range(0, len(whole), 41), len(whole) - 1]:
        with pytest.raises(st.FormatError, match=r"a\.img: cannot decode"):
            opened(whole[:size])


@pytest.mark.parametrize("whole", [JPEG, encoded(PHOTO, "jpg", *PROGRESSIVE)], ids=range(2))
def test_missing_data_before_the_end_marker_is_not_filled_with_grey(whole):
    with pytest.raises(st.FormatError, match="damaged or cut short"):
        image(whole[: len(whole) * 2 // 3] + b"\xff\xd9").decode()


def test_harmless_quirks_are_read():
    restarts = encoded(PHOTO, "jpg", cv2.IMWRITE_JPEG_RST_INTERVAL, 2)
    padding = b"\1" * 20
    quirky = [
        JPEG + b"a video, as phones append it",
        JPEG[:-2] + padding + JPEG[-2:],
        JPEG.replace(b"\xff\xdb", padding + b"\xff\xff\xdb", 1),
        JPEG.replace(b"JFIF\0\1", b"JFIF\0\7"),
        JPEG.replace(b"\x11\x00\x3f\x00", b"\x11\x00\x00\x00", 1),  # Scan parameters that some phones zero.
        restarts.replace(b"\xff\xd3", padding + b"\xff\xd3", 1),
        encoded(PHOTO, "jpg", *PROGRESSIVE)[:-2] + padding + JPEG[-2:],
        with_exif(JPEG, 6).replace(b"MM\0*\0\0\0\x08", b"MM\0*\xff\0\0\x08"),
    ]
    for data in quirky:
        assert data != JPEG
        assert_array_equal(image(data).decode(), by_opencv(JPEG))
        assert_array_equal(image(data).top_rows(60)[:60], by_opencv(JPEG)[:60])


def test_bombs_are_refused_from_their_headers():
    png, size_at = encoded(PHOTO), JPEG.index(b"\xff\xc0") + 5

    def jpeg(side):
        return JPEG[:size_at] + struct.pack(">HH", side, side) + JPEG[size_at + 4 :]

    for data in (png[:16] + struct.pack(">II", 20000, 20000) + png[24:], jpeg(20000) + bytes(1 << 20)):
        with pytest.raises(st.FormatError, match="20000 x 20000 pixels"):
            opened(data)
    with pytest.raises(st.FormatError, match="ends before its last pixel"):
        opened(jpeg(10000))
    progressive = encoded(PHOTO, "jpg", *PROGRESSIVE)
    with pytest.raises(st.FormatError, match="more than 500 scans"):
        opened(progressive[:-2] + progressive[progressive.rindex(b"\xff\xda") : -2] * 500 + b"\xff\xd9")


def test_another_kind_of_file_is_named():
    with pytest.raises(st.FormatError, match="starts with b'<html>"):
        image(b"<html>Not found</html>").decode()


def test_the_size_of_png_and_webp_is_checked_before_decoding(monkeypatch):
    monkeypatch.setattr("stoker.core.pixels.MOST_PIXELS", 6299)
    lossy, with_alpha = (by_pillow(Image.fromarray(picture(0, 70, 90, n)), "WEBP") for n in (3, 4))
    for data in (
        lossy,
        with_alpha,
        *(encoded(PHOTO, form) for form in ("png", "webp", "bmp", "tiff", "ppm")),
    ):
        with pytest.raises(st.FormatError, match="90 x 70 pixels"):
            image(data).decode()


@pytest.mark.parametrize("color", ["rgb", "gray"])
@pytest.mark.parametrize(("side", "scale"), [(80, 1), (40, 2), (20, 4), (10, 8), (3, 8)])
def test_a_draft_is_the_reduced_decoding_of_the_crop(tmp_path, side, scale, color):
    whole = encoded(picture(0, 171, 203), "jpg")
    files = [whole, with_exif(whole, 6), whole.replace(b"JFIF\0\1", b"JFIF\0\7"), whole]
    source = st.read_images(write_map(tmp_path, files), color=color)
    drafts = source.transform(image=[Crop(size=96), Scale(side, side, draft=True)])
    mode = getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{scale}", 0) | (cv2.IMREAD_COLOR_RGB * (color == "rgb"))
    for data, record, plain in zip(files, drafts, source, strict=True):
        reduced = cv2.imdecode(np.frombuffer(data, np.uint8), mode)
        top, left = (int((size - 96) // 2 / scale + 0.5) for size in plain["image"].shape[:2])
        expected = cv2.resize(reduced[top : top + 96 // scale, left : left + 96 // scale], (side, side))
        assert abs(record["image"].squeeze().astype(int) - expected).max() <= (color == "gray") * 3


def test_drafts_do_not_depend_on_their_neighbours_in_a_batch(tmp_path):
    views = st.read_images(write_map(tmp_path, [JPEG]), ten_views=True)
    drafts = views.transform(image=[Crop("ten_views", size=64), Scale(16, 16, draft=True)])
    assert_array_equal(epoch(drafts, 10), [record["image"] for record in drafts])
