"""Kernels on stored graphs, which are read as int32 words.

A graph is a header, then an offset for each state and one more, then entries of three words: label, cost
and target. A final state's first entry has the label -1. Graphs lie end to end.
"""

import numpy as np

from stoker.core.arrays import Array, Ints
from stoker.core.jit import inline, kernel

f32, i32 = np.float32, np.int32

PROPERTIES, START, STATES, ARCS, OFFSETS = 11, 13, 15, 17, 19  # Places in the header.
NO_ROOM, ENDLESS = -1, -2


@inline
def cost_of(word: int) -> np.float32:
    return i32(word).view(f32)


@inline
def put_entry(entries: Array, used: int, label: int, cost: float | np.float32, target: int) -> int:
    """Write an entry after those `used`, and return their new number."""
    entries[3 * used], entries[3 * used + 1], entries[3 * used + 2] = label, f32(cost).view(i32), target
    return used + 1


@inline
def _entries(words: Array, graph: int) -> int:
    """Return where the entries of the graph at `graph` start."""
    return int(graph + OFFSETS + words[graph + STATES] + 1)


@kernel
def find_graphs(words: Array, most_label: int, starts: Ints, states: Ints, arcs: Ints) -> int:
    """Check each graph, and note where it starts and its size. Return the first damaged one, or -1."""
    at = 0
    for graph in range(len(starts)):
        if at + OFFSETS >= len(words) or not 0 <= words[at + STATES] < len(words) - at - OFFSETS:
            return graph
        count, entries = words[at + STATES], _entries(words, at)
        total = words[entries - 1]
        if not 0 <= 3 * total <= len(words) - entries or words[at + OFFSETS] != 0:
            return graph
        if not (0 <= words[at + START] < count or count == total == 0):
            return graph
        finals = 0
        for state in range(count):
            first, stop = words[at + OFFSETS + state], words[at + OFFSETS + state + 1]
            if not first <= stop <= total:
                return graph
            finals += first < stop and words[entries + 3 * first] == -1
        sound = 0
        for entry in range(total):
            label, target = words[np.uint64(entries + 3 * entry)], words[np.uint64(entries + 3 * entry + 2)]
            sound += (label >= 0) & (label <= most_label) & (target >= 0) & (target < count)
        if sound + finals != total:
            return graph
        starts[graph], states[graph], arcs[graph] = at, count, sound
        at = entries + 3 * total
    return -1


@kernel
def flatten_graphs(
    words: Array, starts: Ints, sources: Array, targets: Array, labels: Array, costs: Array, finals: Array
) -> None:
    """List the arcs and final costs of checked graphs. States keep their numbers within their graph."""
    arc = done = 0
    for at in starts:
        entries = _entries(words, at)
        for state in range(words[at + STATES]):
            finals[done] = np.inf
            for entry in range(words[at + OFFSETS + state], words[at + OFFSETS + state + 1]):
                place, to = np.uint64(entries + 3 * entry), np.uint64(arc)
                cost = cost_of(words[place + np.uint64(1)])
                if words[place] < 0:
                    finals[done] = cost
                else:
                    sources[to], targets[to] = state, words[place + np.uint64(2)]
                    labels[to], costs[to] = words[place], cost
                    arc += 1
            done += 1


@kernel
def find_layers(words: Array, starts: Ints, frames: Ints, bases: Ints, layers: Ints) -> int:
    """Note at `layers[bases[g] + t]` the first state of time `t` in each checked graph `g`.

    Return the first graph whose states are not in time order or whose paths are not of `frames[g]`, or -1.
    """
    reached = np.zeros(len(words), np.uint8)
    for g in range(len(starts)):
        graph = starts[g]
        states, offsets = words[graph + STATES], words[graph + OFFSETS :]
        entries, seen = offsets[states + 1 :], reached[graph:]
        if words[graph + START] != 0 or frames[g] >= states:
            return g
        first, stop, sound = 0, 1, True
        for time in range(frames[g]):
            layers[bases[g] + time], end = first, stop
            for entry in range(offsets[first], offsets[stop]):
                label, target = entries[np.uint64(3 * entry)], entries[np.uint64(3 * entry + 2)]
                if label <= 0 or target < stop:
                    return g
                seen[np.uint64(target)], end = 1, max(end, target + 1)
            for state in range(first, stop):
                sound &= offsets[np.uint64(state)] < offsets[np.uint64(state + 1)]
            for state in range(stop, end):
                sound &= seen[np.uint64(state)] == 1
            first, stop = stop, end
        layers[bases[g] + frames[g]] = first
        for entry in range(offsets[first], offsets[stop]):
            sound &= entries[3 * entry] < 0
        if not sound or first == stop or stop != states:
            return g
    return -1


