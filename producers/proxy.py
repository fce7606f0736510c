"""The proxy service: a rollout worker whose episodes are run by external harnesses. docs/agents.md has its routes.

A harness is the user's own agent program, which calls the model through this service. A launcher is the user's process
that claims episodes here and starts a harness for each.
"""

import os

from swe_events.bus import join_run
from swe_events.config import Config
from swe_events.errors import RunError
from swe_events.rollout.agents.factory import agent_for_launchers
from swe_events.rollout.worker import run_worker
from swe_events.service import health
from swe_events.service.draining import draining


async def serve(config: Config) -> None:
    """Offer episodes to external launchers, and record and publish the results, until cancelled."""
    key = os.environ.get("SWE_EVENTS_PROXY_KEY")
    if not key:
        raise RunError("SWE_EVENTS_PROXY_KEY is not set; set it to a secret that your launcher sends to claim episodes")
    health.not_ready("waiting for the broker, the sandbox or version 0")
    # Joining as "rollout" puts it in the rollout workers' consumer group, so it shares the tasks with them.
    async with (
        draining(config.rollout.drain_s) as drain,
        join_run(config, "rollout") as bus,
        agent_for_launchers(config, bus.store, key) as agent,
    ):
        health.ready()
        await run_worker(agent, bus, config, drain)
