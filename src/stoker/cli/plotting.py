"""The pictures of `stoker inspect --plot`."""

import itertools
import math
import os
import textwrap
from typing import Any

import numpy as np

from stoker.core.arrays import Array
from stoker.core.errors import StokerError
from stoker.core.extras import needs_extra
from stoker.core.seeds import EpochSeed
from stoker.core.sparse import is_sparse
from stoker.formats.writing import is_audio
from stoker.io.files import PathLike
from stoker.io.output import open_output
from stoker.source.base import Source, tables_of
from stoker.source.table import Table

_MOST_IMAGES = 24
_MOST_POINTS = 4000
_COLUMNS = 6
_LONGEST_TITLE = 22


def plot_images(source: Source, stream: str, file: PathLike) -> None:
    """Draw a grid of images from all over `source`, after its transforms."""
    table = next(tables_of(source, EpochSeed()), None)
    if table is None or not len(table):
        raise StokerError("the source has no records, so there is nothing to draw")
    records = np.linspace(0, len(table) - 1, min(len(table), _MOST_IMAGES)).round().astype(int).tolist()
    images = _displayable([table.value(stream, record) for record in records])
    columns = min(len(images), _COLUMNS)
    rows = math.ceil(len(images) / columns)
    figure = _figure(max(2 * columns, 5), 2.2 * rows + 0.4)
    described = table.columns[stream].stream
    scaled = "" if described.dtype == np.uint8 else ", scaled to the range of the screen"
    figure.suptitle(f"{stream}: {described}{scaled}", fontsize=10, parse_math=False)
    label = table.columns.get("label")
    for cell, record, image in zip(itertools.count(1), records, images):
        key = ascii(table.ids[record])[1:-1] if not table.ids[record].isprintable() else table.ids[record]
        title = key if len(key) <= _LONGEST_TITLE else "…" + key[1 - _LONGEST_TITLE :]
        if label and label.stream.kind == "integer" and label.stream.shape == () and not label.stream.timed:
            title += f"\nlabel {table.value('label', record)}"
        axes = figure.add_subplot(rows, columns, cell)
        axes.imshow(image[:, :, ::-1] if described.bgr else image, cmap="gray", vmin=0, vmax=255)
        axes.set_title(title, fontsize=8, parse_math=False)
        axes.set(xticks=[], yticks=[])
    _save(figure, file)


def plot_record(source: Source, key: str | None, file: PathLike) -> None:
    """Draw each stream with a time axis of one record, by default the first, after the source's transforms."""
    table, record = _find(source, key)
    timed = [name for name, stream in table.streams.items() if stream.timed and stream.shape is not None]
    if not timed:
        raise ValueError("--plot draws egs, images and streams with a time axis, but the source has none")
    figure = _figure(10, 2.4 * len(timed) + 0.6)
    texts = [table.value(name, record) for name, stream in table.streams.items() if stream.kind == "text"]
    title = textwrap.shorten(" | ".join([table.ids[record], *texts]), 110)
    figure.suptitle(title if title.isprintable() else ascii(title), fontsize=10, parse_math=False)
    for cell, name in enumerate(timed, 1):
        column, axes = table.columns[name], figure.add_subplot(len(timed), 1, cell)
        rates = None if column.stream.rate else column.rates()
        rate = column.stream.rate if rates is None else float(rates[record])
        _draw(axes, table.value(name, record), rate or 1, is_wave=is_audio(column))
        axes.set_title(f"{name}: {column.stream}", fontsize=9, parse_math=False)
        axes.set_xlabel("seconds" if rate else "frames")
    _save(figure, file)


def _find(source: Source, key: str | None) -> tuple[Table, int]:
    for table in filter(len, tables_of(source, EpochSeed())):
        good = (record for record in range(len(table)) if record not in table.faults)
        if (record := next(good, 0) if key is None else table.ids.position(key)) >= 0:
            return table, record
    raise StokerError("the source has no such record, so there is nothing to draw")


def _draw(axes: Any, value: Any, rate: float, *, is_wave: bool) -> None:
    """Draw a waveform or labels as lines, sparse frames as dots, and features as a picture."""
    end = max(value.shape[0], 1) / rate
    if is_sparse(value):
        entries = value.tocoo()
        axes.scatter(entries.row / rate, entries.col, c=entries.data, s=4)
    elif not len(value):
        axes.text(0.5, 0.5, "no frames", ha="center", transform=axes.transAxes)
    elif is_wave:  # Each point stands for the extremes of its samples.
        starts = np.arange(0, len(value), len(value) // _MOST_POINTS + 1)
        for channel in value.reshape(len(value), -1).T:
            low, high = np.minimum.reduceat(channel, starts), np.maximum.reduceat(channel, starts)
            axes.plot(starts.repeat(2) / rate, np.stack([low, high], axis=1).reshape(-1), linewidth=0.5)
    elif value.ndim == 1:
        axes.step(np.arange(len(value) + 1) / rate, np.append(value, value[-1]), where="post")
    else:
        rows = value.reshape(len(value), -1).T
        shown = axes.imshow(rows, origin="lower", aspect="auto", extent=(0, end, -0.5, len(rows) - 0.5))
        axes.figure.colorbar(shown, cax=axes.inset_axes((1.01, 0, 0.015, 1)))
    axes.set_xlim(0, end)


def _figure(width: float, height: float) -> Any:
    with needs_extra("plot"):
        from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def _save(figure: Any, file: PathLike) -> None:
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
