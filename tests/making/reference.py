"""Plain, slow statements of the rules for cutting utterances."""

import itertools

import numpy as np

f32 = np.float32


def best_splits(length, widths, overlap):
    """Return the splits that an utterance may take, each sorted, in the order that Kaldi lists them."""
    main, longest = widths[0], 2 * max(widths) + widths[0]

    def duration(split):
        total = f32(sum(split))
        for a, b in itertools.pairwise(split):
            total -= f32(overlap) / f32(main) * f32(min(a, b))
        return total

    listed = set()
    for a, b in itertools.product([None, *widths[1:]], repeat=2):
        split = [width for width in (a, b) if width]
        while duration(split) <= longest + main:
            listed.add(tuple(split))
            split = sorted([*split, main])
    aside = []
    while length > longest:
        length -= main - overlap
        aside.append(main)
    costs = {
        split: max(duration(split) - f32(length), 2 * (f32(length) - duration(split)))
        for split in sorted(listed)
        if split and max(split) <= length
    }
    return [
        sorted([*split, *aside]) for split, cost in costs.items() if cost < min(costs.values()) + f32(1.9999)
    ]


def overlaps(excess, widths):
    narrower = [min(pair) for pair in itertools.pairwise(widths)]
    shares = [int(f32(excess) * f32(width) / f32(sum(narrower))) for width in narrower]
    return [share + (i < excess - sum(shares)) for i, share in enumerate(shares)]
