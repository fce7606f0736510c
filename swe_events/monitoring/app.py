"""The monitor's HTTP routes. `/`, `/metrics` and `/healthz` are public API; `/api/*` is internal to the dashboard."""

import os
import re
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

import anyio
import orjson
from anyio.to_thread import run_sync
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from swe_events.errors import RunError, first_problem, one_line, root_cause
from swe_events.monitoring import queries
from swe_events.monitoring.address import TOKEN
from swe_events.monitoring.drilldown import (
    NotInTheLog,
    episode_page,
    evaluation_page,
    held_out_episode_page,
    step_page,
    token_page,
)
from swe_events.monitoring.following import FollowedRun
from swe_events.monitoring.metrics import StateCollector
from swe_events.monitoring.state import MonitorState
from swe_events.service.admin_key import has_bearer_token
from swe_events.service.http import is_loopback

_PAGE = Path(__file__).with_name("page")
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # Require Trusted Types, so that the browser refuses to insert a string, such as model output, as HTML.
    "content-security-policy": "default-src 'self'; base-uri 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
_MAX_CONCURRENT_READS = 4
_READ_DEADLINE_S = 60

Endpoint = Callable[[Request], Awaitable[Response]]


class _Question(BaseModel):
    """The query parameters of every detail view but the search."""

    id: queries.Text = ""
    step: queries.Number = 0
    version: queries.Number = 0
    segment: queries.Number = 0
    start: queries.Number = 0


def monitor_app(state: MonitorState, others: Sequence[MonitorState] = (), token: str | None = None) -> Starlette:
    """Build the app that serves the dashboard, its JSON API and the Prometheus metrics.

    With a `token`, the API needs it. `/metrics` holds no task or answer, and needs it only if the user chose it.
    """
    read_slots = anyio.Semaphore(_MAX_CONCURRENT_READS)

    def require_token(request: Request) -> None:
        if token and not has_bearer_token(request.headers, token):
            raise HTTPException(401, "This monitor needs its token. Open the address that it printed.")

    async def overview(request: Request) -> Response:
        require_token(request)
        runs = [each.run for each in (state, *others) if each.run]
        # The dashboard fetches the curves again whenever this changes.
        serials = [(run.bus.run_id, queries.curves_serial(run.index.db), len(run.evaluations)) for run in runs]
        problems = [state.problem, *state.failed_sinks]
        problems += [f"A compared run: {other.problem}" for other in others if other.problem]
        return _json({"problems": list(filter(None, problems)), "run": state.overview(), "curves": str(serials)})

    async def curves(request: Request) -> Response:
        require_token(request)
        runs = [each.run for each in (state, *others) if each.run]
        async with read_slots:
            return _json([await _curves_of(run) for run in runs])

    async def metrics(request: Request) -> Response:
        if TOKEN in os.environ:
            require_token(request)
        return Response(generate_latest(StateCollector(state)), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def view(read: Callable[[FollowedRun, Any], Awaitable[Any]], question: type[BaseModel] = _Question) -> Endpoint:
        """Wrap a read of the index or the log as a JSON endpoint, with a deadline and a limit on concurrent reads."""

        async def endpoint(request: Request) -> Response:
            require_token(request)
            if state.detached or not state.run:
                raise HTTPException(503, state.detached)
            try:
                asked = question.model_validate({key: value for key, value in request.query_params.items() if value})
            except ValidationError as error:
                raise HTTPException(400, first_problem(error)) from error
            try:
                with anyio.move_on_after(_READ_DEADLINE_S):
                    async with read_slots:
                        return _json(await read(state.run, asked))
            except Exception as error:
                cause = root_cause(error)
                if not isinstance(cause, RunError):
                    raise
                raise HTTPException(404 if isinstance(cause, NotInTheLog) else 503, one_line(cause)) from error
            raise HTTPException(503, f"the log did not answer within {_READ_DEADLINE_S} s")

        return endpoint

    views = {
        "step": view(lambda run, asked: _from_index(run, step_page, asked.step, asked.start)),
        "search": view(lambda run, asked: _from_index(run, queries.search_episodes, asked), queries.Search),
        "task": view(lambda run, asked: _from_index(run, queries.task_history, asked.id)),
        "drops": view(lambda run, asked: _from_index(run, queries.listing, "drops", asked.start)),
        "incidents": view(lambda run, asked: _from_index(run, queries.listing, "incidents", asked.start)),
        "evaluation": view(lambda run, asked: run_sync(evaluation_page, run, asked.version, asked.start)),
        "episode": view(_episode),
        "tokens": view(lambda run, asked: token_page(run, asked.id, asked.segment, asked.start)),
    }
    routes = [
        Route("/", _file(_PAGE / "index.html")),
        *(Route(f"/{path.name}", _file(path)) for path in _PAGE.iterdir() if path.suffix in _MEDIA_TYPES),
        Route("/metrics", metrics),
        Route("/healthz", PlainTextResponse("ok")),
        Route("/api/overview", overview),
        Route("/api/curves", curves),
        *(Route(f"/api/{name}", endpoint) for name, endpoint in views.items()),
    ]
    # On loopback, accept only local names in the `Host` header, to stop DNS rebinding.
    host = state.limits.host
    allowed_hosts = ["localhost", "127.0.0.1", "[::1]", host] if is_loopback(host) else ["*"]
    return Starlette(routes=routes, middleware=[Middleware(TrustedHostMiddleware, allowed_hosts)])


async def _from_index(run: FollowedRun, query: Callable[..., Any], *arguments: Any) -> Any:
    """Run a query in a thread, so that a long one does not hold up the reading of the log."""

    def ask() -> Any:
        with run.index.reader() as db:
            return query(db, *arguments)

    return await run_sync(ask, abandon_on_cancel=True)


async def _curves_of(run: FollowedRun) -> dict[str, Any]:
    """A run's curves, and for each held-out point its version, interval and number of tasks."""
    held_out = []
    for version, (_, evaluation) in sorted(run.evaluations.items()):
        published = run.index.db.execute("SELECT step FROM versions WHERE version = ?", (version,)).fetchone()
        rates = {"held_out": evaluation} | {f"set_held_out/{name}": rate for name, rate in evaluation.sets.items()}
        for curve, rate in rates.items() if published else ():
            place = {"curve": curve, "step": published["step"], "version": version}
            held_out.append(place | rate.model_dump(include={"low", "high", "tasks"}))
    return {"name": run.bus.identity.name, "curves": await _from_index(run, queries.curves), "held_out": held_out}


async def _episode(run: FollowedRun, asked: _Question) -> dict[str, Any]:
    """A training episode by its id, or a held-out one as `<version>/<task's number>/<episode's number>`."""
    if held_out := re.fullmatch(r"(\d{1,18})/(\d{1,18})/(\d{1,18})", asked.id):
        version, task_number, index = map(int, held_out.groups())
        return await run_sync(held_out_episode_page, run, version, task_number, index)
    return await episode_page(run, asked.id)


def _json(data: Any) -> Response:
    return Response(orjson.dumps(data), headers=_HEADERS, media_type="application/json")


def _file(path: Path) -> Response:
    return Response(path.read_bytes(), headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])
