"""Writes core/signatures.json from the kernel cache. Run the tests first: `python -m tests.core.signatures`."""

import importlib
import json
from pathlib import Path

from numba import types

import stoker
from stoker.core.compiling import SIGNATURES
from stoker.core.kernel_cache import KernelCache, folders, read_entry


def kernels():
    """Return every kernel of the package by its full name."""
    root, found = Path(stoker.__file__).parents[1], {}
    for path in sorted((root / "stoker").rglob("*.py")):
        if "core.jit import" in path.read_text():
            module = importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))
            caches = ((getattr(value, "_cache", None), value) for value in vars(module).values())
            found |= {cache.name: value for cache, value in caches if isinstance(cache, KernelCache)}
    # A private kernel is called only by other kernels, and is compiled with them.
    return {name: kernel for name, kernel in sorted(found.items()) if not kernel.__name__.startswith("_")}


def spell(kind):
    if isinstance(kind, types.Array):
        return f"{'' if kind.mutable else 'const '}{spell(kind.dtype)}[{kind.ndim}{kind.layout}]"
    if isinstance(kind, types.Record):
        return "{" + " ".join(f"{name}:{field.type}" for name, field in kind.fields.items()) + "}"
    if isinstance(kind, types.BaseTuple):
        named = getattr(kind, "instance_class", None)
        return f"{f'{named.__module__}.{named.__name__}' if named else ''}({'|'.join(map(spell, kind))})"
    return str(types.unliteral(kind))


def compiled_rows(kernel):
    """Return the signatures for which today's code of a kernel is in the cache."""
    pattern = f"{kernel._cache.name}.{kernel._cache.version}.*.kernel"
    paths = [
        path for folder in folders(Path(kernel.py_func.__code__.co_filename)) for path in folder.glob(pattern)
    ]
    return sorted({", ".join(map(spell, entry[0])) for entry in map(read_entry, paths) if entry})


if __name__ == "__main__":
    old = json.loads(SIGNATURES.read_text())
    table = {name: compiled_rows(kernel) or old.get(name, []) for name, kernel in kernels().items()}
    SIGNATURES.write_text(json.dumps({name: rows for name, rows in table.items() if rows}, indent=1) + "\n")
    print("No test has called:", [name for name, rows in table.items() if not rows])
