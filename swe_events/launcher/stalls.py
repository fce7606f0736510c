"""Saying on the terminal what holds a run up, and which incidents the services have put on record."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import anyio
from aiokafka.errors import KafkaError

from swe_events.bus import Bus, Reader
from swe_events.bus.work_queue import tasks_lag
from swe_events.errors import RunError, printable
from swe_events.events import Incident
from swe_events.run_state.diagnosis import Diagnosis, diagnose, duration
from swe_events.run_state.timeline import SILENT_S, Timeline
from swe_events.runs.downloads import Say
from swe_events.runs.recent import read_recent

_CHECK_EVERY_S = 5
_QUIET_S = 30
_REPEAT_S = 300
_BROKER_S = 15
_SHOWN_INCIDENTS = ("diverged", "damaged", "repaired", "scaled")


class StallReporter:
    """Prints the diagnosis once a step is overdue, or at once if it finds a fault."""

    def __init__(self, bus: Bus, settings: dict[str, object], say: Say) -> None:
        self._is_evaluating = False
        self._bus = bus
        self._say = say
        self._settings = settings
        self._timeline = Timeline()
        self._started_at = self._expected_since = time.time()
        self._said: tuple[str, str | None] | None = None
        self._said_at = 0.0

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """During the block no step is expected, so only faults are printed."""
        self._is_evaluating = True
        try:
            yield
        finally:
            self._is_evaluating = False

    async def keep_reporting(self) -> None:
        """Run until cancelled. It outlasts a broker that is down."""
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_reading)
            while True:
                await anyio.sleep(_CHECK_EVERY_S)
                self._report(await self._diagnose(), time.time())

    async def _keep_reading(self) -> None:
        while True:
            try:
                async with read_recent(self._bus, self._timeline) as reader:
                    await self._follow(reader)
            except* (RunError, KafkaError):
                await anyio.sleep(1)

    async def _follow(self, reader: Reader) -> None:
        async for record in reader.follow():
            event = record.event
            self._timeline.add(event)
            if isinstance(event, Incident) and event.kind in _SHOWN_INCIDENTS and event.service != "run":
                self._say(printable(event.detail))

    async def _diagnose(self) -> Diagnosis:
        self._timeline.settings = self._settings  # The log has the last start's until the trainer has loaded.
        with anyio.move_on_after(_BROKER_S), suppress(RunError, KafkaError):
            return diagnose(self._timeline, await tasks_lag(self._bus), time.time())
        return Diagnosis("blocked", "broker", f"Kafka at {self._bus.kafka.bootstrap_servers} does not answer.")

    def _report(self, diagnosis: Diagnosis, now: float) -> None:
        if self._is_evaluating:
            self._expected_since = now
        last_step_at = max((step.at for step in self._timeline.steps.values()), default=0)
        quiet_s = now - max(self._expected_since, last_step_at)
        # Until this run's services have started, the log still tells of the last run's.
        is_fault = diagnosis.state == "blocked" and now - self._started_at > SILENT_S
        if not (is_fault or (diagnosis.state in ("waiting", "stopped") and quiet_s > _QUIET_S)):
            self._said = None
        elif self._said != (diagnosis.state, diagnosis.role) or now - self._said_at > _REPEAT_S:
            reason = (
                "No service has joined the run yet." if diagnosis.state == "stopped" else printable(diagnosis.reason)
            )
            self._say(f"Blocked. {reason}" if is_fault else f"No step for {duration(quiet_s)}. {reason}")
            self._said = diagnosis.state, diagnosis.role
            self._said_at = now
