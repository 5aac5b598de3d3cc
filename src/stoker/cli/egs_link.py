"""`stoker egs link`: small scripts that offer stoker's commands under Kaldi's names."""

import os
import shlex
import sys
from pathlib import Path

from stoker.cli.egs_commands import LINKS
from stoker.core.compiling import compile_kernels
from stoker.core.errors import StokerError
from stoker.io.output import Outputs

_HEAD = b"#!/bin/sh\n# Written by `stoker egs link`.\n"


def _is_foreign(path: Path) -> bool:
    if not os.path.lexists(path):
        return False
    if not path.is_file():
        return True
    with path.open("rb") as file:
        return file.read(len(_HEAD)) != _HEAD


def link(folder: Path) -> None:
    """Write a script for each of Kaldi's names into `folder`, replacing only scripts written this way.

    Their kernels are compiled too, or each of a recipe's first jobs would wait for that.
    """
    if foreign := [name for name in LINKS if _is_foreign(folder / name)]:
        raise StokerError(f"{folder} has a {foreign[0]} that is not stoker's; name a directory of its own")
    folder.mkdir(parents=True, exist_ok=True)
    with Outputs() as outputs:
        for name in LINKS:
            command = shlex.join([sys.executable, "-P", "-m", "stoker", "egs", name])
            stream = outputs.open(folder / name)
            stream.write(_HEAD + os.fsencode(f'exec {command} "$@"\n'))
            mode = os.fstat(stream.fileno()).st_mode & 0o777
            os.fchmod(stream.fileno(), mode | (mode & 0o444) >> 2)  # Who may read it may run it.
    compile_kernels(("stoker.core", "stoker.plan._splitting", "stoker.formats.kaldi", "stoker.egs"))
