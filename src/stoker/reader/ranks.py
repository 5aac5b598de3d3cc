"""Which share of the data is this process's."""

import os
import sys
import traceback
from typing import NamedTuple


class Share(NamedTuple):
    rank: int
    world_size: int


def _launched() -> tuple[int | None, int]:
    """Return the rank and the world size that the training framework or its launcher has set."""
    torch = sys.modules.get("torch.distributed")
    if torch is not None and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    jax = sys.modules.get("jax")
    if jax is not None and jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    world_size = int(os.environ.get("WORLD_SIZE") or 1)
    rank = os.environ.get("RANK")
    return (0 if world_size == 1 else int(rank) if rank else None), world_size


def likely_world_size(world_size: int | None) -> int:
    """Return the world size as far as it is known yet."""
    return world_size or _launched()[1]


def resolve(rank: int | None, world_size: int | None) -> Share:
    """Return the rank and the world size, taking from the launcher what was not given."""
    launched_rank, launched_size = _launched()
    world_size = world_size or launched_size
    if rank is None:
        rank = 0 if world_size == 1 else launched_rank if world_size == launched_size else None
    if rank is None:
        raise ValueError(
            f"the world size is {world_size}, but this process's rank in it is unknown. Pass rank=, or call "
            "torch.distributed.init_process_group() before using the reader."
        )
    if not 0 <= rank < world_size:
        raise ValueError(f"{rank=} must be at least 0 and below {world_size=}")
    return Share(rank, world_size)


def called_from(*modules: str) -> bool:
    """Tell whether code of one of these modules is waiting for this call."""
    return any(frame.f_globals.get("__name__") in modules for frame, _ in traceback.walk_stack(None))


def in_loader_worker() -> bool:
    """Tell whether this process is a worker of a PyTorch `DataLoader`."""
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None
