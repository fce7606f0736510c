"""An HTTP server that stops when its task is cancelled, and leaves signals to the service that owns it."""

import ipaddress
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import anyio
import structlog
import uvicorn
from starlette.applications import Starlette

from swe_events.errors import RunError

log = structlog.get_logger(__name__)


class _Server(uvicorn.Server):
    """A uvicorn server that installs no signal handlers."""

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


def is_loopback(host: str) -> bool:
    """Whether a server that binds this address can be reached only from this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int, config_key: str) -> socket.socket:
    """Open a listening TCP socket. If that fails, the error tells the user to change `config_key`."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise RunError(f"cannot listen on {host}:{port} ({error.strerror}); choose another {config_key}") from error
    # Turn off Nagle's algorithm for accepted connections, or a reply's second packet waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def serve_http(app: Starlette, listener: socket.socket) -> None:
    """Serve the app on this socket until cancelled."""
    server = _Server(
        uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", timeout_graceful_shutdown=0)
    )

    async def run() -> None:
        with anyio.CancelScope(shield=True):
            await server.serve([listener])

    log.info("listening", address=listener.getsockname()[:2])
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        try:
            await anyio.sleep_forever()
        finally:
            server.should_exit = True
