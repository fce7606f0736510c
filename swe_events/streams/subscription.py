"""`subscribe`: a run's events as a blocking iterator, for scripts and notebooks."""

import atexit
import logging
import os
from collections.abc import Callable, Generator
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

import anyio
from anyio.from_thread import start_blocking_portal

from swe_events.errors import root_cause
from swe_events.events import Event, wire
from swe_events.runs.locating import cancel_when, watch_until_done
from swe_events.streams.selection import Selection
from swe_events.streams.tail import Tail

log = logging.getLogger(__name__)  # Not structlog, which writes to the caller's stdout unless it is configured.

Kind = TypeVar("Kind", bound=Event)

_READ_AHEAD = 8


def subscribe(
    run: str | os.PathLike[str], kind: type[Kind], *, from_start: bool = True, follow: bool = False
) -> Generator[Kind, None, None]:
    """Yield a run's events of one type, each once. It never writes to the run.

    `run` is a run's folder, live or stopped, or its config. Without `from_start`, only events published after
    iteration begins are yielded. With `follow`, it waits for new events for ever, even while the run is stopped.
    """
    if getattr(kind, "topic", None) not in wire.TOPICS:
        raise TypeError(f"{kind!r} is not the type of a topic's events; give one such as swe_events.events.Step")
    if not from_start and not follow:
        raise ValueError("with neither from_start nor follow there is nothing to yield")
    return _events(Path(run), kind, from_start, follow)


def follow_until(run: Path, kind: type[Kind], is_over: Callable[[], bool]) -> Generator[Kind, None, None]:
    """Yield a run's events of one type from the first, and wait for more until `is_over` says so."""
    return _events(run, kind, True, True, is_over)


def _events(
    run: Path, kind: type[Kind], from_start: bool, follow: bool, is_over: Callable[[], bool] = lambda: False
) -> Generator[Kind, None, None]:
    """The generator behind `subscribe`. It is separate so that `subscribe` checks its arguments when called."""
    send, receive = anyio.create_memory_object_stream[Event](_READ_AHEAD)
    tail = Tail(kind.topic, Selection(), send.send, log.warning, last=None if from_start else 0, follow=follow)

    async def read() -> None:
        with send:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(cancel_when, is_over, tasks.cancel_scope)
                await watch_until_done(run, (), log.warning, tail.read)
                tasks.cancel_scope.cancel()

    seen: set[str] = set()
    with receive, ExitStack() as stack:
        # The Kafka connections run in their own thread, so the caller may have its own event loop, or be slow.
        portal = stack.enter_context(start_blocking_portal())
        reading = portal.start_task_soon(read)
        stack.callback(reading.cancel)
        # Close an unfinished generator from `atexit`. Later in shutdown its thread is gone, so closing would hang.
        stack.callback(atexit.unregister, atexit.register(stack.close))
        while event := portal.call(anext, receive, None):
            if isinstance(event, kind) and event.id not in seen:
                seen.add(event.id)
                yield event
        if error := reading.exception():
            raise root_cause(error)
