"""Kernels on acceptors without epsilons, whose costs are tropical: composing, determinizing and merging states.

An acceptor is the `offsets` and `entries` of a stored graph, and starts in state 0. A kernel that makes one
fills `new_offsets` and `new_entries`, numbering states breadth-first. It returns their count, or `NO_ROOM`.
"""

import numpy as np

from stoker.core._hash import uniform
from stoker.core.arrays import Array, Ints
from stoker.core.jit import inline, kernel
from stoker.egs.making._kernels import sort_pairs
from stoker.formats.kaldi.egs._graphs import NO_ROOM, cost_of, put_entry

f64, i32, u64 = np.float64, np.int32, np.uint64

MOST_ROOM = 1 << 22  # In entries. A label and a state then share one float64.
_GRID = 4096  # Costs are rounded to one part in so many, which makes their sums exact and comparable.


@kernel
def _numbering(room: int, words: int) -> tuple[Array, Array, Ints]:
    """Return a hash table, and space for so many keys and their words. Key `i` is `keys[bounds[i]:bounds[i + 1]]`."""
    size = 2
    while size <= 2 * room:
        size *= 2
    bounds = np.empty(room + 2, np.int64)
    bounds[0] = 0
    return np.zeros(size, i32), np.empty(words), bounds


@inline
def _number(table: Array, keys: Array, bounds: Ints, count: int, end: int) -> int:
    """Return the number of the key that was written after the `count` known ones. If it is new, that is `count`."""
    first, mixed = bounds[count], u64(0)
    for i in range(first, end):
        mixed = (mixed ^ mixed >> u64(32) ^ f64(keys[i]).view(u64)) * u64(0x9E3779B97F4A7C15)
    slot = int(np.int64((mixed ^ mixed >> u64(32)) * u64(0x9E3779B97F4A7C15) >> u64(33))) & len(table) - 1
    while table[slot]:
        other = table[slot] - 1
        same, i = bounds[other + 1] - bounds[other] == end - first, 0
        while same and i < end - first:
            same, i = keys[bounds[other] + i] == keys[first + i], i + 1
        if same:
            return int(other)
        slot = slot + 1 & len(table) - 1
    table[slot], bounds[count + 1] = count + 1, end
    return count


@kernel
def compose(
    offsets: Array, entries: Array, other_offsets: Array, other: Array, new_offsets: Array, new_entries: Array
) -> int:
    """Keep the paths of both acceptors, adding their costs. Those of `other` are sorted by label."""
    room = len(new_entries) // 3
    table, keys, bounds = _numbering(room, 2 * room + 4)
    keys[0] = keys[1] = done = used = 0
    count = _number(table, keys, bounds, done, 2) + 1
    while done < count:
        state, partner, new_offsets[done] = int(keys[2 * done]), int(keys[2 * done + 1]), used
        for at in range(3 * offsets[state], 3 * offsets[state + 1], 3):
            label, low, high = entries[at], other_offsets[partner], other_offsets[partner + 1]
            while low < high:
                middle = (low + high) >> 1
                low, high = (middle + 1, high) if other[3 * middle] < label else (low, middle)
            while low < other_offsets[partner + 1] and other[3 * low] == label:
                if used + 1 >= room:
                    return NO_ROOM
                target = -1
                if label >= 0:
                    keys[2 * count], keys[2 * count + 1] = entries[at + 2], other[3 * low + 2]
                    target = _number(table, keys, bounds, count, 2 * count + 2)
                    count += target == count
                cost = cost_of(entries[at + 1]) + cost_of(other[3 * low + 1])
                used, low = put_entry(new_entries, used, label, cost, target), low + 1
        done += 1
    new_offsets[done] = used
    return done


