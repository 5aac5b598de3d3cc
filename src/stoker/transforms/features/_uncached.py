"""Writing past the processor's caches.

An ordinary store first reads its line from memory. For batches that no cache holds, splicing frames runs at
19 GB/s through `memmove`, and at 65 GB/s with these stores. A kernel that uses them must end with `fence()`.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from stoker.core import _libc
from stoker.core.jit import inline

UNCACHED_BYTES = 1 << 22  # Smaller outputs are better left in the caches.

_LINE = 64


def _store_line_code(typing: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line = ir.VectorType(ir.IntType(64), _LINE // 8)
        to, start = (builder.inttoptr(address, line.as_pointer()) for address in arguments)
        store = builder.store(builder.load(start, align=1), to, align=_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), generate


def _fence_code(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.void(), generate


_store_line, fence = intrinsic(_store_line_code), intrinsic(_fence_code)


@inline
def copy_uncached(target: int, source: int, size: int) -> None:
    """Do what `memmove` does."""
    head = -target % _LINE
    if size < 8 * _LINE or abs(target - source) < size:
        _libc.memmove(target, source, size)
        return
    tail = size - (size - head) % _LINE
    _libc.memmove(target, source, head)
    for at in range(head, tail, _LINE):
        _store_line(target + at, source + at)
    _libc.memmove(target + tail, source + tail, size - tail)
