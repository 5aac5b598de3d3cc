"""Compiling kernels ahead of their first call, for an image or before many processes start.

Annotations do not tell an array's dimensions, so `signatures.json` lists the types that each kernel is called
with. `python -m tests.core.signatures` writes it from the kernels that the tests have compiled.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numba
import numpy as np
from numba import types

from stoker.core.errors import StokerError
from stoker.core.kernel_cache import folders
from stoker.core.progress import progress

SIGNATURES = Path(__file__).with_name("signatures.json")


def parse_type(text: str) -> Any:
    """Return the Numba type of a number, of a flat (named) tuple, or of an array with its dimensions and layout.

    >>> print(parse_type("const float32[2C]"), parse_type("(int64|{a:int64}[1C])").count)
    readonly array(float32, 2d, C) 2
    """
    if text.endswith(")"):
        name, _, members = text[:-1].partition("(")
        kinds = [parse_type(member) for member in members.split("|")]
        return types.BaseTuple.from_types(kinds, resolve_name(name) if name else None)
    if array := re.fullmatch(r"(const )?(.*)\[(\d)([CFA])\]", text):
        return types.Array(parse_type(array[2]), int(array[3]), array[4], readonly=bool(array[1]))
    fields = re.findall(r"(\w+):(\w+)", text)
    return numba.from_dtype(np.dtype(fields, align=True) if fields else np.dtype(text))


def compile_kernels(packages: Sequence[str] = ("stoker",)) -> int:
    """Put every kernel of these packages in the kernel cache, and return their number."""
    prefixes = tuple(f"{package}." for package in packages)
    listed = {
        name: rows for name, rows in json.loads(SIGNATURES.read_text()).items() if name.startswith(prefixes)
    }
    if numba.config.DISABLE_JIT:
        return 0
    with progress("Compiling kernels", len(listed)) as advance:
        for name, rows in listed.items():
            kernel = resolve_name(name)
            places = folders(Path(kernel.py_func.__code__.co_filename))
            for row in rows:
                signature = tuple(map(parse_type, row.split(", ")))
                kernel.compile(signature)
                file = kernel._cache.file_name(signature, kernel.targetctx.codegen())
                if not any((folder / file).exists() for folder in places):
                    raise StokerError(
                        f"cannot keep {name} in {places[0]}. Set NUMBA_CACHE_DIR to a writable folder."
                    )
            advance(1)
    return len(listed)
