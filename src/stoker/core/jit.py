"""The decorators behind every compiled loop. Importing this module loads Numba."""

import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core.compiler_lock import global_compiler_lock

from stoker.core.kernel_cache import KernelCache

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

# A worker forked while another thread loads or compiles a kernel would wait for that thread's locks for ever.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


def kernel(function: F) -> F:
    """Compile `function` at its first call, free of the GIL, and keep the code on disk."""
    compiled = numba.njit(**_OPTIONS)(function)
    if numba.config.DISABLE_JIT or not os.path.exists(function.__code__.co_filename):
        return cast(F, compiled)
    compiled._cache = cache = KernelCache(function)
    load_or_compile = compiled.compile

    def compile_in_turn(signature: Any) -> Any:
        with global_compiler_lock, cache.compiling:
            return load_or_compile(signature)

    compiled.compile = compile_in_turn
    return cast(F, compiled)


def inline(function: F) -> F:
    """Compile a helper into the kernels that call it. Python cannot call it.

    It counts no references, which makes passing arrays to it free. So it cannot allocate or return one.
    """
    options = {"_nrt": False, "forceinline": True, "no_cpython_wrapper": True}
    return cast(F, numba.njit(**_OPTIONS, **options)(function))
