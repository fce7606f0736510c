"""The HTTP client for servers inside the cluster, such as engines, which are never reached through a proxy."""

import os
from collections import defaultdict

import httpx

from swe_events.service.admin_key import ENGINE_KEY, admin_key

# Drop idle connections after 2 s. Servers close them after 5 s, which could break a request just being sent.
_LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=2)
ORDINARY_ROUTES = ("/generate", "/model_info", "/server_info", "/ready")
"""SGLang takes only its `--api-key` on these, and not its admin key."""


class ManyConnections(httpx.AsyncBaseTransport):
    """A transport for thousands of requests in flight, whose responses are read whole.

    httpx's own pool looks at every connection for each request. Here each request takes an idle pool of one.
    """

    def __init__(self) -> None:
        self._tls = httpx.create_ssl_context(trust_env=False)
        self._idle: defaultdict[bytes, list[httpx.AsyncHTTPTransport]] = defaultdict(list)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        idle = self._idle[request.url.netloc]
        transport = idle.pop() if idle else httpx.AsyncHTTPTransport(self._tls, limits=_LIMITS, trust_env=False)
        try:
            response = await transport.handle_async_request(request)
            await response.aread()
            return response
        finally:
            idle.append(transport)

    async def aclose(self) -> None:
        for idle in self._idle.values():
            for transport in idle:
                await transport.aclose()


def cluster_client(
    timeout_s: float, *, admin: bool, transport: httpx.AsyncBaseTransport | None = None
) -> httpx.AsyncClient:
    """An HTTP client that ignores proxy variables. With `admin`, it sends the key that weight updates require."""
    engine_key = os.environ.get(ENGINE_KEY)
    main_key = admin_key() if admin else engine_key

    def authorise(request: httpx.Request) -> httpx.Request:
        key = engine_key if engine_key and request.url.path in ORDINARY_ROUTES else main_key
        if key:
            request.headers.setdefault("authorization", f"Bearer {key}")
        return request

    return httpx.AsyncClient(
        headers={"content-type": "application/json"},
        auth=authorise,
        timeout=httpx.Timeout(timeout_s, connect=5),
        limits=_LIMITS,
        transport=transport,
        trust_env=False,
    )
