"""A topic as a work queue for a consumer group. A record counts as done only once its handler has returned."""

from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

import anyio
import structlog
from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import IllegalStateError, KafkaError
from anyio.abc import TaskGroup

from swe_events.bus.clients import broker_deadline, kafka_client
from swe_events.bus.connection import Bus
from swe_events.bus.progress import PartitionProgress
from swe_events.bus.records import dead_letter
from swe_events.bus.topics import partitions_of
from swe_events.errors import RunError, root_cause
from swe_events.events import Assignment, Event
from swe_events.retry import Retry
from swe_events.service.draining import Drain

log = structlog.get_logger(__name__)

Work = TypeVar("Work", bound=Event)

_POLL_MS = 200
_COMMIT_TIMEOUT_S = 5
_METADATA_AGE_MS = 5000
"""How soon a worker notices that partitions were added."""
_on_progress: ContextVar[Callable[[], object]] = ContextVar("on_progress", default=lambda: None)


class Superseded(Exception):
    """Raised by a handler that finds that another worker has taken its record over. The record is not done."""


def note_progress() -> None:
    """Say, from within a handler, that its record has advanced. So it is not what killed any earlier worker."""
    _on_progress.get()()


async def work_on(
    bus: Bus,
    kind: type[Work],
    handle: Callable[[Work], Awaitable[None]],
    concurrency: int,
    drain: Drain | None = None,
    give_up: Callable[[Work, str], Awaitable[None]] | None = None,
    prepare: Callable[[Work], Awaitable[None]] | None = None,
) -> None:
    """Run `handle` on this worker's share of the topic of `kind`, until it is cancelled or has drained.

    Up to `concurrency` records are handled at once. Once `drain` is requested, running handlers finish and no new
    ones start. If `kafka.max_tries` workers have died while handling a record, it is dead-lettered and passed to
    `give_up` with the reason. `prepare` is called in the background for each record that has to wait for its turn.
    """

    async def while_waiting(message: Any) -> None:
        record = prepare and await bus.read_only.decode(message)
        if prepare and record and isinstance(record.event, kind):
            await prepare(record.event)

    async def run(message: Any, deaths: int) -> None:
        record = await bus.decode(message)
        if not record or not isinstance(record.event, kind):
            return
        if deaths < bus.kafka.max_tries:
            await handle(record.event)
        else:
            reason = f"{deaths} workers in a row died while working on it"
            await bus.publish(dead_letter(message, bus.run_id, bus.service, reason))
            if give_up:
                await give_up(record.event, reason)

    async with kafka_client(
        AIOKafkaConsumer,
        bus.kafka,
        group_id=bus.topic_name(bus.service),
        enable_auto_commit=False,
        auto_offset_reset="earliest",
        max_poll_interval_ms=int(bus.kafka.max_poll_interval_s * 1000),
        session_timeout_ms=int(bus.kafka.session_timeout_s * 1000),
        heartbeat_interval_ms=1000,
        metadata_max_age_ms=_METADATA_AGE_MS,
    ) as consumer:
        worker = _Worker(bus, consumer, run, while_waiting, concurrency, drain or Drain())
        consumer.subscribe([bus.topic_name(kind.topic)], listener=worker)
        await worker.work()


async def tasks_lag(bus: Bus) -> int:
    """The rollout workers' consumer lag: how many records on `tasks` lie beyond the workers' committed offsets."""
    partitions = await partitions_of(bus.kafka, [bus.topic_name(Assignment.topic)])
    ends = await bus.end_offsets(partitions)
    committed = await committed_offsets(bus, "rollout")
    return sum(ends.values()) - sum(max(0, entry.offset) for entry in committed.values())


