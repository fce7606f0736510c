"""The proxy's HTTP server. Each episode has its own URL and API key, which work only while it runs.

Its clients are harnesses, which are external agent programs. An episode's `Session` samples and records the replies.
"""

import pkgutil
import secrets
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import anyio
import orjson
import structlog
from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from swe_events.errors import first_problem
from swe_events.events import Sampling
from swe_events.rollout.proxy.apis import CHAT_APIS, ChatApi, ChatRequest, Stream, chat_completions, messages
from swe_events.rollout.proxy.chat import Refusal
from swe_events.rollout.proxy.limits import LimitedSession, Reply
from swe_events.service.http import listen, serve_http

log = structlog.get_logger(__name__)

MAX_BODY_BYTES = 64 << 20
KEEP_ALIVE_S = 5
OVERRIDDEN_HEADER = "x-swe-events-overridden"
_NEUTRAL_SAMPLING = {"min_p": 0, "frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}
"""Sampling options that a run never applies, and the value at which each has no effect."""


class Endpoint(NamedTuple):
    """An episode's id in the proxy's URLs, and its API key."""

    episode: str
    key: str

    def root_url(self, origin: str) -> str:
        """The base URL for Anthropic's clients, which add `/v1` themselves."""
        return f"{origin}/episodes/{self.episode}"

    def base_url(self, origin: str) -> str:
        return f"{self.root_url(origin)}/v1"


class Proxy:
    """Routes each chat request to the session of its episode."""

    def __init__(self, address: str) -> None:
        self.address = address
        self._sessions: dict[str, tuple[str, LimitedSession]] = {}
        self._warned: set[str] = set()

    @property
    def origin(self) -> str:
        return f"http://{self.address}"

    @contextmanager
    def serving(self, session: LimitedSession) -> Iterator[Endpoint]:
        """Serve `session` at a new endpoint until the block ends."""
        endpoint = Endpoint(secrets.token_hex(8), f"sk-{secrets.token_hex(24)}")
        self._sessions[endpoint.episode] = endpoint.key, session
        try:
            yield endpoint
        finally:
            del self._sessions[endpoint.episode]

    def routes(self) -> list[Route]:
        routes = [Route("/episodes/{episode}/v1/models", self._list_models)]
        routes.append(Route("/episodes/{episode}/v1/messages/count_tokens", self._count_tokens, methods=["POST"]))
        for path, name in CHAT_APIS.items():
            handler = partial(self._serve_chat, pkgutil.resolve_name(name))
            routes.append(Route("/episodes/{episode}/v1/" + path, handler, methods=["POST"]))
        return routes

    async def _serve_chat(self, api: ChatApi, http: Request) -> Response:
        try:
            session, request = await self._read(api, http)
        except Refusal as refusal:
            return json_reply(api.error_body(refusal), refusal.status)
        overridden = _overridden_options(request.sampling, session.sampling)
        unreported = set(overridden) - self._warned
        if unreported:
            log.warning("a harness's sampling options are overridden by the run's", options=sorted(unreported))
            self._warned |= unreported
        return _Answer(api, session, request, {OVERRIDDEN_HEADER: ", ".join(overridden)} if overridden else {})

    async def _count_tokens(self, http: Request) -> Response:
        try:
            session, request = await self._read(messages.API, http)
            return json_reply({"input_tokens": await session.count_tokens(request.chat)})
        except Refusal as refusal:
            return json_reply(messages.error_body(refusal), refusal.status)

    async def _read(self, api: ChatApi, http: Request) -> tuple[LimitedSession, ChatRequest]:
        session = self._session_of(http)
        try:
            return session, api.read_request(await http.body())
        except ValidationError as error:
            raise Refusal(first_problem(error)) from error

    async def _list_models(self, http: Request) -> Response:
        self._session_of(http)
        model = {"id": "policy", "object": "model", "created": 0, "owned_by": "swe-events"}
        return json_reply({"object": "list", "data": [model]})

    def _session_of(self, http: Request) -> LimitedSession:
        """The key may come as OpenAI's clients send it, or as Anthropic's do."""
        key, session = self._sessions.get(http.path_params["episode"], ("", None))
        given = [http.headers.get("authorization", "").removeprefix("Bearer "), http.headers.get("x-api-key", "")]
        if not session or not any(secrets.compare_digest(each.encode(), key.encode()) for each in given):
            raise Refusal("this key does not open this episode, or the episode is over", "invalid_api_key", 401)
        return session


class _Answer(Response):
    """Samples a reply and sends it. If the client leaves first, sampling stops, and nothing of it is trained."""

    def __init__(self, api: ChatApi, session: LimitedSession, request: ChatRequest, headers: dict[str, str]) -> None:
        super().__init__()
        self._api = api
        self._session = session
        self._request = request
        self._own_headers = headers
        self._outcome: Reply | Refusal | None = None
        self._is_sampled = anyio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch_client() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch_client)
            tasks.start_soon(self._sample)
            response = await self._response()
            response.headers.update(self._own_headers)
            await response(scope, receive, send)
            tasks.cancel_scope.cancel()

    async def _sample(self) -> None:
        request = self._request
        try:
            self._outcome = await self._session.reply(
                request.chat, request.max_tokens, list(filter(None, request.stop))
            )
        except Refusal as refusal:
            self._outcome = refusal
        self._is_sampled.set()

    async def _response(self) -> Response:
        """A stream begins only after a while, so that most refusals can still have a status of their own."""
        respond = self._request.respond
        with anyio.move_on_after(KEEP_ALIVE_S if isinstance(respond, Stream) else None):
            await self._is_sampled.wait()
        if isinstance(self._outcome, Refusal):
            return json_reply(self._api.error_body(self._outcome), self._outcome.status)
        if isinstance(respond, Stream):
            return StreamingResponse(self._events(respond), media_type="text/event-stream")
        assert self._outcome
        return respond(self._outcome)

    async def _events(self, stream: Stream) -> AsyncIterator[bytes]:
        yield stream.opening
        while self._outcome is None:
            yield stream.keep_alive()
            with anyio.move_on_after(KEEP_ALIVE_S):
                await self._is_sampled.wait()
        yield (
            stream.error(self._outcome) if isinstance(self._outcome, Refusal) else b"".join(stream.reply(self._outcome))
        )


