"""The loops of planning. Checkpoints rely on their results: a change needs a new checkpoint version."""

import numpy as np

from stoker.core._hash import mix, uniform
from stoker.core.arrays import Hashes, Ints
from stoker.core.jit import inline, kernel

_POOL_BATCHES = 20  # `Buckets` shuffles records within pools of like length. Larger pools mix better.


@inline
def _shuffle(items: Ints, start: int, stop: int, key: np.uint64) -> None:
    for i in range(start + 1, stop):
        j = start + int(uniform(key, i) * (i - start + 1))
        items[i], items[j] = items[j], items[i]


@kernel
def shuffle(items: Ints, bounds: Ints, key: np.uint64) -> None:
    """Shuffle each range between neighbouring `bounds`."""
    for i in range(len(bounds) - 1):
        _shuffle(items, bounds[i], bounds[i + 1], key)


@kernel
def cut_in_order(rooms: Ints, segments: Ints, stops: Ints) -> int:
    """Find where each batch stops, and return their number. No batch crosses a bound in `segments`.

    `rooms` has the most rows that each record's batch may have.
    """
    count = 0
    for segment in range(len(segments) - 1):
        start, room = segments[segment], len(rooms)
        for i in range(start, segments[segment + 1]):
            room = min(room, rooms[i])
            if i - start >= room:
                count, start, room = count + 1, i, rooms[i]
            stops[count] = i + 1
        count += 1
    return count


@kernel
def cut_end_to_end(lengths: Ints, segments: Ints, max_records: int, max_frames: int, stops: Ints) -> int:
    """Do the same for batches without padding."""
    count = 0
    for segment in range(len(segments) - 1):
        start, frames = segments[segment], 0
        for i in range(start, segments[segment + 1]):
            frames += lengths[i]
            if i > start and (i - start == max_records or frames > max_frames):
                count, start, frames = count + 1, i, lengths[i]
            stops[count] = i + 1
        count += 1
    return count


@kernel
def cut_sorted(
    lengths: Ints, rooms: Ints, segments: Ints, spread: float, stops: Ints, pools: Ints
) -> tuple[int, int]:
    """Cut records whose rooms rise within each segment into batches and pools, and return the numbers of both.

    A pool's batches all have room for its first record, so its records can trade places freely. Their lengths
    differ by at most `spread` times the sum of the longest and the mean length: short records cost little.
    """
    count = pool = total = 0
    for length in lengths:
        total += length
    for segment in range(len(segments) - 1):
        at, end = segments[segment], segments[segment + 1]
        while at < end:
            size, shortest = rooms[at], lengths[at] - spread * (lengths[at] + total / len(lengths))
            for batch in range(_POOL_BATCHES):
                stop = min(at + size, end)
                if batch and (at == end or lengths[stop - 1] < shortest):
                    break
                stops[count] = at = stop
                count += 1
            pool += 1
            pools[pool] = at
    return count, pool


@inline
def _permuted(position: int, bits: int, key: np.uint64) -> int:
    """Return where a keyed bijection of the numbers with so many bits sends `position`: a Feistel network."""
    low_bits = bits // 2
    low_mask, high_mask = (1 << low_bits) - 1, (1 << (bits - low_bits)) - 1
    high, low = position >> low_bits, position & low_mask
    for turn in range(0, 6 if bits > 8 else 16, 2):  # Small sets need more rounds to look random.
        high = (high + int(mix(key, np.uint64(low << 4 | turn)) >> np.uint64(1))) & high_mask
        low = (low + int(mix(key, np.uint64(high << 4 | turn + 1)) >> np.uint64(1))) & low_mask
    return high << low_bits | low


@kernel
def shuffle_positions(positions: Ints, windows: Ints, keys: Hashes, out: Ints) -> None:
    """Send each position to another of its window, by the bijection that the window's key gives."""
    window = start = stop = bits = 0
    for i in range(len(positions)):
        if not start <= positions[i] < stop:
            window = _last_at_most(windows, 0, len(windows) - 1, positions[i])
            start, stop, bits = windows[window], windows[window + 1], 2
            while 1 << bits < stop - start:
                bits += 1
        position = _permuted(positions[i] - start, bits, keys[window])
        while position >= stop - start:
            position = _permuted(position, bits, keys[window])
        out[i] = start + position


@kernel
def locate_frames(positions: Ints, firsts: Ints, guide: Ints, shift: int, items: Ints, frames: Ints) -> None:
    """Find the item and the frame in it at each position.

    `firsts` are the items' first positions, and `guide[p >> shift]` is an item at or before position `p`.
    """
    for i in range(len(positions)):
        position = positions[i]
        item = guide[position >> shift]
        item += firsts[item + 1] <= position  # Two steps without a branch mostly get there.
        item += firsts[item + 1] <= position
        if firsts[item + 1] <= position:
            item = _last_at_most(firsts, item, guide[(position >> shift) + 1] + 1, position)
        items[i], frames[i] = item, position - firsts[item]


@inline
def _last_at_most(values: Ints, low: int, high: int, value: int) -> int:
    while high - low > 1:
        middle = (low + high) >> 1
        if values[middle] <= value:
            low = middle
        else:
            high = middle
    return low


@kernel
def queue_in_slots(steps: Ints, heap: Ints, slots: Ints, firsts: Ints) -> None:
    """Give each record, of so many `steps`, to the slot that is free first. `heap` starts as 0, 1, 2, ..."""
    count = len(heap)
    for i in range(len(steps)):
        firsts[i], slots[i] = heap[0] // count, heap[0] % count
        entry, at = heap[0] + steps[i] * count, 0
        while 2 * at + 1 < count:
            child = 2 * at + 1
            if child + 1 < count and heap[child + 1] < heap[child]:
                child += 1
            if heap[child] >= entry:
                break
            heap[at], at = heap[child], child
        heap[at] = entry
