"""Parallel execution on local threads or on any executor. Results never depend on which."""

import os
import sys
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController
lazy import cloudpickle

from truedag.errors import TruedagError

type ProgressCallback = Callable[[float], None]  # receives the completed fraction

MAX_WORKERS = 1_024


@dataclass(frozen=True)
class Workers:
    """Where tasks run, and who is notified of progress.

    Attributes
    ----------
    threads
        The number of local threads; None for one per core.
    executor
        Replaces the local threads. Tasks are sent to it with cloudpickle.
    progress
        Called with the completed fraction.
    """

    threads: int | None = None
    executor: Executor | None = None
    progress: ProgressCallback | None = None

    def __post_init__(self) -> None:
        threads = 1 if self.threads is None else self.threads
        if isinstance(threads, bool) or threads not in range(1, MAX_WORKERS + 1):
            raise TruedagError(
                f"workers must be an integer from 1 to {MAX_WORKERS:,}, not {threads!r}"
            )
        if self.progress is not None and not callable(self.progress):
            raise TruedagError(
                "progress must be a function", hint="It receives the completed fraction."
            )
        if self.executor is not None and not isinstance(self.executor, Executor):
            hint = "For Dask, pass client.get_executor(pure=False)."
            raise TruedagError("executor must be a concurrent.futures.Executor", hint=hint)

    @property
    def thread_count(self) -> int:
        """The number of local threads."""
        return int(self.threads or os.process_cpu_count() or 1)

    def report_progress(self, fraction: float) -> None:
        """Pass the completed `fraction` to the callback, if there is one."""
        if self.progress:
            self.progress(fraction)

    def map_unordered[Item, Result](
        self, function: Callable[[Item], Result], items: list[Item]
    ) -> Generator[tuple[int, Result]]:
        """Yield each item's index and result, in order of completion."""
        if not self.executor and (self.thread_count == 1 or len(items) == 1):
            yield from enumerate(map(function, items))
            return
        pool = self.executor or ThreadPoolExecutor(self.thread_count, "truedag")
        task = (
            partial(_run_pickled, cloudpickle.dumps(function))
            if self.executor
            else partial(_run_task, function)
        )
        indices: dict[Future[Any], int] = {}
        try:
            with _report_executor_failure():
                indices |= ((pool.submit(task, item), index) for index, item in enumerate(items))
            for future in as_completed(indices):
                with _report_executor_failure():
                    result, error = future.result()
                if error:
                    raise error
                yield indices.pop(future), result
        finally:  # without waiting, so that Ctrl-C takes effect at once
            for future in indices:
                future.cancel()


@contextmanager
def _report_executor_failure() -> Iterator[None]:
    """Convert any exception to a TruedagError. Tasks return theirs, so it is the executor's."""
    try:
        yield
    except Exception as error:
        message = f"the executor lost its scheduler or its workers ({type(error).__name__})"
        raise TruedagError(
            f"{message}; restart it and run again, which resumes any checkpoint"
        ) from error


def _run_task(function: Callable[[Any], Any], item: Any) -> tuple[Any, Exception | None]:
    try:
        return function(item), None
    except Exception as error:
        return None, error


def _run_pickled(function: bytes, item: Any) -> tuple[Any, Exception | None]:
    with limit_blas_threads():
        return _run_task(lambda argument: cloudpickle.loads(function)(argument), item)


@cache
def _get_threadpool_controller(has_scipy: bool) -> ThreadpoolController:
    # Freeing one large block teaches glibc to keep freed memory. It would otherwise hand each
    # batch's arrays back to the system and fault them in again, which can cost more than the work.
    np.empty(31 << 20, np.uint8)
    return ThreadpoolController()


_lock = threading.Lock()
_limits: list[Any] = []


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, as batches run in parallel. Safe to nest and to overlap."""
    with _lock:
        # SciPy brings a BLAS of its own, which a controller made earlier does not know.
        _limits.append(
            _get_threadpool_controller("scipy.linalg" in sys.modules).limit(
                limits=1, user_api="blas"
            )
        )
    try:
        yield
    finally:
        with _lock:
            _limits.pop().restore_original_limits()
