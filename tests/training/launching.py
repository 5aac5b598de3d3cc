"""Starting ranks on this machine, which talk over the loopback interface."""

import multiprocessing
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 120

# Ranks are forked from a process that has imported the frameworks once, which saves seconds for each.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "numba", "lightning", "accelerate"])


def _loopback():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    interface = "lo0" if sys.platform == "darwin" else "lo"
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": interface}


def _as_rank(environment, function, arguments):
    os.environ.update(environment)
    sys.modules["torch"].set_num_threads(1)
    function(*arguments)


def ranks(count, function, *arguments):
    """Call `function` in the environment that torchrun sets, and return each rank's exit status."""
    shared = {**os.environ, **_loopback(), "WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    processes = [
        _context.Process(
            target=_as_rank, args=({**shared, "RANK": rank, "LOCAL_RANK": rank}, function, arguments)
        )
        for rank in map(str, range(count))
    ]
    deadline = time.monotonic() + PATIENCE_SECONDS
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
        assert not any(process.is_alive() for process in processes), "a rank hangs"
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
    return [process.exitcode for process in processes]


def torchrun(count, *arguments):
    """Return the exit status and the output of the real launcher."""
    loopback = _loopback()
    options = [
        f"--nproc-per-node={count}",
        "--master-addr=127.0.0.1",
        f"--master-port={loopback['MASTER_PORT']}",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env={**os.environ, **loopback}, **streams) as process:
        try:
            output, _ = process.communicate(timeout=PATIENCE_SECONDS)
        finally:
            process.terminate()  # It ends its ranks.
    return process.returncode, output
