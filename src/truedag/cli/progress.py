"""A progress bar on standard error, which appears only once work has taken a second."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

lazy from rich.console import Console
lazy from rich.progress import Progress

_DELAY = 1.0
_REFRESH = 0.1


@contextmanager
def show_progress(label: str) -> Iterator[Callable[[float], None]]:
    """Yield a callback that takes the completed fraction. Until then the bar is indeterminate."""
    fractions: list[float | None] = [None]
    finished = threading.Event()

    def render_progress() -> None:
        if finished.wait(_DELAY):
            return
        console = Console(stderr=True)
        with Progress(console=console, transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(label, total=None)
            while not finished.wait(_REFRESH):
                if fractions[0] is not None:
                    bar.update(task, total=1.0, completed=fractions[0])

    render_thread = threading.Thread(target=render_progress, daemon=True)
    if sys.stderr.isatty():
        render_thread.start()
    try:
        yield lambda fraction: fractions.__setitem__(0, fraction)
    finally:
        finished.set()
        if render_thread.is_alive():
            render_thread.join()
