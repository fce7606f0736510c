"""The feeder: releases tasks to the rollout workers no faster than the trainer can use them.

To release a group is to publish an `Assignment`: a request to sample several episodes of one task. Pacing these
bounds staleness, the number of steps by which an episode's weights trail the trainer's. The feeder stores nothing:
after a restart it rebuilds its state from the run's event log.
"""

import time
from collections import defaultdict

import anyio.to_thread
import structlog

from swe_events.bus import Bus, join_run
from swe_events.bus.heartbeats import heartbeats
from swe_events.bus.topics import add_partitions
from swe_events.config import Config
from swe_events.errors import Outage, RunError
from swe_events.events import Assignment, Event, Incident, Trajectory, VersionPublished
from swe_events.events.operations import HEARTBEAT_S
from swe_events.run_state.ledger import Decisions, groups_to_release
from swe_events.run_state.timeline import Timeline
from swe_events.runs.task_record import announce_tasks
from swe_events.service import health
from swe_events.tasks import tarballs
from swe_events.tasks.placement import partition_for
from swe_events.tasks.scheduler import TaskScheduler, sampling_for
from swe_events.tasks.splits import TaskSet, load_tasks

log = structlog.get_logger(__name__)


class Feeder:
    """Decides from the run's events which groups to release, and which task each gets."""

    def __init__(self, config: Config, tasks: TaskSet, run_id: str) -> None:
        self._config = config
        self._scheduler = TaskScheduler(config, tasks)
        self._run_id = run_id
        self._decisions = Decisions()
        self._newest_version: VersionPublished | None = None
        self._released: set[int] = set()
        self._partly_released: dict[int, tuple[Assignment, set[int]]] = {}
        """For a split group that the log has only in part, one of its assignments, and the indices there."""
        self._partitions: defaultdict[int, list[int]] = defaultdict(list)
        """The partitions of each open group whose task has an image."""
        self._next_group = 0
        self.partition_count = config.kafka.task_partitions

    def observe(self, event: Event) -> None:
        """Update the state with one event from the log."""
        if isinstance(event, Assignment):
            self._note_release(event)
            self._scheduler.observe(event)
        elif isinstance(event, Trajectory):
            self._scheduler.observe(event)
        elif isinstance(event, VersionPublished):
            self._newest_version = max(event, self._newest_version or event, key=lambda published: published.version)
        else:
            self._decisions.add(event)

    def release(self) -> list[Assignment]:
        """Return assignments for the groups that have become due. There are none until a version is published."""
        if self._newest_version is None:
            return []
        due = range(self._next_group, groups_to_release(self._config, self._decisions, self._newest_version.step))
        self._next_group += len(due)
        # Also skip groups already trained or dropped: a run forked from another has those without their assignments.
        new = [group for group in due if group not in self._released and group not in self._decisions.closed_groups]
        whole = [self._assign(group, self._newest_version.version) for group in new]
        parts = [part for assignment in whole for part in self._split(assignment)]
        # A feeder may have died between the episodes of a group.
        for first, seen in self._partly_released.values():
            parts += [part for part in _episodes_of(first) if part.index not in seen]
        self._partly_released.clear()
        return [part.model_copy(update={"partition": self._place(part)}) for part in parts]

    def _note_release(self, assignment: Assignment) -> None:
        group = assignment.group
        if assignment.index is not None and group not in self._released:
            self._partly_released[group] = assignment, set()
        if assignment.index is not None and group in self._partly_released:
            _, seen = self._partly_released[group]
            seen.add(assignment.index)
            if len(seen) == assignment.group_size:
                del self._partly_released[group]
        repository = assignment.task.repository
        if assignment.partition is not None and repository and repository.needs_container:
            self._partitions[group].append(assignment.partition)
        self._released.add(group)

    def _assign(self, group: int, min_version: int) -> Assignment:
        task = self._scheduler.task_for(group)
        return Assignment(
            id=f"group-{group}",
            run_id=self._run_id,
            group=group,
            group_size=self._config.sampling.group_size,
            min_version=min_version,
            task=task,
            sampling=sampling_for(self._config, task, group),
        )

    def _split(self, assignment: Assignment) -> list[Assignment]:
        return _episodes_of(assignment) if self._config.rollout.split_groups else [assignment]

    def _place(self, assignment: Assignment) -> int | None:
        """The assignment's partition: by its image if it has one, or else the next in turn."""
        repository = assignment.task.repository
        if not (repository and repository.needs_container):
            return None if assignment.index is None else assignment.group * assignment.group_size + assignment.index
        for closed in self._partitions.keys() & self._decisions.closed_groups:
            del self._partitions[closed]
        taken = [partition for partitions in self._partitions.values() for partition in partitions]
        partition = partition_for(repository.image_name(), self.partition_count, taken)
        self._partitions[assignment.group].append(partition)
        return partition


def _episodes_of(assignment: Assignment) -> list[Assignment]:
    """An assignment for each episode of the group."""
    return [
        assignment.model_copy(update={"id": f"group-{assignment.group}-{index}", "index": index})
        for index in range(assignment.group_size)
    ]


async def _keep_a_partition_for_each_worker(bus: Bus, feeder: Feeder) -> None:
    """Add partitions to `tasks` as workers come, since a worker without one gets no task."""
    timeline = Timeline()
    refused_for = 0
    async with bus.read("heartbeats", from_end=True) as reader:
        while True:
            async for record in reader.backlog():
                timeline.add(record.event)
            workers = len(timeline.alive(time.time(), "rollout"))
            feeder.partition_count = await bus.count_partitions("tasks")
            if workers > max(feeder.partition_count, refused_for):
                detail = f"{workers} workers run, so {bus.topic_name('tasks')} now has as many partitions"
                try:
                    await add_partitions(bus.kafka, bus.topic_name("tasks"), workers)
                except RunError as error:
                    refused_for = 0 if isinstance(error, Outage) else workers
                    detail = f"Only {feeder.partition_count} of {workers} workers get tasks. {error}"
                await bus.publish(Incident(run_id=bus.run_id, service="feeder", kind="scaled", detail=detail))
            await anyio.sleep(HEARTBEAT_S)


async def serve(config: Config) -> None:
    """Read the log so far, then publish assignments as the trainer advances, until cancelled."""
    health.not_ready("reading the log")
    tasks = load_tasks(config.tasks)
    async with join_run(config, "feeder") as bus, heartbeats(bus), anyio.create_task_group() as background:
        await anyio.to_thread.run_sync(tarballs.upload, bus.store, tasks.train)
        feeder = Feeder(config, tasks, bus.run_id)
        background.start_soon(_keep_a_partition_for_each_worker, bus, feeder)
        await announce_tasks(bus, tasks)
        async with bus.read("tasks") as earlier:
            async for record in earlier.backlog():
                feeder.observe(record.event)
        topics = ["decisions", "weights"]
        if config.tasks.rest_after or config.tasks.order == "by_signal":  # The scheduler then reads rewards.
            topics.append("trajectories")
        async with bus.read(*topics) as reader:
            async for record in reader.backlog():
                feeder.observe(record.event)
            health.ready()
            while True:
                assignments = feeder.release()
                if assignments:
                    await bus.publish(*assignments)
                    log.info("released", first=assignments[0].group, last=assignments[-1].group)
                for record in await reader.poll():
                    feeder.observe(record.event)
