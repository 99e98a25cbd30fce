"""The peak memory of whole commands."""

import subprocess
import sys
import tempfile

GOAL = 500  # MB
# A fresh parent for each command, since a process only knows the peak of all its children.
PEAK = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "truedag", *sys.argv[1:]], check=True, capture_output=True)
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6)
"""
COMMANDS = (
    "analyze collider --n 1000 --replicates 200000",
    "sample collider --n 2000000 -o data.csv",
    "sample collider --n 2000000 -o data.parquet",
)


def run():
    rows = []
    for command in COMMANDS:
        with tempfile.TemporaryDirectory() as directory:
            peak = float(
                subprocess.check_output(
                    [sys.executable, "-c", PEAK, *command.split()], cwd=directory
                )
            )
        verdict = f"{GOAL} MB, {'met' if peak < GOAL else 'MISSED'}"
        rows.append({"command": f"`truedag {command}`", "peak": f"{peak:.0f} MB", "goal": verdict})
    return rows
