"""Opening a huge corpus as rank 5 of 64, and seeking to 90% of its epoch."""

import time


def reader_of(table):
    import stoker as st

    return st.Reader(st.read_kaldi(table), st.Buckets(max_frames=2000), rank=5, world_size=64)


def first_open(table):
    next(iter(reader_of(table)))


def reopen(table):
    """The index and the checkpoint come from an earlier process, as they would after a restart."""
    import json
    import subprocess
    import sys

    program = (
        "import json, runpy, sys; r = runpy.run_path(sys.argv[1])['reader_of'](sys.argv[2]); "
        "print(json.dumps({**r.state_dict(), 'epoch': 3, 'steps': [[64, max(len(r) * 9 // 10, 1)]]}))"
    )
    state = json.loads(subprocess.check_output([sys.executable, "-c", program, __file__, table]))
    start = time.perf_counter()
    reader = reader_of(table)
    reader.load_state_dict(state)
    next(iter(reader))
    return {"seconds": time.perf_counter() - start, "own_memory": True}
