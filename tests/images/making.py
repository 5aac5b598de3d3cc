"""Seeded images and the files that hold them."""

import base64
import struct
import zipfile

import cv2
import numpy as np

import stoker as st


def picture(seed, height, width, channels=3, noise=12):
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width]
    waves = np.stack(
        [np.sin(x * a + y * b + c * 20) for a, b, c in rng.uniform(0.05, 0.3, (channels, 3))], -1
    )
    return (128 + 90 * waves + rng.normal(0, noise, waves.shape)).clip(0, 255).astype(np.uint8)


def encoded(pixels, extension="png", *options):
    """Return the file of RGB, RGBA or grey pixels."""
    order = {1: [0], 3: [2, 1, 0], 4: [2, 1, 0, 3]}[pixels.shape[2]]
    return cv2.imencode(f".{extension}", pixels[:, :, order], options)[1].tobytes()


def by_opencv(data):
    return cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)[:, :, ::-1]


def with_exif(jpeg, orientation, order=">"):
    tiff = (b"MM" if order == ">" else b"II") + struct.pack(
        order + "HIHHHIHHI", 42, 8, 1, 274, 3, 1, orientation, 0, 0
    )
    return jpeg[:2] + b"\xff\xe1" + struct.pack(">H", len(tiff) + 8) + b"Exif\0\0" + tiff + jpeg[2:]


def write_map(folder, files, kind="plain"):
    """Store the files in one of `KINDS`, and return their map. File i has label i."""
    folder.mkdir(exist_ok=True)
    if kind == "base64":
        lines = [f"{i}\t{base64.b64encode(data).decode()}\n" for i, data in enumerate(files)]
    elif kind == "plain":
        for i, data in enumerate(files):
            (folder / f"{i}.img").write_bytes(data)
        lines = [f".../{i}.img\t{i}\n" for i in range(len(files))]
    else:
        with zipfile.ZipFile(folder / "a.zip", "w", getattr(zipfile, f"ZIP_{kind.upper()}")) as archive:
            for i, data in enumerate(files):
                archive.writestr(f"in/{i}.img", data)
        lines = [f".../a.zip@/in/{i}.img\t{i}\n" for i in range(len(files))]
    (folder / "map.txt").write_text("".join(lines))
    return folder / "map.txt"


def write_matrices(path, sizes=(), **matrices):
    """Write an XML file with OpenCV's own writer."""
    storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    for name, size in zip(("Row", "Col", "Channel"), sizes, strict=False):
        storage.write(name, size)
    for name, matrix in matrices.items():
        storage.write(name, np.float32(matrix))
    storage.release()
    return path


def write_mean(path, bgr):
    return write_matrices(path, bgr.shape, MeanImg=bgr.reshape(1, -1))


def epoch(source, size=4, **options):
    """Return the images of one epoch, in the source's order."""
    reader = st.Reader(source, st.Sequences(size), **options)
    found = {
        key: image for batch in reader for key, image in zip(batch.ids, batch["image"].data, strict=True)
    }
    return [found[key] for key in source.ids if key in found]


KINDS = ["plain", "stored", "deflated", "base64"]
