"""One shuffled epoch of the usual image recipe, as float32 (batch, 3, 224, 224) with labels."""

import math
import os
import random
import time

import cv2
import numpy as np

BATCH, SIDE = 32, 224
CORES = len(os.sched_getaffinity(0))
MEAN, STD = (124, 116, 104), (58, 57, 57)
AREA, ASPECT = (0.08, 1), (3 / 4, 4 / 3)


def stoker_reader(source, draft=False):
    import stoker as st
    from stoker.transforms import Crop, Flip, Normalize, Scale, Transpose

    crop = Crop("random", area_ratio=AREA, aspect_ratio=ASPECT)
    steps = [crop, Scale(SIDE, SIDE, draft=draft), Flip(), Normalize(mean=MEAN, std=STD), Transpose()]
    return st.Reader(source.transform(image=steps), st.Sequences(BATCH))


def count(batches):
    return {"work": sum(math.prod(images.shape) for images in batches)}


def with_stoker(path, draft=False):
    from stoker import read_images

    return count(batch["image"].data for batch in stoker_reader(read_images(path), draft))


def with_cache(path):
    from stoker import read_images

    reader = stoker_reader(read_images(path).cache())
    count(batch["image"].data for batch in reader)
    start = time.perf_counter()
    return {**count(batch["image"].data for batch in reader), "seconds": time.perf_counter() - start}


class Images:
    """The recipe with OpenCV, for Grain."""

    def __init__(self, path):
        cv2.setNumThreads(0)
        with open(path) as lines:
            self.items = [line.split("\t") for line in lines]
        self.mean, self.factor = np.float32(MEAN)[:, None, None], 1 / np.float32(STD)[:, None, None]

    def __len__(self):
        return len(self.items)

    def __getitem__(self, i):
        path, label = self.items[i]
        image = cv2.imread(path, cv2.IMREAD_COLOR_RGB)
        height, width, _ = image.shape
        for _ in range(10):
            area, aspect = height * width * random.uniform(*AREA), random.uniform(*ASPECT)
            h, w = int(math.sqrt(area / aspect)), int(math.sqrt(area * aspect))
            if h <= height and w <= width:
                top, left = random.randint(0, height - h), random.randint(0, width - w)
                image = image[top : top + h, left : left + w]
                break
        image = cv2.resize(image, (SIDE, SIDE))
        if random.random() < 0.5:
            image = cv2.flip(image, 1)
        image = image.transpose(2, 0, 1).astype(np.float32, order="C")
        image -= self.mean
        image *= self.factor
        return image, int(label)


def with_grain(path):
    import grain

    dataset = grain.MapDataset.source(Images(path)).shuffle(0).batch(BATCH)
    options = grain.ReadOptions(num_threads=CORES, prefetch_buffer_size=2 * CORES)
    return count(images for images, _ in dataset.to_iter_dataset(options))
