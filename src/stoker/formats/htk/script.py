"""SCP files. A line is `logical=path[first,last]`, where `logical=` and the range of frames are optional."""

import os
from typing import Literal, NamedTuple

import numpy as np

from stoker.core.arrays import Ints
from stoker.core.errors import FormatError
from stoker.core.strings import Strings
from stoker.core.urls import public_name
from stoker.io.files import Files
from stoker.io.lines import line_number, split_lines

Keys = Literal["path", "name"]

WHOLE = -1  # In place of a first frame: the line has no range.


class ScpLines(NamedTuple):
    """Records, as frames `firsts[i]` to `lasts[i]` of `paths[i]`."""

    names: Strings
    paths: Strings
    firsts: Ints
    lasts: Ints

    @classmethod
    def of_files(cls, paths: list[str]) -> "ScpLines":
        """Return whole files, named by their paths from the folder that holds them all."""
        names = [public_name(path) for path in paths]
        start = os.path.commonprefix(names)  # noqa: RUF071 - cut back to a folder, but not normalized
        folder, whole = start.rfind("/") + 1, np.full(len(paths), WHOLE)
        return cls(Strings.of(name[folder:] for name in names), Strings.of(paths), whole, whole)

    @classmethod
    def concat(cls, lists: "list[ScpLines]") -> "ScpLines":
        if len(lists) == 1:
            return lists[0]
        names, paths, firsts, lasts = zip(*lists, strict=True)
        return cls(Strings.concat(names), Strings.concat(paths), np.hstack(firsts), np.hstack(lasts))


def keys_of(names: Strings, keys: Keys) -> Strings:
    """Return the names without their extensions and a leading `*/` or `.../`, or any folders for "name".

    >>> keys_of(Strings.of(["*/a.b/u1.lab", "a.b/u2"]), "path")
    ['a.b/u1', 'a.b/u2']
    """
    from stoker.formats.htk._kernels import trim_names

    starts, ends = names.starts.copy(), names.ends.copy()
    trim_names(names.data, starts, ends, keys == "name")
    return Strings(names.data, starts, ends)


def read_scp(lists: Files, file: int, prefix: str | None) -> ScpLines:
    """Return one SCP's records. `prefix` goes before each path; without it, `...` is the SCP's folder."""
    from stoker.formats.htk._kernels import split_script

    name, text = lists.paths[file], lists.read_range(file)
    lines = split_lines(text, name)
    fields = np.empty((6, len(lines)), np.int64)
    if (bad := split_script(text, lines.starts, lines.ends, fields)) >= 0:
        raise FormatError(
            f"expected logical=path[first,last], with frames from 0, but found {lines[bad][:200]!r}.",
            file=name,
            line=line_number(text, lines.starts[bad]),
        )
    names, paths, content = Strings(text, *fields[:2]), Strings(text, *fields[2:4]), text.tobytes()
    if b"://" in content:  # A URL may serve as its own name.
        names = Strings.of(map(public_name, names))
    if prefix or b"..." in content:
        (distinct, which), folder = paths.unique(), os.path.dirname(name) or "."
        if prefix:
            paths = Strings.of(f"{prefix.removesuffix('/')}/{path}" for path in distinct).take(which)
        else:
            paths = Strings.of(folder + p[3:] if p.startswith("...") else p for p in distinct).take(which)
    return ScpLines(names, paths, *fields[4:])
