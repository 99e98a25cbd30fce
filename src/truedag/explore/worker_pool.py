"""A pool of worker processes whose jobs can be cancelled or timed out."""

import asyncio
import json
import subprocess
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from truedag.errors import TruedagError
from truedag.explore.requests import TIMEOUT_SECONDS, Request

_WORKER_COUNT = 2  # so that a click need not wait for a report
_CANCEL_TIMEOUT_SECONDS = 3.0  # a worker that has not cancelled its job by then is replaced
# Loads the lazy imports and fills the caches.
_WARM_UP_REQUEST = {"text": "dag { x [exposure] y [outcome] x -> y }", "replicates": 2}
_MAX_CACHED_RESPONSES, _MAX_CACHED_BYTES = 200, 300_000
_PREFETCH_TIMEOUT_SECONDS = 2.0
_MAX_RESPONSE_BYTES = 1 << 29
# In its own process group, a worker does not receive the terminal's SIGINT.
_NEW_PROCESS_GROUP: dict[str, Any] = {
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
}


class WorkerPool:
    """Runs request handlers in subprocesses, using the line protocol of `worker`."""

    def __init__(self) -> None:
        self._idle_workers = asyncio.LifoQueue[Process | None]()  # None after the pool stops
        self._processes: set[Process] = set()
        self._background_tasks: set[asyncio.Task[None]] = set()
        self._stopped = False
        # Handlers are deterministic. The least recently used response comes first.
        self._responses: dict[str, bytes] = {}

    async def start_workers(self) -> None:
        """Spawn the workers, and return as soon as one is ready."""
        tasks = [self._create_background_task(self._spawn_worker()) for _ in range(_WORKER_COUNT)]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()

    async def stop_workers(self) -> None:
        """Kill the workers. Pending and later jobs raise `TruedagError`."""
        self._stopped = True
        self._idle_workers.put_nowait(None)
        for background_task in self._background_tasks:
            background_task.cancel()
        await asyncio.gather(*self._background_tasks, return_exceptions=True)
        await asyncio.gather(*map(self._kill_worker, list(self._processes)))

    async def run_job(self, endpoint: str, request: Request) -> bytes:
        """Return a worker's JSON response. Cancelling the coroutine cancels the job."""
        line = json.dumps([endpoint, request.model_dump()])
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                response = self._responses.pop(line, None) or await self._send_job(line)
        except TimeoutError:
            raise TruedagError(
                f"the computation exceeded the page's limit of {TIMEOUT_SECONDS:g} seconds",
                hint="Lower n, drop a slow candidate, or run truedag analyze.",
            ) from None
        if len(line) + len(response) <= _MAX_CACHED_BYTES:
            self._responses[line] = response
            if len(self._responses) > _MAX_CACHED_RESPONSES:
                del self._responses[next(iter(self._responses))]
        return response

    async def prefetch_preview(self, text: str) -> None:
        """Cache the responses that the page needs first for `text`, unless they are slow."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_PREFETCH_TIMEOUT_SECONDS):
                outline = json.loads(await self.run_job("outline", Request(text=text)))
                if outline.get("runs"):
                    state = {"n": outline["n"], "adjust": outline["adjusted"]}
                    request = Request(text=text, replicates=outline["previewReplicates"], **state)
                    await self.run_job("analysis", request)

    async def _send_job(self, line: str) -> bytes:
        worker = await self._idle_workers.get()
        if worker is None or self._stopped:
            self._idle_workers.put_nowait(None)
            raise TruedagError("truedag explore has stopped")
        try:
            return await self._exchange_lines(worker, line)
        except asyncio.CancelledError:
            self._create_background_task(self._cancel_job(worker))
            raise
        except EOFError:
            self._create_background_task(self._replace_worker(worker))
            hint = "See the terminal for its error."
            raise TruedagError("the worker process exited", hint=hint) from None

    async def _exchange_lines(self, worker: Process, line: str) -> bytes:
        """Write `line` and read the response, after which the worker is idle."""
        assert worker.stdin
        assert worker.stdout
        worker.stdin.write(f"{line}\n".encode())
        response = await worker.stdout.readuntil()  # raises an EOFError if the worker exits
        self._idle_workers.put_nowait(worker)
        return response

    async def _cancel_job(self, worker: Process) -> None:
        try:
            await asyncio.wait_for(self._exchange_lines(worker, ""), _CANCEL_TIMEOUT_SECONDS)
        except TimeoutError, EOFError:
            await self._replace_worker(worker)

    async def _replace_worker(self, worker: Process) -> None:
        await self._kill_worker(worker)
        await self._spawn_worker()

    async def _spawn_worker(self) -> None:
        # -P keeps the working directory off the import path.
        command = (sys.executable, "-P", "-m", "truedag.explore.worker")
        worker = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, limit=_MAX_RESPONSE_BYTES, **_NEW_PROCESS_GROUP
        )
        self._processes.add(worker)
        try:
            await self._exchange_lines(worker, json.dumps(["analysis", _WARM_UP_REQUEST]))
        except EOFError:
            raise TruedagError("the page's worker process did not start") from None

    async def _kill_worker(self, worker: Process) -> None:
        assert worker.stdout
        if not worker.stdout.at_eof():  # otherwise it is already exiting
            with suppress(ProcessLookupError):
                worker.kill()
        await worker.wait()
        self._processes.discard(worker)

    def _create_background_task(
        self, background_task: Coroutine[None, None, None]
    ) -> asyncio.Task[None]:
        task = asyncio.create_task(background_task)
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)
        if self._stopped:
            task.cancel()
        return task
