"""Take a run's recorded steps again under `torchrun`, with one rank for each device in `devices.trainer`."""

import os
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from swe_events.config import Config
from swe_events.errors import SUPERVISED, RunError
from swe_events.launcher import launches
from swe_events.trainer.replay.plan import Replayed, Report

_MAX_LINE_BYTES = 1 << 30
_GRACE_S = 5


async def replay_on_ranks(config: Config, arguments: Sequence[str], on_step: Callable[[Replayed], None]) -> Report:
    """Run `swe-events replay` with these arguments under `torchrun`, and return its report.

    `on_step` is called for each replayed step. `config` must name a broker that is running.
    """
    report = None
    try:
        async for line in lines_from_ranks(config, ["replay", *arguments, "--json", "--json-steps"]):
            if line.startswith(b'{"step"'):
                on_step(Replayed.model_validate_json(line))
            elif line.startswith(b'{"schema_version"'):
                report = Report.model_validate_json(line)
    except RunError:
        if report is None:  # Otherwise `--verify` found a difference, which the report shows.
            raise
    assert report
    return report


async def lines_from_ranks(config: Config, arguments: Sequence[str]) -> AsyncIterator[bytes]:
    """Run `swe-events` with these arguments on every rank, and yield their output. Raises `RunError` if one fails."""
    with tempfile.TemporaryDirectory(prefix="swe-events-replay-") as scratch:
        command = [*launches.COMMAND, *arguments, f"--set=kafka.bootstrap_servers={config.kafka.bootstrap_servers}"]
        single_process = launches.Launch("replay", command, {SUPERVISED: "1", "TMPDIR": scratch}, "")
        launch = launches.on_ranks(single_process, config)
        errors = Path(scratch) / "errors"
        with errors.open("wb") as log:
            environment = os.environ | launch.environment
            process = await anyio.open_process(launch.command, stdin=subprocess.DEVNULL, stderr=log, env=environment)
        try:
            assert process.stdout
            lines = BufferedByteReceiveStream(process.stdout)
            with suppress(anyio.IncompleteRead):
                while True:
                    yield await lines.receive_until(b"\n", _MAX_LINE_BYTES)
            await process.wait()
        finally:
            with anyio.move_on_after(_GRACE_S, shield=True):
                with suppress(ProcessLookupError):
                    process.terminate()
                await process.wait()
        if process.returncode:
            written = errors.read_text(errors="replace").splitlines()
            causes = [line.removeprefix("error: ") for line in written if line.startswith("error: ")]
            raise RunError(causes[0] if causes else "the ranks stopped: " + " ".join(written[-40:]))
