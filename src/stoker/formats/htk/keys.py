"""How the names in SCP and MLF files become keys."""

from typing import Literal

from stoker.core.strings import Strings

Keys = Literal["path", "name"]


def keys_of(names: Strings, keys: Keys) -> Strings:
    """Return the names without their extensions and a leading `*/` or `.../`, or any folders for "name".

    >>> keys_of(Strings.of(["*/a.b/u1.lab", "a.b/u2"]), "path")
    ['a.b/u1', 'a.b/u2']
    """
    from stoker.formats.htk._kernels import trim_names

    starts, ends = names.starts.copy(), names.ends.copy()
    trim_names(names.data, starts, ends, keys == "name")
    return Strings(names.data, starts, ends)
