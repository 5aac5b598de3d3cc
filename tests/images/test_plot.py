import cv2
import numpy as np

import stoker as st
from stoker.cli.plotting import plot_images
from stoker.transforms import Normalize, Transpose


def test_the_grid_undoes_transpose_and_stretches_floats(tmp_path):
    images = np.zeros((2, 8, 9, 3), np.uint8)
    images[0, :, :, 0] = images[1, :, :, 2] = 200
    source = st.from_arrays(image=images, label=np.array([4, 5]), ids=[r"$\red$", "blue\udcff"])
    plot_images(source.transform(image=[Normalize(100, 50), Transpose()]), "image", tmp_path / "a.png")
    drawn = cv2.imread(str(tmp_path / "a.png"), cv2.IMREAD_COLOR_RGB)
    for half, color in zip(np.split(drawn, 2, axis=1), [(255, 0, 0), (0, 0, 255)], strict=True):
        assert (half == color).all(axis=2).mean() > 0.3
