"""Handing batches to PyTorch and JAX. Converting runs on the filling threads."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.core.arrays import Array
from stoker.core.batch import Batch
from stoker.core.errors import StokerError
from stoker.core.extras import needs_extra
from stoker.core.sparse import is_sparse


class HandOver:
    """Leaves batches as NumPy arrays."""

    def __call__(self, batch: Batch) -> Batch:
        return batch

    def begin(self) -> None:
        """Note the settings of the training loop's thread, before a pass."""

    def deliver(self, batch: Batch) -> Batch:
        """Do what must happen on the training loop's own thread."""
        return batch


def _converter(dense: Callable[[Any], Any], sparse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return dense(value)
        if is_sparse(value):
            value.sum_duplicates()  # Both frameworks expect each row's columns to rise.
            return sparse(value)
        return value

    return convert


def sparse_to_torch(matrix: Any) -> Any:
    """Return a SciPy CSR matrix in canonical form as a `torch.sparse_csr` tensor."""
    import torch

    arrays = (
        torch.from_numpy(matrix.indptr),
        torch.from_numpy(matrix.indices),
        torch.from_numpy(matrix.data),
    )
    return torch.sparse_csr_tensor(*arrays, size=matrix.shape, check_invariants=False)


class _ToTorch(HandOver):
    def __init__(self, device: Any) -> None:
        with needs_extra("torch"):
            import torch

        self.device = None if device is None else torch.device(device)
        self._convert = _converter(torch.from_numpy, sparse_to_torch)
        self._stream: Any = None  # For CUDA. A stream of our own lets copies overlap compute.
        with warnings.catch_warnings():  # PyTorch says once that CSR is in beta. Users did not choose it.
            warnings.simplefilter("ignore", UserWarning)
            torch.zeros(1, 1).to_sparse_csr()
        # Counting devices leaves CUDA unstarted, so that the process can still fork its ranks.
        if self.device is not None and self.device.type == "cuda" and not torch.cuda.device_count():
            raise ValueError(f"device={device!r}, but PyTorch finds no CUDA device")

    def __reduce__(self) -> tuple[Any, ...]:
        return _ToTorch, (self.device,)

    def begin(self) -> None:
        if self.device is None or self.device.type != "cuda":
            return
        import torch

        # The current device belongs to the loop's thread, and launchers often set it after the reader is made.
        index = torch.cuda.current_device() if self.device.index is None else self.device.index
        if self._stream is None or self._stream.device.index != index:  # Each stream keeps its own memory.
            self._stream = torch.cuda.Stream(index)  # type: ignore[no-untyped-call]

    def __call__(self, batch: Batch) -> Batch:
        return batch.map_arrays(self._convert)

    def deliver(self, batch: Batch) -> Batch:
        # Only the loop's thread touches the device: while a CUDA graph is captured, CUDA forbids other threads
        # to allocate, pin or wait.
        if self._stream is None:
            return batch if self.device is None else batch.to(self.device)
        import torch

        stream = torch.cuda.current_stream(self._stream.device)
        with torch.cuda.stream(self._stream):
            batch = batch.pin_memory().to(self._stream.device, non_blocking=True)
        stream.wait_stream(self._stream)

        def lend(value: Any) -> None:
            """Keep the allocator from reusing the memory while the loop's stream still works on it."""
            if isinstance(value, torch.Tensor):
                sparse = value.layout == torch.sparse_csr
                for part in (
                    (value.crow_indices(), value.col_indices(), value.values()) if sparse else (value,)
                ):
                    part.record_stream(stream)

        batch.map_arrays(lend)
        return batch


class _ToJax(HandOver):
    def __init__(self, device: Any) -> None:
        with needs_extra("jax"):
            import jax
        from jax.experimental.sparse import BCSR

        self.device = device

        def put(value: Any) -> Any:
            place = jax.local_devices(backend=device)[0] if isinstance(device, str) else device
            return jax.device_put(value, place)

        def put_whole(array: Array) -> Any:
            narrow = jax.dtypes.canonicalize_dtype(array.dtype)
            if array.dtype.kind in "iu" and narrow != array.dtype and (array.astype(narrow) != array).any():
                raise StokerError(
                    f"a batch has numbers from {array.min()} to {array.max()}, which JAX would wrap around in "
                    f"{narrow}. Call jax.config.update('jax_enable_x64', True) first."
                )
            return put(array)

        self._convert = _converter(put_whole, lambda matrix: put(BCSR.from_scipy_sparse(matrix)))  # type: ignore[no-untyped-call]

    def __reduce__(self) -> tuple[Any, ...]:
        return _ToJax, (self.device,)

    def __call__(self, batch: Batch) -> Batch:
        return batch.map_arrays(self._convert)


def hand_over(to: str, device: Any) -> HandOver:
    if to == "torch":
        return _ToTorch(device)
    if to == "jax":
        return _ToJax(device)
    if to != "numpy":
        raise ValueError(f"{to=} must be 'numpy', 'torch' or 'jax'")
    if device is not None:
        raise ValueError("device= needs to='torch' or to='jax'")
    return HandOver()
