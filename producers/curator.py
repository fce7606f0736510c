"""A curator checks the candidate tasks that `tasks check --curators` sends. Start more to go faster."""

import structlog

from swe_events import health
from swe_events.agents.assembly import agent_for_run
from swe_events.agents.evaluation import player_of
from swe_events.bus import join_run
from swe_events.bus.work_queue import work_on
from swe_events.config import Config
from swe_events.events import Candidate
from swe_events.tasks.curation.checking import concurrency
from swe_events.tasks.curation.inspection import Inspector
from swe_events.tasks.rewards import open_grader

log = structlog.get_logger(__name__)


async def serve(config: Config) -> None:
    health.not_ready("waiting for the broker or the sandbox")
    async with (
        join_run(config, "curator") as bus,
        open_grader(config) as grader,
        player_of(lambda: agent_for_run(config, bus.store), config) as player,
    ):
        inspector = Inspector(config, grader, player)

        async def check(candidate: Candidate) -> None:
            await bus.publish(finding := await inspector.inspect(candidate))
            log.info("checked", task=finding.task_id, rejected=finding.rejection and finding.rejection.reason)

        health.ready()
        await work_on(bus, Candidate, check, concurrency(is_sampling=False))
