"""Running a task in its job's folder, from which the paths in Kaldi's lists and commands start.

A worker may serve other jobs at the same time, so it never changes its own folder. If it is elsewhere, a
child process runs the task.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from contextlib import suppress
from typing import Any

import cloudpickle

from stoker.core.errors import StokerError


def run_in(folder: str, run: Callable[[], Any]) -> Any:
    """Return `run()`, called in `folder`."""
    if not os.path.isdir(folder):
        raise StokerError(f"a worker cannot enter {folder}. All must share the file system.")
    with suppress(OSError):  # Its own folder may be gone.
        if os.path.samefile(folder, os.getcwd()):
            folder = ""
    return _run_in_child(folder, run) if folder else run()


def _run_in_child(folder: str, run: Callable[[], Any]) -> Any:
    with tempfile.TemporaryFile() as answer:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__, str(answer.fileno())],
            input=cloudpickle.dumps(run),
            cwd=folder,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            pass_fds=[answer.fileno()],
        )
        if done.returncode:
            raise BrokenExecutor(f"the process of a task ended with the status {done.returncode}")
        answer.seek(0)
        result, error = pickle.load(answer)
    if error is not None:
        raise error
    return result


def _serve(descriptor: int) -> None:
    outcome: tuple[Any, Exception | None]
    try:
        outcome = pickle.loads(sys.stdin.buffer.read())(), None
    except Exception as error:
        if not isinstance(error, StokerError):
            error.add_note(traceback.format_exc())
        outcome = None, error
    with open(descriptor, "wb") as answer:
        cloudpickle.dump(outcome, answer)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
