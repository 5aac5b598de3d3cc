import fcntl
import os
import sys
import time

import pytest

from stoker.core.errors import FormatError, StokerError
from stoker.io.pipes import read_command, write_command


def test_output_is_read_and_input_written(tmp_path):
    with write_command(f"cat > '{tmp_path}/copy'") as stream:
        stream.write(b"x" * 300_000)
    with read_command(f"cat '{tmp_path}/copy'") as stream:
        assert stream.read() == b"x" * 300_000


@pytest.mark.parametrize(("command", "outcome"), [("echo a; exit 3", "status 3"), ("kill -9 $$", "signal 9")])
def test_a_failed_reading_names_command_and_status(command, outcome):
    with pytest.raises(StokerError, match=outcome) as caught, read_command(command) as stream:
        stream.read()
    assert command in str(caught.value)


def test_a_failed_command_explains_data_that_is_cut_short():
    with pytest.raises(StokerError, match=r"status 4.*cut short"), read_command("echo a; exit 4") as stream:
        stream.read()
        raise FormatError("cut short")


@pytest.mark.parametrize(
    ("command", "outcome"),
    [("cat > /dev/null; exit 5", "status 5"), ("exit 6", "status 6"), ("true", "stopped")],
)
def test_a_failed_writing_is_an_error(command, outcome):
    with pytest.raises(StokerError, match=outcome), write_command(command) as stream:
        stream.write(bytes(1 << 21))


def test_leaving_early_stops_every_stage(tmp_path):
    lock, start = tmp_path / "lock", time.monotonic()
    script = "import fcntl, sys, time; fcntl.flock(f := open(sys.argv[1], 'w'), 2); "
    script += "print('a' * 9999, flush=True); time.sleep(99)"
    with read_command(f'{sys.executable} -c "{script}" {lock} | cat') as stream:
        stream.read(1)
    with open(lock) as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # Returns once the first stage is gone.
    assert time.monotonic() - start < 90


def test_an_error_does_not_let_the_command_finish(tmp_path):
    with pytest.raises(KeyError), write_command(f"cat > /dev/null && touch '{tmp_path}/done'") as stream:
        stream.write(b"part")
        raise KeyError
    assert not os.listdir(tmp_path)
