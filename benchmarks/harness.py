"""What a benchmark is made of.

A suite is a module in `benchmarks/suites` with a function `jobs(work)` that yields `Job`s. `work` is a
folder that survives between runs; a job's `prepare` fills it with seeded data.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent
PEERS = Path(os.environ.get("STOKER_PEERS", "~/.cache/stoker-peers")).expanduser()
KALDI = PEERS / "kaldi/bin"
PEER_PYTHON = str(PEERS / "bin/peer-python")
CNTK_PYTHON = str(PEERS / "bin/cntk-python")
STOKER = str(Path(sys.executable).with_name("stoker"))


@dataclass
class Command:
    """A shell command, timed as a whole process. Its memory is the peak of its largest process."""

    command: str
    cwd: Path | None = None

    def run(self, env):
        start = time.perf_counter()
        with tempfile.TemporaryFile() as log:
            shell = ["bash", "-eo", "pipefail", "-c", self.command]
            process = subprocess.Popen(shell, cwd=self.cwd, env=env, stdout=subprocess.DEVNULL, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
            if status:
                log.seek(0)
                raise RuntimeError(f"{self.command} failed:\n{log.read().decode()[-2000:]}")
        return {"seconds": seconds, "memory_mb": usage.ru_maxrss / 1024}


@dataclass
class Call:
    """A function of a file in `benchmarks/loops`, timed in a new process after a warm-up call.

    Imports are not counted; indexing is. The function may return a dict of further figures, of which
    `seconds` replaces the measured time and `work` (say, a count of frames) must agree between contenders.
    Its memory is the peak above the level after the warm-up.
    """

    file: str
    function: str
    arguments: dict
    warm_up: dict
    python: str = sys.executable

    def run(self, env):
        arguments = [json.dumps(values, default=str) for values in (self.warm_up, self.arguments)]
        command = [self.python, HERE / "timed.py", HERE / "loops" / self.file, self.function, *arguments]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{self.file}:{self.function} failed:\n{done.stderr[-2000:]}")
        return json.loads(done.stdout.splitlines()[-1])


@dataclass
class Job:
    """One workload. `target` is how many times faster than the fastest peer stoker should be."""

    name: str
    title: str
    stoker: Command | Call
    peers: dict[str, Command | Call] = field(default_factory=dict)
    target: float | None = None
    prepare: Callable[[], object] | None = None
    inputs: list[Path] = field(default_factory=list)  # Files or folders whose bare reading is timed too.


def once(folder, make):
    """Fill `folder` with `make(folder)`, unless an earlier run has."""
    if not (folder / ".done").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        make(folder)
        (folder / ".done").touch()


def reading_time(inputs):
    files = [file for top in inputs for file in [top, *top.rglob("*")] if file.is_file()]
    buffer, start = bytearray(1 << 20), time.perf_counter()
    for file in files:
        with open(file, "rb", buffering=0) as stream:
            while stream.readinto(buffer):
                pass
    return time.perf_counter() - start


def run_once(contender):
    env = dict(os.environ, PATH=f"{KALDI}{os.pathsep}{os.environ['PATH']}")
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as empty:  # No run finds an index cached.
        return contender.run(dict(env, STOKER_CACHE=empty))


def median(results):
    """Return the run of median time, with the range of all."""
    results = sorted(results, key=lambda result: result["seconds"])
    return {**results[len(results) // 2], "range": [results[0]["seconds"], results[-1]["seconds"]]}


def measure(job, repeats, peers=True):
    """Return the job's figures. Every peer runs once; then stoker and the fastest take turns, and medians count."""
    if job.prepare:
        job.prepare()
    reading = min(reading_time(job.inputs) for _ in range(2)) if job.inputs else None
    ours = [run_once(job.stoker)]
    theirs = {name: [run_once(peer)] for name, peer in job.peers.items() if peers}
    for name, [result] in theirs.items():
        if result.get("work") != ours[0].get("work"):
            raise RuntimeError(
                f"{job.name}: stoker did {ours[0].get('work')}, but {name} {result.get('work')}"
            )
    fastest = min(theirs, key=lambda name: theirs[name][0]["seconds"], default=None)
    for _ in range(repeats - 1):
        ours.append(run_once(job.stoker))
        if fastest:
            theirs[fastest].append(run_once(job.peers[fastest]))
    medians = {name: median(results) for name, results in theirs.items()}
    return {
        "title": job.title,
        "target": job.target,
        "reading": reading,
        "stoker": median(ours),
        "peers": medians,
    }
