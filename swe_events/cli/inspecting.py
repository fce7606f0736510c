"""`status`, `tail` and `broker`: ways to look at a run's log, live or stopped."""

import json
from typing import Annotated, Any

import typer

from swe_events.cli.options import JsonOption, RunArgument, SetOption
from swe_events.cli.terminal import remark, run_command, say, say_json
from swe_events.errors import RunError

_LAST_RECORDS = 10
_MAX_SHOWN_CHARACTERS = 120


def status(run: RunArgument, overrides: SetOption = None, as_json: JsonOption = False) -> None:
    """Show the step, each engine's version, lag and the ledger."""

    async def main() -> None:
        from swe_events.stack.locating import watch
        from swe_events.stack.status import read_status

        async with watch(run, overrides or (), remark) as bus:
            report = await read_status(bus)
            say_json(report) if as_json else say(_describe_status(report))

    run_command(main)


def tail(
    run: RunArgument,
    topic: Annotated[str, typer.Argument(metavar="TOPIC", help="Such as trajectories, steps or weights.")],
    from_start: Annotated[bool, typer.Option("--from-start", help="Show every event, not the last ten.")] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for more.")] = False,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a topic's events, decoded, one a line."""

    async def main() -> None:
        from collections import deque

        from swe_events.events import Event, wire
        from swe_events.stack.locating import watch

        def show(event: Event) -> None:
            say_json(wire.to_json(event)) if as_json else say(_describe_event(wire.to_json(event)))

        if topic not in wire.TOPICS:
            raise RunError(f'there is no topic "{topic}"; choose from {", ".join(wire.TOPICS)}')
        async with watch(run, overrides or (), remark) as bus, bus.read(topic) as reader:
            last: deque[Event] = deque(maxlen=_LAST_RECORDS)
            async for record in reader.backlog():
                (show if from_start else last.append)(record.event)
            for event in last:
                show(event)
            if follow:
                async for record in reader.follow():
                    show(record.event)

    run_command(main)


def broker(run: RunArgument) -> None:
    """Print the broker's address for tools like kcat, and keep it up."""

    async def main() -> None:
        import anyio

        from swe_events.stack.locating import reach_broker

        async with reach_broker(run, (), remark) as config:
            say(str(config.kafka.bootstrap_servers))
            remark("Press Ctrl-C to let it go.")
            await anyio.sleep_forever()

    run_command(main)


def _describe_status(report: dict[str, Any]) -> str:
    ledger = report["ledger"]
    reasons = ", ".join(f"{count} {reason}" for reason, count in ledger["dropped"].items())
    engines = [
        f"engine        {engine['engine']} ({engine['cluster']}): version {engine['version']}, "
        + (engine["error"] or f"checksum {engine['checksum']}")
        for engine in report["engines"]
    ]
    return "\n".join(
        [
            f"run           {report['name']} ({report['run_id']})",
            f"step          {report['step']}",
            f"version       {report['version']}, checksum {report['checksum']}",
            *engines,
            f"trajectories  {ledger['produced']} produced = {ledger['trained']} trained + {ledger['waiting']} waiting"
            f" + {sum(ledger['dropped'].values())} dropped" + (f" ({reasons})" if reasons else ""),
            f"lag           {report['lag']['tasks']} tasks",
            f"dead letters  {report['dead_letters']}",
        ]
    )


def _describe_event(fields: dict[str, Any]) -> str:
    """Values are shown as JSON, so a model's text cannot send escape codes to the terminal."""
    shown = [fields["time"][11:19]]
    for key, value in (fields | fields.pop("metrics", {})).items():
        if key not in ("schema_version", "run_id", "time", "metrics") and value is not None:
            text = f"{value:.4g}" if isinstance(value, float) else json.dumps(value, separators=(",", ":"))
            if len(text) > _MAX_SHOWN_CHARACTERS:
                text = f"[{len(value)} items]" if isinstance(value, list) else text[:_MAX_SHOWN_CHARACTERS] + "..."
            shown.append(f"{key}={text}")
    return " ".join(shown)
