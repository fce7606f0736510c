"""The `engine` service: serves the local engine over HTTP."""

import os

import structlog

from swe_events.config import Config
from swe_events.config.settings import DEFAULT_ENGINE_PORT
from swe_events.engines.local.app import engine_app
from swe_events.models.hub import fetch_model
from swe_events.models.process import prepare_process
from swe_events.service.admin_key import ENGINE_KEY, admin_key
from swe_events.service.http import is_loopback, listen, serve_http

log = structlog.get_logger(__name__)


async def serve(config: Config) -> None:
    """Load the initial model, and serve it over HTTP until cancelled.

    Rollout workers start to use the engine only once the controller, the service that updates engines' weights, has
    loaded weights that the trainer published.
    """
    prepare_process(config.engine.threads)
    if not (is_loopback(config.engine.host) or os.environ.get(ENGINE_KEY)):
        log.warning(f"whoever reaches this engine may sample from it; set {ENGINE_KEY} here and in its clients")
    with (
        listen(config.engine.host, config.engine.port or DEFAULT_ENGINE_PORT, "engine.port") as listener,
        engine_app(config, fetch_model(config.initial_model), admin_key()) as app,
    ):
        await serve_http(app, listener)
