"""Runs a `rowbank` command, and prints how long it took and how much this process grew."""

import json
import sys
import time
from pathlib import Path

from rowbank.cli import app


def mebibytes(figure):
    return int(Path("/proc/self/status").read_text().partition(f"{figure}:")[2].split()[0]) / 1024


if __name__ == "__main__":
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again. It counts mapped files.
    before, started = mebibytes("VmRSS"), time.perf_counter()
    app(sys.argv[1:], standalone_mode=False)
    print(json.dumps([time.perf_counter() - started, mebibytes("VmHWM") - before]))
