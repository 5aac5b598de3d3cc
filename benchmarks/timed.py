"""Time one function in this process and print the result as JSON.

    python timed.py FILE FUNCTION WARM_UP_ARGUMENTS_JSON ARGUMENTS_JSON

The warm-up call, on a tiny input, pays for imports and compiling. This file also runs under the peers'
interpreters, the oldest of which is Python 3.6.
"""

import json
import resource
import runpy
import sys
import time


def resident_mb(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024


def main(path, name, warm_up, arguments):
    function = runpy.run_path(path)[name]
    function(**json.loads(warm_up))
    with open("/proc/self/clear_refs", "w") as peak:
        peak.write("5")  # Resets the high-water mark.
    before, start = resident_mb("VmRSS"), time.perf_counter()
    result = function(**json.loads(arguments)) or {}
    result.setdefault("seconds", time.perf_counter() - start)
    workers = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    workers = 0 if result.pop("own_memory", False) else max(workers - before, 0)
    result["memory_mb"] = resident_mb("VmHWM") - before + workers
    print("\n" + json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
