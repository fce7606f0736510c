"""The local engine as an ASGI application."""

import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from swe_events.config import Config
from swe_events.engines.client import LOCAL_MARK
from swe_events.engines.local.control_routes import Abort, ControlRoutes
from swe_events.engines.local.decoder import Decoder
from swe_events.engines.local.generate_route import GenerateRoute, json_response
from swe_events.engines.local.parameters import Parameters
from swe_events.engines.local.scheduler import Scheduler
from swe_events.errors import RunError, first_problem, one_line
from swe_events.models.policy import load_policy
from swe_events.models.precision import choose_compute_dtype, store_matrices_in_bfloat16
from swe_events.models.tokenizer import Tokenizer
from swe_events.service.admin_key import ENGINE_KEY, has_bearer_token

MAX_BODY_BYTES = 64 << 20

Handler = Callable[[Request], Awaitable[Response]]


@contextmanager
def engine_app(config: Config, folder: Path, admin_key: str, version: str = "default") -> Iterator[Starlette]:
    """Load the model in `folder` and yield the engine's application. Its scheduler thread runs during the block.

    Pausing and weight updates require `admin_key`. `version` is the label that the engine reports for its weights.
    """
    model = load_policy(folder, config.model.device, trust_remote_code=config.model.trust_remote_code)
    tokenizer = Tokenizer(folder, trust_remote_code=config.model.trust_remote_code)
    dtype = choose_compute_dtype(config.model, model.device)
    if dtype == "bfloat16":
        store_matrices_in_bfloat16(model)
    scheduler = Scheduler(Decoder(model, tokenizer, config.engine, dtype), version)
    generate = GenerateRoute(scheduler, tokenizer, min(tokenizer.context_length, config.engine.max_total_tokens))
    control = ControlRoutes(scheduler, Parameters(model, keep_spare=config.engine.spare_weights))

    async def model_info(_: Request) -> Response:
        return json_response({"model_path": str(folder), "weight_version": scheduler.version, "is_generation": True})

    async def server_info(_: Request) -> Response:
        work = {"compute_dtype": dtype, "computed_tokens": scheduler.decoder.computed_tokens}
        return json_response({LOCAL_MARK: True, "disable_overlap_schedule": True, **work})

    async def ready(_: Request) -> Response:
        return Response(status_code=503 if scheduler.paused else 200)

    async def flush_cache(_: Request) -> Response:
        if scheduler.decoder.holds_kv:
            return PlainTextResponse("Flush cache failed.", 400)
        await scheduler.call(scheduler.decoder.flush_cache)
        return PlainTextResponse("Cache flushed.")

    async def abort(request: Request) -> Response:
        body = Abort.model_validate_json(await request.body())
        await control.abort(body)
        return Response()

    def guarded(body_model: type[BaseModel], action: Callable[[Any], Awaitable[Any]]) -> Handler:
        """Wrap a control route: check the admin key, parse the body, and answer 400 if the action is rejected."""

        async def handle(request: Request) -> Response:
            if not has_bearer_token(request.headers, admin_key):
                return json_response({"error": "Unauthorized"}, 401)
            body = body_model.model_validate_json(await request.body() or b"{}")
            try:
                return json_response(await action(body))
            except (ValueError, RunError, OSError) as error:
                return json_response({"success": False, "message": one_line(error)}, 400)

        return handle

    def keyed(handle: Handler) -> Handler:
        """Wrap an ordinary route, which needs a token only if there is an engine key."""

        async def checked(request: Request) -> Response:
            if engine_key and not any(has_bearer_token(request.headers, key) for key in (engine_key, admin_key)):
                return json_response({"error": {"message": f"send {ENGINE_KEY} as a bearer token"}}, 401)
            return await handle(request)

        return checked

    engine_key = os.environ.get(ENGINE_KEY)
    routes = [
        Route("/generate", keyed(generate.handle), methods=["POST"]),
        Route("/model_info", keyed(model_info)),
        Route("/server_info", keyed(server_info)),
        *(Route(path, ready) for path in ("/ready", "/health", "/health_generate")),
        Route("/flush_cache", keyed(flush_cache), methods=["GET", "POST"]),
        Route("/abort_request", keyed(abort), methods=["POST"]),
        *(Route(path, guarded(*entry), methods=["POST"]) for path, entry in control.guarded().items()),
    ]
    thread = threading.Thread(target=scheduler.run, name="scheduler", daemon=True)
    thread.start()
    try:
        yield Starlette(routes=routes, exception_handlers={ValueError: _bad_request}, max_body_size=MAX_BODY_BYTES)
    finally:
        scheduler.stop()
        thread.join()


async def _bad_request(_: Request, error: Exception) -> Response:
    message = first_problem(error) if isinstance(error, ValidationError) else str(error)
    return json_response({"error": {"message": message}}, 400)
