"""The one place that chooses an engine's back end from the config.

An engine is an inference server: SGLang, or our own local one. They have the same HTTP API, and so the same clients.
NVIDIA Dynamo, a serving layer over SGLang, puts that API behind other routes.
"""

from collections.abc import Sequence

import httpx

from swe_events.config.settings import ControllerConfig, EngineConfig
from swe_events.engines.client import EngineClient
from swe_events.engines.discovery import Discovery
from swe_events.engines.dynamo import DynamoFrontend, DynamoWorker
from swe_events.engines.interface import Sampler, WeightUpdater
from swe_events.engines.sglang.machines import Follower
from swe_events.engines.sglang.updater import SglangUpdater


def sampler_urls(config: EngineConfig) -> Sequence[str]:
    """The addresses that rollout workers send requests to."""
    return [config.dynamo_frontend] if config.dynamo_frontend else config.addresses


def sampler_for(url: str, http: httpx.AsyncClient, config: EngineConfig) -> Sampler:
    """A client that sends generation requests to `url`, one of `sampler_urls`."""
    if config.dynamo_frontend:
        return DynamoFrontend(url, http, Discovery(config.urls, lambda worker: client_for(worker, http, config)))
    return EngineClient(url, http)


def updater_for(
    url: str,
    http: httpx.AsyncClient,
    config: EngineConfig,
    controller: ControllerConfig,
    followers: Sequence[Follower] = (),
) -> WeightUpdater:
    """The weight updater of the engine at one of `engine.urls`."""
    return SglangUpdater(client_for(url, http, config), controller, followers)


def client_for(url: str, http: httpx.AsyncClient, config: EngineConfig) -> EngineClient:
    """The client for the control routes of the engine at one of `engine.urls`."""
    return DynamoWorker(url, http) if config.dynamo_frontend else EngineClient(url, http)
