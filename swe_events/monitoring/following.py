"""Rebuild a run's state from its log (its Kafka topics), and keep it up to date.

The small topics are read first, which is enough for the dashboard. The large `trajectories` topic is then skimmed:
each record's id is taken from its headers, without decoding its value.
"""

import time
from collections.abc import Callable

import anyio
import anyio.to_thread
import structlog

from swe_events.bus import Bus, Reader
from swe_events.bus.work_queue import tasks_lag
from swe_events.errors import Outage, RunError, one_line
from swe_events.events import TurnTaken
from swe_events.monitoring.live_episodes import LiveEpisodes
from swe_events.monitoring.offset_index import OffsetIndex
from swe_events.monitoring.timeline import Timeline
from swe_events.monitoring.vocabulary import Vocabulary
from swe_events.run_state.evaluations import EVALUATIONS, Evaluation
from swe_events.store.documents import read_document

log = structlog.get_logger(__name__)

_POLL_EVERY_S = 2
_SILENT_S = 15
_RECENT_TURNS = 10_000


class FollowedRun:
    """The monitor's view of a run over one connection: its timeline, record indexes and consumer lag."""

    def __init__(self, bus: Bus) -> None:
        self.bus = bus
        self.timeline = Timeline()
        self.trajectories = OffsetIndex(bus, "trajectories")
        self.masks = OffsetIndex(bus, "masks")
        self.live_episodes = LiveEpisodes()
        self.vocabulary = Vocabulary(bus.store)
        self.tasks_lag = 0
        """The rollout workers' consumer lag on the `tasks` topic."""
        self.trajectory_records = 0
        """The number of records in `trajectories` when the skim began."""
        self.has_skimmed = False
        """Whether the skim has reached the end of `trajectories` at least once."""
        self.store_problem: str | None = None
        self._polled_at = time.monotonic()
        self._evaluation_keys: set[str] = set()

    @property
    def is_broker_silent(self) -> bool:
        """Whether the periodic query of the consumer lag has gone unanswered for too long."""
        return time.monotonic() - self._polled_at > _SILENT_S

    async def follow(self, on_usable: Callable[[], None]) -> None:
        """Read the log until cancelled. `on_usable` is called once the backlog of the small topics has been read."""
        async with (
            self.bus.read("steps", "decisions", "weights", "status", "dead-letters") as small,
            self.bus.read("trajectories") as large,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(self._keep_reading_evaluations)
            async for record in small.backlog():
                self.timeline.add(record.event)
            on_usable()
            tasks.start_soon(self._keep_polling_lag)
            tasks.start_soon(self._keep_following_turns)
            tasks.start_soon(self._keep_skimming, large)
            async for record in small.follow():
                self.timeline.add(record.event)

    async def _keep_skimming(self, reader: Reader) -> None:
        """Index each record of `trajectories` by its id, and count it as a produced trajectory, until cancelled."""
        self.trajectory_records = sum(map(len, (await reader.ranges()).values()))
        while True:
            async for message in reader.raw():
                if trajectory_id := await self.trajectories.note(message):
                    self.timeline.ledger.produce(trajectory_id)
                self.trajectories.skimmed_up_to = message.offset + 1
            self._withdraw_unusable()
            self.has_skimmed = True
            await anyio.sleep(1)

    def _withdraw_unusable(self) -> None:
        """Stop counting the trajectories that the trainer reported as unusable, in a dead letter.

        The skim cannot tell that a value is corrupt, since it reads only headers.
        A dead letter's id is `<topic>-<partition>-<offset>`.
        """
        ledger = self.timeline.ledger
        offsets = self.trajectories.offsets
        unusable = [
            trajectory_id
            for trajectory_id in ledger.waiting()
            if f"trajectories-0-{offsets[trajectory_id]}" in self.timeline.dead_letters
        ]
        for trajectory_id in unusable:
            ledger.withdraw(trajectory_id)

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
            await anyio.sleep(_POLL_EVERY_S)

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
            self.timeline.add_evaluation(evaluation)
        except Outage:
            raise
        except RunError as error:
            log.warning("unusable evaluation", reason=one_line(error))
        self._evaluation_keys.add(key)
