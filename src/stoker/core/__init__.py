"""What every layer shares: ids, indexes, fetching bytes, batches, errors and the kernel decorator."""

import os

if os.name != "posix":
    raise ImportError("stoker runs on Linux and macOS: on Windows, use WSL 2")
