"""Images: the usual training recipe beside Grain, and CNTK's pipeline beside CNTK."""

from functools import partial

import cv2
import numpy as np

from benchmarks.harness import CNTK_PYTHON, PEER_PYTHON, Call, Job, once

CLASSES = 100
MAPS = "map.txt", "tiny.txt"
# A name, and then the count, height and width of its images.
CORPORA = {
    "photos": (2000, 375, 500),
    "large": (256, 1500, 2000),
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


def make_corpus(count, height, width, folder):
    """Write images, which are windows of a few larger scenes, and map files of all and of the first eight."""
    rng = np.random.default_rng(0)
    scenes = [scene(rng, height + 200, width + 200) for _ in range(24 if height < 1000 else 4)]
    options = [cv2.IMWRITE_JPEG_QUALITY, 94]
    for i in range(count):
        top, left = rng.integers(0, 200, 2)
        window = scenes[i % len(scenes)][top : top + height, left : left + width]
        cv2.imwrite(str(folder / f"{i}.jpg"), window, options)
    lines = [f"{folder}/{i}.jpg\t{i % CLASSES}\n" for i in range(count)]
    (folder / "map.txt").write_text("".join(lines))
    (folder / "tiny.txt").write_text("".join(lines[:8]))


def make_mean(folder):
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

    def recipe(name, title, corpus, target=None, function="with_stoker", **options):
        arguments = [{"path": work / corpus / file} for file in MAPS]
        peers = {"Grain": Call("images.py", "with_grain", *arguments, PEER_PYTHON)}
        ours = Call("images.py", function, *({**given, **options} for given in arguments))
        return Job(name, title, ours, peers, target, partial(make, corpus))

    photos, large = "2,000 JPEGs of 500 x 375", "256 JPEGs of 2,000 x 1,500"
    yield recipe("recipe", f"{photos} to random crops of 224", "photos", 1.7)
    yield recipe("cached", f"{photos} to crops, second epoch with `cache`", "photos", 6, "with_cache")
    yield recipe("large", f"{large} to crops, with `Scale(draft=True)`", "large", draft=True)

    def prepare():
        make("photos")
        once(work / "cntk", make_mean)

    def sweep(python, package):
        options = {"package": package, "mean": work / "cntk/mean.xml", "classes": CLASSES}
        return Call(
            "images_cntk.py", "sweep", *({"path": work / "photos" / file, **options} for file in MAPS), python
        )

    title, peers = f"{photos} through `stoker.cntk`", {"CNTK": sweep(CNTK_PYTHON, "cntk.io")}
    yield Job("cntk", title, sweep(Call.python, "stoker.cntk"), peers, 2, prepare)
