"""The trainer's write-ahead log: a decision to train on or drop episodes takes effect only once it is in Kafka.

Every trainer that starts claims a higher epoch, which fences off earlier trainers: their later decisions are ignored.
An epoch here numbers the trainer's starts, not passes over the data. A version is a numbered set of published weights.
"""

import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio.to_thread
import structlog

from swe_events.bus import Bus, Reader
from swe_events.bus.reader import LOST_TAIL
from swe_events.config import Config
from swe_events.config.changes import changes_on_resume, training_settings
from swe_events.errors import RunError
from swe_events.events import Decision, EngineStatus, Event, TrainerStarted
from swe_events.run_state.engine_registry import EngineRegistry
from swe_events.run_state.ledger import Decisions
from swe_events.store import Store
from swe_events.trainer.rank import TrainerRank
from swe_events.weights.chain import latest_version
from swe_events.weights.publishing import Fenced

log = structlog.get_logger(__name__)


class DecisionLog:
    """Commits the trainer's decisions, and follows the `decisions`, `steps`, `weights` and `status` topics."""

    def __init__(self, bus: Bus, reader: Reader) -> None:
        self._bus = bus
        self._reader = reader
        self._reported: set[str] = set()
        self.engine_registry = EngineRegistry()
        self.decisions = Decisions()
        self.epoch = -1
        """This trainer's epoch, once it has claimed one."""
        self.last_start: TrainerStarted | None = None

    async def catch_up(self) -> None:
        """Read the topics up to where they end now."""
        async for record in self._reader.backlog():
            if isinstance(record.event, EngineStatus):
                self.engine_registry.add(record.event)
            elif record.event.topic != TrainerStarted.topic:
                self._reported.add(record.event.id)
            elif self.decisions.add(record.event) and isinstance(record.event, TrainerStarted):
                self.last_start = record.event

    async def commit(self, decision: Decision) -> None:
        """Publish a decision and read it back. Raises `Fenced` if a newer trainer has taken over.

        The topic has one partition, so the decision is valid unless a newer trainer's start event comes before it.
        """
        await self._bus.publish(decision)
        await self.catch_up()
        if self.decisions.epoch != self.epoch:
            raise Fenced(f"a newer trainer (epoch {self.decisions.epoch}) has taken over, so leave this one stopped")

    async def report_once(self, event: Event) -> None:
        """Publish a step's or a version's event, unless the log already has its id."""
        if event.id not in self._reported:
            await self._bus.publish(event)
            self._reported.add(event.id)

    def has_reported(self, event_id: str) -> bool:
        return event_id in self._reported


@asynccontextmanager
async def open_decision_log(bus: Bus, config: Config, rank: TrainerRank) -> AsyncIterator[DecisionLog]:
    """Read the log, check that the run can resume, and take it over: from then on, earlier trainers are fenced off."""
    async with bus.read("decisions", "steps", "weights", "status") as reader:
        decision_log = DecisionLog(bus, reader)
        await decision_log.catch_up()
        settings = training_settings(config)
        previous = decision_log.last_start.settings if decision_log.last_start else settings
        for change in changes_on_resume(previous, settings):
            log.warning("config changed", change=change)
        _refuse_lost_tail(bus, decision_log, rank)
        recorded = len(decision_log.decisions.batches)
        published_step = max(decision_log.decisions.version_steps().values())
        _refuse_unpublishable_steps(config, recorded, published_step)
        decision_log.epoch = await anyio.to_thread.run_sync(_claim_epoch, bus.store, decision_log.decisions.epoch + 1)
        await decision_log.commit(
            TrainerStarted(
                run_id=bus.run_id,
                epoch=decision_log.epoch,
                settings=settings,
                environment=rank.environment(),
                resumed_after=rank.step,
            )
        )
        log.info(
            "took over", epoch=decision_log.epoch, checkpoint=rank.step, recorded=len(decision_log.decisions.batches)
        )
        yield decision_log


def _refuse_lost_tail(bus: Bus, decision_log: DecisionLog, rank: TrainerRank) -> None:
    """Raise `RunError` if the log ends before a step that the store has, or the store lacks a version in the log.

    A step writes its decision first, then its version and its `steps` event, and only then any checkpoint.
    """
    recorded = len(decision_log.decisions.batches)
    if recorded < rank.furthest_step:
        topic = bus.topic_name("decisions")
        raise RunError(
            f"the run has reached step {rank.furthest_step}, but {topic} ends at step {recorded}: {LOST_TAIL}"
        )
    if rank.step and not decision_log.has_reported(f"step-{rank.step}"):
        raise RunError(
            f"there is a checkpoint of step {rank.step}, but {bus.topic_name('steps')} ends before: {LOST_TAIL}"
        )
    version = max(decision_log.decisions.staleness(rank.step + 1))
    newest = latest_version(bus.store) or 0
    # The checkpoint holds the weights of its own step's version, so the trainer can publish that one again.
    if newest < version - bool(rank.step and decision_log.decisions.batches[rank.step].version):
        raise RunError(
            f"version {version} was published, but is not in the store at {bus.store.url}; "
            "rebuild it with: swe-events store repair RUN"
        )


def _refuse_unpublishable_steps(config: Config, step: int, published_step: int) -> None:
    """Raise `RunError` if the latest steps' weights are unpublished, and the settings allow no further step.

    Weights are published only at the end of a step, so without another step they would stay unpublished.
    """
    if step - published_step > config.trainer.max_staleness or published_step < step >= config.steps:
        raise RunError(
            f"the run is at step {step}, and its newest version is from step {published_step}; to publish the rest, "
            f"resume with steps = {step + 1} or more and trainer.max_staleness = {step - published_step} or more"
        )


def _claim_epoch(store: Store, epoch: int) -> int:
    """Claim the first free epoch from `epoch` on, with a conditional write to the store.

    Two trainers that start together read the same last epoch from the log, and must not both claim the next epoch.
    """
    while not store.put_if_absent(f"epochs/{epoch:08d}", secrets.token_hex(8).encode()):
        epoch += 1
    return epoch
