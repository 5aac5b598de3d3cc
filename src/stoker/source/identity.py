"""Looking through columns and users' code: for a digest that is the same in every process, or for files."""

import hashlib
import os
import random
import re
import sys
import sysconfig
import types
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from stoker.core.arrays import Array, as_bytes
from stoker.source.traits import Traits

_ATOMS = (type(None), bool, int, float, complex, str, np.generic, np.dtype)
_MOST_BYTES = 1 << 30  # A larger array may be a whole corpus, mapped from disk.
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Digester:
    """Digests objects by what `pickle` would store, but blind to which of them are one and the same.

    A user's functions count with their code, closures and the globals that they name. Those of installed
    packages count by name, and what cannot be pickled by its type.
    """

    def __init__(self) -> None:
        self.has_users_code = False
        self.generators: list[Any] = []  # Of random numbers, in the order met.
        self._known: dict[int, tuple[object, bytes]] = {}

    def of(self, value: Any) -> bytes:
        if isinstance(value, _ATOMS):
            return _digest([repr(value).encode(errors="replace")])
        if id(value) not in self._known:
            self._known[id(value)] = value, b"itself"
            self._known[id(value)] = value, _digest(self._contents(value))
        return self._known[id(value)][1]

    def _contents(self, value: Any) -> Iterable[bytes | memoryview]:
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [self.of((value.dtype, value.shape)), as_bytes(_sample(value)).data]
        if isinstance(value, bytes):
            return [value]
        if isinstance(value, tuple) or type(value) is list:  # A cached index has lists for its tuples.
            return map(self.of, value)
        if type(value) is dict:
            return map(self.of, list(value.items()))
        if type(value) in (set, frozenset):
            return sorted(map(self.of, value))
        return [self.of(self._described(value))]

    def _described(self, value: Any) -> Any:
        """Return plain containers of what makes up any other object."""
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, type | types.FunctionType):
            return value.__module__, value.__qualname__, self._definition(value)
        if isinstance(value, types.MethodType):
            return value.__func__, value.__self__
        if isinstance(value, _generator_types()):
            self.generators.append(value)
            return type(value)
        try:
            if isinstance(value, types.CellType):
                return [value.cell_contents]
            reduced = value.__reduce_ex__(4)
            if isinstance(reduced, str):
                return reduced
            return *reduced[:3], *(list(items or ()) for items in reduced[3:5])
        except Exception:
            return type(value)

    def _definition(self, value: type | types.FunctionType) -> Any:
        closure = None if isinstance(value, type) else value.__closure__
        module = value.__module__ or ""
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        if module.partition(".")[0] in ("stoker", *sys.stdlib_module_names) or file.startswith(_INSTALLED):
            return closure
        self.has_users_code = True
        if isinstance(value, type):
            return value.__bases__, {
                name: item for name, item in vars(value).items() if name[:2] != "__" or callable(item)
            }
        named = _globals_named(value.__code__, value.__globals__)
        return value.__code__, closure, value.__defaults__, value.__kwdefaults__, named


class _FileFinder(Digester):
    """Notes what the sources that it meets read, and the files that any other string names."""

    def __init__(self) -> None:
        super().__init__()
        self.paths: list[str] = []

    def of(self, value: Any) -> bytes:
        if isinstance(value, Traits):  # Its code is met on the way.
            self.paths += value.paths()
        elif isinstance(value, str | os.PathLike):
            self.paths += files_named(os.fsdecode(value))
        elif not isinstance(value, np.ndarray):
            return super().of(value)
        elif isinstance(value, np.memmap) and value.filename:
            self.paths.append(os.fspath(value.filename))
        return b""


def files_named(text: str) -> list[str]:
    """Return the files that a path, a Kaldi specifier or a shell command names."""
    words = dict.fromkeys([text, *re.split(r"""[\s:,;|<>="']+""", text)])
    return [os.path.abspath(word) for word in words if os.path.isfile(word)]


def files_in(code: object) -> list[str]:
    """Return the files that users' functions and sources refer to."""
    finder = _FileFinder()
    with suppress(RecursionError):
        finder.of(code)
    return finder.paths


def snapshot(value: object) -> object:
    """Return `value`, or for a generator what it refers to now. It forgets that when it ends."""
    if not (isinstance(value, types.GeneratorType) and (frame := value.gi_frame)):
        return value
    return [*map(snapshot, frame.f_locals.values())], _globals_named(frame.f_code, frame.f_globals)


def _sample(array: Array) -> Array:
    if array.nbytes <= _MOST_BYTES:
        return np.ascontiguousarray(array)
    return np.concatenate([array.flat[at : at + 1024] for at in range(0, array.size, array.size // 1024)])


def _globals_named(code: types.CodeType, known: Mapping[str, Any]) -> dict[str, Any]:
    return {name: known[name] for name in _names(code) if name in known}


def _names(code: types.CodeType) -> list[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for names in inner for name in names)]


def _generator_types() -> tuple[type, ...]:
    own = np.random.Generator, np.random.RandomState, random.Random
    return (*own, sys.modules["torch"].Generator) if "torch" in sys.modules else own


def _digest(pieces: Iterable[bytes | memoryview]) -> bytes:
    result = hashlib.sha256()
    for each in pieces:
        result.update(each)
    return result.digest()
