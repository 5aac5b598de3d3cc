"""Running a task in its job's folder, from which the paths in Kaldi's lists and commands start.

A worker may serve other jobs at the same time, so it never changes its own folder. If it is elsewhere, a
child process runs the task.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from typing import Any

import cloudpickle

from stoker.core.errors import StokerError

_ATTEMPTS = 3  # For a child that is killed, as Dask allows for a worker.


def run_in(folder: str, run: Callable[[], Any]) -> Any:
    """Return `run()`, called in `folder`."""
    if not os.path.isdir(folder):
        raise StokerError(f"a worker cannot enter {folder}. All must share the file system.")
    if os.path.samefile(folder, os.curdir):
        return run()
    for _ in range(_ATTEMPTS):
        with tempfile.TemporaryFile() as answer:
            if status := _run_child(folder, cloudpickle.dumps(run), answer.fileno()):
                continue
            answer.seek(0)
            result, error = pickle.load(answer)
        if error is not None:
            raise error
        return result
    raise StokerError(
        f"a task's process died {_ATTEMPTS} times (status {status}), perhaps for lack of memory. Run the job again."
    )


def _run_child(folder: str, task: bytes, answer: int) -> int:
    """Return the child's exit status. It ends with this process, which alone holds a pipe to it."""
    lifeline, own_end = os.pipe()
    try:
        return subprocess.run(
            [sys.executable, "-P", "-m", __name__, str(answer), str(lifeline)],
            input=task,
            cwd=folder,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            pass_fds=[answer, lifeline],
        ).returncode
    finally:
        os.close(lifeline)
        os.close(own_end)


def _serve(answer: int, lifeline: int) -> None:
    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    outcome: tuple[Any, Exception | None]
    try:
        outcome = pickle.loads(sys.stdin.buffer.read())(), None
    except Exception as error:
        if not isinstance(error, StokerError):
            error.add_note(traceback.format_exc())
        outcome = None, error
    with open(answer, "wb") as file:
        cloudpickle.dump(outcome, file)


if __name__ == "__main__":
    _serve(*map(int, sys.argv[1:]))
