"""A folder with a subfolder per class."""

import logging
import os
from collections.abc import Iterator

import numpy as np

from stoker.core.errors import FormatError
from stoker.core.faults import Faults
from stoker.core.pixels import IMAGE_EXTENSIONS, MOST_BYTES
from stoker.core.strings import Strings
from stoker.io.files import Files
from stoker.io.index import Index

log = logging.getLogger("stoker")

# The last cannot be decoded. They are listed, so that they give an error and are not lost unseen.
_ENDINGS = IMAGE_EXTENSIONS | {"avif", "heic", "heif", "jp2", "jxl", "tga"}


def _entries(folder: str) -> list[os.DirEntry[str]]:
    """Return what a folder holds, in order of name, without what editors and archivers hide there."""
    try:
        with os.scandir(folder) as entries:
            shown = [entry for entry in entries if entry.name[0] != "." and entry.name != "__MACOSX"]
    except OSError as error:
        raise FormatError(f"cannot be listed: {error.strerror}.", file=folder) from None
    return sorted(shown, key=lambda entry: entry.name)


def images_under(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the paths of images at any depth. Links are followed, except back to a folder `above`."""
    real = os.path.realpath(folder)
    if real in above:
        return
    for entry in _entries(folder):
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from images_under(entry.path, (*above, real))
        elif os.path.splitext(entry.name)[1][1:].lower() in _ENDINGS:
            yield entry.path


def index_folder(folder: str, labelled: bool, classes: int | None) -> Index:
    top = os.path.join(folder, "")
    ids = [path[len(top) :] for path in images_under(top)]
    if not ids:
        raise FormatError(f"holds no image ({', '.join(sorted(IMAGE_EXTENSIONS))}).", file=folder)
    names = [entry.name for entry in _entries(top) if os.path.isdir(entry)]
    labels, loose = np.zeros(len(ids), np.int64), []
    if labelled:
        ids, loose = [key for key in ids if "/" in key], [key for key in ids if "/" not in key]
        if not ids:
            problem = "expected a subfolder of images for each class. For no classes, pass labels=False."
            raise FormatError(problem, file=folder)
        if classes and len(names) > classes:
            raise FormatError(f"has {len(names)} subfolders, but classes={classes}.", file=folder)
        if loose:
            log.warning("%s: left out %d images in no class folder, such as %r", folder, len(loose), loose[0])
        number = {name: i for i, name in enumerate(names)}
        labels = np.array([number[key.partition("/")[0]] for key in ids], np.int64)
    files = Files.open([top + key for key in ids])
    bad = (files.sizes < 0) | (files.sizes > MOST_BYTES)

    def explain(i: int) -> FormatError:
        large = FormatError(f"has more than the limit of {MOST_BYTES:,} bytes.", file=files.paths[i])
        return files.fault(i, 0, 0) if files.sizes[i] < 0 else large

    sizes, faults = np.where(bad, 0, files.sizes), Faults(ids).add(np.flatnonzero(bad), explain).checked()
    arrays = {"labels": labels, "file": np.arange(len(ids)), "offsets": np.zeros_like(sizes), "sizes": sizes}
    return Index(Strings.of(ids), files, arrays, {"classes": len(names), "loose": len(loose)}, faults)
