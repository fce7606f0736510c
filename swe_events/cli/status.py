"""The `status` and `broker` commands, which look at a live or stopped run."""

from typing import Any

from swe_events.cli.options import JsonOption, RunArgument, SetOption
from swe_events.cli.terminal import remark, run_command, say, say_json
from swe_events.errors import printable

_INCIDENTS_SHOWN = 5


def status(run: RunArgument, overrides: SetOption = None, as_json: JsonOption = False) -> None:
    """Show what the run is waiting for, its step, each engine's version, counts of trajectories, and incidents."""

    async def main() -> None:
        from swe_events.runs.locating import watch
        from swe_events.runs.status import read_status

        async with watch(run, overrides or (), remark) as bus:
            report = await read_status(bus)
            if as_json:
                say_json(report)
            else:
                say(_describe_status(report))

    run_command(main)


def broker(run: RunArgument) -> None:
    """Print the Kafka broker's address, for tools such as kcat, and keep the broker running until Ctrl-C."""

    async def main() -> None:
        import anyio

        from swe_events.runs.locating import reach_broker

        async with reach_broker(run, (), remark) as config:
            say(str(config.kafka.bootstrap_servers))
            remark("Press Ctrl-C to let it go.")
            await anyio.sleep_forever()

    run_command(main)


def _describe_status(report: dict[str, Any]) -> str:
    ledger = report["ledger"]
    reasons = ", ".join(f"{count} {reason}" for reason, count in ledger["dropped"].items())
    troubles = [incident for incident in report["incidents"] if incident["kind"] not in ("started", "tasks")]
    engines = [
        f"engine        {engine['engine']} ({engine['cluster']}): version {engine['version']}, "
        + (engine["error"] or f"checksum {engine['checksum']}")
        for engine in report["engines"]
    ]
    return "\n".join(
        [
            f"run           {report['name']} ({report['run_id']})",
            f"state         {report['diagnosis']['state']}. {printable(report['diagnosis']['reason'])}",
            f"step          {report['step']}",
            f"version       {report['version']}, checksum {report['checksum']}",
            *engines,
            f"trajectories  {ledger['produced']} produced = {ledger['trained']} trained + {ledger['waiting']} waiting"
            f" + {sum(ledger['dropped'].values())} dropped" + (f" ({reasons})" if reasons else ""),
            f"lag           {report['lag']['tasks']} tasks",
            f"dead letters  {report['dead_letters']}",
            *(
                f"incident      {each['time'][:19]} {printable(each['detail'])}"
                for each in troubles[-_INCIDENTS_SHOWN:]
            ),
        ]
    )
