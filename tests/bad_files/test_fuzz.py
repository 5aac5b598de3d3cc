import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.bad_files.targets import TARGETS

COUNT = 60
SHARES = 3  # Each process pays for its imports, but several can run at once.


@pytest.mark.parametrize("share", range(SHARES))
def test_mutated_files_give_data_or_a_stoker_error(share):
    names = list(TARGETS)[share * len(TARGETS) // SHARES : (share + 1) * len(TARGETS) // SHARES]
    command = [sys.executable, "-m", "tests.bad_files.fuzz", f"--count={COUNT}", *names]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    report = done.stdout.decode(errors="replace")
    assert done.returncode == 0, report + done.stderr[-3000:].decode(errors="replace")
    assert re.findall(r"(?m)^(\S+): \d+ data, [1-9]\d* refused", report) == [*names, "all"]
