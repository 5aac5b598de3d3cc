"""Whole processes that are killed, run out of disk, or get far more data than memory."""

import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest

import stoker as st
from tests.jobs.corpora import STOKER, contents, get, stoker, write_features, write_split
from tests.jobs.test_egs import write_numbered

pytestmark = pytest.mark.processes


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def started(stack, command, **options):
    process = stack.enter_context(subprocess.Popen(command, **options))
    stack.callback(process.kill)
    return process


@pytest.fixture
def cluster(tmp_path):
    """A scheduler and two workers on loopback, none with a dashboard: its address, and the workers by pid."""
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    worker = (
        "import asyncio, sys, distributed\n"
        "async def main():\n"
        f"    async with distributed.Worker(sys.argv[1], nthreads=1, dashboard=False, **{local}) as worker:\n"
        "        await worker.finished()\n"
        "asyncio.run(main())"
    )
    with ExitStack() as stack:
        own = distributed.LocalCluster(n_workers=0, scheduler_kwargs={"dashboard": False}, **local)
        address = stack.enter_context(own).scheduler_address
        (home := tmp_path / "home").mkdir()  # Not the job's folder.
        workers = [started(stack, [sys.executable, "-c", worker, address], cwd=home) for _ in range(2)]
        wait_for(lambda: len(own.scheduler.workers) == 2)
        yield address, {process.pid: process for process in workers}


@pytest.mark.parametrize("dying", ["worker", "task"])
def test_dask_gives_the_same_bytes_though_a_process_is_killed(tmp_path, monkeypatch, cluster, dying):
    address, workers = cluster
    monkeypatch.chdir(tmp_path)
    write_split(tmp_path)
    get(".", "local")
    get(".", "dask", scheduler=address)
    for name, options in {"local": {}, "dask": {"scheduler": address}}.items():
        st.egs.shuffle_all(f"{name}/cegs.*.ark", f"ark:{name}/mixed.JOB.ark", parts=3, **options)
        with st.indexing(**options):
            assert len(st.read_egs(f"{name}/mixed.*.ark")) == len(st.read_egs(f"{name}/cegs.*.ark"))
    source = st.read_kaldi(write_features(tmp_path / "in.ark", 60))
    st.convert(source, "local/a.ark", parts=6, compress=True, shuffle=True)

    pids = list(workers)

    def fatal(array, rng):
        """Kill the first process that comes to one record, in the middle of its part."""
        if round(float(array.mean())) == 40 and not os.path.exists("victim"):
            victim = os.getppid() if dying == "worker" else os.getpid()  # Each task is a worker's child.
            assert os.getppid() in pids
            was_writing = any(name.endswith(".part") and ".scp" in name for name in os.listdir("dask"))
            with open("victim", "w") as file:
                print(victim, was_writing, file=file)
            os.kill(victim, signal.SIGKILL)
            time.sleep(60)  # The task ends with its worker.
        return array

    (tmp_path / "victim").touch()  # Spares this process, which tries the function on a record.
    source = source.transform(data=[fatal])
    (tmp_path / "victim").unlink()
    st.convert(source, "dask/a.ark", parts=6, compress=True, shuffle=True, scheduler=address)
    victim, was_writing = (tmp_path / "victim").read_text().split()
    assert was_writing == "True" and (dying == "task" or workers[int(victim)].wait() == -signal.SIGKILL)
    assert contents(tmp_path / "dask") == contents(tmp_path / "local")


def test_a_killed_writer_leaves_the_old_output_and_the_next_run_tidies_up(tmp_path):
    source, out = write_features(tmp_path / "in.ark", 4000), tmp_path / "out"
    st.convert(speech := st.from_arrays(data=[1, 2]), out / "a.ark")
    before = contents(out)
    with ExitStack() as stack:
        writer = started(stack, [*STOKER, "convert", "ark:-", out / "a.ark"], stdin=subprocess.PIPE)
        writer.stdin.write(source.read_bytes() * 4)  # The pipe stays open, so the job cannot end.
        writer.stdin.flush()
        wait_for(lambda: any(path.stat().st_size for path in out.glob(".*.part")))
    assert {name: data for name, data in contents(out).items() if name[0] != "."} == before
    st.convert(speech, out / "a.ark")
    assert contents(out) == before


