"""`doctor`."""

from swe_events.cli.options import SetOption
from swe_events.cli.services import ConfigArgument
from swe_events.cli.terminal import run_command, say


def doctor(config: ConfigArgument = None, overrides: SetOption = None) -> None:
    """Check what a config depends on, and say what to fix."""

    async def main() -> None:
        from swe_events.config import load_config
        from swe_events.store import open_store

        open_store(load_config(config, overrides or ())).check()
        say("The store works")

    run_command(main)
