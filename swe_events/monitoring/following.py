"""Keep a run's index and its recent past up to date from its log (its Kafka topics).

The index is read on from where it stopped, so the dashboard is usable at once on any later start.
"""

import time
from collections.abc import Callable
from contextlib import suppress

import anyio
import anyio.abc
import anyio.to_thread
import structlog

from swe_events.bus import Bus, Position, Reader
from swe_events.bus.records import claimed_id
from swe_events.bus.work_queue import tasks_lag
from swe_events.errors import Outage, RunError, one_line
from swe_events.events import TurnTaken
from swe_events.monitoring.index import Index
from swe_events.monitoring.live_episodes import LiveEpisodes
from swe_events.monitoring.vocabulary import Vocabulary
from swe_events.run_state.evaluations import EVALUATIONS, Evaluation
from swe_events.run_state.timeline import Timeline
from swe_events.runs.recent import read_recent
from swe_events.store.documents import read_document

log = structlog.get_logger(__name__)

_SMALL_TOPICS = ("steps", "decisions", "weights", "status", "incidents", "dead-letters")
_POLL_EVERY_S = 1
_LAG_EVERY_S = 2
_SILENT_S = 15
_RECENT_TURNS = 10_000
_COMMIT_EVERY_S = 0.5


class FollowedRun:
    """The monitor's view of a run over one connection. With `curves_only`, episodes are not indexed."""

    def __init__(self, bus: Bus, index: Index, *, curves_only: bool = False) -> None:
        self.bus = bus
        self.index = index
        self.timeline = Timeline()
        self.evaluations: dict[int, tuple[str, Evaluation]] = {}
        """By version, an evaluation's key in the store and its result."""
        self.live_episodes = LiveEpisodes()
        self.vocabulary = Vocabulary(bus.store)
        self.tasks_lag = 0
        """The rollout workers' consumer lag on the `tasks` topic."""
        self.indexed_share = 0.0
        """How much of `trajectories` is indexed. It stays at 1 once the index has caught up."""
        self.store_problem: str | None = None
        self._curves_only = curves_only
        self._polled_at = time.monotonic()
        self._evaluation_keys: set[str] = set()

    @property
    def is_broker_silent(self) -> bool:
        """Whether the periodic query of the consumer lag has gone unanswered for too long."""
        return time.monotonic() - self._polled_at > _SILENT_S

    async def follow(self, on_usable: Callable[[], None]) -> None:
        """Read the log until cancelled. `on_usable` is called once the small topics are indexed."""
        async with self.bus.read(*_SMALL_TOPICS) as small, anyio.create_task_group() as tasks:
            await self._resume(small)
            await self._index_backlog(small)
            self.timeline.settings = self.index.fact("settings", {})
            tasks.start_soon(self._keep_reading_evaluations)
            await tasks.start(self._keep_timeline)
            on_usable()
            tasks.start_soon(self._keep_polling_lag)
            if not self._curves_only:
                tasks.start_soon(self._keep_following_turns)
                tasks.start_soon(self._keep_indexing_episodes)
                tasks.start_soon(self._keep_indexing_masks)
            while True:
                await small.wait(_POLL_EVERY_S)
                await self._index_backlog(small)

    async def _resume(self, reader: Reader) -> None:
        """Go on after the records that are indexed. If the log no longer has those, index it from the start."""
        ranges = await reader.ranges()
        saved = {partition: self.index.position(partition.topic.rpartition(".")[2]) for partition in ranges}
        if any(position and position.offset not in ranges[partition] for partition, position in saved.items()):
            self.index.clear()
            raise RunError("the log is shorter than when it was indexed, so it is indexed again")
        for partition, position in saved.items():
            if position:
                reader.seek(partition, position.offset + 1)

    async def _index_backlog(self, reader: Reader, on_commit: Callable[[int], None] = lambda _: None) -> None:
        """Index what the reader's topics hold now. `on_commit` gets the offset that has been reached."""
        positions: dict[str, Position] = {}
        committed_at = time.monotonic()
        async for record in reader.backlog():
            with suppress(OverflowError, UnicodeEncodeError):  # Only a made-up record has what SQLite cannot hold.
                self.index.add(record.event, record.position.offset)
            positions[record.position.topic] = record.position
            if time.monotonic() - committed_at > _COMMIT_EVERY_S:
                self.index.commit(*positions.values())
                on_commit(record.position.offset)
                await anyio.lowlevel.checkpoint()
                committed_at = time.monotonic()
        self.index.commit(*positions.values())

    async def _keep_timeline(self, task_status: anyio.abc.TaskStatus[None]) -> None:
        async with read_recent(self.bus, self.timeline) as reader:
            task_status.started()
            async for record in reader.follow():
                self.timeline.add(record.event)

    async def _keep_indexing_episodes(self) -> None:
        def note_progress(offset: int) -> None:
            self.indexed_share = max(self.indexed_share, min(0.99, offset / max(1, end)))

        async with self.bus.read("trajectories") as reader:
            await self._resume(reader)
            end = max(offsets.stop for offsets in (await reader.ranges()).values())
            while True:
                await self._index_backlog(reader, note_progress)
                self.indexed_share = 1
                await reader.wait(_POLL_EVERY_S)

    async def _keep_indexing_masks(self) -> None:
        """Note where each record is, from its headers alone. Its value is read only when its tokens are shown."""
        async with self.bus.read("masks") as reader:
            await self._resume(reader)
            while True:
                position = None
                async for message in reader.raw():
                    record_id = claimed_id(message, self.bus.run_id) or ""
                    self.index.add_masks(record_id, message.offset)
                    position = Position(topic="masks", partition=0, offset=message.offset, id=record_id)
                    if not message.offset % 1000:
                        self.index.commit(position)
                        await anyio.lowlevel.checkpoint()
                if position:
                    self.index.commit(position)
                await reader.wait(_POLL_EVERY_S)

    async def _keep_following_turns(self) -> None:
        """Start near the end of `turns`. An episode that is older than that shows from its next turn on."""
        async with self.bus.read("turns") as reader:
            for partition, offsets in (await reader.ranges()).items():
                reader.seek(partition, max(offsets.start, offsets.stop - _RECENT_TURNS))
            async for record in reader.follow():
                assert isinstance(record.event, TurnTaken)
                self.live_episodes.add(record.event)

    async def _keep_polling_lag(self) -> None:
        while True:
            self._polled_at = time.monotonic()
            self.tasks_lag = await tasks_lag(self.bus)
            await anyio.sleep(_LAG_EVERY_S)

    async def _keep_reading_evaluations(self) -> None:
        store = self.bus.store
        while True:
            try:
                for key in await anyio.to_thread.run_sync(store.keys, EVALUATIONS, abandon_on_cancel=True):
                    if key not in self._evaluation_keys:
                        await self._read_evaluation(key)
                self.store_problem = None
            except (Outage, OSError) as error:
                self.store_problem = one_line(error)
            await anyio.sleep(_POLL_EVERY_S)

    async def _read_evaluation(self, key: str) -> None:
        try:
            evaluation = await anyio.to_thread.run_sync(
                read_document, self.bus.store, key, Evaluation, abandon_on_cancel=True
            )
            self.evaluations[evaluation.version] = key, evaluation
            self.index.add_evaluation(evaluation)
            self.index.commit()
        except Outage:
            raise
        except RunError as error:
            log.warning("unusable evaluation", reason=one_line(error))
        self._evaluation_keys.add(key)
