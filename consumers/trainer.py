"""The trainer: takes optimiser steps on batches of trajectories, and publishes the weights as versions.

Each step's batch is first recorded in the decision log (the `decisions` topic), so a restarted trainer repeats the same
steps. Each start takes a higher epoch, which makes readers ignore the decisions of the trainer it replaces.
"""

from concurrent.futures import Future

import anyio
import anyio.to_thread
import structlog
from anyio.abc import TaskGroup

from swe_events.bus import Bus, join_run
from swe_events.bus.heartbeats import heartbeats
from swe_events.config import Config
from swe_events.errors import Outage, RunError
from swe_events.events import BatchChosen, Incident, Step, VersionPublished
from swe_events.models.cores import using_own_cores
from swe_events.models.process import prepare_process
from swe_events.service import health
from swe_events.store import open_retrying_store
from swe_events.store.keys import manifest_key
from swe_events.trainer.batching.buffer import HeldEpisode
from swe_events.trainer.batching.loader import BatchLoader, open_batch_loader
from swe_events.trainer.decision_log import DecisionLog, open_decision_log
from swe_events.trainer.distributed import Ranks, join_ranks
from swe_events.trainer.learner import StepResult
from swe_events.trainer.rank import TrainerRank
from swe_events.trainer.rescue import keep_newest_version_readable
from swe_events.weights.manifest import Manifest

log = structlog.get_logger(__name__)


async def serve(config: Config) -> None:
    """Train until `config.steps`, alone or as one of `torchrun`'s ranks."""
    health.not_ready("loading the model and the log")
    prepare_process(config.trainer.threads)
    with join_ranks(config) as ranks:
        log.info("ranks joined", rank=ranks.rank, ranks=ranks.size)
        if ranks.rank == 0:
            await _run_rank_zero(config, ranks)
        else:  # Cancellation does not stop this thread, as rank 0 needs every rank for the final checkpoint.
            await anyio.to_thread.run_sync(_run_worker_rank, config, ranks)


async def _run_rank_zero(config: Config, ranks: Ranks) -> None:
    """Join the run, take over its decision log and train. Only rank 0 talks to Kafka."""
    async with join_run(config, "trainer") as bus, heartbeats(bus):
        ranks.broadcast(bus.run_id.encode())
        trainer = await anyio.to_thread.run_sync(TrainerRank, config, bus.store, bus.run_id, ranks)
        async with (
            open_decision_log(bus, config, trainer) as decision_log,
            open_batch_loader(bus, config, trainer, decision_log) as loader,
        ):
            await _train(config, bus, trainer, decision_log, loader)


def _run_worker_rank(config: Config, ranks: Ranks) -> None:
    """On ranks above 0, run the commands that rank 0 broadcasts until told to stop."""
    run_id = ranks.broadcast().decode()
    trainer = TrainerRank(config, open_retrying_store(config), run_id, ranks)
    health.ready()
    trainer.worker_loop()


async def _train(
    config: Config, bus: Bus, trainer: TrainerRank, decision_log: DecisionLog, loader: BatchLoader
) -> None:
    """The training loop. A fresh start and recovery from a crash both run this code."""
    newest = await anyio.to_thread.run_sync(trainer.ensure_first_version)
    await _announce(bus, decision_log, newest)
    await _mend_after_loading(bus, trainer, decision_log, newest)
    health.ready()
    ranks_are_free = anyio.Lock()
    try:
        async with anyio.create_task_group() as background, anyio.create_task_group() as rescue:
            reporter = _Reporter(bus, decision_log, trainer, background)
            rescue.start_soon(keep_newest_version_readable, bus, trainer, ranks_are_free)
            while trainer.step < max(config.steps, len(decision_log.decisions.batches)):
                decision, batch = await loader.batch_for(trainer.step + 1)
                async with ranks_are_free:
                    await _take_step(bus, decision_log, trainer, loader, reporter, decision, batch)
                    if places := trainer.checkpoint_due():
                        await anyio.to_thread.run_sync(trainer.save, loader.positions(), places, reporter.done)
                    await anyio.to_thread.run_sync(_clean_up, trainer, decision_log)
            rescue.cancel_scope.cancel()
    except anyio.get_cancelled_exc_class():
        _finish(trainer, decision_log, loader)
        raise
    await loader.drop_leftovers(trainer.step + 1)
    await anyio.to_thread.run_sync(_finish, trainer, decision_log, loader)


async def _mend_after_loading(bus: Bus, trainer: TrainerRank, decision_log: DecisionLog, newest: Manifest) -> None:
    """Record the checkpoints that were damaged. If the loaded one's own version is lost, publish that again."""
    for problem in trainer.damage:
        detail = f"The trainer goes on from step {trainer.step}, and takes the recorded steps again: {problem}"
        await bus.publish(Incident(run_id=bus.run_id, service="trainer", kind="damaged", detail=detail))
    decision = decision_log.decisions.batches.get(trainer.step)
    if decision and (decision.version or 0) > newest.version:
        publishing = await anyio.to_thread.run_sync(trainer.publish, decision, decision_log.epoch)
        await anyio.to_thread.run_sync(publishing.result)