@kernel
def determinize(offsets: Array, entries: Array, new_offsets: Array, new_entries: Array) -> int:
    """Leave one path for each sequence of labels, with the least cost.

    A new state is a sorted list of old ones, each with the cost that it still owes.
    """
    room = len(new_entries) // 3
    table, keys, bounds = _numbering(room, 4 * room)
    arcs = np.empty(2 * len(entries) // 3)  # Pairs of a label with its target, and a cost.
    keys[0] = keys[1] = done = used = 0
    count = _number(table, keys, bounds, done, 2) + 1
    while done < count:
        new_offsets[done], size = used, 0
        for member in range(bounds[done], bounds[done + 1], 2):
            state = int(keys[member])
            for at in range(3 * offsets[state], 3 * offsets[state + 1], 3):
                arcs[size] = (entries[at] + 1) * MOST_ROOM + max(entries[at + 2], 0) * (entries[at] >= 0)
                arcs[size + 1] = keys[member + 1] + np.rint(f64(cost_of(entries[at + 1])) * _GRID)
                size += 2
        if used + size // 2 >= room or bounds[count] + size > len(keys):
            return NO_ROOM
        sort_pairs(arcs[:size])
        first = 0
        while first < size:
            label, stop, least, end = int(arcs[first]) // MOST_ROOM - 1, first, np.inf, bounds[count]
            while stop < size and arcs[stop] < (label + 2) * MOST_ROOM:
                least, stop = min(least, arcs[stop + 1]), stop + 2
            for i in range(first, stop, 2):
                if i == first or arcs[i] != arcs[i - 2]:  # The cheapest of those alike comes first.
                    keys[end], keys[end + 1], end = int(arcs[i]) % MOST_ROOM, arcs[i + 1] - least, end + 2
            target = _number(table, keys, bounds, count, end) if label >= 0 else -1
            count += target == count
            used, first = put_entry(new_entries, used, label, least / _GRID, target), stop
        done += 1
    new_offsets[done] = used
    return done


@kernel
def equivalent_states(offsets: Array, entries: Array) -> Array:
    """Return for each state one with the same arcs, to such states, if there are no cycles but self-loops."""
    states = len(offsets) - 1
    stand_ins, holders, count = np.arange(states).astype(i32), np.empty(states + 1, i32), states + 1
    while True:  # One round is enough if all arcs lead to later states. A second shows that.
        table, keys, bounds = _numbering(states, len(entries))
        before, count = count, 0
        for state in range(states - 1, -1, -1):
            end = bounds[count]
            for at in range(3 * offsets[state], 3 * offsets[state + 1], 3):
                target = entries[at + 2]
                keys[end], keys[end + 1] = entries[at], entries[at + 1]
                keys[end + 2], end = -1 if entries[at] < 0 or target == state else stand_ins[target], end + 3
            holders[count] = state
            number = _number(table, keys, bounds, count, end)
            stand_ins[state], count = holders[number], count + (number == count)
        if count >= before:
            return stand_ins


@kernel
def renumber(offsets: Array, entries: Array, stand_ins: Array, new_offsets: Array, new_entries: Array) -> int:
    """Put another state in the place of each, and drop those whose stand-in is -1."""
    numbers, queue = np.full(len(stand_ins), -1, i32), np.empty(len(stand_ins), i32)
    if len(new_entries) < len(entries) + 3:
        return NO_ROOM
    queue[0], numbers[stand_ins[0]], count, done, used = stand_ins[0], 0, 1 if stand_ins[0] >= 0 else 0, 0, 0
    while done < count:
        new_offsets[done] = used
        for at in range(3 * offsets[queue[done]], 3 * offsets[queue[done] + 1], 3):
            target = stand_ins[entries[at + 2]] if entries[at] >= 0 else -1
            if entries[at] < 0:
                used = put_entry(new_entries, used, -1, cost_of(entries[at + 1]), -1)
            elif target >= 0:
                if numbers[target] < 0:
                    numbers[target], queue[count], count = count, target, count + 1
                used = put_entry(new_entries, used, entries[at], cost_of(entries[at + 1]), numbers[target])
        done += 1
    new_offsets[done] = used
    return done


@kernel
def add_self_loops(
    offsets: Array, entries: Array, pdfs: Ints, loops: Ints, new_offsets: Array, new_entries: Array
) -> int:
    """Turn transition ids into pdfs + 1, and let each be followed by its self-loop `loops[id]`, if that is not 0.

    New state `e + 1` is the target of entry `e`, as reached by that entry.
    """
    used, states = 0, len(entries) // 3 + 1
    for new in range(states):
        label, state = (entries[3 * new - 3], entries[3 * new - 1]) if new else (0, 0)
        first, stop = (offsets[state], offsets[state + 1]) if label >= 0 else (0, 0)
        if max(states, used + stop - first + 1) >= len(new_entries) // 3:
            return NO_ROOM
        new_offsets[new] = used
        for entry in range(first, stop):
            own = entries[3 * entry]
            own, target = (pdfs[own] + 1, entry + 1) if own >= 0 else (-1, -1)
            used = put_entry(new_entries, used, own, cost_of(entries[3 * entry + 1]), target)
        if label > 0 and loops[label]:
            used = put_entry(new_entries, used, pdfs[loops[label]] + 1, 0.0, new)
    new_offsets[states] = used
    return states


@kernel
def fewest_labels(offsets: Array, entries: Array) -> int:
    """Return the length of the shortest path of an acceptor that is numbered breadth-first, or -1."""
    depth, stop, reach = 0, 1, 1
    for state in range(len(offsets) - 1):
        if state == stop:
            depth, stop = depth + 1, reach
        for at in range(3 * offsets[state], 3 * offsets[state + 1], 3):
            if entries[at] < 0:
                return depth
            reach = max(reach, entries[at + 2] + 1)
    return -1


@kernel
def random_labels(offsets: Array, entries: Array, key: np.uint64) -> Array:
    """Return the labels of a random path through a graph without cycles that ends in its last state."""
    labels, state, count = np.empty(len(offsets), i32), 0, 0
    while state < len(offsets) - 2:
        entry = offsets[state] + int(uniform(key, count) * (offsets[state + 1] - offsets[state]))
        labels[count], state, count = entries[3 * entry], entries[3 * entry + 2], count + 1
    return labels[:count]
