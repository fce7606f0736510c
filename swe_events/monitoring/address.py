"""The monitor's listening socket and token, and the dashboard's URL."""

import os
import secrets
import socket
from contextlib import suppress
from urllib.parse import quote

from swe_events.config.monitor_settings import DEFAULT_MONITOR_PORT, MonitorConfig
from swe_events.errors import RunError
from swe_events.service.http import is_loopback, listen

TOKEN = "SWE_EVENTS_MONITOR_TOKEN"
"""The environment variable with the user's token, which guards `/metrics` too."""
GENERATED_TOKEN = "SWE_EVENTS_GENERATED_MONITOR_TOKEN"
"""The variable in which `run` hands its monitor a token, so that the address outlasts a restart."""


def listen_for_browsers(config: MonitorConfig) -> socket.socket:
    """Listen on `monitor.port`. If that is unset, try the default port, then fall back to any free one."""
    if config.port is None:
        with suppress(RunError):
            return listen(config.host, DEFAULT_MONITOR_PORT, "monitor.port")
    return listen(config.host, config.port or 0, "monitor.port")


def monitor_token(config: MonitorConfig) -> str | None:
    """The token that the monitor's data needs: the user's, or else a new one if it binds beyond loopback."""
    given = os.environ.get(TOKEN) or os.environ.get(GENERATED_TOKEN)
    return given or (None if is_loopback(config.host) else secrets.token_urlsafe(24))


def page_url(host: str, port: int, token: str | None = None) -> str:
    """The URL to open in a browser. A wildcard address is shown as loopback."""
    host = "127.0.0.1" if host in ("0.0.0.0", "::") else host
    address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    return f"{address}/?token={quote(token, safe='')}" if token else address
