"""Timing contenders side by side: calls in one process, and commands."""

import os
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

TRTFLOW = [sys.executable, "-m", "trtflow"]
POLYGRAPHY = [sys.executable, "-c", "from polygraphy.tools._main import main; exit(main())"]


def medians(calls, rounds=4, seconds=0.08):
    """Milliseconds. The contenders take turns, so that a drift hits all of them."""
    times = {name: [] for name in calls}
    for round_ in range(rounds + 1):
        for name, call in calls.items():
            end = time.perf_counter() + seconds
            while (start := time.perf_counter()) < end:
                call()
                if round_:
                    times[name].append(time.perf_counter() - start)
    return {name: float(np.median(each)) * 1e3 for name, each in times.items()}


def commands(title, every, at_once=1, **variables):
    """Print the wall time and the CPU time of some commands, and the end of any that fails."""
    variables = os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": "1"} | variables

    def run(command):
        done = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, env=variables
        )
        if done.returncode:
            print("    exit status", done.returncode, (done.stdout + done.stderr).strip()[-400:])

    def cpu():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    os.sync()  # or the last contender's files would be written out in this one's time
    start, used = time.perf_counter(), cpu()
    with ThreadPoolExecutor(at_once) as pool:
        list(pool.map(run, every))
    print(f"{title}: {time.perf_counter() - start:.2f} s, {cpu() - used:.0f} s of CPU", flush=True)
