"""Making tensors beside those of a network."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.core import memory


def indices(values: Any, like: Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=torch.int64, device=like.device)


def empty(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Return an uninitialized tensor. PyTorch reuses memory on other devices, but not on the CPU."""
    if like.is_cpu:
        return torch.from_numpy(
            memory.empty(shape, np.float64 if like.dtype == torch.float64 else np.float32)
        )
    return like.new_empty(shape)
