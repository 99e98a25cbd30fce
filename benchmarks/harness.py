"""Timing helpers that every benchmark shares."""

import os
import shutil
import subprocess
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    """Times in seconds, for each `unit`. The goal is the least `theirs / ours` that we accept."""

    workload: str
    peer: str
    ours: float
    theirs: float | None  # None where the peer is not installed, or there is none
    goal: float | None = None
    unit: str = "call"
    one_thread: float | None = None  # ours again, with one worker


def time_best_call(function, repeats=5):
    """The shortest wall time of a few calls, after one that warms imports and caches."""
    function()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def time_alternately(*timers, rounds=5):
    """Each timer's shortest time. They take turns, so that a slow spell of the machine hits all."""
    times = [[timer() for timer in timers] for _ in range(rounds)]
    return [None if None in each else min(each) for each in zip(*times, strict=True)]


def run_r_code(code):
    """The number that R code prints, or None if R is not installed. RSCRIPT overrides the PATH."""
    program = os.environ.get("RSCRIPT") or shutil.which("Rscript")
    if not program:
        return None
    done = subprocess.run([program, "-"], input=code, text=True, stdout=subprocess.PIPE, check=True)
    return float(done.stdout.split()[-1])