class _Reporter:
    """Stores each step's weight version and then publishes its events, while the next step runs.

    When a step is repeated after a crash, stored weights and events that already exist are left as they are.
    """

    def __init__(self, bus: Bus, decision_log: DecisionLog, trainer: TrainerRank, background: TaskGroup) -> None:
        self._bus = bus
        self._decision_log = decision_log
        self._trainer = trainer
        self._background = background
        self.done: Future[None] | None = None
        """Completes once the latest step is reported. Its checkpoint must wait: a resume would not repeat the step."""

    async def begin(self, decision: BatchChosen, result: StepResult) -> None:
        """Wait for the step before, so that events keep their order. Returns once the weights are copied."""
        if self.done:
            await anyio.to_thread.run_sync(self.done.result)
        version = None
        if decision.version is not None:
            version = await anyio.to_thread.run_sync(self._trainer.publish, decision, self._decision_log.epoch)
        self.done = Future()
        self._background.start_soon(self._complete, decision, result, version, self.done)

    async def _complete(
        self, decision: BatchChosen, result: StepResult, version: Future[Manifest | None] | None, done: Future[None]
    ) -> None:
        try:
            with anyio.CancelScope(shield=True), using_own_cores():
                manifest = await anyio.to_thread.run_sync(version.result) if version else None
                await self._report(decision, result, manifest)
        except BaseException as error:
            done.set_exception(error)
            raise
        done.set_result(None)

    async def _report(self, decision: BatchChosen, result: StepResult, manifest: Manifest | None) -> None:
        if manifest:
            await _announce(self._bus, self._decision_log, manifest)
        sampled_reward = self._decision_log.decisions.reward_before_filtering(decision.step, result.metrics.reward)
        step = Step(
            id=f"step-{decision.step}",
            run_id=self._bus.run_id,
            epoch=self._decision_log.epoch,
            step=decision.step,
            trajectory_ids=decision.trajectory_ids,
            metrics=result.metrics.model_copy(update={"sampled_reward": sampled_reward}),
            skipped=result.skipped,
            version=decision.version,
            delta_bytes=manifest.delta_bytes if manifest else None,
        )
        await self._decision_log.report_once(step)
        log.info("step", step=step.step, version=step.version, skipped=step.skipped, **dict(step.metrics))


async def _take_step(
    bus: Bus,
    decision_log: DecisionLog,
    trainer: TrainerRank,
    loader: BatchLoader,
    reporter: _Reporter,
    decision: BatchChosen,
    batch: list[HeldEpisode],
) -> None:
    """Train on a batch while the one after it is read. Raises if the step diverges, before anything of it is stored."""
    staleness = decision_log.decisions.staleness(decision.step)
    # A step that an earlier trainer got past is history, and cannot be taken back.
    is_new = decision.step == len(decision_log.decisions.batches) and decision.step > trainer.furthest_step
    is_new = is_new and not decision_log.has_reported(f"step-{decision.step}")
    async with anyio.create_task_group() as reading:
        reading.start_soon(loader.read_ahead)
        with anyio.CancelScope(shield=True), using_own_cores():  # Cancellation waits for a step that has begun.
            result = await anyio.to_thread.run_sync(trainer.train, decision, batch, staleness)
            if is_new and (problem := await anyio.to_thread.run_sync(trainer.find_divergence, decision)):
                raise await _take_back(bus, loader, decision, problem)
            await reporter.begin(decision, result)
            loader.mark_consumed(decision)
        reading.cancel_scope.cancel()


async def _take_back(bus: Bus, loader: BatchLoader, decision: BatchChosen, problem: str) -> RunError:
    """Record a divergence, and return the error to exit with. The next trainer recovers the state before the step."""
    diverged = await loader.take_back(decision, problem)
    detail = f"Training {diverged.describe()}"
    await bus.publish(Incident(run_id=bus.run_id, service="trainer", kind="diverged", detail=detail))
    return (RunError if diverged.action == "stop" else Outage)(f"training {diverged.describe()}")


def _finish(trainer: TrainerRank, decision_log: DecisionLog, loader: BatchLoader) -> None:
    """Save a final checkpoint, stop the other ranks, and clean up the store."""
    with using_own_cores():
        trainer.finish(loader.positions())
    _clean_up(trainer, decision_log)


def _clean_up(trainer: TrainerRank, decision_log: DecisionLog) -> None:
    """Delete the checkpoints and weight versions that are no longer needed from the store."""
    trainer.clean_up(decision_log.decisions.version_steps(), decision_log.engine_registry.oldest_version())


async def _announce(bus: Bus, decision_log: DecisionLog, manifest: Manifest) -> None:
    """Publish the event for a stored version, unless the log already has it."""
    await decision_log.report_once(
        VersionPublished(
            id=f"version-{manifest.version}",
            run_id=bus.run_id,
            epoch=decision_log.epoch,
            version=manifest.version,
            step=manifest.step,
            manifest_key=manifest_key(manifest.version),
            checksum=manifest.checksum,
            delta_bytes=manifest.delta_bytes,
        )
    )
