"""The loops that cut a timeline into minibatches."""

from stoker.core.arrays import Ints
from stoker.core.jit import kernel


@kernel
def cut_by_sum(sizes: Ints, share: int, ended: bool, stops: Ints) -> int:
    """Find where up to `len(stops)` batches stop, and return their number.

    A batch that may yet take more counts only if nothing follows `sizes`, which `ended` tells.
    """
    at = 0
    for count in range(len(stops)):
        if at == len(sizes):
            return count
        total = sizes[at]
        at += 1
        while at < len(sizes) and total + sizes[at] <= share:
            total += sizes[at]
            at += 1
        if at == len(sizes) and total < share and not ended:
            return count
        stops[count] = at
    return len(stops)


@kernel
def queue_end_to_end(sizes: Ints, ends: Ints, length: int, steps: int, slots: Ints, starts: Ints) -> int:
    """Give sequences to the slots for so many steps, and return how many were taken.

    `ends` is where the samples of each slot end, counted from the first step.
    """
    at = 0
    for step in range(steps):
        for slot in range(len(ends)):
            while ends[slot] <= (step + 1) * length:
                if at == len(sizes):
                    return at
                slots[at], starts[at] = slot, ends[slot]
                ends[slot] += sizes[at]
                at += 1
    return at
