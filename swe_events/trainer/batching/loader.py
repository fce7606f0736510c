"""Loading each step's batch: read trajectories into the buffer, drop unusable ones, and choose the batch.

The log (the Kafka topics in `TOPICS`) is read at most one batch ahead of the step. A group, the episodes sampled
together for one task, is due once it is among the oldest that the buffer has room for. A record whose group is not yet
due is skipped: only its position (topic, partition and offset) is kept, and it is read again later. Every batch and
every drop is committed to the decision log, the trainer's write-ahead log, before it takes effect.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import anyio
import structlog
from aiokafka import TopicPartition

from swe_events.bus import Bus, Position, Reader, Record
from swe_events.config import Config
from swe_events.errors import RunError
from swe_events.events import BatchChosen, Diverged, Dropped, TurnTaken
from swe_events.events.training import EQUAL_REWARDS
from swe_events.rl.divergence import action_for, rate_share
from swe_events.rl.length_penalty import LengthBudgets
from swe_events.rl.schedule import step_settings
from swe_events.trainer.batching.buffer import Buffer, Drop, HeldEpisode
from swe_events.trainer.batching.holders import FETCHES_PER_RANK, Holders, Outline
from swe_events.trainer.decision_log import DecisionLog
from swe_events.trainer.rank import TrainerRank

TOPICS = ("masks", "routing", "trajectories")
_WAIT_S = 1
_SEEK_WAIT_MS = 10
log = structlog.get_logger(__name__)

# The run fails once the groups dropped in a row reach both limits: one counted in groups, the other in batches.
_MAX_CONSECUTIVE_DROPS = 50
_MAX_CONSECUTIVE_DROPPED_BATCHES = 10
_NOT_CAUGHT_UP = -math.inf
"""Passed as `seen_until` (the time up to which the log is read) while records are unread, so that no timeout fires."""


class TrajectoryReader:
    """Feeds the buffer from the log, starting at the `saved` positions, and tracks where a restart must resume."""

    def __init__(
        self, bus: Bus, buffer: Buffer, holders: Holders, connections: AsyncExitStack, saved: Sequence[Position]
    ) -> None:
        self._bus = bus
        self._holders = holders
        self._held: dict[Position, Outline] = {}
        self._buffer = buffer
        self._connections = connections
        self._readers: dict[str, Reader] = {}
        self._rereaders: dict[str, Reader] = {}
        self._last_event_time = dict.fromkeys(TOPICS, 0.0)
        self._turns = 0
        self._turns_checked_at = self._last_turn_at = -math.inf
        self._skipped: defaultdict[int, list[Position]] = defaultdict(list)
        self._read_positions = defaultdict[tuple[str, int], deque[Position]](deque)
        for position in saved:
            self._read_positions[position.topic, position.partition].append(position)

    async def connect(self) -> None:
        """Open a reader on each topic."""
        for topic in TOPICS:
            saved = [position for position in self.positions() if position.topic == topic]
            parallel = FETCHES_PER_RANK * self._holders.count
            reading = self._bus.read(topic, resume_at=saved, parallel_payloads=parallel, unpack=self._holders.hold)
            self._readers[topic] = await self._connections.enter_async_context(reading)

    async def backlog(self) -> AsyncIterator[bool]:
        """Read up to where the topics end now, yielding whether it has caught up.

        It yields False about once for each group, so that the caller can stop early, and True at the end.
        """
        streams = {topic: reader.backlog() for topic, reader in self._readers.items()}
        last_group = None
        while streams:
            # Read the topic that is furthest behind in time, so that an episode's records arrive close together.
            topic = min(streams, key=self._last_event_time.__getitem__)
            record = await anext(streams[topic], None)
            if record is None:
                del streams[topic]
                continue
            outline = _outline_of(record)
            self._last_event_time[topic] = outline.time.timestamp()
            self._accept(outline)
            if outline.trajectory and outline.group != last_group:
                last_group = outline.group
                yield False
        yield True

    async def wait(self) -> None:
        """Wait until any topic has something new, or for a second."""

        async def wait_for(reader: Reader) -> None:
            await reader.wait(_WAIT_S)
            race.cancel_scope.cancel()

        async with anyio.create_task_group() as race:
            for reader in self._readers.values():
                race.start_soon(wait_for, reader)

    async def reread_skipped(self, also: Collection[int] = ()) -> None:
        """Read the skipped records into the buffer, for the groups that are due now and for those in `also`."""
        groups = [group for group in self._skipped if self._buffer.is_due(group) or group in also]
        positions = [position for group in groups for position in self._skipped[group]]
        for position in sorted(positions, key=lambda position: (position.topic, position.partition, position.offset)):
            topic = position.topic
            if topic not in self._rereaders:
                reading = self._bus.read(topic, wait_ms=_SEEK_WAIT_MS, unpack=self._holders.hold)
                self._rereaders[topic] = await self._connections.enter_async_context(reading)
            record = await self._rereaders[topic].read_at(self._bus.topic_name(topic), position)
            self._add(_outline_of(record))
        for group in groups:
            del self._skipped[group]

    async def recorded_batch(self, decision: BatchChosen) -> list[HeldEpisode]:
        """Read until all episodes of a recorded batch are found. Raises `RunError` if the log ends first."""

        async def find() -> list[HeldEpisode] | None:
            await self.reread_skipped(decision.groups)
            return self._buffer.find(decision.trajectory_ids)

        if batch := await find():
            return batch
        async for _ in self.backlog():
            if batch := await find():
                return batch
        raise RunError(
            f"the log lost its tail: the trajectories, masks or routing of step {decision.step} are not all in "
            f"{self._bus.topic_name('*')}; restore the broker's data"
        )

    async def last_turn_at(self) -> float:
        """When the `turns` topic was last seen to have grown. It is looked at once a second."""
        now = time.monotonic()
        if now > self._turns_checked_at + _WAIT_S:
            self._turns_checked_at = now
            ends = await self._bus.end_offsets([TopicPartition(self._bus.topic_name(TurnTaken.topic), 0)])
            if sum(ends.values()) > self._turns:
                self._turns = sum(ends.values())
                self._last_turn_at = now
        return self._last_turn_at

    def release_unused(self) -> None:
        """Have the holders forget every record that has left the buffer."""
        unused = self._held.keys() - self._buffer.held_positions()
        self._holders.release([self._held.pop(position) for position in unused])

    def positions(self) -> list[Position]:
        """Where to resume after a restart: each partition's oldest record still needed, or else its last one read."""
        skipped_ids = {position.id for skipped in self._skipped.values() for position in skipped}
        needed = self._buffer.held_record_ids() | skipped_ids
        for positions in self._read_positions.values():
            while len(positions) > 1 and positions[0].id not in needed:
                positions.popleft()
        return [positions[0] for positions in self._read_positions.values()]

    def _accept(self, outline: Outline) -> None:
        """Add a record to the buffer if its group is due. Otherwise keep only its position, if it is still of use."""
        position = outline.position
        self._read_positions[position.topic, position.partition].append(position)
        if self._buffer.is_due(outline.group) and outline.group not in self._skipped:
            self._add(outline)
            return
        if self._buffer.has_use_for(outline):
            self._skipped[outline.group].append(position)
        self._holders.release([outline])

    def _add(self, outline: Outline) -> None:
        if self._buffer.add(outline, time.monotonic()):
            self._held[outline.position] = outline
        else:
            self._holders.release([outline])


