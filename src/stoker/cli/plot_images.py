"""The picture of an image stream for `stoker inspect --plot`."""

import itertools
import math
import os

import numpy as np

from stoker.core.arrays import Array
from stoker.core.errors import StokerError
from stoker.core.extras import needs_extra
from stoker.core.seeds import EpochSeed
from stoker.io.files import PathLike
from stoker.io.output import open_output
from stoker.source.base import Source, tables_of

_MOST_IMAGES = 24
_COLUMNS = 6
_LONGEST_TITLE = 22


def plot_images(source: Source, stream: str, file: PathLike, *, bgr: bool = False) -> None:
    """Draw a grid of images from all over `source`, after its transforms. With `bgr`, blue comes first."""
    with needs_extra("plot"):
        from matplotlib.figure import Figure

    table = next(tables_of(source, EpochSeed()), None)
    if table is None or not len(table):
        raise StokerError("the source has no records, so there is nothing to draw")
    records = np.linspace(0, len(table) - 1, min(len(table), _MOST_IMAGES)).round().astype(int).tolist()
    images = _displayable([table.value(stream, record) for record in records])
    columns = min(len(images), _COLUMNS)
    rows = math.ceil(len(images) / columns)
    figure = Figure(figsize=(max(2 * columns, 5), 2.2 * rows + 0.4), layout="constrained")
    described = table.columns[stream].stream
    stretched = "" if described.dtype == np.uint8 else ", stretched to the range of the screen"
    figure.suptitle(f"{stream}: {described}{stretched}", fontsize=10, parse_math=False)
    label = table.columns.get("label")
    for cell, record, image in zip(itertools.count(1), records, images):
        key = ascii(table.ids[record])[1:-1] if not table.ids[record].isprintable() else table.ids[record]
        title = key if len(key) <= _LONGEST_TITLE else "…" + key[1 - _LONGEST_TITLE :]
        if label and label.stream.kind == "integer" and label.stream.shape == () and not label.stream.timed:
            title += f"\nlabel {table.value('label', record)}"
        axes = figure.add_subplot(rows, columns, cell)
        axes.imshow(image[:, :, ::-1] if bgr else image, cmap="gray", vmin=0, vmax=255)
        axes.set_title(title, fontsize=8, parse_math=False)
        axes.set(xticks=[], yticks=[])
    with open_output(file) as output:
        figure.savefig(output, format=os.path.splitext(file)[1][1:] or "png", dpi=100)


def _displayable(values: list[Array]) -> list[Array]:
    """Return uint8 images with 1 or 3 channels last. Other types share one scale, so they stay comparable."""
    images = []
    for value in map(np.atleast_3d, values):
        if value.shape[0] in (1, 3, 4) and value.shape[2] not in (1, 3):
            value = value.transpose(1, 2, 0)
        images.append(value[:, :, : 3 if value.shape[2] >= 3 else 1])
    if images[0].dtype == np.uint8:
        return images
    images = [np.nan_to_num(image.astype(np.float64), posinf=0, neginf=0) for image in images]
    low, high = min(image.min() for image in images), max(image.max() for image in images)
    return [((image - low) * (255 / (high - low or 1))).round().astype(np.uint8) for image in images]
