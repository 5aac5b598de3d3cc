"""SCP files. A line is `logical=path[first,last]`, where `logical=` and the range of frames are optional."""

import os
from dataclasses import dataclass

import numpy as np

from stoker.core import memory
from stoker.core.arrays import Ints, offsets_of
from stoker.core.errors import FormatError
from stoker.core.strings import Strings, encode
from stoker.io.files import Files
from stoker.io.lines import line_number, split_lines

WHOLE = -1  # In place of a first frame: the line has no range.


@dataclass(frozen=True, eq=False)
class Script:
    """Records, as frames `firsts[i]` to `lasts[i]` of `paths[i]`."""

    names: Strings
    paths: Strings
    firsts: Ints
    lasts: Ints

    @classmethod
    def of_files(cls, paths: list[str]) -> "Script":
        """Return whole files, named by their paths from the folder that holds them all."""
        start = os.path.commonprefix(paths)  # noqa: RUF071 - cut back to a folder, but not normalized
        folder = len(encode(start[: start.rfind("/") + 1]))
        strings, whole = Strings.of(paths), np.full(len(paths), WHOLE)
        return cls(Strings(strings.data, strings.starts + folder, strings.ends), strings, whole, whole)

    @classmethod
    def concat(cls, parts: "list[Script]") -> "Script":
        if len(parts) == 1:
            return parts[0]
        return cls(
            Strings.concat([part.names for part in parts]),
            Strings.concat([part.paths for part in parts]),
            np.concatenate([part.firsts for part in parts]),
            np.concatenate([part.lasts for part in parts]),
        )

    def take(self, records: Ints) -> "Script":
        return Script(
            self.names.take(records), self.paths.take(records), self.firsts[records], self.lasts[records]
        )


def read_script(lists: Files, file: int, prefix: str | None) -> Script:
    """Return one SCP's records. `prefix` goes before each path; without it, `...` is the SCP's folder."""
    from stoker.formats.htk._kernels import split_script

    name, text = lists.paths[file], lists.read_range(file)
    lines = split_lines(text, name)
    fields = np.empty((7, len(lines)), np.int64)
    if (bad := split_script(text, lines.starts, lines.ends, fields)) >= 0:
        raise FormatError(
            f"expected logical=path[first,last], with frames from 0, but found {lines[bad][:200]!r}.",
            file=name,
            line=line_number(text, lines.starts[bad]),
        )
    name_starts, name_ends, starts, ends, firsts, lasts, dotted = fields
    if prefix:
        paths = _prefixed(os.path.join(prefix, ""), np.ones_like(dotted), Strings(text, starts, ends))
    else:
        paths = _prefixed(os.path.dirname(name) or ".", dotted, Strings(text, starts + 3 * dotted, ends))
    return Script(Strings(text, name_starts, name_ends), paths, firsts, lasts)


def _prefixed(prefix: str, which: Ints, paths: Strings) -> Strings:
    """Return `paths`, with `prefix` before those for which `which` is 1."""
    if not which.any():
        return paths
    head = encode(prefix)
    heads, tails = which * len(head), paths.ends - paths.starts
    at = offsets_of(heads + tails)
    data = np.empty(at[-1], np.uint8)
    memory.copy_from(np.full_like(heads, head.ctypes.data), heads, data, at)
    memory.copy_from(paths.starts + paths.data.ctypes.data, tails, data, at[:-1] + heads)
    return Strings.packed(data, at)
