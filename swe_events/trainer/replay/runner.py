"""Replay: training again on the batches that a run recorded in Kafka.

It can verify that each step gives the weights that the run published, try other settings, or explain a step by finding
the episodes with the largest gradients. A decision is the record of one step's batch and settings.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import anyio.to_thread

from swe_events.bus import Bus, watch_run
from swe_events.config.loading import to_toml
from swe_events.errors import RunError
from swe_events.events import BatchChosen
from swe_events.files import atomic_write
from swe_events.models.process import prepare_process
from swe_events.models.tokenizer import Tokenizer
from swe_events.rl.length_penalty import LengthBudgets
from swe_events.rl.schedule import ARITHMETIC, step_settings
from swe_events.runs.history import History
from swe_events.store import open_store
from swe_events.trainer.batching.buffer import Buffer, HeldEpisode
from swe_events.trainer.batching.loader import open_trajectory_reader
from swe_events.trainer.distributed import join_ranks
from swe_events.trainer.replay.attribution import Suspects, find_suspects
from swe_events.trainer.replay.plan import Plan, Replayed, ReplayRequest, Report
from swe_events.trainer.replay.rank import ReplayRank
from swe_events.weights.chain import read_manifest, write_companion_files


async def replay(request: ReplayRequest, on_step: Callable[[Replayed], None]) -> Report | None:
    """Run a replay, calling `on_step` for each step that it reports. Returns the report on rank 0, and else None."""
    recorded = request.recorded
    changed = request.changed
    prepare_process(changed.trainer.threads)
    with join_ranks(changed) as ranks:
        if ranks.rank:
            run_id = ranks.broadcast().decode()
            first_step = int(ranks.broadcast())
            worker = ReplayRank(recorded, changed, open_store(changed), run_id, ranks, first_step)
            await anyio.to_thread.run_sync(worker.worker_loop)
            return None
        async with watch_run(changed) as bus:
            history = await History.read(bus)
            plan = request.plan(history, bus.store)
            ranks.broadcast(bus.run_id.encode())
            ranks.broadcast(str(plan.first).encode())
            rank = await anyio.to_thread.run_sync(
                ReplayRank, recorded, changed, bus.store, bus.run_id, ranks, plan.first
            )
            if plan.explained:  # Rank 0 needs each episode's tokens for its report.
                rank.holders.count = 1
            report = await _Replay(request, plan, bus, history, rank).run(on_step)
            if request.folder:
                await anyio.to_thread.run_sync(_write_results, request, request.folder, report, rank)
            rank.stop_workers()
            return report


@dataclass(frozen=True)
class _Replay:
    """Rank 0's loop over the recorded steps. Steps before `plan.first` run unchanged, to rebuild the weights."""

    request: ReplayRequest
    plan: Plan
    bus: Bus
    history: History
    rank: ReplayRank

    async def run(self, on_step: Callable[[Replayed], None]) -> Report:
        """Replay from the checkpoint to `plan.last`. With `--verify`, stop at the first step whose weights differ."""
        report = Report()
        decisions = self.history.decisions
        config = self.request.changed
        buffer = Buffer(config.trainer, lambda _: None)
        buffer.restore(decisions, self.rank.step)
        budgets = LengthBudgets(config.length_penalty, list(decisions.batches.values())[: self.rank.step])
        is_exact = True
        async with open_trajectory_reader(self.bus, buffer, self.rank.holders, self.rank.positions) as reader:
            for step in range(self.rank.step + 1, self.plan.last + 1):
                decision = decisions.batches[step]
                batch = await reader.recorded_batch(decision)
                shaping = budgets.shape(step, [episode.trajectory for episode in batch])
                if step >= self.plan.first:
                    decision = self._with_changes(decision)
                    if self.request.changes_any("length_penalty."):
                        decision = decision.model_copy(update={"shaping": shaping})
                if step == self.plan.explained:
                    report.suspects = await anyio.to_thread.run_sync(self._explain, decision, batch)
                is_exact = is_exact and decision.settings.arithmetic == ARITHMETIC
                replayed = await anyio.to_thread.run_sync(self._take_step, decision, batch, is_exact)
                buffer.mark_consumed(decision.trajectory_ids, decision.groups)
                reader.release_unused()
                if step >= self.plan.first or (self.request.verify and replayed.differs):
                    report.add(replayed)
                    on_step(replayed)
                if self.request.verify and report.first_difference:
                    report.environment_changes = self._environment_changes(step)
                    break
        return report

    def _take_step(self, decision: BatchChosen, batch: list[HeldEpisode], is_exact: bool) -> Replayed:
        """Train on a batch, by default with the recorded number of threads, and compare with what was published.

        `is_exact` says whether all steps so far were recorded with this release's arithmetic.
        """
        step = decision.step
        threads = int(self.history.environment(step)["threads"])
        if self.request.changes_any("trainer.threads"):
            threads = self.request.changed.trainer.threads or threads
        result = self.rank.train(decision, batch, self.history.decisions.staleness(step), threads)
        matches = None
        distance = None
        if decision.version is not None:
            matches = self.rank.checksum() == read_manifest(self.bus.store, decision.version).checksum
            if not (matches or is_exact):
                distance = self.rank.distance(decision)
        return Replayed(
            step=step,
            version=decision.version,
            matches=matches,
            recorded=self.history.steps[step].metrics,
            replayed=result.metrics,
            distance=distance,
        )

    def _with_changes(self, decision: BatchChosen) -> BatchChosen:
        """The decision with the settings that the user changed. Every other setting stays as recorded."""
        before = step_settings(self.request.recorded, decision.step)
        after = step_settings(self.request.changed, decision.step)
        asked = {key: new for key, new in after if new != getattr(before, key) or f"trainer.{key}" in self.request.keys}
        return decision.model_copy(update={"settings": decision.settings.model_copy(update=asked)})

    def _explain(self, decision: BatchChosen, batch: list[HeldEpisode]) -> Suspects:
        """Find the episodes and tokens that contribute most to the step's gradient norm and KL mismatch."""
        with tempfile.TemporaryDirectory(prefix="swe-events-tokenizer-") as folder:
            write_companion_files(self.bus.store, Path(folder))
            decode = Tokenizer(Path(folder), trust_remote_code=self.request.changed.model.trust_remote_code).decode
        return find_suspects(decision.step, self.rank.probe(decision, batch), decode)

    def _environment_changes(self, step: int) -> list[str]:
        """How this process's libraries and hardware differ from those of the trainers that took the steps so far."""
        ours = self.rank.environment()
        if not self.request.changes_any("trainer.threads"):
            del ours["threads"]
        theirs = {item for taken in range(1, step + 1) for item in self.history.environment(taken).items()}
        return sorted(f"{key} was {value} and is {ours[key]}" for key, value in theirs if ours.get(key, value) != value)


def _write_results(request: ReplayRequest, folder: Path, report: Report, rank: ReplayRank) -> None:
    try:
        with atomic_write(folder) as scratch:
            scratch.mkdir()
            rank.export(scratch / "model")
            (scratch / "replay.json").write_text(report.model_dump_json(indent=1))
            (scratch / "settings.toml").write_text(to_toml(request.changed, folder))
    except OSError as error:
        raise RunError(f"cannot write {folder} ({error.strerror}); choose another --dir") from error
