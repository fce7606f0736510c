"""Putting what `run` does and sees on record, without ever holding it up or making it fail."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
from aiokafka.errors import KafkaError

from swe_events.bus import join_run
from swe_events.config import Config
from swe_events.errors import RunError, one_line, root_cause
from swe_events.events import Incident

Record = Callable[[str, str, str], None]
"""Takes an incident's service, kind and detail."""

_LAST_WORDS_S = 2


@asynccontextmanager
async def incident_log(config: Config, run_id: str) -> AsyncIterator[Record]:
    """Yield a function that queues an incident. How the block ends is recorded too, unless it ends normally."""
    queued: list[Incident] = []

    def record(service: str, kind: str, detail: str) -> None:
        queued.append(Incident(run_id=run_id, service=service, kind=kind, detail=detail))

    async def deliver() -> None:
        # Incidents are rare and often concern the broker, so each delivery has a new connection.
        if sending := list(queued):
            try:
                async with join_run(config, "run") as bus:
                    await bus.publish(*sending)
                    del queued[: len(sending)]
            except* (RunError, KafkaError, OSError):
                pass  # They stay queued for the next try.

    async def keep_delivering() -> None:
        while True:
            await anyio.sleep(1)
            await deliver()

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(keep_delivering)
            yield record
            tasks.cancel_scope.cancel()
    except anyio.get_cancelled_exc_class():
        record("run", "stopped", "The run was told to stop")
        raise
    except Exception as error:
        cause = one_line(root_cause(error), 1000)
        record("run", "failed", cause[:1].upper() + cause[1:])
        raise
    finally:
        with anyio.move_on_after(_LAST_WORDS_S, shield=True):
            await deliver()
