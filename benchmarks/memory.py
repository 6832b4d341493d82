"""Run a fedloom command, and print its seconds and the peak memory of all its processes (Linux).

python benchmarks/memory.py run --data fashion-mnist --rounds 2
"""

import contextlib
import subprocess
import sys
import time

import psutil


def watch(*arguments):
    """Seconds, and GB of proportional set size."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(
        [sys.executable, "-m", "fedloom", *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    while True:
        with contextlib.suppress(psutil.TimeoutExpired):
            if process.wait(0.5):
                sys.exit(f"fedloom {arguments} failed")
            return time.perf_counter() - started, peak / 1e9
        with contextlib.suppress(psutil.NoSuchProcess):
            family = (process, *process.children(recursive=True))
            peak = max(peak, sum(each.memory_full_info().pss for each in family))


if __name__ == "__main__":
    print("{:.1f} s, {:.2f} GB".format(*watch(*sys.argv[1:])))
