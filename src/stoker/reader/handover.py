"""Handing batches to PyTorch and JAX. This runs on the filling threads."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.core.batch import Batch
from stoker.core.extras import needs_extra
from stoker.core.sparse import is_sparse


class HandOver:
    """Leaves batches as NumPy arrays."""

    def __call__(self, batch: Batch) -> Batch:
        return batch

    def deliver(self, batch: Batch) -> None:
        """Do what must happen on the training loop's own thread."""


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

    parts = (torch.from_numpy(matrix.indptr), torch.from_numpy(matrix.indices), torch.from_numpy(matrix.data))
    return torch.sparse_csr_tensor(*parts, size=matrix.shape, check_invariants=False)


class _ToTorch(HandOver):
    def __init__(self, device: Any) -> None:
        with needs_extra("torch"):
            import torch

        self.device = None if device is None else torch.device(device)
        self._convert = _converter(torch.from_numpy, sparse_to_torch)
        self._local = threading.local()
        with warnings.catch_warnings():  # PyTorch says once that CSR is in beta. Users did not choose it.
            warnings.simplefilter("ignore", UserWarning)
            torch.zeros(1, 1).to_sparse_csr()
        if self.device is not None and self.device.type == "cuda":
            if not torch.cuda.is_available():
                raise ValueError(f"device={device!r}, but PyTorch finds no CUDA device")
            if self.device.index is None:  # The current device is a setting of each thread.
                self.device = torch.device("cuda", torch.cuda.current_device())

    def __reduce__(self) -> tuple[Any, ...]:
        return _ToTorch, (self.device,)

    def __call__(self, batch: Batch) -> Batch:
        batch = batch.map_arrays(self._convert)
        if self.device is None:
            return batch
        if self.device.type != "cuda":
            return batch.to(self.device)
        import torch

        # A stream of this thread's own lets the copy overlap compute. Only this thread waits for it.
        if not hasattr(self._local, "stream"):
            self._local.stream = torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]
        with torch.cuda.device(self.device), torch.cuda.stream(self._local.stream):
            batch = batch.pin_memory().to(self.device, non_blocking=True)
        self._local.stream.synchronize()
        return batch

    def deliver(self, batch: Batch) -> None:
        if self.device is None or self.device.type != "cuda":
            return
        import torch

        stream = torch.cuda.current_stream(self.device)

        def lend(value: Any) -> None:
            """Keep the allocator from reusing the memory while the loop's stream still works on it."""
            if isinstance(value, torch.Tensor):
                sparse = value.layout == torch.sparse_csr
                for part in (
                    (value.crow_indices(), value.col_indices(), value.values()) if sparse else (value,)
                ):
                    part.record_stream(stream)

        batch.map_arrays(lend)


class _ToJax(HandOver):
    def __init__(self, device: Any) -> None:
        with needs_extra("jax"):
            import jax
        from jax.experimental.sparse import BCSR

        self.device = device

        def put(value: Any) -> Any:
            return jax.device_put(value, jax.devices(device)[0] if isinstance(device, str) else device)

        self._convert = _converter(put, lambda matrix: put(BCSR.from_scipy_sparse(matrix)))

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
