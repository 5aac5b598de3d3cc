"""Large, detailed JPEGs give the pixels that CNTK gives."""

import subprocess

import numpy as np

import stoker as st
from stoker.transforms import Crop, Normalize, Scale, Transpose
from tests.images.making import encoded, epoch, picture, write_map, write_mean

SCRIPT = """
import numpy as np
from cntk.io import *
from cntk.io.transforms import crop, mean, scale

chains = [[crop(side_ratio=0.875), scale(64, 64, 3, name), mean("mean.xml")] for name in %r]
chains += [[crop(area_ratio=0.3), scale(64, 64, 3, scale_mode="crop")], [scale(64, 64, 3, scale_mode="pad")]]
results = []
for chain in chains:
    streams = StreamDefs(image=StreamDef("image", transforms=chain), label=StreamDef("label", 3))
    source = MinibatchSource(ImageDeserializer("./map.txt", streams), randomize=False)
    results.append(source.next_minibatch(3)[source.streams.image].asarray()[:, 0])
np.save("cntk.npy", results)
"""


def test_pixels(tmp_path, cntk_python):
    names = ["nearest", "linear", "cubic", "lanczos"]
    shapes = [(375, 500), (901, 613), (50, 40, 1)]
    path = write_map(tmp_path, [encoded(picture(0, *shape, noise=25), "jpg") for shape in shapes])
    mean = Normalize(write_mean(tmp_path / "mean.xml", picture(1, 64, 64)), bgr=True)
    subprocess.run([cntk_python, "-c", SCRIPT % names], cwd=tmp_path, check=True)
    chains = [[Crop(side_ratio=0.875), Scale(64, 64, interpolation=name), mean] for name in names]
    chains += [[Crop(area_ratio=0.3), Scale(64, 64, mode="crop")], [Scale(64, 64, mode="pad")]]
    for chain, expected in zip(chains, np.load(tmp_path / "cntk.npy"), strict=True):
        errors = abs(
            epoch(st.read_images(path, color="bgr").transform(image=[*chain, Transpose()])) - expected
        )
        assert errors.max() <= 3 and errors.mean() <= 0.5, chain