@kernel
def _components(offsets: Array, entries: Array, start: int | np.int32) -> tuple[Array, bool, Array]:
    """Return each state's strongly connected component (Tarjan), if all are reached, and which end."""
    count = len(offsets) - 1
    work = np.zeros((7, count), i32)
    order, low, component, ends, following, path, stack = (
        work[0], work[1], work[2], work[3], work[4], work[5], work[6],
    )  # fmt: skip
    visited = height = 0
    all_reached = True
    for turn in range(-1 if count else 0, count):
        root = start if turn < 0 else turn
        if order[root]:
            continue
        all_reached &= turn < 0
        path[0], depth = root, 1
        while depth:
            state = path[depth - 1]
            if not order[state]:
                visited += 1
                order[state], low[state], following[state] = visited, visited, offsets[state]
                stack[height] = state
                height += 1
            while following[state] < offsets[state + 1]:
                target = entries[3 * following[state] + 2]
                if entries[3 * following[state]] < 0:
                    ends[state] = 1
                elif not order[target]:
                    path[depth] = target
                    depth += 1
                    break
                else:
                    ends[state] |= ends[target]
                    if not component[target]:
                        low[state] = min(low[state], low[target])
                following[state] += 1
            else:
                depth -= 1
                while low[state] == order[state] and not component[state]:
                    height -= 1
                    component[stack[height]], ends[stack[height]] = order[state], ends[state]
    return component, all_reached, ends


@kernel
def live_states(offsets: Array, entries: Array) -> Array:
    """Return the number of each state that leads to an end, and -1 for the others."""
    ends = _components(offsets, entries, np.int32(0))[2]
    for state in range(len(ends)):
        ends[state] = state if ends[state] else -1
    return ends


@inline
def _repeats_a_label(entries: Array, first: int, stop: int, table: Array) -> bool:
    size = 2 * (stop - first) + 1
    for slot in range(size):
        table[slot] = -2
    for entry in range(first, stop):
        slot = entries[3 * entry] * 40503 % size
        while table[slot] != -2:
            if table[slot] == entries[3 * entry]:
                return True
            slot = slot + 1 if slot + 1 < size else 0
        table[slot] = entries[3 * entry]
    return False


@kernel
def _answers(offsets: Array, entries: Array, start: int) -> int:
    """Return a bit for each of the 16 questions from which OpenFst derives a graph's properties."""
    count = len(offsets) - 1
    component, all_reached, ends = _components(offsets, entries, start)
    table = np.empty(2 * offsets[count] + 1, i32)
    repeated = epsilon = unsorted = weighted = cyclic = start_cyclic = backward = weighted_cycle = False
    string, finals, all_end = start <= 0, 0, True
    for state in range(count):
        first, stop = offsets[state], offsets[state + 1]
        final = first < stop and entries[3 * first] < 0
        string &= finals == 0 and (final or stop - first == 1)
        finals += final
        all_end &= ends[state] != 0
        rising = falling = True
        for entry in range(first, stop):
            label, cost, target = entries[3 * entry], cost_of(entries[3 * entry + 1]), entries[3 * entry + 2]
            costly = cost != 0 and cost != np.inf
            weighted |= costly
            if label >= 0:
                if entry > first + final:
                    unsorted |= label < entries[3 * entry - 3]
                    rising &= label > entries[3 * entry - 3]
                    falling &= label < entries[3 * entry - 3]
                looped = component[target] == component[state]
                epsilon |= label == 0
                cyclic |= looped
                start_cyclic |= looped and target == start
                weighted_cycle |= looped and costly
                backward |= target <= state
                string &= target == state + 1
        repeated = repeated or (not (rising or falling) and _repeats_a_label(entries, first, stop, table))
    answers = 1 | (not repeated) * 0b110 | epsilon * 0b111000 | (not unsorted) * 0b11000000
    answers |= weighted << 8 | cyclic << 9 | start_cyclic << 10 | (not backward) << 11
    return int(answers | all_reached << 12 | all_end << 13 | string << 14 | weighted_cycle << 15)


