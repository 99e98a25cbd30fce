"""The server's startup and shutdown."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import uvicorn

from truedag.errors import TruedagError, escape_control_characters
from truedag.explore.app import create_app
from truedag.explore.loading import load_within_limits, read_spec_text
from truedag.explore.worker_pool import WorkerPool

HOST = "127.0.0.1"
# Browsers store drafts by port, and addresses contain it, so it should survive a restart.
DEFAULT_PORTS = range(8642, 8652)


def serve_page(source: str, port: int | None, on_ready: Callable[[str], None]) -> None:
    """Serve `source` until SIGINT, on `port` or one of `DEFAULT_PORTS`; call `on_ready(url)`."""
    text = read_spec_text(source)
    load_within_limits(text)
    with _create_listener(port) as listener:
        asyncio.run(
            _run_server(escape_control_characters(Path(source).stem), text, listener, on_ready)
        )


def _create_listener(port: int | None) -> socket.socket:
    if port is None:
        for default_port in DEFAULT_PORTS:
            with suppress(TruedagError):
                return _create_listener(default_port)
        port = 0  # any free port
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0].lower()
        hint = "Choose another port, or omit --port to use a free one."
        raise TruedagError(f"cannot listen on port {port}: {cause}", hint=hint) from None
    # Nagle's algorithm would delay a response's body by up to 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Server(uvicorn.Server):
    pool: WorkerPool

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self.pool.stop_workers()  # first, so that no request is pending
        await super().shutdown(sockets)


async def _run_server(
    name: str, text: str, listener: socket.socket, on_ready: Callable[[str], None]
) -> None:
    pool = WorkerPool()
    config = uvicorn.Config(
        create_app(name, text, pool),
        log_level="error",
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=2,
    )
    server = _Server(config)
    server.pool = pool
    try:
        await pool.start_workers()
        await pool.prefetch_preview(text)
        on_ready(f"http://{HOST}:{listener.getsockname()[1]}/")
        await server.serve([listener])
    finally:
        await pool.stop_workers()
