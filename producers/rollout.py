"""A rollout worker: samples a group of episodes for each task, scores and publishes them. Start more to go faster."""

from swe_events.bus import join_run
from swe_events.config import Config
from swe_events.rollout.agents.factory import agent_for_run
from swe_events.rollout.worker import run_worker
from swe_events.service import health
from swe_events.service.draining import draining


async def serve(config: Config) -> None:
    """Work on this worker's share of the `tasks` topic until cancelled, then finish the groups in progress."""
    health.not_ready("waiting for the broker, the sandbox or version 0")
    async with (
        draining(config.rollout.drain_s) as drain,
        join_run(config, "rollout") as bus,
        agent_for_run(config, bus.store) as agent,
    ):
        health.ready()
        await run_worker(agent, bus, config, drain)
