"""Groups whose episodes outlive their worker. Each turn and each finished episode goes into the store.

    episodes/GROUP/turns/INDEX/NUMBER   An episode's journal. Each entry is written only if absent.
    episodes/GROUP/results/INDEX        A finished episode's events.
    episodes/GROUP/published            Replaces the others, once the whole group is on the bus.

A worker that takes an episode over first writes an entry of its own. The earlier worker, if it still lives, then cannot
write its next turn, and stops. Whichever worker finishes a group's last episode publishes the group.
"""

import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal

import anyio
import anyio.to_thread
import structlog
import zstandard

from swe_events.bus import Bus
from swe_events.bus.work_queue import Superseded, note_progress
from swe_events.events import Assignment, Event, Trajectory, TurnTaken, wire
from swe_events.events.episodes import DURABLE_ATTEMPT, Turn
from swe_events.rollout.agents.agent import Rollout, events_of
from swe_events.rollout.proxy.journal import Journal, Stored, TurnRecord
from swe_events.store import MissingObject

log = structlog.get_logger(__name__)

_TAKEOVER = b"takeover "

RunEpisode = Callable[[int, Journal], Awaitable[Rollout]]
"""Runs the episode with this index in its group."""


class EpisodeResult(Stored):
    """A finished episode's events, each as its topic and its value on the bus."""

    version: Literal[1] = 1
    events: list[tuple[str, bytes]]

    @classmethod
    def events_in(cls, data: bytes) -> list[Event]:
        return [wire.decode(*event) for event in cls.from_bytes(data).events]


class DurableGroup:
    """The episodes that one assignment asks for, which are all of a group or one of them."""

    def __init__(self, bus: Bus, assignment: Assignment) -> None:
        self._bus = bus
        self._store = bus.store
        self._assignment = assignment
        self._folder = f"episodes/{assignment.group}"

    async def complete(self, run_episode: RunEpisode) -> None:
        """Run or continue each episode that has no result, and publish the group if it is then whole.

        Raises `Superseded` if another worker takes one of them over.
        """
        assignment = self._assignment
        finished = await self._finished()
        async with anyio.create_task_group() as episodes:
            for index in range(assignment.group_size) if assignment.index is None else [assignment.index]:
                if self._result_key(index) not in finished and not await self._is_published():
                    episodes.start_soon(self._run, index, run_episode)
        if len(await self._finished()) >= assignment.group_size:
            await self._publish()

    async def _run(self, index: int, run_episode: RunEpisode) -> None:
        folder = f"{self._folder}/turns/{index}"
        entries, earlier = await anyio.to_thread.run_sync(self._take_over, folder)
        if self._result_key(index) in await self._finished():  # The earlier worker has just finished it.
            await anyio.to_thread.run_sync(self._delete, folder)
            return
        turns = len(earlier)
        if earlier:
            log.info("going on with an episode", group=self._assignment.group, index=index, turns=turns)

        async def append(record: TurnRecord, turn: Turn) -> None:
            nonlocal entries, turns
            key = _entry_key(folder, entries)
            if not await anyio.to_thread.run_sync(lambda: self._store.put_if_absent(key, record.to_bytes())):
                raise Superseded
            entries += 1
            turns += 1
            note_progress()
            await self._announce(index, turns, turn)

        rollout = await run_episode(index, Journal(append, earlier))
        if not await self._is_published():
            await anyio.to_thread.run_sync(self._store_result, index, rollout)
            await self._announce(index, turns, None)
        await anyio.to_thread.run_sync(self._delete, folder)

    def _take_over(self, folder: str) -> tuple[int, list[TurnRecord]]:
        """Read an episode's journal, and write the next entry. Returns the number of entries, and the turns."""
        entries: list[bytes] = []
        claim = _TAKEOVER + secrets.token_hex(8).encode()
        while not self._store.put_if_absent(key := _entry_key(folder, len(entries)), claim):
            try:
                entries.append(self._store.get(key))
            except MissingObject as error:  # The episode has just been finished.
                raise Superseded from error
        records = []
        with suppress(ValueError, zstandard.ZstdError):  # From a damaged turn on, the episode is sampled anew.
            for entry in entries:
                if not entry.startswith(_TAKEOVER):
                    records.append(TurnRecord.from_bytes(entry))
        return len(entries) + 1, records

    def _store_result(self, index: int, rollout: Rollout) -> None:
        events = events_of(self._assignment, DURABLE_ATTEMPT, index, rollout)
        result = EpisodeResult(events=[(event.topic, wire.encode(event)) for event in events])
        self._store.put_if_absent(self._result_key(index), result.to_bytes())

    async def _publish(self) -> None:
        """Publish every result. If two workers do so at once, they send the same events."""
        events: list[Event] = []
        with suppress(MissingObject):  # The other has published them, and deleted them.
            for index in range(self._assignment.group_size):
                key = self._result_key(index)
                events += await anyio.to_thread.run_sync(self._read_result, key)
            await self._bus.publish(*events)
            await anyio.to_thread.run_sync(self._store.put, f"{self._folder}/published", b"")
            for part in ("results", "turns"):
                await anyio.to_thread.run_sync(self._delete, f"{self._folder}/{part}")
            rewards = [event.reward for event in events if isinstance(event, Trajectory)]
            log.info("group published", group=self._assignment.group, task=self._assignment.task.id, rewards=rewards)

    def _read_result(self, key: str) -> list[Event]:
        """A damaged result is deleted, so that its episode is sampled again."""
        try:
            return EpisodeResult.events_in(self._store.get(key))
        except (ValueError, zstandard.ZstdError) as error:
            self._store.delete(key)
            raise Superseded from error

    async def _announce(self, index: int, turns: int, turn: Turn | None) -> None:
        assignment = self._assignment
        place = {"group": assignment.group, "index": index, "task_id": assignment.task.id}
        await self._bus.publish(
            TurnTaken.model_validate({"run_id": assignment.run_id, "turns": turns, "turn": turn} | place)
        )

    async def _finished(self) -> list[str]:
        return await anyio.to_thread.run_sync(self._store.keys, f"{self._folder}/results")

    async def _is_published(self) -> bool:
        return await anyio.to_thread.run_sync(self._store.size, f"{self._folder}/published") is not None

    def _result_key(self, index: int) -> str:
        return f"{self._folder}/results/{index}"

    def _delete(self, folder: str) -> None:
        for key in self._store.keys(folder):
            self._store.delete(key)


def _entry_key(folder: str, number: int) -> str:
    return f"{folder}/{number:06d}"