def test_a_dead_worker_process_is_an_error_that_leaves_no_drafts(tmp_path):
    parent = os.getpid()
    source = st.from_arrays(data=[1, 2]).map(lambda record: record if os.getpid() == parent else os._exit(1))
    with pytest.raises(st.StokerError, match="a worker died"):
        st.convert(source, tmp_path / "a.ark", parts=2, jobs=2)
    assert not contents(tmp_path)


@pytest.mark.parametrize("job", ["convert", "shuffle"])
def test_a_disk_that_takes_no_more_leaves_nothing(tmp_path, job):
    out = tmp_path / "out"
    if job == "convert":
        arguments = [
            "convert",
            write_features(tmp_path / "in.ark", 600),
            out / "a.tar",
            "--parts=2",
            "--jobs=2",
        ]
    else:
        arguments = ["egs", "shuffle-all", write_numbered(tmp_path / "in", [300], 2000), f"ark:{out}/a.ark"]
    done = stoker(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6)))
    assert done.returncode and "cannot write" in done.stderr and "Traceback" not in done.stderr
    assert not contents(out)


def peak_mb(*arguments):
    """Return the peak memory of a command. A child's `ru_maxrss` would start from that of this process."""
    program = (
        "import atexit, resource, stoker.cli; resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32)); "
        "atexit.register(lambda: print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])); "
        "stoker.cli.main()"
    )
    environment = {**os.environ, "LOCAL_WORLD_SIZE": "1000"}  # One thread, whose buffers soon are all there.
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return int(subprocess.run(command, env=environment, capture_output=True, check=True).stdout) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_at_ten_times_the_size(tmp_path):
    small, large = write_features(tmp_path / "1.ark", 250, frames=500), tmp_path / "10.ark"
    st.convert(st.read_kaldi(small), tmp_path / "compiled.ark", compress=True)
    large.write_bytes(small.read_bytes() * 10)  # 200 MB.
    peaks = [peak_mb("convert", "--compress", path, tmp_path / "out.ark") for path in (small, large)]
    assert peaks[1] < peaks[0] + 25


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_shuffle_of_more_data_than_memory_and_more_archives_than_descriptors(tmp_path):
    write_numbered(tmp_path / "in", [500], 2000)
    one = f"ark:{tmp_path}/in/0.ark"  # 4 MB.
    peaks = [
        peak_mb("egs", "shuffle-all", "--memory-mb=2", "--parts=2", *[one] * count, f"ark:{tmp_path}/JOB.ark")
        for count in (1, 40)
    ]
    assert peaks[1] < peaks[0] + 15
    assert sum(os.path.getsize(tmp_path / f"{part}.ark") for part in (1, 2)) == 40 * os.path.getsize(one[4:])


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_request_to_end_leaves_no_drafts(tmp_path, jobs):
    (tmp_path / "slow.py").write_text(
        "import time, numpy as np, stoker as st\n"
        "def wait(x, rng):\n"
        "    time.sleep(float(x[0, 0]))\n"
        "    return x\n"
        "arrays = [np.full((1 << 16, 32), i > 0, 'f4') for i in range(12)]\n"
        "source = st.from_arrays(x=arrays).transform(x=wait)\n"
    )
    command = [*STOKER, "convert", "python:slow.py:source", "kaldi:out", "--parts=2", f"--jobs={jobs}"]
    with ExitStack() as stack:
        job = started(stack, command, cwd=tmp_path, stderr=subprocess.PIPE)
        wait_for(lambda: any(tmp_path.glob("out/.x.?.scp.*.part")))
        job.terminate()
        assert (job.stderr.read(), job.wait()) == (b"", 128 + signal.SIGTERM)
    assert os.listdir(tmp_path / "out") == []


def test_a_request_to_end_leaves_no_copy_of_standard_input(tmp_path):
    with ExitStack() as stack:
        env = os.environ | {"TMPDIR": str(tmp_path)}
        job = started(stack, [*STOKER, "inspect", "-"], stdin=subprocess.PIPE, env=env)
        job.stdin.write(bytes(1 << 20))
        wait_for(lambda: any(tmp_path.glob("stdin-*")))
        job.terminate()
        assert job.wait() == 128 + signal.SIGTERM
    assert not any(tmp_path.glob("stdin-*"))
