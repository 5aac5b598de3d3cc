"""Which share of the data is this process's."""

import os
import sys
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
    world_size, rank = int(os.environ.get("WORLD_SIZE") or 1), os.environ.get("RANK")
    # A script that starts its other ranks itself, as Lightning's does, has run this far as one process. They
    # must get the answers that it got, or schedules built on the length would differ between ranks.
    if world_size == 1 or (not rank and "NODE_RANK" in os.environ and "MASTER_PORT" in os.environ):
        return 0, 1
    return int(rank) if rank else None, world_size


def _known(rank: int | None, world_size: int | None) -> tuple[int | None, int]:
    """Take from the launcher what was not given."""
    launched_rank, launched_size = _launched()
    world_size = world_size or launched_size
    if rank is None:
        rank = 0 if world_size == 1 else launched_rank if world_size == launched_size else None
    return rank, world_size


def for_counting(rank: int | None, world_size: int | None) -> Share:
    """Return the share as far as it is known yet. To count steps, rank 0 can stand in for an unknown one."""
    rank, world_size = _known(rank, world_size)
    return Share(min(rank or 0, world_size - 1), world_size)


def resolve(rank: int | None, world_size: int | None) -> Share:
    """Return the share that a pass reads."""
    rank, world_size = _known(rank, world_size)
    if rank is None:
        raise ValueError(
            f"the world size is {world_size}, but this process's rank in it is unknown. Pass rank=, or call "
            "torch.distributed.init_process_group() before using the reader."
        )
    if not 0 <= rank < world_size:
        raise ValueError(f"{rank=} must be at least 0 and below {world_size=}")
    return Share(rank, world_size)
