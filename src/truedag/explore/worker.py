"""The worker process. Running handlers here lets the server kill a job that times out.

Each input line is a job, or blank to cancel the current job. Each job writes one output line.
"""

import json
import os
import sys
import threading
from functools import partial
from queue import SimpleQueue

from truedag.explore.handlers import handle_request
from truedag.explore.requests import Request


class _JobCancelled(BaseException):
    """Derives from BaseException so that no estimator counts it as a failed fit."""


def _raise_if_cancelled(cancelled: threading.Event, fraction: float) -> None:
    if cancelled.is_set():
        raise _JobCancelled


def _read_jobs(jobs: SimpleQueue[tuple[bytes, threading.Event]]) -> None:
    cancelled = threading.Event()
    for line in sys.stdin.buffer:
        if line.strip():
            cancelled = threading.Event()
            jobs.put((line, cancelled))
        else:
            cancelled.set()
    os._exit(0)  # the server has exited


def main() -> None:
    """Run jobs from standard input until it closes."""
    jobs = SimpleQueue[tuple[bytes, threading.Event]]()
    threading.Thread(target=_read_jobs, args=(jobs,), daemon=True).start()
    while True:
        line, cancelled = jobs.get()
        endpoint, fields = json.loads(line)
        try:
            print(
                handle_request(
                    endpoint, Request(**fields), partial(_raise_if_cancelled, cancelled)
                ),
                flush=True,
            )
        except _JobCancelled:
            print("null", flush=True)


if __name__ == "__main__":
    try:
        main()
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)  # a normal exit would wait for the reader thread
