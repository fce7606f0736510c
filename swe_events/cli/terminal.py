"""A command's dealings with its terminal: reports on stdout, remarks on stderr, and Ctrl-C."""

import json
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import typer


def say(line: str) -> None:
    print(line, flush=True)


def remark(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def say_json(data: Any) -> None:
    say(json.dumps(data))


def run_until_signalled(main: Callable[[], Awaitable[None]], farewell: str | None = None) -> None:
    """The first SIGINT or SIGTERM cancels `main` and lets it clean up. A second SIGINT exits at once."""
    import anyio

    received: list[int] = []

    async def race() -> None:
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
            work, listening = anyio.CancelScope(), anyio.CancelScope()

            async def listen() -> None:
                with listening:
                    async for number in signals:
                        if received and number == signal.SIGINT:
                            os._exit(128 + number)
                        if number == signal.SIGHUP and hangups_are_ignored:
                            continue
                        work.cancel()
                        received.append(number)
                        if farewell and number != signal.SIGHUP:
                            remark(farewell)

            async with anyio.create_task_group() as tasks:
                tasks.start_soon(listen)
                with work:
                    await main()
                listening.cancel()

    hangups_are_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN  # As under nohup.
    anyio.run(race)
    if received:
        raise typer.Exit(128 + received[0])


def run_command(main: Callable[[], Awaitable[None]], farewell: str | None = None) -> None:
    """For commands whose output is a report, which logs would spoil."""
    from swe_events.logs import silence_logs

    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    silence_logs()
    run_until_signalled(main, farewell)
