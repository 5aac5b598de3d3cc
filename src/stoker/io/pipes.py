"""Shell commands as files to read or write. A command that fails is an error, and none outlives its block."""

import io
import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, cast

from stoker.core.errors import StokerError

_GRACE_SECONDS = 1.0


def _start(command: str, **pipes: Any) -> "subprocess.Popen[bytes]":
    try:
        # A session of its own lets one signal reach every stage of a pipeline.
        return subprocess.Popen(command, shell=True, start_new_session=True, **pipes)
    except (OSError, ValueError) as error:
        raise StokerError(f"cannot start the command {command!r}: {error}") from error


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """End the command and all that it started, first giving it the chance to clean up."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        if process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)


def _failure(command: str, status: int) -> str:
    outcome = f"was killed by signal {-status}" if status < 0 else f"failed with exit status {status}"
    return f"the command {command!r} {outcome}"


@contextmanager
def read_command(command: str) -> Iterator[io.BufferedReader]:
    """Give the output of `sh -c command`, and raise `StokerError` at the end if the command failed.

    Leaving the block before the output's end stops the command, and its status is then ignored.

    >>> with read_command("echo hello") as output:
    ...     output.read()
    b'hello\\n'
    """
    process = _start(command, stdout=subprocess.PIPE)
    output = cast(io.BufferedReader, process.stdout)
    try:
        try:
            yield output
        except StokerError as error:  # Data cut short is best explained by the command's own failure.
            with suppress(subprocess.TimeoutExpired):
                if status := process.wait(_GRACE_SECONDS / 5):
                    raise StokerError(f"{_failure(command, status)}; {error}") from error
            raise
        if not output.peek(1) and (status := process.wait()):
            raise StokerError(_failure(command, status))
    finally:
        _stop(process)
        output.close()


class _CommandInput(io.FileIO):
    """The pipe to a command, which blames that command, and no other, when it breaks."""

    command: str
    process: "subprocess.Popen[bytes]"

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            with suppress(subprocess.TimeoutExpired):
                if status := self.process.wait(_GRACE_SECONDS):
                    raise StokerError(_failure(self.command, status)) from None
            raise StokerError(f"the command {self.command!r} stopped reading its input early") from None


@contextmanager
def write_command(command: str, *, buffer_bytes: int = 1 << 16) -> Iterator[io.BufferedWriter]:
    """Give the input of `sh -c command`, and raise `StokerError` if the command fails or stops reading.

    An error inside the block stops the command, so that it cannot take part of its input for the whole.
    """
    reading, writing = os.pipe()
    with _CommandInput(writing, "w") as pipe:
        with io.FileIO(reading) as its_input:
            process = _start(command, stdin=its_input)
        pipe.command, pipe.process = command, process
        try:
            buffered: io.BufferedWriter = io.BufferedWriter(pipe, buffer_bytes)
            yield buffered
            buffered.close()
            if status := process.wait():
                raise StokerError(_failure(command, status))
        finally:
            _stop(process)