def _outline_of(record: Record) -> Outline:
    assert isinstance(record.event, Outline)
    return record.event


@asynccontextmanager
async def open_trajectory_reader(
    bus: Bus, buffer: Buffer, holders: Holders, saved: Sequence[Position]
) -> AsyncIterator[TrajectoryReader]:
    """Open a reader that fills `buffer`, resuming at a checkpoint's `saved` positions."""
    async with AsyncExitStack() as connections:
        reader = TrajectoryReader(bus, buffer, holders, connections, saved)
        await reader.connect()
        yield reader


class BatchLoader:
    """Gives the trainer each step's batch: it reads trajectories, drops unusable ones, and records its choices."""

    def __init__(
        self,
        run_id: str,
        config: Config,
        decision_log: DecisionLog,
        buffer: Buffer,
        reader: TrajectoryReader,
        compute_dtype: str,
    ) -> None:
        self._compute_dtype = compute_dtype
        self._run_id = run_id
        self._config = config
        self._decision_log = decision_log
        self._buffer = buffer
        self._reader = reader
        self._budgets = LengthBudgets(config.length_penalty, decision_log.decisions.batches.values())
        self._consecutive_drops = 0
        # Base the drop limit on the largest batch so far: after `batch_groups` is lowered, many groups become stale.
        recorded_sizes = [len(batch.groups) for batch in decision_log.decisions.batches.values()]
        largest = max([config.trainer.batch_groups, *recorded_sizes])
        self._max_consecutive_drops = max(_MAX_CONSECUTIVE_DROPS, _MAX_CONSECUTIVE_DROPPED_BATCHES * largest)

    async def batch_for(self, step: int) -> tuple[BatchChosen, list[HeldEpisode]]:
        """The batch on record for this step, or else a new one, which is committed to the log first."""
        self._reader.release_unused()
        if recorded := self._decision_log.decisions.batches.get(step):
            return recorded, await self._reader.recorded_batch(recorded)
        batch = await self._wait_for_batch(step)
        decision = self._decision_for(step, batch)
        await self._decision_log.commit(decision)
        self._consecutive_drops = 0
        return decision, batch

    async def read_ahead(self) -> None:
        """While a batch is trained, read until the buffer holds the next one too. It is safe to cancel."""
        while not self._buffer.has_two_batches():
            async for _ in self._reader.backlog():
                self._buffer.check_ahead()
                if self._buffer.has_two_batches():
                    return
            await self._reader.wait()

    def mark_consumed(self, decision: BatchChosen) -> None:
        """Remove a batch from the buffer, once it is trained."""
        self._buffer.mark_consumed(decision.trajectory_ids, decision.groups)

    async def take_back(self, decision: BatchChosen, problem: str) -> Diverged:
        """Record that a step diverged, which opens its groups again. Under `skip_batch` they are then given up."""
        trainer = self._config.trainer
        common: dict[str, Any] = {"run_id": self._run_id, "epoch": self._decision_log.epoch}
        action = action_for(decision.step, trainer, self._decision_log.decisions.divergences)
        diverged = Diverged(
            **common, step=decision.step, detail=problem, action=action, peak_rate=trainer.learning_rate
        )
        await self._decision_log.commit(diverged)
        for group in decision.groups if action == "skip_batch" else ():
            ids = [name for name in decision.trajectory_ids if name.startswith(f"{group}-")]
            drop = Drop(group, ids, "diverged", f"step {decision.step} diverged on its batch", replace=True)
            await self._decision_log.commit(Dropped(**common, **drop._asdict()))
        return diverged

    async def drop_leftovers(self, step: int) -> None:
        """At the end of a run, read the rest of the log, and record a drop for whatever `step` could not use."""
        async for _ in self._reader.backlog():
            await self._drop_unusable(step, _NOT_CAUGHT_UP)

    def positions(self) -> list[Position]:
        """Where a trainer that restarts from a checkpoint taken now must resume reading."""
        return self._reader.positions()

    async def _wait_for_batch(self, step: int) -> list[HeldEpisode]:
        """Read until the buffer has a batch. A group can time out only once the log is read to its end."""

        async def try_batch(seen_until: float) -> list[HeldEpisode] | None:
            await self._drop_unusable(step, seen_until)
            return self._buffer.next_batch(time.monotonic(), seen_until)

        if batch := await try_batch(_NOT_CAUGHT_UP):
            return batch
        while True:
            started = time.monotonic()
            async for is_caught_up in self._reader.backlog():
                if batch := await try_batch(started if is_caught_up else _NOT_CAUGHT_UP):
                    return batch
            await self._reader.wait()

    async def _drop_unusable(self, step: int, seen_until: float) -> None:
        """Record and apply every drop that the buffer proposes, loading the groups that become due as a result."""
        staleness = self._decision_log.decisions.staleness(step)
        await self._reader.reread_skipped()
        last_turn_at = -math.inf if seen_until == _NOT_CAUGHT_UP else await self._reader.last_turn_at()
        while True:
            unusable = self._buffer.next_drop(staleness, time.monotonic(), seen_until, last_turn_at)
            drop = unusable or self._next_equal_rewards_drop(step)
            if not drop:
                return
            await self._drop(drop)
            await self._reader.reread_skipped()

    def _next_equal_rewards_drop(self, step: int) -> Drop | None:
        """DAPO's dynamic sampling: the next group to drop for equal rewards, up to `refill_batches` batches a step.

        Past that limit, groups are trained as they are, so a run whose rewards never differ still ends.
        """
        trainer = self._config.trainer
        if (
            len(self._decision_log.decisions.equal_reward_drops.get(step, ()))
            >= trainer.refill_batches * trainer.batch_groups
        ):
            return None
        return self._buffer.next_without_signal(successes_differ=self._config.length_penalty.mode != "off")

    async def _drop(self, drop: Drop) -> None:
        """Commit a drop to the decision log, then apply it. Raises `RunError` after too many groups in a row fail."""
        await self._decision_log.commit(Dropped(run_id=self._run_id, epoch=self._decision_log.epoch, **drop._asdict()))
        self._buffer.mark_consumed(drop.trajectory_ids, [drop.group] if drop.replace else [])
        self._reader.release_unused()
        if drop.reason == EQUAL_REWARDS:
            return
        log.warning("dropped", **drop._asdict())
        self._consecutive_drops += drop.replace
        if self._consecutive_drops >= self._max_consecutive_drops:
            raise RunError(
                f"{self._consecutive_drops} groups in a row were dropped, the last as {drop.reason}: {drop.detail}"
            )

    def _decision_for(self, step: int, batch: list[HeldEpisode]) -> BatchChosen:
        """The record of a new batch: its episodes, its settings, and the weight version to publish after it, if any."""
        staleness = self._decision_log.decisions.staleness(step)
        newest = max(staleness)
        publishes = staleness[newest] + 1 >= self._config.weights.publish_every or step >= self._config.steps
        settings = step_settings(self._config, step, self._compute_dtype, staleness)
        rate = settings.learning_rate * rate_share(self._config.trainer, self._decision_log.decisions.divergences)
        return BatchChosen(
            run_id=self._run_id,
            epoch=self._decision_log.epoch,
            step=step,
            groups=sorted({episode.trajectory.group for episode in batch}),
            trajectory_ids=[episode.trajectory.id for episode in batch],
            version=newest + 1 if publishes else None,
            settings=settings.model_copy(update={"learning_rate": rate}),
            shaping=self._budgets.shape(step, [episode.trajectory for episode in batch]),
        )


@asynccontextmanager
async def open_batch_loader(
    bus: Bus, config: Config, rank: TrainerRank, decision_log: DecisionLog
) -> AsyncIterator[BatchLoader]:
    """Open a loader that resumes after the rank's last step, reading from its checkpoint's positions."""
    buffer = Buffer(config.trainer, rank.holders.find_error)
    buffer.restore(decision_log.decisions, rank.step)
    async with open_trajectory_reader(bus, buffer, rank.holders, rank.positions) as reader:
        yield BatchLoader(bus.run_id, config, decision_log, buffer, reader, rank.compute_dtype)
