"""Rebuilding a store's damaged versions and checkpoints, by taking the recorded steps again.

Weights are written only if they have the checksum that the log gives for their version, so a repair is bit for bit.
"""

from collections.abc import Callable
from contextlib import suppress

import anyio.to_thread

from swe_events.bus import Bus, Position, watch_run
from swe_events.config import Config
from swe_events.errors import RunError
from swe_events.events import BatchChosen, VersionPublished
from swe_events.models.process import prepare_process
from swe_events.runs.checkpoint_index import read_checkpoint
from swe_events.runs.history import History
from swe_events.runs.store_check import Damage
from swe_events.store import open_store
from swe_events.trainer.batching.buffer import Buffer
from swe_events.trainer.batching.loader import open_trajectory_reader
from swe_events.trainer.checkpoints import saving
from swe_events.trainer.distributed import join_ranks
from swe_events.trainer.rank_protocol import RankCommand
from swe_events.trainer.replay.rank import ReplayRank
from swe_events.weights import codecs
from swe_events.weights.chain import read_manifest
from swe_events.weights.publishing import Publisher


class RepairRank(ReplayRank):
    """A rank that takes recorded steps again, and writes what they gave back to the store."""

    def _run_command(self, command: RankCommand) -> None:
        match command:
            case RankCommand(action="rewrite", decision=decision):
                self.rewrite_version(decision)
            case RankCommand(action="save"):
                self.rewrite_checkpoint([])
            case _:
                super()._run_command(command)

    def rewrite_version(self, decision: BatchChosen | None) -> None:
        """Write the current weights as the version that `decision` published, or else as version 0."""
        self._broadcast(RankCommand(action="rewrite", decision=decision))
        settings = self._config.weights
        policy = self._learner.policy
        codec = codecs.BY_NAME[settings.codec]
        publisher = Publisher(self._store, self._run_id, settings.snapshot_every, codec, peers=self._ranks)
        weights = policy.export(self._weights)
        if decision is None:
            publisher.rewrite_first(weights, policy.files, policy.unused)
        else:
            assert decision.version
            previous = read_manifest(self._store, decision.version - 1)
            publisher.rewrite_next(previous, self._published_weights(previous.version), weights, decision.step)

    def rewrite_checkpoint(self, positions: list[Position]) -> None:
        """Write the current state as this step's checkpoint. `positions` are used if its old index is unreadable."""
        self._broadcast(RankCommand(action="save"))
        with suppress(RunError):
            positions = read_checkpoint(self._store, self.step).positions
        capture = saving.capture(self._ranks, self.step, self._learner.state())
        saving.upload(self._store, self._ranks, capture.seal(self._ranks, positions))


async def repair(config: Config, damages: list[Damage], on_repair: Callable[[Damage], None]) -> None:
    """Repair all of `damages`, which are in the order of steps. Under `torchrun`, every rank calls this."""
    prepare_process(config.trainer.threads)
    with join_ranks(config) as ranks:
        if ranks.rank:
            run_id = ranks.broadcast().decode()
            first_step = int(ranks.broadcast())
            worker = RepairRank(config, config, open_store(config), run_id, ranks, first_step)
            await anyio.to_thread.run_sync(worker.worker_loop)
            return
        async with watch_run(config) as bus:
            # A checkpoint of the first damaged step itself will do, as it holds that version's weights.
            first_step = damages[0].step + 1
            ranks.broadcast(bus.run_id.encode())
            ranks.broadcast(str(first_step).encode())
            rank = await anyio.to_thread.run_sync(RepairRank, config, config, bus.store, bus.run_id, ranks, first_step)
            await _replay_and_rewrite(config, bus, rank, damages, on_repair)
            rank.stop_workers()


async def _replay_and_rewrite(
    config: Config, bus: Bus, rank: RepairRank, damages: list[Damage], on_repair: Callable[[Damage], None]
) -> None:
    history = await History.read(bus)
    decisions = history.decisions
    published = await bus.history("weights")
    checksums = {event.version: event.checksum for event in published if isinstance(event, VersionPublished)}
    history.require_step(damages[-1].step)
    buffer = Buffer(config.trainer, lambda _: None)
    buffer.restore(decisions, rank.step)
    async with open_trajectory_reader(bus, buffer, rank.holders, rank.positions) as reader:
        for step in range(rank.step, damages[-1].step + 1):
            decision = decisions.batches.get(step)
            if decision and step > rank.step:
                batch = await reader.recorded_batch(decision)
                threads = int(history.environment(step)["threads"])
                await anyio.to_thread.run_sync(rank.train, decision, batch, decisions.staleness(step), threads)
                buffer.mark_consumed(decision.trajectory_ids, decision.groups)
                reader.release_unused()
            version = decision.version if decision else 0
            if version is not None and await anyio.to_thread.run_sync(rank.checksum) != checksums.get(version):
                raise RunError(
                    f"version {version} cannot be rebuilt bit for bit here; repair with the model files, the release "
                    "and the kind of machine that trained it"
                )
            due = [damage for damage in damages if damage.step == step]
            if any(damage.kind != "checkpoint" for damage in due):
                await anyio.to_thread.run_sync(rank.rewrite_version, decision)
            if any(damage.kind == "checkpoint" for damage in due):
                await anyio.to_thread.run_sync(rank.rewrite_checkpoint, reader.positions())
            for damage in due:
                on_repair(damage)
