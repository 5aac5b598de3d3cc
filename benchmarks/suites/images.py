"""Images: the usual training recipe beside Grain, and CNTK's pipeline beside CNTK."""

import base64
from functools import partial

import cv2
import numpy as np

from benchmarks.harness import CNTK_PYTHON, PEER_PYTHON, Call, Job, once

CLASSES = 100
# A name, and then the count, height, width and extension of its images.
CORPORA = {
    "photos": (2000, 375, 500, "jpg"),
    "large": (64, 1500, 2000, "jpg"),
    "small": (10_000, 32, 32, "png"),
}


def scene(rng, height, width):
    """Return pixels with a photograph's statistics: detail at every scale, mostly grey, and edges."""
    pixels = np.full((height, width, 3), 120, np.float32)
    for cell in (96, 32, 12, 4, 2):
        shape = (height // cell + 2, width // cell + 2)
        noise = rng.standard_normal((*shape, 1)) + 0.3 * rng.standard_normal((*shape, 3))
        pixels += cv2.resize(noise.astype(np.float32), (width, height)) * 10 * cell**0.25
    for _ in range(12):
        top, left = rng.integers(0, (height, width))
        pixels[top : top + height // 4, left : left + width // 4] += rng.normal(0, 25, 3)
    pixels += 6 * rng.standard_normal((height, width, 1), np.float32)
    return pixels.clip(0, 255).astype(np.uint8)


def make_corpus(count, height, width, extension, folder):
    """Write images, which are windows of a few larger scenes, and map files of all and of the first eight."""
    rng = np.random.default_rng(0)
    scenes = [scene(rng, height + 200, width + 200) for _ in range(min(count // 16, 24))]
    options = [cv2.IMWRITE_JPEG_QUALITY, 94] if extension == "jpg" else []
    for i in range(count):
        top, left = rng.integers(0, 200, 2)
        window = scenes[i % len(scenes)][top : top + height, left : left + width]
        cv2.imwrite(str(folder / f"{i}.{extension}"), window, options)
    lines = [f"{folder}/{i}.{extension}\t{i % CLASSES}\n" for i in range(count)]
    (folder / "map.txt").write_text("".join(lines))
    (folder / "tiny.txt").write_text("".join(lines[:8]))


def make_cntk_files(photos, folder):
    """Write a map file, a base64 map file and a mean image for the photos."""
    lines = (photos / "map.txt").read_text().splitlines(keepends=True)
    (folder / "map.txt").write_text("".join(lines[:1920]))
    for name, count in (("base64.txt", 1440), ("tiny_base64.txt", 8)):
        with open(folder / name, "wb") as file:
            for i in range(count):
                file.write(b"%d\t%s\n" % (i % CLASSES, base64.b64encode((photos / f"{i}.jpg").read_bytes())))
    mean = np.random.default_rng(0).normal(120, 3, 227 * 227 * 3)
    (folder / "mean.xml").write_text(
        '<?xml version="1.0"?>\n<opencv_storage>\n<Channel>3</Channel><Row>227</Row><Col>227</Col>\n'
        f'<MeanImg type_id="opencv-matrix"><rows>1</rows><cols>{mean.size}</cols><dt>f</dt><data>\n'
        + "".join(f"{value:.8e}" + " \n"[i % 4 == 3] for i, value in enumerate(mean))
        + "\n</data></MeanImg>\n</opencv_storage>\n"
    )


def jobs(work):
    def make(name):
        once(work / name, partial(make_corpus, *CORPORA[name]))

    def recipe(name, title, corpus, target=None, side=224, function="with_stoker", **options):
        arguments = [{"path": work / corpus / file, "side": side} for file in ("map.txt", "tiny.txt")]
        peers = {"Grain": Call("images.py", "with_grain", *arguments, PEER_PYTHON)}
        ours = Call("images.py", function, *({**given, **options} for given in arguments))
        return Job(name, title, ours, peers, target, partial(make, corpus))

    yield recipe(
        "recipe", "2,000 JPEGs of 500 x 375: random crop, scale to 224, flip, normalize", "photos", 1.7
    )
    yield recipe("cached", "the same, in the second epoch with `cache`", "photos", 6, function="with_cache")
    yield recipe("large", "the same for 64 JPEGs of 2,000 x 1,500", "large")
    yield recipe("draft", "the same with `Scale(draft=True)`", "large", draft=True)
    yield recipe("small", "10,000 PNGs of 32 x 32, cropped and scaled back to 32", "small", side=32)

    measured = Call(
        "gil.py", "share", *[{"folder": work / name, "kind": "jpeg"} for name in ("photos", "large")]
    )
    title = "GIL held by one decoding thread (aim: 2.5%): the recipe on JPEGs"
    yield Job("gil", title, measured, prepare=lambda: (make("photos"), make("large")))

    def make_for_cntk():
        make("photos")
        once(work / "cntk", partial(make_cntk_files, work / "photos"))

    for name, title, kind, paths in (
        (
            "cntk",
            "1,920 JPEGs through `stoker.cntk`: crop, scale to 227, mean",
            "ImageDeserializer",
            ("cntk/map.txt", "photos/tiny.txt"),
        ),
        (
            "base64",
            "1,440 of them as base64",
            "Base64ImageDeserializer",
            ("cntk/base64.txt", "cntk/tiny_base64.txt"),
        ),
    ):
        options = {"kind": kind, "mean": work / "cntk/mean.xml", "classes": CLASSES}
        ours, theirs = (
            [{"path": work / path, "package": package, **options} for path in paths]
            for package in ("stoker.cntk", "cntk.io")
        )
        peers = {"CNTK": Call("images_cntk.py", "sweep", *theirs, CNTK_PYTHON)}
        yield Job(name, title, Call("images_cntk.py", "sweep", *ours), peers, 2, make_for_cntk)
