"""Compiled kernels on disk.

Numba's own cache goes stale when a constant in another file changes, crashes on a damaged file, ignores
folders that it cannot write, and needs a lock to keep its index in step with its code. Here each file holds
one kernel for one signature and processor, is named after all that went into it, and carries a checksum.
So the lock only saves work, and nothing goes wrong where a file system has none.
"""

import functools
import hashlib
import os
import pickle
import re
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numba
import platformdirs
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from stoker.core.locks import taking_turns

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(r"^(?:from|import) stoker([\w.]*)(?: import (\([^)]*\)|.*))?", re.MULTILINE)
_LONGEST_WAIT_SECONDS = 300  # For another process, which may be stopped.
_KEPT_SECONDS = 7 * 24 * 3600  # The code of other versions, which may share the folder.


@functools.cache
def _source(path: Path) -> tuple[bytes, set[Path]]:
    """Return a module's text, and the modules of stoker from which it takes names."""
    text, imported = path.read_bytes(), set()
    for module, names in _IMPORT.findall(text.decode()):
        place = _PACKAGE.joinpath(*module.split("."))
        for name in re.findall(r"(\w+)(?: as \w+)?", names) or ["__init__"]:
            choices = (place / f"{name}.py", place / "__init__.py") if place.is_dir() else ()
            imported.add(next(filter(Path.exists, choices), place.with_suffix(".py")))
    return text, imported - {Path(__file__)}


@functools.cache
def code_version(path: Path) -> str:
    """Return a digest of a module and all that it imports, since kernels freeze the helpers and constants."""
    paths = [path]
    for module in paths:
        paths += sorted(_source(module)[1] - set(paths))
    return hashlib.sha256(b"".join(_source(module)[0] for module in paths)).hexdigest()[:12]


def folders(module: Path) -> list[Path]:
    """Return where the kernels of a module are looked for. New ones go to the first that can be written."""
    chosen = [Path(numba.config.CACHE_DIR, "stoker")] if numba.config.CACHE_DIR else []
    return [*chosen, module.parent / "__pycache__", platformdirs.user_cache_path("stoker") / "kernels"]


def read_entry(path: Path) -> tuple[Any, Any] | None:
    """Return the signature and the code in a file, unless it is missing or damaged."""
    with suppress(OSError):
        data = path.read_bytes()
        if len(data) > 4 and data[:4] == zlib.crc32(data[4:]).to_bytes(4):
            return pickle.loads(data[4:])  # type: ignore[no-any-return]
    return None


class KernelCache(NullCache):  # type: ignore[misc]
    """The cache of one kernel. After a miss, other processes wait for this one until `compiling` is closed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._module = function, Path(function.__code__.co_filename)
        self.name = f"{function.__module__}.{function.__name__}"
        self.version = code_version(self._module)
        self.compiling = ExitStack()
        self._folder: Path | None = None

    def file_name(self, signature: Any, codegen: Any) -> str:
        captured = [cell.cell_contents for cell in self._function.__closure__ or ()]
        compiler = (sys.implementation.cache_tag, sys.abiflags, numba.__version__, codegen.magic_tuple())
        options = (bool(numba.config.BOUNDSCHECK), int(numba.config.OPT))
        variant = (signature, self._function.__code__.co_firstlineno, captured and dumps(captured))
        digest = hashlib.sha256(repr((compiler, options, variant)).encode()).hexdigest()
        return f"{self.name}.{self.version}.{digest[:16]}.kernel"

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)  # `context.refresh()` would import the whole compiler.
        name, places = self.file_name(signature, context.codegen()), folders(self._module)
        entry = next(filter(None, (read_entry(folder / name) for folder in places)), None)
        if entry is None and (folder := self._take_turn(places, name)):
            self._folder, entry = folder, read_entry(folder / name)
        return entry and CompileResult._rebuild(context, *entry[1])

    def _take_turn(self, places: list[Path], name: str) -> Path | None:
        """Wait for any process that compiles this file, and return the first folder that can be written."""
        for folder in places:
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                turn = taking_turns(folder / f"{name}.lock", patience_seconds=_LONGEST_WAIT_SECONDS)
                self.compiling.enter_context(turn)
                return folder
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if self._folder is None or compiled.library.has_dynamic_globals:
            return
        data = dumps((signature, compiled._reduce()))
        # No draft is needed: a file that is cut short or half written fails its checksum.
        with suppress(OSError):  # A full disk only costs a compilation.
            path = self._folder / self.file_name(signature, compiled.codegen)
            path.write_bytes(zlib.crc32(data).to_bytes(4) + data)
            for old in self._folder.glob(f"{self.name}.*.kernel"):
                if self.version not in old.name and time.time() - os.stat(old).st_mtime > _KEPT_SECONDS:
                    old.unlink()
