"""Blocking calls that a deadline can leave behind."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import anyio

from swe_events.config import Config
from swe_events.store import Store, open_store

Result = TypeVar("Result")


async def in_thread(call: Callable[[], Result]) -> Result:
    """In a daemon thread: the process would wait for one of anyio's before it exits."""
    outcome = Future[Result]()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not outcome.done():
        await anyio.sleep(0.01)
    return outcome.result()


async def working_store(config: Config, timeout_s: float) -> Store | None:
    """For checks that compare something with the store. If it is broken, its own checks say so."""
    with anyio.move_on_after(timeout_s):
        try:
            store = await in_thread(lambda: open_store(config))
            await in_thread(store.check)
        except Exception:
            return None
        return store
    return None
