"""The decorators behind every compiled loop. Importing this module loads Numba."""

import fcntl
import functools
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

# A worker forked while another thread loads or compiles a kernel would wait for that thread's locks for ever.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


@functools.cache
def _shared_code() -> int:
    """Return a checksum of the helpers in `core`, which kernels in other files inline."""
    helpers = (path for path in sorted(Path(__file__).parent.glob("_*.py")) if "kernels" not in path.name)
    return zlib.crc32(b"".join(path.read_bytes() for path in helpers))


class _KernelCache(FunctionCache):  # type: ignore[misc]
    """Numba's disk cache, made safe for processes that start together, and quicker to load from."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return *super()._index_key(signature, codegen), _shared_code(), bool(numba.config.BOUNDSCHECK)

    @contextmanager
    def _locked(self, mode: int) -> Iterator[None]:
        # Numba writes its index before the code that it names, and numbers code files without a lock.
        with ExitStack() as stack:
            with suppress(OSError):  # Some network file systems have no locks.
                folder = os.open(self.cache_path, os.O_RDONLY)
                stack.callback(os.close, folder)
                fcntl.flock(folder, mode)
            yield

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own method first imports its whole compiler, which finished code has no use for.
        rtsys.initialize(context)
        with self._locked(fcntl.LOCK_SH):
            return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with self._locked(fcntl.LOCK_EX), suppress(OSError):  # A full disk only costs a compilation.
            self._save_overload(signature, compiled)


def kernel(function: F) -> F:
    """Compile `function` at its first call, free of the GIL, and keep the code on disk."""
    compiled = numba.njit(**_OPTIONS)(function)
    if not numba.config.DISABLE_JIT:
        with suppress(RuntimeError):  # No folder is writable: compile in each process.
            compiled._cache = _KernelCache(function)
    return cast(F, compiled)


def inline(function: F) -> F:
    """Compile a helper into the kernels that call it. Python cannot call it.

    It counts no references, which makes passing arrays to it free. So it cannot allocate or return one.
    """
    options = {"_nrt": False, "forceinline": True, "no_cpython_wrapper": True}
    return cast(F, numba.njit(**_OPTIONS, **options)(function))
