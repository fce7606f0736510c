"""What a command's RUN argument means: a run's folder or its config, live or stopped."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

from swe_events.bus import Bus, watch_run
from swe_events.config import Config, load_config
from swe_events.config.loading import config_file, with_settings
from swe_events.errors import RunError
from swe_events.stack.downloads import Say
from swe_events.stack.run_folder import RunFolder


def config_of(run: Path, overrides: Iterable[str] = ()) -> Config:
    """For a live run this includes its addresses, so that a service started by hand joins it."""
    file = config_file(run)
    folder = RunFolder(file.parent)
    return load_config(folder.live_config_file if file == folder.config_file and folder.is_live else file, overrides)


@asynccontextmanager
async def reach_broker(run: Path, overrides: Iterable[str], say: Say) -> AsyncIterator[Config]:
    """The run's config, with the address of a broker that is up until the block ends."""
    config, folder = load_config(run, overrides), RunFolder(config_file(run).parent)
    if config.kafka.bootstrap_servers:
        yield config
        return
    if not (folder.path / "kafka").is_dir() and not folder.is_live:
        raise RunError(
            f"{run} has no broker of its own yet, and names none; start the run, or set kafka.bootstrap_servers"
        )
    async with folder.borrow_broker(config.kafka.maven_mirror, say) as address:
        yield with_settings(config, {"kafka.bootstrap_servers": address})


@asynccontextmanager
async def watch(run: Path, overrides: Iterable[str], say: Say) -> AsyncIterator[Bus]:
    async with reach_broker(run, overrides, say) as config, watch_run(config) as bus:
        yield bus