class _Worker(ConsumerRebalanceListener):  # type: ignore[misc]
    """One member of the consumer group: polls for records, runs their handlers concurrently and commits progress.

    Before running a record, the worker adds 1 to the record's count of tries, which it commits in the offset's
    metadata (the note). From that count, the partition's next owner can tell how many workers died running the record.
    """

    def __init__(
        self,
        bus: Bus,
        consumer: Any,
        run: Callable[[Any, int], Awaitable[None]],
        prepare: Callable[[Any], Coroutine[Any, Any, None]],
        concurrency: int,
        drain: Drain,
    ) -> None:
        self._bus = bus
        self._consumer = consumer
        self._run = run
        self._prepare = prepare
        self._concurrency = concurrency
        self._drain = drain
        self._progress: defaultdict[Any, PartitionProgress] = defaultdict(PartitionProgress)
        self._owned: dict[Any, tuple[int, str] | None] = {}
        """Each partition assigned to this worker, with the offset and note (its metadata) last committed, if any."""
        self._waiting: deque[Any] = deque()
        self._running = 0
        self._rebalances = 0
        self._runs_last_try = False
        self._advance_lock = anyio.Lock()

    async def work(self) -> None:
        """Poll and run handlers until drained. On a clean stop, commit without counting unfinished records as tries."""
        try:
            async with anyio.create_task_group() as preparations:
                async with anyio.create_task_group() as handlers:
                    while self._running or not self._drain.is_requested:
                        arrived = await self._poll()
                        await self._advance(handlers)
                        for message in arrived[max(0, len(arrived) - len(self._waiting)) :]:
                            preparations.start_soon(self._prepare, message)
                preparations.cancel_scope.cancel()
        except BaseException as error:
            # Commit as a clean stop after cancellation or an engine, broker or store error: no record is to blame.
            if isinstance(root_cause(error), RunError | OSError | KafkaError | anyio.get_cancelled_exc_class()):
                with anyio.CancelScope(shield=True):
                    await self._commit(self._owned, clean_stop=True)
            raise
        await self._commit(self._owned, clean_stop=True)

    async def on_partitions_revoked(self, _: object) -> None:
        """Before a rebalance, forget the waiting records and commit progress for the partitions' next owners."""
        self._rebalances += 1
        self._waiting.clear()
        owned = self._owned
        self._owned = {}
        await self._commit(owned, clean_stop=True)

    def on_partitions_assigned(self, _: object) -> None:
        """Do nothing. Records can arrive while this callback runs, so `_poll` adopts the new partitions instead."""

    async def _poll(self) -> list[Any]:
        """Fetch records into the waiting queue, and return them. If it is full, only poll, to stay in the group."""
        room = 0 if self._drain.is_requested and self._owned else self._concurrency - len(self._waiting)
        if room > 0:
            self._consumer.resume(*self._consumer.assignment())
        else:
            self._consumer.pause(*self._consumer.assignment())
        fetched = await self._consumer.getmany(timeout_ms=_POLL_MS, max_records=max(1, room))
        if fetched and not self._owned:
            await self._adopt()
        arrived = []
        for partition in fetched.keys() & self._owned:
            for message in fetched[partition]:
                if self._progress[partition].deliver(message.offset):
                    arrived.append(message)
        self._waiting += arrived
        return arrived

    async def _adopt(self) -> None:
        """Load the committed progress of the partitions now assigned to this worker."""
        rebalances = self._rebalances
        committed = await committed_offsets(self._bus, self._bus.service)
        # Adopt nothing if a rebalance happened during the wait. Kafka will deliver the fetched records again.
        if rebalances == self._rebalances:
            self._owned = dict.fromkeys(self._consumer.assignment())
            for partition in self._owned:
                self._progress[partition].adopt(*committed.get(partition, (0, "")))

    async def _advance(self, handlers: TaskGroup) -> None:
        """Start as many waiting records as may run. Commit their try counts first, in case one kills this worker."""
        async with self._advance_lock:
            starting = []
            while self._waiting and self._may_start(self._waiting[0]):
                message = self._waiting.popleft()
                starting.append(message)
                self._progress_of(message).start(message.offset)
                self._running += 1
                self._runs_last_try = self._is_last_try(message)
            self._drain.has_work = self._running > 0
            await self._commit(self._owned)
            for message in starting:
                handlers.start_soon(self._handle, message, handlers)

    async def _handle(self, message: Any, handlers: TaskGroup) -> None:
        """Run one record's handler, mark the record as done, and start the next waiting records."""
        progress = self._progress_of(message)
        _on_progress.set(partial(self._forgive, message))
        while not await self._try(message):
            if TopicPartition(message.topic, message.partition) not in self._owned:
                progress.abandon(message.offset)
                break
        else:
            progress.finish(message.offset)
        self._running -= 1
        await self._advance(handlers)

    async def _try(self, message: Any) -> bool:
        """Run a record's handler. Returns False if another worker took the record over."""
        is_done = False
        try:
            await self._run(message, self._progress_of(message).deaths[message.offset])
            is_done = True
        except* Superseded:
            log.info("another worker took over", partition=message.partition, offset=message.offset)
        return is_done

    def _forgive(self, message: Any) -> None:
        if self._is_last_try(message):
            self._runs_last_try = False
        del self._progress_of(message).deaths[message.offset]

    def _may_start(self, message: Any) -> bool:
        """Whether this record may start. On its last try a record runs alone, so only its own crash counts."""
        room = 1 if self._runs_last_try or self._is_last_try(message) else self._concurrency
        return self._running < room and not self._drain.is_requested

    def _is_last_try(self, message: Any) -> bool:
        return self._progress_of(message).deaths[message.offset] == self._bus.kafka.max_tries - 1

    def _progress_of(self, message: Any) -> PartitionProgress:
        return self._progress[TopicPartition(message.topic, message.partition)]

    async def _commit(self, owned: dict[Any, tuple[int, str] | None], *, clean_stop: bool = False) -> None:
        """Commit the offsets and notes that have changed. A failed commit is only logged."""
        commits = {partition: self._progress[partition].checkpoint(clean_stop=clean_stop) for partition in owned}
        changed = {partition: commit for partition, commit in commits.items() if commit != owned[partition]}
        if not changed:
            return
        try:
            with anyio.fail_after(_COMMIT_TIMEOUT_S):
                await self._consumer.commit(changed)
        except (KafkaError, IllegalStateError, TimeoutError) as error:
            # Carry on: at worst another worker handles these records again, and the trainer drops duplicate episodes.
            log.warning("commit failed", error=repr(error))
            return
        owned |= changed
        for partition, (offset, _) in changed.items():
            self._progress[partition].note_commit(offset)


async def committed_offsets(bus: Bus, service: str) -> dict[Any, Any]:
    """The offset and note that this service's consumer group has committed for each partition."""
    async with kafka_client(AIOKafkaAdminClient, bus.kafka) as admin:
        with broker_deadline(bus.kafka):
            retry = Retry(KafkaError, lambda error: error.retriable)  # The group's coordinator may still be loading.
            return dict(await retry.call_async(lambda: admin.list_consumer_group_offsets(bus.topic_name(service))))
