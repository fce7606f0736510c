"""A node over HTTP: the server's routes, and the controller's client for them.

A node delivers weights to one machine's engines. The `Node` protocol in node.py says what each call does.
"""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread
import httpx
from pydantic import BaseModel, TypeAdapter
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from swe_events.engines.client import RankChecksums, ServerInfo
from swe_events.engines.errors import EngineRefused, EngineUnavailable
from swe_events.engines.sglang.audit import Findings
from swe_events.errors import RunError, one_line, root_cause
from swe_events.service.admin_key import has_bearer_token
from swe_events.store.documents import MAX_DOCUMENT_BYTES
from swe_events.weight_sync.node import EngineReport, LocalNode, NodeLost
from swe_events.weight_sync.pieces import Piece
from swe_events.weights.chain import ChainHop

_REFUSED = 422
"""The HTTP status for a `RunError`, such as bad weights. The client turns any other failure into `NodeLost`."""
_REPORTS = TypeAdapter(list[EngineReport])
_HEARTBEAT_S = 2


class _Copy(BaseModel):
    peer: str
    piece: Piece


class _Apply(BaseModel):
    audit: bool


class _ForEngine(BaseModel):
    """The arguments of a `Follower`'s methods."""

    version: int
    base: int = 0
    ranks: list[RankChecksums] = []
    server_info: ServerInfo | None = None


def node_app(node: LocalNode, key: str) -> Starlette:
    """The HTTP app that serves `node` to the controller and to other nodes. Every route needs the admin `key`."""

    async def ping(_: Request) -> None:
        pass

    async def version(_: Request) -> int | None:
        return await node.version()

    async def needed(request: Request) -> list[str]:
        return await node.needed_keys(ChainHop.model_validate_json(await request.body()))

    async def piece(request: Request) -> Response:
        wanted = Piece.model_validate(dict(request.query_params))
        return Response(await anyio.to_thread.run_sync(node.shard_cache.get, wanted))

    async def download(request: Request) -> None:
        await node.download(Piece.model_validate_json(await request.body()))

    async def copy(request: Request) -> bool:
        body = _Copy.model_validate_json(await request.body())
        return await node.copy_from(body.peer, body.piece)

    async def stage(request: Request) -> None:
        await node.stage(ChainHop.model_validate_json(await request.body()))

    async def apply(request: Request) -> Any:
        body = _Apply.model_validate_json(await request.body())
        return _REPORTS.dump_python(await node.apply(body.audit))

    async def folder(request: Request) -> str:
        return str(await node.folder(_ForEngine.model_validate_json(await request.body()).version))

    async def audit_ranks(request: Request) -> Findings:
        body = _ForEngine.model_validate_json(await request.body())
        assert body.server_info
        return await node.audit_ranks(body.version, body.ranks, body.server_info)

    async def rank_patches(request: Request) -> list[str]:
        body = _ForEngine.model_validate_json(await request.body())
        return list(map(str, await node.write_rank_patches(body.base, body.version) or ()))

    def route(handler: Callable[[Request], Awaitable[Any]]) -> Route:
        """Serve a handler at `/<its name>`, checking the key and turning exceptions into error responses."""

        async def guarded(request: Request) -> Response:
            if not has_bearer_token(request.headers, key):
                return PlainTextResponse("it refuses our admin key; set the same SGLANG_ADMIN_API_KEY for both", 401)
            try:
                result = await handler(request)
            except Exception as error:
                cause = root_cause(error)
                return PlainTextResponse(
                    one_line(cause), _REFUSED if isinstance(cause, RunError | EngineRefused) else 500
                )
            return result if isinstance(result, Response) else JSONResponse(result)

        return Route(f"/{handler.__name__}", guarded, methods=["GET" if handler is piece else "POST"])

    handlers: list[Callable[[Request], Awaitable[Any]]] = [ping, version, needed, piece, download, copy, stage, apply]
    handlers += [folder, audit_ranks, rank_patches]
    return Starlette(routes=[route(handler) for handler in handlers], max_body_size=MAX_DOCUMENT_BYTES)


class RemoteNode:
    """A `Node` and `Follower` in another process, reached through the routes of `node_app`."""

    def __init__(self, url: str, http: httpx.AsyncClient) -> None:
        self.url = url
        self._http = http

    async def version(self) -> int | None:
        staged: int | None = await self._call("version")
        return staged

    async def needed_keys(self, hop: ChainHop) -> list[str]:
        return list(await self._call("needed", hop))

    async def download(self, piece: Piece) -> None:
        await self._call("download", piece)

    async def copy_from(self, peer: str, piece: Piece) -> bool:
        return bool(await self._call("copy", _Copy(peer=peer, piece=piece)))

    async def stage(self, hop: ChainHop) -> None:
        await self._call("stage", hop)

    async def apply(self, audit: bool) -> list[EngineReport]:
        return _REPORTS.validate_python(await self._call("apply", _Apply(audit=audit)))

    async def folder(self, version: int) -> Path:
        return Path(await self._call_for_engine("folder", _ForEngine(version=version)))

    async def audit_ranks(self, version: int, ranks: list[RankChecksums], server_info: ServerInfo) -> Findings:
        body = _ForEngine(version=version, ranks=ranks, server_info=server_info)
        return Findings(*await self._call_for_engine("audit_ranks", body))

    async def write_rank_patches(self, base: int, version: int) -> list[Path] | None:
        paths = await self._call_for_engine("rank_patches", _ForEngine(version=version, base=base))
        return list(map(Path, paths)) or None

    async def _call_for_engine(self, route: str, body: _ForEngine) -> Any:
        """Like `_call`, but a failure counts as that of the engine."""
        try:
            return await self._call(route, body)
        except NodeLost as error:
            raise EngineUnavailable(str(error)) from error
        except RunError as error:
            raise EngineRefused(f"on node {self.url}, {error}") from error

    async def _call(self, route: str, body: BaseModel | None = None) -> Any:
        """POST to a route and return its JSON. Status 422 raises `RunError`, and any other failure `NodeLost`.

        Staging a large model takes minutes, so the call has no timeout. Concurrent pings detect a frozen node.
        """

        async def keep_pinging() -> None:
            while True:
                await anyio.sleep(_HEARTBEAT_S)
                await self._http.post(f"{self.url}/ping")

        try:
            async with anyio.create_task_group() as heartbeat:
                heartbeat.start_soon(keep_pinging)
                content = body.model_dump_json() if body else None
                response = await self._http.post(f"{self.url}/{route}", content=content, timeout=None)
                heartbeat.cancel_scope.cancel()
        except* httpx.HTTPError as errors:
            raise NodeLost(f"node {self.url}: {one_line(root_cause(errors))}") from None
        if response.status_code == _REFUSED:
            raise RunError(response.text)
        if response.status_code != 200:
            raise NodeLost(f"node {self.url}: {response.text[:300]}")
        return response.json()
