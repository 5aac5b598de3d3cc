"""Planning alone: how long it takes, and how good the batches are."""

import time

import numpy as np

BUDGET = 20_000


def read_speech(rng, count):
    """Frames of 10 ms: mostly near 14.5 s, the rest 1.5 to 13.5 s."""
    seconds = np.where(rng.random(count) < 0.7, rng.normal(14.5, 1.1, count), rng.uniform(1.5, 13.5, count))
    return (seconds * 100).astype(np.int64)


def log_normal(rng, count):
    """Frames of 10 ms: the median is 4 s, and the longest 120 s."""
    return np.clip(rng.lognormal(np.log(400), 0.9, count), 20, 12_000).astype(np.int64)


LENGTHS = {"read": read_speech, "log-normal": log_normal}


def quality(lengths, first, second):
    """Return the shares of padding, of the budget that is real frames, and of batch mates that meet again."""
    batch_of = np.empty((2, len(lengths)), np.int64)
    for epoch, batches in enumerate((first, second)):
        batch_of[epoch, np.concatenate(batches)] = np.repeat(np.arange(len(batches)), list(map(len, batches)))
    _, pair, together = np.unique(batch_of, axis=1, return_inverse=True, return_counts=True)
    mates = np.bincount(batch_of[0])[batch_of[0]] - 1
    return {
        "padding": round(1 - lengths.sum() / sum(len(b) * lengths[b].max() for b in first), 4),
        "filled": round(lengths.sum() / (len(first) * BUDGET), 4),
        "recurring": round(np.mean((together[pair.ravel()] - 1)[mates > 0] / mates[mates > 0]), 4),
    }


def timed(plan, kind, count):
    lengths = LENGTHS[kind](np.random.default_rng(0), count)
    start = time.perf_counter()
    first = plan(lengths, 0)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, **quality(lengths, first(), plan(lengths, 1)())}


def stoker(kind, count):
    import stoker as st
    from stoker.core.seeds import EpochSeed
    from stoker.plan.order import Records

    def plan(lengths, epoch):
        schedule = (
            st.Buckets(max_frames=BUDGET).plan(Records(lengths, EpochSeed(0, epoch))).schedule(0, 1, "split")
        )
        layout = schedule.layout(0, schedule.steps)
        return lambda: np.split(layout.records, layout.bounds[1:-1])

    return timed(plan, kind, count)


def speechbrain_sampler(lengths, epoch=0):
    from speechbrain.dataio.sampler import DynamicBatchSampler

    class Ids:
        data_ids = range(len(lengths))

        def __len__(self):
            return len(lengths)

    return DynamicBatchSampler(Ids(), BUDGET, num_buckets=60, lengths_list=list(lengths), seed=epoch)


def speechbrain(kind, count):
    def plan(lengths, epoch):
        batches = list(speechbrain_sampler(lengths.tolist(), epoch))
        return lambda: [np.array(batch) for batch in batches]

    return timed(plan, kind, count)