def _overridden_options(requested: Mapping[str, Any], sampling: Sampling) -> list[str]:
    """The requested sampling options that differ from the run's.

    They are ignored, since the trainer assumes that every token was sampled with the run's settings.
    """
    ours = _NEUTRAL_SAMPLING | sampling.model_dump(include={"temperature", "top_p", "top_k", "seed"})
    return sorted(name for name, value in ours.items() if requested.get(name) not in (None, value))


@asynccontextmanager
async def open_proxy(host: str, port: int = 0, more_routes: Sequence[Route] = ()) -> AsyncIterator[Proxy]:
    """Run the proxy's server until the block ends. Port 0 picks a free port."""
    with listen(host, port, "proxy.port" if port else "proxy.host") as listener:
        proxy = Proxy(f"{host}:{listener.getsockname()[1]}")
        handlers: Any = {Refusal: _refuse, ClientDisconnect: _refuse, 404: _no_such_route}
        app = Starlette(
            routes=[*proxy.routes(), *more_routes], exception_handlers=handlers, max_body_size=MAX_BODY_BYTES
        )
        async with anyio.create_task_group() as background:
            background.start_soon(serve_http, app, listener)
            yield proxy
            background.cancel_scope.cancel()


def json_reply(body: Any, status: int = 200) -> Response:
    return Response(orjson.dumps(body), status, media_type="application/json")


async def _refuse(_: Request, error: Exception) -> Response:
    """Answer an error outside any chat API, in OpenAI's format."""
    refusal = error if isinstance(error, Refusal) else Refusal("the request broke off")
    return json_reply(chat_completions.error_body(refusal), refusal.status)


async def _no_such_route(http: Request, _: Exception) -> Response:
    return await _refuse(http, Refusal(f"the proxy serves only {', '.join(CHAT_APIS)} and models", "not_found", 404))
