"""The paths in lists: where relative ones start, and the ids that they give."""

import os
import re
from collections.abc import Sequence

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.strings import Strings
from stoker.core.urls import is_url, public_name
from stoker.io.files import Files

_SAMPLED_PATHS = 16
_OFFSET = re.compile(r":\d+$")  # In one of Kaldi's archives.


class Locator:
    """Makes the relative paths of one list start in the folder where most of a sample lie.

    `folders` are the choices, the preferred one first.
    """

    def __init__(self, folders: Sequence[str]) -> None:
        self.folders = list(dict.fromkeys(os.path.join(folder, "") for folder in folders))

    def __call__(self, paths: list[str]) -> list[str]:
        if "~" in "".join(paths):
            paths = [*map(os.path.expanduser, paths)]
        if len(self.folders) > 1 and (relative := [path for path in paths if _is_relative(path)]):
            sample = relative[:: -(-len(relative) // _SAMPLED_PATHS)]
            tried = [folder + _OFFSET.sub("", path) for folder in self.folders for path in sample]
            found = (Files.open(tried).sizes >= 0).reshape(len(self.folders), -1).sum(axis=1)
            self.folders = [self.folders[found.argmax()]]
        if len(self.folders) > 1 or not (folder := self.folders[0]):
            return paths
        return [folder + path if _is_relative(path) else path for path in paths]


def _is_relative(path: str) -> bool:
    return path[:1] != "/" and "://" not in path and path[-1:] != "|"


def folder_of(path: str) -> str:
    return os.path.dirname(path.partition("?")[0] if is_url(path) else path)


def stems_of(paths: Strings) -> Strings:
    from stoker.corpora._kernels import find_stems

    starts, ends = np.empty((2, len(paths)), np.int64)
    find_stems(paths.data, paths.starts, paths.ends, starts, ends)
    return Strings(paths.data, starts, ends)


def ids_of(paths: Strings) -> Strings:
    """Return the shortest kind of name that tells distinct files apart: stems, paths without endings, or paths."""
    if (paths.data == ord(":")).any():
        paths = Strings.of(map(public_name, paths))
    stems = stems_of(paths)
    if not len(stems.repeats()):
        return stems
    shared = os.path.commonprefix([min(paths), max(paths)]).rpartition("/")  # noqa: RUF071 - URLs are no paths
    starts = paths.starts + len(os.fsencode(shared[0] + shared[1]))
    names = Strings(paths.data, starts, stems.ends)
    return distinct(Strings(paths.data, starts, paths.ends)) if len(names.repeats()) else names


def replaced(strings: Strings, positions: Ints, others: Strings) -> Strings:
    """Return `strings` with `others` at these positions."""
    if len(positions) in (0, len(strings)):
        return others if len(positions) else strings
    order = np.arange(len(strings))
    order[positions] = len(strings) + np.arange(len(positions))
    return Strings.concat([strings, others]).take(order)


def distinct(ids: Strings) -> Strings:
    """Return the ids, with `-2` after the second of a kind, `-3` after the third, and so on."""
    while len(repeats := ids.repeats()):
        firsts = ids.find(ids.take(repeats))
        order = np.argsort(firsts, kind="stable")
        turns = np.empty_like(repeats)
        turns[order] = np.arange(len(order)) - np.searchsorted(firsts[order], firsts[order])
        ids = replaced(ids, repeats, ids.take(repeats).numbered("-", turns + 2))
    return ids


def segment_ids(names: Strings, recording: Ints, marks: Array) -> Strings:
    """Return the name of each record's recording and, if records share that, its mark: where it starts."""
    shared = np.flatnonzero((np.bincount(recording) > 1)[recording])
    names = names.take(recording)
    if len(shared) == len(names):
        return distinct(names.numbered("-", marks))
    return distinct(replaced(names, shared, names.take(shared).numbered("-", marks[shared])))
