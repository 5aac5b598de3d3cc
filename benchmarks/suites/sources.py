"""What composition adds: random crops of long recordings, and one cache for the ranks of a machine."""

from functools import partial

from benchmarks.harness import PEER_PYTHON, Call, Job, once
from benchmarks.suites.audio import write_corpus

CROPS = 1000
RANKS = 4


def jobs(work):
    def prepare(*folders):
        for folder in folders:
            count, segments = map(int, folder.name.split("-")[1:])
            once(folder, partial(write_corpus, coding="flac", count=count, segments=segments))

    long, short, tiny = work / "flac-10-50", work / "flac-200-1", work / "flac-8-1"
    crops = {"folder": long, "crops": CROPS}, {"folder": tiny, "crops": 8}
    yield Job(
        "crops",
        f"{CROPS:,} crops of 3 s from 10-minute FLAC recordings",
        Call("sources.py", "crops", *crops),
        {"Lhotse": Call("sources_peers.py", "crops", *crops, python=PEER_PYTHON)},
        target=3,
        prepare=partial(prepare, long, tiny),
    )
    yield Job(
        "cache",
        f"5 epochs of 40 minutes of FLAC through cache(), on {RANKS} ranks",
        Call("sources.py", "cached", {"folder": short, "ranks": RANKS}, {"folder": tiny, "ranks": 1}),
        prepare=partial(prepare, short, tiny),
    )