@kernel
def set_properties(words: Array, starts: Ints) -> None:
    """Fill in the properties of sound graphs: a bit for each answer, and another for its opposite."""
    for at in starts:
        entries = _entries(words, at)
        answers, properties = _answers(words[at + OFFSETS : entries], words[entries:], words[at + START]), 1
        for question in range(16):
            properties |= 1 << (17 + 2 * question - (answers >> question & 1))
        words[at + PROPERTIES], words[at + PROPERTIES + 1] = i32(properties), i32(properties >> 32)


@kernel
def compact_vector(vector: Array, states: int, offsets: Array, entries: Array) -> int:
    """Convert the states of a `vector` graph, keeping its input labels. Return the words read, or -1.

    A state is its final cost, an int64 number of arcs, and for each two labels, a cost and a target.
    """
    at = used = offsets[0] = 0
    for state in range(states):
        if at + 3 > len(vector) or vector[at + 2] or not 0 <= vector[at + 1] <= (len(vector) - at - 3) // 4:
            return -1
        if cost_of(vector[at]) != np.inf:
            entries[used], entries[used + 1], entries[used + 2] = -1, vector[at], -1
            used += 3
        at, stop = at + 3, at + 3 + 4 * vector[at + 1]
        for arc in range(at, stop, 4):
            entries[used] = vector[arc] if vector[arc] >= 0 else -2  # Damage must not look like a final cost.
            entries[used + 1], entries[used + 2] = vector[arc + 2], vector[arc + 3]
            used += 3
        at, offsets[state + 1] = stop, used // 3
    return at


@kernel
def join_graphs(words: Array, starts: Ints, bases: Ints, offsets: Array, entries: Array) -> int:
    """Join checked graphs in a row, without epsilons and numbered breadth-first. Return the state count.

    State `s` of graph `g` is known as `bases[g] + s`. The end of each graph is an epsilon to the start of
    the next. A new state gets the arcs that its epsilons lead to, the cheapest of any that are alike, in
    the reverse of the order in which a depth-first walk meets them: that is the order of OpenFst.
    """
    total, room = bases[len(starts)], len(entries) // 3
    work = np.full((5, total), -1, i32)
    numbers, queue, graph_of, walked_by, latest_to = work[0], work[1], work[2], work[3], work[4]
    for graph in range(len(starts)):
        graph_of[bases[graph] : bases[graph + 1]] = graph
    distances, costs, stack_costs = np.empty(total, f32), np.empty(room, f32), np.empty(room, f32)
    lists = np.empty((4, room), i32)
    labels, targets, earlier, stack = lists[0], lists[1], lists[2], lists[3]
    queue[0] = words[starts[0] + START]
    numbers[queue[0]] = 0
    known, done, used, patience = 1, 0, 0, 64 * room
    while done < known:
        stack[0], stack_costs[0] = queue[done], 0
        depth, found, final = 1, 0, f32(np.inf)
        while depth:
            depth -= 1
            state, distance = stack[depth], stack_costs[depth]
            if walked_by[state] == done and not distance < distances[state]:
                continue
            walked_by[state], distances[state] = done, distance
            graph = graph_of[state]
            at, base = starts[graph], bases[graph]
            first, stop = words[at + OFFSETS + state - base], words[at + OFFSETS + state - base + 1]
            patience -= stop - first
            if patience < 0:
                return ENDLESS
            if max(depth, used + found + 1) + stop - first > room:
                return NO_ROOM
            own = _entries(words, at)
            for place in range(own + 3 * first, own + 3 * stop, 3):
                label, target = words[place], base + words[place + 2]
                cost = distance + cost_of(words[place + 1])
                if label < 0 and graph == len(starts) - 1:
                    final = min(final, cost)
                elif label <= 0:
                    stack[depth] = bases[graph + 1] + words[starts[graph + 1] + START] if label else target
                    stack_costs[depth] = cost
                    depth += 1
                else:
                    twin = latest = latest_to[target]
                    while twin >= 0 and labels[twin] != label:
                        twin = earlier[twin]
                    if twin >= 0:
                        costs[twin] = min(costs[twin], cost)
                    else:
                        labels[found], costs[found], targets[found] = label, cost, target
                        earlier[found], latest_to[target] = latest, found
                        found += 1
        offsets[done] = used
        if final != np.inf:
            used = put_entry(entries, used, -1, final, -1)
        for arc in range(found - 1, -1, -1):
            target = targets[arc]
            latest_to[target] = -1
            if numbers[target] < 0:
                numbers[target], queue[known] = known, target
                known += 1
            used = put_entry(entries, used, labels[arc], costs[arc], numbers[target])
        done += 1
    offsets[done] = used
    return done
