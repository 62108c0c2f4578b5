"""The time and the memory of a Python process."""

import re
import subprocess
import sys
import time
from pathlib import Path


def get_peak_mb(pid="self"):
    """Not `ru_maxrss`, which a child inherits from its parent."""
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 / 1e6 if match else 0


def measure_process(*arguments, python=sys.executable, working_directory=None):
    """Return the seconds, the peak MB and the exit status of `python` with these arguments."""
    start_s, peak_mb = time.perf_counter(), 0
    streams = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
    command = [python, *map(str, arguments)]
    with subprocess.Popen(command, cwd=working_directory, **streams) as process:
        while process.poll() is None:
            peak_mb = max(peak_mb, get_peak_mb(process.pid))
            time.sleep(0.02)
    return time.perf_counter() - start_s, peak_mb, process.returncode
