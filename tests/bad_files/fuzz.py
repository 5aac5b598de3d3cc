"""Feed cut and mutated files to every parser. The only outcomes allowed are data and a `StokerError`.

    NUMBA_BOUNDSCHECK=1 python -m tests.bad_files.fuzz --count 3000 [--seed 1] [TARGET ...]

Inputs that end otherwise are kept. One that crashes or hangs the process is left among its samples.
"""

import argparse
import faulthandler
import itertools
import logging
import os
import random
import re
import resource
import shutil
import signal
import struct
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import chdir
from pathlib import Path

import stoker as st
from stoker.io import files
from tests.bad_files.targets import TARGETS

MOST_BYTES = 1 << 30  # On top of what the process holds when a target starts.
MOST_SECONDS = 2  # Of processor time, once kernels are compiled.
HANG_SECONDS = 240

_INTEGERS = (0, 1, 2, 3, -1, -2, 255, 2**15, 2**16, 10**6, 10**8, 2**30, 2**31 - 1, -(2**31), 0x7FC00000)
_NUMBERS = [
    *(str(n).encode() for n in (*_INTEGERS, 2**32, 2**63 - 1, 2**63, 10**30)),
    *(
        b"",
        b"0.5",
        b"-0",
        b"1e999",
        b"1e-99",
        b"nan",
        b"NaN",
        b"-inf",
        b"null",
        b"true",
        b"[]",
        b"{}",
        b'"a"',
    ),
]
_BYTES = b"\0\1\4\x08\t\n\r \"#$'(),-./019:;<=>@[\\]e{|}\x7f\x80\xef\xff"


def mutated(sound, rng):
    data = bytearray(sound)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        # Headers come first or last, and the zeros that pad a tar mean little.
        at, other = (rng.randrange(len(data) + 1) for _ in range(2))
        at = rng.choice([at, at, at, at % 64, max(len(data) - at % 64, 0)])
        at = at if any(data[max(at - 8, 0) : at + 8]) else other
        action = rng.randrange(11)
        if action < 3:
            data[at : at + rng.choice([0, 1, 1, 1])] = [rng.choice([rng.choice(_BYTES), rng.randrange(256)])]
        elif action < 5:
            at = data.find(4, at) + 1 if action == 3 and 4 in data[at:] else at  # Kaldi's sizes follow a 4.
            code, value = rng.choice(["<i", "<i", "<i", ">i", "<q"]), rng.choice(_INTEGERS)
            data[at : at + struct.calcsize(code)] = struct.pack(code, value)
        elif action < 7 and (numbers := list(re.finditer(rb"\d[\d.]*|\"\w+\"", data))):
            data[slice(*rng.choice(numbers).span())] = rng.choice(_NUMBERS)
        elif action == 7:
            del data[at : rng.choice([None, at + 1, at + rng.randrange(40)])]
        elif action == 8:
            piece = data[other : other + rng.randrange(40)]
            data[at : at + rng.choice([0, len(piece)])] = piece
        elif action == 9:  # Long words and numbers, many lines, deep nesting.
            piece = rng.choice([data[at : at + rng.choice([1, 1, 2, 9])], b"[", b"9", b'{"a":'])
            data[at:at] = piece * rng.choice([20, 300, 5000])
        elif at < len(data):
            data[at] = (data[at] + rng.choice([-1, 1])) % 256
    return bytes(data)


def read(source, rng):
    """Read the start of an epoch, in one of the ways that suit the source."""
    packers = [st.Sequences(2), st.Sequences(3)]
    has_graphs = any(stream.collate for stream in source.streams.values())
    if timed := [stream for stream in source.streams.values() if stream.timed]:
        packers.append(st.Buckets(max_frames=500))
        if all(stream.shape is not None for stream in timed) and not has_graphs:
            packers += [st.Frames(7), st.Truncated(slots=2, length=3)]
    reader = st.Reader(source, rng.choice(packers), threads=0, on_error=rng.choice(["raise", "skip"]))
    for batch in itertools.islice(reader, 4):
        assert all(len(lengths) == len(batch.ids) for _, lengths in batch.values())


def attempt(target, file, seed):
    """Return "data" or "refused", and the processor time that it took."""
    rng, start = random.Random(seed), time.process_time()
    signal.alarm(HANG_SECONDS)
    try:
        if (source := target.use(file, rng)) is not None:
            read(source, rng)
    except st.StokerError as error:
        # The files stay as they are while they are read, so such words show that two parsers disagree.
        assert not re.search("no longer as it was|not what it was|failed twice", str(error))
        return "refused", time.process_time() - start
    return "data", time.process_time() - start


def fuzz(name, count, seed, folder):
    """Return how often each outcome came, and print the first failure at each place."""
    target, outcomes, places = TARGETS[name], Counter(), set()
    target.write_samples()
    sound = {file: Path(file).read_bytes() for file in target.files.split()}
    _limit_memory()
    for file in sound:  # Mutations of a sample that is itself refused would reach nothing.
        assert any(attempt(target, file, choices)[0] == "data" for choices in range(20)), file
    for number in range(count):
        rng = random.Random(f"{name} {seed} {number}")
        file, choices = rng.choice(target.files.split()), rng.random()
        _overwrite(file, mutated(sound[file], rng))
        try:
            outcome, seconds = attempt(target, file, choices)
            assert seconds < MOST_SECONDS or attempt(target, file, choices)[1] < MOST_SECONDS, "too slow"
        except Exception as error:
            outcome, frame = "failed", traceback.extract_tb(error.__traceback__)[-1]
            if (place := (frame.filename, frame.lineno, type(error))) not in places:
                places.add(place)
                kept = shutil.copy(file, folder / f"{name}-{number}-{Path(file).name}")
                print(f"{kept}\n{traceback.format_exc(-4)}", flush=True)
        outcomes[outcome] += 1
        _overwrite(file, sound[file])
    return outcomes


def _overwrite(file, content):
    with open(file, "r+b") as stream:  # Emptying it first would make ext4 write it to disk.
        stream.write(content)
        stream.truncate()


def _limit_memory():
    if sys.platform == "linux":
        held = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
        _, hard = resource.getrlimit(resource.RLIMIT_DATA)
        resource.setrlimit(resource.RLIMIT_DATA, (held + MOST_BYTES, hard))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=f"by default all: {', '.join(TARGETS)}")
    parser.add_argument("--count", type=int, default=100, help="inputs for each target")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    faulthandler.enable()
    faulthandler.register(signal.SIGALRM, chain=True)
    logging.disable()
    warnings.simplefilter("error", RuntimeWarning)
    os.environ["STOKER_CACHE"] = os.devnull  # No index is kept, so nothing needs to wait for a new file time.
    files._CLOCK_TICK_NS = 0
    folder, total = Path(tempfile.mkdtemp(prefix="stoker-fuzz-")), Counter()
    print(f"Working in {folder}", flush=True)
    for name in options.targets or TARGETS:
        (folder / name).mkdir()
        with chdir(folder / name):
            total += (outcomes := fuzz(name, options.count, options.seed, folder))
        print(f"{name}: {_summary(outcomes)}", flush=True)
    signal.alarm(0)
    print(f"all: {_summary(total)}")
    if not total["failed"]:
        shutil.rmtree(folder)
    return int(total["failed"] > 0)


def _summary(outcomes):
    return ", ".join(f"{outcomes[outcome]} {outcome}" for outcome in ("data", "refused", "failed"))


if __name__ == "__main__":
    sys.exit(main())
